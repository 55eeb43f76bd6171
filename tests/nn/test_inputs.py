"""Whatever the numbers' size, dtype and device, they enter the network sanely."""

import copy
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence
from torch import nn
from torch.overrides import TorchFunctionMode

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.observing.layouts import is_flat
from rl_bridges.spaces.codec import marked
from rl_bridges.wrappers import FlattenObservation
from tests.nn.support import SpaceEncoder, build, differ, kinds, samples
from tests.spaces.catalogue import SPACES
from tests.spaces.envs import SampledEnv

HUGE = MultiDiscrete(np.full((10, 10), 10_000))
SNAKE = Box(0, 1, (12, 12, 5))


def first_layer_inputs(encoder, batch):
    found = []
    with encoder.mlp[0].register_forward_pre_hook(lambda _, given: found.append(given[0])):
        encoder(batch)
    return found[0]


@pytest.mark.parametrize(
    ("box", "one", "other"),
    [
        (Box(0, 255, (1,), np.uint8), 101, 115),
        (Box(-(2**31), 2**31 - 1, (1,), np.int32), 2, 4),
        (Box(0, 2**32 - 1, (1,), np.uint32), 2**30, 2**31),
        (Box(-1e6, 1e6, (1,)), -1, 1),
        (Box(900, 1100, (1,)), 1000, 1010),
        (Box(500, np.inf, (1,)), 600, 700),
    ],
    ids=str,
)
def test_wide_numbers_enter_small_and_apart(box, one, other):
    codec, encoder = build(box)
    inputs = first_layer_inputs(encoder, codec.pad_batch([[one], [other]]))
    assert inputs.abs().max() < 4
    assert (inputs[0] - inputs[1]).abs().max() > 0.05


def test_small_floats_enter_as_they_are_and_large_open_ones_compressed():
    top = np.finfo(np.float32).max
    _, encoder = build(Box(np.float32([-9, -np.inf, -top]), np.float32([9, np.inf, top])))
    small, large, larger = first_layer_inputs(
        encoder, np.float32([[8, 2, -2], [8, 1e4, -1e4], [8, 1e30, -2e4]])
    )
    assert small.tolist() == [8, 2, -2]
    assert 3 < large[1] == -large[2] < -larger[2] < larger[1] < 8


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64])
@pytest.mark.parametrize("shifted", [False, True])
def test_a_range_far_from_zero_keeps_its_last_digit(dtype, shifted):
    box = Box(1_700_000_000, 1_700_000_001, (1,), dtype)
    values = [{"clock": np.array([1_700_000_000 + digit], dtype)} for digit in (0, 1)]
    codec = marked(Codec(Dict(clock=box)), shifted=shifted)
    for batch in (codec.pad_batch(values), codec.flatten_batch(values))[: 1 + shifted]:
        assert first_layer_inputs(SpaceEncoder(codec), batch)[:, -1].tolist() == [-1, 1]
    np.testing.assert_equal(codec.unpad(codec.pad(values[1])), values[1])
    if shifted:
        np.testing.assert_equal(codec.unflatten(codec.flatten(values[1])), values[1])


def test_a_board_of_bytes_is_divided_by_its_bound():
    boards = np.random.default_rng(0).integers(2, size=(2, 19, 19, 2))
    as_bytes, as_integers = (
        build(Box(0, 1, (19, 19, 2), dtype))[1](boards.astype(dtype)) for dtype in (np.uint8, np.int8)
    )
    torch.testing.assert_close(as_bytes, as_integers)


def test_standardised_numbers_are_not_scaled_again_and_weights_know_it():
    codec = Codec(Box(0, 1000, (1,)))
    trained, rebuilt = SpaceEncoder(marked(codec, [""])), SpaceEncoder(codec)
    rebuilt.load_state_dict(trained.state_dict())
    assert [first_layer_inputs(one, np.float32([[-2]]))[0, 0] for one in (trained, rebuilt)] == [-2, -2]


def test_a_wide_image_is_scaled():
    images = np.random.default_rng(0).random((2, 16, 16, 1), np.float32)
    torch.testing.assert_close(
        build(Box(0, 4096, (16, 16, 1)))[1](4096 * images), build(Box(0, 1, (16, 16, 1)))[1](images)
    )


def test_without_an_mlp_the_features_are_those_that_it_would_get():
    box, batch = Box(0, 99, (1,)), np.float32([[70]])
    assert torch.equal(build(box, hidden_sizes=[])[1](batch), first_layer_inputs(build(box)[1], batch))


