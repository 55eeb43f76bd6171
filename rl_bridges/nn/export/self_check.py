"""Tries a new model beside its network. They may differ only where rounding decides, as in a near tie."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.export.session import session_for

_ROUNDING = 1e-5
"""Two runtimes' results for one layer may lie this far apart, as a share of its largest output."""
_DRAWS = 24
_TOLERANCE = 1e-3


def require_the_same_outputs(
    network: nn.Module, model: bytes, names: Sequence[str], trials: Iterable[Sequence[Tensor]]
) -> None:
    session, wrong, total = session_for(model), 0, 0
    for inputs in trials:
        expected = _outputs(network, inputs)
        if not all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(expected, _outputs(network, inputs), strict=True)
        ):
            raise RuntimeError("A network that draws random numbers when it acts cannot be exported.")
        found = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})
        differences = [_differs(*pair) for pair in zip(expected, found, strict=True)]
        if any(map(np.any, differences)):
            spreads = _spreads_under_rounding(network, inputs, expected)
            for differs, spread, own, other in zip(differences, spreads, expected, found, strict=True):
                differs &= ~(np.abs(other - own) <= spread) if own.dtype.kind == "f" else spread == 0
        wrong += int(np.any([one.reshape(len(one), -1).any(1) for one in differences], 0).sum())
        total += len(inputs[0])
    if wrong:
        raise RuntimeError(
            f"The exported model chose otherwise than the network for {wrong} of {total} random "
            "observations, where no near tie explains it, so nothing was written. A module of your own must "
            "not branch on values, or act in another way while torch traces it."
        )


def _outputs(network: nn.Module, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    return [output.numpy() for output in network(*inputs)]


def _differs(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    if expected.dtype.kind != "f":
        return np.asarray(expected != found)
    return ~np.isclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def _spreads_under_rounding(
    network: nn.Module, inputs: Sequence[Tensor], expected: list[np.ndarray]
) -> list[np.ndarray]:
    """Tells how far each output moves when every layer is disturbed as little as rounding would."""
    generator = torch.Generator().manual_seed(0)

    def disturbed(layer: nn.Module, given: Any, output: Tensor) -> Tensor:
        size = output.abs().amax(-1, keepdim=True) if output.numel() else 0
        return output + _ROUNDING * size * torch.randn(output.shape, generator=generator, dtype=output.dtype)

    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_hook(disturbed))
        draws = zip(*(_outputs(network, inputs) for _ in range(_DRAWS)), strict=True)
    return [np.abs(np.array(own, float) - clean).max(0) for own, clean in zip(draws, expected, strict=True)]
