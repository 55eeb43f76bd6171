"""An exported policy acts as `load_policy` does, which the life-cycle tests hold to training."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

from rl_bridges import ExportedPolicy
from rl_bridges.pool import make_vec
from rl_bridges.pool.vector import rows_of
from rllib_ext import export_policy, load_policy, use_envpool, use_spaces
from tests.export.actions import assert_same_actions, assert_same_scores, assert_scores_alike, assert_serves
from tests.export.support import SMALL, samples, shaken
from tests.masked import CASES, is_allowed, keywords_for, situations, strict_env
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built, small
from tests.rllib_ext.test_life_cycle import TwoDepots, depot_space
from tests.spaces.catalogue import ENTITY, MAX_LEN
from tests.spaces.envs import Sampled

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("ignore:.*precision lowered")]


def shake(learner):
    for module in learner.module.values():
        shaken(module, 1)


def saved(config, folder):
    with built(config) as algorithm:
        algorithm.train()
        algorithm.learner_group.foreach_learner(shake)
        return algorithm.save_to_path(str(folder / "checkpoint"))


def both(config, folder, *arguments, **keywords):
    checkpoint = saved(config, folder)
    export_policy(checkpoint, folder / "policy", *arguments, **keywords)
    return ExportedPolicy(folder / "policy"), load_policy(checkpoint, *arguments, **keywords)


def check(exported, served, observations, infos=None):
    expected = served.batch(observations, infos)
    assert len(set(map(repr, expected))) > 1
    assert_serves(exported, observations, expected, infos)
    assert_scores_alike(exported, served, served.bridge.actions.env_space, observations, infos)
    return expected


def off_policy(config):
    return config.training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=0)


@pytest.mark.parametrize(
    "actions",
    [
        Dict(a=Discrete(3, start=4), b=Tuple([Box(2, 5, (2,)), MultiDiscrete([2, 3])]), c=Box(0, np.inf, ())),
        Dict(picks=Repeated(Box(-3, 3, (2,), np.int32), 3), size=Box(10, 20, (2, 2), np.float64)),
    ],
    ids=["RLlib's distributions", "ours"],
)
def test_ppo_with_rllibs_own_spaces(actions, tmp_path):
    space = Dict(others=Repeated(ENTITY, 3), shares=Simplex((3,)))
    config = small(env=Sampled, observations=space, actions=actions)
    policies = both(use_spaces(config, normalize=True, encoder_kwargs=SMALL, action_roles={}), tmp_path)
    check(*policies, samples(space, 10))


@pytest.mark.parametrize(
    ("make", "task", "keywords"),
    [
        (lambda: None, "Pong-v5", None),
        (lambda: None, "Play2048-v1", {"action_mask": True}),
        (lambda: None, "Minesweeper-v0", {"action_mask": True, "encoder_kwargs": SMALL}),
        (lambda: off_policy(DQNConfig()), "Acrobot-v1", None),
        (lambda: off_policy(DQNConfig()), "Knapsack-v1", {"action_mask": True, "normalize": True}),
        (lambda: off_policy(SACConfig()), "Pendulum-v1", None),
    ],
)
def test_pools_with_rllibs_networks_and_ours(make, task, keywords, tmp_path):
    config = use_envpool(small(make()), task, num_envs=2)
    if "Pong" in task:
        config.rl_module(model_config={"conv_filters": [[4, 8, 8]]})
    exported, served = both(config if keywords is None else use_spaces(config, **keywords), tmp_path)
    pool = make_vec(task, 12, seed=3)
    columns, infos = pool.reset()
    observations = [rows_of(columns, env) for env in range(12)]
    if keywords is None:  # first observations are too alike
        pool.single_observation_space.seed(0)
        observations = [pool.single_observation_space.sample() for _ in range(12)]
        observations = [(one * (i / 12)).astype(one.dtype) for i, one in enumerate(observations)]
    elif task == "Minesweeper-v0":
        pool.single_observation_space.seed(0)
        observations = [pool.single_observation_space.sample() for _ in range(12)]
    assert_same_actions(exported.batch(observations, infos), served.batch(observations, infos))
    check(exported, served, observations, [rows_of(infos, env) for env in range(12)])


@pytest.mark.parametrize("name", ["pointer among other choices", "per item"])
def test_an_lstm_keeps_each_rows_episode(name, tmp_path):
    config = small(env=strict_env, case=name, source="info")
    config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4})
    exported, served = both(use_spaces(config, normalize=True, **keywords_for(name, "info")), tmp_path)
    observations, infos, legal = situations(name, 30, "info")
    for size in (5, 1):
        exported.reset()
        served.reset()
        for rows in (slice(start, start + size) for start in range(0, 30, size)):
            found = exported.batch(observations[rows], infos[rows])
            assert_same_actions(found, served.batch(observations[rows], infos[rows]))
            assert all(is_allowed(CASES[name], *pair) for pair in zip(found, legal[rows], strict=True))
    with pytest.raises(ValueError, match="state of 1 episodes"):
        exported.batch(observations[:2], infos[:2])
    assert_same_scores(exported.scores(observations[0], infos[0]), served.scores(observations[0], infos[0]))
    assert_scores_alike(exported, served, CASES[name].actions, observations, infos)


def test_an_lstm_without_use_spaces_remembers(tmp_path):
    config = small(env="Pendulum-v1").rl_module(
        model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}
    )
    exported, served = both(config, tmp_path)
    obs = np.float32([0.6, 0.8, 1])
    found = [exported(obs) for _ in range(4)]
    assert_same_actions(found, [served(obs) for _ in range(4)])
    assert abs(found[0] - found[1]) > 1e-3


def test_one_of_several_agents_with_longer_lists(tmp_path):
    config = small(env=TwoDepots, actions=Box(10, 20, ()), is_free=True)
    config.multi_agent(policies={"near", "far"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    policies = both(use_spaces(config, max_len=MAX_LEN, normalize=True), tmp_path, "far", max_len=3 * MAX_LEN)
    check(*policies, [one | {"crates": one["crates"] * 3} for one in samples(depot_space(-70), 10)])
