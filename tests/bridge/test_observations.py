import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.spec import Spec
from tests.spaces.catalogue import MAX_LEN, SPACES, sample, stack
from tests.spaces.oracle import assert_same, reference_flatten


@pytest.mark.parametrize("name", SPACES)
def test_stacked_observations_give_what_listed_ones_do(name):
    space = Dict(part=SPACES[name], other=Discrete(2))
    values = [sample(space, np.random.default_rng(seed)) for seed in range(5)]
    codec = Codec(space, MAX_LEN)
    flat, padded = (Bridge(Spec(codec, flat, validate=True)) for flat in (True, False))
    assert flat.observe_stacked(stack(space, values)).tolist() == [
        reference_flatten(space, v) for v in values
    ]
    assert_same(padded.observe_stacked(stack(space, values)), padded.observe(values))


def test_a_fault_in_stacked_observations_is_placed():
    bridge = Bridge(Spec(Codec(Dict(a=Dict(b=Discrete(2)))), flat=True))
    with pytest.raises(SpaceError, match=r"(?s)obs\['a'\]\['b'\].*found 5.*value 1 of"):
        bridge.observe_stacked({"a": {"b": np.array([1, 5])}})


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_a_number_that_the_flat_layout_rounds_gets_one_warning(dtype, recwarn):
    codec = Codec(Graph(Box(0, 2**31 - 1, (1,), dtype), None), 2)
    small, large = (GraphInstance(np.array([[n]], dtype), None, None) for n in (2**24 - 1, 579362555))
    flat = Bridge(Spec(codec, flat=True))
    assert flat.encode_one(small)[2] == 2**24 - 1
    assert Bridge(Spec(codec, flat=False)).encode_one(large)["nodes"]["values"][0, 0] == 579362555
    assert not recwarn
    flat.encode([small, large])
    flat.encode_one(large)
    assert ['layout="padded"' in str(warning.message) for warning in recwarn] == [True]


def test_a_table_is_no_batch_and_a_nested_tensor_no_choice():
    codec = Codec(Discrete(3))
    with pytest.raises(SpaceError, match="found DataFrame"):
        codec.pad_batch(pd.DataFrame([[2, 2]]))
    for encode in (codec.pad, codec.flatten, lambda value: Codec(Sequence(Discrete(3)), 2).pad([value])):
        with pytest.raises(SpaceError, match=r"expected shape \(\), found \(1, 1\)"):
            encode(torch.tensor([[2]]))
    assert codec.pad(torch.tensor(2)) == codec.pad_batch(pd.Series([2]))[0] == 2


def test_frames_are_checked_and_converted_once():
    frames = Frames(Box(0, 255, (2, 3, 4), np.uint8))
    bridge = Bridge(Spec(Codec(frames.space), flat=False, raw_frames=frames.raw_space))
    raw = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    converted = raw.transpose(1, 2, 0) / np.float32(255)
    for given in (raw, raw.tolist(), raw.astype(float), converted):
        assert_same(bridge.observe([given])[0], converted)
    with pytest.raises(SpaceError, match="shape"):
        bridge.observe([raw.transpose(1, 2, 0)])


def test_a_bridge_is_stored_with_its_statistics_and_a_newer_one_is_refused():
    codec = Codec(Dict(goal=Box(0, 9, ()), x=Box(0, 9, ())))
    bridge = Bridge(
        Spec(codec, True, ActionMap(Box(10, 20, ())), normalize=True, exact=("goal",), scale_actions=True)
    )
    bridge.observe([{"goal": 3, "x": 1}, {"goal": 4, "x": 3}], update=True)
    loaded = pickle.loads(pickle.dumps(bridge))
    np.testing.assert_allclose(loaded.observe([{"goal": 7, "x": 5}]), [[7, 3]], rtol=1e-6)
    assert loaded.act(np.float32([[0]])) == [15]
    for cls in (Bridge, Spec):
        with pytest.raises(SpaceError, match="newer rl-bridges"):
            cls.__new__(cls).__setstate__({"format": 10**6})
