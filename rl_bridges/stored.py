"""Holds the names under which pickles know the parts of this package that programs do not call.

They are part of the stored format. A class may move or change its name only if its entry here stays.
"""

from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.observing.previous import Recall
from rl_bridges.bridge.packed_box import PackedBox
from rl_bridges.bridge.spec import FlatBox, Spec
from rl_bridges.spaces.formats import publish
from rl_bridges.tasks.task import make_env

publish(__name__, Spec, ActionMap, FlatBox, Bridge, PackedBox, RaggedActionMap, Recall, make_env)
