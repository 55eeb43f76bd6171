"""Puts a note on a space, which says how its values were made.

Spaces are what a framework hands from env to network and into checkpoints, so a note reaches them all.
Whatever changes the layout makes a new space, and so drops the note.
"""

import copy
from typing import Any

from gymnasium import Space

NOTE = "rl_bridges_note"
"""Under this name an observation space has its Spec, and an action space that Spec's ActionMap."""


def noted(space: Space, note: Any, name: str = NOTE) -> Space:
    space = copy.copy(space)
    setattr(space, name, note)
    return space


def note_on(space: object, name: str = NOTE) -> Any:
    return getattr(space, name, None)
