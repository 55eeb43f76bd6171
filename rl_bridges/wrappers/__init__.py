from rl_bridges.spaces.formats import publish
from rl_bridges.wrappers.align import AlignObservation
from rl_bridges.wrappers.encode import FlattenObservation, PadAction, PadObservation
from rl_bridges.wrappers.sort_keys import SortKeys

__all__ = ["AlignObservation", "FlattenObservation", "PadAction", "PadObservation", "SortKeys"]


publish(__name__, *map(globals().get, __all__))
