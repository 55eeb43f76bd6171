"""What is wrong with a value or a space, and where."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_LISTED_IN_MESSAGE = 10


@dataclass(frozen=True)
class Mismatch:
    """One difference. `path` is Python without the subject, as in `['others'][3]`, and "" at the root."""

    path: str
    expected: str
    found: str
    what: str = "value"
    """What differs: "type", "keys", "key order", "shape", "dtype", "bounds", "length" or "value"."""
    explanation: str = ""
    """Replaces the usual wording where there is more to say."""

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
    """A short one-line rendering of `value` for messages."""
    if isinstance(value, np.generic):
        return str(value)
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, threshold=8, edgeitems=2, separator=", ").split())
    return reprlib.repr(value)


def wrong_type(path: str, expected: str, value: Any) -> Mismatch:
    return Mismatch(path, expected, type(value).__name__, "type")
