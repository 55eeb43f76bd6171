"""Tries a registration on example values, to tell whether it does elsewhere what it did in training."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rl_bridges.export.value_json import Json, NotPlain, value_from_json, value_to_json
from rl_bridges.nests import map_arrays
from rl_bridges.spaces.attributes import attributes_of, instance_with
from rl_bridges.spaces.errors import brief, shortened
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.registry import Registration

_SAMPLES = 16
_MOST_STORED_CHARACTERS = 2000
_DEEPEST = 16


class Example(NamedTuple):
    function: str
    """It is either "encode" or "decode"."""
    given: Any
    result: Any


def examples_of(node: RegisteredNode) -> list[Example]:
    """Makes calls that succeed and that repeat themselves. The user's space stays as it is."""
    space, found = _copy_of(node.space), list[Example]()

    def attempt(function: str, given: Any) -> None:
        is_known = any(one.function == function and _alike(one.given, given) for one in found)
        with suppress(Exception):  # it need not take every value of the encoded space
            call = getattr(node.registration, function)
            result = call(space, copy.deepcopy(given))
            if not is_known and _alike(result, call(space, copy.deepcopy(given))):
                found.append(Example(function, given, result))

    encoded = list(_samples_of(node.inner.space))
    with suppress(Exception):  # for a space that cannot be sampled
        encoded = encoded or [node.inner.unpad(map_arrays(lambda array: array[0], node.inner.filler((1,))))]
    values = list(_samples_of(node.space))
    for value in values:
        attempt("encode", value)
    for one in [*(example.result for example in found), *encoded]:
        attempt("decode", one)
    for value in [example.result for example in found if example.function == "decode"] or encoded:
        attempt("encode", value)
    return found


def first_difference(registration: Registration, space: Space, examples: list[Example]) -> str | None:
    for function, given, expected in examples:
        try:
            result = getattr(registration, function)(space, copy.deepcopy(given))
        except Exception as error:
            return f"{function} of {brief(given)} raised {shortened(repr(error), 300)}"
        if not _alike(expected, result):
            return f"{function} of {brief(given)}: expected {brief(expected)}, found {brief(result)}"
    return None


def examples_to_json(examples: list[Example]) -> list[Json]:
    """Keeps the plain ones, as far as a little room goes."""
    stored, room = [], dict.fromkeys(("encode", "decode"), _MOST_STORED_CHARACTERS)
    for function, given, result in examples:
        with suppress(NotPlain):
            one = {"function": function, "given": value_to_json(given), "result": value_to_json(result)}
            if (size := len(json.dumps(one))) <= room[function]:
                room[function] -= size
                stored.append(one)
    return stored


def examples_from_json(stored: list[Json]) -> list[Example]:
    return [
        Example(one["function"], value_from_json(one["given"]), value_from_json(one["result"]))
        for one in stored
    ]


def _copy_of(space: Space) -> Space:
    with suppress(Exception):
        return copy.deepcopy(space)
    attributes = attributes_of(space)
    for name, value in attributes.items():
        with suppress(Exception):  # a lock or a file stays shared
            attributes[name] = copy.deepcopy(value)
    return instance_with(type(space), attributes)


def _samples_of(space: Space) -> Iterator[Any]:
    with suppress(Exception):
        (own := _copy_of(space)).seed(0)
        yield from (own.sample() for _ in range(_SAMPLES))


def _alike(a: Any, b: Any, depth: int = 0) -> bool:
    """Allows for another machine's rounding, and for a list in the place of an array."""
    if a is b or depth > _DEEPEST:
        return True
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_alike(a[key], b[key], depth + 1) for key in a)
    with suppress(TypeError, ValueError):  # ragged
        x, y = np.asarray(a), np.asarray(b)
        if x.dtype.kind in "biuf" and y.dtype.kind in "biuf":
            tolerance = 1e-5 * ("f" in (x.dtype.kind, y.dtype.kind))
            return x.shape == y.shape and np.allclose(x, y, tolerance, tolerance, equal_nan=True)
    a, b = (one.tolist() if isinstance(one, np.ndarray) else one for one in (a, b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_alike(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    with suppress(Exception):  # the user's own __eq__
        if a == b:
            return True
    own = attributes_of(a) if type(a) is type(b) and hasattr(a, "__dict__") else {}
    return bool(own) and _alike(own, attributes_of(b), depth + 1)
