"""Brings either layout to one float tensor in the flat layout, on the model's device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode, TupleNode
from rl_bridges.spaces.nodes.sequence import ListNode


def as_flat(root: Node, observations: Any, like: Tensor) -> Tensor:
    """`observations`, flat or padded, as a tensor of shape `(..., root.size)` with the dtype of `like`."""
    if isinstance(observations, Tensor | np.ndarray) and not _is_padded_array(innermost(root), observations):
        if observations.shape[-1:] != (root.size,):
            raise SpaceError(
                f"expected flat observations of shape (batch, {root.size}) or padded ones, found shape "
                f"{tuple(observations.shape)}. Build the encoder from their codec (env.codec)."
            )
        return _tensor(observations, like).to(like.dtype)
    try:
        return _flatten_padded(root, observations, like)
    except (KeyError, IndexError, TypeError) as error:
        raise SpaceError(
            f"expected observations from codec.flatten_batch or codec.pad_batch, found "
            f"{type(observations).__name__} ({error!r})"
        ) from error


def _is_padded_array(node: Node, array: Tensor | np.ndarray) -> bool:
    """A space that is a single array has an array in both layouts."""
    if not isinstance(node, ArrayNode):
        return False
    if array.shape[-1:] != (node.size,) or array.ndim < 2:
        return array.shape[array.ndim - len(node.shape) :] == node.shape
    if isinstance(node, CategoricalNode):
        return not (array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f")
    return (
        len(node.shape) > 1 and array.ndim > len(node.shape) and array.shape[-len(node.shape) :] == node.shape
    )


def _tensor(array: Any, like: Tensor) -> Tensor:
    if isinstance(array, np.ndarray) and (not array.flags.writeable or min(array.strides, default=0) < 0):
        array = array.copy()  # torch takes neither
    # Images cross to the device as bytes, and become floats only there.
    return torch.as_tensor(array, device=like.device)


def _flatten_padded(node: Node, padded: Any, like: Tensor) -> Tensor:
    """Unused slots keep whatever they hold: the encoders never read them."""
    node = innermost(node)
    if isinstance(node, ArrayNode):
        return _flatten_array(node, _tensor(padded, like), like)
    if isinstance(node, ListNode):
        slots = [_flatten_padded(node.item, padded["values"], like).flatten(-2)] if node.item.size else []
        mask = _tensor(padded["mask"], like).to(like.dtype)
        if mask.shape[-1] != node.max_len:
            raise SpaceError(f"expected a mask of {node.max_len} slots, found {mask.shape[-1]}")
        return torch.cat([mask, *slots], -1)
    if isinstance(node, OneOfNode):
        parts: list[tuple[Node, Any]] = [(node.index, padded["index"])]
        parts += [(option, padded["options"][str(i)]) for i, option in enumerate(node.options)]
    else:
        assert isinstance(node, RecordNode)
        if isinstance(node, TupleNode) and not isinstance(padded, tuple | list):
            raise SpaceError(
                f"expected a tuple for a Tuple space, found {type(padded).__name__}. "
                "Tianshou cannot store tuples: use tianshou_ext.use_spaces there."
            )
        parts = [(field, padded[key]) for key, field in node.fields.items()]
    return torch.cat([_flatten_padded(part, value, like) for part, value in parts if part.size], -1)


def _flatten_array(node: ArrayNode, array: Tensor, like: Tensor) -> Tensor:
    lead = array.shape[: array.ndim - len(node.shape)]
    if array.shape[len(lead) :] != node.shape:
        raise SpaceError(f"expected an array that ends in shape {node.shape}, found {tuple(array.shape)}")
    if not isinstance(node, CategoricalNode):
        return array.reshape(*lead, node.size).to(like.dtype)
    # For each flat column: which choice it belongs to, and which value switches it on.
    owners = np.repeat(np.arange(len(node.widths)), node.widths)
    values = np.arange(node.size) - node.firsts[owners] + np.ravel(node.start).astype(np.int64)[owners]
    choices = array.reshape(*lead, len(node.widths)).long()
    return (choices[..., _tensor(owners, like)] == _tensor(values, like)).to(like.dtype)
