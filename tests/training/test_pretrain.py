"""A cloned policy gives the demonstrated actions, and training goes on from there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from tianshou.algorithm import DQN, PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from examples.dispatch import Dispatch, demonstrate, most_weight_per_minute
from rl_bridges import SpaceError, evaluate
from rl_bridges.bridge.acting.inverse import NetworkActions
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.random_actions import RandomActions
from rl_bridges.roles import IndexOf
from tests.dependent import cases as dependent
from tests.export.actions import assert_same_actions
from tests.export.support import SMALL, samples, served
from tests.masked import CASES, keywords_for, situations, strict_env
from tests.packed import cases as packed
from tests.packed.support import algorithm_for, envs_of
from tests.rllib_ext.spaces.support import built, small
from tests.spaces.catalogue import FIXED, RAGGED
from tests.spaces.envs import Sampled


def assert_round_trip(bridge, actions):
    assert_same_actions(Bridge.act(bridge, NetworkActions(bridge.actions, actions, False).batch()), actions)


@pytest.mark.parametrize("catalogue", [FIXED, RAGGED], ids=["fixed", "ragged"])
def test_every_kind_of_action_comes_back_from_the_networks_side(catalogue):
    space = Dict({name: one for name, one in catalogue.items() if "graph" not in name})
    envs = DummyVectorEnv([lambda: Sampled({"observations": Box(0, 1, (1,)), "actions": space})])
    envs = tianshou_ext.use_spaces(envs, **{"action_max_len": 2} if catalogue is RAGGED else {})
    ppo, observations = (
        tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL),
        samples(Box(0, 1, (1,)), 20),
    )
    assert_round_trip(envs.bridge, actions := served(ppo, explore=True, seed=0).batch(observations))
    assert np.isfinite(tianshou_ext.pretrain(ppo, observations, actions, updates=2)).all()


@pytest.mark.parametrize("name", CASES)
def test_and_so_does_each_under_masks_and_roles(name):
    envs = DummyVectorEnv([lambda: strict_env({"case": name, "source": "info"})])
    bridge = tianshou_ext.use_spaces(envs, **keywords_for(name, "info")).bridge
    observations, infos, _ = situations(name, 12, "info")
    assert_round_trip(bridge, RandomActions(bridge.spec).draw(observations, infos, np.random.default_rng(0)))


@pytest.mark.parametrize(
    "make",
    [packed.per_item, packed.rows_per_item, packed.components, dependent.within_items],
    ids=packed.name_of,
)
def test_a_few_demonstrations_are_learnt_by_heart(make):
    envs = envs_of(make, **make(6).keywords, normalize=True)
    observations, infos = packed.drawn(make(6), 4, seed=3)
    actions = served(algorithm_for(envs), explore=True, seed=0).batch(observations, infos)
    torch.manual_seed(0)
    tianshou_ext.pretrain(
        ppo := tianshou_ext.make_algorithm(PPO, envs), observations, actions, infos, updates=250
    )
    assert_same_actions(served(ppo).batch(observations, infos), actions, tolerance=0.15)


class Throttle(gym.Env):
    observation_space, action_space = Box(0, 1000, (1,)), Box(0.5, 2, (1,))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.np_random.uniform(900, 910, 1)), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


LOADS = np.float32(np.linspace(900, 910, 256))[:, None]
SPEEDS = 1 + (np.float64(LOADS) - 900) / 25


def assert_drives_like_the_demonstration(policy):
    np.testing.assert_allclose(policy.batch(LOADS), SPEEDS, atol=0.06)
    assert 0.04 < np.std(policy.fresh_copy(seed=0).batch(LOADS) - SPEEDS) < 0.2


def test_tianshou_clones_speeds_in_the_envs_units():
    torch.manual_seed(0)
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Throttle]), normalize=True)
    tianshou_ext.pretrain(ppo := tianshou_ext.make_algorithm(PPO, envs), LOADS, SPEEDS, updates=1000)
    assert_drives_like_the_demonstration(served(ppo))
    assert abs(envs.bridge.observe(LOADS).mean()) < 1e-3


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("config", "runners"), [(None, 0), (None, 1), (APPOConfig, 0)], ids=["local", "remote", "APPO"]
)
def test_rllib_clones_them_into_every_runner_also_after_training(config, runners, tmp_path):
    config = small(config and config().learners(num_learners=0), Throttle).env_runners(
        num_env_runners=runners
    )
    config.training(lr=1e-6).evaluation(evaluation_interval=1, evaluation_config={"explore": False})
    with built(rllib_ext.use_spaces(config.evaluation(evaluation_duration=100), normalize=True)) as algorithm:
        algorithm.train()
        rllib_ext.pretrain(algorithm, LOADS, SPEEDS, updates=600)
        assert_drives_like_the_demonstration(rllib_ext.load_policy(algorithm.save_to_path(tmp_path / "a")))
        episodes = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(num_episodes=100), local_env_runner=not runners
        )[0]
        played = np.array([one.get_return() for one in episodes])
        assert abs(played.mean() - 1.2) < 0.05 and played.std() < 0.2
        assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] == pytest.approx(
            1.2, abs=0.05
        )
        policy = rllib_ext.load_policy(algorithm.save_to_path(tmp_path / "b"))
    assert_drives_like_the_demonstration(policy)
    assert policy.bridge.normalizer.shared[0].samples > len(LOADS) + 100


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("framework", ["rllib", "tianshou"])
def test_ppo_begins_within_five_percent_of_a_dispatching_rule_and_stays_there(framework, tmp_path):
    demonstration = demonstrate(most_weight_per_minute, 4000)
    keywords = {"steps": 100_000, "seed": 0, "batch_size": 2048, "spaces": {"action_roles": IndexOf("jobs")}}
    worst = 1.05 * evaluate(most_weight_per_minute, Dispatch).mean
    assert evaluate(lambda obs, info: 0, Dispatch).mean < 1.5 * worst
    if framework == "rllib":
        with built(rllib_ext.make_config(Dispatch, **keywords)) as algorithm:
            rllib_ext.pretrain(algorithm, *demonstration, updates=300)
            for number in range(4):
                assert (
                    evaluate(
                        rllib_ext.load_policy(algorithm.save_to_path(tmp_path / str(number))), Dispatch
                    ).mean
                    > worst
                )
                algorithm.train()
        return
    trainer = tianshou_ext.make_trainer(Dispatch, **keywords)
    tianshou_ext.pretrain(trainer.algorithm, *demonstration, updates=300)
    trainer.params.epoch_num_steps = 2048
    trainer.reset()
    for _ in range(4):
        assert evaluate(served(trainer.algorithm), Dispatch).mean > worst
        trainer.execute_epoch()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0] * 5}, "actions: expected one for each of the 6 observations, found 5"),
        ({"actions": [-2] * 5 + [3]}, r"actions\[5\]: expected bounds"),
        ({"actions": [-2] * 6}, r"illegal in step \d"),
        ({"infos": None}, "info.legal_action_mask"),
        ({"observations": [], "actions": [], "infos": None}, "0 observations"),
        ({"updates": 0}, "updates"),
    ],
)
def test_a_bad_demonstration_is_named_and_changes_nothing(change, message):
    envs = DummyVectorEnv([lambda: strict_env({"case": "one choice", "source": "info"})])
    envs = tianshou_ext.use_spaces(envs, **keywords_for("one choice", "info"), normalize=True)
    ppo = tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL)
    observations, infos, legal = situations("one choice", 6, "info")
    given = {
        "observations": observations,
        "actions": [min(one[0], default=0) for one in legal],
        "infos": infos,
    }
    before = served(ppo).scores(observations[0], infos[0])
    with pytest.raises(ValueError, match=message):
        tianshou_ext.pretrain(ppo, **given | change)
    after = served(ppo).scores(observations[0], infos[0])
    assert (after.probabilities == before.probabilities).all() and after.value == before.value


@pytest.mark.usefixtures("local_ray")
def test_what_cannot_be_cloned_is_refused():
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Throttle]))
    for speeds, message in (SPEEDS + 1, r"actions\[1\]: expected bounds"), (SPEEDS * np.nan, r"actions\[0\]"):
        with pytest.raises(SpaceError, match=message):
            tianshou_ext.pretrain(tianshou_ext.make_algorithm(PPO, envs), LOADS, speeds)
    with pytest.raises(ValueError, match="memory"):
        tianshou_ext.pretrain(tianshou_ext.make_algorithm(PPO, envs, memory=4), LOADS, SPEEDS)
    carts = tianshou_ext.use_spaces(DummyVectorEnv([lambda: gym.make("CartPole-v1")]))
    with pytest.raises(TypeError, match="Q-function"):
        tianshou_ext.pretrain(tianshou_ext.make_algorithm(DQN, carts), [], [])
    with built(small(DQNConfig(), "CartPole-v1")) as dqn, pytest.raises(TypeError, match="Q-function"):
        rllib_ext.pretrain(dqn, [], [])


@pytest.mark.parametrize(
    "space", [Box(0, 1, (3,)), Dict(a=Discrete(3), b=Box(0, 1e4, (2,)))], ids=["vector", "Dict"]
)
def test_weights_of_bc_are_refused_by_ppo_and_those_of_marwil_fit(space):
    def module_of(config):
        config = rllib_ext.use_spaces(config.environment(observation_space=space, action_space=Discrete(2)))
        spaces = {"default_policy": (config.observation_space, config.action_space)}
        return config.get_rl_module_spec(spaces=spaces).build()

    ppo = module_of(small().rl_module(model_config={"fcnet_hiddens": [256, 256]}))
    with pytest.raises(SpaceError, match="These weights are BC's"):
        ppo.set_state(module_of(BCConfig()).get_state())
    marwil = module_of(MARWILConfig().rl_module(model_config={"vf_share_layers": False}))
    ppo.set_state(state := marwil.get_state())
    assert all((state[name] == weight).all() for name, weight in ppo.get_state().items())
