"""With use_spaces, every buffer, collector and critic takes any space."""

import pickle

import envpool
import gymnasium as gym
import numpy as np
import pytest
import tianshou.data as stock
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges import SpaceError, validate
from rl_bridges.wrappers import FlattenObservation
from tests.spaces.catalogue import FIXED, MAX_LEN, SPACES
from tests.spaces.envs import SampledEnv
from tests.spaces.oracle import assert_same, reference_flatten
from tests.tianshou_ext.support import HashPolicy, buffer_state
from tests.tianshou_ext.support import assert_same as assert_same_leaves
from tests.tianshou_ext.test_space_net import dqn, sac
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, SpaceNet, VectorEnvNormObs, use_spaces
from tianshou_ext.spaces.keys import StorableKeys

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
AWKWARD = {
    "keys of Batch": Dict({"items": Box(0, 1, ()), "items_": Discrete(2), "keys": Dict(shape=Discrete(3))}),
    "keys of DQN": Dict(mask=Box(0, 1, (2,)), obs=Discrete(3)),
    "numbers as keys": Dict({1: Discrete(2), 2: Box(0, 1, ())}),
}


def sampled(space, actions=None, vector_env=DummyVectorEnv):
    envs = vector_env([lambda: SampledEnv(space, actions)] * 2)
    envs.seed(0)
    return envs


def check_stored(buffer, envs):
    codec, raw = envs.codec, SampledEnv(envs.codec.space)
    assert len(buffer)
    assert not buffer.hasnull()
    for index in buffer.sample_indices(0):
        found, expected = buffer.obs_next[index], raw.observed(buffer.info.key[index])
        if envs.bridge.spec.flat:
            assert found.tolist() == reference_flatten(codec.space, expected)
        else:
            assert_same(codec.unpad(StorableKeys(codec.padded_space).restored(found)), expected)
        if (following := buffer.next(index)) != index:
            assert_same_leaves(buffer.obs[following], found)


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
@pytest.mark.parametrize("layout", ["auto", "padded"])
@pytest.mark.parametrize("name", SPACES | AWKWARD)
def test_dqn_learns_from_a_stock_buffer_on_each_space(name, layout, collector_class):
    options = {"max_len": MAX_LEN, "layout": layout, "validate": True, "action_mask": False}
    envs = use_spaces(sampled((SPACES | AWKWARD)[name]), **options)
    assert envs.reset()[0][0] in envs.observation_space[0]
    algorithm, _, options = dqn(envs.codec)
    collector = collector_class(algorithm, envs, stock.VectorReplayBuffer(32, 2), exploration_noise=True)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=16, reset_before_collect=True)
        assert np.isfinite(algorithm.update(buffer=collector.buffer, **options).loss)
    check_stored(collector.buffer, envs)


@pytest.mark.parametrize("vector_env", [SubprocVectorEnv, ShmemVectorEnv])
@pytest.mark.parametrize("name", ["tuple", "unsorted dict"])
def test_other_processes(name, vector_env):
    envs = use_spaces(sampled(FIXED[name], vector_env=vector_env), layout="padded")
    collector = Collector(HashPolicy(Discrete(2)), envs, stock.VectorReplayBuffer(32, 2))
    collector.collect(n_step=16, reset_before_collect=True)
    envs.close()
    check_stored(collector.buffer, envs)


def test_async_envs_return_whole_tuples():
    envs = use_spaces(
        SubprocVectorEnv([lambda: SampledEnv(SPACES["list in tuple"])] * 3, wait_num=2), max_len=MAX_LEN
    )
    collector = BatchedCollector(HashPolicy(Discrete(2)), envs)
    collector.collect(n_step=12, reset_before_collect=True)
    envs.close()
    check_stored(collector.buffer, envs)


