"""Clones a demonstration into one of Tianshou's algorithms."""

from typing import Any

import torch
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.data import Batch
from tianshou.utils.torch_utils import torch_train_mode

from rl_bridges.nn.cloning import clone
from tianshou_ext._columns import to_batch
from tianshou_ext.learner.groups import GroupPolicies
from tianshou_ext.module.any_space_policy import AnySpacePolicy, BatchDistribution
from tianshou_ext.module.memory import is_recurrent
from tianshou_ext.serving.bridges import bridge_from, source_for


def pretrain(
    algorithm: Any, observations: Any, actions: Any, infos: Any = None, *, updates: int = 2000
) -> list[float]:
    """Teaches a policy the given actions, and fills its statistics. Returns each update's loss.

    Args:
        algorithm: PPO, A2C or another policy gradient, on envs in `use_spaces`.
        observations: A list of raw observations.
        actions: The env's own action for each.
        infos: The env's info for each, if a mask comes from there. A method's result goes under its name.
        updates: So many minibatches are learnt from.
    """
    policy: Any = getattr(algorithm, "policy", None)
    if isinstance(policy, GroupPolicies):
        raise TypeError(f"Pretrain each of {list(policy.groups)} alone, as algorithm.groups[name].")
    if not issubclass(type(policy), ProbabilisticActorPolicy):
        raise TypeError(
            f"pretrain is for PPO, A2C and their like, found {type(algorithm).__name__}. An algorithm that "
            "acts by a Q-function would undo it in its first updates."
        )
    if is_recurrent(policy) or policy.action_bound_method == "tanh":
        raise ValueError('pretrain cannot teach a policy with a memory, or with action_bound_method="tanh".')
    bridge, is_ours = bridge_from(source_for(policy, None)), isinstance(policy, AnySpacePolicy)

    def log_likelihood(inputs: Any, chosen: Any) -> torch.Tensor:
        outputs, _ = policy.actor(to_batch(inputs), state=None, info=Batch())
        if is_ours:
            return BatchDistribution(policy.actor.encoder.plan, outputs).log_prob(
                bridge.action_keys.stored(chosen)
            )
        return policy.dist_fn(outputs).log_prob(
            torch.as_tensor(chosen, device=next(policy.parameters()).device)
        )

    with torch_train_mode(policy):
        return clone(
            bridge,
            policy,
            log_likelihood,
            (observations, actions, infos),
            is_ours or policy.action_scaling,
            updates,
        )
