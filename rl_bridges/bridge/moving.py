"""Makes a codec like another: with other roles or bounds, or for a space in which its parts have moved."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space

from rl_bridges.bridge.acting.pieces import lies_within
from rl_bridges.roles import Role, Rows
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.codec import (
    Codec,
    all_bounds,
    leaving_open,
    open_paths,
    registrations_of,
)
from rl_bridges.spaces.registry import carrying
from rl_bridges.spaces.viewing import split_index


def with_roles(codec: Codec, roles: Mapping[str, Role]) -> Codec:
    with carrying(registrations_of(codec)):
        return Codec(codec.space, codec.max_len, codec.overflow, roles=roles)


def with_bounds(codec: Codec, bounds: Mapping[str, int]) -> Codec:
    if not bounds:
        return codec
    with carrying(registrations_of(codec)):
        return Codec(
            codec.space,
            all_bounds(codec.space, codec.max_len) | dict(bounds),
            codec.overflow,
            roles=codec.roles,
        )


def moved(codec: Codec, space: Space, move: Callable[[str], str | None], bounds: MaxLen = None) -> Codec:
    """Gives a codec for `space`, in which the parts have the paths that `move` gives. None leaves one out."""
    max_len: MaxLen = codec.max_len
    if isinstance(max_len, dict):
        max_len = {new: bound for path, bound in max_len.items() if (new := move(path)) is not None}
    roles = {}
    for key, role in codec.roles.items():
        new_key, new_role = key if isinstance(role, Rows) else move(key), moved_role(role, codec, move)
        if new_key is not None and new_role is not None:
            roles[new_key] = new_role
    with carrying(registrations_of(codec)):
        max_len = bounds or max_len
        return Codec(
            space, leaving_open(space, max_len) if open_paths(codec) else max_len, codec.overflow, roles=roles
        )


def part_codec(codec: Codec, key: Any) -> Codec:
    """Gives the codec of one field of a Dict."""

    def move(path: str) -> str | None:
        return path[len(str(key)) + 1 :] if lies_within(path, str(key)) else None

    return moved(codec, codec.space[key], move)  # type: ignore[index]


def moved_role(role: Any, codec: Codec, move: Callable[[str], str | None]) -> Role | None:
    def of_array(path: str | None) -> str | None:
        base, index = split_index(path or "")
        return None if path is None or (new := move(base)) is None else new + index

    def of_items(names: Any) -> Any:
        if isinstance(names, tuple):
            return None if None in (each := tuple(map(of_items, names))) else each
        return names if isinstance(codec.roles.get(names), Rows) else move(names)

    if isinstance(role, Rows):
        paths = [new for path in role.paths if (new := of_array(path)) is not None]
        flags = {"used": of_array(role.used), "removed": of_array(role.removed)}
        return Rows(*paths, **flags, columns=role.columns) if paths else None
    named = {
        key: of_items(names) for key in ("name", "to") if (names := getattr(role, key, None)) is not None
    }
    if None in named.values():
        return None
    return dataclasses.replace(role, **named) if named else role
