"""From observations to actions, in the order of Tianshou's Collector."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from tianshou.data import Batch, to_numpy

from tianshou_ext._columns import Columns, from_batch, to_batch


class Decision(NamedTuple):
    act: Any
    """As the policy chose it, with exploration noise. The buffer stores this one."""
    env_act: Any
    policy_entry: dict[str, Columns]
    dist: Any
    hidden: Any


def decide(policy: Any, obs: Columns, info: Columns, hidden: Any, exploration_noise: bool) -> Decision:
    batch = to_batch({"obs": obs, "info": info})
    result = policy(batch, hidden)
    act = to_numpy(result.act)
    if exploration_noise:
        act = policy.add_exploration_noise(act, batch)
    entry = from_batch(result.get("policy", {}))
    if type(entry) is not dict:
        raise RuntimeError(f"The policy's result.policy: expected a Batch, found {type(entry).__name__}")
    hidden = result.get("state")
    if hidden is not None:
        entry["hidden_state"] = from_batch(hidden)
    return Decision(act, policy.map_action(act), entry, result.get("dist"), hidden)


def depends_on_grad_mode(policy: torch.nn.Module) -> bool:
    """Under no_grad these layers switch to kernels whose results differ in the last bits."""
    return any(
        isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention) for module in policy.modules()
    )


def detached(hidden: Any) -> Any:
    if type(hidden) is Batch:
        return to_batch({key: detached(part) for key, part in hidden.items()})
    return hidden.detach() if isinstance(hidden, torch.Tensor) else hidden


def decide_randomly(policy: Any, action_spaces: Any, ids: np.ndarray) -> Decision:
    if isinstance(action_spaces, Space):
        env_act = np.array([action_spaces.sample() for _ in ids])
    else:
        env_act = np.array([action_spaces[env].sample() for env in ids.tolist()])
    return Decision(policy.map_action_inverse(env_act.copy()), env_act, {}, None, None)


def cleared(hidden: Any, rows: np.ndarray) -> Any:
    """A copy of a recurrent state in which `rows` start afresh."""
    if isinstance(hidden, torch.Tensor):
        hidden = hidden.clone()
        hidden[rows] = 0
    elif isinstance(hidden, np.ndarray):
        hidden = hidden.copy()
        hidden[rows] = None if hidden.dtype == object else 0
    elif type(hidden) is Batch:
        hidden = to_batch({key: cleared(part, rows) for key, part in hidden.items()})
    return hidden
