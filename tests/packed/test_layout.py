"""The packed layout holds the real values alone, and a network reads them as it reads the padded ones."""

import pickle
import struct
import time

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

from rl_bridges import SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import Adjacency, Ignore, Rows, Tokens
from tests.export.support import SMALL, samples, shaken
from tests.life_cycle import CLOCK
from tests.spaces.catalogue import MAX_LEN, SPACES, OneOf, random_space

WITH_ROLES = {
    "rows in items": (
        Sequence(Dict(a=Box(0, 9, (3, 2)), b=MultiBinary(3))),
        {"inner": Rows("*.a", used="*.b")},
    ),
    "rows from an ignored dict": (
        Dict(other=Sequence(Discrete(2)), table=Dict(a=Box(0, 9, (3, 2)), b=Box(0, 9, (3,)), c=Discrete(2))),
        {"table": Ignore(), "all": Rows("table.a")},
    ),
    "an ignored column": (
        Dict(a=Box(0, 9, (3, 2)), b=Box(0, 9, (3,), np.int16)),
        {"a": Ignore(), "all": Rows("a", "b")},
    ),
    "ignored items": (
        Dict(a=Sequence(Discrete(3)), b=Sequence(Discrete(3))),
        {"a.*": Ignore(), "b": Tokens()},
    ),
    "adjacency of a list": (
        Dict(a=Sequence(Box(0, 1, (2,))), b=Box(0, 2, (MAX_LEN, MAX_LEN), np.int8)),
        {"b": Adjacency("a")},
    ),
    "far from zero": (Sequence(Dict(clock=CLOCK, big=Discrete(70_000, start=-5))), None),
}


def bridge_for(space, **keywords):
    return Bridge(spec_for(Settings(action_mask=False, **keywords), Agent(space, Discrete(2))))


def assert_read_alike(space, kind="ordered", **keywords):
    padded = bridge_for(space, max_len=MAX_LEN, layout="padded", **keywords)
    packed = pickle.loads(pickle.dumps(bridge_for(space, layout="packed", **keywords)))
    first, second = (SpaceEncoder(one.spec.codec, kind, **SMALL) for one in (padded, packed))
    second.load_state_dict(shaken(first).state_dict())
    values = samples(space, 12)
    for batch in (values, values[:1]):
        torch.testing.assert_close(second(packed.observe(batch, True)), first(padded.observe(batch, True)))
    rows = packed.observe(values)
    torch.testing.assert_close(
        second(rows[[5, 2, 5, 9]].reshape(2, 2, 1)), second(rows)[[5, 2, 5, 9]].view(2, 2, -1)
    )
    rows[1:3, 0] = 0, None  # how the frameworks fill up
    assert second(rows).isfinite().all()


@pytest.mark.parametrize("name", SPACES)
def test_every_space_is_read_as_in_the_padded_layout(name):
    assert_read_alike(SPACES[name])
    assert_read_alike(SPACES[name], "attention", normalize=True)


@pytest.mark.parametrize("name", WITH_ROLES)
@pytest.mark.parametrize("normalize", [False, True])
def test_roles_are_read_as_in_the_padded_layout(name, normalize):
    assert_read_alike(WITH_ROLES[name][0], roles=WITH_ROLES[name][1], normalize=normalize)


@pytest.mark.parametrize("seed", range(12))
def test_random_spaces_are_read_as_in_the_padded_layout(seed):
    assert_read_alike(random_space(np.random.default_rng(seed)), normalize=bool(seed % 2))


def test_the_bytes_of_a_row():
    """Stored buffers depend on them."""
    item = Dict(kind=Discrete(300, start=-2), tags=Sequence(Discrete(4)), x=Box(0, 9, (), np.float64))
    space = Dict(big=MultiDiscrete([[39] * 222] * 2), fuel=Box(0, 9, (), np.int16), others=Sequence(item))
    others = [{"kind": 0, "tags": [3, 1], "x": 0.5}, {"kind": 297, "tags": [2], "x": 7}]
    obs = {"big": np.zeros((2, 222), int), "fuel": 5, "others": others}
    assert bridge_for(space, roles={"big": Ignore()}).encode_one(obs).tolist() == [
        struct.pack("<hI HId HId BBB", 5, 2, 2, 2, 0.5, 299, 1, 7, 3, 1, 2)
    ]


