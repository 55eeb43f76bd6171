"""Makes policies explore while they train, also under a Collector without `exploration_noise`."""

from typing import Any

from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import to_numpy

from rl_bridges.bridge.masking.packed_plan import packed_plan_of
from rl_bridges.bridge.masking.packed_referee import as_grid
from rl_bridges.spaces.packed_batches import read_packed
from rl_bridges.spaces.ragged import is_packed
from tianshou_ext._columns import to_batch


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


class _FindsRaggedMask(DiscreteQLearningPolicy):
    """A packed observation holds its legal items itself, and has no mask beside it for random actions."""

    def add_exploration_noise(self, act: Any, batch: Any) -> Any:
        plan: Any = getattr(getattr(self.model, "encoder", None), "plan", None)
        if is_packed(batch.obs) and plan and plan.items:
            legal = packed_plan_of(plan).legal(read_packed(plan.codec, batch.obs))
            batch = to_batch({"obs": {"mask": as_grid(legal.entries[0], legal.flags[0], legal.count)}})
        return super().add_exploration_noise(act, batch)


class ExploringQPolicy(Explores, _FindsRaggedMask):
    pass


class ExploringDeterministicPolicy(Explores, ContinuousDeterministicPolicy):
    pass
