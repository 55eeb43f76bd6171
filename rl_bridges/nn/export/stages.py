"""Repeats a bridge's stages in torch, so that they can go into a model. Tests hold them to NumPy's."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_bridges.bridge.acting.action_map import (
    ActionMap,
    ChoicesFit,
    Function,
    NumbersFit,
    SharesFit,
    by_box,
    by_leaf,
)
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.observing.normalize import CLIP, Normalizer
from rl_bridges.bridge.observing.places import all_places
from rl_bridges.nests import part_at, with_part
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.array import EXACT_IN_FLOAT64
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode


def converted(frames: Frames, batch: Tensor) -> Tensor:
    batch = batch.float()
    batch = batch.permute(0, 2, 3, 1) if frames.channels_first else batch
    return batch / 255 if frames.is_image else batch


def shifted(codec: Codec, padded: Any) -> Any:
    for place in all_places(root_of(codec)):
        if (origin := getattr(place.node, "origin", None)) is not None:
            array = part_at(padded, place.keys)
            padded = with_part(
                padded,
                place.keys,
                array - torch.tensor(origin.astype(np.float64 if array.is_floating_point() else np.int64)),
            )
    return padded


def normalised(normalizer: Normalizer, padded: Any, flat: bool, count: int | None = None) -> Any:
    """Standardises the first `count` measurements. Those of a critic's state come last."""
    for measurement, mean, deviation in list(normalizer.scales())[:count]:
        array = part_at(padded, measurement.keys)
        numbers = (array.float() if flat else array).double()  # flattening rounds first
        numbers = numbers.reshape(array.shape[0], *measurement.starts.shape, measurement.box.size)
        numbers = ((numbers - _tensor(mean)) / _tensor(deviation)).float().clamp(-CLIP, CLIP)
        for keys, wanted in measurement.gates:
            numbers = _zero_unless(part_at(padded, keys) == wanted, numbers)
        padded = with_part(padded, measurement.keys, numbers.reshape(array.shape))
    return padded


def flattened(node: Any, padded: Any, lead: tuple[Any, ...]) -> Tensor:
    """Gives `(*lead, node.size)`. Unused slots become zeros, whatever they held."""
    node = innermost(node)
    if not node.size:
        return torch.zeros(*lead, 0)
    if isinstance(node, RecordNode):
        return torch.cat([flattened(f, padded[key], lead) for key, f in node.fields.items() if f.size], -1)
    if isinstance(node, ListNode):
        used = padded["mask"] != 0
        items = _zero_unless(used, flattened(node.item, padded["values"], (*lead, node.max_len)))
        return torch.cat([used.float(), items.reshape(*lead, node.size - node.max_len)], -1)
    if isinstance(node, OneOfNode):
        index, options = padded["index"], enumerate(node.options)
        each = [_zero_unless(index == i, flattened(o, padded["options"][str(i)], lead)) for i, o in options]
        return torch.cat([flattened(node.index, index, lead), *each], -1)
    if isinstance(node, CategoricalNode):
        owners, values = map(_tensor, node.owners_and_values())
        return (padded.reshape(*lead, len(node.widths)).index_select(-1, owners) == values).float()
    return padded.reshape(*lead, node.size).float()


def scaled(space: Space, actions: Any, normalize: bool, clip: bool) -> Any:
    def leaf(box: Any) -> tuple[Space, Function | None]:
        if not isinstance(box, spaces.Box) or not (box.is_bounded() if normalize else clip):
            return box, None
        low, high = _tensor(box.low), _tensor(box.high)
        if not normalize:
            return box, lambda values: _within(values, low, high)
        if box.dtype in (np.float32, np.float64):
            return box, lambda values: _within(low + (values + 1.0) * (high - low) / 2.0, low, high)
        return box, (lambda values: low + values) if box.low.dtype.kind in "iu" else None

    function = by_box(space, leaf)
    return function(actions) if function else actions


def fitted(actions: ActionMap, chosen: Any) -> Any:
    """Gives the env's actions, in their padded layout."""

    def leaf(space: Any) -> tuple[Space, Function | None]:
        fit: Any = actions.leaf(space)[1]

        def of_numbers(values: Tensor) -> Tensor:
            values = values.reshape(values.shape[0], *space.shape)
            if fit.is_rounded:
                values = values.double().clamp(-EXACT_IN_FLOAT64, EXACT_IN_FLOAT64).round()
            return _within(values, _tensor(space.low), _tensor(space.high)) if fit.is_clipped else values

        def of_choices(values: Tensor) -> Tensor:
            return values.reshape(values.shape[0], *space.shape).long() + _tensor(fit.start)

        def of_shares(values: Tensor) -> Tensor:
            weights = values.reshape(values.shape[0], *space.shape).clamp(0, 1)
            weights = weights + (weights.sum(-1, keepdim=True) == 0)
            return weights / weights.sum(-1, keepdim=True)

        return space, {NumbersFit: of_numbers, ChoicesFit: of_choices, SharesFit: of_shares}.get(type(fit))

    if actions.changes_nothing:
        return chosen
    function = by_leaf(actions.decoder.space if actions.decoder else actions.env_space, leaf)[1]
    return function(chosen) if function else chosen


def _tensor(array: Any) -> Tensor:
    array = np.asarray(array)
    dtype = np.promote_types(array.dtype, np.float32) if array.dtype.kind == "f" else np.int64
    return torch.tensor(array.astype(dtype))


def _within(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    dtype = torch.promote_types(values.dtype, low.dtype)
    return torch.minimum(torch.maximum(values.to(dtype), low.to(dtype)), high.to(dtype))


def _zero_unless(gate: Tensor, values: Tensor) -> Tensor:
    return torch.where(gate[(..., *[None] * (values.ndim - gate.ndim))], values, 0.0)
