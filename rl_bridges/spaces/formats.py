"""Holds the number of the stored format, and refuses files of any other."""

from collections.abc import Mapping
from typing import Any

from rl_bridges.spaces.errors import SpaceError

FORMAT = 3
UPGRADE_A_FILE = "Convert it once, with the command: rl-bridges upgrade OLD NEW"


class OldFormatError(RuntimeError):
    """It is no ValueError or ImportError, because RLlib turns those into a warning when it unpickles."""


def require_format(state: Mapping[str, Any], what: str) -> None:
    refuse_newer(found := state.get("format", 0), what)
    if found < FORMAT:
        raise OldFormatError(f"This {what} was stored by an earlier rl-bridges. {UPGRADE_A_FILE}")


def refuse_newer(found: int, what: str) -> None:
    if found > FORMAT:
        raise SpaceError(f"This {what} has format {found}, from a newer rl-bridges. Upgrade rl-bridges.")


def publish(module: str, *objects: Any) -> dict[str, Any]:
    """Makes pickles name these classes and functions in `module`, wherever their code lies."""
    for one in objects:
        one.__module__ = module
    return {one.__name__: one for one in objects}
