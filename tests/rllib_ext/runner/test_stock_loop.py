"""A feature that needs the per-step path still works, and one log line says why it is slower."""

import logging

import gymnasium as gym
import numpy as np
import pyarrow.parquet
import pytest
import ray
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rllib_ext import BatchedEnvRunner
from tests.rllib_ext.runner.support import SMALL_MODEL, assert_same_as_stock, small_config

SAMPLES = [{"num_timesteps": 60}] * 2


def our_log(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "rllib_ext"]


class FlipActions(ConnectorV2):
    def __call__(self, *, batch, **_):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda action, *_: 1 - action)
        return batch


class HalvingFilter(MeanStdFilter):
    def __call__(self, *, episodes, batch, **_):
        for episode in episodes:
            episode.set_observations(new_data=episode.get_observations(-1) / 2, at_indices=-1)
        return batch


def count(*, episode, **_):
    episode.custom_data["calls"] = episode.custom_data.get("calls", 0) + 1


class CountSteps(RLlibCallback):
    def on_episode_step(self, **kwargs):
        count(**kwargs)


FEATURES = {
    "HalvingFilter": lambda config: config.env_runners(env_to_module_connector=lambda *_: HalvingFilter()),
    "FlipActions": lambda config: config.env_runners(module_to_env_connector=lambda *_: FlipActions()),
    "on_episode_step": lambda config: config.callbacks([RLlibCallback, CountSteps]),
    "on_episode_start": lambda config: config.callbacks(on_episode_start=count),
    "on_episode_created": lambda config: config.callbacks(on_episode_created=count),
}


@pytest.mark.parametrize("reason", FEATURES)
def test_features_of_the_per_step_path(reason, caplog):
    assert_same_as_stock(FEATURES[reason](small_config()), SAMPLES, reason=reason)
    (line,) = our_log(caplog)
    assert reason in line


def test_the_batched_loop_is_silent_and_builds_no_episode_step_by_step(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "rllib_ext")
    monkeypatch.delattr(SingleAgentEpisode, "add_env_step")
    config = small_config(env_to_module_connector=lambda *_: MeanStdFilter()).callbacks(on_episode_end=count)
    episodes = BatchedEnvRunner(config=config).sample(num_timesteps=200)
    assert episodes[0].custom_data == {"calls": 1}
    assert our_log(caplog) == []


def test_a_callback_added_between_samples_is_honoured(caplog):
    runner = BatchedEnvRunner(config=small_config())
    runner.sample(num_timesteps=10)
    runner.config.callbacks(on_episode_step=count)
    episodes = runner.sample(num_timesteps=10)
    assert [episode.custom_data["calls"] for episode in episodes] == list(map(len, episodes))
    assert len(our_log(caplog)) == 1


def multi_agent_config(num_env_runners):
    return (
        PPOConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .env_runners(env_runner_cls=BatchedEnvRunner, num_env_runners=num_env_runners)
        .rl_module(model_config=SMALL_MODEL)
        .training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)
    )


def test_multi_agent(caplog):
    episodes = BatchedEnvRunner(config=multi_agent_config(0)).sample(num_timesteps=10)
    assert isinstance(episodes[0], MultiAgentEpisode)
    (line,) = our_log(caplog)
    assert "multi-agent" in line


def test_multi_agent_on_a_remote_runner(local_ray):
    algorithm = multi_agent_config(1).build_algo()
    assert algorithm.train()["env_runners"]["num_agent_steps_sampled"].keys() == {"0", "1"}
    # RLlib also calls methods by name, and not only through `apply`.
    (state,) = algorithm.env_runner_group.foreach_env_runner("get_state", local_env_runner=False)
    assert (state["rl_module"].keys(), state["weights_seq_no"]) == ({"shared"}, 1)
    algorithm.stop()


def test_recording(local_ray, tmp_path, caplog):
    config = small_config().offline_data(output=str(tmp_path))
    episodes = BatchedEnvRunner(config=config, worker_index=0).sample(num_timesteps=40)
    assert sum(pyarrow.parquet.read_table(file).num_rows for file in tmp_path.rglob("*.parquet")) == len(
        episodes
    )
    (line,) = our_log(caplog)
    assert "recorded" in line


def test_another_autoreset_mode_is_refused():
    def same_step(config):
        makers = [lambda: gym.make("CartPole-v1")] * config["num_envs"]
        envs = SyncVectorEnv(makers)
        envs.autoreset_mode = AutoresetMode.SAME_STEP
        envs.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        return envs

    with pytest.raises(ValueError, match="NEXT_STEP"):
        BatchedEnvRunner(config=small_config(same_step, gym_env_vectorize_mode="vector_entry_point"))


def test_an_observation_of_another_shape_is_not_broadcast():
    class Shrinks(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return observations[:, :1], *rest

    def make(config):
        return Shrinks(gym.make_vec("CartPole-v1", config["num_envs"]))

    runner = BatchedEnvRunner(config=small_config(make, gym_env_vectorize_mode="vector_entry_point"))
    with pytest.raises(ValueError, match=r"obs: expected a batch of shape \(4, 4\), found \(4, 1\)"):
        runner.sample(num_timesteps=4)


class TestANewerRay:
    """Each test changes the installed Ray as a release might."""

    def test_a_new_parameter(self, monkeypatch):
        stock = SingleAgentEnvRunner._sample
        monkeypatch.setattr(
            SingleAgentEnvRunner, "_sample", lambda self, repeat=1, **kwargs: stock(self, **kwargs)
        )
        assert_same_as_stock(small_config(), SAMPLES, reason="SingleAgentEnvRunner._sample")

    def test_a_new_field(self, monkeypatch):
        stock = InfiniteLookbackBuffer.__init__

        def init(self, *args, **kwargs):
            stock(self, *args, **kwargs)
            self.cached_length = None

        monkeypatch.setattr(InfiniteLookbackBuffer, "__init__", init)
        assert_same_as_stock(small_config(), SAMPLES, reason="InfiniteLookbackBuffer")

    def test_a_removed_field(self, monkeypatch):
        monkeypatch.delattr(InfiniteLookbackBuffer, "space_struct")
        assert_same_as_stock(small_config(), SAMPLES, reason="space_struct")

    def test_new_behaviour_under_the_old_names(self, monkeypatch, caplog):
        stock = SingleAgentEpisode.cut
        monkeypatch.setattr(ray, "__version__", "9.1.0")
        monkeypatch.setattr(SingleAgentEpisode, "cut", lambda self, len_lookback_buffer: stock(self, 0))
        assert_same_as_stock(small_config(), SAMPLES, reason="disagreed in a trial run on Ray 9.1.0")
        assert len(our_log(caplog)) == 1

    def test_no_change_keeps_the_batched_loop_and_the_random_streams(self, monkeypatch):
        def draws():
            runner = BatchedEnvRunner(config=small_config())
            assert runner.stock_loop_reason is None
            return torch.rand(1).item(), np.random.random()

        expected = draws()
        monkeypatch.setattr(ray, "__version__", "9.0.0")
        assert draws() == expected
