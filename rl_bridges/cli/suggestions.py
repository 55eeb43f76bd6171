"""Guesses roles from the shapes, bounds and names of a space's arrays, and from a first observation."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from rl_bridges.nests import part_at
from rl_bridges.roles import Adjacency, Edges, Image, IndexOf, Role, Rows, Tokens
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.ranges import ends, may_be_flags, value_range
from rl_bridges.spaces.plan import Network, Plan

_FEWEST_ROWS = 3
_SMALLEST_BOARD = 5
_SHORTEST_TEXT = 8
_LONGEST_VECTOR_BY_CHANCE = 4
_MOST_COLUMNS = 64
_MOST_SPARE_NODES = 2
"""A graph may have a source and a sink, which have no row."""
_NAMES_OF_FLAGS = {
    "used": re.compile(r"(?<!action_)mask|valid|used|present|alive|active"),
    "removed": re.compile(r"removed|deleted|dead|padding"),
}
_NAME_OF_LINKS = re.compile(r"edge|link|arc")


def suggested_roles(root: Plan, first: Any = None) -> dict[str, Role]:
    """`first` is an observation, if one is at hand."""
    plans = [plan for _, plan in root.fields()]
    arrays = {
        p.path: p.node
        for p in plans
        if isinstance(p.node, ArrayNode) and p.node.size and p.network not in (Network.IMAGE, Network.GRID)
    }
    values = {} if first is None else {p.path: part_at(first, route) for route, p in root.fields()}
    present = {path for path in arrays if path in values and _begins_with_presence(np.asarray(values[path]))}
    roles: dict[str, Role] = {path: Tokens() for path, array in arrays.items() if _is_text(array)}
    squares = {path: array for path, array in arrays.items() if _is_square(array) and path not in present}
    links = {path: array for path, array in arrays.items() if _may_be_links(path, array)}
    by_length = defaultdict(list)
    for path, array in arrays.items():
        if array.shape and array.shape[0] >= _FEWEST_ROWS and path not in roles | squares | links:
            by_length[array.shape[0]].append(path)

    sizes = {plan.path: target.node.max_len for plan in plans if (target := root.target_of(plan.path))}
    for length, paths in by_length.items():
        paths = [path for path in paths if not _may_name_one_of(arrays[path], length)]
        has_edges = any(square.shape[0] == length for square in squares.values())
        tables = [] if length in sizes.values() else _tables_among(paths, arrays)
        for table in tables:
            if present.intersection(table) or _are_columns([arrays[path] for path in table], has_edges):
                name = f"rows_of_{length}" if len(tables) == 1 else f"rows_of_{table[0]}"
                sizes[name], roles[name] = length, _rows(table, arrays, present)
    for path, array in arrays.items():
        if not any(isinstance(one, Rows) and path in one.paths for one in roles.values()):
            roles = _cut_of(path, array) | roles

    graphs = {plan.path for plan in plans if plan.network is Network.GRAPH}
    names = {length: name for name, length in reversed(sizes.items())}
    for path, array in arrays.items():
        if path in links and (lists := _linked_by(array, sizes)):
            roles[path] = Edges(lists)
        elif path in squares and (own := names.get(array.shape[0])) is not None and own not in graphs:
            roles[path] = Adjacency(own)
        elif path in squares and array.shape[0] >= _SMALLEST_BOARD:
            roles[path] = Image()
        elif found := [name for length, name in names.items() if _may_name_one_of(array, length)]:
            roles.setdefault(path, IndexOf(found[0]))
    return _with_matrices(roles, arrays, names)


def _tables_among(paths: list[str], arrays: dict[str, ArrayNode]) -> list[list[str]]:
    """Several matrices of one length are separate tables, unless their names begin alike."""
    stems = {path: re.split(r"[._]", path)[0].removesuffix("s") for path in paths}
    own = list(
        dict.fromkeys(stems[p] for p in paths if len(arrays[p].shape) > 1 and not _is_flags(arrays[p]))
    )
    return [[path for path in paths if stems[path] == stem] for stem in own] if len(own) > 1 else [paths]


def _rows(table: list[str], arrays: dict[str, ArrayNode], present: set[str]) -> Rows:
    for keyword, pattern in _NAMES_OF_FLAGS.items():
        flags = [path for path in table if pattern.search(path) and may_be_flags(arrays[path])]
        if len(flags) == 1 and len(table) > 1:
            return Rows(*(path for path in table if path != flags[0]), **{keyword: flags[0]})  # type: ignore[arg-type]
    return Rows(*table, used=next((f"{path}[:, 0]" for path in table if path in present), None))


def _with_matrices(
    roles: dict[str, Role], arrays: dict[str, ArrayNode], names: dict[int, str]
) -> dict[str, Role]:
    """Takes a matrix of flags out of its table, if its columns are as many as another's rows."""
    for name, rows in [(name, role) for name, role in roles.items() if isinstance(role, Rows)]:
        for path in rows.paths[: len(rows.paths) * (len(rows.paths) > 1)]:
            array = arrays[path]
            is_matrix = len(array.shape) == 2 and _is_flags(array) and "mask" not in path
            if is_matrix and names.get(array.shape[1], name) != name:
                roles[path] = Adjacency(name, to=names[array.shape[1]])
                roles[name] = Rows(
                    *(one for one in rows.paths if one != path), used=rows.used, removed=rows.removed
                )
                break
    return roles


