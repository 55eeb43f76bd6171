"""Says what is wrong with a value or a space, and where."""

import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import Space, spaces

_LISTED_IN_MESSAGE = 10
_LONGEST = 160


@dataclass(frozen=True)
class Mismatch:
    """Is one difference. `path` is Python without the subject, as in `['others'][3]`, and "" at the root."""

    path: str
    expected: str
    found: str
    what: str = "value"
    """It is "type", "keys", "key order", "shape", "dtype", "bounds", "length" or "value"."""
    explanation: str = ""
    """It replaces the usual wording where there is more to say."""

    def __str__(self) -> str:
        aspect = "" if self.what == "value" else f"{self.what} "
        text = self.explanation or f"expected {aspect}{self.expected}, found {self.found}"
        return f"{self.path}: {text}" if self.path else text


class SpaceError(ValueError):
    """A value does not fit its space, or a space cannot be encoded. `mismatches` lists every fault."""

    def __init__(self, message: str, mismatches: Sequence[Mismatch] = ()) -> None:
        super().__init__(message)
        self.mismatches = list(mismatches)


def error_listing(mismatches: Sequence[Mismatch], subject: str = "obs", suffix: str = "") -> SpaceError:
    lines = [f"{subject}{'' if m.path else ': '}{m}" for m in mismatches[:_LISTED_IN_MESSAGE]]
    if len(mismatches) > len(lines):
        lines.append(f"... and {len(mismatches) - len(lines)} more in .mismatches")
    return SpaceError("\n".join(lines) + suffix, mismatches)


def brief(value: Any) -> str:
    """Renders any value as one short line."""
    return shortened(_Brief().repr(value))


def brief_space(space: Space) -> str:
    """Renders any space as one short line. A small one reads as its `repr`."""
    text = " ".join(repr(space).split())
    if len(text) > _LONGEST and (parts := _parts_of(space)):
        text = f"{type(space).__name__}({', '.join(parts)})"
    return shortened(text)


def brief_list(items: Iterable[Any]) -> str:
    """Renders keys, paths or ids as a list, with as many whole items as fit a short line."""
    texts = [shortened(repr(item)) for item in items]
    fitting = sum(end <= _LONGEST + 2 for end in accumulate(len(text) + 2 for text in texts))
    rest = [f"... and {len(texts) - fitting} more"] if fitting < len(texts) else []
    return f"[{', '.join(texts[:fitting] + rest)}]"


def shortened(text: str, longest: int = _LONGEST) -> str:
    """Makes one line of `text`, and leaves out the middle of a long one."""
    line = re.sub(r"\n\s*", " ", text)
    kept = (longest - 5) // 2
    return line if len(line) <= longest else f"{line[:kept]} ... {line[-kept:]}"


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Space):
            return brief_space(x)
        if isinstance(x, np.generic):
            return str(x)
        if isinstance(x, np.ndarray):
            return _brief_array(x)
        return super().repr1(x, level)


def _brief_array(array: np.ndarray) -> str:
    def line(values: np.ndarray) -> str:
        return " ".join(np.array2string(values, threshold=8, edgeitems=2, separator=", ").split())

    # NumPy keeps four entries of each axis, which is thousands at a high rank.
    if math.prod(min(size, 4) for size in array.shape) <= _LONGEST and len(text := line(array)) <= _LONGEST:
        return text
    return f"{line(array.ravel())} of shape {array.shape}"


def _parts_of(space: Any) -> list[str]:
    if isinstance(space, spaces.Box):
        return [f"low {_range(space.low)}", f"high {_range(space.high)}", str(space.shape), str(space.dtype)]
    if isinstance(space, spaces.MultiDiscrete):
        start = [f"start {_range(space.start)}"] if space.start.any() else []
        return [f"n {_range(space.nvec)}", *start, str(space.shape)]
    if isinstance(space, spaces.Dict):
        return [f"{key!r}: {brief_space(part)}" for key, part in space.items()]
    if isinstance(getattr(space, "spaces", None), tuple):
        return list(map(brief_space, space.spaces))
    names = "feature_space", "child_space", "node_space", "edge_space", "max_len", "stack"
    return [brief(getattr(space, name)) for name in names if hasattr(space, name)]


def _range(array: np.ndarray) -> str:
    low, high = array.min(), array.max()
    return str(low) if low == high else f"{low!s} to {high!s}"


def wrong_type(path: str, expected: str, value: Any) -> Mismatch:
    return Mismatch(path, expected, type(value).__name__, "type")
