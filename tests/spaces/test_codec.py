import re
import tracemalloc
from collections import OrderedDict, defaultdict
from functools import partial

import numpy as np
import pytest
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
    Tuple,
)

from rl_bridges import BoundedSequence, Codec, SpaceError, validate
from tests.spaces.catalogue import ENTITY, RAGGED

NESTED = Dict(
    teams=Sequence(Sequence(Discrete(2))),
    pair=Tuple([Sequence(Discrete(2)), BoundedSequence(Discrete(2), 3)]),
    map=Graph(Discrete(2), Discrete(2)),
)
ALL_BOUNDS = {"teams": 2, "teams.*": 5, "pair.0": 6, "map.nodes": 7, "map.edges": 8}


def refusal(text):
    return pytest.raises(SpaceError, match=re.escape(text))


def test_it_takes_what_environments_really_return():
    codec = Codec(Sequence(ENTITY), 2)
    loose = [
        OrderedDict(pos=[5, -7.5], kind=2.0, hp=np.float64(0.25)),
        {"hp": 1, "kind": True, "pos": (0, 1)},
    ]
    assert codec.flatten(loose).tolist() == [1, 1, 0.25, 0, 0, 1, 0, 5, -7.5, 1, 0, 1, 0, 0, 0, 1]
    assert codec.flatten(np.array(loose, object)).tolist() == codec.flatten(tuple(loose)).tolist()


def test_a_stacked_sequence_also_takes_a_list_of_items():
    codec = Codec(RAGGED["stacked tuples"])
    assert (
        codec.flatten([(0, 1), (2, 3)]).tolist()
        == codec.flatten((np.array([0, 2]), np.array([1, 3]))).tolist()
    )
    assert not codec.flatten([]).any()
    with refusal("stacked to one length"):
        codec.flatten((np.array([0, 2]), np.array([1])))


def test_nan_and_infinity_pass_through_a_float_box():
    np.testing.assert_array_equal(Codec(Box(0, 1, (2,))).flatten([np.nan, -np.inf]), [np.nan, -np.inf])


def test_large_integers_stay_exact_even_beside_floats():
    codec = Codec(Box(-(2**62), 2**62, (2,), np.int64))
    assert codec.pad([2**60 + 1, 1.0]).tolist() == [2**60 + 1, 1]
    assert codec.pad_batch([np.array([2**60 + 1, 1]), np.array([1.0, 2.0])])[0, 0] == 2**60 + 1
    top = np.iinfo(np.int32).max
    widest = Codec(Box(0, top, (1,), np.int32))
    assert widest.unflatten(widest.flatten([top])).tolist() == [top]


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Box(0, 255, (1,), np.uint8), [256]),
        (Box(0, 255, (1,), np.uint8), np.array([-1])),
        (Box(0, 9, (1,), np.int64), [2**70]),
        (Box(0, 9, (1,), np.int64), np.array([2**63], np.uint64)),
        (Box(0, 9, (1,), np.int64), [np.inf]),
        (Box(0, 1, (1,), np.float16), [1e6]),
        (Box(0, 1, (1,), bool), [2]),
        (Box(0, 1, (1,)), [1j]),
        (Box(0, 1, (1,)), [None]),
        (Box(0, 1, ()), "0.5"),
        (Box(0, 1, (3,)), 0.5),
        (Box(0, 1, (2, 2)), [[1, 2], [3]]),
        (Discrete(3), 2**70),
        (Discrete(3, start=2**62), -(2**63)),
        (MultiBinary(1), [257]),
        (MultiDiscrete([3]), [0.5]),
        (Sequence(Discrete(3)), {0, 1}),
        (Sequence(Discrete(3)), np.array(1)),
        (Sequence(Text(2)), "ab"),
        (Tuple([Text(1), Text(1)]), "ab"),
        (Tuple([Discrete(2), Discrete(2)]), {0: 0, 1: 1}),
        (Dict({0: Discrete(2)}), [1]),
        (Dict(a=Discrete(2)), defaultdict(int, b=1)),
        (Graph(Discrete(2), None), GraphInstance(np.array([0]), None, np.array([[0, 0]]))),
        (Graph(Discrete(2), Discrete(2)), GraphInstance(np.array([0]), None, np.array([[0, 0]]))),
        (Graph(Discrete(2), Discrete(2)), GraphInstance(np.array([0]), np.array([5]), np.array([[0, 0]]))),
    ],
)
def test_it_refuses_what_would_change_meaning(space, value):
    codec = Codec(space, 4)
    for encode in (codec.pad, codec.flatten):
        with pytest.raises(SpaceError, match=r"expected .* found "):
            encode(value)


