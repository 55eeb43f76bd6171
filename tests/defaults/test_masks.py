"""A mask under a usual name is followed with no keyword, and looking for one changes no episode."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.vpg_torch_rlm import VPGTorchRLModule
from tianshou.algorithm import DQN, PPO
from tianshou.data import Collector
from tianshou.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv, VectorEnvWrapper
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
from rl_bridges import SpaceError
from rl_bridges.roles import IndexOf
from rllib_ext import BatchedEnvRunner, use_envpool
from tests.defaults.support import SMALL, Scripted, received_in, scripted_envs
from tests.masked import SLOTS, StrictTaxi, strict_env
from tests.rllib_ext.spaces.support import built, small
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, make_algorithm, use_spaces

pytestmark = pytest.mark.usefixtures("local_ray")
# These envs raise for an illegal action.
STRICT = {
    "Taxi": (StrictTaxi, {}, {}),
    **{
        f"{case} in {source}": (strict_env, {"case": case, "source": source}, {"max_len": SLOTS})
        for case, source in [("floats", "obs"), ("floats", "info"), ("floats", "env"), ("rows", "env")]
    },
}


def collect(envs, cls=PPO, collector_class=BatchedCollector):
    algorithm = make_algorithm(cls, envs, **SMALL)
    with policy_within_training_step(algorithm.policy):
        return collector_class(algorithm, envs).collect(n_step=60, reset_before_collect=True)


@pytest.mark.parametrize("name", STRICT)
def test_tianshou_follows_a_mask_unless_told_not_to(name):
    make, config, keywords = STRICT[name]
    assert collect(use_spaces(DummyVectorEnv([lambda: make(config)] * 2), **keywords)).n_collected_steps == 60
    with pytest.raises(AssertionError):
        collect(use_spaces(DummyVectorEnv([lambda: make(config)] * 2), action_mask=False, **keywords))


@pytest.mark.parametrize("name", STRICT)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_rllib_follows_a_mask_unless_told_not_to(name, mode):
    make, env_config, keywords = STRICT[name]
    config = small(env=make, **env_config).env_runners(num_envs_per_env_runner=2, gym_env_vectorize_mode=mode)
    with built(rllib_ext.use_spaces(config, **keywords)) as algorithm:
        assert algorithm.train()["num_env_steps_sampled_lifetime"] >= 48
    if mode == "sync":
        with pytest.raises(RuntimeError) as caught:
            BatchedEnvRunner(config=rllib_ext.use_spaces(config, action_mask=False)).sample(num_timesteps=60)
        assert isinstance(caught.value.__cause__, AssertionError)


def test_a_method_is_found_behind_gym_make_in_another_process():
    spec = gym.envs.registration.EnvSpec(
        "Strict-v0",
        "tests.masked:StrictWithMethod",
        kwargs={"config": {"case": "floats", "source": "env"}},
        disable_env_checker=True,
    )
    envs = use_spaces(SubprocVectorEnv([lambda: gym.make(spec)] * 2), max_len=SLOTS)
    assert envs.bridge.spec.plan and collect(envs).n_collected_steps == 60
    envs.close()


def illegal_moves_in_2048(config):
    with built(config) as algorithm:
        episodes = algorithm.env_runner.sample(num_timesteps=400)
    steps = (step for one in episodes for step in zip(one.get_infos(), one.get_actions(), strict=False))
    return sum(not info["legal_action_mask"][action] for info, action in steps)


def test_use_envpool_alone_follows_a_mask():
    def pool(config):
        return use_envpool(config, "Play2048-v1", num_envs=4)

    assert illegal_moves_in_2048(pool(small())) == 0
    assert illegal_moves_in_2048(rllib_ext.use_spaces(pool(small()), action_mask=False)) > 10
    assert illegal_moves_in_2048(pool(rllib_ext.use_spaces(small(), action_mask=False))) > 10


def test_a_pool_in_tianshou_follows_its_mask_and_keeps_its_episodes():
    raw, envs = (EnvPoolVectorEnv.make("Play2048-v1", 4, seed=3) for _ in range(2))
    envs = use_spaces(envs, layout="padded")
    for expected, found in zip(raw.reset()[0], envs.reset()[0], strict=True):
        np.testing.assert_array_equal(found["obs"]["observations"], expected)
    assert collect(envs).n_collected_steps == 60


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
def test_tianshous_own_pair_of_obs_and_mask_is_obeyed(collector_class):
    shown = {"obs": np.zeros(2, np.float32), "mask": np.int8([0, 0, 1, 0])}
    space = Dict(obs=Box(0, 1, (2,)), mask=MultiBinary(4))
    envs = scripted_envs({"observations": space, "actions": Discrete(4), "observe": lambda _: shown})
    collect(envs, DQN, collector_class)
    assert set(received_in(envs)) == {2}


def test_a_second_call_keeps_the_mask():
    config = small(env=Scripted, actions=Discrete(3), info=lambda _: {"open": [0, 1, 0]})
    rllib_ext.use_spaces(rllib_ext.use_spaces(config, action_mask="info.open", validate=True), normalize=True)
    runner = BatchedEnvRunner(config=rllib_ext.use_spaces(config, validate=False))
    assert {action for one in runner.sample(num_timesteps=40) for action in one.get_actions()} == {1}
    encoding = runner.module.observation_space.rl_bridges_note
    assert (encoding.normalize, encoding.validate) == (True, False)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_info_mask_that_ends_with_the_last_item_trains_on_several_envs(mode):
    class Shelf(Scripted):
        def observe(self):
            count = self.np_random.integers(1, 5)
            self.last = count - 1
            return [[0.5]] * count, {"action_mask": np.arange(count) == self.last}

        def step(self, action):
            assert action == self.last
            return super().step(action)

    config = small(env=Shelf, observations=Sequence(Box(0, 1, (1,))), actions=Discrete(4))
    config.env_runners(num_envs_per_env_runner=2, gym_env_vectorize_mode=mode)
    with built(rllib_ext.use_spaces(config, max_len=4, action_roles=IndexOf(""))) as algorithm:
        assert algorithm.train()["env_runners"]["episode_return_mean"] == 4


def test_what_cannot_follow_a_mask_is_refused_by_name():
    with pytest.raises(SpaceError, match="DreamerV3 cannot follow masks"):
        rllib_ext.use_spaces(DreamerV3Config().environment("Taxi-v3"), action_mask=True).build_algo()
    config = small(env="Taxi-v3").rl_module(rl_module_spec=RLModuleSpec(module_class=VPGTorchRLModule))
    with pytest.raises(
        SpaceError, match=r"(?s)mask at info\.action_mask.*module of your own.*action_mask=False"
    ):
        rllib_ext.use_spaces(config).build_algo()


def test_a_mask_that_was_found_and_does_not_fit_says_how_to_ignore_it():
    with pytest.raises(SpaceError, match=r"(?s)does not fit.*action_mask=False"):
        scripted_envs({"observations": Dict(action_mask=MultiBinary(5))})


def test_a_mask_that_only_a_vector_wrapper_adds_is_not_passed_over():
    class AddsMask(VectorEnvWrapper):
        def reset(self, env_id=None, **kwargs):
            obs, infos = self.venv.reset(env_id, **kwargs)
            return obs, np.array([{"action_mask": [0, 1]} for _ in infos])

    with pytest.raises(SpaceError, match=r'action_mask="info\.action_mask"'):
        use_spaces(AddsMask(DummyVectorEnv([Scripted]))).reset()
    envs = use_spaces(AddsMask(DummyVectorEnv([Scripted])), action_mask=True)
    assert envs.reset()[0][0]["mask"].tolist() == [False, True]


def test_weights_that_knew_no_mask_do_not_load_in_silence(tmp_path):
    with built(rllib_ext.use_spaces(small(env=StrictTaxi), action_mask=False)) as algorithm:
        algorithm.save_to_path(str(tmp_path))
    with (
        built(rllib_ext.use_spaces(small(env=StrictTaxi))) as algorithm,
        pytest.raises(SpaceError, match=r"another encoder.*action_mask=False"),
    ):
        algorithm.restore_from_path(str(tmp_path))


class Draws(gym.Env):
    """Each episode is one step, and shows the next number of its source."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, config):
        self.source, self.own, self.samples = config["source"], np.random.default_rng(5), itertools.count()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draws = {
            "np_random": lambda: self.np_random.random(),
            "its own generator": self.own.random,
            "global generators": lambda: np.random.random() * random.random() * self.np_random.random(),
            "a data set": lambda: next(self.samples) / 100,
        }
        return np.float32([draws[self.source]()]), {}

    def step(self, action):
        return np.float32([0]), 0.0, True, False, {}


