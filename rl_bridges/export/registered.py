"""Stores a space of the user's own class as its name and its plain attributes, and makes it again.

The code stays with the user: the class and its functions come from `register_space` in the serving program.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from gymnasium import Space

from rl_bridges.export.value_json import Json, NotPlain, value_from_json, value_to_json
from rl_bridges.spaces.attributes import LeftOut, attributes_of, instance_with
from rl_bridges.spaces.errors import SpaceError, brief_list
from rl_bridges.spaces.registry import Registration, registrations_in_force


def instance_to_json(space: Space, describe: Callable[[Space], Json]) -> Json:
    cls, attributes, left_out = type(space), {}, []
    # A space makes its generator when it needs one, and so does a cached property its value.
    for name, value in (attributes_of(space) | {"_np_random": None}).items():
        try:
            attributes[name] = value_to_json(value, describe)
        except NotPlain:
            if not isinstance(getattr(cls, name, None), cached_property):
                left_out.append(name)
    return {"class": cls.__name__, "module": cls.__module__, "attributes": attributes, "left_out": left_out}


def instance_from_json(cls: type, one: Json, build: Callable[[Json], Space]) -> Space:
    """Calls no constructor, since its arguments are unknown."""
    attributes = {name: value_from_json(stored, build) for name, stored in one["attributes"].items()}
    return instance_with(cls, attributes | {name: LeftOut(cls.__name__, name) for name in one["left_out"]})


def registered_class(one: Json) -> tuple[type, Registration]:
    """Looks among the registered classes and their subclasses, and imports nothing."""
    name, module = one["class"], one["module"]
    for known in (known for known in registrations_in_force() if isinstance(known, dict)):
        subclasses = [cls for base in known for cls in _subclasses_of(base)]
        # Of those in one module the last counts, as when a notebook defines a class again.
        by_module = {cls.__module__: cls for cls in (*subclasses, *known) if cls.__name__ == name}
        if module in by_module or len(by_module) == 1:
            cls = by_module.get(module) or by_module.popitem()[1]
            return cls, next(known[base] for base in cls.__mro__ if base in known)
        if by_module:
            raise SpaceError(
                f"The policy has a space {module}.{name}, and classes of that name are registered from "
                f"{brief_list(by_module)}. Call rl_bridges.register_space for the right one alone."
            )
    raise SpaceError(
        f"The policy has a space of the class {name} (from {module}), which is not registered here. "
        f"An export holds no code. {how_to_register(name)}"
    )


def how_to_register(name: str) -> str:
    return (
        f"Before ExportedPolicy, define or import {name}, and register it with the functions of training:\n"
        f"    rl_bridges.register_space({name}, space=..., encode=..., decode=...)"
    )


def _subclasses_of(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses_of(subclass)