def test_flatten_refuses_a_float64_that_pad_keeps():
    codec = Codec(Box(-np.inf, np.inf, (), np.float64))
    assert codec.pad(1e300) == 1e300
    with refusal("numbers that float32 can hold"):
        codec.flatten(1e300)


def test_messages_give_the_path_and_the_remedy():
    codec = Codec(Dict(others=Sequence(ENTITY)), 32)
    good = {"pos": [0, 0], "hp": 1, "kind": 0}
    with refusal("obs['others'][3]['pos']: expected shape (2,), found (3,)"):
        codec.pad({"others": [good] * 3 + [good | {"pos": [0, 0, 0]}]})
    with refusal(
        """obs['others']: 40 items, but max_len is 32. Raise max_len or pass overflow="truncate"."""
    ):
        codec.flatten({"others": [good] * 40})
    with refusal("in value 1 of a batch of 2"):
        codec.flatten_batch([{"others": []}, {}])
    with refusal("one per row of the batch"):
        codec.flatten_batch({"others": []})


def slot_counts(codec):
    return {p.path: int(p.summary.split()[-2]) for p in codec.describe() if p.summary.endswith("items")}


def test_max_len_names_parts_by_dotted_path():
    expected = {"['teams']": 2, "['teams'][*]": 5, "['pair'][0]": 6, "['pair'][1]": 3}
    assert slot_counts(Codec(NESTED, ALL_BOUNDS)) == expected | {"['map'].nodes": 7, "['map'].edges": 8}


def test_only_a_dict_entry_overrides_the_bound_of_a_space():
    assert slot_counts(Codec(NESTED, 9))["['pair'][1]"] == 3
    assert slot_counts(Codec(NESTED, ALL_BOUNDS | {"pair.1": 9}))["['pair'][1]"] == 9


def test_missing_and_stray_bounds_list_the_paths():
    with refusal("['map.edges', 'map.nodes', 'pair.0', 'teams', 'teams.*']"):
        Codec(NESTED)
    with pytest.raises(SpaceError, match=r"\['taems'\].*'teams\.\*'"):
        Codec(NESTED, ALL_BOUNDS | {"taems": 2})


