"""Has the stages of a model whose lists and Rows may have any length.

Its inputs are padded, to any number of slots. Within the model they are packed, as in live serving.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_bridges.bridge.acting.ragged_actions import ItemActions, RaggedActionMap
from rl_bridges.bridge.observing.normalize import CLIP, Normalizer
from rl_bridges.nests import map_arrays, part_at, with_part
from rl_bridges.nn.export import stages
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.ragged import Chosen, Packed, Ragged


def packed_batch(root: Node, padded: Any, count: Any, row_axes: Mapping[Node, int]) -> Packed:
    packed = Packed(_packed(root, padded, row_axes), (count,))
    packed.is_traced = True
    return packed


def with_blank_state(packed: Packed, state: Sequence[Codec]) -> Packed:
    """A framework's module may run its critic too, whose result is dropped."""
    blanks = {}
    for number, root in enumerate(map(root_of, state)):
        filler = map_arrays(
            lambda one: torch.tensor(one).expand(packed.count, *one.shape[1:]), root.filler((1,))
        )
        blanks[number] = _packed(root, filler, {})
    whole = Packed({0: packed.values, 1: blanks}, packed.lead)
    whole.is_traced, whole.without_state = True, packed
    return whole


def _packed(node: Any, padded: Any, row_axes: Mapping[Node, int]) -> Any:
    if not (node := innermost(node)).size:
        return None
    if isinstance(node, RecordNode):
        return {key: _packed(field, padded[key], row_axes) for key, field in node.fields.items()}
    if isinstance(node, ListNode):
        used = padded["mask"] != 0
        owners, slots = used.nonzero(as_tuple=True)
        items = _packed(node.item, map_arrays(lambda array: array[owners, slots], padded["values"]), row_axes)
        return Ragged(items, used.sum(1), width=used.shape[1], owners=owners, slots=slots)
    if isinstance(node, OneOfNode):
        options = {}
        for number, option in enumerate(node.options):
            (owners,) = (is_chosen := padded["index"] == number).nonzero(as_tuple=True)
            values = map_arrays(lambda array, owners=owners: array[owners], padded["options"][str(number)])
            options[str(number)] = Chosen(_packed(option, values, row_axes), is_chosen.long(), owners=owners)
        return {"index": padded["index"], "options": options}
    return Ragged.of_rows(padded, row_axes[node]) if node in row_axes else padded


def normalise(normalizer: Normalizer, packed: Packed, count: int) -> None:
    """Standardises the first `count` measurements. Nothing reads the unused rows of Rows."""
    for measurement, mean, deviation in list(normalizer.scales())[:count]:
        array, _, put = packed.find(measurement.keys)
        if not measurement.box.size:
            continue
        centre, scale = (torch.tensor(np.reshape(one, measurement.box.shape)) for one in (mean, deviation))
        put(((array.double() - centre) / scale).float().clamp(-CLIP, CLIP))


def fitted(actions: RaggedActionMap, chosen: Any, count: Any) -> Any:
    """Gives the env's actions, padded to the slots of the observation."""
    own = {part.route: _for_items(part, part_at(chosen, part.route).values) for part in actions.per_item}
    for pointer in actions.pointers:
        values = part_at(chosen, pointer.route).reshape(count, len(pointer.shift))
        own[pointer.route] = values.long() + torch.tensor(pointer.shift)
    if () in own:
        return own[()]
    for route in own:
        chosen = with_part(chosen, route, torch.zeros(count, 1))
    chosen = stages.fitted(actions.rest, chosen)
    for route, values in own.items():
        chosen = with_part(chosen, route, values)
    return chosen


def _for_items(part: ItemActions, items: Ragged) -> Any:
    values = stages.scaled(part.space, items.values, True, False)
    if not part.is_list:
        values = stages.fitted(part.map, values)
        return values.reshape(items.lengths.shape[0], items.width, *part.node.shape[1:])
    values = stages.fitted(part.map, {"mask": torch.ones_like(items.owners)[:, None], "values": values})
    return map_arrays(lambda array: items.padded(array[:, 0], items.width), values)
