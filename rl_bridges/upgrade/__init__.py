"""Opens what earlier releases have stored. No other code knows their formats.

Format 1 is that of release 0.1, and format 2 that of release 0.2.
"""

from importlib import import_module
from typing import Any

__all__ = ["load_state"]


def load_state(into: Any, state: Any) -> None:
    """Loads a `state_dict` of any release, whole or not at all.

    Args:
        into: A torch module, or a Tianshou algorithm with its optimisers. For a module with optimisers of
            your own, pass a tuple of them all.
        state: Its `state_dict`, or a tuple of theirs. It is left as it is.
    """
    import_module("rl_bridges.upgrade.states").load_state(into, state)  # it needs torch
