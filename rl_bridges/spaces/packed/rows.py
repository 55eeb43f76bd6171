"""Keeps each observation of a packed batch as bytes, so that frameworks can store and shuffle rows.

A row has one record for the observation, and then, list by list, one for each item. A record holds the
arrays of one value, and the lengths of the lists in it.
"""

from collections.abc import Iterator, Sequence
from operator import countOf
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.nests import Keys, part_at
from rl_bridges.spaces.bounds import MOST_ITEMS, too_many_items
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.packed.parts import StoredParts
from rl_bridges.spaces.ragged import Chosen, Packed, Ragged


def cut(values: np.ndarray, counts: np.ndarray) -> list[bytes]:
    """Gives each row its `counts` entries of the vector."""
    data, ends = values.tobytes(), (counts.cumsum() * values.itemsize).tolist()
    return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def joined(*shares: Sequence[bytes]) -> list[bytes]:
    return list(shares[0]) if len(shares) == 1 else list(map(b"".join, zip(*shares, strict=True)))


def as_array(columns: Sequence[Sequence[bytes]], lead: tuple[int, ...]) -> np.ndarray:
    """The last axis keeps NumPy and the frameworks from taking a single row for a string."""
    rows = np.empty((len(columns[0]), len(columns)), object)
    for number, column in enumerate(columns):
        rows[:, number] = column
    return rows.reshape(*lead, len(columns))


class Reader:
    """Takes from the front of all rows at once."""

    def __init__(self, rows: list[bytes]) -> None:
        self._rows, self._at = rows, np.zeros(len(rows), np.intp)

    def take(self, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        starts, self._at = self._at, self._at + counts * dtype.itemsize
        spans = zip(self._rows, starts.tolist(), self._at.tolist(), strict=True)
        data = b"".join([row[start:end] for row, start, end in spans])
        if len(data) != counts.sum() * dtype.itemsize:
            raise SpaceError(
                "These packed observations do not fit this network. Give use_spaces the keywords of the envs "
                "that it was built for, or pass those envs as like=."
            )
        return np.frombuffer(data, dtype)

    def rest(self) -> list[Any]:
        if sum(map(len, self._rows)) == self._at.sum():
            return [b""] * len(self._rows)
        return [row[start:] for row, start in zip(self._rows, self._at.tolist(), strict=True)]


class _Field(NamedTuple):
    keys: Keys
    name: str
    start: int = 0
    below: "Sequence[_Level]" = ()
    """It has the level of a list's items, or one for each option of a OneOf."""
    is_choice: bool = False


class _Level:
    """Describes the records of the observation, of a list's items, or of one option."""

    def __init__(self, node: Node, parts: StoredParts, axes: int = 0) -> None:
        """With `axes`, the records are the rows of an array."""
        self._parts, self._fields, self._formats = parts, list[_Field](), list[Any]()
        self._has_items = not axes
        self._add(node, ("values",), axes)
        self.dtype = np.dtype(self._formats)

    def levels(self) -> Iterator["_Level"]:
        yield self
        yield from (one for field in self._fields for level in field.below for one in level.levels())

    def write(self, values: Any, counts: np.ndarray) -> Iterator[list[bytes]]:
        """`counts` has the number of records in each row."""
        if self._has_items and counts.max(initial=0) > MOST_ITEMS:
            raise SpaceError(f"obs: its lists hold {too_many_items(counts.max())}")
        records, top = np.empty(counts.sum(), self.dtype), {"values": values}
        below: list[tuple[_Level, Ragged]] = []
        for keys, name, start, levels, is_choice in self._fields:
            part = part_at(top, keys)
            if is_choice:
                records[name] = part["index"]
                below += zip(levels, part["options"].values(), strict=True)
            elif levels:
                records[name] = part.lengths
                below.append((levels[0], part))
            else:
                records[name] = np.subtract(part, start, dtype=np.int64, casting="unsafe") if start else part
        if self._fields:
            yield cut(records, counts)
        for level, part in below:
            yield from level.write(part.values, _sums(part.lengths, counts))

    def read(self, reader: Reader, counts: np.ndarray) -> Any:
        top: dict[Any, Any] = {"values": None}
        records: Any = reader.take(counts, self.dtype) if self._fields else None
        for keys, name, start, levels, is_choice in self._fields:
            part: Any = records[name].astype(np.int64) if start or levels else records[name].copy()
            if is_choice:
                chosen = [(part == number).astype(np.intp) for number in range(len(levels))]
                options = {
                    str(number): Chosen(level.read(reader, _sums(own, counts)), own)
                    for number, (level, own) in enumerate(zip(levels, chosen, strict=True))
                }
                part = {"index": part, "options": options}
            elif levels:
                part = Ragged(levels[0].read(reader, _sums(part, counts)), part)
            elif start:
                part += start
            holder = top
            for key in keys[:-1]:
                holder[key] = holder.get(key) or {}
                holder = holder[key]
            holder[keys[-1]] = part
        return top["values"]

    def _add(self, node: Any, keys: Keys, axes: int = 0) -> None:
        node, parts, name = innermost(node), self._parts, f"f{len(self._fields)}"
        if parts.is_dropped(node):
            return
        if isinstance(node, RecordNode):
            for key, field in node.fields.items():
                self._add(field, (*keys, key))
        elif isinstance(node, OneOfNode):
            self._fields.append(_Field(keys, name, 0, [_Level(one, parts) for one in node.options], True))
            self._formats.append((name, np.min_scalar_type(len(node.options))))
        elif isinstance(node, ListNode) or (node in parts.axes and not axes):
            level = (
                _Level(node.item, parts)
                if isinstance(node, ListNode)
                else _Level(node, parts, parts.axes[node])
            )
            self._fields.append(_Field(keys, name, 0, [level]))
            self._formats.append((name, "<u4"))
        else:
            dtype, start = parts.dtype_and_start(node)
            self._fields.append(_Field(keys, name, start))
            self._formats.append((name, dtype.newbyteorder("<"), node.shape[axes:]))


def _sums(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Adds up the lengths within each row."""
    if len(lengths) == len(counts) and counts.all():
        return lengths
    totals, ends = np.concatenate([[0], lengths.cumsum()]), counts.cumsum()
    return totals[ends] - totals[ends - counts]


class RowFormat:
    _latest: tuple[Any, Packed] | None = None

    def __init__(self, root: Node, parts: StoredParts) -> None:
        self._top = _Level(root, parts)
        self._blank = bytes(sum(level.dtype.itemsize for level in self._top.levels()))

    def write(self, packed: Packed) -> list[bytes]:
        shares = list(self._top.write(packed.values, np.ones(packed.count, np.intp)))
        return joined(*shares, *([packed.rest] if packed.rest else [])) if shares else [b""] * packed.count

    def read(self, column: np.ndarray) -> Packed:
        """Takes an array of bytes. A framework's filler, 0 or None, reads as empty lists and zeros."""
        rows = column.ravel().tolist()
        is_whole = countOf(map(type, rows), bytes) == len(rows)
        reader = Reader(rows if is_whole else [row if type(row) is bytes else self._blank for row in rows])
        packed = Packed(self._top.read(reader, np.ones(len(rows), np.intp)), column.shape)
        packed.rest = reader.rest()
        if not is_whole:
            packed.rest = [
                own if type(row) is bytes else None for row, own in zip(rows, packed.rest, strict=True)
            ]
        return packed

    def shared(self, column: np.ndarray) -> Packed:
        """Does the same for a caller that changes nothing. Actor, critic and referee read equal rows."""
        key, latest = (column.shape, column.ravel().tolist()), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, self.read(column)
        return latest[1]
