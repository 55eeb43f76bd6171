"""Works on nests: arrays in dicts and tuples, as encoded observations and actions are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

Keys = tuple[Any, ...]
"""These lead through the dicts and tuples of a nest to one part."""


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the arrays at each place of equally nested dicts and tuples."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, part, *(o[key] for o in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def batch_of_one(value: Any) -> Any:
    return map_arrays(lambda array: np.asarray(array)[None], value)


def part_at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def with_part(tree: Any, keys: Keys, part: Any) -> Any:
    """Gives a value or a space like `tree`, with `part` at `keys`."""
    if not keys:
        return part
    part = with_part(tree[keys[0]], keys[1:], part)
    if isinstance(tree, tuple | spaces.Tuple):
        return type(tree)([part if i == keys[0] else old for i, old in enumerate(tree)])
    return type(tree)([(key, part if key == keys[0] else old) for key, old in tree.items()])


def row_count(batch: Any) -> Any:
    while isinstance(batch, dict | tuple):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return batch.shape[0] if hasattr(batch, "shape") else len(batch)
