"""Where BatchedCollector differs from Tianshou's Collector: its faults, async pools, failures and Atari."""

import copy
import dataclasses
import gc
import signal
import time
import tracemalloc

import envpool
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from tianshou import data as stock
from tianshou import env as stock_env
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch
from tianshou.data.buffer.buffer_base import MalformedBufferError

from tests.tianshou_ext.support import (
    Countdown,
    HashPolicy,
    assert_episodes_are_chained,
    assert_same,
    count_bad_transitions,
    stored_by,
)
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorEnvNormObs, VectorReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def collector_on(task="CartPole-v1", count=5, buffer=None, hooks=None, **options):
    envs = EnvPoolVectorEnv.make(task, count, seed=2, **options)
    buffer = VectorReplayBuffer(1000 * count, count) if buffer is None else buffer
    collector = BatchedCollector(
        HashPolicy(envs.action_space[0], recurrent=True), envs, buffer, **(hooks or {})
    )
    collector.reset()
    return collector


def assert_state_counts_the_episodes_steps(buffer):
    stored = buffer[:]
    np.testing.assert_array_equal(stored.policy.hidden_state[:, 0], stored.info.elapsed_step)


def test_a_torch_state_starts_afresh_with_each_episode():
    collector = collector_on()
    assert collector.collect(n_step=500).n_collected_episodes > 5
    assert_state_counts_the_episodes_steps(collector.buffer)


