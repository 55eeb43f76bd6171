"""RLlib's DQN and SAC train every step, keep to their capacity, and go on after a restore."""

from unittest import mock

import gymnasium as gym
import msgpack
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import load_policy, use_batching, use_spaces
from tests.defaults.support import Scripted
from tests.rllib_ext.spaces.support import built, small

pytestmark = pytest.mark.usefixtures("local_ray")
BOX = Box(-1, 1, (1,))

PATCHED = "Packer", "Unpacker", "load", "loads", "dump", "dumps", "pack", "packb", "unpack", "unpackb"


@pytest.fixture(autouse=True)
def msgpack_as_it_was():
    """RLlib patches it for good when it writes such a checkpoint, and Ray's calls then garble arrays."""
    with mock.patch.multiple(msgpack, **{name: getattr(msgpack, name) for name in PATCHED}):
        yield


def test_serving_a_msgpack_checkpoint_leaves_msgpack_alone(local_ray, tmp_path):
    before = {name: getattr(msgpack, name) for name in PATCHED}
    config = use_spaces(small().experimental(_use_msgpack_checkpoints=True), max_len=4)
    with built(config) as algorithm:
        algorithm.save_to_path(str(tmp_path))
        expected = algorithm.get_module().get_state()
    vars(msgpack).update(before)
    found = load_policy(tmp_path).module.get_state()
    np.testing.assert_equal({name: found[name] for name in expected}, expected)
    assert msgpack.dumps is before["dumps"]


class LastStepPays(gym.Env):
    """Four steps. The last one shows a cue, and pays 1 for the action that equals it."""

    observation_space, action_space = Box(0, 1, (5,)), Discrete(2)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.time == 4 and action == self.cue), self.time == 4, False, {}

    def observe(self):
        return np.eye(5, dtype=np.float32)[self.time if self.time < 3 else 3 + self.cue]


def off_policy(config_class=DQNConfig, env=Scripted, **env_config):
    config = config_class().training(
        train_batch_size_per_learner=32, num_steps_sampled_before_learning_starts=24
    )
    actions = {"actions": BOX} if config_class is SACConfig else {}
    return small(config, env, **actions | env_config).env_runners(rollout_fragment_length=8)


class Named(MultiAgentEnv):
    """One agent. RLlib cannot save the buffer metrics of agents that are numbers."""

    def __init__(self, config):
        super().__init__()
        self.inner, self.agents, self.possible_agents = Scripted(config), ["a"], ["a"]
        self.observation_spaces = {"a": self.inner.observation_space}
        self.action_spaces = {"a": self.inner.action_space}

    def reset(self, *, seed=None, options=None):
        return tuple({"a": part} for part in self.inner.reset(seed=seed))

    def step(self, actions):
        observations, rewards, ended, cut, infos = ({"a": part} for part in self.inner.step(actions["a"]))
        return observations, rewards, ended | {"__all__": ended["a"]}, cut | {"__all__": False}, infos


def multi_agent(config, kind="MultiAgentEpisodeReplayBuffer", **buffer):
    config.environment(Named).training(replay_buffer_config={"type": kind, **buffer})
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


@pytest.mark.parametrize("use", [use_batching, use_spaces])
def test_the_last_steps_of_an_episode_are_trained(use):
    config = off_policy(env=LastStepPays).training(
        n_step=3, lr=1e-2, epsilon=1.0, target_network_update_freq=32
    )
    with built(use(config.reporting(min_sample_timesteps_per_iteration=2400))) as algorithm:
        algorithm.train()
        module = algorithm.learner_group._learner.module["default_policy"]
        values = module.compute_q_values({"obs": torch.eye(5)[3:]})["qf_preds"]
    np.testing.assert_allclose(values.detach(), [[1, 0], [0, 1]], atol=0.1)


@pytest.mark.parametrize(
    "kind", ["MultiAgentEpisodeReplayBuffer", "MultiAgentPrioritizedEpisodeReplayBuffer"]
)
def test_a_buffer_of_rllibs_is_refused_longer_returns(kind):
    with (
        built(use_spaces(multi_agent(off_policy().training(n_step=3), kind))) as algorithm,
        pytest.raises(ValueError, match=f"n_step=3, RLlib's {kind} never trains"),
    ):
        algorithm.train()