def test_a_bound_stays_a_guard():
    space = Dict(a=Sequence(Discrete(3)), b=Sequence(Discrete(3)))
    bridge = bridge_for(space, max_len={"a": 2})
    assert len(bridge.encode_one({"a": [1, 1], "b": [2] * 1000}).item()) == 8 + 1002
    with pytest.raises(SpaceError, match=r"obs\['a'\]: 3 items, but max_len is 2"):
        bridge.encode_one({"a": [1, 1, 1], "b": []})
    cut = bridge_for(space, max_len={"a": 2}, overflow="truncate").encode_one
    assert (
        cut({"a": [1, 2, 0], "b": [0] * 5})
        == cut({"a": [1, 2], "b": [0] * 5})
        != cut({"a": [1, 2], "b": [0]})
    )


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Sequence(Dict(x=Box(0, 1, ()))), [{"x": 0}] * 1_000_001),
        (Sequence(Sequence(Discrete(2))), [[0] * 1_000_000] * 10_000),
    ],
    ids=["one list", "many lists"],
)
def test_too_many_items_are_refused_before_any_is_read(space, value):
    bridge, start = bridge_for(space), time.process_time()
    with pytest.raises(SpaceError, match="one observation may hold at most 1,000,000"):
        bridge.encode([value])
    assert time.process_time() - start < 5  # reading them would take minutes
    assert len(bridge.encode([[]])) == 1


def test_a_fault_is_named_by_its_place():
    item = OneOf([Discrete(2), Dict(at=Sequence(Box(0, 1, (2,))))])
    bridge = bridge_for(Dict(things=Sequence(item)))
    good = {"things": [(1, {"at": [[0, 0]] * 3})]}
    with pytest.raises(
        SpaceError, match=r"obs\['things'\]\[2\]\[1\]\['at'\]\[1\]: .* found nan at index \[1\]"
    ):
        bridge.encode([good, {"things": [(0, 1), (1, {"at": []}), (1, {"at": [[0, 0], [0, np.nan]]})]}])
    with pytest.raises(SpaceError, match=r"obs\['things'\]\[0\]\[1\]: expected bounds \[0, 1\], found 2"):
        bridge.encode([good, {"things": [(0, 2)]}])


def test_a_nan_in_an_unused_row_becomes_zero():
    space = Dict(a=Box(0, 1, (2,)), used=MultiBinary(2))
    encode = bridge_for(space, roles={"rows": Rows("a", used="used")}, layout="packed").encode_one
    assert encode({"a": [1, np.nan], "used": [1, 0]}) == encode({"a": [1, 0], "used": [1, 0]})
    with pytest.raises(SpaceError, match=r"obs\['a'\]: .* found nan at index \[1\]"):
        encode({"a": [1, np.nan], "used": [1, 1]})


def test_rectangles_ask_for_a_bound():
    space = Dict(things=Sequence(Discrete(3)))
    asks = r"needs? arrays of one shape. These parts have no length bound: \['things'\]. Pass max_len=32"
    with pytest.raises(SpaceError, match=f'layout="flat" {asks}'):
        bridge_for(space, layout="flat")
    codec = bridge_for(space).spec.codec
    for call in (
        lambda: codec.flat_space,
        lambda: codec.pad({"things": []}),
        lambda: SpaceEncoder(codec)(np.zeros((1, 4))),
    ):
        with pytest.raises(SpaceError, match=asks):
            call()


def test_rows_of_another_space_are_refused():
    rows = bridge_for(Sequence(Discrete(3))).encode([[1, 2]])
    with pytest.raises(SpaceError, match="do not fit this network"):
        SpaceEncoder(bridge_for(Sequence(Box(0, 1, ()))).spec.codec)(rows)
