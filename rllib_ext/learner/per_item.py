"""Defines PPO for one action per item."""

from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import POLICY_LOSS_KEY


class PerItemPPOLearner(PPOTorchLearner):
    """Clips a ratio for each item. The product of 50 ratios would leave the clip range at the first step."""

    def compute_loss_for_module(
        self, *, module_id: Any, config: Any, batch: Any, fwd_out: Any
    ) -> torch.Tensor:
        arguments = {"module_id": module_id, "config": config, "fwd_out": fwd_out}
        cls = self.module[module_id].unwrapped().get_train_action_dist_cls()
        if not any(piece.items for piece in getattr(cls, "pieces", ())):
            return super().compute_loss_for_module(batch=batch, **arguments)
        now = cls.from_logits(fwd_out[Columns.ACTION_DIST_INPUTS]).whole
        then = cls.from_logits(batch[Columns.ACTION_DIST_INPUTS]).beside(now)
        logps, advantages = now.factor_logps(batch[Columns.ACTIONS]), batch[Columns.ADVANTAGES][..., None]
        is_real = batch.get(Columns.LOSS_MASK, torch.ones_like(logps[..., 0], dtype=torch.bool))
        counts = now.factors_in_use() & is_real[..., None]
        ratios = torch.where(counts, logps - then.factor_logps(batch[Columns.ACTIONS]), 0).exp()
        clipped = ratios.clamp(1 - config.clip_param, 1 + config.clip_param)
        policy_loss = -(torch.min(advantages * ratios, advantages * clipped) * counts).sum() / is_real.sum()
        # Without advantages, RLlib's loss is all but the surrogate.
        neutral = {
            Columns.ADVANTAGES: torch.zeros_like(batch[Columns.ADVANTAGES]),
            Columns.ACTION_LOGP: logps.detach().sum(-1),
        }
        rest = super().compute_loss_for_module(batch={**batch, **neutral}, **arguments)
        self.metrics.log_value((module_id, POLICY_LOSS_KEY), policy_loss, window=1)
        return policy_loss + rest
