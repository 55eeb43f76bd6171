"""Turns the values of any space into fixed-shape arrays, and back."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
from gymnasium import Space, spaces

from rl_bridges.nests import map_arrays
from rl_bridges.roles import Role, Roles, checked_roles
from rl_bridges.spaces.bounds import Bounds, MaxLen, Open, ask_for_bounds
from rl_bridges.spaces.check import raise_faults
from rl_bridges.spaces.errors import SpaceError, brief, brief_space
from rl_bridges.spaces.formats import FORMAT, refuse_newer
from rl_bridges.spaces.nodes.base import Column, Node, Refused
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.nodes.discrete import DiscreteNode
from rl_bridges.spaces.nodes.ranges import far_origin
from rl_bridges.spaces.nodes.record import RecordNode, StackedRecords
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.views import ViewNode
from rl_bridges.spaces.packed.parts import StoredParts
from rl_bridges.spaces.packed.rows import RowFormat
from rl_bridges.spaces.plan import Network, Plan, plan_for, roles_that_apply
from rl_bridges.spaces.registry import Registration, Registrations, carrying
from rl_bridges.spaces.tree import MAX_DEPTH, compile_space
from rl_bridges.spaces.viewing import with_views

MAX_FLAT_SIZE = 100_000_000


class LayoutLine(NamedTuple):
    """Is one line of `Codec.describe`. For the parts of a list's item, `offset` is that in the first slot."""

    depth: int
    name: str
    path: str
    summary: str
    offset: int
    size: int


