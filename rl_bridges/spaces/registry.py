"""Users' own spaces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gymnasium import Space


class Registration(NamedTuple):
    space: Callable[[Any], Space]
    encode: Callable[[Any, Any], Any]
    decode: Callable[[Any, Any], Any]


Registrations = dict[type, Registration]

_registered: Registrations = {}
_carried: ContextVar[Registrations | None] = ContextVar("carried_registrations", default=None)


def register_space(
    cls: type,
    *,
    space: Callable[[Any], Space],
    encode: Callable[[Any, Any], Any],
    decode: Callable[[Any, Any], Any],
) -> None:
    """Teach every codec built from now on the space class `cls` and its subclasses.

    For an instance `s` of it, `space(s)` returns a supported space, `encode(s, value)` turns a value into
    one of that space, and `decode(s, encoded)` turns it back.
    """
    if not (isinstance(cls, type) and issubclass(cls, Space)):
        raise TypeError(f"register_space takes a subclass of gymnasium.Space, found {cls!r}")
    registration = Registration(space, encode, decode)
    for name, function in registration._asdict().items():
        if not callable(function):
            raise TypeError(f"register_space: {name} must be a function, found {function!r}")
    _registered[cls] = registration


def current_registrations() -> Registrations:
    carried = _carried.get()
    return _registered | carried if carried else _registered


@contextmanager
def carrying(registrations: Registrations) -> Iterator[None]:
    """Put registrations from another process in force. They win, because stored weights depend on them."""
    token = _carried.set((_carried.get() or {}) | registrations)
    try:
        yield
    finally:
        _carried.reset(token)
