"""Clones a demonstration into one of RLlib's algorithms."""

import tempfile
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI

from rl_bridges.nests import map_arrays
from rl_bridges.nn.cloning import clone
from rl_bridges.nn.live_policy import as_network_input
from rllib_ext.callbacks import replace_statistics
from rllib_ext.serving.policy import load_policy


def pretrain(
    algorithm: Algorithm, observations: Any, actions: Any, infos: Any = None, *, updates: int = 2000
) -> list[float]:
    """Teaches a policy the given actions, and fills its statistics. Returns each update's loss.

    Args:
        algorithm: A built PPO, APPO or IMPALA with one module.
        observations: A list of raw observations.
        actions: The env's own action for each.
        infos: The env's info for each, if a mask comes from there. A method's result goes under its name.
        updates: So many minibatches are learnt from.
    """
    if not isinstance(algorithm, PPO | IMPALA):
        raise TypeError(
            f"pretrain is for a built PPO, APPO or IMPALA, found {type(algorithm).__name__}. An algorithm "
            "that acts by a Q-function would undo it in its first updates."
        )
    if algorithm.config.is_multi_agent:
        raise ValueError("pretrain is for one policy, but this config is multi-agent.")
    with tempfile.TemporaryDirectory() as folder:  # the learner may be in another process
        policy = load_policy(algorithm.save_to_path(folder))
    module, bridge = policy.module.train(), policy.bridge
    if module.is_stateful():
        raise ValueError("pretrain takes single steps, so it cannot teach a policy with a memory.")

    def log_likelihood(inputs: Any, chosen: Any) -> torch.Tensor:
        inputs, chosen = map_arrays(as_network_input, (inputs, chosen))
        logits = module.forward_train({Columns.OBS: inputs})[Columns.ACTION_DIST_INPUTS]
        return module.get_train_action_dist_cls().from_logits(logits).logp(chosen)

    losses = clone(
        bridge, module, log_likelihood, (observations, actions, infos), bridge.spec.scale_actions, updates
    )
    weights = {DEFAULT_MODULE_ID: module.get_state()}
    algorithm.learner_group.set_weights(weights)
    algorithm.learner_group.foreach_learner(_copy_to_targets)
    # `sync_weights` would pass over runners that have the learner's count of updates already.
    for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
        group.foreach_env_runner(lambda runner: runner.set_state({COMPONENT_RL_MODULE: weights}))
    if bridge.normalizer:
        replace_statistics(algorithm, bridge.normalizer.get_state())
    return losses


def _copy_to_targets(learner: Any) -> None:
    """APPO compares the policy with its target network."""
    module = learner.module[DEFAULT_MODULE_ID].unwrapped()
    for main, target in module.get_target_network_pairs() if isinstance(module, TargetNetworkAPI) else ():
        target.load_state_dict(main.state_dict())
