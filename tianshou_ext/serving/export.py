"""Exports one of Tianshou's policies as an ONNX model."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSACPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.data import Batch
from torch import Tensor

from rl_bridges import Codec
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.spec import Spec
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.export import stages
from rl_bridges.nn.export.model import State, WholePolicy, export, interface_of
from rl_bridges.nn.export.trials import random_inputs
from rl_bridges.nn.policy.encoder import PolicyEncoder
from tianshou_ext._columns import from_batch, to_batch
from tianshou_ext._sub_envs import is_vector_env, layers, sub_env_spaces
from tianshou_ext._upstream.policy import UpdatesWithoutSampling
from tianshou_ext.learner.groups import GroupPolicies
from tianshou_ext.module.any_space_policy import AnySpacePolicy, BatchDistribution
from tianshou_ext.module.exploring import Explores
from tianshou_ext.spaces.bridge import NORMALISE_INSTEAD, SERVED_BY, BatchBridge
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv


def export_policy(algorithm: Any, folder: str | os.PathLike[str], *, envs: Any = None) -> None:
    """Writes an algorithm's greedy policy into a folder, for `rl_bridges.ExportedPolicy` or any language.

    Args:
        algorithm: One of Tianshou's, or its policy. It is left as it is, and can train on.
        folder: Where policy.onnx and policy.json go. An earlier export there is replaced.
        envs: The training envs, or their `bridge`. A policy that was built for the action space of envs in
            `use_spaces` knows them, and needs none.
    """
    policy = getattr(algorithm, "policy", algorithm)
    if not isinstance(policy, Policy):
        raise TypeError(f"expected an algorithm or a policy of Tianshou's, found {type(algorithm).__name__}")
    if isinstance(policy, GroupPolicies):
        raise TypeError(f"Export each of {list(policy.groups)} alone, as algorithm.groups[name].")
    greedy, bridge = _GREEDY.get(_forward_of(policy)), _bridge_for(policy, envs)
    if bridge.follows_norm_obs or bridge.precedes_norm_obs:
        raise _cannot_export("VectorEnvNormObs")
    if greedy is None or type(policy).map_action not in (Policy.map_action, AnySpacePolicy.map_action):
        raise TypeError(
            f"{type(policy).__name__} has a forward or a map_action of its own, which cannot be exported. "
            "The policies of PPO, A2C, DQN, SAC, TD3, DDPG and their like can."
        )
    policy = copy.deepcopy(policy).cpu().eval()
    if bridge.spec.packed or any(
        isinstance(one, PolicyEncoder) and isinstance(one.net, SpaceEncoder) for one in policy.modules()
    ):
        bridge = bridge.any_size or bridge  # type: ignore[assignment]

    def choose(encoded: Any, legal: Tensor | None, state: State) -> tuple[Any, State]:
        obs = to_batch(bridge.as_stored(encoded, legal))
        chosen, following = greedy(policy, obs, state or None)
        return _mapped(policy, bridge.action_keys.restored(from_batch(chosen)), bridge), _tensors_in(
            following
        )

    export(bridge, policy, choose, _first_state(bridge, policy, choose), folder)


def _forward_of(policy: Any) -> Any:
    """Gives the forward method without the exploring of `make_algorithm`'s policies."""
    return next(
        vars(cls)["forward"] for cls in type(policy).__mro__ if "forward" in vars(cls) and cls is not Explores
    )


def _bridge_for(policy: Policy, envs: Any) -> BatchBridge:
    if envs is None:
        if (bridge := note_on(policy.action_space, SERVED_BY)) is None:
            raise ValueError(
                "This policy does not know its envs, nor how they encode. Pass envs=training_envs."
            )
        return bridge
    if isinstance(envs, BatchBridge | SeatsVectorEnv):
        return envs if isinstance(envs, BatchBridge) else envs.bridge
    if not is_vector_env(envs):
        raise TypeError(f"envs: expected a vector env or a bridge, found {type(envs).__name__}")
    if others := [type(one).__name__ for one in layers(envs)[:-1] if not isinstance(one, SpacesVectorEnv)]:
        raise _cannot_export(others[0])
    if isinstance(envs, SpacesVectorEnv):
        return envs.bridge
    observations, actions = (sub_env_spaces(envs, f"{name}_space")[0] for name in ("observation", "action"))
    return _Unencoded(Spec(Codec(observations), False, _Unchanged(actions)))