class PaysSeven(ConnectorV2):
    seen = 0

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            assert episode.observation_space == Box(-np.inf, np.inf, (2,))
            episode.set_rewards(new_data=7.0, at_indices=0)
            PaysSeven.seen += 1
        return batch


def adding_a_connector(base):
    class Curious(base):
        def build(self):
            super().build()
            self._learner_connector.prepend(PaysSeven())

        def compute_loss_for_module(self, *, batch, **kwargs):
            self.metrics.log_value(("default_policy", "reward"), batch["rewards"].mean(), window=1)
            return super().compute_loss_for_module(batch=batch, **kwargs)

    return Curious


@pytest.mark.parametrize(
    ("config_class", "base", "buffer", "n_step"),
    [
        (DQNConfig, DQNTorchLearner, "PrioritizedEpisodeReplayBuffer", 3),
        (DQNConfig, DQNTorchLearner, "EpisodeReplayBuffer", 1),
        (SACConfig, SACTorchLearner, "PrioritizedEpisodeReplayBuffer", 1),
    ],
)
def test_a_connector_that_a_learner_adds_is_called(config_class, base, buffer, n_step):
    config = off_policy(config_class).training(n_step=n_step, replay_buffer_config={"type": buffer})
    with built(use_batching(config.learners(learner_class=adding_a_connector(base)))) as algorithm:
        results = [algorithm.train() for _ in range(4)]
    assert results[-1]["learners"]["default_policy"]["reward"] == 7


@pytest.mark.parametrize("kind", ["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"])
@pytest.mark.parametrize("envs", [1, 3])
def test_an_episode_without_an_end_keeps_to_the_capacity(kind, envs):
    config = off_policy(length=None, observe=lambda step: np.float32([step, 0]))
    config.training(replay_buffer_config={"type": kind, "capacity": 200}, lr=0.0, n_step=2)
    config.env_runners(num_envs_per_env_runner=envs, rollout_fragment_length=50)
    with built(use_spaces(config.reporting(min_sample_timesteps_per_iteration=1500 * envs))) as algorithm:
        algorithm.train()
        buffer = algorithm.local_replay_buffer
        assert 0 < buffer.get_num_timesteps() <= 200 and len(buffer._stored.links) < 400
        batch = buffer.train_batch(4000, 2, 1.0)
    np.testing.assert_array_equal(batch["new_obs"][:, 0] - batch["obs"][:, 0], batch["n_step"])
    assert batch["obs"][:, 0].min() >= 1300


def test_a_buffer_of_rllibs_that_outgrows_its_capacity_is_refused():
    with (
        built(use_spaces(multi_agent(off_policy(length=None), capacity=40))) as algorithm,
        pytest.raises(ValueError, match="outgrown the capacity of 40"),
    ):
        for _ in range(10):
            algorithm.train()


def with_tuples():
    parts = {"observations": Tuple([BOX, BOX]), "observe": lambda _: (np.float32([0]), np.float32([1]))}
    config = off_policy(**parts).experimental(_use_msgpack_checkpoints=True)
    return use_spaces(config, layout="padded")


RESTORED = {
    "DQN": lambda: use_batching(off_policy()),
    "SAC": lambda: use_spaces(off_policy(SACConfig)),
    "msgpack": with_tuples,
    "multi-agent": lambda: use_spaces(multi_agent(off_policy())),
}


@pytest.mark.parametrize("name", RESTORED)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_restore_brings_the_buffer_or_a_new_warm_up(name, is_stored, tmp_path):
    with built(RESTORED[name]().training(store_buffer_in_checkpoints=is_stored)) as algorithm:
        for _ in range(5):
            algorithm.train()
        algorithm.save(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        buffer = restored.local_replay_buffer
        assert buffer.get_num_timesteps() == 40 * is_stored
        before, drawn = buffer.get_sampled_timesteps(), []
        for _ in range(4):
            restored.train()
            drawn.append(buffer.get_sampled_timesteps() > before)
    finally:
        restored.stop()
    assert drawn == [is_stored] * 3 + [True]
