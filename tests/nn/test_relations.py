"""What an item sees, and the item embeddings that `encode` gives."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, OneOf, Sequence
from hypothesis import given
from hypothesis import strategies as st

from rl_bridges.nn.parts.attention import attend
from rl_bridges.nn.parts.closeness import Closeness
from tests.nn.support import build, items_differ, kinds, samples, seeded, seeds

PLACE = Box(-1, 1, (2,))
WORLD = Dict(
    me=Dict(at=PLACE, view=Box(0, 255, (3, 4, 3), np.uint8)),
    teams=Sequence(Dict(flag=Discrete(3), members=Sequence(PLACE))),
    keys=Sequence(Discrete(5)),
    map=Graph(Discrete(3), Discrete(1)),
    held=OneOf([Discrete(2), Sequence(Discrete(2))]),
)
NOW = {
    "me": {"at": [0, 0], "view": np.zeros((3, 4, 3), np.uint8)},
    "teams": [{"flag": 0, "members": [[0.5, 0.5]]}],
    "keys": [1, 2],
    "map": GraphInstance(np.array([0, 1]), np.array([0]), np.array([[0, 1]])),
    "held": (1, [0]),
}
CHANGES = {
    "me.at": {"me": NOW["me"] | {"at": [1, 0]}},
    "me.view": {"me": NOW["me"] | {"view": NOW["me"]["view"] + 9}},
    "teams": {"teams": [{"flag": 2, "members": [[0.5, 0.5]]}]},
    "members": {"teams": [{"flag": 0, "members": [[-1, 0.5]]}]},
    "keys": {"keys": [1, 4]},
    "map": {"map": NOW["map"]._replace(nodes=np.array([2, 2]))},
    "held": {"held": (1, [1])},
}
LISTS = ["held.1", "keys", "map.nodes", "teams", "teams.*.members"]


@kinds
@pytest.mark.parametrize("change", CHANGES)
def test_every_item_sees_every_other_part(kind, change):
    _, encoder = build(WORLD, kind, width=32)
    assert [name for name in LISTS if items_differ(encoder, name, NOW, NOW | CHANGES[change])] == LISTS


def test_an_item_sees_its_own_parent_and_not_another():
    codec, encoder = build(Sequence(Dict(flag=Discrete(3), members=Sequence(PLACE))), width=32)
    teams = [[{"flag": flag, "members": [[0, 1]]} for flag in flags] for flags in ((0, 1), (0, 2))]
    one, other = encoder.encode(codec.flatten_batch(teams)).items["*.members"]
    torch.testing.assert_close(one[0], other[0])
    assert not torch.allclose(one[1], other[1])


@pytest.mark.parametrize(("kind", "expected"), [("set", False), ("attention", True)])
def test_only_attention_sees_the_single_items_of_another_list(kind, expected):
    _, encoder = build(Dict(a=Sequence(PLACE), b=Sequence(PLACE)), kind)
    first = encoder.parts.parts[0]
    first.embed[0].weight.data[:, first.input_sizes[0] :] = 0  # the pooled sketch of `b`
    one, other = ({"a": [[0, 1]], "b": [place, [1, 1]]} for place in ([0, 0], [-1, 0]))
    assert items_differ(encoder, "a", one, other) == expected


def test_like_fields_are_compared():
    item = Dict(at=PLACE, id=Discrete(9), size=Box(0, 1, (2,)))
    codec, encoder = build(Dict(at=PLACE, goal=Discrete(9), items=Sequence(item)))
    (closeness,) = (module for module in encoder.modules() if isinstance(module, Closeness))
    found = []
    closeness.register_forward_hook(lambda _, given, result: found.append(result))
    items = [{"at": [0.3, 0.9], "id": 4, "size": [0, 0]}, {"at": [0, 0.5], "id": 7, "size": [1, 1]}]
    encoder(codec.flatten_batch([{"at": [0, 0.5], "goal": 4, "items": items}]))
    squared_distances = torch.tensor([[0.25, 0], [0, 2]])
    torch.testing.assert_close(found[0], -(squared_distances + 0.01).log() / 4)


@seeded
@given(order=st.permutations(range(4)), seed=seeds)
def test_permuting_a_set_permutes_its_embeddings(order, seed):
    codec, encoder = build(WORLD)
    value = samples(WORLD, 1, seed)[0] | {"keys": [4, 0, 3, 1]}
    permuted = value | {"keys": [value["keys"][i] for i in order]}
    features, items = encoder.encode(codec.flatten_batch([value, permuted]))
    torch.testing.assert_close(*features)
    torch.testing.assert_close(items["keys"][0, order], items["keys"][1])
    torch.testing.assert_close(*items["teams"])


@kinds
def test_embeddings_stand_in_their_slots(kind):
    codec, encoder = build(WORLD, kind)
    padded = codec.pad_batch(values := samples(WORLD))
    features, items = encoder.encode(codec.flatten_batch(values).reshape(2, 3, -1))
    torch.testing.assert_close(features.flatten(0, 1), encoder(padded))
    assert sorted(items) == LISTS
    masks = {
        "keys": padded["keys"]["mask"],
        "teams.*.members": padded["teams"]["values"]["members"]["mask"],
        "held.1": padded["held"]["options"]["1"]["mask"],
    }
    for name, mask in masks.items():
        assert items.mask(name).flatten(0, 1).tolist() == mask.astype(bool).tolist()
        assert not items[name][~items.mask(name)].any()
        alone = torch.cat([encoder.encode(codec.pad_batch([value])).items[name] for value in values])
        torch.testing.assert_close(items[name].flatten(0, 1), alone)
    embeddings, rows, slots = items.packed("keys")
    torch.testing.assert_close(items["keys"].flatten(0, 1)[rows, slots], embeddings)
    with pytest.raises(KeyError, match=r"map\.nodes"):
        items["map"]


@seeded
@given(lengths=st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 5, 40, 200])] * 2), min_size=1, max_size=30))
def test_packed_attention_equals_a_loop_over_the_lists(lengths):
    torch.manual_seed(0)
    askers, owners = (torch.repeat_interleave(torch.tensor(counts)) for counts in zip(*lengths, strict=True))
    queries, entries = torch.randn(len(askers), 6), torch.randn(len(owners), 12)
    expected = torch.zeros_like(queries)
    for group in range(len(lengths)):
        keys, values = entries[owners == group].chunk(2, 1)
        for head in (slice(0, 3), slice(3, 6)):
            weights = (queries[askers == group, head] @ keys[:, head].T / 3**0.5).softmax(1)
            expected[askers == group, head] = weights @ values[:, head]
    torch.testing.assert_close(attend(queries, askers, entries, owners, len(lengths), 2), expected)
