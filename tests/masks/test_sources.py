"""A mask may be a function, or a list of the legal actions."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.data import Collector
from tianshou.env import DummyVectorEnv, SubprocVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, LegalList, SpaceError, diagnose
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.cli.main import main
from tests.export.support import tianshou_actions
from tests.masks.envs import CASES, STEPS, Counter, are_legal, played, with_desks
from tests.packed.support import algorithm_for, config_for
from tests.rllib_ext.spaces.support import built
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, PlayersVectorEnv

FREE = ["a function for Rows", "a list from a method", "a list for each part", "a list for a list"]


def envs_for(name, cls=DummyVectorEnv):
    config, keywords = CASES[name]
    (raw := cls([partial(Counter, config)] * 2)).seed(0)
    return tianshou_ext.use_spaces(raw, **keywords, normalize=True)


def allowed(actions, action_mask, info):
    bridge = Bridge(spec_for(Settings(action_mask=action_mask), Agent(Discrete(2), actions)))
    return np.flatnonzero(bridge.spec.plan.legal(bridge.observe([0], infos=[info]))[0]).tolist()


@pytest.mark.parametrize(
    ("actions", "listed", "expected"),
    [
        (Discrete(4), [1, 0, 1, 1], [0, 1]),  # which as a mask would mean something else
        (Discrete(4, start=-2), {1, -2}, [0, 3]),
        (Discrete(4), range(2, 4), [2, 3]),
        (Discrete(4), [], []),
        (MultiDiscrete([2, 3], start=[0, -1]), [(0, 1), (1, -1)], [2, 3]),
        (MultiDiscrete([2, 2]), np.array([[1, 1], [0, 1]]), [1, 3]),
    ],
)
def test_a_list_allows_its_actions_and_no_others(actions, listed, expected):
    assert allowed(actions, LegalList("info.legal"), {"legal": listed}) == expected


@pytest.mark.parametrize(
    ("actions", "mask", "listed", "message"),
    [
        (
            Discrete(3),
            LegalList("info.legal"),
            [3],
            r"at info.legal: expected values in \[0, 2\], found 3",
        ),
        (Discrete(3), LegalList("info.legal"), [True, False, True], "expected whole numbers"),
        (Discrete(3), LegalList("info.legal"), 2, "expected whole numbers, found 2"),
        (MultiDiscrete([3, 3]), LegalList("info.legal"), [(0, 1, 2)], "expected rows of 2 whole numbers"),
        (MultiBinary(3), LegalList("info.legal"), [1], "LegalList is for a Discrete"),
        (Dict(a=Discrete(2), b=Discrete(2)), LegalList("info.legal"), [], "Give each part a list"),
        (Discrete(3), LegalList("obs.legal"), [], "pass a function"),
        (Discrete(3), lambda obs: [1, 1, 1], [], "must take the observation and the info"),
        (Discrete(3), lambda obs, info: None, [], "from the function: it returned None"),
        (Discrete(3), lambda obs, info: [1, 1], [], r"from the function: expected shape \(3,\)"),
        (Discrete(3), lambda obs, info: info["other"], [], "in the function that action_mask was given"),
    ],
)
def test_mistakes_are_named(actions, mask, listed, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        allowed(actions, mask, {"legal": listed})


@pytest.mark.parametrize("name", CASES)
def test_tianshou_trains_and_serves(name):
    envs = envs_for(name)
    ppo = algorithm_for(envs)
    for cls, random in (Collector, True), (BatchedCollector, False):
        collector = cls(ppo, envs, tianshou_ext.VectorReplayBuffer(40, 2))
        assert (
            collector.collect(n_step=40, random=random, reset_before_collect=True).n_collected_episodes == 8
        )
    assert (
        len({len(legal) for (legal,) in collector.buffer.info.legal}) > 1 and not collector.buffer.hasnull()
    )
    policy, bridge = pickle.loads(pickle.dumps((ppo.policy, envs.bridge)))
    for n in (6, 15) if name in FREE else (6,):
        observations, infos = played(CASES[name][0] | {"n": n}, 30)
        assert are_legal(actions := tianshou_actions(policy, bridge, observations, infos), infos)
    assert max(np.max(one) for one in actions) > n - 5


def test_a_function_serves_envs_in_other_processes():
    envs = envs_for("a function for pairs", SubprocVectorEnv)
    collector = BatchedCollector(algorithm_for(envs), envs)
    assert collector.collect(n_episode=4, reset_before_collect=True).n_collected_steps == 4 * STEPS
    collector.close()


@pytest.mark.parametrize("name", ["a list for each part", "a list of pairs"])
def test_an_export_follows_it(name, tmp_path):
    envs, (config, keywords) = envs_for(name), CASES[name]
    tianshou_ext.export_policy(policy := algorithm_for(envs).policy, tmp_path)
    if name == "a list for each part":
        with pytest.raises(SpaceError, match=r"from a function for the action's parts \['0', '1'\]"):
            ExportedPolicy(tmp_path)
    exported = ExportedPolicy(tmp_path, action_mask=keywords["action_mask"])
    for n in (6, 15) if name in FREE else (6,):
        observations, infos = played(config | {"n": n}, 30)
        expected = tianshou_actions(policy, envs.bridge, observations, infos)
        np.testing.assert_array_equal(exported.batch(observations, infos), expected)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("name", "cls", "runners"),
    [
        ("a function for pairs", PPOConfig, 0),
        ("a list from a method", DQNConfig, 0),
        pytest.param("a list for each part", PPOConfig, 1, id="remote"),
    ],
)
def test_rllib_trains_and_serves(name, cls, runners, tmp_path):
    env_config, keywords = CASES[name]
    config = config_for(cls, None).env_runners(num_env_runners=runners)
    config.env, config.env_config = Counter, env_config
    with built(rllib_ext.use_batching(rllib_ext.use_spaces(config, **keywords))) as algorithm:
        assert algorithm.train()["env_runners"]["episode_len_mean"] == STEPS
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path)), explore=True)
    observations, infos = played(env_config | {"n": 15 if name in FREE else 6}, 30)
    assert are_legal(policy.batch(observations, infos), infos)


def every_third_column(obs, info):
    assert obs["action_mask"].shape == (10, 10) and "elapsed_step" in info
    return obs["action_mask"] & (np.arange(10) % 3 == 0)


@pytest.mark.usefixtures("local_ray")
def test_a_function_gets_the_rows_of_a_pool():
    envs = tianshou_ext.use_spaces(
        EnvPoolVectorEnv.make("Minesweeper-v0", 3, 0), action_mask=every_third_column
    )
    collector = BatchedCollector(algorithm_for(envs), envs, buffer := tianshou_ext.VectorReplayBuffer(6, 3))
    collector.collect(n_step=6, reset_before_collect=True)
    collector.close()
    config = rllib_ext.use_envpool(PPOConfig(), "Minesweeper-v0", num_envs=3).debugging(seed=0)
    runner = rllib_ext.BatchedEnvRunner(config=rllib_ext.use_spaces(config, action_mask=every_third_column))
    actions = np.concatenate([buffer.act, *(one.get_actions() for one in runner.sample(num_timesteps=6))])
    runner.stop()
    assert actions[:, 1].any() and not (actions[:, 1] % 3).any()


def test_a_function_serves_games():
    def lowest_cell(obs, info):
        return np.flatnonzero(info["legal_action_mask"])[:1]

    games = tianshou_ext.use_spaces(
        PlayersVectorEnv.make("TicTacToe-v1", 2, 0), action_mask=LegalList(lowest_cell)
    )
    collector = BatchedCollector(tianshou_ext.make_algorithm(PPO, games), games)
    stats = collector.collect(n_episode=8, reset_before_collect=True)
    collector.close()
    # Who begins has the diagonal 2, 4, 6 after four moves.
    assert set(zip(stats.lens, stats.returns, strict=True)) == {(4, 1), (3, -1)}


def test_the_doctor_takes_the_keywords(capsys):
    target, checks = "tests.masks.envs:with_desks", ["--only", "seeding"]
    assert main(["check", target, *checks]) == 1
    assert "--spaces" in capsys.readouterr().out
    assert main(["check", target, *checks, "--spaces", "tests.masks.envs:BY_THE_PAIR"]) == 0
    assert main(["check", target, *checks, "--spaces", "tests.masks.envs:MISNAMED"]) == 1
    assert "The mask is at info.allowed" in capsys.readouterr().out
    assert main(["check", target, "--spaces", "tests.masks.envs:STEPS"]) == 2
    assert diagnose(with_desks, spaces=CASES["a list for each part"][1], checks=[]).ok
    with pytest.raises(TypeError, match="no keyword 'mask'"):
        diagnose(with_desks, spaces={"mask": "info.legal"})
