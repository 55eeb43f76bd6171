"""Whole algorithms on a pool."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tree
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from examples import rllib_envpool
from rllib_ext import BatchedEnvRunner, use_envpool
from tests.rllib_ext.runner.support import small_config

pytestmark = pytest.mark.usefixtures("local_ray")


def quick(config_class=PPOConfig, task="CartPole-v1", **options):
    config = use_envpool(small_config(config_class=config_class), task, num_envs=4, **options)
    config.training(train_batch_size_per_learner=64).reporting(
        min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64
    )
    return config.training(minibatch_size=32, num_epochs=1) if config_class is PPOConfig else config


def weights(algorithm):
    state = algorithm.learner_group.get_state(components="learner/rl_module")
    return np.concatenate([np.ravel(leaf) for leaf in tree.flatten(state["learner"]["rl_module"])])


def stock_loop_reasons(group):
    return group.foreach_env_runner(lambda runner: runner.stock_loop_reason)


OFF_POLICY = {"num_steps_sampled_before_learning_starts": 32}


@pytest.mark.parametrize(
    "make_config",
    [
        lambda: quick(APPOConfig).env_runners(rollout_fragment_length=16).learners(num_learners=0),
        lambda: quick(IMPALAConfig).env_runners(rollout_fragment_length=16).learners(num_learners=0),
        lambda: quick(task="Pong-v5", img_height=42, img_width=42).rl_module(model_config={}),
    ],
    ids=["APPO", "IMPALA", "PPO on Atari"],
)
def test_algorithms_train(make_config):
    algorithm = make_config().build_algo()
    before = weights(algorithm)
    # APPO and IMPALA learn in a thread of their own, so an update may come some iterations later.
    for _ in range(200):
        algorithm.train()
        if not np.array_equal(after := weights(algorithm), before):
            break
    assert np.isfinite(after).all()
    assert not np.array_equal(after, before)
    assert stock_loop_reasons(algorithm.env_runner_group) == [None]
    algorithm.stop()


def test_the_example_learns(capsys):
    # Random play returns 22.
    mean_return = rllib_envpool.main(["--short"])
    assert mean_return > 60
    assert "steps/s" in capsys.readouterr().out


def test_a_seeded_run_repeats_exactly():
    def run():
        config = quick().env_runners(num_env_runners=2, env_to_module_connector=lambda *_: MeanStdFilter())
        algorithm = config.build_algo()
        for _ in range(3):
            algorithm.train()
        assert stock_loop_reasons(algorithm.env_runner_group) == [None] * 3
        result = weights(algorithm)
        algorithm.stop()
        return result

    np.testing.assert_array_equal(run(), run())


@pytest.mark.parametrize(("config_class", "task"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")])
def test_algorithms_with_a_replay_buffer_train_and_repeat_exactly(config_class, task):
    def run():
        algorithm = quick(config_class, task).training(**OFF_POLICY).build_algo()
        before = weights(algorithm)
        algorithm.train()
        after = weights(algorithm)
        assert stock_loop_reasons(algorithm.env_runner_group) == [None]
        algorithm.stop()
        assert np.isfinite(after).all()
        assert not np.array_equal(before, after)
        return after

    np.testing.assert_array_equal(run(), run())


def test_evaluation_and_restore(tmp_path):
    config = quick(eval_kwargs={"max_episode_steps": 5}).evaluation(
        evaluation_interval=1, evaluation_duration=6
    )
    algorithm = config.evaluation(evaluation_config={"num_envs_per_env_runner": 1}).build_algo()
    result = algorithm.train()
    assert len(algorithm.eval_env_runner.env.unwrapped.seeds) == 1
    assert result["evaluation"]["env_runners"]["episode_len_max"] == 5
    assert result["evaluation"]["env_runners"]["num_episodes"] == 6
    algorithm.save_to_path(tmp_path)

    restored = Algorithm.from_checkpoint(str(tmp_path))
    np.testing.assert_array_equal(weights(restored), weights(algorithm))
    later = restored.train()
    assert later["num_env_steps_sampled_lifetime"] > result["num_env_steps_sampled_lifetime"]
    assert later["evaluation"]["env_runners"]["episode_len_max"] == 5
    assert isinstance(restored.env_runner, BatchedEnvRunner)
    assert not set(restored.env_runner.env.unwrapped.seeds) & set(algorithm.env_runner.env.unwrapped.seeds)
    algorithm.stop()
    restored.stop()


def test_tune_searches_over_pool_options(tmp_path):
    config = quick().environment(env_config={"max_episode_steps": tune.grid_search([3, 6])})
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 1}, verbose=0)
    results = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert results.errors == []
    assert sorted(result.metrics["env_runners"]["episode_len_max"] for result in results) == [3, 6]


def test_sampling_keeps_no_memory():
    runner = BatchedEnvRunner(config=quick().callbacks(on_episode_end=lambda **_: None))

    def traced_after(samples):
        for _ in range(samples):
            runner.sample(num_timesteps=40)
            runner.get_metrics()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    traced_after(10)
    tracemalloc.start()
    try:
        settled = traced_after(20)
        growth = traced_after(100) - settled
    finally:
        tracemalloc.stop()
    # Keeping only the infos of these 4,000 steps would take 1.5 MB.
    assert growth < 200_000


def test_rllib_ext_imports_without_envpool():
    program = """
import sys
sys.modules["envpool"] = None
import rllib_ext
assert "tianshou_ext" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