class Codec:
    """Encodes the values of `space` in a padded (nested, exact) or a flat (one float32 vector) layout.

    `max_len` bounds the variable-length parts: one int for all that have no bound of their own, or a dict
    from dotted path to int. A longer value is an error, or loses its last items with `overflow="truncate"`.
    `roles` tells networks and normalisers how to read some parts: see `rl_bridges.roles`.

    >>> from gymnasium.spaces import Discrete, Sequence
    >>> codec = Codec(Sequence(Discrete(3)), max_len=2)
    >>> codec.flatten([2])
    array([1., 0., 0., 0., 1., 0., 0., 0.], dtype=float32)
    >>> codec.pad([2])
    {'mask': array([1, 0], dtype=int8), 'values': array([2, 0])}
    """

    def __init__(
        self, space: Space, max_len: MaxLen = None, overflow: str = "error", *, roles: Roles = None
    ) -> None:
        bounds = Bounds(max_len, overflow)
        self.roles = checked_roles(roles)
        self._standardised: frozenset[str] = frozenset()
        self._is_shifted = False
        self._bridge: Any = None
        self.space = space
        self.max_len = dict(max_len) if isinstance(max_len, Mapping) else max_len
        self.overflow = overflow
        self._root, self._plain_roles = with_views(compile_space(space), self.roles)
        self._root.bind(bounds, "")
        bounds.verify()
        self._open = [path for path, bound in bounds.given.items() if isinstance(bound, Open)]
        if self._root.size > MAX_FLAT_SIZE and not self._open:
            raise SpaceError(
                f"One value would take {self._root.size:,} numbers, and the limit is {MAX_FLAT_SIZE:,}. "
                f"Lower max_len (now {bounds.given}) or use a smaller space."
            )
        self._plan = plan_for(self._root, self._plain_roles) if self.roles else None

    @cached_property
    def padded_space(self) -> Space:
        return self._bounded_root.padded_space((), False)

    @cached_property
    def flat_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (self._bounded_root.size,), np.float32)

    def pad(self, value: Any) -> Any:
        """Gives `value` as a member of `padded_space`."""
        return _first(self.pad_batch([value]), self._padded_root)

    def pad_batch(self, values: Iterable[Any]) -> Any:
        """Gives the padded values, with a leading batch axis on every array."""
        column, root = as_column(values), self._bounded_root
        try:
            return root.pad(column)
        except Exception as error:
            self._explain(column, "pad", error)

    def flatten(self, value: Any) -> np.ndarray:
        """Gives `value` as a member of `flat_space`."""
        flat = np.zeros(self._bounded_root.size, np.float32)
        try:
            self._root.flatten([value], flat[None])
        except Exception as error:
            self._explain([value], "flatten", error)
        return flat

    def flatten_batch(self, values: Iterable[Any]) -> np.ndarray:
        """Gives the flat values, one per row."""
        column = as_column(values)
        flat = np.zeros((len(column), self._bounded_root.size), np.float32)
        try:
            self._root.flatten(column, flat)
        except Exception as error:
            self._explain(column, "flatten", error)
        return flat

    def unpad(self, padded: Any) -> Any:
        """Gives the value that `padded` stands for: the items whose mask is set."""
        try:
            checked = self._padded_root.pad([padded])
        except Exception:
            raise_faults(self._padded_root, [padded], "pad", "padded")
            raise
        return self._root.unpad(map_arrays(lambda array: array[0], checked))

    def unflatten(self, flat: Any) -> Any:
        """Gives the value that `flat` stands for, as far as float32 kept it."""
        row = np.asarray(flat)
        if row.shape != (self._bounded_root.size,) or row.dtype.kind not in "biuf":
            raise SpaceError(
                f"flat: expected numbers of shape {(self._root.size,)}, found {row.dtype} {row.shape}"
            )
        try:
            return self._root.unflatten(row)
        except (Refused, ArithmeticError):
            raise SpaceError(f"flat: {brief(row)} holds a number that its part's dtype cannot") from None

    def describe(self) -> list[LayoutLine]:
        """Gives the space as a tree, with each part's place in the flat layout."""
        return list(_describe(self._root, 0, "obs", "", 0))

    @cached_property
    def _bounded_root(self) -> Node:
        require_bounds(self, "The flat and the padded layout need")
        return self._root

    @cached_property
    def _stored_parts(self) -> StoredParts:
        return StoredParts(plan_of(self), self._standardised)

    @cached_property
    def _row_formats(self) -> dict[Node, RowFormat]:
        return {}

    @cached_property
    def _padded_root(self) -> Node:
        return _bound_tree(self.padded_space)

    def _explain(self, column: Column, mode: str, error: Exception) -> NoReturn:
        raise_faults(self._root, column, mode)
        raise error

    def __repr__(self) -> str:
        roles = f", roles={self.roles}" if self.roles else ""
        return f"Codec({brief_space(self.space)}, max_len={self.max_len}, overflow={self.overflow!r}{roles})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Codec":
        return self  # it never changes, and frameworks copy whatever holds it often

    def __getstate__(self) -> dict[str, Any]:
        # Only the recipe is stored, so the nodes can change. cloudpickle, as registrations are often lambdas.
        used = {cls: tuple(registration) for cls, registration in registrations_of(self).items()}
        max_len = self.max_len
        plain = {path: int(n) for path, n in max_len.items()} if isinstance(max_len, dict) else max_len
        recipe = cloudpickle.dumps((self.space, plain, self.overflow, used))
        state = {"version": FORMAT, "recipe": recipe}
        hints = {"roles": self.roles, "standardised": sorted(self._standardised), "shifted": self._is_shifted}
        hints["open"] = self._open
        return state | {name: hint for name, hint in hints.items() if hint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer(state["version"], "codec")
        space, max_len, overflow, used = cloudpickle.loads(state["recipe"])
        for path in state.get("open", ()):
            max_len[path] = Open(max_len[path])
        with carrying({cls: Registration(*functions) for cls, functions in used.items()}):
            Codec.__init__(self, space, max_len, overflow, roles=state.get("roles"))
        self._standardised = frozenset(state.get("standardised", ()))
        if state.get("shifted"):
            _shift(self)


def root_of(codec: Codec) -> Node:
    """Gives the codec's tree, for the parts of this distribution that follow its layout."""
    if not isinstance(codec, Codec):
        raise TypeError(f"expected a Codec, such as env.codec or Codec(space), found {type(codec).__name__}")
    return codec._root


def plan_of(codec: Codec) -> Plan:
    root = root_of(codec)
    if codec._plan is None:
        codec._plan = plan_for(root, {})
    return codec._plan


def plain_roles(codec: Codec) -> Mapping[str, Role]:
    """Gives the roles in the paths of the layout, in which some arrays are taken apart."""
    return codec._plain_roles


def has_views(codec: Codec) -> bool:
    return any(isinstance(node, ViewNode) for node in codec._root.descendants())


def open_paths(codec: Codec) -> list[str]:
    """Gives the paths of the lists that have no bound."""
    return codec._open


def require_bounds(codec: Codec, reader: str) -> None:
    """`reader` begins the error's sentence, and ends in "need" or "needs"."""
    if codec._open:
        entries = codec.max_len if isinstance(codec.max_len, dict) else {}
        raise SpaceError(f"{reader} arrays of one shape. {ask_for_bounds(codec._open, entries)}")


def stored_parts_of(codec: Codec) -> StoredParts:
    return codec._stored_parts


def row_format_of(codec: Codec, node: Node | None = None) -> RowFormat:
    """Gives the format of the codec's values in the packed layout, or of one of its parts."""
    if (node := node or codec._root) not in codec._row_formats:
        codec._row_formats[node] = RowFormat(node, codec._stored_parts)
    return codec._row_formats[node]


def marked(codec: Codec, standardised: Iterable[str] = (), shifted: bool = False) -> Codec:
    """Gives the codec as a bridge uses it.

    Networks learn from it which Boxes reach them `standardised`, whatever the bounds say. If `shifted`, a Box
    whose range lies far from zero is stored as its distance from the low bound, which float32 can hold.
    """
    shifted = shifted and any(_far_boxes(codec))
    if (frozenset(standardised), shifted) == (codec._standardised, codec._is_shifted):
        return codec
    with carrying(registrations_of(codec)):
        codec = Codec(codec.space, codec.max_len, codec.overflow, roles=codec.roles)
    codec._standardised = frozenset(standardised)
    if shifted:
        _shift(codec)
    return codec


def is_shifted(codec: Codec) -> bool:
    return codec._is_shifted


def _far_boxes(codec: Codec) -> Iterator[tuple[BoxNode, np.ndarray]]:
    for plan in plan_of(codec).descendants():
        if plan.network is Network.SCALED and (origin := far_origin(plan.node)) is not None:
            yield plan.node, origin


def _shift(codec: Codec) -> None:
    codec._is_shifted = True
    for node, origin in _far_boxes(codec):
        node.origin = origin
    for plan in plan_of(codec).descendants():
        if isinstance(rows := plan.node, RowsNode):
            for (_, array), row in zip(rows.arrays, rows.item.fields.values(), strict=True):
                if isinstance(array, BoxNode) and isinstance(row, BoxNode):
                    array.origin = row.origin


def behind_bridge(codec: Codec, bridge: Any) -> Codec:
    """Copies a codec so that it tells networks whose statistics to save. A pickle forgets that."""
    marked = copy.copy(codec)
    marked._bridge = bridge
    return marked


def bridge_behind(codec: Codec) -> Any:
    return codec._bridge


def standardised_paths(codec: Codec) -> frozenset[str]:
    return codec._standardised


def registrations_of(codec: Codec) -> Registrations:
    return {n.cls: n.registration for n in root_of(codec).descendants() if isinstance(n, RegisteredNode)}


def all_bounds(space: Space, max_len: MaxLen) -> dict[str, int]:
    """Gives the bound that each variable-length part gets, by path."""
    compile_space(space).bind(bounds := Bounds(max_len), "")
    return bounds.given


def leaving_open(space: Space, max_len: MaxLen = None) -> MaxLen:
    """Completes `max_len` so that a codec takes the lists that have no bound."""
    compile_space(space).bind(bounds := Bounds(max_len), "")
    return bounds.leaving_open()


def codecs_for(
    spaces_by_key: Mapping[Any, Space],
    max_len: MaxLen,
    overflow: str = "error",
    keyword: str = "max_len",
    complete: bool = True,
    roles: Roles = None,
    allow_open: bool = False,
) -> dict[Any, Codec]:
    """Makes codecs that share `max_len` and `roles`. Each entry must fit one of `complete` spaces."""
    shared, roles = Bounds(max_len, overflow, keyword), checked_roles(roles)
    own_entries, own_roles = {}, {}
    for key, space in spaces_by_key.items():
        own = Bounds(max_len)
        for bounds in (shared, own):
            (root := compile_space(space)).bind(bounds, "")
        own_entries[key] = own.leaving_open()
        own_roles[key] = roles_that_apply(root, roles) if roles else {}
    shared.verify(not complete, allow_open)
    # Any codec refuses these, and lists its parts.
    strays = {
        k: role for k, role in roles.items() if complete and all(k not in r for r in own_roles.values())
    }
    return {
        key: Codec(space, own_entries[key], overflow, roles=own_roles[key] | strays)
        for key, space in spaces_by_key.items()
    }


def _bound_tree(space: Space) -> Node:
    # Padding adds levels and leaves only built-in spaces.
    node = compile_space(space, max_depth=3 * MAX_DEPTH + 1)
    node.bind(Bounds(None), "")
    return node


def _first(batch: Any, node: Node) -> Any:
    if isinstance(node, RecordNode):
        return node.build(_first(batch[key], field) for key, field in node.fields.items())
    # A Box of shape () holds an array, a Discrete a scalar.
    return batch[0] if isinstance(node, DiscreteNode) else batch[0, ...]


def as_column(values: Iterable[Any]) -> Column:
    if isinstance(values, list | tuple | StackedRecords) or (isinstance(values, np.ndarray) and values.ndim):
        return values
    # Like a dict, a table iterates over its columns or their names.
    is_table = hasattr(values, "columns")
    if is_table or isinstance(values, Mapping | str) or not isinstance(values, Iterable):
        advice = '. Pass its rows, such as to_numpy() or to_dict("records").' if is_table else ""
        raise SpaceError(
            f"expected a list of values, one per row of the batch, found {type(values).__name__}{advice}"
        )
    return list(values)


def _describe(node: Node, depth: int, name: str, path: str, offset: int) -> Iterator[LayoutLine]:
    yield LayoutLine(depth, name, path, node.summary(), offset, node.size)
    for (step, child), start in zip(node.children(), node.offsets(), strict=True):
        yield from _describe(child, depth + 1, step or "(encoded)", path + step, offset + start)
