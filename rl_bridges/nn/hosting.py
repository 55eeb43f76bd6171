"""Keeps the weights of some modules in spare rows of a layer's weight.

An optimiser's saved state loads only into the same number of parameter tensors, and Tianshou loads it before
any module can step in. So a network that a part gets by default must not add tensors to those of format 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class HostLinear(nn.Linear):
    """`layer`, with the parameters of `guests` below its own rows. In the guests they become buffers."""

    def __init__(self, layer: nn.Linear, guests: list[nn.Module]) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.places: list[tuple[nn.Module, str]] = []
        for module in (module for guest in guests for module in guest.modules()):
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.data, persistent=False)
                self.places.append((module, name))
        numbers = torch.cat([getattr(module, name).flatten() for module, name in self.places])
        spare = nn.functional.pad(numbers, (0, -len(numbers) % self.in_features)).view(-1, self.in_features)
        self.weight, self.bias = nn.Parameter(torch.cat([layer.weight.data, spare])), layer.bias

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight[: self.out_features], self.bias)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Within this, the guests compute with their present weights, and pass gradients on to them."""
        self._lend(self.weight)
        try:
            yield
        finally:
            self._lend(self.weight.detach())  # a module that holds part of a graph cannot be copied

    def _lend(self, weight: Tensor) -> None:
        shapes = [getattr(module, name).shape for module, name in self.places]
        sizes = [shape.numel() for shape in shapes]
        pieces = weight[self.out_features :].flatten()[: sum(sizes)].split(sizes)
        for (module, name), piece, shape in zip(self.places, pieces, shapes, strict=True):
            setattr(module, name, piece.view(shape))
