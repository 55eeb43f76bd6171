"""Turns a plan into a config of RLlib's."""

import math
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from rl_bridges.pool.seeds import check_seed
from rl_bridges.training.plan import Plan, plan_for
from rl_bridges.training.settings import COUNT_OR_ZERO, checked
from rllib_ext.config.batching import use_batching
from rllib_ext.config.players import use_players
from rllib_ext.config.pool import use_envpool
from rllib_ext.config.spaces import use_spaces
from rllib_ext.learner.train_batch import SHUFFLED_REAL_STEPS

_LAST_RATE = 0.01
"""Beyond its steps, a run goes on with this share of the learning rate."""


def make_config(
    env: Any,
    algorithm: str = "ppo",
    *,
    steps: int,
    seed: int | None = None,
    spaces: Mapping[str, Any] | None = None,
    runners: int = 0,
    **settings: Any,
) -> AlgorithmConfig:
    """Gives a config with the settings of `rl-bridges train`, which you can change as any other.

    Args:
        env: A TARGET of the command line, or a function that builds a Gymnasium or a PettingZoo env.
        algorithm: "ppo", "dqn" or "sac".
        steps: How long you will train. PPO's learning rate falls over these.
        seed: That of the run.
        spaces: A dict of the keywords of `use_spaces`.
        runners: So many remote env runners share the envs.
        settings: Those that you want to choose yourself, such as `gamma=0.9`.
    """
    plan, steps = plan_for(env, algorithm, spaces).with_settings(settings), checked("steps", steps)
    config, rate = (
        config_for(plan, None if seed is None else check_seed(seed), runners),
        plan.settings["learning_rate"],
    )
    return config.training(lr=[[0, rate], [steps, _LAST_RATE * rate]]) if algorithm == "ppo" else config


def config_for(plan: Plan, seed: int | None, runners: int) -> Any:
    settings, task = plan.settings, plan.task
    runners = checked("runners", runners, COUNT_OR_ZERO)
    count, rest = divmod(settings["num_envs"], max(runners, 1))
    if rest:
        raise ValueError(f"num_envs ({settings['num_envs']}) must be a multiple of the runners ({runners}).")
    config = _on_policy(settings) if plan.algorithm == "ppo" else _off_policy(plan, runners)
    config.training(gamma=settings["gamma"]).debugging(seed=seed).env_runners(num_env_runners=runners)
    model = {"fcnet_hiddens": settings["hidden_sizes"], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    if (
        plan.algorithm == "ppo"
        and plan.traits.is_continuous
        and not any(one.plan or one.state for one in plan.specs.values())
    ):
        model["free_log_std"] = True  # a deviation that follows the state collapses early in some
    if plan.algorithm == "sac":  # these join the action with the observation, and would be 256x256
        model["fusionnet_hiddens"] = settings["hidden_sizes"][-1:]
    config.rl_module(model_config=model)
    if task.is_game:
        use_players(config, task.env, num_envs=count, openings=settings["openings"])
    elif task.is_pool:
        use_envpool(config, task.env, num_envs=count)
    else:
        use_batching(config.environment(task.env).env_runners(num_envs_per_env_runner=count))
    return use_spaces(config, **plan.keywords)


def _on_policy(settings: Mapping[str, Any]) -> Any:
    return (
        PPOConfig()
        .learners(learner_config_dict={SHUFFLED_REAL_STEPS: True})
        .training(
            lr=settings["learning_rate"],
            train_batch_size_per_learner=settings["batch_size"],
            minibatch_size=settings["minibatch_size"],
            num_epochs=settings["epochs"],
            lambda_=settings["gae_lambda"],
            clip_param=settings["clip"],
            entropy_coeff=settings["entropy"],
            grad_clip=settings["grad_clip"],
            use_kl_loss=False,
            vf_loss_coeff=0.5,
            vf_clip_param=math.inf,  # an error above it gets no gradient at all
        )
    )


def _off_policy(plan: Plan, runners: int) -> Any:
    settings, rate = plan.settings, plan.settings["learning_rate"]
    if plan.algorithm == "dqn":
        config = DQNConfig().training(
            lr=rate,
            epsilon=[[0, 1.0], [settings["exploration_steps"], settings["epsilon"]]],
            target_network_update_freq=settings["target_update_steps"],
            dueling=False,
        )
    else:
        config = SACConfig().training(
            actor_lr=rate,
            critic_lr=rate,
            # Under a mask, no one target for the entropy can be reached in every state.
            alpha_lr=rate if plan.traits.is_continuous else 0.0,
            initial_alpha=settings["entropy"],
            tau=settings["tau"],
        )
    buffer = "MultiAgentEpisodeReplayBuffer" if len(plan.specs) > 1 else "EpisodeReplayBuffer"
    rows_per_step = settings["minibatch_size"] / settings["steps_per_update"]
    config.training(
        train_batch_size_per_learner=settings["minibatch_size"],
        training_intensity=rows_per_step * max(runners, 1) / (runners + 1),  # RLlib counts one runner more
        replay_buffer_config={"type": buffer, "capacity": settings["buffer_size"]},
        num_steps_sampled_before_learning_starts=settings["warmup_steps"],
        n_step=settings["n_step"],
        store_buffer_in_checkpoints=True,
    )
    config.reporting(min_sample_timesteps_per_iteration=settings["batch_size"], min_time_s_per_iteration=0)
    steps_for_one_update = max(settings["steps_per_update"] // settings["num_envs"], 1)
    return config.env_runners(rollout_fragment_length=settings["n_step"] * steps_for_one_update)
