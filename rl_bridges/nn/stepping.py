"""Makes an optimiser's step in few calls. Clipping uses torch's private kernels for many tensors at once."""

import math
from typing import Any

import torch

_OTHER_ADAMS = ("amsgrad", "maximize", "weight_decay", "differentiable", "capturable", "foreach", "fused")


def require_finite_loss(*losses: torch.Tensor) -> None:
    """Finite data can still overflow, and a step would then spoil every weight."""
    for loss in losses:
        if not math.isfinite(value := loss.item()):
            raise FloatingPointError(
                f"The loss is {value}, so no weight was changed. Lower the learning rate, or scale down the "
                "rewards and the observations."
            )


def total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def scale(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def step(optimizer: Any) -> None:
    """A plain Adam takes its step in one kernel. Its options and its state are as torch would leave them."""
    if not _can_fuse(optimizer):
        optimizer.step()
        return
    (group,) = optimizer.param_groups
    before, group["fused"] = group["fused"], True
    try:
        optimizer.step()
    finally:
        group["fused"] = before


def _can_fuse(optimizer: Any) -> bool:
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) != 1:
        return False
    (group,) = optimizer.param_groups
    if torch.is_tensor(group["eps"]):  # Ray 2.54 restores every option as one, which the kernel refuses
        return False
    return not any(group[option] for option in _OTHER_ADAMS) and all(
        one.grad is None or _suits_the_kernel(one, one.grad, optimizer.state.get(one))
        for one in group["params"]
    )


def _suits_the_kernel(weight: torch.Tensor, gradient: torch.Tensor, state: Any) -> bool:
    """The kernel reads raw memory, so it would mix up tensors whose shapes or layouts differ."""
    if not (state and weight.is_cpu and weight.dtype is state["step"].dtype is torch.float32):
        return False
    tensors = weight, gradient, state["exp_avg"], state["exp_avg_sq"]
    return all(one.shape == weight.shape and one.is_contiguous() for one in tensors)
