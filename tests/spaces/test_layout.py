"""The layout is a stored format. These literals may never change."""

import os
import subprocess
import sys

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence, Text, Tuple

from rl_bridges import Codec
from tests.spaces.catalogue import OneOf
from tests.spaces.oracle import assert_same


def test_fixed_shapes_are_sorted_by_key_and_one_hot_from_start():
    space = Dict(
        [("z", Discrete(3, start=5)), ("a", Tuple([Box(0, 9, (2, 2)), MultiDiscrete([2, 3], start=[1, -1])]))]
    )
    flat = Codec(space).flatten({"z": 6, "a": ([[1, 2], [3, 4]], [2, -1])})
    assert flat.tolist() == [1, 2, 3, 4, 0, 1, 1, 0, 0, 0, 1, 0]


def test_a_list_is_its_mask_and_then_its_slots():
    codec = Codec(Sequence(Dict(x=Box(5, 9, ()), k=Discrete(2, start=3))), max_len=3)
    value = [{"x": 7, "k": 4}, {"x": 8, "k": 3}]
    assert codec.flatten(value).tolist() == [1, 1, 0, 0, 1, 7, 1, 0, 8, 0, 0, 0]
    values = {"k": np.array([4, 3, 3]), "x": np.array([7, 8, 0], np.float32)}
    assert_same(codec.pad(value), {"mask": np.array([1, 1, 0], np.int8), "values": values})
    assert codec.padded_space["values"]["x"] == Box(0, 9, (3,))


def test_lists_within_lists():
    codec = Codec(Sequence(Sequence(Box(0, 9, ()))), {"": 3, "*": 2})
    assert codec.flatten([[], [4]]).tolist() == [1, 1, 0, 0, 0, 0, 0, 1, 0, 4, 0, 0, 0, 0, 0]
    assert codec.pad([[], [4]])["values"]["mask"].tolist() == [[0, 0], [1, 0], [0, 0]]


def test_text_counts_in_its_sorted_charset():
    codec = Codec(Text(3, charset="cab"))
    assert codec.flatten("ca").tolist() == [1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0]
    assert codec.pad("ca")["values"].tolist() == [2, 0, 0]


def test_a_graph_is_its_edges_and_then_its_nodes():
    codec = Codec(Graph(Box(0, 9, (1,)), Discrete(2)), {"nodes": 3, "edges": 2})
    graph = GraphInstance(np.array([[7], [8]]), np.array([1]), np.array([[1, 0]]))
    assert codec.flatten(graph).tolist() == [1, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0, 7, 8, 0]
    assert codec.pad(graph)["edges"]["values"]["link"].tolist() == [[1, 0], [0, 0]]


if OneOf:

    def test_one_of_is_its_index_and_then_every_option():
        codec = Codec(OneOf([Discrete(2, start=4), Box(1, 9, (2,))]))
        assert codec.flatten((1, [2, 3])).tolist() == [0, 1, 0, 0, 2, 3]
        assert_same(
            codec.pad((1, [2, 3])), {"index": 1, "options": {"0": 4, "1": np.array([2, 3], np.float32)}}
        )


def test_the_layout_does_not_depend_on_the_hash_seed():
    script = (
        "import gymnasium as g, rl_bridges as r;"
        "space = g.spaces.Dict([(key, g.spaces.Text(2)) for key in {'a', 'b', 'c'}]);"
        "print(r.Codec(space).flatten({'a': '0z', 'b': 'A', 'c': '1'}).nonzero()[0].tolist())"
    )
    for seed in "01":
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert printed.decode().strip() == "[0, 1, 2, 125, 126, 138, 252, 255]"
