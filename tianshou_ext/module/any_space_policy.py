"""Holds the policy for the action spaces that Tianshou's own cannot take."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.data import to_numpy
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from rl_bridges.bridge.acting.action_map import scaling, unscaling
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import map_arrays
from rl_bridges.nn.policy.ragged_distribution import distribution_of
from rl_bridges.nn.policy.ragged_logits import RaggedLogits
from rl_bridges.spaces.ragged import is_packed
from tianshou_ext._columns import from_batch, from_rows, to_batch
from tianshou_ext.module.actors import LogitsActor
from tianshou_ext.module.memory import RecurrentActor
from tianshou_ext.spaces.keys import StorableKeys


class BatchDistribution(Distribution):
    """Is an ActionDistribution of Batches.

    With a number of `factors`, it gives each item's log-probability and entropy.
    """

    def __init__(self, plan: ActionPlan, logits: Any, factors: int = 0) -> None:
        super().__init__(logits.shape[:-1], validate_args=False)
        self.logits, self._factors = logits, factors
        self.whole = distribution_of(plan.actions.space, plan.pieces, logits)
        self._keys = StorableKeys(plan.actions.space)

    def sample(self, sample_shape: Any = ()) -> Any:
        return to_batch(self._keys.stored(self.whole.draw()))

    @property
    def mode(self) -> Any:
        # Tianshou deep-copies an action that is a Batch, which a tensor with a gradient does not allow.
        return to_batch(
            self._keys.stored(
                map_arrays(lambda one: one if is_packed(one) else one.detach(), self.whole.draw(greedy=True))
            )
        )

    @property
    def stddev(self) -> Tensor:
        """Gives the entropy, because collectors' statistics ask for a deviation that such an action lacks."""
        return self.whole.entropy().detach()[:, None]

    def log_prob(self, value: Any) -> Tensor:
        device = self.logits.device
        action = map_arrays(
            lambda one: one if is_packed(one) else torch.as_tensor(one, device=device),
            self._keys.restored(value),
        )
        return self._as_columns(self.whole.factor_logps(action)) if self._factors else self.whole.logp(action)

    def entropy(self) -> Tensor:
        return self._as_columns(self.whole.factor_entropies()) if self._factors else self.whole.entropy()

    def _as_columns(self, values: Tensor) -> Tensor:
        """Fills up ragged factors to the number that the whole batch needs.

        PPO's mean over those gets the gradient of a mean over the slots, or over the real items where a list
        has no bound.
        """
        if not isinstance(self.logits, RaggedLogits):
            return values
        values = functional.pad(values, (0, max(self._factors - values.shape[1], 0)))
        plan = self.logits.plan
        lists = {rule.piece.item_lists[0] for rule in plan.rules}
        count = sum(
            self.logits.legal.items[one.name].lengths.mean() if one.is_open else one.slots for one in lists
        )
        scale = values.shape[1] / max(count + bool(plan.picks or plan.fixed.pieces), 1)
        return values.detach() + (values - values.detach()) * scale

    def __repr__(self) -> str:
        return f"BatchDistribution(logits: {tuple(self.logits.shape)})"


class AnySpacePolicy(ProbabilisticActorPolicy):
    """Its Boxes range over [-1, 1], and `map_action` scales them to their bounds."""

    actor: Any

    def __init__(
        self,
        *,
        actor: LogitsActor | RecurrentActor,
        action_space: Any,
        observation_space: Any = None,
        deterministic_eval: bool = False,
    ) -> None:
        # The base class refuses a Dict.
        arguments: Any = {"actor": actor, "dist_fn": None, "action_space": spaces.Discrete(1)}
        super().__init__(
            **arguments,
            observation_space=observation_space,
            deterministic_eval=deterministic_eval,
            action_scaling=False,
            action_bound_method=None,
        )
        self.action_space = action_space

    def forward(self, batch: Any, state: Any = None) -> Any:
        before, (logits, state) = state, self.actor(batch.obs, state=state)
        has_factors = "logp_old" in batch and batch.logp_old.ndim == 2  # as PerItemPPO leaves it
        dist = BatchDistribution(self.actor.encoder.plan, logits, has_factors and batch.logp_old.shape[1])
        if self.is_within_training_step and "adv" in batch:  # an update uses only the distribution
            return to_batch({"logits": logits, "state": state, "dist": dist})
        act = dist.mode if self.deterministic_eval and not self.is_within_training_step else dist.sample()
        result = {"logits": logits, "act": act, "state": state, "dist": dist}
        if isinstance(self.actor, RecurrentActor):  # collectors store only the state after a step
            result["policy"] = {"memory": self.actor.memory_in(before, len(logits)).numpy(force=True).copy()}
        return to_batch(result)

    def map_action(self, act: Any) -> Any:
        return self._mapped(from_batch(to_numpy(act)), scaling(self.action_space, True, False))

    def map_action_inverse(self, act: Any) -> Any:
        return self._mapped(from_rows(np.asarray(act)), unscaling(self.action_space))

    def _mapped(self, act: Any, function: Any) -> Any:
        return to_batch(function(act) if function else act)


def distribution_for(spec: Spec, logits: Tensor) -> BatchDistribution:
    return BatchDistribution(spec.any_plan, logits)
