"""Guesses roles from the shapes and bounds of a space's arrays."""

import re
from collections import defaultdict

import numpy as np

from rl_bridges.roles import Adjacency, Image, IndexOf, Role, Rows, Tokens
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.ranges import may_be_flags, value_range
from rl_bridges.spaces.plan import Network, Plan

_FEWEST_ROWS = 3
_SMALLEST_BOARD = 5
_SHORTEST_TEXT = 8
_LONGEST_VECTOR_BY_CHANCE = 4
_NAME_OF_FLAGS = re.compile(r"(?<!action_)mask|valid|used|present|alive|active")


def suggested_roles(root: Plan) -> dict[str, Role]:
    plans = [plan for _, plan in root.fields()]
    arrays = {
        p.path: p.node
        for p in plans
        if isinstance(p.node, ArrayNode) and p.node.size and p.network not in (Network.IMAGE, Network.GRID)
    }
    roles: dict[str, Role] = {path: Tokens() for path, array in arrays.items() if _is_text(array)}
    squares = {path: array for path, array in arrays.items() if _is_square(array)}
    by_length = defaultdict(list)
    for path, array in arrays.items():
        if array.shape and array.shape[0] >= _FEWEST_ROWS and path not in roles and path not in squares:
            by_length[array.shape[0]].append(path)

    names = {target.node.max_len: plan.path for plan in plans if (target := root.target_of(plan.path))}
    for length, paths in by_length.items():
        paths = [path for path in paths if not _may_name_one_of(arrays[path], length)]
        has_edges = any(square.shape[0] == length for square in squares.values())
        if length not in names and _are_columns_of_one_table([arrays[path] for path in paths], has_edges):
            flags = [path for path in paths if _NAME_OF_FLAGS.search(path) and may_be_flags(arrays[path])]
            used = flags[0] if len(flags) == 1 and len(paths) > 1 else None
            names[length] = f"rows_of_{length}"
            roles[names[length]] = Rows(*(path for path in paths if path != used), used=used)

    graphs = {plan.path for plan in plans if plan.network is Network.GRAPH}
    for path, array in arrays.items():
        if path in squares and (name := names.get(array.shape[0])) is not None and name not in graphs:
            roles[path] = Adjacency(name)
        elif path in squares and array.shape[0] >= _SMALLEST_BOARD:
            roles[path] = Image()
        elif found := [name for length, name in names.items() if _may_name_one_of(array, length)]:
            roles.setdefault(path, IndexOf(found[0]))
    return roles


def _is_text(array: ArrayNode) -> bool:
    return (
        array.dtype == np.uint8
        and len(array.shape) == 1
        and array.size >= _SHORTEST_TEXT
        and value_range(array) == (0, 255)
    )


def _is_square(array: ArrayNode) -> bool:
    return len(array.shape) == 2 and array.shape[0] == array.shape[1] and array.size == array.shape[0] ** 2


def _may_name_one_of(array: ArrayNode, length: int) -> bool:
    return (
        array.dtype.kind in "iu"
        and length >= _FEWEST_ROWS
        and value_range(array) in [(0, length - 1), (-1, length - 1)]
    )


def _are_columns_of_one_table(arrays: list[ArrayNode], has_edges: bool) -> bool:
    """Two short vectors, such as a position and a velocity, often have one length by chance."""
    if any(
        len(array.shape) == 2 and (array.shape[0] > array.shape[1] or len(arrays) > 1) for array in arrays
    ):
        return True
    return len(arrays) > (0 if has_edges else 1) and arrays[0].shape[0] > _LONGEST_VECTOR_BY_CHANCE
