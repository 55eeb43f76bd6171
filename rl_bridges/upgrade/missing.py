"""Stands in for what a pickle names and this process lacks, so that it can be written again as it was."""

import copyreg
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any


class Missing:
    """A subclass stands for a class or a function. An instance records what the pickle does to it."""

    def __new__(cls, *args: Any) -> "Missing":
        self = super().__new__(cls)
        vars(self).update(args=args, was_called=False, state=None, items=[], entries={})
        return self

    def __init__(self, *args: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)["entries"][key] = value

    def append(self, item: Any) -> None:
        vars(self)["items"].append(item)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        own = vars(self)
        new = vars(copyreg)["__newobj__"], (type(self), *own["args"])
        made = (type(self), own["args"]) if self.was_called else new
        return *made, self.state, iter(own["items"]), iter(own["entries"].items())


def missing_class(module: str, name: str) -> type:
    return type(name, (Missing,), {"__module__": module, "__qualname__": name})


class MissingModule:
    """Stands for a module that a pickled function uses."""

    def __init__(self, import_function: Any, name: str) -> None:
        self._recipe = import_function, (name,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


@contextmanager
def importable(classes: Iterable[type]) -> Iterator[None]:
    """Lets pickle find these stand-ins under their names, which it checks before it writes those."""
    with ExitStack() as stack:
        for cls in classes:
            steps = cls.__module__.split(".")
            for name in (".".join(steps[:count]) for count in range(1, len(steps) + 1)):
                if name not in sys.modules:
                    sys.modules[name] = ModuleType(name)
                    stack.callback(sys.modules.pop, name)
            owner, (*outer, own) = sys.modules[cls.__module__], cls.__qualname__.split(".")
            for name, value in [*((name, ModuleType(name)) for name in outer), (own, cls)]:
                if not hasattr(owner, name):
                    setattr(owner, name, value)
                    stack.callback(delattr, owner, name)
                owner = getattr(owner, name)
        yield
