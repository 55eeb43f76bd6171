"""Tells whether a value lies in a space."""

from typing import Any

from gymnasium import Space

from rl_bridges.spaces.errors import error_listing
from rl_bridges.spaces.nodes.base import Column, Node
from rl_bridges.spaces.tree import compile_space


def contains(space: Space, value: Any) -> bool:
    """Tells whether `value` lies in `space`. It never raises.

    >>> from gymnasium.spaces import Discrete, Sequence
    >>> contains(Sequence(Discrete(3)), [0, 2]), contains(Discrete(3), 2**70)
    (True, False)
    """
    try:
        return bool(compile_space(space).holds([value]))
    except Exception:
        return False


def validate(space: Space, value: Any) -> None:
    """Raises a SpaceError that lists every way in which `value` lies outside `space`.

    >>> from gymnasium.spaces import Dict, Discrete
    >>> validate(Dict(lives=Discrete(3)), {"lives": 7})
    Traceback (most recent call last):
    rl_bridges.spaces.errors.SpaceError: obs['lives']: expected bounds [0, 2], found 7
    """
    validate_column(compile_space(space), [value])


def validate_column(node: Node, values: Column) -> None:
    """Does `validate` for a space that is compiled already, and for many values at once."""
    try:
        if node.holds(values):
            return
    except Exception:  # the slow walk says what is wrong
        pass
    raise_faults(node, values, "holds")


def raise_faults(node: Node, values: Column, mode: str, subject: str = "obs") -> None:
    for index, value in enumerate(values):
        if mismatches := list(node.faults(value, "", mode)):
            suffix = f"\n(in value {index} of a batch of {len(values)})" if len(values) > 1 else ""
            raise error_listing(mismatches, subject, suffix) from None
