"""Holds the policy for the action spaces that Tianshou's own cannot take."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.data import to_numpy
from torch import Tensor
from torch.distributions import Distribution

from rl_bridges.bridge.acting.action_map import scaling, unscaling
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import map_arrays
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from tianshou_ext._columns import from_batch, from_rows, to_batch
from tianshou_ext.module.actors import LogitsActor
from tianshou_ext.spaces.keys import StorableKeys


class BatchDistribution(Distribution):
    """Is an ActionDistribution of Batches. `by_factor` gives each item's log-probability and entropy."""

    def __init__(self, plan: ActionPlan, logits: Tensor, by_factor: bool = False) -> None:
        super().__init__(logits.shape[:-1], validate_args=False)
        self.logits, self.by_factor = logits, by_factor
        self.whole = ActionDistribution(plan.actions.space, plan.pieces, logits)
        self._keys = StorableKeys(plan.actions.space)

    def sample(self, sample_shape: Any = ()) -> Any:
        return to_batch(self._keys.stored(self.whole.draw()))

    @property
    def mode(self) -> Any:
        # Tianshou deep-copies an action that is a Batch, which a tensor with a gradient does not allow.
        return to_batch(self._keys.stored(map_arrays(Tensor.detach, self.whole.draw(greedy=True))))

    @property
    def stddev(self) -> Tensor:
        """Gives the entropy, because collectors' statistics ask for a deviation that such an action lacks."""
        return self.whole.entropy().detach()[:, None]

    def log_prob(self, value: Any) -> Tensor:
        device = self.logits.device
        action = map_arrays(lambda one: torch.as_tensor(one, device=device), self._keys.restored(value))
        return self.whole.factor_logps(action) if self.by_factor else self.whole.logp(action)

    def entropy(self) -> Tensor:
        return self.whole.factor_entropies() if self.by_factor else self.whole.entropy()

    def __repr__(self) -> str:
        return f"BatchDistribution(logits: {tuple(self.logits.shape)})"


class AnySpacePolicy(ProbabilisticActorPolicy):
    """Its Boxes range over [-1, 1], and `map_action` scales them to their bounds."""

    actor: Any

    def __init__(
        self,
        *,
        actor: LogitsActor,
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
        logits, state = self.actor(batch.obs, state=state)
        by_factor = "logp_old" in batch and batch.logp_old.ndim == 2  # as PerItemPPO leaves it
        dist = BatchDistribution(self.actor.encoder.plan, logits, by_factor)
        act = dist.mode if self.deterministic_eval and not self.is_within_training_step else dist.sample()
        return to_batch({"logits": logits, "act": act, "state": state, "dist": dist})

    def map_action(self, act: Any) -> Any:
        return self._mapped(from_batch(to_numpy(act)), scaling(self.action_space, True, False))

    def map_action_inverse(self, act: Any) -> Any:
        return self._mapped(from_rows(np.asarray(act)), unscaling(self.action_space))

    def _mapped(self, act: Any, function: Any) -> Any:
        return to_batch(function(act) if function else act)


def distribution_for(spec: Spec, logits: Tensor) -> BatchDistribution:
    return BatchDistribution(spec.any_plan, logits)
