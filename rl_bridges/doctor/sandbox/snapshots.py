"""Copies results so that no env can change them later, and compares the copies exactly."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.spaces.errors import brief

_DEEPEST = 32


def snapshot(value: Any, open_objects: bool = True, depth: int = 0) -> Any:
    """Makes a deep copy of dicts, tuples, arrays and scalars only, which any process can load.

    Other objects become a dict of their attributes or, without `open_objects`, the name of their class.
    """
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return np.array(value)
    if depth < _DEEPEST:
        if isinstance(value, Mapping):
            return {_plain_key(key): snapshot(part, open_objects, depth + 1) for key, part in value.items()}
        if isinstance(value, np.ndarray) and not value.ndim:
            return snapshot(value.item(), open_objects, depth + 1)
        if isinstance(value, tuple | list | np.ndarray):
            return tuple(snapshot(part, open_objects, depth + 1) for part in value)
        if isinstance(value, set | frozenset):
            return tuple(sorted(map(repr, value)))
        for kind in (int, float, str):  # enums and other subclasses
            if isinstance(value, kind):
                return kind(value)
        if hasattr(value, "detach"):  # a torch tensor
            return np.array(value.detach().cpu().numpy())
        if hasattr(value, "__array__") and not isinstance(value, type):
            return snapshot(np.asarray(value), open_objects, depth + 1)
        if open_objects and (attributes := _attributes(value)):
            # Objects may refer to each other in circles, so they are opened only a few levels deep.
            return snapshot(attributes, depth < 8, depth + 1)
    return f"<{type(value).__name__}>"


def _plain_key(key: Any) -> Any:
    return key if type(key) in (str, int) else str(key)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | dict(getattr(value, "__dict__", {}))


class Difference(NamedTuple):
    path: str
    expected: Any
    found: Any

    def evidence(self) -> str:
        a, b = self.expected, self.found
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim and b.ndim):
            return f"expected {brief(a)}, found {brief(b)}"
        if a.shape != b.shape or a.dtype != b.dtype:
            return f"expected {a.dtype} of shape {a.shape}, found {b.dtype} of shape {b.shape}"
        places = np.argwhere(unequal(a, b))
        first = tuple(places[0].tolist())
        extent = f"{len(places)} of {a.size} values differ"
        return f"expected {a[first]!s} at {list(first)}, found {b[first]!s} ({extent})"


def unequal(a: Any, b: Any) -> Any:
    """Compares element by element, with NaN equal to NaN."""
    return (a != b) & ((a == a) | (b == b))


def differences(expected: Any, found: Any, path: str = "") -> Iterator[Difference]:
    """Yields each leaf in which two snapshots differ. Key order does not count."""
    if isinstance(expected, dict) and isinstance(found, dict):
        if expected.keys() != found.keys():
            yield Difference(path, list(expected), list(found))
        for key in expected:
            if key in found:
                yield from differences(expected[key], found[key], f"{path}[{key!r}]")
    elif isinstance(expected, tuple) and isinstance(found, tuple):
        if len(expected) != len(found):
            yield Difference(path, expected, found)
        else:
            for index, (a, b) in enumerate(zip(expected, found, strict=True)):
                yield from differences(a, b, f"{path}[{index}]")
    elif not _same_leaf(expected, found):
        yield Difference(path, expected, found)


def same(a: Any, b: Any) -> bool:
    return next(differences(a, b), None) is None


def _same_leaf(a: Any, b: Any) -> bool:
    if isinstance(a, dict | tuple) or isinstance(b, dict | tuple):
        return False
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.dtype == b.dtype and not unequal(a, b).any()
    return np.shape(a) == np.shape(b) and not np.any(unequal(a, b))


def row_of(batch: Any, row: int, num_envs: int) -> Any:
    if isinstance(batch, dict):
        return {key: row_of(part, row, num_envs) for key, part in batch.items()}
    if isinstance(batch, tuple):
        # Gymnasium batches a Tuple space part by part, and ragged values env by env.
        by_part = all(isinstance(part, dict | tuple) or np.shape(part)[:1] == (num_envs,) for part in batch)
        if len(batch) != num_envs or (by_part and any(isinstance(part, np.ndarray) for part in batch)):
            return tuple(row_of(part, row, num_envs) for part in batch)
        return batch[row]
    return batch[row] if np.shape(batch)[:1] == (num_envs,) else batch
