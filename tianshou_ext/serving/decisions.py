"""Reads actions, probabilities and values off Tianshou's networks.

A policy's own `forward` samples or leaves torch, so it cannot be traced. Each known one has a class here.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from gymnasium import spaces
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.a2c import ActorCriticOnPolicyAlgorithm
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSACPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.data import Batch
from torch import Tensor, nn
from torch.distributions import Categorical, Independent

from rl_bridges.nn.export import stages
from rl_bridges.nn.policy.decision import Decision, drawn_from, epsilon_greedy
from rl_bridges.nn.policy.distributions import is_legal
from tianshou_ext._columns import from_batch, to_batch
from tianshou_ext._upstream.batches import unchecked_batch
from tianshou_ext._upstream.policy import UpdatesWithoutSampling, gaussian_noise_of
from tianshou_ext._upstream.sequences import MEMORY, SEEN
from tianshou_ext.module.actors import LogitsActor
from tianshou_ext.module.any_space_policy import AnySpacePolicy, BatchDistribution
from tianshou_ext.module.exploring import Explores
from tianshou_ext.module.memory import RememberingCritic
from tianshou_ext.spaces.bridge import BatchBridge


def serving_parts(algorithm: Any) -> dict[str, Any]:
    """Gives the keywords of ServedNetworks. A policy without its algorithm has no critic."""
    policy = getattr(algorithm, "policy", algorithm)
    if not isinstance(policy, Policy):
        raise TypeError(f"expected an algorithm or a policy of Tianshou's, found {type(algorithm).__name__}")
    is_on_policy = isinstance(algorithm, ActorCriticOnPolicyAlgorithm)
    has_critics = is_on_policy or isinstance(
        policy, DiscreteSACPolicy | SACPolicy | ContinuousDeterministicPolicy
    )
    critics = [
        getattr(algorithm, name) for name in ("critic", "critic2") if has_critics and hasattr(algorithm, name)
    ]
    is_scaled = is_on_policy and algorithm.return_scaling
    value_scale = float(algorithm.ret_rms.var) ** 0.5 if is_scaled else 1.0
    return {"policy": policy, "critics": critics, "value_scale": value_scale}


class ServedNetworks(nn.Module):
    """The critics give their values in units of `value_scale`."""

    def __init__(
        self, bridge: BatchBridge, policy: Any, critics: list[nn.Module], value_scale: float
    ) -> None:
        super().__init__()
        forward = next(
            vars(cls)["forward"]
            for cls in type(policy).__mro__
            if "forward" in vars(cls) and cls is not Explores
        )
        if forward not in _BY_FORWARD or type(policy).map_action not in (
            Policy.map_action,
            AnySpacePolicy.map_action,
        ):
            raise TypeError(
                f"{type(policy).__name__} has a forward or a map_action of its own, which cannot be exported "
                "or served. The policies of PPO, A2C, DQN, SAC, TD3, DDPG and their like can."
            )
        self.bridge, self.policy, self._decision_class = bridge, policy, _BY_FORWARD[forward]
        # Serving has no state for a critic that reads one.
        self.critics, self.value_scale = nn.ModuleList([] if bridge.spec.state else critics), value_scale

    def decide(self, inputs: Any, state: Any) -> Decision:
        return self._decision_class(self, to_batch(inputs), state)


class _Decision(Decision):
    def __init__(self, networks: ServedNetworks, obs: Any, state: Any) -> None:
        self.networks, self.policy, self.obs, self.state = networks, networks.policy, obs, state

    @cached_property
    def outputs(self) -> tuple[Any, Any]:
        return self.policy.actor(self.obs, state=self.state, info=Batch())

    @abstractmethod
    def choose(self, explore: bool) -> Any:
        """Gives what the policy's `forward` would."""

    def action(self, explore: bool) -> tuple[Any, Any]:
        chosen = self.networks.bridge.action_keys.restored(from_batch(self.choose(explore)))
        return self._mapped(chosen), self.outputs[1]

    def probabilities(self) -> dict[str, Tensor]:
        return {}

    def value(self) -> Tensor | None:
        values = [self.value_by(critic) for critic in self.networks.critics]
        return torch.stack(values).amin(0) * self.networks.value_scale if values else None

    def value_by(self, critic: Any) -> Tensor:
        return critic(self.obs, self.choose(False))[:, 0]

    def _mapped(self, chosen: Any) -> Any:
        """Does `policy.map_action` in torch."""
        policy, space = self.policy, self.policy.action_space
        if isinstance(policy, AnySpacePolicy):
            return stages.scaled(self.networks.bridge.actions.space, chosen, True, False)
        if not isinstance(space, spaces.Box):
            return chosen
        if policy.action_bound_method:
            chosen = chosen.clamp(-1.0, 1.0) if policy.action_bound_method == "clip" else chosen.tanh()
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        return low + (high - low) * (chosen + 1.0) / 2.0 if policy.action_scaling else chosen


