"""The work follows the real items. Counted in bytes that a training pass allocates, since times vary."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Sequence, Text
from torch.profiler import ProfilerActivity, profile

from tests.nn.support import build, kinds, samples
from tests.spaces.catalogue import RAGGED

ITEMS = Sequence(Box(0, 1, (2,)))


def allocated(encoder, batch):
    """Beyond the gradients of the position tables, which grow with the bound as the weights do."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        encoder(batch).sum().backward()
    tables = sum(weight.nbytes for name, weight in encoder.named_parameters() if name.endswith("positions"))
    return sum(max(event.self_cpu_memory_usage, 0) for event in run.events()) - tables


@kinds
@pytest.mark.parametrize("layout", ["flatten_batch", "pad_batch"])
@pytest.mark.parametrize("name", ["stacked dicts", "graph", "two lists"])
def test_a_higher_bound_costs_nothing(name, layout, kind):
    space = RAGGED.get(name, Dict(a=ITEMS, b=ITEMS))
    values, costs = samples(space, 64), []
    for max_len in (4, 1000):
        codec, encoder = build(space, kind, max_len=max_len, width=32)
        costs.append(allocated(encoder, getattr(codec, layout)(values)))
    assert costs[1] < 1.1 * costs[0]


def test_one_long_list_does_not_lengthen_the_others():
    codec, encoder = build(ITEMS, "attention", max_len=300)
    short, long = [np.zeros((3, 2))] * 255, [np.zeros((300, 2))]
    apart = sum(allocated(encoder, codec.pad_batch(values)) for values in (short, long))
    assert allocated(encoder, codec.pad_batch(short + long)) < 2 * apart


def test_padded_text_costs_what_its_characters_cost():
    costs = []
    for max_length in (8, 4000):
        codec, encoder = build(Text(max_length))
        costs.append(
            allocated(
                encoder, torch.utils._pytree.tree_map(torch.as_tensor, codec.pad_batch(["hello"] * 256))
            )
        )
    assert costs[1] < 1.1 * costs[0]
