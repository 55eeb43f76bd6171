"""Runners on two nodes of a local cluster."""

import os
import signal
import time

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_ext import use_envpool
from tests.rllib_ext.runner.support import small_config


@pytest.fixture
def two_nodes(importable_in_workers):
    ray.shutdown()
    # A node's one CPU holds one runner, so that the two cannot share a node.
    node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


class KeepStarts(RLlibCallback):
    def on_sample_end(self, *, env_runner, samples, **_):
        starts = vars(env_runner).setdefault("starts", set())
        starts.update(chunk.get_observations(0).tobytes() for chunk in samples if chunk.t_started == 0)


def describe(runner):
    return {
        "node": ray.get_runtime_context().get_node_id(),
        "pid": os.getpid(),
        "starts": vars(runner).get("starts", set()),
        "reason": runner.stock_loop_reason,
    }


def ppo():
    return small_config().training(train_batch_size_per_learner=256, minibatch_size=128, num_epochs=1)


def dqn():
    config = small_config(config_class=DQNConfig, rollout_fragment_length=8)
    config.training(n_step=3, num_steps_sampled_before_learning_starts=0)
    return config.reporting(min_sample_timesteps_per_iteration=256)


@pytest.mark.parametrize("make_config", [ppo, dqn])
def test_training_goes_on_after_a_runner_is_killed(make_config, two_nodes):
    config = (
        use_envpool(make_config().env_runners(num_env_runners=2), "CartPole-v1", num_envs=4)
        .fault_tolerance(restart_failed_env_runners=True, delay_between_env_runner_restarts_s=0)
        .callbacks(KeepStarts)
    )
    algorithm = config.build_algo()

    def runners():
        return algorithm.env_runner_group.foreach_env_runner(describe, local_env_runner=False)

    steps = algorithm.train()["num_env_steps_sampled_lifetime"]
    victim, survivor = runners()
    assert victim["node"] != survivor["node"]
    assert victim["starts"]
    assert victim["starts"].isdisjoint(survivor["starts"])

    os.kill(victim["pid"], signal.SIGKILL)
    for _ in range(200):
        result = algorithm.train()
        if len(now := runners()) == 2 and now[0]["starts"]:
            break
        # Leave the CPU to the runner that is starting.
        time.sleep(1)
    replacement, same_survivor = now
    assert result["num_env_steps_sampled_lifetime"] > steps
    assert (replacement["pid"] != victim["pid"], same_survivor["pid"]) == (True, survivor["pid"])
    assert replacement["node"] != survivor["node"]
    assert replacement["reason"] is None
    assert replacement["starts"]
    assert replacement["starts"].isdisjoint(victim["starts"] | same_survivor["starts"])
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
    if make_config is dqn:
        # A cart moves by 0.02 s of its speed, so the chunks of the three pools were never mixed up.
        batch = algorithm.local_replay_buffer.train_batch(2000, 1, 0.99)
        moved = batch["new_obs"][:, 0] - batch["obs"][:, 0]
        np.testing.assert_allclose(moved, 0.02 * batch["obs"][:, 1], atol=1e-6)
    algorithm.stop()
