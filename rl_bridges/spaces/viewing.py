"""Puts a view in place of each array that a role takes apart, and words the roles for its pieces."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rl_bridges.roles import Adjacency, Edges, Role, Rows
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.errors import SpaceError, brief_list
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.text import TextNode
from rl_bridges.spaces.nodes.views import ENDS, REST, USED, WHOLE, Cut, CutNode, EdgesNode, MatrixNode

_ONE_AXIS = r"\s*(?:-?\d+|(?:-?\d+)?(?::(?:-?\d+)?){1,2})\s*"
_INDEXED = re.compile(rf"(.*?)\.?(\[{_ONE_AXIS}(?:,{_ONE_AXIS})*\])")


def split_index(path: str) -> tuple[str, str]:
    """Gives "cars" and "[:, 0]" for "cars[:, 0]". Without an index, the second is empty."""
    return found.group(1, 2) if (found := _INDEXED.fullmatch(path)) else (path, "")  # type: ignore[return-value]


def with_views(root: Node, roles: Mapping[str, Role]) -> tuple[Node, dict[str, Role]]:
    """Changes the tree, which must be bound afterwards. The Rows in the result name only whole arrays."""
    if not roles:
        return root, {}
    viewer = _Viewer(root, roles)
    for path, role in roles.items():
        if isinstance(role, Edges):
            viewer.edges(path, role)
        elif isinstance(role, Adjacency) and role.to is not None:
            viewer.matrix(path)
    viewer.cut_rows()
    return viewer.root, viewer.roles


class _Viewer:
    def __init__(self, root: Node, roles: Mapping[str, Role]) -> None:
        self.root, self.roles = root, dict(roles)
        self._given = roles
        self._parts: dict[str, Any] = {
            path: at for path, *at in _walk(root, "", partial(setattr, self, "root"))
        }

    def edges(self, path: str, role: Edges) -> None:
        node, put = self._parts.get(path, (None, None))
        if isinstance(node, ListNode):
            self.roles[join(path, "*")] = self.roles.pop(path)
        if not (isinstance(node, ArrayNode) and len(node.shape) == 2 and node.dtype.kind in "iu"):
            return  # the plan takes a pair, and refuses anything else
        if (node.shape[0] == 2) == (node.shape[1] == 2):
            reason = (
                "it could be read either way" if 2 in node.shape else "it needs the shape (2, E) or (E, 2)"
            )
            raise SpaceError(f"roles[{path!r}] = {role} does not fit {node.summary()}: {reason}.")
        tables = (item for item in self.roles.items() if isinstance(item[1], Rows) and path in item[1].paths)
        name, rows = next(tables, (f"edges of {path}".strip(), Rows(path)))
        assert isinstance(rows, Rows)
        has_flags = rows.used is None and rows.removed is None
        put(EdgesNode(node, has_flags))
        self.roles[join(path, ENDS)] = self.roles.pop(path)
        self.roles[name] = Rows(
            *(join(path, ENDS) if one == path else one for one in rows.paths),
            used=join(path, USED) if has_flags else rows.used,
            removed=rows.removed,
        )

    def matrix(self, path: str) -> None:
        node, put = self._parts.get(path, (None, None))
        if isinstance(node, ArrayNode) and len(node.shape) == 2 and not isinstance(node, CategoricalNode):
            put(MatrixNode(node))

    def cut_rows(self) -> None:
        cuts: dict[str, dict[str, Cut]] = defaultdict(dict)
        tables = {name: role for name, role in self.roles.items() if isinstance(role, Rows)}

        def piece(name: str, key: str, path: str, **options: Any) -> str:
            base, text = (path, "") if path in self._parts else split_index(path)
            if not (text or options.get("columns") or options.get("is_inverted")):
                return path
            cuts[base][key] = self._checked(name, base, Cut(_parsed(text), **options))
            return join(base, key)

        for name, role in tables.items():
            paths = [
                piece(name, f"{name}_{number}" if number else name, path, columns=role.columns)
                for number, path in enumerate(role.paths)
            ]
            flags, is_inverted = role.removed if role.used is None else role.used, role.used is None
            if flags is not None:
                flags = piece(name, f"{name}_{USED}", flags, is_flags=True, is_inverted=is_inverted)
            tables[name] = Rows(*paths, used=flags)
        named = {path for role in tables.values() for path in (*role.paths, role.used)}
        for base, own in cuts.items():
            node, put = self._parts[base]
            put(view := CutNode(node, own, base in named))
            if (given := self.roles.get(base)) and not isinstance(given, Rows):
                del self.roles[base]
                left = [key for key in (WHOLE, REST) if key in view.inner.fields]
                self.roles |= {join(base, key): given for key in left}
        self.roles |= {name: _of_the_whole(role, cuts) for name, role in tables.items()}

    def _checked(self, name: str, base: str, cut: Cut) -> Cut:
        node = self._parts.get(base, [None])[0]
        if not isinstance(node, ArrayNode):
            arrays = [path for path, (one, _) in self._parts.items() if isinstance(one, ArrayNode)]
            reason = f"{base!r} names none of the arrays {brief_list(arrays)}"
        else:
            try:
                shape = np.empty(node.shape, bool)[cut.place].shape
            except (IndexError, ValueError) as error:
                reason = f"{base!r} has shape {node.shape}, and its {error}"
            else:
                is_vector = len(shape) == 1 and not shape[0] % (cut.columns or 1)
                if shape and 0 not in shape and (is_vector or not (cut.columns or cut.is_flags)):
                    return cut
                wanted = (
                    f"vector of rows of {cut.columns}"
                    if cut.columns
                    else "vector"
                    if cut.is_flags
                    else "table"
                )
                reason = f"its part of {base!r} has shape {shape}, which is no {wanted}"
        raise SpaceError(f"roles[{name!r}] = {self._given.get(name, name)}: {reason}.")


def _of_the_whole(rows: Rows, viewed: Collection[str]) -> Rows:
    *paths, used = (join(path, WHOLE) if path in viewed else path for path in (*rows.paths, rows.used))  # type: ignore[arg-type]
    return Rows(*paths, used=used)  # type: ignore[arg-type]


def _parsed(text: str) -> tuple[Any, ...]:
    def of_one_axis(own: str) -> Any:
        return (
            slice(*(int(end) if end.strip() else None for end in own.split(":"))) if ":" in own else int(own)
        )

    return tuple(map(of_one_axis, text[1:-1].split(","))) if text else ()


def _walk(node: Any, path: str, put: Callable[[Node], None]) -> Iterator[tuple[str, Any, Any]]:
    """Gives each part's path, its node, and a function that replaces that."""
    if isinstance(node, RegisteredNode):
        yield from _walk(node.inner, path, partial(setattr, node, "inner"))
        return
    yield path, node, put
    if isinstance(node, RecordNode):
        for key, part in node.fields.items():
            yield from _walk(part, node.field_path(path, key), partial(node.fields.__setitem__, key))
    elif isinstance(node, ListNode) and not isinstance(node, TextNode):
        yield from _walk(node.item, join(path, "*"), partial(setattr, node, "item"))
