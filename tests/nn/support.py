import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from rl_bridges import Codec
from rl_bridges.nn import SpaceEncoder
from tests.spaces.catalogue import MAX_LEN, random_space, sample

kinds = pytest.mark.parametrize("kind", ["ordered", "set", "attention"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
seeds = st.integers(0, 2**16)
random_spaces = seeds.map(lambda seed: random_space(np.random.default_rng(seed)))


def build(space, kind="set", roles=None, max_len=MAX_LEN, **sizes):
    torch.manual_seed(0)
    codec = Codec(space, max_len, roles=roles)
    encoder = SpaceEncoder(codec, kind, **{"width": 8, "hidden_sizes": [16], "image_features": 8} | sizes)
    return codec, with_order_learnt(encoder)


def with_order_learnt(network):
    """The weights for order start at zero, where they would hide their faults."""
    for name, weight in network.named_parameters():
        if name.endswith("order.weight"):
            torch.nn.init.normal_(weight, std=0.1)
    return network


def samples(space, count=6, seed=0):
    return [sample(space, np.random.default_rng(seed + i)) for i in range(count)]


def differ(encoder, one, other):
    return not torch.allclose(*encoder(encoder.codec.flatten_batch([one, other])), atol=1e-5)


def items_differ(encoder, name, one, other):
    return not torch.allclose(*encoder.encode(encoder.codec.pad_batch([one, other])).items[name], atol=1e-5)
