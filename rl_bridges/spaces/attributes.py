"""Rebuilds a space from its attributes, of which some may have been left out when it was stored."""

from types import MemberDescriptorType
from typing import Any, NoReturn

from rl_bridges.spaces.errors import SpaceError


class LeftOut:
    """Stands for such an attribute. Any use is an error, so that no default can silently take its place."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name
        self.was_used = False

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self.was_used = True
        raise SpaceError(
            f"The attribute {self._name!r} of {self._owner} is not plain data, so an export cannot hold it. "
            "Register functions that do without it."
        )

    __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __eq__ = __hash__ = __index__ = __float__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # copy and pickle ask for their hooks
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<left out: {self._name}>"


def attributes_of(space: Any) -> dict[str, Any]:
    """Returns the instance's own attributes, slots included, whatever its class does about pickling."""
    state: Any = object.__getstate__(space)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return (own or {}) | (slots or {})


def instance_with(cls: type, attributes: dict[str, Any]) -> Any:
    """Makes an instance without running any code of its class."""
    space: Any = object.__new__(cls)
    for name, value in attributes.items():
        if isinstance(slot := getattr(cls, name, None), MemberDescriptorType):
            slot.__set__(space, value)
        else:
            vars(space)[name] = value
    return space


def left_out_of(space: Any) -> dict[str, LeftOut]:
    return {name: value for name, value in attributes_of(space).items() if isinstance(value, LeftOut)}
