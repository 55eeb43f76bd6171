"""Defines a learner that makes RLlib's update with fewer calls."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from ray.rllib.policy.sample_batch import MultiAgentBatch

from rl_bridges.nn import stepping
from rllib_ext._upstream.learner import LearnerSteps, MinibatchPlan, inherits
from rllib_ext._upstream.metrics import make_quick
from rllib_ext.learner.minibatches import has_plain_rows, minibatches
from rllib_ext.learner.train_batch import joined_batch, obstacle_to_joining

logger = logging.getLogger("rllib_ext")


class LeanLearner(LearnerSteps):
    """Goes after an algorithm's learner among the bases, so that what that one overrides still holds."""

    stock_connectors_reason: str | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        make_quick(self.metrics)

    def batch_of(self, episodes: list[Any], connectors: list[Any]) -> MultiAgentBatch | None:
        obstacle = obstacle_to_joining(connectors, self.module, episodes)
        if obstacle is None:
            return joined_batch(
                connectors, self.module, episodes, self.metrics, self.config.learner_config_dict
            )
        if self.stock_connectors_reason is None:
            logger.warning("The learner builds its batches with RLlib's connectors, because %s.", obstacle)
        self.stock_connectors_reason = obstacle
        return None

    def minibatches_of(self, plan: MinibatchPlan) -> Iterable[MultiAgentBatch] | None:
        return self._counting_down(plan) if has_plain_rows(plan.batch) else None

    def _counting_down(self, plan: MinibatchPlan) -> Iterator[MultiAgentBatch]:
        try:
            for number, minibatch in enumerate(minibatches(*plan), start=1):
                self.more_minibatches_follow = number < plan.total
                yield minibatch
        finally:
            self.more_minibatches_follow = False

    def descend(self, losses: dict[str, Any]) -> None:
        """Where nothing would be logged and no step is overridden, one pass over the gradients serves all."""
        stepping.require_finite_loss(*losses.values())
        optimizers = self.plain_optimizers() or []
        config = self.config
        is_usual = config.grad_clip_by == "global_norm" and not config.algorithm_config_overrides_per_module
        is_usual = is_usual and len(optimizers) == 1 and all(loss.requires_grad for loss in losses.values())
        if not (self.more_minibatches_follow and self._has_own_steps_only and is_usual):
            super().descend(losses)
            return
        parameters = [one for group in optimizers[0].param_groups for one in group["params"]]
        for one in parameters:
            one.grad = None
        torch.autograd.backward(list(losses.values()))
        gradients = [one.grad for one in parameters if one.grad is not None]
        if _clipped(gradients, config.grad_clip or math.inf) is None:
            named = {self.get_param_ref(one): one.grad for one in parameters}
            self.apply_gradients(self.postprocess_gradients(named))
        else:
            stepping.step(optimizers[0])

    @cached_property
    def _has_own_steps_only(self) -> bool:
        steps = (
            "compute_gradients",
            "postprocess_gradients",
            "postprocess_gradients_for_module",
            "apply_gradients",
        )
        return all(inherits(type(self), step, LeanLearner) for step in steps)

    def clip_gradients(self, gradients: dict[Any, Any], *, grad_clip: float, grad_clip_by: str) -> Any:
        if (
            grad_clip_by == "global_norm"
            and (norm := _clipped(list(gradients.values()), grad_clip)) is not None
        ):
            return norm
        return super().clip_gradients(gradients, grad_clip=grad_clip, grad_clip_by=grad_clip_by)

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        optimizers = self.plain_optimizers()
        if optimizers and self.holds_gradients(gradients_dict) and _has_finite_gradients(optimizers):
            for optimizer in optimizers:
                stepping.step(optimizer)
        else:
            super().apply_gradients(gradients_dict)


def _clipped(gradients: list[torch.Tensor], limit: float) -> torch.Tensor | None:
    """Clips in place, and returns the norm before. Does nothing to gradients that RLlib treats specially."""
    if not _are_dense(gradients) or not math.isfinite(
        length := float(norm := stepping.total_norm(gradients))
    ):
        return None
    if length + 1e-6 > limit:
        stepping.scale(gradients, limit / (norm + 1e-6))
    return norm


def _has_finite_gradients(optimizers: list[torch.optim.Optimizer]) -> bool:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    gradients = [one.grad for group in groups for one in group["params"] if one.grad is not None]
    return _are_dense(gradients) and math.isfinite(stepping.total_norm(gradients))


def _are_dense(gradients: list[torch.Tensor]) -> bool:
    return bool(gradients) and not any(gradient.is_sparse for gradient in gradients)