@pytest.mark.parametrize(
    "buffer",
    [
        lambda: stock.PrioritizedVectorReplayBuffer(32, 2, alpha=1, beta=1),
        lambda: stock.CachedReplayBuffer(stock.ReplayBuffer(32), 2, 8),
    ],
)
def test_other_stock_buffers(buffer):
    envs = use_spaces(sampled(Dict(SPACES)), max_len=MAX_LEN)
    collector = BatchedCollector(HashPolicy(Discrete(2)), envs, buffer())
    collector.collect(n_step=20, reset_before_collect=True)
    assert collector.buffer.obs["image"].dtype == np.uint8
    check_stored(collector.buffer, envs)


def test_a_continuous_critic_gets_one_array_even_beside_an_image():
    envs = use_spaces(sampled(Dict(SPACES), Box(-1, 1, (2,))), max_len=MAX_LEN)
    algorithm, _, options = sac(envs.codec)
    collector = Collector(algorithm, envs, stock.VectorReplayBuffer(32, 2))
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=8, reset_before_collect=True)
        assert np.isfinite(algorithm.update(buffer=collector.buffer, **options).critic1_loss)
    check_stored(collector.buffer, envs)


@pytest.mark.parametrize("layout", ["flat", "padded"])
@pytest.mark.parametrize("task", ["CheetahRun-v1", "BinPack-v2", "MiniGrid-Empty-5x5-v0", "Taxi-v3"])
def test_both_collectors_store_what_a_raw_pool_returns(task, layout):
    buffers = []
    for collector_class in (Collector, BatchedCollector):
        envs = use_spaces(envpool.make_gymnasium(task, num_envs=1, seed=3), layout=layout, action_mask=False)
        collector = collector_class(HashPolicy(envs.action_space[0]), envs, stock.VectorReplayBuffer(8, 1))
        collector.collect(n_step=8, reset_before_collect=True)
        buffers.append(collector.buffer)
    assert_same_leaves(*map(buffer_state, buffers))
    raw, stored = envpool.make_gymnasium(task, num_envs=1, seed=3), buffers[1][:]
    raw.reset()

    def first(batch):
        return {key: first(part) for key, part in batch.items()} if isinstance(batch, dict) else batch[0]

    net = SpaceNet(envs.codec)
    for row in range(8):
        expected = reference_flatten(envs.codec.space, first(raw.step(stored.act[row : row + 1])[0]))
        found = stored.obs_next[row : row + 1]
        assert layout == "padded" or found[0].tolist() == expected
        assert net(found)[0].equal(net(np.float32([expected]))[0])
        if stored.done[row]:
            raw.reset()


@pytest.mark.parametrize(
    "actions",
    [
        Discrete(3, start=-1),
        Box(10, 20, ()),
        Box(0, 1, (2, 2)),
        Box(-3, 4, (2,), np.int32),
        MultiDiscrete([[2, 3]], start=[[5, -1]]),
        Dict(keys=Tuple([Discrete(2, start=7), Box(0, 1, ())])),
        Sequence(Discrete(3, start=1)),
    ],
    ids=str,
)
def test_actions_reach_the_env_inside_its_space(actions):
    envs = use_spaces(sampled(Discrete(2), actions), action_max_len=2)
    envs.reset()
    for _ in range(6):
        chosen = [space.sample() for space in envs.action_space]
        envs.step(Batch(chosen) if isinstance(chosen[0], dict) else np.array(chosen))
    if isinstance(actions, Box) and actions.dtype.kind == "f":
        envs.step(np.full((2, *envs.action_space[0].shape), -1e6))
    received = [action for own in envs.get_env_attr("actions") for action in own]
    for action in received:
        validate(actions, action)
    assert len(set(map(str, received))) > 2


