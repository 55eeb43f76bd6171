import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.observing.measurements import measurements_of
from rl_bridges.bridge.observing.normalize import Normalizer
from rl_bridges.bridge.spec import Spec
from tests.spaces.catalogue import MAX_LEN, RAGGED, sample
from tests.spaces.oracle import assert_same

SPACE = Dict(
    gold=Box(0, 1000, (), np.int32),
    view=Box(0, 255, (4, 4, 3), np.uint8),
    map=RAGGED["graph"],
    teams=Sequence(Sequence(Dict(kind=Discrete(3), pos=Box(50, 90, (2,))))),
)
CODEC = Codec(SPACE, MAX_LEN)
VALUES = [sample(SPACE, np.random.default_rng(seed)) for seed in range(30)]


def standardised(numbers):
    return (numbers - numbers.mean(0)) / numbers.std(0)


def expected_padded():
    padded = CODEC.pad_batch(VALUES)
    padded["gold"] = standardised(padded["gold"])
    members, nodes = padded["teams"]["values"], padded["map"]["nodes"]
    for array, mask in [(members["values"]["pos"], members["mask"]), (nodes["values"], nodes["mask"])]:
        array[mask == 1] = standardised(array[mask == 1].astype(np.float64))
    return padded


def assert_close(found, expected):
    if isinstance(expected, dict):
        for key in expected:
            assert_close(found[key], expected[key])
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, atol=1e-5)
    else:
        assert_same(found, expected)


def test_padded_boxes_are_standardised_over_real_items_and_the_rest_is_untouched():
    normalizer, batch = Normalizer(measurements_of(CODEC), flat=False), CODEC.pad_batch(VALUES)
    assert_close(normalizer(batch), expected_padded())
    assert_same(batch, CODEC.pad_batch(VALUES))
    assert normalizer.output_space(CODEC.padded_space)["gold"] == Box(-10, 10, ())


@pytest.mark.parametrize("name", RAGGED)
def test_both_layouts_agree(name):
    codec = Codec(RAGGED[name], MAX_LEN)
    values = [sample(codec.space, np.random.default_rng(seed)) for seed in range(20)]
    flat = Normalizer(measurements_of(codec), flat=True)(codec.flatten_batch(values))
    padded = Normalizer(measurements_of(codec), flat=False)(codec.pad_batch(values))
    for i, row in enumerate(flat):
        np.testing.assert_allclose(row, codec.flatten(codec.unpad(row_of(padded, i))), atol=1e-6)


def row_of(tree, i):
    if isinstance(tree, dict):
        return {key: row_of(part, i) for key, part in tree.items()}
    return tuple(row_of(part, i) for part in tree) if isinstance(tree, tuple) else tree[i]


def test_a_nan_does_not_spoil_later_observations():
    normalizer = Normalizer(measurements_of(Codec(Box(0, 9, (1,)))), flat=True)
    normalizer(np.array([[1], [np.nan], [3]]))
    np.testing.assert_allclose(normalizer(np.array([[3]]), update=False), [[1]])


@pytest.mark.parametrize("flat", [True, False])
def test_an_infinity_leaves_the_numbers_beside_it_standardised(flat):
    normalizer = Normalizer(measurements_of(Codec(Box(0, np.inf, (2,)))), flat)
    normalizer(np.float32([[400, np.inf], [600, np.inf]]))
    normalizer(np.float32([[400, 2], [600, 4]]))
    found = normalizer(np.float32([[500, np.inf], [700, 1]]), update=False)
    np.testing.assert_allclose(found, [[0, 10], [2, -2]], atol=1e-6)


def test_statistics_of_another_space_are_refused():
    two, three = (Normalizer(measurements_of(Codec(Box(0, 1, (size,)))), flat=True) for size in (2, 3))
    with pytest.raises(ValueError, match="another space"):
        two.set_state(three.get_state())


def test_a_cue_that_the_flat_layout_would_hide_from_the_normaliser_is_an_error():
    codec = Codec(Dict(time=Box(0, np.inf, (1,), np.float64)))
    cues = [{"time": np.array([1.7e9 + step % 2])} for step in range(1000)]
    seen = Bridge(Spec(codec, False, normalize=True)).observe(cues, update=True)["time"]
    assert seen[:2, 0].tolist() == pytest.approx([-1, 1])
    with pytest.warns(match="rounds"), pytest.raises(SpaceError, match=r"obs\['time'\].*padded"):
        Bridge(Spec(codec, True, normalize=True)).observe(cues, update=True)
    totals = [{"time": np.array([1e6 * step])} for step in range(1000)]
    with pytest.warns(match="rounds"):
        assert Bridge(Spec(codec, True, normalize=True)).observe(totals, update=True).std() == pytest.approx(
            1
        )
