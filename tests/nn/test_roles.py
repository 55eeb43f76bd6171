"""Roles, in the encoder and in the normaliser."""

import pickle

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
)
from hypothesis import given
from hypothesis import strategies as st

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.observing.measurements import measurements_of
from rl_bridges.bridge.observing.normalize import Normalizer
from rl_bridges.cli.suggestions import suggested_roles
from rl_bridges.roles import Adjacency, Ignore, Image, IndexOf, PerItem, Rows, Tokens
from rl_bridges.spaces.codec import codecs_for, plan_of
from rl_bridges.wrappers import FlattenObservation, PadObservation
from tests.nn.support import build, differ, items_differ, kinds, samples, seeded, seeds
from tests.spaces.envs import SampledEnv

TOWN = Dict(
    sites=Dict(
        at=Box(0, 100, (4, 2)), kind=MultiDiscrete([3] * 4, start=[1] * 4), next=Box(-1, 3, (4,), np.int8)
    ),
    open=MultiBinary(4),
    roads=Box(0, 20, (4, 4), np.int32),
    here=Discrete(6, start=-1),
    trail=Box(-1, 3, (9,), np.int32),
    sign=Box(0, 255, (6,), np.uint8),
    cards=Box(0, 51, (2, 2), np.int16),
    map=Box(-1, 40, (5, 5)),
    noise=Sequence(Box(0, 1, ())),
)
ROLES = {
    "places": Rows("sites", used="open"),
    "sites.next": IndexOf("places"),
    "roads": Adjacency("places"),
    "here": IndexOf("places", start=1),
    "trail": IndexOf("places"),
    "sign": Tokens(),
    "cards": Tokens(),
    "map": Image(),
    "noise": Ignore(),
}
WITHOUT_ROADS = ROLES | {"roads": Ignore()}
OPEN = samples(TOWN, 1)[0] | {"open": np.ones(4, np.int8)}


@kinds
@pytest.mark.parametrize("roles", [ROLES, WITHOUT_ROADS], ids=["roads", "no roads"])
def test_roles_keep_the_layout_and_read_both_alike(kind, roles):
    codec, encoder = build(TOWN, kind, roles)
    values = samples(TOWN)
    np.testing.assert_array_equal(codec.flatten_batch(values), Codec(TOWN, 4).flatten_batch(values))
    features = encoder(codec.flatten_batch(values))
    torch.testing.assert_close(encoder(codec.pad_batch(values)), features)
    torch.testing.assert_close(torch.cat([encoder(codec.pad_batch([one])) for one in values]), features)
    torch.testing.assert_close(pickle.loads(pickle.dumps(encoder))(codec.pad_batch(values)), features)
    assert pickle.loads(pickle.dumps(codec)).roles == roles
    for batch in ([OPEN | {"open": np.zeros(4, np.int8)}], values):
        encoder.zero_grad()
        encoder(codec.flatten_batch(batch)).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


@seeded
@given(order=st.permutations(range(4)), seed=seeds)
def test_renumbering_the_rows_changes_nothing(order, seed):
    codec, encoder = build(TOWN, roles=ROLES)
    (value,) = samples(TOWN, 1, seed)
    new_number = np.append(np.argsort(order), -1)
    sites = {key: array[order] for key, array in value["sites"].items()}
    renumbered = value | {
        "sites": sites | {"next": new_number[sites["next"]]},
        "open": value["open"][order],
        "roads": value["roads"][order][:, order],
        "here": new_number[value["here"] - 1] + 1 if value["here"] > 0 else -1 - value["here"],
        "trail": new_number[value["trail"]],
    }
    features, items = encoder.encode(codec.flatten_batch([value, renumbered]))
    torch.testing.assert_close(*features)
    torch.testing.assert_close(items["places"][0, order], items["places"][1])


@kinds
def test_rows_are_read_as_the_same_items_in_a_list(kind):
    listed = Sequence(Dict(at=Box(0, 100, (2,)), kind=Discrete(3, start=1)))
    arrays = Dict(at=TOWN["sites"]["at"], kind=TOWN["sites"]["kind"], open=MultiDiscrete([2] * 4))
    list_codec, of_list = build(listed, kind)
    codec, of_rows = build(arrays, kind, {"places": Rows("at", "kind", used="open")})
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(of_list.parameters()), of_rows.parameters()
    )
    values = [one | {"open": np.arange(4) < count} for count, one in enumerate(samples(arrays, 5))]
    lists = [
        [{"at": one["at"][i], "kind": one["kind"][i]} for i in range(count)]
        for count, one in enumerate(values)
    ]
    torch.testing.assert_close(of_rows(codec.flatten_batch(values)), of_list(list_codec.flatten_batch(lists)))


