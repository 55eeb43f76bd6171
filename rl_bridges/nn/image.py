"""A CNN sized to its image."""

import math

from torch import Tensor, nn

from rl_bridges.nn.layers import Part, initialised, mlp

_LARGE_SIDE = 64
_GRID_SIDE = 16
_FINAL_SIDE = 8


class ImageEncoder(Part):
    def __init__(
        self, shape: tuple[int, ...], channel_axis: int, is_bytes: bool, channels: int, dim: int
    ) -> None:
        super().__init__()
        self.shape = shape if channel_axis else (1, *shape)
        self.channels_last, self.is_bytes, self.dim = channel_axis == -1, is_bytes, dim
        depth, *sides = (self.shape[2], *self.shape[:2]) if self.channels_last else self.shape
        self.is_grid = max(sides) < _GRID_SIDE
        layers: list[nn.Module] = []
        while len(layers) < 4 or max(sides) > _FINAL_SIDE:
            stride = 4 if min(sides) >= _LARGE_SIDE else 2 if max(sides) > _FINAL_SIDE else 1
            kernel = 7 if stride == 4 else 3
            outputs = channels * (2 if layers else 1)
            layers += [initialised(nn.Conv2d(depth, outputs, kernel, stride, kernel // 2)), nn.ReLU()]
            depth, sides = outputs, [math.ceil(side / stride) for side in sides]
        self.net = nn.Sequential(*layers, nn.Flatten(), *mlp([depth * math.prod(sides), dim]))

    def forward(self, rows: Tensor) -> Tensor:
        images = rows.unflatten(1, self.shape)
        if self.channels_last:
            images = images.permute(0, 3, 1, 2)
        if self.is_bytes:
            # Small byte grids usually hold low category numbers, which dividing by 255 would flatten.
            images = images.log1p() / 2 if self.is_grid else images / 255
        return self.net(images)
