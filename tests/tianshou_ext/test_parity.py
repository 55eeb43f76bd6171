"""With the same envs, seeds and policy, BatchedCollector leaves what Tianshou's Collector leaves."""

import copy
import dataclasses

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou import data as stock
from tianshou import env as stock_env
from tianshou.data import Batch, Collector, CollectStats
from tianshou.data.collector import EpisodeRolloutHookMCReturn

import tianshou_ext as ours
from tests.tianshou_ext.support import (
    Countdown,
    HashPolicy,
    InfoPolicy,
    assert_same,
    buffer_state,
    categorical_policy,
    gaussian_policy,
    q_policy,
    untimed,
)
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv

STEPS = [{"n_step": 4}, {"n_step": 120}, {"n_step": 4}, {"n_step": 60}]
EPISODES = [{"n_episode": 9}, {"n_episode": 4}]
MIXED = [*STEPS, *EPISODES, {"n_step": 40}]


def pool(task="CartPole-v1", count=4, **options):
    return lambda: EnvPoolVectorEnv.make(task, count, seed=3, **options)


def plain_buffer():
    return stock.VectorReplayBuffer(2000, 4)


def run(collector_class, make_envs, make_policy, make_buffer, calls, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    envs = make_envs()
    collector = collector_class(make_policy(envs), envs, make_buffer(), **options)
    collector.reset()
    history = {}
    for index, call in enumerate(calls):
        stats = collector.collect(**call)
        counters = {"steps": collector.collect_step, "episodes": int(collector.collect_episode)}
        history[str(index)] = copy.deepcopy({**buffer_state(collector.buffer), **untimed(stats), **counters})
    collector.close()
    return history


def assert_parity(
    make_envs=None, make_policy=categorical_policy, make_buffer=plain_buffer, calls=MIXED, **options
):
    arguments = make_envs or pool(), make_policy, make_buffer, calls
    assert_same(run(BatchedCollector, *arguments, **options), run(Collector, *arguments, **options))


def hash_policy(envs):
    return HashPolicy(envs.action_space[0])


BUFFERS = {
    "plain": plain_buffer,
    "wraps around": lambda: stock.VectorReplayBuffer(4 * 13, 4),
    "spare sub-buffers": lambda: stock.VectorReplayBuffer(600, 6),
    "ours": lambda: ours.VectorReplayBuffer(4 * 13, 4),
    "prioritized": lambda: stock.PrioritizedVectorReplayBuffer(400, 4, alpha=0.6, beta=0.4),
    "our prioritized": lambda: ours.PrioritizedVectorReplayBuffer(400, 4, alpha=0.6, beta=0.4),
    "stacking": lambda: stock.VectorReplayBuffer(400, 4, stack_num=3, ignore_obs_next=True),
    "last frame": lambda: stock.VectorReplayBuffer(400, 4, stack_num=3, save_only_last_obs=True),
    "cached": lambda: stock.CachedReplayBuffer(stock.ReplayBuffer(100), 4, 12),
    "default": lambda: None,
}


@pytest.mark.parametrize("name", BUFFERS)
def test_buffers(name):
    assert_parity(pool(max_episode_steps=12), make_buffer=BUFFERS[name])


def test_one_env_in_a_single_buffer():
    assert_parity(pool(count=1), make_buffer=lambda: stock.ReplayBuffer(150))


def test_hindsight_buffer_with_dict_observations():
    def make_buffer():
        def reward(achieved, desired):
            return -np.linalg.norm(achieved - desired, axis=-1)

        return stock.HERVectorReplayBuffer(400, 4, compute_reward_fn=reward, horizon=5)

    assert_parity(
        pool("FetchReach-v4", max_episode_steps=5), hash_policy, make_buffer, STEPS[2:] + EPISODES[1:]
    )


@pytest.mark.parametrize("task", ["MiniGrid-Empty-5x5-v0", "FrozenLake-v1"])
def test_dict_and_discrete_observations(task):
    assert_parity(pool(task, max_episode_steps=9), hash_policy)


def test_atari_frames_stacked_by_the_buffer():
    def make_buffer():
        return stock.VectorReplayBuffer(80, 2, stack_num=4, save_only_last_obs=True, ignore_obs_next=True)

    arguments = pool("Breakout-v5", 2, episodic_life=True), hash_policy, make_buffer, [{"n_step": 70}]
    found, expected = run(BatchedCollector, *arguments)["0"], run(Collector, *arguments)["0"]
    assert_same({key: value for key, value in found.items() if not key.startswith("game_")}, expected)


@pytest.mark.filterwarnings("ignore:n_(step|episode)=")
def test_counts_that_do_not_fit_the_number_of_envs():
    assert_parity(calls=[{"n_episode": 2}, {"n_episode": 1}, {"n_step": 5}, {"n_episode": 7}])


@pytest.mark.filterwarnings("ignore:action_scaling")
@pytest.mark.parametrize(
    ("task", "policy"), [("CartPole-v1", categorical_policy), ("Pendulum-v1", gaussian_policy)]
)
def test_random_actions_and_action_mapping(task, policy):
    calls = [
        {"n_step": 40},
        {"n_step": 40, "random": True},
        {"n_episode": 5, "random": True},
        {"n_episode": 5},
    ]
    assert_parity(pool(task, max_episode_steps=15), policy, calls=calls)


def test_exploration_noise():
    assert_parity(make_policy=q_policy, exploration_noise=True)


def test_recurrent_state():
    calls = [*MIXED, {"n_step": 8, "random": True}, {"n_step": 8}]
    assert_parity(
        make_policy=lambda envs: q_policy(envs, recurrent=True), calls=calls, exploration_noise=True
    )


def test_policy_that_reads_info():
    assert_parity(make_policy=lambda envs: InfoPolicy(envs.action_space[0]))


def test_policy_whose_entries_come_and_go():
    class Moody(InfoPolicy):
        calls = 0

        def forward(self, batch, state=None):
            self.calls += 1
            result = super().forward(batch, state)
            if self.calls % 7 == 5:
                result.policy.extra = batch.obs
            return result

    assert_parity(make_policy=lambda envs: Moody(envs.action_space[0]))


def test_vector_rewards_and_text_fields_as_multi_agent_envs_give():
    class Turns(Countdown):
        def _obs(self, action):
            return {**super()._obs(action), "agent_id": f"player_{self.time % 2}"}

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, [reward, -reward], *rest

    class FirstPlayerMoves(InfoPolicy):
        def forward(self, batch, state=None):
            return Batch(act=(batch.obs.agent_id == "player_0").astype(int))

    assert_parity(
        lambda: stock_env.DummyVectorEnv([lambda length=length: Turns(length) for length in (2, 3, 5, 7)]),
        lambda envs: FirstPlayerMoves(envs.action_space[0]),
    )


def test_many_steps_of_distribution_statistics():
    assert_parity(
        pool(count=300), make_buffer=lambda: stock.VectorReplayBuffer(30_000, 300), calls=[{"n_step": 17_400}]
    )


def test_step_hook():
    def hook(actions, rollout):
        rollout.rew = rollout.rew * 2 + actions.act_normalized
        rollout.policy.entropy = actions.dist.entropy().detach().numpy()
        rollout.info.doubled = rollout.info.elapsed_step * 2

    assert_parity(on_step_hook=hook)


def test_episode_hook():
    assert_parity(calls=EPISODES, on_episode_done_hook=EpisodeRolloutHookMCReturn())


@dataclasses.dataclass(kw_only=True)
class RichStats(CollectStats):
    lean: float = 0.0
    episode_actions: int = 0

    def update_at_step_batch(self, step_batch, refresh_sequence_stats=False):
        super().update_at_step_batch(step_batch, refresh_sequence_stats)
        self.lean += float(step_batch.obs_next[:, 2].sum())

    def update_at_episode_done(self, episode_batch, episode_return, refresh_sequence_stats=False):
        super().update_at_episode_done(episode_batch, episode_return, refresh_sequence_stats)
        self.episode_actions += int(episode_batch.act @ np.arange(len(episode_batch)))


@pytest.mark.parametrize("name", ["wraps around", "cached"])
def test_custom_statistics(name):
    assert_parity(pool(max_episode_steps=12), make_buffer=BUFFERS[name], collect_stats_class=RichStats)


def test_a_buffer_subclass_keeps_its_add():
    class Scaling(ours.VectorReplayBuffer):
        def add(self, batch, buffer_ids=None):
            return super().add(Batch(batch, rew=batch.rew * 3), buffer_ids)

    assert_parity(make_buffer=lambda: Scaling(400, 4))


@pytest.mark.parametrize("wrapper", [stock_env.VectorEnvNormObs, ours.VectorEnvNormObs])
def test_normalised_observations(wrapper):
    assert_parity(lambda: wrapper(pool()()))


def test_normalised_dict_observations():
    assert_parity(lambda: ours.VectorEnvNormObs(pool("CheetahRun-v1", max_episode_steps=9)()), hash_policy)


def test_a_foreign_wrapper_keeps_its_step():
    class Doubling(stock_env.VectorEnvWrapper):
        def step(self, action, id=None):
            obs, reward, *rest = super().step(action, id)
            return obs, reward * 2, *rest

    assert_parity(lambda: Doubling(pool()()))


@pytest.mark.parametrize("wrapper", [lambda envs: envs, stock_env.VectorEnvNormObs, ours.VectorEnvNormObs])
def test_a_raw_pool_gives_what_the_adapter_gives(wrapper):
    def raw():
        return wrapper(envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=3))

    rest = (lambda _: HashPolicy(gym.spaces.Discrete(2))), plain_buffer, MIXED
    assert_same(run(BatchedCollector, raw, *rest), run(Collector, lambda: wrapper(pool()()), *rest))


def test_gymnasium_envs():
    def make_envs():
        envs = stock_env.DummyVectorEnv([lambda: gym.make("CartPole-v1")] * 4)
        envs.seed(3)
        return envs

    assert_parity(make_envs, calls=[*MIXED, {"n_step": 20, "random": True}])


def countdowns(vector_env=stock_env.DummyVectorEnv, **options):
    return lambda: vector_env([lambda length=length: Countdown(length) for length in (2, 3, 5, 7)], **options)


def test_dict_observations_and_changing_infos_from_python_envs():
    assert_parity(countdowns(), hash_policy)


def test_async_subprocess_envs_give_what_sync_ones_give():
    rest = hash_policy, plain_buffer, MIXED
    found = run(BatchedCollector, countdowns(stock_env.SubprocVectorEnv, wait_num=1), *rest)
    assert_same(found, run(Collector, countdowns(), *rest))
