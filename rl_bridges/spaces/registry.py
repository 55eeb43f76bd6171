"""Keeps the users' own spaces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import cloudpickle
from gymnasium import Space

from rl_bridges.spaces.errors import brief, shortened


class Registration(NamedTuple):
    space: Callable[[Any], Space]
    encode: Callable[[Any, Any], Any]
    decode: Callable[[Any, Any], Any]


Registrations = dict[type, Registration]

_registered: Registrations = {}
_carried: ContextVar[tuple["Registrations | PackedRegistrations", ...]] = ContextVar(
    "carried_registrations", default=()
)


def register_space(
    cls: type,
    *,
    space: Callable[[Any], Space],
    encode: Callable[[Any, Any], Any],
    decode: Callable[[Any, Any], Any],
) -> None:
    """Teaches every codec built from now on the space class `cls` and its subclasses.

    For an instance `s` of it, `space(s)` returns a supported space, `encode(s, value)` turns a value into
    one of that space, and `decode(s, encoded)` turns it back.
    """
    if not (isinstance(cls, type) and issubclass(cls, Space)):
        raise TypeError(f"register_space takes a subclass of gymnasium.Space, found {shortened(repr(cls))}")
    registration = Registration(space, encode, decode)
    for name, function in registration._asdict().items():
        if not callable(function):
            raise TypeError(f"register_space: {name} must be a function, found {brief(function)}")
    _registered[cls] = registration


def registrations_in_force() -> tuple["Registrations | PackedRegistrations", ...]:
    """The first that knows a class counts."""
    return (*_carried.get(), _registered) if _registered else _carried.get()


@contextmanager
def carrying(registrations: "Registrations | PackedRegistrations") -> Iterator[None]:
    """Puts registrations from another process in force. They win, because stored weights depend on them."""
    token = _carried.set((registrations, *_carried.get()))
    try:
        yield
    finally:
        _carried.reset(token)


class PackedRegistrations:
    """Carries registrations to another process, for spaces that may not be known yet.

    Each is pickled alone and opened only when a space of its class turns up. So one that has nothing to do
    with the env can neither fail to pickle nor ask for a module.
    """

    def __init__(self, packed: Mapping[str, list[bytes]] | None = None) -> None:
        self._packed = dict(packed or {})
        self._needed: set[str] | None = None

    def get(self, cls: type) -> Registration | None:
        opened = [cloudpickle.loads(pickled) for pickled in self._packed.get(_name(cls), ())]
        # A class of the script itself travels by value, and Ray's unpickler makes a copy of its own.
        is_a_copy = cls.__module__ == "__main__" and len(opened) == 1
        return next(
            (Registration(*functions) for owner, functions in opened if owner is cls or is_a_copy), None
        )

    def copy(self) -> "PackedRegistrations":
        return PackedRegistrations(self._packed)

    def keep_only(self, classes: Iterable[type]) -> None:
        self._needed = set(map(_name, classes))

    def packed(self) -> dict[str, list[bytes]]:
        """Gives what arrived, and what this process has registered besides."""
        local = {
            cls: registration
            for cls, registration in _registered.items()
            if self._is_needed(_name(cls)) and _name(cls) not in self._packed
        }
        return {name: pickles for name, pickles in self._packed.items() if self._is_needed(name)} | pack(
            local
        )

    def _is_needed(self, name: str) -> bool:
        return self._needed is None or name in self._needed


def pack(registrations: Mapping[type, Iterable[Any]]) -> dict[str, list[bytes]]:
    packed: dict[str, list[bytes]] = {}
    for cls, functions in registrations.items():
        # If it is needed after all, the error for its unknown space says what to do.
        with suppress(Exception):
            pickled = cloudpickle.dumps((cls, tuple(functions)))
            packed.setdefault(_name(cls), []).append(pickled)
    return packed


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
