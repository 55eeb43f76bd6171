"""Calls a policy with less work per step."""

from collections.abc import Callable
from typing import Any

import torch
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.data import (
    Batch,
)
from tianshou.exploration import GaussianNoise

from tianshou_ext._upstream import is_known_release
from tianshou_ext._upstream.batches import unchecked_batch


class UpdatesWithoutSampling(DiscreteActorPolicy):
    """Draws no actions in the updates of PPO and A2C, which use only the distribution."""

    def forward(self, batch: Any, state: Any = None) -> Any:
        if not (self.is_within_training_step and "adv" in batch):
            return super().forward(batch, state)
        logits, _ = self.actor(batch.obs, state=state, info=batch.info)
        return unchecked_batch({"logits": logits, "dist": self.dist_fn(logits)})


def all_modules(root: torch.nn.Module) -> list[Any]:
    """Gives `root.modules()` at a tenth of the cost, which one-step collects feel."""
    found: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def forward_without_batch(policy: Any) -> Callable[[Any, Any, Any], tuple[Any, Any, Any, dict]] | None:
    """Does ProbabilisticActorPolicy's forward without its result Batch, a tenth of a small policy's time.

    None for any other policy, for one with hooks or compiled, and for a Tianshou whose forward is not known.
    """
    hooks = torch.nn.modules.module
    if (
        type(policy).forward not in (ProbabilisticActorPolicy.forward, UpdatesWithoutSampling.forward)
        or type(policy).__call__ is not torch.nn.Module.__call__
        or "forward" in vars(policy)
        or getattr(policy, "_compiled_call_impl", None) is not None
        or any((policy._forward_hooks, policy._forward_pre_hooks))
        or any((hooks._global_forward_hooks, hooks._global_forward_pre_hooks))
        or ProbabilisticActorPolicy.forward.__module__ != ProbabilisticActorPolicy.__module__
        or not is_known_release()
    ):
        return None

    def forward(obs: Any, info: Any, hidden: Any) -> tuple[Any, Any, Any, dict]:
        parameters, hidden = policy.actor(obs, state=hidden, info=info)
        dist = policy.dist_fn(parameters)
        act = dist.mode if policy.deterministic_eval and not policy.is_within_training_step else dist.sample()
        return act, None if hidden is None else Batch(hidden=hidden).hidden, dist, {}

    return forward


def gaussian_noise_of(policy: Any) -> tuple[float, float]:
    """Gives the mean and the deviation with which a deterministic policy explores."""
    noise = policy.exploration_noise
    if noise is not None and type(noise) is not GaussianNoise:
        raise TypeError(f"Only GaussianNoise can be sampled when serving, found {type(noise).__name__}.")
    return (0.0, 0.0) if noise is None else (noise._mu, noise._sigma)
