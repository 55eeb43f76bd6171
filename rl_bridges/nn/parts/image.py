"""Defines a CNN sized to its image."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import initialised, mlp
from rl_bridges.nn.parts.base import PartEncoder, PassState
from rl_bridges.nn.parts.numbers import Numbers, compressed, knees_for
from rl_bridges.nn.reading.values import Values
from rl_bridges.spaces.nodes.box import channel_axis

_LARGE_SIDE = 64
_GRID_SIDE = 16
_FINAL_SIDE = 8

Filters = Sequence[Sequence[Any]]
"""As in RLlib's `conv_filters`, each layer has channels, kernel, stride, and "same" or "valid"."""


class ImageEncoder(PartEncoder):
    """Divides the numbers by `divisor`, compresses large ones if they are `is_open`, and applies a CNN."""

    divisor: Tensor
    knees: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...],
        is_bytes: bool,
        divisor: float,
        is_open: bool,
        channels: int,
        dim: int,
        filters: Filters | None,
        activation: Callable[[], nn.Module],
    ) -> None:
        super().__init__()
        axis = channel_axis(shape)
        self.shape = shape if axis else (1, *shape)
        self.channels_last, self.is_bytes, self.dim = axis == -1, is_bytes, dim
        self.register_buffer("divisor", torch.tensor([divisor]))
        self.register_buffer("knees", knees_for(np.array([is_open])))
        depth, *sides = (self.shape[2], *self.shape[:2]) if self.channels_last else self.shape
        self.is_grid = max(sides) < _GRID_SIDE
        layers: list[nn.Module] = []
        kernel: Any
        stride: Any
        for outputs, kernel, stride, *padding in filters or list(_filters_for(sides, channels)):
            kernel, stride = (
                size if isinstance(size, Sequence) else (size, size) for size in (kernel, stride)
            )
            margins: Any = [0 if padding == ["valid"] else size // 2 for size in kernel]
            layers += [initialised(nn.Conv2d(depth, outputs, kernel, stride, margins)), activation()]
            depth = outputs
            sides = [
                (n + 2 * m - k) // s + 1 for n, m, k, s in zip(sides, margins, kernel, stride, strict=True)
            ]
            if min(sides) < 1:
                raise ValueError(f"conv_filters {filters} leave nothing of an image of shape {shape}")
        self.net = nn.Sequential(*layers, nn.Flatten(), *mlp([depth * math.prod(sides), dim]))

    def read(self, values: Values, state: PassState) -> Tensor:
        return self.features(values.numbers(), values.like.dtype)

    def features(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        images = numbers.unflatten(1, self.shape)
        if self.channels_last:
            images = images.permute(0, 3, 1, 2)
        if self.is_bytes and self.is_grid:
            # Small byte grids usually hold low category numbers, which dividing by 255 would flatten.
            images = images.log1p() / 2
        else:
            images = compressed(images / self.divisor, self.knees)
        return self.net(images.to(dtype))


class GridEncoder(PartEncoder):
    """A small array of rank 3 may or may not be a picture, so it enters both as numbers and through a CNN."""

    def __init__(self, numbers: Numbers, image: ImageEncoder) -> None:
        super().__init__()
        self.numbers, self.image, self.dim = numbers, image, numbers.dim + image.dim

    def read(self, values: Values, state: PassState) -> Tensor:
        numbers, dtype = values.numbers(), values.like.dtype
        return torch.cat([self.numbers.features(numbers).to(dtype), self.image.features(numbers, dtype)], 1)


def _filters_for(sides: list[int], channels: int) -> Iterator[tuple[int, int, int]]:
    layers = 0
    while layers < 2 or max(sides) > _FINAL_SIDE:
        stride = 4 if min(sides) >= _LARGE_SIDE else 2 if max(sides) > _FINAL_SIDE else 1
        yield channels * (2 if layers else 1), 7 if stride == 4 else 3, stride
        layers, sides = layers + 1, [math.ceil(side / stride) for side in sides]
