import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, GraphInstance, Sequence, Text
from hypothesis import given

from rl_bridges import SpaceError
from rl_bridges.nests import map_arrays
from rl_bridges.nn import SpaceEncoder
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.plan import plan_for
from tests.nn.support import build, differ, kinds, random_spaces, samples, seeded, seeds
from tests.spaces.catalogue import RAGGED, SPACES


@kinds
@pytest.mark.parametrize("name", SPACES)
def test_both_layouts_give_one_result_whatever_else_is_in_the_batch(name, kind):
    codec, encoder = build(SPACES[name], kind)
    values = samples(codec.space)
    features = encoder(codec.flatten_batch(values))
    assert features.shape == (6, encoder.output_dim)
    assert features.std(0).max() > 0
    torch.testing.assert_close(encoder(codec.pad_batch(values)), features)
    torch.testing.assert_close(torch.cat([encoder(codec.flatten_batch([v])) for v in values]), features)
    torch.testing.assert_close(torch.cat([encoder(codec.pad_batch([v])) for v in values]), features)
    over_time = map_arrays(lambda a: torch.as_tensor(a).unflatten(0, (2, 3)), codec.pad_batch(values))
    torch.testing.assert_close(encoder(over_time), features.unflatten(0, (2, 3)))


@kinds
@seeded
@given(space=random_spaces, seed=seeds)
def test_weights_give_one_result_in_each_layout_and_under_any_bound(kind, space, seed):
    (codec, encoder), (roomy_codec, roomy) = build(space, kind), build(space, kind, max_len=7)
    values = samples(space, 4, seed)
    features = encoder(codec.flatten_batch(values))
    torch.testing.assert_close(roomy(roomy_codec.pad_batch(values)), features)
    for parameter in encoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    roomy.load_state_dict(encoder.state_dict())
    features = torch.stack([encoder(codec.pad_batch([value]))[0] for value in values])
    torch.testing.assert_close(roomy(roomy_codec.flatten_batch(values)), features, atol=1e-4, rtol=1e-4)
    encoder.load_state_dict(roomy.state_dict())
    torch.testing.assert_close(encoder(codec.flatten_batch(values)), features, atol=1e-4, rtol=1e-4)


def scribble(padded, unused=None):
    """Fill every unused slot with rubbish."""
    if isinstance(padded, tuple):
        return tuple(scribble(part, unused) for part in padded)
    if not isinstance(padded, dict):
        if unused is not None:
            padded[unused] = np.nan if padded.dtype.kind == "f" else 99
        return padded
    inner = {}
    if "mask" in padded:
        inner["values"] = scribble(padded["values"], padded["mask"] == 0)
    if "options" in padded:
        inner["options"] = {i: scribble(o, padded["index"] != int(i)) for i, o in padded["options"].items()}
    return {key: scribble(part, unused) for key, part in (padded | inner).items()}


