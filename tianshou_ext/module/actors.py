"""Actors and critics for any action space, and the policy for those that Tianshou's own cannot take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.data import to_numpy
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_bridges.bridge.acting.action_map import scaling, unscaling
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.nests import map_arrays
from rl_bridges.nn.layers import initialised
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from rl_bridges.nn.policy.distributions import is_legal
from rl_bridges.nn.policy.encoder import HeadInput, PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead, q_values, with_one_legal
from tianshou_ext._columns import from_batch, from_rows, to_batch
from tianshou_ext._upstream import all_modules
from tianshou_ext.spaces.keys import StorableKeys, with_own_keys


class _Network(nn.Module):
    def __init__(self, encoder: PolicyEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def encoded(self, obs: Any) -> HeadInput:
        return self.encoder(from_batch(with_own_keys(obs, self.encoder.plan.codec)))

    def train(self, mode: bool = True) -> Any:
        """Each update calls this several times, and torch's own takes as long as a small forward pass."""
        modules = all_modules(self)
        if type(mode) is not bool or any(type(one).train is not nn.Module.train for one in modules[1:]):
            return super().train(mode)
        for one in modules:
            vars(one)["training"] = mode
        return self


class LogitsActor(_Network):
    """Gives the logits of an ActionDistribution."""

    def __init__(self, encoder: PolicyEncoder) -> None:
        super().__init__(encoder)
        self.head = ActionHead(encoder.plan, encoder.output_dim, encoder.item_dim)

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.head(self.encoded(obs)), state

    def scores(self, obs: Any, where_masked: Callable[[Tensor], Tensor]) -> Tensor:
        logits = self.head(self.encoded(obs))
        return logits if self.head.is_free else where_masked(logits)


class CategoricalActor(LogitsActor):
    """For one Discrete, and Tianshou's own Categorical."""

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, with_one_legal), state


class QModel(LogitsActor):
    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, _best_is_legal), state


def _best_is_legal(logits: Tensor) -> Tensor:
    """Q-values of which no illegal one is higher. Tianshou 2.0's plain targets take the best, unmasked."""
    best = q_values(logits.detach().amax(-1, keepdim=True))
    # Twice, because its mask takes off a margin of 1, which large values round away.
    return torch.where(is_legal(logits), logits, 2 * best.clamp(max=0))


class QCritic(LogitsActor):
    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, q_values)


class Critic(_Network):
    """The value of a state or, given `action_size`, of a continuous action in it."""

    def __init__(self, encoder: PolicyEncoder, action_size: int = 0) -> None:
        super().__init__(encoder)
        width = encoder.output_dim
        join = [initialised(nn.Linear(width + action_size, width)), nn.ReLU()] if action_size else []
        self.last = nn.Sequential(*join, nn.Linear(width, 1))

    def forward(self, obs: Any, act: Any = None, info: Any = None) -> Tensor:
        features = self.encoded(obs)["features"]
        if act is not None:
            features = torch.cat([features, torch.as_tensor(act).to(features).flatten(1)], 1)
        return self.last(features)


class Features(_Network):
    """A `preprocess_net` for Tianshou's own continuous actors."""

    def get_output_dim(self) -> int:
        return self.encoder.output_dim

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.encoded(obs)["features"], state


class BatchDistribution(Distribution):
    """An ActionDistribution of Batches. `by_factor` gives each item's own log-probability and entropy."""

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
        """For collectors' statistics. Such an action has none, so this is its entropy."""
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
