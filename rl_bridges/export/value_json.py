"""Writes plain values and arrays as JSON, and reads them back.

Other tools save `1.0` as `1`, round large integers and sort an object's keys. These forms survive all that.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

Json = dict[str, Any]

LARGEST_EXACT = 2**53
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_DEEPEST = 32


class NotPlain(Exception):
    """JSON cannot hold the value."""


def _no_space(space: Any) -> Any:
    raise NotPlain


def numbers(array: Any) -> Any:
    """Gives one number if all are equal, and otherwise nested lists. What JSON cannot hold is a string."""
    array = np.asarray(array)
    if array.size and (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    values = array.astype(object)
    odd = np.zeros(array.shape, bool)
    if array.dtype.kind == "f":
        odd = ~np.isfinite(array)
    elif array.dtype.kind in "iu":
        odd = np.abs(array.astype(float)) >= LARGEST_EXACT
    values[odd] = [str(number) for number in values[odd]]
    return values.tolist()


def array_from(values: Any, description: Json) -> np.ndarray:
    array = np.array(values, object).astype(description["dtype"])
    return np.array(
        np.broadcast_to(array, description["shape"]) if array.size else array.reshape(description["shape"])
    )


def value_to_json(value: Any, describe: Callable[[Space], Json] = _no_space, depth: int = 0) -> Any:
    """Raises `NotPlain` unless the value comes back with its own type. `describe` is for spaces in it."""

    def each(parts: Any) -> list[Any]:
        return [value_to_json(part, describe, depth + 1) for part in parts]

    kind = type(value)
    if depth > _DEEPEST:  # it may hold itself
        raise NotPlain
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < LARGEST_EXACT else {"int": str(value)}
    if kind is float:
        return value if math.isfinite(value) and not value.is_integer() else {"float": repr(value)}
    if kind is list:
        return each(value)
    if kind in _COLLECTIONS.values():
        return {kind.__name__: each(value) if kind is tuple else sorted(each(value), key=repr)}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [each(pair) for pair in value.items()]}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is range:
        return {"range": each([value.start, value.stop, value.step])}
    if isinstance(value, np.dtype) and _is_plain(value):
        return {"dtype": value.str}
    if (kind is np.ndarray or isinstance(value, np.generic)) and _is_plain(value.dtype):
        array = {"dtype": value.dtype.str, "shape": list(value.shape), "values": numbers(value)}
        return {"array" if kind is np.ndarray else "scalar": array}
    if isinstance(value, Space):
        return {"space": describe(value)}
    raise NotPlain


def value_from_json(stored: Any, build: Callable[[Json], Space] = _no_space) -> Any:
    if isinstance(stored, list):
        return [value_from_json(part, build) for part in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if container := (_COLLECTIONS | _MAPPINGS).get(kind):
        return container(value_from_json(content, build))
    makers: dict[str, Callable[[Any], Any]] = {
        "int": int,
        "float": float,
        "bytes": bytes.fromhex,
        "range": lambda ends: range(*value_from_json(ends)),
        "dtype": np.dtype,
        "array": lambda one: array_from(one["values"], one),
        "scalar": lambda one: array_from(one["values"], one)[()],
        "space": build,
    }
    return makers[kind](content)


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind == "U" or (dtype.kind in "biuf" and dtype.itemsize <= 8)
