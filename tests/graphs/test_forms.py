"""Edge lists, rectangular matrices and tables within arrays are read as what they stand for."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

import rllib_ext
import tianshou_ext
from benchmarks.choosing_runs import tianshou_run
from benchmarks.choosing_tasks import Task
from rl_bridges import Codec, ExportedPolicy, SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.random_actions import RandomActions
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import Adjacency, Edges, Ignore, IndexOf, Rows
from tests.export.support import SMALL, shaken, tianshou_actions
from tests.graphs import forms
from tests.graphs.forms import CUT_TABLES, GRAPHS, TABLES, WITH_ONE_FEATURE, WITHOUT_FEATURES
from tests.packed.cases import drawn, name_of
from tests.packed.support import algorithm_for, config_for, envs_of
from tests.rllib_ext.spaces.support import built


def bridge_for(case, layout, **keywords):
    settings = Settings(case.actions.n, layout=layout, **case.keywords, **keywords)
    return Bridge(spec_for(settings, Agent(case.observations, case.actions)))


def embedded(case, layout="padded", observations=None, **keywords):
    bridge = pickle.loads(pickle.dumps(bridge_for(case, layout, **keywords)))
    torch.manual_seed(0)
    encoder = shaken(SpaceEncoder(bridge.spec.codec, **SMALL))
    features, items = encoder.encode(bridge.observe(observations or drawn(case, 9)[0], True))
    return features, items.packed(case.keywords["action_roles"].name)[0]


@pytest.mark.parametrize("make", GRAPHS + CUT_TABLES, ids=name_of)
@pytest.mark.parametrize("normalize", [False, True])
def test_every_layout_gives_the_same_features(make, normalize):
    expected = embedded(make(6), normalize=normalize)
    assert expected[0].isfinite().all() and expected[0].std(0).max() > 0
    for layout in ("flat", "packed"):
        torch.testing.assert_close(embedded(make(6), layout, normalize=normalize), expected)


@pytest.mark.parametrize(
    "makers", [WITHOUT_FEATURES, WITH_ONE_FEATURE, [forms.plain_flags, forms.other_columns]]
)
def test_every_form_of_the_same_shop_gives_the_same_features(makers):
    for make in makers[1:]:
        torch.testing.assert_close(embedded(make(6)), embedded(makers[0](6)))


@pytest.mark.parametrize("make", [forms.edge_index, forms.one_numbering, forms.matrix], ids=name_of)
def test_after_one_round_a_job_has_heard_its_own_machine_alone(make):
    case = make(6)
    (obs,), (info,) = drawn(case, 1)
    bridge = bridge_for(case, "flat")
    encoder = shaken(SpaceEncoder(bridge.spec.codec, **SMALL))
    for part in encoder.modules():
        if hasattr(part, "input_sizes"):  # leaves edges as the only way between the lists
            part.embed[0].weight.data[:, part.input_sizes[0] :] = 0
    changed = obs | {"machines": obs["machines"] + 5 * (obs["machines"][:, :1] == info["worth"][0])}
    before, after = encoder.encode(bridge.observe([obs, changed]))[1]["job"]
    assert ((before - after).abs().amax(1) > 1e-6).tolist() == (info["worth"] == info["worth"][0]).tolist()


@pytest.mark.parametrize("make", [forms.edge_index, forms.matrix, *CUT_TABLES], ids=name_of)
def test_a_codec_gives_the_value_back(make):
    case = make(6)
    codec = Codec(case.observations, roles=case.keywords["roles"])
    for obs in drawn(case, 3)[0]:
        for found in codec.unpad(codec.pad(obs)), codec.unflatten(codec.flatten(obs)):
            np.testing.assert_equal(found, obs if isinstance(obs, dict) else np.float32(obs))


def test_an_edge_index_is_no_longer_a_row_of_one_hots():
    case = forms.edge_index(219)
    sizes = [
        Codec(case.observations, roles=roles).flat_space.shape[0]
        for roles in (TABLES, case.keywords["roles"])
    ]
    assert [size - 2 * (219 + 217) for size in sizes] == [2 * 222 * 220, 3 * 222]


@pytest.mark.parametrize("make", GRAPHS + CUT_TABLES, ids=name_of)
def test_a_policy_takes_another_size(make):
    envs, larger = (envs_of(make, n, **make(n).keywords, normalize=True) for n in (6, 11))
    envs.bridge.observe(drawn(make(6), 30)[0], True)
    policy, twin = algorithm_for(envs).policy, algorithm_for(larger).policy
    twin.load_state_dict(policy.state_dict())
    observations, infos = drawn(make(11), 20)
    actions = tianshou_actions(policy, envs.bridge, observations)
    assert actions == tianshou_actions(twin, larger.bridge, observations)
    assert all(map(make(11).is_legal, observations, infos, actions)) and len(set(actions)) > 1
    collector = tianshou_ext.BatchedCollector(policy, envs_of(make, 11, like=envs))
    assert collector.collect(n_episode=2, reset_before_collect=True).n_collected_episodes == 2


@pytest.mark.parametrize("make", [forms.one_numbering, forms.several_kinds, forms.flat_vector], ids=name_of)
def test_an_export_takes_any_size(make, tmp_path):
    envs = envs_of(make, **make(6).keywords, normalize=True)
    envs.bridge.observe(drawn(make(6), 30)[0], True)
    tianshou_ext.export_policy(policy := algorithm_for(envs).policy, tmp_path)
    observations = [obs for n in (6, 11, 6) for obs in drawn(make(n), 8)[0]]
    for batch in observations[:8], observations:
        assert ExportedPolicy(tmp_path).batch(batch) == tianshou_actions(policy, envs.bridge, batch)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("make", "cls"), [(forms.with_features, PPOConfig), (forms.presence_column, DQNConfig)], ids=name_of
)
def test_rllib_trains_and_serves(make, cls, tmp_path):
    with built(rllib_ext.use_spaces(config_for(cls, make), **make(6).keywords, normalize=True)) as algorithm:
        algorithm.train()
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path)))
    observations, infos = drawn(make(11), 20)
    assert all(map(make(11).is_legal, observations, infos, policy.batch(observations)))


@pytest.mark.parametrize("layout", ["flat", "padded", "packed"])
def test_a_matrix_can_be_the_joint_mask_too(layout):
    case = forms.matrix(6)._replace(actions=MultiDiscrete([6, 4]))
    keywords = case.keywords | {"action_roles": {0: IndexOf("job"), 1: IndexOf("machine")}}
    spec = spec_for(Settings(layout=layout, action_mask="obs.needs", **keywords), Agent(*case[:2]))
    observations, _ = drawn(case, 40)
    actions = RandomActions(spec).draw(observations, None, np.random.default_rng(0))
    assert all(obs["needs"][tuple(action)] for obs, action in zip(observations, actions, strict=True))


class Needs(gym.Env):
    """Pays what the chosen job's machine has left, which only the edges tell."""

    def __init__(self, config):
        self.case = config["make"](6)
        self.observation_space, self.action_space = self.case[:2]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        obs, self.info = self.case.draw(self.np_random)
        return obs, {}

    def step(self, action):
        regret = self.info["worth"].max() - self.info["worth"][action]
        return self.reset()[0], -float(regret), self.np_random.random() < 0.1, False, {}