def test_unused_rows_and_ignored_parts_are_never_read():
    _, encoder = build(TOWN, roles=ROLES)
    value = OPEN | {"open": np.int8([1, 0, 1, 1]), "here": 2}
    at, roads = value["sites"]["at"].copy(), value["roads"].copy()
    at[1], roads[1], roads[:, 1] = np.nan, 7, 9
    spoilt = value | {"sites": value["sites"] | {"at": at}, "roads": roads, "noise": [np.nan], "here": -1}
    assert not differ(encoder, value, spoilt)


@pytest.mark.parametrize("key", ["roads", "here", "trail", "sign", "cards", "map"])
def test_each_other_part_is_read(key):
    changed = OPEN | {key: 1 + OPEN[key] % 4 if key == "here" else OPEN[key][::-1]}
    assert differ(build(TOWN, roles=ROLES)[1], OPEN, changed)


@pytest.mark.parametrize(
    ("target", "name"), [("foes", "foes"), ("map", "map.nodes"), ("map.nodes", "map.nodes")]
)
def test_an_index_stands_for_its_item_in_a_list_or_a_graph(target, name):
    item = Box(0, 1, (1,))
    space = Dict(foes=Sequence(item), map=Graph(item, Discrete(1)), shots=Sequence(Discrete(5, start=-1)))
    _, encoder = build(space, roles={"shots.*": IndexOf(target)}, width=32)

    def seen(numbers, shot):
        items = np.float32(numbers)[:, None]
        return {"foes": items, "map": GraphInstance(items, None, None), "shots": [shot]}

    assert not differ(encoder, seen([0, 1], 0), seen([1, 0], 1))
    assert not differ(encoder, seen([0, 1], -1), seen([0, 1], 3))
    assert items_differ(encoder, "shots", seen([0, 1], 0), seen([0, 1], 1))
    assert items_differ(encoder, name, seen([1, 1], 0), seen([1, 1], 1))


def test_rows_may_be_a_lone_array_or_lie_within_items():
    rows = np.float32([[0, 1], [1, 0], [1, 1]])
    assert not differ(build(Box(0, 1, (3, 2)), roles={"all": Rows("")})[1], rows, rows[::-1])
    codec, encoder = build(Sequence(Dict(xy=Box(0, 1, (3, 2)))), roles={"corners": Rows("*.xy")})
    assert not differ(encoder, [{"xy": rows}], [{"xy": rows[::-1]}])
    assert encoder.encode(codec.pad_batch([[{"xy": rows}]])).items["corners"].shape == (1, 4, 3, 8)


def test_tokens_in_a_list_are_read_in_order():
    assert differ(build(Sequence(Discrete(9, start=2)), roles={"": Tokens()})[1], [2, 5, 10], [10, 5, 2])


def test_a_token_without_an_embedding_is_named():
    codec, encoder = build(TOWN, roles=ROLES)
    with pytest.raises(SpaceError, match="found 52"):
        encoder(codec.pad_batch([OPEN | {"cards": np.full((2, 2), 52)}]))


@pytest.mark.parametrize("flat", [True, False])
def test_rows_share_statistics_and_all_other_roles_stay_exact(flat):
    codec, values = Codec(TOWN, 4, roles=ROLES), samples(TOWN, 40)
    encoded = codec.flatten_batch(values) if flat else codec.pad_batch(values)
    result = Normalizer(measurements_of(codec), flat)(encoded)
    at, used = (
        np.array(arrays) for arrays in zip(*((v["sites"]["at"], v["open"] == 1) for v in values), strict=True)
    )
    expected = np.where(used[..., None], (at - at[used].mean(0)) / at[used].std(0), 0)
    if flat:
        (start,) = (part.offset for part in codec.describe() if part.name == "['at']")
        found, result[:, start : start + 8] = result[:, start : start + 8].copy(), at.reshape(40, 8)
    else:
        found, result["sites"]["at"] = result["sites"]["at"], at
    np.testing.assert_allclose(found.reshape(at.shape), expected, atol=1e-5)
    np.testing.assert_equal(result, encoded)


@pytest.mark.parametrize("flat", [True, False])
def test_rows_within_items_count_only_real_items(flat):
    codec = Codec(Sequence(Box(0, 9, (2,))), 3, roles={"pair": Rows("*")})
    values = [[[1, 3]], [[5, 7], [3, 5]]]
    normalizer = Normalizer(measurements_of(codec), flat)
    normalizer(codec.flatten_batch(values) if flat else codec.pad_batch(values))
    assert [(moments.samples, *moments.mean) for moments in normalizer.own] == [(6, 4)]


