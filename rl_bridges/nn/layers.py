"""Offers building blocks that several encoders share."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv1d, nn.Conv2d)

_EPSILON_OF_RLLIB = 1e-3  # so that fcnet_use_layernorm means the same with either encoder


def mlp(
    sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU, layer_norm: bool = False
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        norm = [nn.LayerNorm(outputs, eps=_EPSILON_OF_RLLIB)] if layer_norm else []
        layers += [initialised(nn.Linear(inputs, outputs)), *norm, activation()]
    return nn.Sequential(*layers)


def initialised(layer: Layer) -> Layer:
    """Torch's default shrinks the signal at each layer, which slows these deeper stacks."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def apply_initializer(network: nn.Module, initializer: Callable[[nn.Module], object] | None) -> None:
    for layer in network.modules():
        if initializer and isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            with torch.no_grad():
                initializer(layer)


def widened(weight: nn.Parameter, inputs: int) -> nn.Parameter:
    """Adds columns for more inputs to `weight`. However many they are, they weigh as much as the others."""
    limit = math.sqrt(3 / max(inputs, 1))
    return nn.Parameter(
        torch.cat([weight.data, weight.new_empty(len(weight), inputs).uniform_(-limit, limit)], 1)
    )


def position_table(max_len: int, width: int) -> nn.Parameter:
    """Its rows are the same under every bound and seed, so that weights can move to another bound."""
    return nn.Parameter(
        torch.tensor(
            np.random.default_rng(0).normal(0, 0.5, (max_len, width)), dtype=torch.get_default_dtype()
        )
    )


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Does `tensor.to(dtype)` only if needed, since that call alone takes as long as a small layer."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