@kinds
@pytest.mark.parametrize("name", RAGGED)
def test_the_contents_of_padding_change_neither_output_nor_gradient(name, kind):
    codec, encoder = build(RAGGED[name], kind)
    results = []
    for spoil in (lambda padded: padded, scribble):
        features = encoder(spoil(codec.pad_batch(samples(codec.space))))
        results.append([features, *torch.autograd.grad(features.sum(), list(encoder.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@kinds
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", RAGGED)
def test_empty_lists_give_finite_outputs_and_gradients(name, kind, training):
    codec, encoder = build(RAGGED[name], kind)
    encoder.train(training)
    empty = np.zeros((2, *codec.flat_space.shape), np.float32)
    for batch in (empty, np.concatenate([empty, codec.flatten_batch(samples(codec.space))])):
        encoder(batch).sum().backward()
        with torch.no_grad():
            assert encoder(batch).isfinite().all()
        # Distributed learners wait for a gradient of every weight.
        assert all(p.grad is not None and p.grad.isfinite().all() for p in encoder.parameters())


def test_only_attention_and_text_see_order():
    space = Sequence(Discrete(5))
    assert not differ(build(space)[1], [1, 2, 4], [4, 1, 2])
    assert differ(build(space)[1], [1, 2, 4], [1, 2, 3])
    assert differ(build(space)[1], [1], [1, 1])
    assert differ(build(space, "attention")[1], [1, 2, 4], [4, 1, 2])
    assert differ(build(Text(4))[1], "abc", "cba")


def test_a_graph_is_read_through_its_links_and_not_its_numbering():
    _, encoder = build(RAGGED["graph"])
    nodes, edges = np.random.default_rng(0).random((3, 2)), np.array([0, 1])
    graph = GraphInstance(nodes, edges, np.array([[0, 1], [1, 2]]))
    assert not differ(encoder, graph, GraphInstance(nodes[::-1], edges[::-1], np.array([[1, 0], [2, 1]])))
    assert differ(encoder, graph, graph._replace(edge_links=np.array([[0, 1], [0, 2]])))
    assert differ(encoder, graph, graph._replace(edge_links=graph.edge_links[:, ::-1]))
    assert differ(encoder, graph, graph._replace(edges=edges[::-1]))


@pytest.mark.parametrize("sides", [(7, 9), (20, 33), (84, 84)])
def test_an_image_gives_the_same_features_in_either_channel_order(sides):
    images = np.random.default_rng(0).integers(256, size=(2, *sides, 3), dtype=np.uint8)
    _, last = build(Dict(view=Box(0, 255, (*sides, 3), np.uint8)))
    _, first = build(Dict(view=Box(0, 255, (3, *sides), np.uint8)))
    assert next(m for m in first.modules() if isinstance(m, torch.nn.Conv2d)).in_channels == 3
    torch.testing.assert_close(last({"view": images}), first({"view": images.transpose(0, 3, 1, 2)}))


def test_inputs_follow_the_dtype_of_the_model():
    codec, encoder = build(RAGGED["entities"])
    assert encoder.double()(codec.pad_batch(samples(codec.space))).dtype == torch.float64


def test_mistakes_are_named():
    codec, encoder = build(RAGGED["entities"])
    with pytest.raises(SpaceError, match=r"shape \(batch, 51\).*found shape \(2, 50\)"):
        encoder(np.zeros((2, 50)))
    with pytest.raises(SpaceError, match="pad_batch"):
        encoder(samples(codec.space))
    with pytest.raises(TypeError, match="expected a Codec"):
        SpaceEncoder(codec.space)
    with pytest.raises(ValueError, match="kind"):
        SpaceEncoder(codec, "lstm")
    with pytest.raises(ValueError, match="multiple of attention_heads"):
        SpaceEncoder(codec, "attention", width=10)


def test_a_kind_of_node_without_a_network_is_refused():
    class Novel(Node):
        holds = faults = bind = padded_space = filler = pad = flatten = unpad = unflatten = None

    with pytest.raises(SpaceError, match="No network is known for Novel"):
        plan_for(Novel(), {})


def by_torch_export(encoder, example):
    return torch.export.export(encoder, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@pytest.mark.parametrize("graph_of", [torch.jit.trace, by_torch_export])
def test_a_set_encoder_becomes_a_graph_and_can_be_differentiated_twice(graph_of):
    codec, encoder = build(
        Dict({name: SPACES[name] for name in ("entities", "text", "graph")}), activation=torch.nn.Tanh
    )
    few, more = (torch.as_tensor(codec.flatten_batch(samples(codec.space, count))) for count in (3, 7))
    torch.testing.assert_close(graph_of(encoder, few)(more), encoder(more))
    weight = encoder.parts.parts[0].parts[1].embed[0].weight
    (gradient,) = torch.autograd.grad(encoder(more).sum(), weight, create_graph=True)  # as TRPO does
    assert torch.autograd.grad(gradient.square().sum(), weight)[0].any()
