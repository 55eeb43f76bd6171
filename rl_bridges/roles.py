"""Defines hints on how the network and the normaliser read a part.

`roles=` maps a dotted path, as in `max_len`, to a role. For `Rows` the key is a new name.

>>> roles = {"cities": Rows("coordinates"), "position": IndexOf("cities"), "trajectory": Ignore()}
>>> roles["cities"]
Rows('coordinates')
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

__all__ = ["Adjacency", "Edges", "Given", "Ignore", "Image", "IndexOf", "PerItem", "Rows", "Tokens"]


class Role:
    pass


Roles = Mapping[str, Role] | None


def _require_text(role: Role, *names: object) -> None:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{type(role).__name__} takes dotted paths or names as strings, found {name!r}")


@dataclass(frozen=True, init=False, repr=False)
class Rows(Role):
    """Reads arrays whose first axis runs over the same items as a list of those items.

    Each of `paths` names such an array, or a Dict or a Tuple of them. `used` is the path of zeros and ones
    that tell which rows are real. `removed` is the same with the opposite meaning.

    A path may end in an index, as in "cars[:, 0]" or "state[4:]". With `columns`, each of `paths` is a vector
    that is cut into rows of so many numbers.
    """

    paths: tuple[str, ...]
    used: str | None
    removed: str | None = None
    columns: int | None = None

    def __init__(
        self, *paths: str, used: str | None = None, removed: str | None = None, columns: int | None = None
    ) -> None:
        if not paths:
            raise TypeError('Rows takes the path of at least one array, or "" for a lone array')
        _require_text(self, *paths, *(path for path in (used, removed) if path is not None))
        if used is not None and removed is not None:
            raise TypeError("Rows takes `used` or `removed`, and not both")
        if columns is not None and (type(columns) is not int or columns < 1):
            raise TypeError(f"Rows: columns must be a whole number of at least 1, found {columns!r}")
        vars(self).update(paths=paths, used=used, removed=removed, columns=columns)

    def __repr__(self) -> str:
        keywords = {"used": self.used, "removed": self.removed, "columns": self.columns}
        given = (f"{name}={value!r}" for name, value in keywords.items() if value is not None)
        return f"Rows({', '.join([*map(repr, self.paths), *given])})"


@dataclass(frozen=True, repr=False)
class _OfItems(Role):
    name: str

    def __post_init__(self) -> None:
        _require_text(self, self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, repr=False)
class IndexOf(_OfItems):
    """Marks integers that each name an item of `name`, which is a list, Rows or a Graph's nodes.

    The value `start` names the first item. An observed value that names no item, such as -1, means none.
    In `action_roles`, the values outside the list's slots are ordinary choices, and `given` is the path of
    an earlier choice that this one depends on, or several.
    """

    start: int = 0
    given: Any = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.start, bool) or not isinstance(self.start, Integral):
            raise TypeError(f"IndexOf: start must be a whole number, found {self.start!r}")
        given = (
            self.given if isinstance(self.given, tuple | list) else [self.given] * (self.given is not None)
        )
        vars(self)["given"] = _action_paths(self, given)

    def __repr__(self) -> str:
        start, given = f", start={self.start}" * bool(self.start), f", given={self.given}" * bool(self.given)
        return f"IndexOf({self.name!r}{start}{given})"


@dataclass(frozen=True, init=False, repr=False)
class Given(Role):
    """Marks a part of an action that depends on the earlier choices at these `paths` of the action."""

    paths: tuple[str, ...]

    def __init__(self, *paths: str | int) -> None:
        if not paths:
            raise TypeError("Given takes the path of at least one earlier choice")
        vars(self)["paths"] = _action_paths(self, paths)

    def __repr__(self) -> str:
        return f"Given({', '.join(map(repr, self.paths))})"


def _action_paths(role: Role, paths: Any) -> tuple[str, ...]:
    """A number names a field of a Tuple, or a component of a MultiDiscrete."""
    _require_text(role, *(path for path in paths if type(path) is not int))
    return tuple(map(str, paths))


@dataclass(frozen=True, repr=False)
class Adjacency(_OfItems):
    """Marks a matrix of edges from the items `name` to those of `to`, which are the same unless given.

    Entry (i, j) is 0, or the weight of the edge from item i to item j.
    """

    to: str | None = None

    def __post_init__(self) -> None:
        _require_text(self, self.name, *([] if self.to is None else [self.to]))
        vars(self)["to"] = None if self.to == self.name else self.to

    def __repr__(self) -> str:
        return f"Adjacency({self.name!r}{'' if self.to is None else f', to={self.to!r}'})"


@dataclass(frozen=True, repr=False)
class Edges(Role):
    """Marks integers of shape (2, E) or (E, 2), or a list of pairs: edges from the items `name` to `to`.

    A link that names no item is padding. With a tuple of names, the numbers count through those lists one
    after another. Within Rows or a list's items, the other fields are the edge's features.
    """

    name: str | tuple[str, ...]
    to: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for key, names in vars(self).items():
            if isinstance(names, list):
                vars(self)[key] = tuple(names)
        if not all(ends_of(self)):
            raise TypeError("Edges takes the name of at least one list for each end")
        _require_text(self, *(name for names in ends_of(self) for name in names))

    def __repr__(self) -> str:
        return f"Edges({self.name!r}{'' if self.to is None else f', to={self.to!r}'})"


def ends_of(role: Adjacency | Edges) -> list[tuple[str, ...]]:
    """Gives the lists that an edge's source may lie in, and those for its target."""
    ends = role.name, role.name if role.to is None else role.to
    return [names if isinstance(names, tuple) else (names,) for names in ends]


class PerItem(_OfItems):
    """Marks an action that is a Sequence, or an array's rows, with one entry for each item of `name`."""


@dataclass(frozen=True)
class Tokens(Role):
    """Marks integers that stand for symbols, such as the bytes of a sentence. Each gets an embedding."""


@dataclass(frozen=True)
class Image(Role):
    """Gives an array of rank 2 or 3 a CNN."""


@dataclass(frozen=True)
class Ignore(Role):
    """Marks a part that the network does not read."""


@dataclass(frozen=True)
class Mask(Role):
    """Marks a part that `action_mask` names: the network reads it as it is, and it is never normalised."""


def checked_roles(roles: object) -> dict[str, Role]:
    if roles is None:
        return {}
    if not isinstance(roles, Mapping):
        raise TypeError(f"roles must be a dict from dotted path to role, found {roles!r}")
    for path, role in roles.items():
        if not isinstance(path, str):
            raise TypeError(f"roles: a key must be a dotted path as a string, found {path!r}")
        if not isinstance(role, Role):
            raise TypeError(
                f"roles[{path!r}]: expected a role from rl_bridges.roles, such as Ignore(), found {role!r}"
            )
    return dict(roles)