MISFITS = [
    ({"sitez": Ignore()}, r"roles\['sitez'\] names no part.*'sites.at'"),
    ({"r": Rows("sitez")}, r"'sitez' in roles\['r'\] names no part"),
    ({"r": Rows("sites.at", "opne")}, "'opne' names none"),
    ({"r": Rows("sites.at", "trail")}, "one length.*'trail': 9"),
    ({"r": Rows("here")}, "'here' is Discrete.*no array with rows"),
    ({"r": Rows("sites.at", used="roads")}, "'roads' is Box.*zeros and ones"),
    ({"r": Rows("open", used="open")}, "beside `used`"),
    ({"r": Rows("open"), "s": Rows("open")}, "'open' is in 'r' already"),
    ({"noise": Rows("open")}, "has this name"),
    ({"map": IndexOf("noise")}, r"roles\['map'\].*integers"),
    ({"here": IndexOf("nois")}, r"roles\['here'\].*\['noise'\]"),
    ({"r": Rows("trail"), "roads": Adjacency("r")}, r"roles\['roads'\].*9 slots"),
    ({"sign": Adjacency("noise")}, r"roles\['sign'\].*\(n, n\)"),
    ({"map": Tokens()}, r"roles\['map'\].*integers"),
    ({"sign": Image()}, r"roles\['sign'\].*rank 2 or 3"),
    ({"here": PerItem("noise")}, r"roles\['here'\].*no role for observations"),
    ({"sites": Ignore(), "sites.at": Image()}, r"roles\['sites.at'\] names no part"),
]


@pytest.mark.parametrize(("roles", "message"), MISFITS)
def test_a_role_that_does_not_fit_names_its_path(roles, message):
    with pytest.raises(SpaceError, match=message):
        Codec(TOWN, 4, roles=roles)


def test_other_mistakes_are_named():
    for make, message in [
        (lambda: Codec(TOWN, 4, roles={"sign": Tokens}), r"roles\['sign'\].*such as Ignore\(\)"),
        (lambda: Codec(TOWN, 4, roles=[Tokens()]), "must be a dict"),
        (lambda: Rows(["a", "b"]), "strings"),
        (lambda: IndexOf("a", 0.5), "whole number"),
    ]:
        with pytest.raises(TypeError, match=message):
            make()
    with pytest.raises(SpaceError, match="nothing to encode"):
        build(Text(3), roles={"": Ignore()})
    with pytest.raises(SpaceError, match="up to 1,048,576 values"):
        Codec(Box(0, 2**30, (3,), np.int64), roles={"": Tokens()})


def test_agents_take_the_roles_that_name_their_parts():
    spaces = {"a": Dict(x=Discrete(2), y=Discrete(2)), "b": Dict(y=Discrete(2))}
    codecs = codecs_for(spaces, None, roles={"x": Ignore()})
    assert [codec.roles for codec in codecs.values()] == [{"x": Ignore()}, {}]
    with pytest.raises(SpaceError, match=r"roles\['z'\]"):
        codecs_for(spaces, None, roles={"z": Ignore()})


@pytest.mark.parametrize("wrapper", [PadObservation, FlattenObservation])
def test_the_wrappers_take_roles(wrapper):
    assert wrapper(SampledEnv(TOWN), 4, roles=ROLES).codec.roles == ROLES
    assert gym.make(wrapper(gym.make("Blackjack-v1"), roles={"2": Ignore()}).spec).codec.roles == {
        "2": Ignore()
    }


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("Knapsack-v1", {Rows("action_mask", "packed_items", "values", "weights")}),
        ("GraphColoring-v1", {Adjacency("rows_of_20"), IndexOf("rows_of_20")}),
        (
            "BinPack-v2",
            {Rows("items.x_len", "items.y_len", "items.z_len", "items_placed", used="items_mask")},
        ),
        ("JobShop-v0", {IndexOf("rows_of_10")}),
        ("Maze-v0", {Image()}),
        ("MiniGrid-Empty-5x5-v0", {Tokens()}),
        ("FetchReach-v4", set()),
    ],
)
def test_suggested_roles_read_real_observations(task, expected):
    pool = envpool.make_gymnasium(task, num_envs=3, seed=0)
    roles = suggested_roles(plan_of(Codec(pool.observation_space)))
    assert expected <= set(roles.values()) and bool(roles) == bool(expected)
    _, encoder = build(pool.observation_space, roles=roles)
    features = encoder(pool.reset()[0])
    assert features.shape == (3, 16) and features.isfinite().all()
