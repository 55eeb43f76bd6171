"""A trained policy takes other sizes with no keyword, and acts as a network that was built for those."""

import json
import pickle

import cloudpickle
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import DQN, PPO
from tianshou.data import Collector

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, SpaceError
from tests.export.actions import assert_scores_alike
from tests.export.support import shaken, tianshou_actions
from tests.packed import cases
from tests.packed.cases import ANY_SIZE, drawn, name_of, padded_keywords
from tests.packed.support import algorithm_for, assert_same_actions, config_for, envs_of
from tests.rllib_ext.spaces.support import built
from tianshou_ext.serving.decisions import serving_parts
from tianshou_ext.serving.policy import NetworksPolicy


def trained(make, cls=PPO, encoder="ordered", **keywords):
    envs = envs_of(make, **make(6).keywords | keywords, normalize=True)
    observations, infos = drawn(make(6), 30, seed=9)
    envs.bridge.observe(observations, True, infos=infos)
    return algorithm_for(envs, cls, encoder=encoder).policy, envs


def expected_for(policy, make, n, observations, infos, cls=PPO):
    """The bounds of `n` items, in the padded layout."""
    envs = envs_of(make, n, **padded_keywords(make, n), normalize=True)
    (twin := algorithm_for(envs, cls).policy).load_state_dict(policy.state_dict())
    return tianshou_actions(twin, envs.bridge, observations, infos)


@pytest.mark.parametrize("make", ANY_SIZE, ids=name_of)
def test_tianshou_serves_any_size(make):
    policy, envs = trained(make)
    for n in (2, 15):
        observations, infos = drawn(make(n), 12)
        found = tianshou_actions(policy, envs.bridge, observations, infos)
        assert_same_actions(found, expected_for(policy, make, n, observations, infos))
        assert all(map(make(n).is_legal, observations, infos, found))
    assert len(set(map(repr, found))) > 1


@pytest.mark.parametrize("make", ANY_SIZE, ids=name_of)
def test_like_takes_envs_of_another_size(make):
    policy, envs = trained(make)
    larger = pickle.loads(cloudpickle.dumps(envs_of(make, 15, like=envs)))
    for cls in (Collector, tianshou_ext.BatchedCollector):
        for random in (False, True):
            assert (
                cls(policy, larger)
                .collect(n_episode=2, random=random, reset_before_collect=True)
                .n_collected_steps
                == 10
            )


def test_like_refuses_other_differences():
    _, envs = trained(cases.rows)

    def wider(n):
        case = cases.rows(n)
        return case._replace(
            observations=Dict({**case.observations, "places": Box(0, 50, (n, 2)), "kinds": Discrete(2)})
        )

    with pytest.raises(SpaceError, match=r"obs\['kinds'\]: expected type"):
        envs_of(wider, 9, like=envs)


EXPORTED = [
    cases.wait_first,
    cases.own_bound,
    cases.dict_action,
    cases.per_item,
    cases.graph,
    cases.rows,
    cases.rows_per_item,
]


@pytest.mark.parametrize(
    ("make", "cls"),
    [*((make, PPO) for make in EXPORTED), (cases.full_mask, DQN), (cases.no_roles, DQN), (cases.joint, PPO)],
    ids=name_of,
)
def test_an_export_takes_any_size(make, cls, tmp_path):
    policy, envs = trained(make, cls)
    tianshou_ext.export_policy(policy, tmp_path)
    live = NetworksPolicy(envs.bridge, serving_parts(policy), False, None)
    exported = pickle.loads(pickle.dumps(ExportedPolicy(tmp_path)))
    sizes = (6, 1, 40) if make in ANY_SIZE else (6,)
    batches = [drawn(make(n), 8) for n in sizes]
    mixed = tuple([one for batch in batches for one in batch[side]] for side in (0, 1))
    for observations, infos in (*batches, mixed):
        assert_same_actions(
            exported.batch(observations, infos), tianshou_actions(policy, envs.bridge, observations, infos)
        )
    for n, batch in zip(sizes, batches, strict=True):
        assert_scores_alike(exported, live, make(n).actions, *batch)
    shapes = {
        one["name"]: one["shape"] for one in json.loads((tmp_path / "policy.json").read_text())["inputs"]
    }
    if make is cases.rows:
        assert [shapes[f"obs.{key}"][1:] for key in ("places", "links", "action_mask", "history")] == [
            ["sites", 2],
            ["sites", "sites"],
            ["sites+1"],
            [6],
        ]


