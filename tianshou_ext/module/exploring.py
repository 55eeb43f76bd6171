"""Makes policies explore while they train, also under a Collector without `exploration_noise`."""

from typing import Any

from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import to_numpy


class Explores:
    """Goes before a policy's class. Collectors put a policy into eval mode, and updates into train mode."""

    training: bool
    is_within_training_step: bool
    explores_unasked = True
    """BatchedCollector turns it off, since it knows whether its user has said no."""

    def forward(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(batch, *args, **kwargs)  # type: ignore[misc]
        if self._explores_in_forward():
            result.act = super().add_exploration_noise(to_numpy(result.act), batch)  # type: ignore[misc]
        return result

    def add_exploration_noise(self, act: Any, batch: Any) -> Any:
        return act if self._explores_in_forward() else super().add_exploration_noise(act, batch)  # type: ignore[misc]

    def _explores_in_forward(self) -> bool:
        return self.explores_unasked and self.is_within_training_step and not self.training


class ExploringQPolicy(Explores, DiscreteQLearningPolicy):
    pass


class ExploringDeterministicPolicy(Explores, ContinuousDeterministicPolicy):
    pass
