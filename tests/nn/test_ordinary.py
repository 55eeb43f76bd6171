"""Networks are ordinary modules: they can be inspected, frozen, decayed, edited, pickled and moved."""

import copy
import io

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from rl_bridges import Codec
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.roles import IndexOf, Rows
from tests.nn.support import samples

PLACE = Box(0, 1, (2,))
SPACE = Dict(
    board=Box(0, 1, (6, 6, 2)), word=Discrete(9000), foes=Sequence(PLACE), keys=Sequence(Discrete(3))
)
CODEC = Codec(SPACE, 4)


@pytest.fixture
def batch():
    return CODEC.pad_batch(samples(SPACE))


def encoder_of(kind="attention", **keywords):
    torch.manual_seed(0)
    return SpaceEncoder(CODEC, kind, hidden_sizes=[8], width=8, image_features=8, **keywords)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_every_layer_has_weights_of_its_own_shape():
    modules = list(encoder_of().modules())
    assert {nn.Conv2d, nn.Embedding, nn.MultiheadAttention} <= set(map(type, modules))
    for layer in modules:
        if isinstance(layer, nn.Linear):
            assert layer.weight.shape == (layer.out_features, layer.in_features)
        if isinstance(layer, nn.Conv2d | nn.Embedding):
            assert isinstance(layer.weight, nn.Parameter)
        if isinstance(layer, nn.MultiheadAttention):
            assert layer(*[torch.ones(1, 3, 8)] * 3)[0].shape == (1, 3, 8)


def test_a_frozen_cnn_stays_while_weight_decay_shrinks_the_rest(batch):
    encoder = encoder_of()
    for layer in encoder.modules():
        layer.requires_grad_(False) if isinstance(layer, nn.Conv2d) else None
    before = copy.deepcopy(dict(encoder.named_parameters()))
    (0 * encoder(batch)).sum().backward()
    torch.optim.SGD(encoder.parameters(), lr=0.5, weight_decay=1).step()
    assert not all(weight.requires_grad for weight in before.values())
    for name, weight in encoder.named_parameters():
        torch.testing.assert_close(weight, before[name] * (0.5 if weight.requires_grad else 1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_keeps_edits_and_its_optimiser_and_touches_nothing_else(duplicate, batch):
    encoder = encoder_of(activation=lambda: nn.LeakyReLU(0.3)).double()
    encoder.mlp.append(nn.Tanh())
    encoder.eval().parts.requires_grad_(False)
    random_state = torch.get_rng_state()
    twin, optimiser = duplicate((encoder, torch.optim.Adam(encoder.parameters())))
    assert torch.equal(twin(batch), encoder(batch)) and not any(one.training for one in twin.modules())
    assert list(map(id, twin.parameters())) == list(map(id, optimiser.param_groups[0]["params"]))
    assert [one.requires_grad for one in twin.parameters()] == [
        one.requires_grad for one in encoder.parameters()
    ]
    assert torch.equal(torch.get_rng_state(), random_state) and not _global_optimizer_pre_hooks


def test_the_default_starts_blind_to_order_and_can_learn_it():
    codec = Codec(Sequence(Discrete(2)), 4)
    batch = codec.flatten_batch([[0, 1, 1], [1, 0, 1], [1, 1, 0]])
    for encoder, distinct in ((SpaceEncoder(codec), 3), (SpaceEncoder(codec, "set"), 1)):
        torch.testing.assert_close(encoder(batch), encoder(batch)[:1].expand(3, -1))
        encoder(batch)[0].sum().backward()
        torch.optim.SGD(encoder.parameters(), lr=0.01).step()
        assert len(np.unique(encoder(batch).detach().sum(1).numpy().round(2))) == distinct


@pytest.mark.parametrize("kind", ["ordered", "attention"])
def test_full_lists_give_the_outputs_and_gradients_that_they_give_beside_others(kind):
    codec, rng = Codec(Dict(me=PLACE, foes=Sequence(PLACE)), 3), np.random.default_rng(0)
    values = [{"me": rng.random(2), "foes": rng.random((count, 2))} for count in (3, 3, 1, 0)]
    encoder, results = SpaceEncoder(codec, kind), []
    for weight in encoder.parameters():
        nn.init.normal_(weight, std=0.1)
    for batch in (values[:2], values):
        features = encoder(codec.flatten_batch(batch))[:2]
        results.append((features, *torch.autograd.grad(features.square().sum(), list(encoder.parameters()))))
        with torch.no_grad():
            torch.testing.assert_close(encoder(codec.flatten_batch(batch))[:2], features)
    torch.testing.assert_close(*results)


def test_weights_grow_linearly_with_the_number_of_lists():
    def encoder_for(lists):
        return SpaceEncoder(Codec(Dict({f"{number:03}": Sequence(PLACE) for number in range(lists)}), 2))

    fifty, hundred = (sum(one.numel() for one in encoder_for(lists).parameters()) for lists in (50, 100))
    assert hundred < min(2.01 * fifty, 5_000_000)
    encoder = encoder_for(9)
    values = [{key: [[0.5, 0.5]] for key in encoder.codec.space} | {"008": [[0, last]]} for last in (0, 1)]
    assert not torch.equal(*encoder.encode(encoder.codec.flatten_batch(values)).items["000"])


@pytest.mark.parametrize("kind", ["ordered", "attention"])
def test_a_pass_over_rows_reads_no_value_back_from_the_device(kind):
    """A meta tensor has no values, so any wait for one raises."""
    space = Dict(
        cities=Box(0, 50, (5, 2)), here=Discrete(5), day=MultiDiscrete([2, 3]), action_mask=Box(0, 1, (5,))
    )
    settings = Settings(roles={"all": Rows("cities"), "here": IndexOf("all")}, action_roles=IndexOf("all"))
    spec = spec_for(settings, Agent(space, Discrete(5)))
    encoder = PolicyEncoder(spec.codec, spec.plan, kind).to("meta")
    head = ActionHead(spec.plan, encoder.output_dim, encoder.item_dim).to("meta")
    logits = head(encoder(torch.zeros(3, *spec.space().shape, device="meta")))
    distribution = ActionDistribution(spec.actions.space, spec.plan.pieces, logits)
    assert distribution.logp(distribution.draw(greedy=True)).shape == distribution.entropy().shape == (3,)
