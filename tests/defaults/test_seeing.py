"""With no keyword, PPO learns each cue that an observation holds, however it is hidden there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.data import Batch
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from rl_bridges import Codec, ExportedPolicy
from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import Rows

ENVS, BATCH, MINIBATCH, EPOCHS, MOST_STEPS = 16, 512, 128, 4, 10_000
CLOCK = 1_700_000_000


def clock(dtype):
    return Box(CLOCK, CLOCK + 1, (1,), dtype), lambda rng, cue: np.array([CLOCK + cue], dtype)


def beside_noise(space, value):
    noisy = lambda rng, cue: {"cue": value(rng, cue), "noise": rng.random(2, np.float32)}  # noqa: E731
    return Dict(cue=space, noise=Box(0, 1, (2,))), noisy


def board(rng, cue):
    """Stones lie anywhere on both planes, and the middle of the second shows whose turn it is."""
    planes = (rng.random((19, 19, 2)) < 0.1).astype(np.uint8)
    planes[8:11, 8:11, 1] = cue
    return planes


def agent_first(rng, cue):
    rows = rng.integers(2, size=(6, 1)).astype(np.float32)
    rows[0] = cue
    return rows


# Each has a space, a function from a generator and the cue to an observation, and what describes the space.
CASES = {
    "last item": (
        Sequence(Discrete(2)),
        lambda rng, cue: (*rng.integers(2, size=rng.integers(8)), cue),
        {"max_len": 8},
    ),
    "first row": (Box(0, 1, (6, 1)), agent_first, {"roles": {"agents": Rows("")}, "action_roles": {}}),
    "open float": (
        Dict(cue=Box(0, 1, (1,)), money=Box(0, np.inf, (1,))),
        lambda rng, cue: {"cue": np.float32([cue]), "money": np.float32([rng.uniform(0, 1e4)])},
        {},
    ),
    "int64 clock": (*clock(np.int64), {}),
    "float64 clock": (*clock(np.float64), {}),
    "int64 clock in a Dict": (*beside_noise(*clock(np.int64)), {}),
    "float64 clock in a Dict": (*beside_noise(*clock(np.float64)), {}),
    "board of bytes": (Box(0, 1, (19, 19, 2), np.uint8), board, {}),
}


class Cued(gym.Env):
    action_space = Discrete(2)

    def __init__(self, config):
        self.observation_space, self.observe, _ = CASES[config["case"]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.next(), {}

    def step(self, action):
        reward, self.steps = float(action == self.cue), self.steps + 1
        return self.next(), reward, self.steps == 16, False, {}

    def next(self):
        self.cue = int(self.np_random.integers(2))
        return self.observe(self.np_random, self.cue)


def share_right(case, act):
    rng, cues = np.random.default_rng(99), [0, 1] * 100
    return np.mean(np.equal(act([CASES[case][1](rng, cue) for cue in cues]), cues))


def rllib_policies(case, seed, folder):
    config = PPOConfig().environment(Cued, env_config={"case": case}).debugging(seed=seed)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS)
    config.training(
        train_batch_size_per_learner=BATCH, minibatch_size=MINIBATCH, num_epochs=EPOCHS, lr=1e-3, gamma=0
    )
    algorithm = rllib_ext.use_spaces(rllib_ext.use_batching(config), **CASES[case][2]).build_algo()
    try:
        while (steps := algorithm.train()["num_env_steps_sampled_lifetime"]) <= MOST_STEPS:
            yield steps, rllib_ext.load_policy(algorithm.save_to_path(str(folder))).batch
    finally:
        algorithm.stop()


def tianshou_policies(case, seed, folder):
    torch.manual_seed(seed)
    np.random.seed(seed)
    (envs := DummyVectorEnv([lambda: Cued({"case": case})] * ENVS)).seed(seed)
    envs = tianshou_ext.use_spaces(envs, **CASES[case][2])
    ppo = tianshou_ext.make_algorithm(PPO, envs, gamma=0.0, policy_kwargs={"deterministic_eval": True})
    collector = tianshou_ext.BatchedCollector(ppo, envs, tianshou_ext.VectorReplayBuffer(BATCH, ENVS))
    collector.reset()
    for steps in range(BATCH, MOST_STEPS, BATCH):
        with policy_within_training_step(ppo.policy):
            collector.collect(n_step=BATCH)
            ppo.update(buffer=collector.buffer, batch_size=MINIBATCH, repeat=EPOCHS)
        collector.reset_buffer(keep_statistics=True)
        yield steps, lambda obs: envs.bridge.act(ppo.policy(Batch(obs=envs.bridge.observe(obs), info={})).act)


@pytest.mark.parametrize("policies", [rllib_policies, tianshou_policies])
@pytest.mark.parametrize("case", CASES)
def test_ppo_learns_the_cue(case, policies, tmp_path):
    assert any(share_right(case, act) >= 0.95 for _, act in policies(case, 0, tmp_path))


def test_an_export_sees_the_last_digit_too(tmp_path):
    case = "int64 clock in a Dict"
    assert any(share_right(case, act) == 1 for _, act in rllib_policies(case, 0, tmp_path / "run"))
    rllib_ext.export_policy(tmp_path / "run", tmp_path / "policy")
    assert share_right(case, ExportedPolicy(tmp_path / "policy").batch) == 1


def test_a_board_of_bytes_is_read_as_the_same_board_in_int8():
    boards, features = [board(np.random.default_rng(cue), cue) for cue in (0, 1)], []
    for dtype in (np.uint8, np.int8):
        torch.manual_seed(0)
        codec = Codec(Box(0, 1, (19, 19, 2), dtype))
        features.append(SpaceEncoder(codec)(codec.pad_batch(boards)))
    assert torch.equal(*features)
