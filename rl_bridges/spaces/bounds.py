"""Applies the user's `max_len` and `overflow` to the parts of one or several spaces."""

from collections.abc import Collection, Mapping

import numpy as np

from rl_bridges.spaces.errors import SpaceError, brief, brief_list, shortened

MaxLen = int | Mapping[str, int] | None
MOST_ITEMS = 1_000_000
"""One observation may hold so many items at each level of its lists, even where nothing else bounds them."""


class Open(int):
    """Stands in `max_len` for a list without a bound. Its value is the number of slots that plans count on.

    That is as many as an action can name, and otherwise 1.
    """


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def below(place: str, path: str) -> str:
    """Gives the path that a part has once its whole space lies at `place`."""
    return f"{place}.{path}" if path else place


def checked_length(length: object, name: str) -> int:
    if isinstance(length, bool) or not isinstance(length, int | np.integer) or length < 1:
        raise SpaceError(f"{name} must be a whole number of at least 1, found {brief(length)}")
    return length if isinstance(length, Open) else int(length)


class Bounds:
    """Hands each variable-length part its bound, and remembers who asked so as to report gaps and typos."""

    def __init__(self, max_len: MaxLen, overflow: str = "error", keyword: str = "max_len") -> None:
        if overflow not in ("error", "truncate"):
            raise SpaceError(f'overflow must be "error" or "truncate", found {brief(overflow)}')
        self.truncate = overflow == "truncate"
        self._keyword = keyword
        self._default: int | None = None
        self._entries: dict[str, int] = {}
        if isinstance(max_len, Mapping):
            self._entries = {path: checked_length(n, f"{keyword}[{path!r}]") for path, n in max_len.items()}
        elif max_len is not None:
            self._default = checked_length(max_len, keyword)
        self.given: dict[str, int] = {}
        """It has the bound that each part seen so far was given."""
        self._unbounded: dict[str, None] = {}

    def bound_for(self, path: str, own_bound: int | None) -> int:
        bound = self._entries.get(path, self._default if own_bound is None else own_bound)
        if bound is None:
            self._unbounded[path] = None
        # A placeholder lets the walk go on, so that `verify` lists every unbounded part at once.
        self.given[path] = max(bound or 1, 1)
        return self.given[path]

    def entries_used(self) -> MaxLen:
        """Gives the user's `max_len` without the entries that named none of the parts seen so far."""
        return {path: n for path, n in self._entries.items() if path in self.given} or self._default

    def leaving_open(self) -> MaxLen:
        """Does `entries_used`, with an entry for each part that has no bound."""
        return (
            self.given | dict.fromkeys(self._unbounded, Open(1)) if self._unbounded else self.entries_used()
        )

    def verify(self, allow_unused: bool = False, allow_open: bool = False) -> None:
        unknown = [path for path in self._entries if path not in self.given]
        if unknown and not allow_unused:
            raise SpaceError(
                f"{self._keyword} has entries that name no variable-length part: {brief_list(unknown)}. "
                f"The variable-length parts are: {brief_list(self.given)}."
            )
        if self._unbounded and not allow_open:
            raise SpaceError(ask_for_bounds(self._unbounded, self._entries, self._keyword))


def ask_for_bounds(paths: Collection[str], entries: Mapping[str, int], keyword: str = "max_len") -> str:
    example = dict.fromkeys(paths, 32) | {path: n for path, n in entries.items() if path not in paths}
    return (
        f"These parts have no length bound: {brief_list(paths)}. Pass {keyword}=32 for all of them, or "
        f"{keyword}={shortened(str(example))} with the most items that each can hold."
    )


def too_many_items(count: int) -> str:
    return f"{count:,} items, but one observation may hold at most {MOST_ITEMS:,}."
