"""A MultiDiscrete whose components differ widely costs what its choices cost."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from torch.distributions import Categorical, kl_divergence
from torch.profiler import profile

from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.pieces import pieces_without_rules
from rl_bridges.nn.policy.action_distribution import ActionDistribution


def distribution(widths, logits):
    actions = ActionMap(MultiDiscrete(widths))
    return ActionDistribution(actions.space, pieces_without_rules(actions), logits)


@pytest.mark.parametrize("widths", [[3, 900, 1, 2, 40, 2, 33], [[2, 700], [5, 2]], [3, 2, 4]], ids=str)
def test_it_equals_one_distribution_for_each_component(widths):
    torch.manual_seed(0)
    sizes = np.ravel(widths).tolist()
    logits = 3 * torch.randn(2, 5, 4, sum(sizes))
    own, other = (distribution(widths, one) for one in logits)
    parts, others = ([Categorical(logits=share) for share in one.split(sizes, -1)] for one in logits)
    drawn = own.draw()
    assert drawn.shape == (5, 4, *np.shape(widths))
    logps = [part.log_prob(value) for part, value in zip(parts, drawn.flatten(2).unbind(2), strict=True)]
    torch.testing.assert_close(own.logp(drawn), sum(logps))
    torch.testing.assert_close(own.entropy(), sum(part.entropy() for part in parts))
    torch.testing.assert_close(own.kl(other), sum(map(kl_divergence, parts, others)))
    assert own.draw(greedy=True).flatten(2).equal(torch.stack([part.mode for part in parts], 2))


def test_its_memory_follows_the_choices():
    logits = torch.zeros(4, 12_000)
    with profile(profile_memory=True) as trace:
        own = distribution([2] * 1000 + [10_000], logits)
        own.logp(own.draw())
    assert logits.nbytes <= max(event.self_cpu_memory_usage for event in trace.events()) <= 2 * logits.nbytes