def test_the_spaces_are_those_of_the_outermost_wrapper_and_seeds_repeat_random_actions():
    def stacked():
        return gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 3)

    def draws(seed):
        envs = use_spaces(DummyVectorEnv([stacked] * 2))
        assert envs.reset(seed=seed)[0].shape == (2, *envs.observation_space[0].shape) == (2, 3, 3)
        return [space.sample().item() for space in envs.action_space]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    "wrap", [VectorEnvNormObs, lambda envs: use_spaces(envs, normalize=True, layout="padded")]
)
def test_hindsight_replay_can_recompute_success(wrap):
    def reward(achieved, desired):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(float)

    envs = wrap(EnvPoolVectorEnv.make("FetchReach-v4", 2, seed=0))
    buffer = stock.HERVectorReplayBuffer(200, 2, compute_reward_fn=reward, horizon=50, future_k=8)
    BatchedCollector(HashPolicy(envs.action_space[0]), envs, buffer).collect(
        n_step=200, reset_before_collect=True
    )
    goals = envpool.make_gymnasium("FetchReach-v4", num_envs=2, seed=0).reset()[0]["desired_goal"]
    assert_same(buffer.obs.desired_goal[[0, 100]], goals)
    assert_same(reward(buffer.obs_next.achieved_goal, buffer.obs_next.desired_goal), buffer.rew)
    assert abs(buffer.obs.observation[:, :3].mean()) < 0.7 < 1.0 < goals[0, 0]
    np.random.seed(0)
    assert (buffer.sample(200)[0].rew == 0).any()


def test_a_pickled_pair_of_pools_still_shares_its_statistics():
    envs = use_spaces(EnvPoolVectorEnv.make("Pendulum-v1", 4, seed=0), normalize=True)
    envs, test_envs = pickle.loads(
        pickle.dumps((envs, use_spaces(EnvPoolVectorEnv.make("Pendulum-v1", 4, seed=0), like=envs)))
    )
    np.testing.assert_array_equal(envs.reset()[0], test_envs.reset()[0])


def test_an_overlong_list_is_named_and_collecting_goes_on():
    envs = use_spaces(sampled(Sequence(Discrete(2))), max_len=MAX_LEN - 1)
    collector, failures = BatchedCollector(HashPolicy(Discrete(2)), envs), []
    while len(collector.buffer) < 20:
        try:
            collector.collect(n_step=20, reset_before_collect=not len(collector.buffer))
        except SpaceError as error:
            failures.append(str(error))
    assert failures
    assert all("4 items, but max_len is 3" in failure for failure in failures)
    assert collector.buffer.obs_next.shape[1] == 9


def test_mistakes_are_named():
    envs = use_spaces(sampled(Discrete(2)))
    goals = use_spaces(EnvPoolVectorEnv.make("FetchReach-v4", 1, seed=0))
    her = stock.HERVectorReplayBuffer(8, 1, compute_reward_fn=np.subtract, horizon=2)
    unlike = DummyVectorEnv([lambda n=n: SampledEnv(Discrete(n)) for n in (2, 3)])
    for mistake, message in [
        (lambda: use_spaces(SampledEnv(Discrete(2))), "DummyVectorEnv"),
        (lambda: use_spaces(sampled(Sequence(Discrete(2))), layout="flat"), "no length bound"),
        (lambda: use_spaces(sampled(Discrete(2)), layout="wide"), "layout must be"),
        (lambda: use_spaces(unlike), "env 1 differs"),
        (lambda: use_spaces(envs), "already"),
        (
            lambda: use_spaces(DummyVectorEnv([lambda: FlattenObservation(SampledEnv(Discrete(2)))])),
            "remove the wrapper",
        ),
        (lambda: use_spaces(sampled(Discrete(3)), like=envs), "spaces must agree"),
        (lambda: use_spaces(sampled(Discrete(2), Discrete(3)), like=envs), "action: expected"),
        (lambda: use_spaces(sampled(Discrete(2)), like=envs, normalize=True), r"Leave out \['normalize'\]"),
        (lambda: use_spaces(sampled(Discrete(2)), like=sampled(Discrete(2))), "like: expected"),
        (lambda: VectorEnvNormObs(envs), "normalize=True"),
        (lambda: BatchedCollector(HashPolicy(goals.action_space[0]), goals, her), 'layout="padded"'),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
