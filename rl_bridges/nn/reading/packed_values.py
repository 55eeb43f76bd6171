"""Walks a packed batch, whose values are the real ones already."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_bridges.nn.reading.packing import Packing
from rl_bridges.nn.reading.values import Padded, Values, as_tensor
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.packed.parts import all_rows, real_rows, stored_at
from rl_bridges.spaces.ragged import Packed, Ragged


def packed_values(root: Node, packed: Packed, like: Tensor) -> Values:
    return PackedValues(innermost(root), packed.values, (packed.count,), (), None, like)


class PackedValues(Padded):
    """Its `data` is None for a part that is not stored."""

    __slots__ = ()

    def field(self, key: Any) -> "PackedValues":
        data = None if self.data is None else self.data.get(key)
        return PackedValues(innermost(self.node.fields[key]), data, self.lead, (), self.packing, self.like)

    def option(self, number: int) -> tuple[Packing, "PackedValues"]:
        chosen = self.data["options"][str(number)]
        packing = Packing(self._moved(chosen.owners), self.count, outer=self.packing)
        return packing, self._below(self.node.options[number], chosen.values, packing)

    def numbers(self, dtype: torch.dtype | None = None) -> Tensor:
        if torch.compiler.is_compiling() or not _is_numpy(self.data):
            return super().numbers(dtype)
        node = self.node
        if not isinstance(node, RecordNode | CategoricalNode):
            return self._floats(as_tensor(_of_rows(self.data).reshape(self.count, node.size)), dtype)
        # NumPy joins a few items several times faster, and sampling has few.
        is_exact = torch.float64 in (dtype, self.like.dtype)
        rows = np.zeros((self.count, node.size), np.float64 if is_exact else np.float32)
        _flatten(node, self.data, rows)
        return self._floats(rows, dtype)

    def array(self) -> Tensor:
        return as_tensor(_of_rows(self.data)).reshape(self.count, *self.node.shape)

    def items(self) -> tuple[Packing, "PackedValues"]:
        packing = self._packing_of(self.data)
        return packing, self._below(self.node.item, self.data.values, packing)

    def rows(self, node: RowsNode) -> tuple[Packing, Values]:
        if not isinstance(all_rows(self.data, node), Ragged):  # they lie within an item
            return super().rows(node)
        real = real_rows(self.data, node)
        arrays = {key: stored_at(self.data, route) for key, (route, _) in enumerate(node.arrays)}
        items = {
            key: array.values[real.values] if node.used else array.values
            for key, array in arrays.items()
            if array is not None
        }
        packing = self._packing_of(real)
        if node.used:
            packing.rows = self._moved(all_rows(self.data, node).lengths)
        return packing, self._below(node.item, items, packing)

    def edges(self, routes: list[Any], side: int, columns: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        matrices = [stored_at(self.data, route) for route in routes]
        entries = torch.stack([self._floats(as_tensor(one.values)) for one in matrices], 1)
        (found,), first = entries.any(1).nonzero(as_tuple=True), matrices[0]
        if isinstance(first.lengths, np.ndarray):  # so that no index is made for each zero
            owners = torch.searchsorted(self._moved(first.lengths.cumsum()), found, right=True)
        else:
            owners = first.owners[found]
        sides = first.sides if columns is None else stored_at(self.data, columns)
        places, sides = found - self._moved(first.starts)[owners], self._moved(sides)[owners]
        return owners, torch.stack([places // sides, places % sides], 1), entries[found]

    def _packing_of(self, items: Ragged) -> Packing:
        key = self.like.device, self.like.dtype, torch.is_inference_mode_enabled()
        if key not in items.packings:
            items.packings[key] = self._new_packing(items)
        return items.packings[key]

    def _new_packing(self, items: Ragged) -> Packing:
        owners, slots, lengths = self._moved(items.owners), self._moved(items.slots), items.lengths[:, None]
        lengths = lengths.astype(np.float32) if isinstance(lengths, np.ndarray) else lengths
        return Packing(owners, self.count, slots, items.width, self.packing, self._floats(lengths))

    def _below(self, node: Node, data: Any, packing: Packing) -> "PackedValues":
        return PackedValues(innermost(node), data, (packing.owners.shape[0],), (), packing, self.like)


def _of_rows(data: Any) -> Any:
    return data.values if isinstance(data, Ragged) else data


def _is_numpy(data: Any) -> bool:
    if isinstance(data, dict):
        return any(map(_is_numpy, data.values()))
    return isinstance(_of_rows(data), np.ndarray)


def _flatten(node: Any, data: Any, out: np.ndarray) -> None:
    if not (node := innermost(node)).size:
        return
    if isinstance(node, RecordNode):
        for key, field, span in node.spans:
            _flatten(field, data.get(key), out[:, span])
    elif isinstance(node, CategoricalNode):
        choices = _of_rows(data).reshape(len(out), len(node.widths)) + node.hot_shifts
        out[np.arange(len(out))[:, None], choices] = 1
    else:
        out[...] = _of_rows(data).reshape(out.shape)
