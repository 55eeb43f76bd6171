"""A MultiDiscrete whose components differ widely costs what its choices cost."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Tuple
from torch.distributions import Categorical, kl_divergence
from torch.profiler import profile

from rl_bridges import SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.pieces import pieces_without_rules
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead
from tests.export.support import shaken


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


def masked(widths, mask_space, **keywords):
    space = Dict(action_mask=mask_space, cue=Box(0, 1, (2,)))
    spec = spec_for(Settings(**keywords), Agent(space, MultiDiscrete(widths, start=[3] * len(widths))))
    encoder = PolicyEncoder(spec.codec, spec.plan, "ordered", hidden_sizes=[8])
    return Bridge(spec), encoder, ActionHead(spec.plan, 8, 8)


@pytest.mark.parametrize("layout", ["flat", "packed"])
@pytest.mark.parametrize("form", ["end to end", "rows", "tuple"])
def test_under_a_mask_it_equals_one_distribution_for_each_component(form, layout):
    widths, rng = [3, 300, 2, 40], np.random.default_rng(0)
    masks = [[np.int8(rng.random(width) < 0.5) for width in widths] for _ in range(16)]
    space, arrange = {
        "end to end": (MultiBinary(345), np.concatenate),
        "rows": (
            MultiBinary((4, 300)),
            lambda own: [np.pad(one, (0, 300 - len(one)), constant_values=1) for one in own],
        ),
        "tuple": (Tuple(list(map(MultiBinary, widths))), tuple),
    }[form]
    bridge, encoder, head = masked(widths, space, layout=layout)
    inputs = bridge.observe([{"action_mask": arrange(own), "cue": rng.random(2)} for own in masks])
    logits = shaken(head, 3)(encoder(inputs))
    legal = torch.tensor(np.array(list(map(np.concatenate, masks)))).bool()
    assert torch.equal(logits > -1e20, legal)
    own = ActionDistribution(bridge.actions.space, bridge.spec.plan.pieces, logits)
    parts = [(Categorical(logits=one.log_softmax(1)), one.amax(1) > -1e20) for one in logits.split(widths, 1)]
    drawn = own.draw()
    logps = [part.log_prob(value) * is_open for (part, is_open), value in zip(parts, drawn.T, strict=True)]
    torch.testing.assert_close(own.logp(drawn), sum(logps))
    torch.testing.assert_close(own.entropy(), sum(part.entropy() * is_open for part, is_open in parts))
    assert not all(is_open.all() for _, is_open in parts)

    (referee := bridge.referee(16, "")).note(inputs)
    for actions in (
        drawn.numpy(),
        own.draw(greedy=True).numpy(),
        referee.made_legal(np.zeros((16, 4), int), rng),
    ):
        referee.check(actions)
        assert all(
            mask[a - 3] or not mask.any()
            for row, action in zip(masks, bridge.act(actions), strict=True)
            for mask, a in zip(row, action, strict=True)
        )
    actions[5, 1] = masks[5][1].argmin()
    with pytest.raises(SpaceError, match="illegal in env 5"):
        referee.check(actions)


def test_a_joint_mask_takes_uneven_components():
    bridge, _, _ = masked([2, 2, 400], MultiBinary((2, 2, 400)))
    (mask := np.zeros((2, 2, 400), np.int8))[1, 0, 77] = 1
    (referee := bridge.referee(1, "")).note(bridge.observe([{"action_mask": mask, "cue": [0, 0]}]))
    assert referee.made_legal(np.zeros((1, 3), int), np.random.default_rng(0)).tolist() == [[1, 0, 77]]


def test_under_a_mask_the_weights_and_the_table_follow_the_choices():
    bridge, _, head = masked([2] * 1000 + [10_000], MultiBinary(12_000))
    assert (sum(map(torch.numel, head.parameters())), bridge.spec.plan.table.size) == (9 * 12_000, 12_000)