class _FromDistribution(_Decision):
    @cached_property
    def distribution(self) -> Any:
        if isinstance(self.policy, AnySpacePolicy):
            return BatchDistribution(self.policy.actor.encoder.plan, self.outputs[0])
        return self.policy.dist_fn(self.outputs[0])

    def choose(self, explore: bool) -> Any:
        return self.distribution.sample() if explore else self.distribution.mode

    def probabilities(self) -> dict[str, Tensor]:
        if isinstance(own := self.distribution, BatchDistribution):
            return own.whole.probabilities()
        own = own.base_dist if isinstance(own, Independent) else own
        return {"": own.probs.flatten(1)} if isinstance(own, Categorical) else {}

    def value_by(self, critic: Any) -> Tensor:
        if not isinstance(critic, RememberingCritic):
            return critic(self.obs).flatten()
        memory = self.policy.actor.memory_in(self.state, self.outputs[1]["hidden"].shape[0])
        return critic(unchecked_batch({SEEN: self.obs, MEMORY: memory})).flatten()


class _DiscreteSAC(_Decision):
    def choose(self, explore: bool) -> Tensor:
        return drawn_from(self.probabilities()[""]) if explore else self.outputs[0].argmax(-1)

    def probabilities(self) -> dict[str, Tensor]:
        return {"": self.outputs[0].softmax(-1)}

    def value_by(self, critic: Any) -> Tensor:
        return critic.scores(self.obs, _legal_values) if isinstance(critic, LogitsActor) else critic(self.obs)


class _SAC(_Decision):
    def choose(self, explore: bool) -> Tensor:
        mean, deviation = self.outputs[0]
        return (torch.normal(mean, deviation) if explore else mean).tanh()


class _Deterministic(_Decision):
    def choose(self, explore: bool) -> Tensor:
        if not explore:
            return self.outputs[0]
        mean, deviation = gaussian_noise_of(self.policy)
        return torch.normal(self.outputs[0] + mean, torch.full_like(self.outputs[0], deviation))


class _QLearning(_Decision):
    @cached_property
    def outputs(self) -> tuple[Any, Any]:
        model, obs = self.policy.model, getattr(self.obs, "obs", self.obs)
        if isinstance(model, LogitsActor):
            return model.scores(obs, _legal_values), None
        logits, state = model(obs, state=self.state, info=Batch())
        values, mask = self.policy.compute_q_value(logits, None), getattr(self.obs, "mask", None)
        return values if mask is None else values.masked_fill(mask.logical_not(), -torch.inf), state

    def choose(self, explore: bool) -> Tensor:
        return drawn_from(self.probabilities()[""]) if explore else self.value().argmax(-1)

    def probabilities(self) -> dict[str, Tensor]:
        return {"": epsilon_greedy(self.value(), self.policy.eps_training)}

    def value(self) -> Tensor:
        return self.outputs[0]


def _legal_values(logits: Tensor) -> Tensor:
    return logits.masked_fill(~is_legal(logits), -torch.inf)


_BY_FORWARD: dict[Any, Any] = {
    ProbabilisticActorPolicy.forward: _FromDistribution,
    UpdatesWithoutSampling.forward: _FromDistribution,
    AnySpacePolicy.forward: _FromDistribution,
    DiscreteSACPolicy.forward: _DiscreteSAC,
    SACPolicy.forward: _SAC,
    ContinuousDeterministicPolicy.forward: _Deterministic,
    DiscreteQLearningPolicy.forward: _QLearning,
}