@pytest.mark.parametrize(
    "options", [{"max_len": 0}, {"max_len": 2.5}, {"max_len": {"": True}}, {"overflow": "clip"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(SpaceError, match=next(iter(options))):
        Codec(BoundedSequence(Discrete(2), 2), **options)


def test_truncation_keeps_the_first_items_at_every_level():
    codec = Codec(Tuple([Sequence(Sequence(Discrete(9))), Text(2)]), 2, "truncate")
    value = ([[1, 2, 3], [4], ["never read"]], "abc")
    assert codec.unpad(codec.pad(value)) == codec.unflatten(codec.flatten(value)) == (((1, 2), (4,)), "ab")


def test_a_truncated_graph_loses_the_edges_of_lost_nodes():
    codec = Codec(Graph(Discrete(9), Discrete(9)), 2, "truncate")
    links = np.array([[0, 2], [1, 0], [2, 1], [0, 1], [0, 0]])
    graph = codec.unpad(codec.pad(GraphInstance(np.arange(3), np.arange(5), links)))
    assert [part.tolist() for part in graph] == [[0, 1], [1, 3], [[1, 0], [0, 1]]]


def test_decoding_refuses_what_no_encoding_gives():
    codec = Codec(Sequence(Discrete(2)), 1)
    for flat, text in [([1, 0], "shape (3,)"), ([0.5, 0, 1], "mask"), ([1, 1, 1], "one-hot")]:
        with refusal(text):
            codec.unflatten(flat)
    with refusal("padded['values']: expected shape (1,), found (2,)"):
        codec.unpad({"mask": [1], "values": [0, 1]})
    with refusal("dtype cannot"):
        Codec(Box(0, 9, (1,), np.uint8)).unflatten([0.5])


def nested(depth):
    return Sequence(nested(depth - 1)) if depth else Discrete(2)


def test_limits_are_refused_before_allocating():
    assert Codec(nested(24), 1).unpad(Codec(nested(24), 1).pad([[]])) == ((),)
    tracemalloc.start()
    with refusal("more than 24 levels"):
        Codec(nested(25), 1)
    for space, max_len in [(nested(4), 10**6), (Discrete(2**62), None)]:
        with refusal("the limit is 100,000,000"):
            Codec(space, max_len)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_describe_gives_the_offsets_that_flatten_uses():
    codec = Codec(RAGGED["entities"])
    flat = codec.flatten({"me": [1, 2, 3], "others": [{"pos": [4, 5], "hp": 6, "kind": 1}]})
    found = {part.path: flat[part.offset : part.offset + part.size].tolist() for part in codec.describe()}
    assert (found["['me']"], found["['others'][*]['pos']"]) == ([1, 2, 3], [4, 5])


@pytest.mark.parametrize(
    "odd", [np.zeros(1), np.zeros(3), np.zeros((2, 1)), np.zeros(()), "ab", {0: 0, 1: 1}]
)
def test_long_columns_are_checked_as_strictly_as_short_ones(odd):
    codec, values = Codec(Box(0, 9, (2,))), [np.float32([i, 1]) for i in range(100)]
    assert codec.flatten_batch([*values, [7, 8], np.arange(4)[::2]]).tolist() == [
        *map(list, values),
        [7, 8],
        [0, 2],
    ]
    # Together, the last two have the right number of numbers.
    for bad in ([*values, odd], [*values, odd, np.zeros(3)], [np.zeros((2, 1))] * 100):
        with refusal("expected "):
            codec.flatten_batch(bad)


@pytest.mark.parametrize("odd", [np.array([1]), b"1", "1", 1.5, 300, -1, None])
def test_columns_of_small_integers_take_nothing_else(odd):
    codec = Codec(Discrete(300))
    assert codec.pad_batch([1, np.int8(2), True, np.array(4), 299]).tolist() == [1, 2, 1, 4, 299]
    with refusal("in value 1 of a batch of 2"):
        codec.flatten_batch([1, odd])


HIDDEN = np.ma.array([1.0, 7.0], mask=[False, True], dtype=np.float32)
ONE_EDGE = np.zeros(1, int)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Box(0, 9, (2,)), HIDDEN),
        (Box(0, 9, (2,)), [1.0, np.ma.masked]),
        (Box(0, 9, (1, 2)), [HIDDEN]),
        (Discrete(9), np.ma.array(7, mask=True)),
        (Sequence(Box(0, 9, ())), HIDDEN),
        (Sequence(Box(0, 9, (2,))), [np.float32([1, 2])] * 39 + [HIDDEN]),
        (
            Graph(Discrete(2), Discrete(1)),
            GraphInstance(np.array([0, 1]), ONE_EDGE, np.ma.array([[0, 1]], mask=[[False, True]])),
        ),
    ],
)
def test_a_number_under_a_mask_is_refused(space, value):
    codec = Codec(space, 40)
    for encode in (
        codec.pad,
        codec.flatten,
        lambda one: codec.pad_batch([one] * 40),
        partial(validate, space),
    ):
        with pytest.raises(SpaceError, match="masked array"):
            encode(value)


def test_a_masked_array_that_hides_nothing_is_taken():
    assert Codec(Box(0, 9, (2,))).flatten(np.ma.array([1, 7])).tolist() == [1, 7]
