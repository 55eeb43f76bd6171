"""Leads from observations to actions, in the order of Tianshou's Collector."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from tianshou.data import Batch, to_numpy

from tianshou_ext._columns import Columns, from_batch, from_rows, to_batch, to_rows
from tianshou_ext._upstream.policy import all_modules, forward_without_batch
from tianshou_ext.module.exploring import Explores


class ChosenActions(NamedTuple):
    act: Any
    """It is as the policy chose it, with exploration noise. The buffer stores this one."""
    env_act: Any
    policy_entry: dict[str, Columns]
    dist: Any
    hidden: Any


class Decider:
    """Inside `with`, the policy is in eval mode. Call `decide` under no_grad."""

    def __init__(self, policy: Any, exploration_noise: bool | None) -> None:
        """With None, it explores within a training step."""
        self._policy = policy
        self._exploration_noise = (
            policy.is_within_training_step if exploration_noise is None else exploration_noise
        )
        self._was_training = policy.training
        self._modules = all_modules(policy)
        traits = set(map(_traits, map(type, self._modules)))
        self._has_own_train = any(trait.has_own_train for trait in traits)
        self._keeps_grad = torch.is_grad_enabled() and any(trait.depends_on_grad_mode for trait in traits)
        self._forward = forward_without_batch(policy) or self._forward_policy

    def __enter__(self) -> None:
        self._set_training(False)
        self._set_exploring_unasked(False)

    def __exit__(self, *exception: object) -> None:
        self._set_training(self._was_training)
        self._set_exploring_unasked(True)

    def decide(self, obs: Columns, info: Any, hidden: Any) -> ChosenActions:
        if self._keeps_grad and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.decide(obs, info, _detached(hidden))
        obs, info = to_batch(obs), to_batch(from_rows(info))
        act, hidden, dist, entry = self._forward(obs, info, hidden)
        act = to_numpy(act)
        if self._exploration_noise:
            act = self._policy.add_exploration_noise(act, to_batch({"obs": obs, "info": info}))
        if hidden is not None:
            entry["hidden_state"] = from_batch(hidden)
        return ChosenActions(act, self._policy.map_action(act), entry, dist, hidden)

    def decide_randomly(self, action_spaces: Any, ids: np.ndarray) -> ChosenActions:
        if isinstance(action_spaces, Space):
            env_act = np.array([action_spaces.sample() for _ in ids])
        else:
            env_act = np.array([action_spaces[env].sample() for env in ids.tolist()])
        return ChosenActions(self._policy.map_action_inverse(env_act.copy()), env_act, {}, None, None)

    def given(self, env_act: Columns) -> ChosenActions:
        """Takes actions that the policy has not chosen, in the form of its `map_action`."""
        act = self._policy.map_action_inverse(to_rows(env_act).copy())
        return ChosenActions(act, to_batch(env_act), {}, None, None)

    def _forward_policy(self, obs: Any, info: Any, hidden: Any) -> tuple[Any, Any, Any, dict[str, Columns]]:
        result = self._policy(to_batch({"obs": obs, "info": info}), hidden)
        entry = from_batch(result.get("policy", {}))
        if type(entry) is not dict:
            raise RuntimeError(f"The policy's result.policy: expected a Batch, found {type(entry).__name__}")
        return result.act, result.get("state"), result.get("dist"), entry

    def _set_exploring_unasked(self, explores: bool) -> None:
        if isinstance(self._policy, Explores):
            vars(self._policy)["explores_unasked"] = explores

    def _set_training(self, training: bool) -> None:
        if self._has_own_train:
            self._policy.train(training)
        else:
            # All that Module.train does, which takes longer than a step when collects are one step long.
            for module in self._modules:
                vars(module)["training"] = training


class _Traits(NamedTuple):
    has_own_train: bool
    depends_on_grad_mode: bool
    """Under no_grad these layers switch to kernels whose results differ in the last bits."""


@functools.lru_cache(maxsize=256)
def _traits(cls: Any) -> _Traits:
    return _Traits(
        cls.train is not torch.nn.Module.train or cls.__setattr__ is not torch.nn.Module.__setattr__,
        issubclass(cls, torch.nn.RNNBase | torch.nn.MultiheadAttention),
    )


def cleared(hidden: Any, rows: np.ndarray) -> Any:
    """Gives a copy of a recurrent state in which `rows` start afresh."""
    if isinstance(hidden, torch.Tensor):
        hidden = hidden.clone()
        hidden[rows] = 0
    elif isinstance(hidden, np.ndarray):
        hidden = hidden.copy()
        hidden[rows] = None if hidden.dtype == object else 0
    elif type(hidden) is Batch:
        hidden = to_batch({key: cleared(part, rows) for key, part in hidden.items()})
    return hidden


def _detached(hidden: Any) -> Any:
    if type(hidden) is Batch:
        return to_batch({key: _detached(part) for key, part in hidden.items()})
    return hidden.detach() if isinstance(hidden, torch.Tensor) else hidden
