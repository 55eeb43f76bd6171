"""Changes a config's class, so that its later calls do not undo ours."""

from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list


class KeepsCallbacks(AlgorithmConfig):
    """Goes before a config's class. A later `.callbacks(...)` replaces the user's functions, and not ours."""

    def __setattr__(self, key: str, value: Any) -> None:
        if key.startswith("callbacks_on_") and (ours := _ours_among(vars(self).get(key))):
            value = with_first(ours, value)
        super().__setattr__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot find a class that was made at run time.
        cls: type = type(self)
        keepers: list[type] = []
        while issubclass(cls, KeepsCallbacks):
            keeper, cls = cls.__bases__
            keepers.insert(0, keeper)
        return blank_config, (cls, *keepers), vars(self)


def keep(config: AlgorithmConfig, keeper: type) -> None:
    if not isinstance(config, keeper):
        config.__class__ = _kept_class(keeper, config.__class__)


def blank_config(cls: type, *keepers: type) -> Any:
    for keeper in keepers:
        cls = _kept_class(keeper, cls)
    return object.__new__(cls)


def with_callbacks(config: AlgorithmConfig, ours: Mapping[str, list[Callable[..., Any]]]) -> dict[str, Any]:
    """Gives the config's callbacks by attribute, ours first, so that the others find everything ready."""
    return {event: with_first(functions, getattr(config, event)) for event, functions in ours.items()}


def with_first(first: list[Any], callbacks: Any) -> list[Any]:
    return [*first, *(callback for callback in force_list(callbacks) if callback not in first)]


@cache
def _kept_class(keeper: type, cls: type) -> type:
    return type(cls.__name__, (keeper, cls), {})


def _ours_among(callbacks: Any) -> list[Any]:
    functions = (one for one in force_list(callbacks) if isinstance(one, FunctionType))
    return [function for function in functions if function.__module__.startswith("rllib_ext.")]
