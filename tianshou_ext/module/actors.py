"""Holds the actors and critics for any action space."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_bridges.nn.layers import initialised
from rl_bridges.nn.policy.distributions import is_legal
from rl_bridges.nn.policy.encoder import HeadInput, PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead, q_values, with_one_legal
from rl_bridges.nn.storing import StoredByName, without_functions
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.packed_batches import without_state
from tianshou_ext._columns import from_batch
from tianshou_ext._upstream.policy import all_modules
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.keys import with_own_keys


class Network(StoredByName):
    """`keywords` are those of a SpaceEncoder."""

    reads_state = False
    _flat_size: int | None = None
    """It is the observation's, if a critic's state follows that."""

    def __init__(
        self, bridge: BatchBridge, kind: str | None, keywords: Mapping[str, Any], **own: Any
    ) -> None:
        super().__init__()
        self._recipe = {"bridge": bridge, "kind": kind, "keywords": without_functions(keywords), **own}
        self._build(**self._recipe | {"keywords": keywords})

    def _build(self, **recipe: Any) -> None:
        bridge, kind = recipe["bridge"], recipe["kind"]
        spec, codec = bridge.spec, bridge.codec
        if spec.state and self.reads_state:
            spec, codec = spec.for_critic, spec.for_critic.codec
        self._flat_size = root_of(codec).size if spec.state else None
        self.encoder = PolicyEncoder(codec, spec.any_plan, kind, **recipe["keywords"])

    def encoded(self, obs: Any) -> HeadInput:
        obs = from_batch(with_own_keys(obs, self.encoder.plan.codec))
        return self.encoder(without_state(obs, self._flat_size) if self._flat_size else obs)

    def train(self, mode: bool = True) -> Any:
        """Each update calls this several times, and torch's own takes as long as a small forward pass."""
        modules = all_modules(self)
        if type(mode) is not bool or any(type(one).train is not nn.Module.train for one in modules[1:]):
            return super().train(mode)
        for one in modules:
            vars(one)["training"] = mode
        return self


class LogitsActor(Network):
    """Gives the logits of an ActionDistribution."""

    def _build(self, **recipe: Any) -> None:
        super()._build(**recipe)
        self.head = ActionHead(self.encoder.plan, self.encoder.output_dim, self.encoder.item_dim)

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.head(self.encoded(obs)), state

    def scores(self, obs: Any, where_masked: Callable[[Tensor], Tensor]) -> Tensor:
        logits = self.head.by_choice(self.encoded(obs))
        return logits if self.head.is_free else where_masked(logits)


class CategoricalActor(LogitsActor):
    """Acts in one Discrete, through Tianshou's own Categorical."""

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, with_one_legal), state


class QModel(LogitsActor):
    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, _best_is_legal), state


def _best_is_legal(logits: Tensor) -> Tensor:
    """Keeps illegal Q-values below the best legal one. Tianshou 2.0's plain targets ignore the mask."""
    best = q_values(top := logits.detach().amax(-1, keepdim=True))
    # Twice, because its mask takes off a margin of 1, which large values round away.
    return torch.where(is_legal(logits), logits, 2 * best.clamp(max=0) - ((best == 0) & is_legal(top)) * 1.0)


class QCritic(LogitsActor):
    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.scores(obs, q_values)


class Critic(Network):
    """Gives the value of a state or, with `action_size`, of a continuous action in it."""

    reads_state = True

    def _build(self, **recipe: Any) -> None:
        super()._build(**recipe)
        width, action_size = self.encoder.output_dim, recipe.get("action_size", 0)
        join = [initialised(nn.Linear(width + action_size, width)), nn.ReLU()] if action_size else []
        self.last = nn.Sequential(*join, nn.Linear(width, 1))

    def forward(self, obs: Any, act: Any = None, info: Any = None) -> Tensor:
        features = self.encoded(obs)["features"]
        if act is not None:
            features = torch.cat([features, torch.as_tensor(act).to(features).flatten(1)], 1)
        return self.last(features)


class Features(Network):
    """Is a `preprocess_net` for Tianshou's own continuous actors."""

    def get_output_dim(self) -> int:
        return self.encoder.output_dim

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        return self.encoded(obs)["features"], state
