"""Makes an optimiser's step in few calls. It uses torch's private kernels for many tensors at once."""

import math
from importlib import import_module
from typing import Any

import torch

# `torch.optim` deletes its attribute of this name.
base: Any = import_module("torch.optim.optimizer")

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
    tensors = _for_the_fused_kernel(optimizer)
    if tensors is None:
        optimizer.step()
        return
    (group,), (*moving, steps) = optimizer.param_groups, map(list, zip(*tensors, strict=True))
    options = {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
    numbers: Any = {name: float(value) for name, value in options.items()}
    with torch.no_grad():
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(*moving, [], steps, weight_decay=0.0, amsgrad=False, maximize=False, **numbers)  # type: ignore[call-overload]


def _for_the_fused_kernel(optimizer: Any) -> list[tuple[torch.Tensor, ...]] | None:
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) != 1:
        return None
    # A scheduler wraps `step` only to see that it has been called once.
    if "step" in vars(optimizer) and not getattr(optimizer, "_opt_called", False):
        return None
    (group,) = optimizer.param_groups
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return None
    if base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return None
    if any(group[option] for option in _OTHER_ADAMS):
        return None
    found: list[tuple[torch.Tensor, ...]] = []
    for one in group["params"]:
        if (gradient := one.grad) is None:
            continue
        if not (state := optimizer.state.get(one)) or not one.is_cpu or one.dtype is not torch.float32:
            return None
        found.append((one, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        # The kernel reads raw memory, so it would mix up tensors whose shapes or layouts differ.
        if not one.shape == state["exp_avg"].shape == state["exp_avg_sq"].shape:
            return None
        if not all(map(torch.Tensor.is_contiguous, found[-1])) or state["step"].dtype is not torch.float32:
            return None
    return found or None
