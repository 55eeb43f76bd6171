"""Calls an RLModule without its switches of mode."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from ray.rllib.core.models.torch.heads import TorchFreeLogStdMLPHead
from ray.rllib.core.rl_module.torch import TorchRLModule


@contextlib.contextmanager
def repeated_forward(module: Any, explore: bool) -> Iterator[Callable[..., dict[str, Any]]]:
    """Gives the module's forward pass, for many calls in a row.

    Recent releases switch every submodule to eval mode and back in each call, which takes longer than a small
    network does. Here that happens once.
    """
    name = "forward_exploration" if explore else "forward_inference"
    if not _has_stock_switch(module, name):
        yield getattr(module, name)
        return
    was_training = module.training
    module.eval()
    try:
        yield getattr(module, f"_{name}")
    finally:
        if was_training:
            module.train()


def single_forward(module: Any, explore: bool) -> Callable[..., dict[str, Any]]:
    """Gives the module's forward pass, without the switch if it is in eval mode already."""
    name = "forward_exploration" if explore else "forward_inference"
    return getattr(module, f"_{name}" if needs_no_switch(module, name) else name)


def needs_no_switch(module: Any, name: str) -> bool:
    """Whether the forward method is RLlib's own, and would find the module in eval mode."""
    return not module.training and _has_stock_switch(module, name)


def _has_stock_switch(module: Any, name: str) -> bool:
    is_stock = getattr(getattr(module, name), "__func__", None) is getattr(TorchRLModule, name)
    return is_stock and _only_switches_mode(name)


@functools.cache
def _only_switches_mode(name: str) -> bool:
    """Tries RLlib's method on a stand-in that has nothing else to offer."""
    calls: list[str] = []
    batch = object()

    def forward(given: Any) -> Any:
        calls.append("forward" if torch.is_grad_enabled() else "forward without gradients")
        return given

    module = SimpleNamespace(
        training=True, eval=lambda: calls.append("eval"), train=lambda: calls.append("train")
    )
    setattr(module, f"_{name}", forward)
    try:
        with torch.enable_grad():
            result = getattr(TorchRLModule, name)(module, batch)
    except Exception:
        return False
    return result is batch and calls == ["eval", "forward", "train"]


def make_traceable(module: Any) -> None:
    """RLlib's head for `free_log_std` takes `len` of the batch, which would fix its size in an export."""
    for head in module.modules():
        if type(head) is TorchFreeLogStdMLPHead:
            head._forward = functools.partial(_mean_and_log_std, head)


def _mean_and_log_std(head: Any, inputs: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    mean, limit = head.net(inputs), head.log_std_clip_param_const
    log_std = head.log_std.clamp(-limit, limit) if head.clip_log_std else head.log_std
    return torch.cat([mean, log_std.expand_as(mean)], -1)
