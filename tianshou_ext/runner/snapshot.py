"""Freezes a policy and its statistics, as a player that takes raw observations."""

import copy
from typing import Any

import torch

from tianshou_ext._columns import from_batch
from tianshou_ext.module.memory import is_recurrent
from tianshou_ext.runner.acting import Decider
from tianshou_ext.spaces.bridge import BatchBridge


class Snapshot:
    """Samples its actions as it did in training, but adds no noise."""

    def __init__(self, policy: Any, bridge: BatchBridge) -> None:
        self._policy, self._bridge = copy.deepcopy((policy, bridge))
        self._policy.is_within_training_step = True
        self.has_memory = is_recurrent(policy)
        self.reset()

    def reset(self) -> None:
        self._hidden: Any = None

    def __call__(self, obs: Any, info: Any = None) -> Any:
        return self.batch([obs], [info])[0]

    def batch(self, observations: Any, infos: Any = None) -> list[Any]:
        decider = Decider(self._policy, exploration_noise=False)
        with decider, torch.no_grad():
            decision = decider.decide(self._bridge.observe(observations, infos=infos), {}, self._hidden)
        self._hidden = decision.hidden if self.has_memory else None
        return self._bridge.act(from_batch(decision.env_act))
