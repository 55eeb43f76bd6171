"""Tells how two spaces differ. Gymnasium's `==` overlooks key order and, in 0.29, dtypes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.spaces.errors import Mismatch, brief, brief_list, brief_space, shortened
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.graph import GraphNode
from rl_bridges.spaces.nodes.record import DictNode, key_mismatch
from rl_bridges.spaces.tree import compile_space


def diff(space_a: Space, space_b: Space) -> list[Mismatch]:
    """Lists every way in which `space_b` differs from `space_a`. `[*]` in a path stands for a list's items.

    >>> from gymnasium.spaces import Box, Dict
    >>> print(*diff(Dict(pos=Box(0, 1, (2,))), Dict(pos=Box(0, 1, (3,)))))
    ['pos']: expected shape (2,), found (3,)
    """
    return list(_differences(compile_space(space_a), compile_space(space_b), ""))


def diff_but_key_order(space_a: Space, space_b: Space) -> list[Mismatch]:
    """Gives the differences that matter once values are encoded, as both layouts sort the keys."""
    return [mismatch for mismatch in diff(space_a, space_b) if mismatch.what != "key order"]


def _differences(a: Node, b: Node, path: str) -> Iterator[Mismatch]:
    # By name, since a class that came through a pickle may be a copy.
    name_a, name_b = type(a.space).__name__, type(b.space).__name__
    if name_a != name_b or type(a) is not type(b):
        yield Mismatch(path, name_a, name_b, "type")
        if type(a) is not type(b):
            return
    traits_a, traits_b = a.traits(), b.traits()
    for what, expected in traits_a.items():
        found = traits_b.get(what)
        if what == "bounds":
            if traits_a["shape"] == traits_b["shape"]:
                yield from _bound_differences(expected, found, path)
        elif not _equal(expected, found):
            yield _trait_difference(expected, found, path, what)
    if isinstance(a, DictNode):
        yield from _key_differences(a.space.spaces, b.space.spaces, path)
    children_b = dict(_parts(b))
    for step, child in _parts(a):
        if step in children_b:
            yield from _differences(child, children_b[step], path + step)


def _trait_difference(expected: Any, found: Any, path: str, what: str) -> Mismatch:
    a, b = (brief_space(one) if isinstance(one, Space) else shortened(str(one)) for one in (expected, found))
    if what == "charset" and (a, b) != (expected, found):
        missing, extra = sorted(set(expected) - set(found)), sorted(set(found) - set(expected))
        return Mismatch(
            path, a, b, what, f"charsets differ: missing {brief_list(missing)}, extra {brief_list(extra)}"
        )
    return Mismatch(path, a, b, what)


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except Exception:  # a third party's __eq__
        return False


def _parts(node: Node) -> list[tuple[str, Node]]:
    if isinstance(node, GraphNode) and node.features:
        return [(".edges", node.features), (".nodes", node.nodes)]
    return node.children()


def _bound_differences(a: Any, b: Any, path: str) -> Iterator[Mismatch]:
    (low_a, high_a), (low_b, high_b) = ((np.asarray(low), np.asarray(high)) for low, high in (a, b))
    differs = (low_a != low_b) | (high_a != high_b)
    if differs.any():
        index = tuple(np.argwhere(differs)[0].tolist())
        place = "" if differs.all() else f" at index {list(index)}"
        expected = f"[{brief(low_a[index])}, {brief(high_a[index])}]"
        yield Mismatch(path, expected, f"[{brief(low_b[index])}, {brief(high_b[index])}]{place}", "bounds")


def _key_differences(a: dict[Any, Any], b: dict[Any, Any], path: str) -> Iterator[Mismatch]:
    if mismatch := key_mismatch(a, b, path):
        yield mismatch
    order_a, order_b = [key for key in a if key in b], [key for key in b if key in a]
    if order_a != order_b:
        is_cut = brief_list(order_a) != str(order_a)
        same = next(i for i, key in enumerate(order_a) if key != order_b[i]) if is_cut else 0
        place = f" after the first {same} keys" if same else ""
        yield Mismatch(path, brief_list(order_a[same:]), brief_list(order_b[same:]) + place, "key order")