def test_large_discrete_values_use_embeddings():
    codec, encoder = build(HUGE)
    assert sum(parameter.numel() for parameter in encoder.parameters()) < 200_000
    values = samples(HUGE, 2)
    torch.testing.assert_close(encoder(codec.pad_batch(values)), encoder(codec.flatten_batch(values)))
    assert differ(encoder, values[0], values[0].T)
    assert not is_flat(codec, "auto")
    with pytest.warns(UserWarning, match=r'4\.0 MB.*layout="padded"'):
        FlattenObservation(SampledEnv(HUGE))


@pytest.mark.parametrize(("space", "layer"), [(SNAKE, nn.Conv2d), (Discrete(9000, start=-5), nn.Embedding)])
def test_networks_that_parts_get_unasked_learn_and_are_saved(space, layer):
    codec, encoder = build(Dict(alone=space, listed=Sequence(space)))
    batch, optimiser = codec.pad_batch(samples(codec.space)), torch.optim.SGD(encoder.parameters(), lr=0.1)
    layers = [module for module in encoder.modules() if isinstance(module, layer)]
    before = [module.weight.clone() for module in layers]
    encoder(batch).sum().backward()
    optimiser.step()
    features = encoder(batch)
    assert len(layers) >= 2 and not any(map(torch.equal, before, (module.weight for module in layers)))
    rebuilt = build(codec.space)[1]
    rebuilt.load_state_dict(encoder.state_dict())
    for twin in (rebuilt, copy.deepcopy(encoder)):
        torch.testing.assert_close(twin(batch), features)


def test_one_flat_discrete_is_no_batch():
    codec, encoder = build(Discrete(3))
    features = encoder(codec.flatten_batch([0, 2, 1]))
    torch.testing.assert_close(encoder(codec.flatten(2)), features[1])
    for batch in (np.array([0, 2, 1]), torch.tensor([0.0, 2, 1])):
        torch.testing.assert_close(encoder(batch), features)


@pytest.mark.parametrize("encode", ["flatten_batch", "pad_batch"])
def test_bfloat16_keeps_links_exact(encode):
    codec, encoder = build(Graph(Discrete(2), Discrete(1)), max_len=300)
    nodes = (np.arange(300) == 257).astype(int)
    batch = getattr(codec, encode)(
        [GraphInstance(nodes, np.array([0]), np.array([[0, end]])) for end in (256, 257)]
    )
    one, other = encoder.bfloat16().encode(batch).items["nodes"]
    assert one.dtype == torch.bfloat16
    assert (one != other).any(1).nonzero().flatten().tolist() == [0, 256, 257]
    if encode == "flatten_batch":
        with pytest.raises(SpaceError, match="bfloat16 cannot hold"):
            encoder(torch.as_tensor(batch).bfloat16())


@kinds
@pytest.mark.parametrize("how", ["autocast", "bfloat16", "float16"])
def test_half_precision_stays_near(kind, how):
    codec, encoder = build(Dict(SPACES, far=Box(9e5, 1e6, (2,)), grid=SNAKE), kind)
    expected = encoder(batch := codec.flatten_batch(samples(codec.space)))
    with torch.autocast("cpu", enabled=how == "autocast"):
        found = (encoder if how == "autocast" else encoder.to(getattr(torch, how)))(batch)
    assert found.dtype.itemsize == 2
    torch.testing.assert_close(found.float(), expected, atol=0.15, rtol=0.05)


def test_float64_is_cast_before_it_moves():
    class Arrivals(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_meta:
                dtypes.add(result.dtype)
            return result

    codec, encoder = build(Dict(x=Box(-1, 1, (2,), np.float64)))
    dtypes = set()
    with Arrivals():
        for batch in (codec.pad_batch(samples(codec.space)), np.zeros((1, 2))):
            assert encoder.to("meta")(batch).is_meta
    assert dtypes == {torch.float32}


def test_filters_and_layers_follow_the_keywords():
    with warnings.catch_warnings(action="error"):
        _, encoder = build(
            SNAKE, conv_filters=[[3, 4, 2], [5, [2, 3], 1, "valid"]], conv_activation=nn.ELU, layer_norm=True
        )
    assert encoder(np.zeros((1, 12, 12, 5))).shape == (1, 16)
    layers = [
        (m.out_channels, m.kernel_size, m.stride) for m in encoder.modules() if isinstance(m, nn.Conv2d)
    ]
    assert layers == [(3, (4, 4), (2, 2)), (5, (2, 3), (1, 1))]
    assert {nn.ELU, nn.LayerNorm} <= set(map(type, encoder.modules()))
    for filters in ([3, 4, 2], [[3, 13, 1, "valid"]]):
        with pytest.raises(ValueError, match="conv_filters"):
            build(SNAKE, conv_filters=filters)
