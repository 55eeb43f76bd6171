"""Makes a distribution draw from an input of the model, so that the caller's seed decides."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MARGIN = 2.0**-24


class DrawsFromNoise(TorchFunctionMode):
    """Within it, torch's sampling takes its uniform numbers from `noise`, one after another.

    If those run out, it begins again at the first. `used` then tells the caller to give more.
    """

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._noise = noise.clamp(_MARGIN, 1 - _MARGIN)
        self.used: Any = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.multinomial and args[1:2] == (1,):
            # Each choice runs a race, and one with twice the chance is twice as fast.
            return (args[0] / -self._uniform(args[0]).log()).argmax(-1, keepdim=True)
        if function is torch.bernoulli and len(args) == 1:
            return (self._uniform(args[0]) < args[0]).to(args[0].dtype)
        if function is torch.normal and len(args) == 2:
            radius = (-2 * self._uniform(args[0]).log()).sqrt()
            return args[0] + args[1] * radius * (2 * math.pi * self._uniform(args[0])).cos()
        return function(*args, **kwargs or {})

    def _uniform(self, like: Tensor) -> Tensor:
        places = (torch.arange(like.numel()) + self.used) % torch.full((), self._noise.shape[0])
        self.used = self.used + like.numel()
        return self._noise.index_select(0, places).view(like.shape)
