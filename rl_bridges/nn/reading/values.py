"""Walks a flat or a padded batch. Only real values are ever copied or moved, and integers stay integers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rl_bridges.nests import Keys
from rl_bridges.nn.reading.constants import constant
from rl_bridges.nn.reading.packing import Packing
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.ranges import value_range
from rl_bridges.spaces.nodes.record import RecordNode, TupleNode
from rl_bridges.spaces.nodes.rows import RowsNode
from rl_bridges.spaces.nodes.sequence import ListNode

Array = Any
"""It is a tensor, or a NumPy view of one."""

_TORCH_CANNOT_INDEX = (np.uint16, np.uint32, np.uint64)


@dataclass(slots=True)
class Values(ABC):
    """Holds one node's values in a batch. Every result has a row for each, on the model's device."""

    node: Any
    data: Any
    """Its first axes are `lead`: the batch's, and then one for each list that lies above."""
    lead: tuple[int, ...]
    index: tuple[Any, ...]
    """It picks the real values along those axes, and is empty if all are real."""
    packing: Packing | None
    like: Tensor
    """It has the model's device and dtype."""

    @property
    def count(self) -> int:
        return self.index[0].shape[0] if self.index else self.lead[0]

    @abstractmethod
    def field(self, key: Any) -> Self: ...

    @abstractmethod
    def option(self, number: int) -> tuple[Packing, Self]:
        """Tells which values of a OneOf have this option, and gives those options."""

    @abstractmethod
    def numbers(self, dtype: torch.dtype | None = None) -> Tensor:
        """Gives the flat layout, as floats that are at least float32. The node holds no list."""

    @abstractmethod
    def array(self) -> Tensor:
        """Gives an array node's values in their own shape, in any exact dtype, and on any device."""

    @abstractmethod
    def _mask_and_slots(self) -> tuple[Tensor, Any]: ...

    def at(self, route: Keys) -> Self:
        for key in route:
            self = self.field(key)
        return self

    def integers(self) -> Tensor:
        """Leaves them on the input's device, where they can be checked without waiting for the model's."""
        array = self.array()
        if array.is_floating_point():
            if array.dtype.itemsize < 4 and value_range(self.node)[1] > 2 / torch.finfo(array.dtype).eps:
                raise SpaceError(
                    f"{array.dtype} cannot hold every integer of {self.node.summary()}. Pass the "
                    "observations as they are: the encoder casts them itself."
                )
            if checks_values(array) and not torch.equal(array, array.round()):
                raise SpaceError(
                    f"expected whole numbers of {self.node.summary()}, found others. Something has scaled "
                    "the encoded observations. Normalise with use_spaces(..., normalize=True)."
                )
        return array.long()

    def items(self) -> tuple[Packing, Self]:
        """Gives the real items of a list."""
        mask, slots = self._mask_and_slots()
        owners, places = _ones(self._real(mask))
        index = (*(axis[owners] for axis in self.index), places) if self.index else (owners, places)
        packing = Packing(
            self._moved(owners), self.count, self._moved(places), self.node.max_len, self.packing
        )
        packing.lengths = self._floats(_counts(owners, self.count))
        lead = (*self.lead, self.node.max_len)
        return packing, type(self)(innermost(self.node.item), slots, lead, index, packing, self.like)

    def rows(self, node: RowsNode) -> tuple[Packing, "Values"]:
        """Gives the real items of Rows that are made of arrays below this node."""
        arrays = {key: self.at(route).array() for key, (route, _) in enumerate(node.arrays)}
        if not node.used:
            packing = Packing.full(self.count, node.max_len, self.packing, self.like.device)
            items = {key: array.flatten(0, 1) for key, array in arrays.items()}
            return packing, Padded(node.item, items, (self.count * node.max_len,), (), packing, self.like)
        as_list = {"mask": self.at(node.used[0]).array(), "values": arrays}
        packing, real = Padded(node, as_list, (self.count,), (), self.packing, self.like).items()
        packing.rows = node.max_len
        return packing, real

    def edges(
        self, routes: list[Keys], side: int, columns: Keys | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the row, the two slots and the entries of each place where one of these matrices is not 0.

        They have `side` columns in the space. Unless they are square, the number of each is at `columns`.
        """
        entries = torch.stack([self.at(route).numbers() for route in routes], 2)
        owners, places = entries.any(2).nonzero(as_tuple=True)
        return owners, torch.stack([places // side, places % side], 1), entries[owners, places]

    def _chosen(self, flags: Array, node: Node, data: Any) -> tuple[Packing, Self]:
        (owners,) = _ones(flags)
        index = tuple(axis[owners] for axis in self.index) or (owners,)
        packing = Packing(self._moved(owners), self.count, outer=self.packing)
        return packing, replace(self, node=innermost(node), data=data, index=index, packing=packing)

    def _moved(self, array: Array) -> Tensor:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
        return tensor if tensor.device == self.like.device else tensor.to(self.like.device)

    def _real(self, array: Array) -> Array:
        return array[self.index] if self.index else array

    def _floats(self, array: Array, dtype: torch.dtype | None = None) -> Tensor:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
        dtype, device = dtype or torch.promote_types(self.like.dtype, torch.float32), self.like.device
        if tensor.dtype is dtype and tensor.device == device:
            return tensor
        # Images cross to the device as bytes. Some devices refuse float64.
        return tensor.to(device).to(dtype) if tensor.dtype.itemsize < 4 else tensor.to(dtype).to(device)


class _Flat(Values):
    __slots__ = ()

    def field(self, key: Any) -> "_Flat":
        node, span = self.node.field_and_span(key)
        return _Flat(innermost(node), self.data[..., span], self.lead, self.index, self.packing, self.like)

    def option(self, number: int) -> tuple[Packing, "_Flat"]:
        data = self.data[..., self.node.spans[number]]
        return self._chosen(self._real(self.data[..., number]), self.node.options[number], data)

    def numbers(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._floats(self._real(self.data), dtype)

    def array(self) -> Tensor:
        node, rows = self.node, torch.as_tensor(self._real(self.data))
        if isinstance(node, CategoricalNode):
            if len(set(node.widths)) == 1:
                choices = rows.unflatten(1, (len(node.widths), -1)).argmax(2)
            else:
                choices = torch.stack([one_hot.argmax(1) for one_hot in rows.split(node.widths, 1)], 1)
            rows = choices + constant(
                node, "start", lambda: np.ravel(node.start).astype(np.int64), rows.device
            )
        return rows.reshape(self.count, *node.shape)

    def _mask_and_slots(self) -> tuple[Tensor, Tensor]:
        max_len, size = self.node.max_len, self.node.item.size
        # Splitting the last axis never copies.
        return self.data[..., :max_len], self.data[..., max_len:].reshape(*self.lead, max_len, size)


class Padded(Values):
    __slots__ = ()

    def field(self, key: Any) -> "Padded":
        node, data = innermost(self.node.fields[key]), _field_of(self.node, self.data, key)
        return Padded(node, data, self.lead, self.index, self.packing, self.like)

    def option(self, number: int) -> tuple[Packing, "Padded"]:
        chosen = self._real(self._shaped(_entry(self.data, "index"), ())) == number
        data = _entry(_entry(self.data, "options"), str(number))
        return self._chosen(chosen, self.node.options[number], data)

    def numbers(self, dtype: torch.dtype | None = None) -> Tensor:
        node = self.node
        if not node.size:
            return self._floats(self.like.new_zeros(self.count, 0))
        if isinstance(node, RecordNode):
            return torch.cat([self.field(key).numbers(dtype) for key in node.fields], 1)
        if not isinstance(node, CategoricalNode):
            return self._floats(self.array().reshape(self.count, node.size), dtype)
        owners, values = constant(node, "one-hots", node.owners_and_values, self.like.device)
        choices = self.array().reshape(self.count, len(node.widths)).long().to(self.like.device)
        return self._floats(choices[:, owners] == values)

    def array(self) -> Tensor:
        return self._real(self._shaped(self.data, self.node.shape))

    def _mask_and_slots(self) -> tuple[Tensor, Any]:
        mask = as_tensor(_entry(self.data, "mask"))
        if mask.shape[-1:] != (self.node.max_len,):
            raise SpaceError(f"expected a mask of {self.node.max_len} slots, found shape {tuple(mask.shape)}")
        slots = _entry(self.data, "values") if self.node.item.size else None
        return self._shaped(mask, mask.shape[-1:]), slots

    def _shaped(self, array: Any, shape: tuple[int, ...]) -> Tensor:
        tensor, ending = as_tensor(array), (*self.lead[1:], *shape)
        batch = _batch_shape(tensor, ending)
        if math.prod(batch) != self.lead[0]:
            raise SpaceError(
                f"expected {self.lead[0]} values in every array, found shape {tuple(tensor.shape)}"
            )
        return tensor if len(batch) == 1 else tensor.reshape(self.lead[0], *ending)


def values_of(root: Node, observations: Any, like: Tensor) -> tuple[Values, tuple[int, ...]]:
    """Takes flat or padded observations as one batch, and also gives the leading axes that they had."""
    node = innermost(root)
    if isinstance(observations, Tensor | np.ndarray) and not _is_padded_array(node, observations):
        if observations.shape[-1:] != (root.size,):
            raise SpaceError(
                f"expected flat observations of shape (batch, {root.size}) or padded ones, found shape "
                f"{tuple(observations.shape)}. Build the encoder from their codec (env.codec)."
            )
        flat = as_tensor(observations)
        batch: tuple[int, ...] = flat.shape[:-1]
        flat = flat if len(batch) == 1 else flat.reshape(-1, root.size)
        # NumPy finds and gathers a few items several times faster, and sampling has few.
        data = flat.numpy() if _is_mere_data(flat) else flat
        return _Flat(node, data, (flat.shape[0],), (), None, like), batch
    batch = _padded_batch_shape(node, observations)
    return Padded(node, observations, (math.prod(batch),), (), None, like), batch


def checks_values(array: Array) -> bool:
    """A traced graph cannot raise errors that depend on the data, and on a GPU each check would be a wait."""
    return not torch.compiler.is_compiling() and getattr(array, "is_cpu", True)


def _is_mere_data(tensor: Tensor) -> bool:
    """Tells whether nothing follows what is done with it, as autograd and exporters do."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or tensor.requires_grad:
        return False
    return type(tensor) is Tensor and tensor.is_cpu and tensor.dtype is torch.float32


def _is_padded_array(node: Node, array: Tensor | np.ndarray) -> bool:
    """A space that is a single array has an array in both layouts."""
    if not isinstance(node, ArrayNode):
        return False
    fits_padded = array.shape[array.ndim - len(node.shape) :] == node.shape
    if array.shape[-1:] != (node.size,) or not fits_padded:
        return fits_padded
    if isinstance(node, CategoricalNode):
        tensor = as_tensor(array)
        if not tensor.is_floating_point():
            return True
        # Critics turn integers into floats too, so a lone vector must also look like a one-hot.
        return tensor.ndim == 1 and not (tensor.count_nonzero() == tensor.sum() == len(node.widths))
    return array.ndim == 1 or array.ndim > len(node.shape) > 1


def _padded_batch_shape(node: Any, padded: Any) -> tuple[int, ...]:
    """Reads the shape off the first array."""
    if isinstance(node, RecordNode):
        key = next(key for key, field in node.fields.items() if field.size)
        return _padded_batch_shape(innermost(node.fields[key]), _field_of(node, padded, key))
    if isinstance(node, ListNode):
        return as_tensor(_entry(padded, "mask")).shape[:-1]
    if isinstance(node, OneOfNode):
        return as_tensor(_entry(padded, "index")).shape
    return _batch_shape(as_tensor(padded), node.shape)


def _field_of(node: RecordNode, padded: Any, key: Any) -> Any:
    if isinstance(node, TupleNode) and not isinstance(padded, tuple | list):
        raise SpaceError(
            f"expected a tuple for a Tuple space, found {type(padded).__name__}. "
            "Tianshou cannot store tuples: use tianshou_ext.use_spaces there."
        )
    return _entry(padded, key) if node.fields[key].size else None


def _batch_shape(tensor: Tensor, ending: tuple[int, ...]) -> tuple[int, ...]:
    batch = tensor.shape[: max(tensor.ndim - len(ending), 0)]
    if tensor.shape[len(batch) :] != ending:
        raise SpaceError(f"expected an array that ends in shape {ending}, found {tuple(tensor.shape)}")
    return batch


def _entry(padded: Any, key: Any) -> Any:
    try:
        return padded[key]
    except (KeyError, IndexError, TypeError) as error:
        raise _not_encoded(padded, error) from error


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if isinstance(array, np.ndarray):
        if array.dtype in _TORCH_CANNOT_INDEX:
            array = array.astype(np.float64 if array.dtype == np.uint64 else np.int64)
        elif not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()  # torch takes neither
    try:
        return torch.as_tensor(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_encoded(array, error) from error


def _not_encoded(found: Any, error: Exception) -> SpaceError:
    return SpaceError(
        f"expected observations from codec.flatten_batch or codec.pad_batch, found {type(found).__name__} "
        f"({error!r})"
    )


def _counts(owners: Array, lists: int) -> Array:
    if isinstance(owners, np.ndarray):
        return np.bincount(owners, minlength=lists).astype(np.float32)[:, None]
    return owners.new_zeros(lists).index_add(0, owners, torch.ones_like(owners))[:, None]


def _ones(flags: Array) -> tuple[Array, ...]:
    places = flags.nonzero(as_tuple=True) if isinstance(flags, Tensor) else flags.nonzero()
    if checks_values(flags) and (wrong := flags[places] != 1).any():
        raise SpaceError(
            f"expected a mask of zeros and ones, found {flags[places][wrong][0].item():.3g} in it. "
            "Something has scaled the encoded observations, so padding would be read as items. Normalise "
            "with use_spaces(..., normalize=True), or with new statistics of tianshou_ext.VectorEnvNormObs."
        )
    return places