def _cut_of(path: str, array: ArrayNode) -> dict[str, Role]:
    """Finds a vector that ends in rows whose bounds repeat."""
    bounds = (
        np.stack(ends(array), -1) if len(array.shape) == 1 and array.dtype.kind == "f" else np.zeros((0, 2))
    )
    for columns in range(2, min(len(bounds) // _FEWEST_ROWS, _MOST_COLUMNS) + 1):
        differs = np.flatnonzero((bounds[columns:] != bounds[:-columns]).any(1))
        rows = (len(bounds) - (differs[-1] + 1 if len(differs) else 0)) // columns
        if rows >= _FEWEST_ROWS and len(np.unique(bounds[-columns:], axis=0)) > 1:
            return {f"rows_of_{rows}": Rows(f"{path}[{len(bounds) - rows * columns}:]", columns=columns)}
    return {}


def _may_be_links(path: str, array: ArrayNode) -> bool:
    """Many tables have two columns of integers, so those also need a telling name."""
    if array.dtype.kind not in "iu" or len(array.shape) != 2 or value_range(array)[0] not in (-1, 0):
        return False
    first, second = array.shape
    return first == 2 < second or (second == 2 < first and bool(_NAME_OF_LINKS.search(path)))


def _linked_by(array: ArrayNode, sizes: dict[str, int]) -> str | tuple[str, ...] | None:
    """Gives the list whose items these integers can name, or all lists if they name as many as those have."""
    count = value_range(array)[1] + 1
    if found := [name for name, length in sizes.items() if 0 <= count - length <= _MOST_SPARE_NODES]:
        return found[0]
    if len(sizes) > 1 and 0 <= count - sum(sizes.values()) <= _MOST_SPARE_NODES:
        return tuple(sorted(sizes, key=sizes.__getitem__, reverse=True))
    return None


def _begins_with_presence(table: np.ndarray) -> bool:
    """Tells whether the first column has flags, and the rows without one hold nothing."""
    if table.ndim != 2 or table.dtype.kind != "f" or min(table.shape) < 2:
        return False
    are_flags: Any = np.isin(table, (0, 1)).all(0)
    return bool(are_flags[0] and not are_flags.all() and not table[table[:, 0] == 0].any())


def _is_flags(array: ArrayNode) -> bool:
    return array.dtype.kind != "f" and value_range(array) == (0, 1)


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


def _are_columns(arrays: list[ArrayNode], has_edges: bool) -> bool:
    """Two short vectors, such as a position and a velocity, often have one length by chance."""
    if any(
        len(array.shape) == 2 and (array.shape[0] > array.shape[1] or len(arrays) > 1) for array in arrays
    ):
        return True
    return len(arrays) > (0 if has_edges else 1) and arrays[0].shape[0] > _LONGEST_VECTOR_BY_CHANCE