SOURCES = ["np_random", "its own generator", "global generators", "a data set"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("cls", [DummyVectorEnv, SubprocVectorEnv, ShmemVectorEnv])
def test_looking_changes_no_episode_in_tianshou(source, cls):
    def starts(action_mask):
        np.random.seed(0), random.seed(0)
        raw = cls([lambda: random.seed(1) or Draws({"source": source})] * 2)
        raw.seed(0)
        envs = use_spaces(raw, action_mask=action_mask)
        np.random.seed(2), random.seed(2)
        found = [envs.reset()[0].tolist() for _ in range(3)]
        assert "send" not in vars(raw.workers[0])
        envs.close()
        return found

    assert starts(None) == starts(False)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_looking_changes_no_episode_in_rllib(source, mode):
    def starts(action_mask):
        config = small(env=lambda config: random.seed(1) or Draws(config), source=source)
        config.env_runners(num_envs_per_env_runner=2, gym_env_vectorize_mode=mode)
        runner = BatchedEnvRunner(config=rllib_ext.use_spaces(config, action_mask=action_mask))
        found = [episode.get_observations(0).item() for episode in runner.sample(num_timesteps=6)]
        runner.stop()
        return found

    assert starts(None) == starts(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda raw: raw.seed(7),
        lambda raw: raw.workers[0].env.reset(seed=7),
        lambda raw: raw.set_env_attr("np_random", np.random.default_rng(7)),
    ],
)
def test_an_env_that_changes_after_the_look_is_reset_again(change):
    def start(action_mask):
        raw = DummyVectorEnv([lambda: Draws({"source": "np_random"})])
        envs = use_spaces(raw, action_mask=action_mask)
        change(raw)
        return envs.reset()[0].item()

    assert start(None) == start(False)
