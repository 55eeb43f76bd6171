"""Checks a trained network before it is served."""

from torch import nn


def require_finite_weights(network: nn.Module) -> None:
    for name, weight in network.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"The weight {name} holds NaN or infinity. Serve an earlier checkpoint.")