def _cannot_export(wrapper: str) -> ValueError:
    return ValueError(
        f"What {wrapper} does to observations and actions cannot be exported. {NORMALISE_INSTEAD}"
    )


class _Unchanged(ActionMap):
    def leaf(self, space: Any) -> tuple[Any, None]:
        return space, None


class _Unencoded(BatchBridge):
    def as_stored(self, encoded: Any, legal: Any) -> Any:
        return encoded


def _first_state(bridge: BatchBridge, policy: Policy, choose: Any) -> dict[str, np.ndarray]:
    """Gives zeros, which Tianshou's recurrent nets take for no state."""
    found: State = {}

    def noting(*arguments: Any) -> tuple[Any, State]:
        chosen, state = choose(*arguments)
        found.update(state)
        return chosen, {}

    interface = interface_of(bridge, {})
    with torch.no_grad():
        WholePolicy(bridge, interface, policy, noting)(
            *random_inputs(interface, 2, np.random.default_rng(0), 0.5)
        )
    return {name: np.zeros_like(tensor[0].numpy()) for name, tensor in found.items()}


def _tensors_in(state: Any) -> State:
    if state is None:
        return {}
    if not (isinstance(state, Mapping | Batch) and all(isinstance(state[k], Tensor) for k in state.keys())):  # noqa: SIM118
        raise TypeError(
            "Only a recurrent state that is a dict of tensors can be exported, as that of Tianshou's "
            "Recurrent. In place of SpaceNet's stack_num, stack in the env, with FrameStackObservation."
        )
    return dict(state.items())


def _mapped(policy: Any, chosen: Any, bridge: BatchBridge) -> Any:
    """Does `policy.map_action` in torch."""
    space = policy.action_space
    if isinstance(policy, AnySpacePolicy):
        return stages.scaled(bridge.actions.space, chosen, True, False)
    if not isinstance(space, spaces.Box):
        return chosen
    if policy.action_bound_method:
        chosen = chosen.clamp(-1.0, 1.0) if policy.action_bound_method == "clip" else chosen.tanh()
    low, high = torch.tensor(space.low), torch.tensor(space.high)
    return low + (high - low) * (chosen + 1.0) / 2.0 if policy.action_scaling else chosen


def _outputs(network: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    return network(obs, state=state, info=Batch())


def _mode(policy: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    parameters, state = _outputs(policy.actor, obs, state)
    return policy.dist_fn(parameters).mode, state


def _mode_of_any_space(policy: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    logits, state = _outputs(policy.actor, obs, state)
    return BatchDistribution(policy.actor.encoder.plan, logits).mode, state


def _best_logit(policy: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    logits, state = _outputs(policy.actor, obs, state)
    return logits.argmax(-1), state


def _squashed_mean(policy: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    (mean, _), state = _outputs(policy.actor, obs, state)
    return mean.tanh(), state


def _best_value(policy: Any, obs: Any, state: Any) -> tuple[Any, Any]:
    logits, state = _outputs(policy.model, getattr(obs, "obs", obs), state)
    values, mask = policy.compute_q_value(logits, None), getattr(obs, "mask", None)
    return (values if mask is None else values.masked_fill(mask.logical_not(), -torch.inf)).argmax(-1), state


# By the policy's `forward`, which samples or leaves torch, and so cannot be traced itself.
_GREEDY: dict[Any, Callable[[Any, Any, Any], tuple[Any, Any]]] = {
    ProbabilisticActorPolicy.forward: _mode,
    UpdatesWithoutSampling.forward: _mode,
    AnySpacePolicy.forward: _mode_of_any_space,
    DiscreteSACPolicy.forward: _best_logit,
    SACPolicy.forward: _squashed_mean,
    ContinuousDeterministicPolicy.forward: lambda policy, obs, state: _outputs(policy.actor, obs, state),
    DiscreteQLearningPolicy.forward: _best_value,
}
