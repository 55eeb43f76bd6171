"""Defines PPO's loss without its metrics, of which RLlib keeps only the last minibatch's."""

from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical

from rllib_ext._upstream.learner import inherits
from rllib_ext.learner.lean import LeanLearner
from rllib_ext.module.categorical import LossTerms


class LeanPPOLearner(PPOTorchLearner, LeanLearner):
    def compute_loss_for_module(
        self, *, module_id: Any, config: Any, batch: Any, fwd_out: Any
    ) -> torch.Tensor:
        # A subclass's loss may read those metrics.
        is_whole_loss = inherits(type(self), "compute_loss_for_module", LeanPPOLearner)
        if not (self.more_minibatches_follow and is_whole_loss):
            return super().compute_loss_for_module(
                module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
            )
        module = self.module[module_id].unwrapped()
        classes = module.get_train_action_dist_cls(), module.get_exploration_action_dist_cls()
        is_plain = classes == (TorchCategorical, TorchCategorical)
        make_now, make_then = (LossTerms if is_plain else cls.from_logits for cls in classes)
        now = make_now(fwd_out[Columns.ACTION_DIST_INPUTS])
        ratios = (now.logp(batch[Columns.ACTIONS]) - batch[Columns.ACTION_LOGP]).exp()
        advantages = batch[Columns.ADVANTAGES]
        clipped = ratios.clamp(1 - config.clip_param, 1 + config.clip_param)
        losses = -torch.min(advantages * ratios, advantages * clipped)
        if config.use_critic:
            values = module.compute_values(batch, embeddings=fwd_out.get(Columns.EMBEDDINGS))
            errors = (values - batch[Columns.VALUE_TARGETS]).square().clamp(0, config.vf_clip_param)
            losses = losses + config.vf_loss_coeff * errors
        entropy_coeff = self.entropy_coeff_schedulers_per_module[module_id].get_current_value()
        if entropy_coeff != 0:
            losses = losses - entropy_coeff * now.entropy()
        if config.use_kl_loss:
            then = make_then(batch[Columns.ACTION_DIST_INPUTS])
            losses = losses + self.curr_kl_coeffs_per_module[module_id] * then.kl(now)
        if Columns.LOSS_MASK not in batch:
            return losses.mean()
        return torch.where(batch[Columns.LOSS_MASK], losses, 0).sum() / batch[Columns.LOSS_MASK].sum()
