"""Envs that change their dtypes, end a pass over their data, or are interrupted at the worst time."""

import os
import signal
import sys
import time
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tianshou.data import ReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv

from tests.tianshou_ext.support import Countdown, HashPolicy, assert_episodes_are_chained
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer, use_spaces


class Creep(gym.Env):
    """Starts at a whole zero, in the observation and in the info."""

    action_space = Discrete(2)

    def __init__(self, length, space, in_dict):
        self.length, self.in_dict = length, in_dict
        self.observation_space = Dict(x=space) if in_dict else space

    def reset(self, *, seed=None, options=None):
        self.x, self.steps = np.array([0]), 0
        return {"x": self.x} if self.in_dict else self.x, {}

    def step(self, action):
        info = {"before": self.x.item()}
        self.x, self.steps = self.x + 0.25, self.steps + 1
        return {"x": self.x} if self.in_dict else self.x, 0, self.steps == self.length, False, info


@pytest.mark.parametrize("lengths", [[3], [3, 2]])
@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize(("declared", "stored"), [(np.float32, np.float32), (np.int64, np.float64)])
def test_no_fraction_is_cut_off_after_a_whole_first_value(declared, stored, in_dict, lengths):
    envs = DummyVectorEnv([lambda n=n: Creep(n, Box(0, 9, (1,), declared), in_dict) for n in lengths])
    buffer = VectorReplayBuffer(12, 2) if len(envs) > 1 else ReplayBuffer(6)
    BatchedCollector(HashPolicy(Discrete(2)), envs, buffer).collect(
        n_step=6 * len(envs), reset_before_collect=True
    )
    expected = [step % length / 4 for length in lengths for step in range(6)]
    obs, obs_next = (column.x if in_dict else column for column in (buffer.obs, buffer.obs_next))
    assert (
        obs.ravel().tolist() == (obs_next.ravel() - 0.25).tolist() == buffer.info.before.tolist() == expected
    )
    assert obs.dtype == obs_next.dtype == stored
    assert len(envs) == 1 or buffer.buffers[1].info.before.tolist() == expected[6:]


class Shelf(gym.Env):
    """Each episode is the next of its 20 samples. After the last it shows -1, and starts again at a reset."""

    observation_space, action_space = Box(-1, 99, (1,)), Discrete(2)

    def __init__(self, first, played):
        self.samples, self.played, self.position = [*range(first, 100, 5), -1], played, -1

    def reset(self, *, seed=None, options=None):
        self.position = (self.position + 1) % len(self.samples)
        return np.float32([self.samples[self.position]]), {}

    def step(self, action):
        self.played.append(self.samples[self.position])
        return np.float32([self.played[-1]]), float(self.played[-1]), True, False, {}


class Passes(DummyVectorEnv):
    """Begins the next pass itself, and then says that one has ended."""

    def reset(self, env_id=None, **kwargs):
        obs, info = super().reset(env_id, **kwargs)
        if (obs < 0).all():
            self.reset()
            raise StopIteration
        return obs, info


@pytest.mark.parametrize("wrap", [lambda envs: envs, use_spaces])
def test_no_pass_over_a_data_set_skips_a_sample(wrap):
    played = []
    envs = wrap(Passes([lambda first=first: Shelf(first, played) for first in range(5)]))
    collector = BatchedCollector(HashPolicy(Discrete(2)), envs, VectorReplayBuffer(300, 5))
    collector.reset()
    for passes in (1, 2, 3):
        with pytest.raises(StopIteration):
            collector.collect(n_step=10**9)
        assert Counter(played) == dict.fromkeys(range(100), passes)
    assert collector.buffer.obs.ravel().tolist() == collector.buffer.rew.tolist()


def interrupted_at_lines(first, second, run):
    """Press Ctrl-C when `run` has come to these numbers of lines of Python."""
    lines = iter(range(10**9))

    def trace(frame, event, _):
        if event == "line" and next(lines) in (first, second):
            os.kill(os.getpid(), signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("source", ["pool", "dummy"])
def test_two_interrupts_in_a_row_leave_everything_consistent(source):
    if source == "pool":
        envs = EnvPoolVectorEnv.make("CartPole-v1", 4, seed=0, batch_size=2, max_episode_steps=3)
    else:
        envs = DummyVectorEnv([lambda: Countdown(3)] * 4)
    collector = BatchedCollector(HashPolicy(Discrete(2)), envs, VectorReplayBuffer(20000, 4))
    collector.collect(n_step=8, reset_before_collect=True)
    random, handler = np.random.default_rng(0), signal.getsignal(signal.SIGINT)
    for first in random.integers(3000, size=150):
        with pytest.raises(KeyboardInterrupt):
            interrupted_at_lines(first, first + random.integers(1, 60), lambda: collector.collect(n_step=400))
        assert torch.is_grad_enabled()
        assert collector.policy.training
        assert signal.getsignal(signal.SIGINT) is handler
        assert len(collector.buffer) == collector.collect_step
    assert_episodes_are_chained(collector.buffer)
    assert not collector.buffer.truncated.any() or source == "pool"


class Stuck(Countdown):
    def __init__(self, caller):
        super().__init__(5)
        self.caller, self.has_hung = caller, False

    def step(self, action):
        if self.time == 2 and not self.has_hung:
            self.has_hung = True
            for pause in (0.2, 3):
                os.kill(self.caller, signal.SIGINT)
                time.sleep(pause)
        return super().step(action)


@pytest.mark.parametrize("vector_env", [DummyVectorEnv, SubprocVectorEnv])
def test_a_later_second_interrupt_ends_a_hang(vector_env):
    caller = os.getpid()
    collector = BatchedCollector(HashPolicy(Discrete(2)), vector_env([lambda: Stuck(caller)]))
    with pytest.raises(KeyboardInterrupt):
        collector.collect(n_step=9, reset_before_collect=True)
    assert len(collector.buffer) == 2
    if vector_env is DummyVectorEnv:
        assert collector.collect(n_episode=1).lens.tolist() == [5]
        assert_episodes_are_chained(collector.buffer)
    else:
        with pytest.raises(RuntimeError, match="Make new envs"):
            collector.collect(n_step=9)
    collector.close()
