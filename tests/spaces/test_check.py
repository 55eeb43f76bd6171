import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, Sequence, Text, Tuple

from rl_bridges import BoundedSequence, SpaceError, contains, diff, validate
from tests.spaces.catalogue import ENTITY, FIXED, SPACES, sample

ODDITIES = [
    None,
    "a",
    b"a",
    0,
    1,
    True,
    -1,
    1.0,
    1.5,
    2**70,
    np.nan,
    np.int8(1),
    np.uint64(1),
    [],
    {},
    (),
    [[1], 2],
]


def variants(value):
    yield value
    if isinstance(value, dict):
        yield from ({**value, key: other} for key in value for other in variants(value[key]))
    elif isinstance(value, tuple):
        yield list(value)
        yield from ((other, *value[1:]) for other in variants(value[0]))
    else:
        array = np.asarray(value)
        yield from (
            array.astype(dtype) for dtype in (np.float64, np.float16, np.int32, np.uint8, bool, object)
        )
        yield from (array.tolist(), array + 3, array - 3, array[None], array * np.nan)


@pytest.mark.parametrize("name", FIXED)
def test_fixed_shapes_get_the_verdict_of_gymnasium(name):
    space, verdicts = FIXED[name], set()
    for value in [*variants(sample(space, np.random.default_rng(0))), *ODDITIES]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                expected = bool(space.contains(value))
            except Exception:
                expected = False
        assert contains(space, value) is expected
        verdicts.add(expected)
        if not expected:
            with pytest.raises(SpaceError):
                validate(space, value)
    assert verdicts == {True, False}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPACES)
def test_contains_never_raises_or_warns_and_validate_agrees(name):
    for value in ODDITIES:
        try:
            validate(SPACES[name], value)
            valid = True
        except SpaceError:
            valid = False
        assert contains(SPACES[name], value) is valid


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_a_list_may_be_a_list_a_tuple_or_an_array(form, stack):
    space = BoundedSequence(Discrete(3), 2, stack)
    assert [contains(space, form(items)) for items in ([], [0, 2], [0, 3], [0, 1, 2])] == [
        True,
        True,
        False,
        False,
    ]


def test_validate_lists_every_fault():
    good = {"pos": np.zeros(2, np.float32), "hp": 0.5, "kind": 1}
    value = [good | {"pos": np.zeros(2), "kind": 9}, good, {"hp": np.float32("nan"), "kind": 0}]
    with pytest.raises(SpaceError) as error:
        validate(BoundedSequence(ENTITY, 2), value)
    assert [(m.path, m.what) for m in error.value.mismatches] == [
        ("", "length"),
        ("[0]['kind']", "bounds"),
        ("[0]['pos']", "dtype"),
        ("[2]", "keys"),
        ("[2]['hp']", "bounds"),
    ]


def test_a_space_that_changes_is_judged_as_it_is_now():
    space = Dict(a=Discrete(2))
    assert not contains(space, {"a": 5})
    space["a"] = Discrete(9)
    assert contains(space, {"a": 5})


A, B = Discrete(2), Discrete(3)


@pytest.mark.parametrize(
    ("one", "other", "path", "what"),
    [
        (Dict(x=A), Dict(x=Box(0, 1)), "['x']", "type"),
        (Dict(x=A), Dict(x=A, y=A), "", "keys"),
        (Tuple([Dict([("x", A), ("y", A)])]), Tuple([Dict([("y", A), ("x", A)])]), "[0]", "key order"),
        (Box(0, 1, (2,)), Box(0, 1, (3,)), "", "shape"),
        (Box(0, 1, (2,)), Box(0, 1, (2,), np.float64), "", "dtype"),
        (Box(0, 1, (2,)), Box(np.float32([0, 1e-9]), 1), "", "bounds"),
        (Sequence(A), Sequence(Discrete(2, start=1)), "[*]", "bounds"),
        (MultiDiscrete([2, 3]), MultiDiscrete([2, 4]), "", "bounds"),
        (Tuple([A]), Tuple([A, A]), "", "length"),
        (BoundedSequence(A, 2), BoundedSequence(A, 3), "", "length"),
        (Sequence(A), Sequence(A, stack=True), "", "stack"),
        (Text(2), Text(3), "", "length"),
        (Text(2, charset="ab"), Text(2, charset="ac"), "", "charset"),
        (Graph(A, A), Graph(A, B), ".edges[*]", "bounds"),
        (Graph(A, A), Graph(A, None), "", "edges"),
    ],
)
def test_diff_names_the_one_difference(one, other, path, what):
    (mismatch,), (reverse,) = diff(one, other), diff(other, one)
    assert (mismatch.path, mismatch.what) == (reverse.path, reverse.what) == (path, what)
    assert mismatch.expected != mismatch.found


@pytest.mark.parametrize("stack", [False, True])
def test_a_bounded_sequence_samples_every_length_and_repeats_when_seeded(stack):
    space = BoundedSequence(Discrete(5), 3, stack)
    runs = []
    for _ in range(2):
        space.seed(1)
        runs.append([list(space.sample()) for _ in range(40)])
    assert runs[0] == runs[1]
    assert {len(items) for items in runs[0]} == {0, 1, 2, 3}
    assert len(space.sample(mask=(2, None))) == 2
    assert space == BoundedSequence(Discrete(5), 3, stack) != BoundedSequence(Discrete(5), 4, stack)