@pytest.mark.parametrize("make", [forms.edge_index, forms.matrix], ids=name_of)
def test_a_policy_learns_to_follow_the_edges(make):
    task = Task(
        Needs, None, "", 4096, 0.0, make(6).keywords, {"make": make}, epochs=4, batch=512, minibatch=128
    )
    *_, (_, policy) = tianshou_run(task, 0, "PPO", "ordered")
    observations, infos = drawn(make(6), 200)
    regrets = [
        info["worth"].max() - info["worth"][job]
        for info, job in zip(infos, policy(observations, None), strict=True)
    ]
    assert np.mean(regrets) < 0.03  # a guess has about 0.25


SPACE = Dict(
    jobs=Box(0, 1, (4, 2)),
    machines=Box(0, 1, (3, 2)),
    line=Box(0, 1, (10,)),
    pairs=Box(0, 4, (2, 5), np.int64),
    square=Box(0, 4, (2, 2), np.int64),
    fits=MultiBinary((3, 4)),
    nested=Sequence(Box(0, 4, (2, 5), np.int64)),
    kind=Discrete(3),
)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"pairs": Edges("job", to="tool")}, r"must name a list, .* one of \['nested', 'job', 'machine'\]"),
        ({"square": Edges("job")}, "could be read either way"),
        ({"jobs": Edges("machine"), "job": Ignore()}, r"needs integers of shape \(2, E\)"),
        ({"kind": Edges("job")}, "needs integers of shape"),
        ({"nested.*": Edges("job")}, "must lie outside any other list"),
        ({"fits": Adjacency("job", to="machine")}, "'job' has 4 slots, and its side 3"),
        ({"line": Adjacency("job", to="machine")}, "a Box or MultiBinary of rank 2"),
        ({"cut": Rows("line[1:]", columns=4)}, r"shape \(9,\), which is no vector of rows of 4"),
        ({"cut": Rows("lines[1:]")}, "'lines' names none of the arrays"),
        ({"job": Rows("jobs", used="jobs[:, 2]")}, "index 2 is out of bounds"),
        ({"job": Rows("jobs", removed="jobs")}, r"shape \(4, 2\), which is no vector"),
        ({"job": Rows("jobs", removed="line[:5]")}, "must have one length"),
    ],
)
def test_a_role_that_does_not_fit_is_named(roles, message):
    with pytest.raises(SpaceError, match=message):
        Codec(SPACE, 3, roles=TABLES | roles)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (
            forms.presence_column,
            lambda obs: obs * 0.5,
            r"obs\['job_used'\]\[0\]: expected whole .* found 0.5",
        ),
        (forms.flat_vector, lambda obs: obs[:-1], r"obs: expected shape \(22,\), found \(21,\)"),
        (forms.edge_index, lambda obs: obs | {"needs": obs["needs"] + 0.5}, "whole numbers"),
        (forms.edge_index, lambda obs: obs | {"needs": obs["needs"].T}, r"obs\['needs'\].*expected shape"),
        (
            forms.matrix,
            lambda obs: obs | {"needs": obs["needs"].T},
            "has 6 items, but its adjacency .* 4 rows",
        ),
        (forms.matrix, lambda obs: obs | {"needs": obs["needs"][:, 1:]}, "has 4 items, but .* 3 columns"),
    ],
)
def test_a_value_that_does_not_fit_is_named(make, change, message):
    bridge = envs_of(make, **make(6).keywords).bridge
    with pytest.raises(SpaceError, match=message):
        bridge.observe([change(drawn(make(6), 1)[0][0])])
