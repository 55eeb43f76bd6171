"""Defines hints on how the network and the normaliser read a part. They never change the layout.

`roles=` maps a dotted path, as in `max_len`, to a role. For `Rows` the key is a new name.

>>> roles = {"cities": Rows("coordinates"), "position": IndexOf("cities"), "trajectory": Ignore()}
>>> roles["cities"]
Rows('coordinates')
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

__all__ = ["Adjacency", "Ignore", "Image", "IndexOf", "PerItem", "Rows", "Tokens"]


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

    Each of `paths` names such an array, or a Dict or a Tuple of them. `used` is the path of an array of zeros
    and ones that tells which rows are real.
    """

    paths: tuple[str, ...]
    used: str | None

    def __init__(self, *paths: str, used: str | None = None) -> None:
        if not paths:
            raise TypeError('Rows takes the path of at least one array, or "" for a lone array')
        _require_text(self, *paths, *([] if used is None else [used]))
        vars(self).update(paths=paths, used=used)

    def __repr__(self) -> str:
        used = [] if self.used is None else [f"used={self.used!r}"]
        return f"Rows({', '.join([*map(repr, self.paths), *used])})"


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
    In `action_roles`, the values outside the list's slots are ordinary choices.
    """

    start: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.start, bool) or not isinstance(self.start, Integral):
            raise TypeError(f"IndexOf: start must be a whole number, found {self.start!r}")

    def __repr__(self) -> str:
        return f"IndexOf({self.name!r}{f', start={self.start}' if self.start else ''})"


class Adjacency(_OfItems):
    """Marks an (n, n) array of edges between the items `name`. Entry (i, j) is 0, or the weight of i to j."""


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
