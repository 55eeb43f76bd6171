"""Dependent choices, edges, cut tables, a mask from a function and memory go through a run together."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, LegalList
from rl_bridges.roles import Edges, Given, IndexOf, Rows
from tests.export.support import SMALL, shaken
from tests.graphs.forms import padded
from tests.memory.test_recurrent import Served
from tests.packed.support import config_for
from tests.rllib_ext.spaces.support import built

KEYWORDS = {
    "roles": {
        "job": Rows("jobs[:, 1:]", used="jobs[:, 0]"),
        "machine": Rows("machines", columns=2),
        "fits": Edges("job", to="machine"),
    },
    "action_roles": {
        "job": IndexOf("job"),
        "machine": IndexOf("machine", given="job"),
        "speed": Given("job"),
    },
    "action_mask": {"machine": LegalList(lambda obs, info: obs["fits"].T[obs["fits"][0] >= 0])},
    "normalize": True,
}


class Dispatch(gym.Env):
    """Every episode is the same, so that any greedy player must earn the same."""

    observation_space = Dict(
        jobs=Box(0, 90, (4, 3)), machines=Box(40, 60, (6,)), fits=Box(-1, 3, (2, 12), int)
    )
    action_space = Dict(job=Discrete(4), machine=Discrete(3), speed=Box(0.5, 2, (1,)))

    def __init__(self, config=None):
        self.rng = None

    def reset(self, *, seed=None, options=None):
        self.rng, self.steps = np.random.default_rng(0), 0
        return self.observe(), {}

    def step(self, action):
        assert self.fits[action["job"], action["machine"]] and action in self.action_space
        self.steps, reward = (
            self.steps + 1,
            10 * action["job"] + action["machine"] + float(action["speed"][0]),
        )
        return self.observe(), reward, self.steps == 6, False, {}

    def observe(self):
        rng, used = self.rng, self.rng.permutation([1, 1, 1, 0])
        self.fits = rng.permutation(np.arange(12) < 7).reshape(4, 3) * used[:, None]
        jobs = np.float32(np.c_[used, rng.uniform(0, 90, (4, 2))])
        return {
            "jobs": jobs,
            "machines": np.float32(rng.uniform(40, 60, 6)),
            "fits": padded(np.argwhere(self.fits), 12).T,
        }


def earned_by(policy):
    env, rewards = Dispatch(), [None]
    (obs, info), is_over = env.reset(), False
    policy.reset()
    while not is_over:
        obs, reward, is_over, _, info = env.step(policy(obs, info, rewards[-1]))
        rewards.append(reward)
    return pytest.approx(sum(rewards[1:]), abs=1e-2)


@pytest.mark.timeout(600)  # this network takes a minute to export
@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("runners", "layout", "remembers"), [(1, "flat", True), (0, "packed", False)])
def test_in_rllib(runners, layout, remembers, tmp_path):
    def config():
        own = config_for(PPOConfig, None, use_lstm=remembers, lstm_cell_size=4, max_seq_len=4)
        own.env, own.env_config = Dispatch, {}
        own.env_runners(num_env_runners=runners).training(lr=0.02)
        own.evaluation(evaluation_interval=1, evaluation_duration=2, evaluation_config={"explore": False})
        return rllib_ext.use_batching(
            rllib_ext.use_spaces(own, **KEYWORDS, layout=layout, previous=remembers)
        )

    with built(config()) as algorithm:
        algorithm.train()
        evaluated = algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"]
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    rllib_ext.export_policy(checkpoint, tmp_path / "policy")
    assert evaluated == earned_by(rllib_ext.load_policy(checkpoint))
    assert evaluated == earned_by(ExportedPolicy(tmp_path / "policy", action_mask=KEYWORDS["action_mask"]))
    with built(config()) as algorithm:
        algorithm.restore_from_path(checkpoint)
        assert evaluated == earned_by(rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path / "again"))))
        assert algorithm.train()["training_iteration"] == 3


@pytest.mark.parametrize(
    ("cls", "layout", "memory"), [(SubprocVectorEnv, "padded", None), (DummyVectorEnv, "packed", 4)]
)
def test_in_tianshou(cls, layout, memory, tmp_path):
    def made():
        envs = tianshou_ext.use_spaces(cls([Dispatch] * 2), **KEYWORDS, layout=layout, previous=bool(memory))
        keywords = {"encoder_kwargs": SMALL, "policy_kwargs": {"deterministic_eval": True}, "memory": memory}
        return envs, tianshou_ext.make_algorithm(PPO, envs, **keywords)

    envs, ppo = made()
    collector = tianshou_ext.BatchedCollector(shaken(ppo), envs, tianshou_ext.VectorReplayBuffer(16, 2))
    sizes = {"epoch_num_steps": 32, "collection_step_num_env_steps": 16, "batch_size": 8, "max_epochs": 1}
    ppo.run_training(OnPolicyTrainerParams(training_collector=collector, show_progress=False, **sizes))
    tester = tianshou_ext.BatchedCollector(
        ppo, tianshou_ext.use_spaces(DummyVectorEnv([Dispatch]), like=envs)
    )
    (tested,) = tester.collect(n_episode=1, reset_before_collect=True).returns
    torch.save(ppo.state_dict(), file := io.BytesIO())
    tianshou_ext.export_policy(ppo, tmp_path)
    assert tested == earned_by(ExportedPolicy(tmp_path, action_mask=KEYWORDS["action_mask"]))
    fresh, loaded = made()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert tested == earned_by(Served(loaded.policy, fresh.bridge))
    for one in envs, fresh:
        one.close()
