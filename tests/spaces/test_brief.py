"""Messages and summaries stay short, however large the value or the space."""

import numpy as np
import pytest
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, Sequence, Text, Tuple

from rl_bridges import BoundedSequence, Codec, SpaceError, diff, register_space, validate
from rl_bridges.spaces.errors import brief, brief_space

WIDE = Box(-np.arange(1, 1001, dtype=np.float32), np.arange(1, 1001, dtype=np.float32))
MANY = Dict({f"key_{i}": Discrete(2) for i in range(500)})
LETTERS = "".join(map(chr, range(0x4E00, 0x5200)))


class Wordy(Space):
    def __repr__(self):
        return "Wordy(" + "word,\n" * 500 + ")"

    def contains(self, x):
        raise ValueError(list(range(1000)))

    def __eq__(self, other):
        return False


@pytest.mark.parametrize(
    "space",
    [
        WIDE,
        Box(0, np.arange(1, 1025, dtype=np.float32).reshape((4,) * 5)),
        MultiDiscrete(np.arange(1, 1000), start=np.arange(1, 1000)),
        MANY,
        Tuple([WIDE] * 50),
        Dict(a=Sequence(Dict(b=WIDE, c=MANY)), d=Graph(WIDE, WIDE)),
        BoundedSequence(WIDE, 3),
        Text(4, charset=LETTERS),
        Wordy(),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_large_space_takes_one_short_line(space):
    text = brief_space(space)
    assert len(text) <= 160 and "\n" not in text and text.startswith(type(space).__name__)
    assert brief(space) == text


def test_a_small_space_reads_as_in_gymnasium_and_a_large_one_keeps_its_shape():
    for space in (
        Discrete(3, start=1),
        Box(0, 1, (84, 84)),
        Dict(a=Box(0, 1, (2,)), b=MultiDiscrete([2, 3])),
    ):
        assert brief_space(space) == repr(space)
    assert brief_space(WIDE) == "Box(low -1000.0 to -1.0, high 1.0 to 1000.0, (1000,), float32)"
    assert brief_space(Dict(a=WIDE)) == f"Dict('a': {brief_space(WIDE)})"
    assert brief_space(MultiDiscrete(np.arange(1, 1000))) == "MultiDiscrete(n 1 to 999, (999,))"


@pytest.mark.parametrize(
    "value",
    [
        np.zeros((4,) * 9),
        np.random.default_rng(0).random((4, 4, 4)),
        {"a": [np.eye(3), np.zeros((2,) * 12)]},
        [[[list(range(9))] * 9] * 9] * 9,
        np.array([list(range(999)), None], object),
        np.str_("a\n" * 999),
        "a" * 999,
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_takes_one_short_line(value):
    assert len(brief(value)) <= 160 and "\n" not in brief(value)


def test_small_values_are_shown_whole():
    assert brief({"a": np.eye(2, dtype=int)}) == "{'a': [[1, 0], [0, 1]]}"
    assert [brief(np.float32(0.1)), brief("a"), brief((1, None))] == ["0.1", "'a'", "(1, None)"]


@pytest.mark.parametrize(
    "fail",
    [
        lambda: validate(Sequence(WIDE, stack=True), 3),
        lambda: validate(MANY, {f"other_{i}": 0 for i in range(500)}),
        lambda: validate(Text(2000), LETTERS),
        lambda: validate(Wordy(), 0),
        lambda: Codec(Dict({key: Sequence(Discrete(2)) for key in MANY})),
        lambda: Codec(Sequence(Discrete(2)), list(range(1000))),
        lambda: BoundedSequence([WIDE], 2),
        lambda: register_space(WIDE, space=len, encode=len, decode=len),
    ],
)
def test_an_error_is_short(fail):
    with pytest.raises((SpaceError, TypeError)) as caught:
        fail()
    assert len(str(caught.value)) < 800


def test_a_short_difference_still_shows_what_differs():
    keys = list(MANY)
    swapped = Dict([(key, Discrete(2)) for key in [*keys[:-2], keys[-1], keys[-2]]])
    for a, b, shown in [
        (MANY, swapped, f"found [{keys[-1]!r}, {keys[-2]!r}]"),
        (Text(2, charset=LETTERS), Text(2, charset=LETTERS.replace("倀", "")), "missing ['倀']"),
        (Wordy(), Wordy(), "Wordy("),
    ]:
        (text,) = map(str, diff(a, b))
        assert shown in text and len(text) < 700


def test_a_summary_is_short():
    assert [part.summary for part in Codec(WIDE).describe()] == [brief_space(WIDE)]
