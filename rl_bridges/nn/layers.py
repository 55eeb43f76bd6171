"""Building blocks that several encoders share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rl_bridges.spaces.errors import SpaceError


class Part(nn.Module):
    """Maps rows in one node's flat layout, `(n, node.size)`, to features, `(n, dim)`."""

    dim: int


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [initialised(nn.Linear(inputs, outputs)), activation()]
    return nn.Sequential(*layers)


def initialised(layer: nn.Linear | nn.Conv1d | nn.Conv2d) -> nn.Module:
    """Torch's default shrinks the signal at each layer, which slows these deeper stacks."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def as_mask(flags: Tensor) -> Tensor:
    used = flags == 1
    if not torch.equal(used.to(flags.dtype), flags):
        raise SpaceError(
            f"expected a mask of zeros and ones, found {flags[~used & (flags != 0)][0].item():.3g} in it. "
            "Something has scaled the encoded observations, so padding would be read as items. Normalise "
            "with use_spaces(..., normalize=True), or with new statistics of tianshou_ext.VectorEnvNormObs."
        )
    return used


def split_slots(rows: Tensor, max_len: int) -> tuple[Tensor, Tensor]:
    """A flat list as its mask `(n, max_len)` and its real items, so that padding is never read."""
    used = as_mask(rows[:, :max_len])
    return used, rows[:, max_len:].unflatten(1, (max_len, rows.shape[1] // max_len - 1))[used]


def into_slots(items: Tensor, used: Tensor) -> Tensor:
    slots = items.new_zeros(*used.shape, items.shape[-1])
    slots[used] = items
    return slots


def pooled_dim(width: int) -> int:
    return 2 * width + 1


def pool(items: Tensor, used: Tensor) -> Tensor:
    """Each list's maximum, mean and fill, all zero if it is empty. `items` must not be negative."""
    slots = into_slots(items, used)
    count = used.sum(1, keepdim=True).to(items.dtype)
    return torch.cat([slots.max(1).values, slots.sum(1) / count.clamp(min=1), count / used.shape[1]], 1)
