"""Turns a plan into Tianshou's envs, algorithm, collector and trainer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges.pool.seeds import check_seed
from rl_bridges.training.plan import Plan, plan_for
from rl_bridges.training.settings import checked
from tianshou_ext.learner.algorithms import make_algorithm
from tianshou_ext.learner.buffers import VectorReplayBuffer
from tianshou_ext.players.venv import PlayersVectorEnv
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.runner.collector import BatchedCollector
from tianshou_ext.spaces.configure import use_spaces


def make_trainer(
    env: Any,
    algorithm: str = "ppo",
    *,
    steps: int,
    seed: int | None = None,
    spaces: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Gives a trainer of Tianshou's with the settings of `rl-bridges train`. Call its `run`.

    Args:
        env: A TARGET of the command line, or a function that builds a Gymnasium or a PettingZoo env.
        algorithm: "ppo", "dqn" or "sac".
        steps: How long it trains. PPO's learning rate falls to zero over these.
        seed: That of the envs, and of torch's and NumPy's own generators.
        spaces: A dict of the keywords of `use_spaces`, with `encoder` and `encoder_kwargs`.
        settings: Those that you want to choose yourself, such as `gamma=0.9`.
    """
    plan, steps = plan_for(env, algorithm, spaces).with_settings(settings), checked("steps", steps)
    iterations = -(-steps // plan.settings["batch_size"])
    envs = envs_for(plan, None if seed is None else check_seed(seed))
    built = algorithm_for(plan, envs, iterations)
    collector = collector_for(plan, built, envs)
    warm_up(plan, built, collector)
    whole = {"max_epochs": 1, "epoch_num_steps": iterations * plan.settings["batch_size"]}
    return built.create_trainer(params_for(plan, built, collector, 0, **whole))


def envs_for(plan: Plan, seed: int | None) -> Any:
    task, count = plan.task, plan.settings["num_envs"]
    if seed is not None:
        torch.manual_seed(seed)
        np.random.seed(seed)
    if task.is_game:
        envs: Any = PlayersVectorEnv.make(task.env, count, seed, openings=plan.settings["openings"])
    elif task.is_pool:
        envs = EnvPoolVectorEnv.make(task.env, count, seed)
    else:
        (envs := DummyVectorEnv([task.env] * count)).seed(seed)
    return use_spaces(envs, **{name: value for name, value in plan.keywords.items() if "encoder" not in name})


def algorithm_for(plan: Plan, envs: Any, iterations: int | None) -> Any:
    """With a number of `iterations`, PPO's learning rate falls over those."""
    settings, keywords = (
        plan.settings,
        {name: value for name, value in plan.spaces.items() if "encoder" in name},
    )
    keywords["encoder_kwargs"] = {
        "hidden_sizes": settings["hidden_sizes"],
        **(keywords.get("encoder_kwargs") or {}),
    }
    keywords["gamma"], optim = settings["gamma"], AdamOptimizerFactory(lr=settings["learning_rate"])
    if plan.algorithm == "ppo":
        if iterations:
            optim.with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, iterations, 1))
        return make_algorithm(
            PPO,
            envs,
            optim=optim,
            gae_lambda=settings["gae_lambda"],
            eps_clip=settings["clip"],
            ent_coef=settings["entropy"],
            max_grad_norm=settings["grad_clip"],
            policy_kwargs={"deterministic_eval": True},
            **keywords,
        )
    keywords["n_step_return_horizon"] = settings["n_step"]
    if plan.algorithm == "dqn":
        updates = max(round(settings["target_update_steps"] / settings["steps_per_update"]), 1)
        return make_algorithm(DQN, envs, optim=optim, target_update_freq=updates, **keywords)
    alpha: Any = settings["entropy"]
    if plan.traits.is_continuous:
        size = min(spec.actions.space.shape[0] for spec in plan.specs.values())  # type: ignore[index]
        alpha = AutoAlpha(-size, float(np.log(alpha)), optim)
    return make_algorithm(
        SAC, envs, policy_optim=optim, critic_optim=optim, tau=settings["tau"], alpha=alpha, **keywords
    )


def collector_for(plan: Plan, algorithm: Any, envs: Any, buffer: Any = None) -> BatchedCollector:
    size = plan.settings.get("buffer_size", plan.settings["batch_size"])
    return BatchedCollector(
        algorithm, envs, VectorReplayBuffer(size, len(envs)) if buffer is None else buffer
    )


def warm_up(plan: Plan, algorithm: Any, collector: BatchedCollector) -> None:
    """Fills a replay buffer with legal random steps."""
    if steps := plan.settings.get("warmup_steps"):
        steps += -steps % plan.settings["num_envs"]
        with policy_within_training_step(algorithm.policy):
            collector.collect(n_step=steps, random=True, reset_before_collect=True)


def params_for(plan: Plan, algorithm: Any, collector: BatchedCollector, first_step: int, **own: Any) -> Any:
    settings = plan.settings
    own |= {"training_collector": collector, "batch_size": settings["minibatch_size"]}
    if plan.algorithm == "ppo":
        sizes = {"collection_step_num_env_steps": settings["batch_size"]}
        return OnPolicyTrainerParams(update_step_num_repetitions=settings["epochs"], **sizes, **own)

    def lower_epsilon(epoch: int, step: int) -> None:
        epsilon = np.interp(first_step + step, [0, settings["exploration_steps"]], [1, settings["epsilon"]])
        for one in getattr(algorithm, "groups", {None: algorithm}).values():
            one.policy.set_eps_training(float(epsilon))

    return OffPolicyTrainerParams(
        collection_step_num_env_steps=max(settings["num_envs"], settings["steps_per_update"]),
        update_step_num_gradient_steps_per_sample=1 / settings["steps_per_update"],
        training_fn=lower_epsilon if plan.algorithm == "dqn" else None,
        **own,
    )
