"""Makes the random inputs with which a model is traced and tried."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_bridges.export.folder import Interface
from rl_bridges.export.ports import Port
from rl_bridges.nests import Keys
from rl_bridges.spaces.codec import plan_of
from rl_bridges.spaces.nodes.graph import LinkNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.plan import Network

_WIDEST = 1e9
_NOISE = 997
_MOST_ITEMS = 32
"""More would show nothing new, and attention and message passing grow with their square."""


def random_inputs(
    interface: Interface, count: int, rng: np.random.Generator, fill: float, size: int = 5
) -> tuple[Tensor, ...]:
    """About the share `fill` of each list's first slots is used. Each free axis has `size` rows."""
    arrays = []
    for port in interface.observation_ports + interface.mask_ports:
        shape = (count, *(size + axis.extra if axis else n for n, axis in port.sizes()))
        is_flags = interface.checks.get(port.name) == "flags"
        array = rng.random(shape) < 0.7 if is_flags else _random(port, shape, rng, fill)
        if port.keys in _matrices(interface) and shape[1] > _MOST_ITEMS:
            array = array * (rng.random(shape) < 4 / shape[1])
        arrays.append(np.asarray(array, port.dtype))
    arrays += [
        first + rng.normal(0, 0.1, (count, *first.shape)).astype(first.dtype)
        for first in interface.state.values()
    ]
    arrays += [rng.random(_NOISE, np.float32)] if interface.scoring else []
    return tuple(map(torch.tensor, arrays))


def _matrices(interface: Interface) -> list[Keys]:
    codec = interface.observations
    return [route for route, plan in plan_of(codec).fields() if plan.network is Network.EDGES]


def _random(port: Port, shape: tuple[int, ...], rng: np.random.Generator, fill: float) -> Any:
    node = port.node
    if isinstance(node, ListNode):
        return np.arange(shape[-1]) < rng.binomial(min(shape[-1], _MOST_ITEMS), fill, (*shape[:-1], 1))
    if isinstance(node, OneOfNode):
        return rng.integers(len(node.options), size=shape)
    # Bounds may be too far apart to subtract.
    own = shape[len(shape) - len(node.shape) :]
    low, high = (_wrapped(np.clip(end.astype(np.float64), -_WIDEST, _WIDEST), own) for end in ends(node))
    if isinstance(node, LinkNode):
        high = np.minimum(high, 4)
    if node.dtype.kind != "f":
        return rng.integers(low.astype(int), high.astype(int), shape, endpoint=True)
    return np.where(
        high - low < _WIDEST, rng.uniform(low, high, shape), rng.normal(size=shape).clip(low, high)
    )


def _wrapped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array