def test_attention_is_exported_for_any_length(tmp_path):
    policy, envs = trained(cases.pointer, encoder="attention")
    tianshou_ext.export_policy(policy, tmp_path)
    observations = [
        *drawn(cases.pointer(6), 4)[0],
        *drawn(cases.listed(700, None, {}, None, least=600), 1)[0],
    ]
    assert ExportedPolicy(tmp_path).batch(observations) == tianshou_actions(policy, envs.bridge, observations)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("make", "cls", "model"),
    [
        (cases.rows, PPOConfig, {}),
        (cases.wait_first, DQNConfig, {}),
        (cases.per_item, PPOConfig, {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}),
    ],
    ids=["rows", "DQN", "LSTM"],
)
def test_rllib_serves_and_exports_any_size(make, cls, model, tmp_path):
    with built(
        rllib_ext.use_spaces(config_for(cls, make, **model), **make(6).keywords, normalize=True)
    ) as algorithm:
        algorithm.train()
        shaken(algorithm.learner_group._learner.module["default_policy"])
        checkpoint = algorithm.save_to_path(str(tmp_path / "small"))
    keywords = padded_keywords(make, 15) | {"layout": "flat", "normalize": True}
    with built(rllib_ext.use_spaces(config_for(cls, make, 15, **model), **keywords)) as algorithm:
        twin = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path / "large")))
    policy = rllib_ext.load_policy(checkpoint)
    twin.module.load_state_dict(policy.module.state_dict())
    twin.bridge.normalizer.set_state(policy.bridge.normalizer.get_state())
    rllib_ext.export_policy(checkpoint, tmp_path / "exported")
    exported = ExportedPolicy(tmp_path / "exported")
    for seed in range(2):
        observations, infos = drawn(make(15), 12, seed)
        assert_same_actions(policy.batch(observations, infos), expected := twin.batch(observations, infos))
        assert_same_actions(exported.batch(observations, infos), expected)
    assert_scores_alike(exported, policy, make(15).actions, observations, infos)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kinds": np.zeros(8, int)}, "The arrays of 'sites' must have one length"),
        ({"links": np.zeros((8, 8))}, "'sites' has 9 items, but its adjacency matrix 'links' has 8 rows"),
        ({"links": np.zeros((9, 8))}, r"obs\['links'\]: expected shape \(n, n\), found \(9, 8\)"),
        ({"action_mask": np.ones(9)}, "expected 10 entries, found 9"),
        ({"places": np.zeros((9, 3))}, r"obs\['places'\]\[0\]: expected shape \(2,\), found \(3,\)"),
    ],
)
def test_sizes_that_disagree_are_an_error(change, message):
    _, envs = trained(cases.rows)
    (obs,), _ = drawn(cases.rows(9), 1)
    with pytest.raises(SpaceError, match=message):
        envs.bridge.observe([obs | change])


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (cases.pointer, {"max_len": 6}, "max_len is 6"),
        (cases.wait_behind, {}, "max_len is 6"),
        (cases.joint, {}, "the action can name only 6"),
    ],
)
def test_a_guard_and_a_choice_that_depends_on_the_slots_stay(make, keywords, message):
    _, envs = trained(make, **keywords)
    (obs,), _ = drawn(make(6), 1)
    with pytest.raises(SpaceError, match=message):
        envs.bridge.observe(
            [obs | {"jobs": (obs["jobs"] or drawn(cases.full_mask(6), 1)[0][0]["jobs"])[:1] * 7}]
        )