BUFFERS = {
    "vector": lambda: stock.VectorReplayBuffer(100, 1),
    "single": lambda: stock.ReplayBuffer(100),
    "cached": lambda: stock.CachedReplayBuffer(stock.ReplayBuffer(100), 1, 6),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_a_reset_in_mid_episode_ends_the_episode(name):
    collector = collector_on(count=1, buffer=BUFFERS[name](), max_episode_steps=6)
    collector.collect(n_step=4)
    stats = collector.collect(n_episode=1, reset_before_collect=True)
    assert (stats.lens.tolist(), stats.returns.tolist()) == ([6], [6])
    assert np.flatnonzero(collector.buffer[:].truncated).tolist() == [3, 9]
    assert_episodes_are_chained(collector.buffer)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("size", [4, 6, 100])
def test_lengths_survive_small_and_emptied_buffers(size, hooked):
    seen = []
    hooks = {"on_episode_done_hook": lambda episode: seen.append(episode.info.elapsed_step.tolist())}
    collector = collector_on(
        count=1, buffer=VectorReplayBuffer(size, 1), hooks=hooked and hooks, max_episode_steps=6
    )
    assert collector.collect(n_step=16).lens.tolist() == [6, 6]
    collector.reset_buffer(keep_statistics=True)
    assert collector.collect(n_step=2).lens.tolist() == [6]
    assert seen == ([[1, 2, 3, 4, 5, 6][-size:]] * 2 + [[5, 6]] if hooked else [])


def test_a_reset_seed_applies_once():
    collector = collector_on(count=2)
    collector.collect(n_episode=8, reset_before_collect=True, gym_reset_kwargs={"seed": 1})
    assert count_bad_transitions(collector.buffer, "CartPole-v1", 1) == 0


@pytest.mark.filterwarnings("ignore:n_(step|episode)=")
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(("batch_size", "episodes"), [(3, 2), (3, 11), (1, 7)])
def test_async_pools(task, batch_size, episodes):
    collector = collector_on(task, batch_size=batch_size, max_episode_steps=14)
    assert collector.collect(n_step=33).n_collected_steps == 35
    stats = collector.collect(n_episode=episodes)
    assert stats.n_collected_episodes == len(stats.lens) == episodes
    assert collector.env.waiting_id == []
    assert_state_counts_the_episodes_steps(collector.buffer)
    # The closing reset cuts the running episode of each env that took no part.
    expected_cuts = max(0, 5 - episodes)
    assert count_bad_transitions(collector.buffer, task, 2, max_episode_steps=14) == expected_cuts


def test_async_lanes_simulate_while_the_policy_runs():
    collector = collector_on(count=4, batch_size=2)
    in_flight = []
    collector.policy.before_forward = lambda: in_flight.append(
        sum(lane.in_flight is not None for lane in collector._progress.lanes)
    )
    collector.collect(n_step=12)
    assert in_flight == [0, 1, 1, 1, 1, 1]


def test_steps_behind_the_collectors_back_are_noticed():
    collector = collector_on(batch_size=3)
    collector.env.step([0] * 5)
    with pytest.raises(RuntimeError, match="stepped outside"):
        collector.collect(n_step=5)
    assert collector.collect(n_step=5, reset_before_collect=True).n_collected_steps == 5


def on_call(number, action):
    calls = iter(range(1, 10**6))
    return lambda *_: action() if next(calls) == number else None


def fail():
    raise ZeroDivisionError


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("batch_size", [5, 3])
@pytest.mark.parametrize("where", ["policy fails", "ctrl-c in the policy", "ctrl-c in mid-step"])
def test_an_interrupted_collect_loses_nothing(where, batch_size):
    handler = signal.getsignal(signal.SIGINT)
    collector = collector_on(batch_size=batch_size)
    if where == "ctrl-c in mid-step":
        collector.set_on_step_hook(on_call(8, press_ctrl_c))
    else:
        collector.policy.before_forward = on_call(8, fail if where == "policy fails" else press_ctrl_c)
    with pytest.raises(ZeroDivisionError if where == "policy fails" else KeyboardInterrupt):
        collector.collect(n_step=1000)
    assert signal.getsignal(signal.SIGINT) is handler
    assert collector.policy.training
    assert torch.is_grad_enabled()
    assert 0 < len(collector.buffer) == collector.collect_step < 50
    collector.collect(n_step=100)
    assert count_bad_transitions(collector.buffer, "CartPole-v1", 2) == 0
    assert_state_counts_the_episodes_steps(collector.buffer)


@pytest.mark.parametrize("batch_size", [5, 3])
@pytest.mark.parametrize("where", ["hook", "second ctrl-c", "n_episode"])
def test_a_failure_that_loses_a_step_cuts_the_episodes(where, batch_size):
    collector = collector_on(batch_size=batch_size)
    if where == "n_episode":
        collector.policy.before_forward = on_call(20, fail)
    else:
        collector.set_on_step_hook(
            on_call(4, fail if where == "hook" else lambda: (press_ctrl_c(), time.sleep(0.1), press_ctrl_c()))
        )
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        collector.collect(n_episode=40) if where == "n_episode" else collector.collect(n_step=1000)
    stats = collector.collect(n_step=200)
    assert_same(stats.lens.astype(float), stats.returns)
    assert_episodes_are_chained(collector.buffer)
    assert_state_counts_the_episodes_steps(collector.buffer)


def test_a_failing_python_env_cuts_the_episodes():
    envs = stock_env.DummyVectorEnv([lambda: Countdown(5)] * 2)
    collector = BatchedCollector(HashPolicy(Countdown.action_space), envs)
    collector.collect(n_step=4, reset_before_collect=True)
    envs.set_env_attr("fail_next_step", True, 1)
    with pytest.raises(OSError, match="simulator"):
        collector.collect(n_step=4)
    assert collector.collect(n_episode=2).lens.tolist() == [5, 5]
    assert_episodes_are_chained(collector.buffer)


def test_refused_actions_lose_nothing():
    collector = collector_on("Pendulum-v1", batch_size=3)
    collector.collect(n_step=10)
    collector.policy.map_action = lambda act: act * np.nan
    with pytest.raises(ValueError, match="found nan"):
        collector.collect(n_step=10)
    del collector.policy.map_action
    collector.collect(n_step=10)
    assert count_bad_transitions(collector.buffer, "Pendulum-v1", 2) == 0


def test_an_observation_of_another_shape_is_not_broadcast():
    def shrinking():
        env = Countdown(9)
        return gym.wrappers.TransformObservation(
            env, lambda obs: obs["clock"][: 2 if env.time < 3 else 1], None
        )

    collector = BatchedCollector(HashPolicy(Countdown.action_space), stock_env.DummyVectorEnv([shrinking]))
    with pytest.raises(ValueError, match=r"obs_next: expected shape \(2,\), found \(1,\).*PadObservation"):
        collector.collect(n_step=5, reset_before_collect=True)
    assert len(collector.buffer) == 2


def test_bad_calls():
    collector = collector_on()
    for amount in ({}, {"n_step": -5}, {"n_step": 5, "n_episode": 5}, {"n_episode": 5.5}):
        with pytest.raises(ValueError, match="n_episode"):
            collector.collect(**amount)
    with pytest.raises(ValueError, match="reset"):
        BatchedCollector(collector.policy, collector.env).collect(n_step=5)
    with pytest.raises(TypeError, match=r"Wrap EnvPoolVectorEnv\(pool\)"):
        BatchedCollector(collector.policy, stock_env.VectorEnvWrapper(envpool.make_gymnasium("CartPole-v1")))
    collector.raise_on_nan_in_buffer = True
    collector.set_on_step_hook(lambda actions, rollout: rollout.rew.fill(np.nan))
    with pytest.raises(MalformedBufferError):
        collector.collect(n_step=5)
    collector.close()
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(n_step=5)


def test_a_copied_collector_starts_new_episodes():
    collector = collector_on()
    collector.collect(n_step=15)
    twin = copy.deepcopy(collector)
    twin.collect(n_step=100)
    assert_episodes_are_chained(twin.buffer)
    assert (len(collector.buffer), len(twin.buffer)) == (15, 115)


def test_the_policy_runs_in_eval_mode_and_keeps_its_own_train():
    class Switch(torch.nn.Module):
        def train(self, mode=True):
            modes.append(mode)
            return super().train(mode)

    modes = []
    collector = collector_on()
    collector.policy.dropout = torch.nn.Dropout()
    collector.policy.before_forward = lambda: modes.append(collector.policy.dropout.training)
    collector.collect(n_step=5)
    assert (modes, collector.policy.dropout.training) == ([False], True)
    collector.policy.switch = Switch()
    collector.collect(n_step=5)
    assert modes == [False, False, False, True]


def test_atari_statistics_give_whole_unclipped_games():
    options = {"stack_num": 1, "img_width": 24, "img_height": 24}
    collector = collector_on("SpaceInvaders-v5", 1, episodic_life=True, reward_clip=True, **options)
    first_life, other_lives = collector.collect(n_step=150), collector.collect(n_step=850)
    stored = stored_by(collector.buffer, 0)
    length = np.flatnonzero(stored.info.lives == 0)[0] + 1
    assert (first_life.game_returns_stat, other_lives.game_lens[0]) == (None, length)
    assert other_lives.game_returns[0] == stored.info.reward[:length].sum() > stored.rew[:length].sum()
    assert dataclasses.asdict(other_lives)["game_returns_stat"]["max"] == other_lives.game_returns.max()


def test_dict_normalisation_on_an_async_pool():
    envs = VectorEnvNormObs(EnvPoolVectorEnv.make("CheetahRun-v1", 3, seed=0, batch_size=2), clip_max=None)
    raw = envpool.make_gymnasium("CheetahRun-v1", num_envs=3, seed=0)
    envs.reset()
    envs.step(np.ones((3, 6)))
    assert envs.waiting_id == [2]
    obs = envs.step(None)[0]
    seen = np.concatenate([raw.reset()[0]["velocity"], raw.step(np.ones((3, 6)))[0]["velocity"]])
    np.testing.assert_allclose(envs.get_obs_rms()["velocity"].mean, seen.mean(axis=0))
    np.testing.assert_allclose(
        obs[0]["velocity"], (seen[-1] - seen.mean(axis=0)) / seen.std(axis=0), rtol=1e-3
    )


def test_normalisation_leaves_discrete_fields_and_shares_statistics():
    training = VectorEnvNormObs(stock_env.DummyVectorEnv([lambda: Countdown(9)]))
    test = VectorEnvNormObs(stock_env.DummyVectorEnv([lambda: Countdown(9)]), update_obs_rms=False)
    test.set_obs_rms(training.get_obs_rms())
    for envs in (training, test):
        envs.reset()
    training.step([1])
    obs = test.step([1])[0][0]
    assert obs["inner"]["action"] == 1
    np.testing.assert_allclose(obs["clock"], [0, 1], atol=1e-4)
    assert training.get_obs_rms()["clock"].count == 2


class LeanPolicy(Policy):
    def forward(self, batch, state=None):
        return Batch(act=(batch.obs[:, 2] > 0).astype(int))


@pytest.mark.filterwarnings("ignore:n_(step|episode)=")
def test_a_million_steps_of_mixed_calls():
    random = np.random.default_rng(0)
    envs = EnvPoolVectorEnv.make("CartPole-v1", 250, seed=0, batch_size=96, num_threads=1)
    collector = BatchedCollector(LeanPolicy(envs.action_space[0]), envs, VectorReplayBuffer(10_000, 250))
    collector.reset()

    def abandon_steps():
        envs.step(np.zeros(250, int))
        collector.reset_env()

    def collect_episodes():
        wanted = int(random.integers(1, 300))
        assert collector.collect(n_episode=wanted).n_collected_episodes == wanted

    calls = [
        lambda: collector.collect(n_step=int(random.integers(20_000, 60_000))),
        lambda: collector.collect(n_step=250),
        lambda: collector.collect(n_step=250, random=True),
        lambda: collector.reset(reset_stats=False, gym_reset_kwargs={"seed": int(random.integers(1000))}),
        lambda: collector.reset_buffer(keep_statistics=True),
        abandon_steps,
        collect_episodes,
    ]
    footprints = []
    for total in (250_000, 1_000_000):
        while collector.collect_step < total:
            calls[random.integers(len(calls))]()
            assert envs.waiting_id == []
            assert not collector.buffer.hasnull()
        calls[0]()
        assert_episodes_are_chained(collector.buffer)
        gc.collect()
        footprints.append((psutil.Process().num_threads(), psutil.Process().memory_info().rss))
    (threads, memory), (later_threads, later_memory) = footprints
    assert later_threads <= threads
    assert later_memory - memory < 10e6


def test_collecting_allocates_little_beyond_the_buffer():
    envs = EnvPoolVectorEnv.make("CartPole-v1", 250, seed=0)
    collector = BatchedCollector(LeanPolicy(envs.action_space[0]), envs, VectorReplayBuffer(200_000, 250))
    collector.collect(n_step=250, reset_before_collect=True)
    buffer_bytes = 200_000 * 59
    tracemalloc.start()
    collector.collect(n_step=200_000)
    assert not collector.buffer.hasnull()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * buffer_bytes
