"""Opens a pickle that also names things which this process lacks and does not need."""

import importlib
import io
import pickle
from typing import Any


class _Missing:
    """Stands for a class, a function or an instance."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if "cloudpickle" in module and name == "subimport":  # a module that a pickled function uses
            return _module_or_missing
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (_Missing,), {})


def _module_or_missing(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return _Missing()


def load_without_missing(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
