"""Notes on a space, which say how its values were made.

Spaces are what a framework hands from env to network and into checkpoints, so a note reaches them all.
Whatever changes the layout makes a new space, and so drops the note.
"""

import copy
from typing import Any

from gymnasium import Space

# Stored spaces hold attributes of these names.
MADE_BY = "rl_bridges_note"
"""The Encoding of an observation space, or the ActionMap of an action space."""
CONVERTED_BY = "rl_bridges_frames"
"""The Frames that made a pool's observations fit for the network."""
WRAPPED_BY = "rl_bridges_wrapper"
"""The Encoding of a Gymnasium wrapper, which the user has put inside the env."""
SERVED_BY = "rl_bridges_bridge"
"""The whole Bridge, on an action space that a policy keeps."""


def noted(space: Space, note: Any, kind: str = MADE_BY) -> Space:
    space = copy.copy(space)
    setattr(space, kind, note)
    return space


def note_on(space: object, kind: str = MADE_BY) -> Any:
    return getattr(space, kind, None)
