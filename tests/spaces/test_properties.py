"""Rules that hold for every space: those of the catalogue, and seeded random nestings."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from rl_bridges import Codec, SpaceError, contains, diff, validate
from tests.spaces.catalogue import MAX_LEN, SPACES, OneOf, random_space, sample
from tests.spaces.oracle import assert_same, leaves, reference_flatten

CASES = SPACES | {f"random {seed}": random_space(np.random.default_rng(seed)) for seed in range(60)}


@pytest.fixture(params=CASES)
def case(request):
    space, rng = CASES[request.param], np.random.default_rng(1)
    return space, Codec(space, MAX_LEN), [sample(space, rng) for _ in range(6)]


def test_flat_values_follow_the_layout_and_round_trip(case):
    space, codec, values = case
    batch = codec.flatten_batch(values)
    for value, row in zip(values, batch, strict=True):
        assert row.tolist() == reference_flatten(space, value)
        assert_same(codec.flatten(value), row)
        assert codec.flat_space.contains(row)
        assert_same(codec.unflatten(row), value, rounded=True)


def test_padded_values_lie_in_their_space_and_round_trip_exactly(case):
    _, codec, values = case
    batch = leaves(codec.pad_batch(values))
    for i, value in enumerate(values):
        padded = codec.pad(value)
        assert codec.padded_space.contains(padded)
        assert_same(codec.unpad(padded), value)
        assert_same(leaves(padded), [array[i] for array in batch])


def test_an_empty_batch_has_no_rows(case):
    _, codec, _ = case
    assert codec.flatten_batch([]).shape == (0, *codec.flat_space.shape)
    assert {len(array) for array in leaves(codec.pad_batch([]))} == {0}


def test_results_are_fresh_arrays(case):
    _, codec, values = case
    value = values[-1]
    inputs = [a for a in leaves(value) if isinstance(a, np.ndarray)]
    first, second = ([*leaves(codec.pad(value)), codec.flatten(value)] for _ in range(2))
    assert not any(np.shares_memory(a, b) for a in first for b in inputs + second)


def test_valid_values_are_contained(case):
    space, _, values = case
    for value in values:
        assert contains(space, value)
        validate(space, value)


def test_copies_of_a_space_or_a_codec_do_not_differ(case):
    space, codec, values = case
    assert diff(space, copy.deepcopy(space)) == []
    assert_same(pickle.loads(pickle.dumps(codec)).flatten_batch(values), codec.flatten_batch(values))


def corruptions(space, value, path=""):
    """Pairs of a value with one fault that changes its meaning, and the path of that fault."""
    yield object(), path
    if isinstance(space, Dict):
        yield {**value, "stray": 0}, path
        yield dict(list(value.items())[1:]), path
        for key in space:
            yield from (
                ({**value, key: bad}, p) for bad, p in corruptions(space[key], value[key], f"{path}[{key!r}]")
            )
    elif isinstance(space, Tuple) or (isinstance(space, Sequence) and not space.stack):
        parts = space.spaces if isinstance(space, Tuple) else [space.feature_space] * len(value)
        if value:
            yield value * 7, None if not hasattr(space, "max_len") and isinstance(space, Sequence) else path
        for i, part in enumerate(parts):
            yield from (
                ((*value[:i], bad, *value[i + 1 :]), p)
                for bad, p in corruptions(part, value[i], f"{path}[{i}]")
            )
    elif OneOf and isinstance(space, OneOf):
        yield (len(space.spaces), value[1]), f"{path}[0]"
        yield from (
            ((value[0], bad), p) for bad, p in corruptions(space.spaces[value[0]], value[1], f"{path}[1]")
        )
    elif isinstance(space, Text):
        yield "\N{SNOWMAN}", path
        yield min(space.character_set) * (space.max_length + 1), path
    elif isinstance(space, Graph) and value.edges is not None:
        yield value._replace(edge_links=value.edge_links + MAX_LEN), f"{path}.edge_links[0]"
        yield value._replace(edge_links=value.edge_links[:, :1]), f"{path}.edge_links"
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        yield np.stack([value, value]), path
        yield np.asarray(value)[None], path
        yield np.full(space.shape, "1"), path
        if not isinstance(space, Box):
            yield value + 10, path
            yield value - 10, path
        if space.dtype.kind != "f":
            # Gymnasium 0.29 lets fractions into a MultiDiscrete, as long as they are in range.
            yield np.full(space.shape, space.start - 0.5 if isinstance(space, MultiDiscrete) else 0.5), path
            yield np.full(space.shape, np.nan), path
        if space.dtype == np.float32:
            yield np.full(space.shape, 1e300), path


def test_each_corruption_is_refused_with_its_path(case):
    space, codec, values = case
    for bad, path in corruptions(space, values[0]):
        encoders = [codec.pad, codec.flatten, lambda v: codec.flatten_batch([*values, v])]
        if path is not None:  # None: only too long for the codec, as the space has no bound
            assert not contains(space, bad)
            encoders.append(lambda v: validate(space, v))
        for encode in encoders:
            with pytest.raises(SpaceError) as refusal:
                encode(bad)
            if path is not None:
                assert refusal.value.mismatches[0].path == path
                assert str(refusal.value).startswith(f"obs{path}: ")
    assert codec.flatten(values[0]).tolist() == reference_flatten(space, values[0])
