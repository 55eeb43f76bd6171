"""Compares actions and scores. It needs only the core."""

import numpy as np
from gymnasium import spaces


def leaves_of(action):
    if isinstance(action, dict):
        return [leaf for key in sorted(action) for leaf in [key, *leaves_of(action[key])]]
    if isinstance(action, tuple | list):
        return [type(action).__name__, *(leaf for part in action for leaf in leaves_of(part))]
    return [action]


def assert_same_actions(found, expected, tolerance=2e-4):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        for own, others in zip(leaves_of(one), leaves_of(other), strict=True):
            own, others = np.asarray(own), np.asarray(others)
            assert (own.shape, own.dtype.kind) == (others.shape, others.dtype.kind)
            if own.dtype.kind == "f":
                np.testing.assert_allclose(own, others, rtol=2e-4, atol=tolerance)
            else:
                np.testing.assert_array_equal(own, others)


def assert_serves(exported, observations, expected, infos=None):
    """In one batch, and alone."""
    assert_same_actions(exported.batch(observations, infos), expected)
    alone = [
        exported(obs, info) for obs, info in zip(observations, infos or [None] * len(expected), strict=True)
    ]
    assert_same_actions(alone, expected)


def assert_same_scores(found, expected):
    for own, others in zip(leaves_of(tuple(found)), leaves_of(tuple(expected)), strict=True):
        if isinstance(own, np.ndarray | float):
            assert np.shape(own) == np.shape(others)
            np.testing.assert_allclose(own, others, rtol=1e-3, atol=1e-3)
        else:
            assert own == others


def chosen_with(probabilities, action, space):
    """Yields for each choice of an action its probabilities, and the number of what was chosen."""
    if probabilities is None:
        return
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            yield from chosen_with(probabilities[key], action[key], space[key])
    elif item := getattr(space, "feature_space", None) or getattr(space, "child_space", None):
        for row, own in enumerate(action):
            yield from chosen_with(_row_of(probabilities, row), own, item)
    else:
        first = np.ravel(getattr(space, "start", getattr(space, "low", 0)))
        numbers = np.ravel(action).astype(int) - (first if len(first) == np.size(action) else first[0])
        each = probabilities if isinstance(probabilities, list) else [probabilities]
        each = [one[row] for row in range(len(each[0])) for one in each] if each[0].ndim == 2 else each
        yield from zip(each, numbers.tolist(), strict=True)


def _row_of(probabilities, row):
    if isinstance(probabilities, dict):
        return {key: _row_of(part, row) for key, part in probabilities.items()}
    if isinstance(probabilities, list | tuple):
        return type(probabilities)(_row_of(part, row) for part in probabilities)
    return None if probabilities is None else probabilities[row]


def assert_samples_follow_the_scores(policy, space, obs, info=None, count=300):
    """`policy` explores. Returns its samples."""
    policy.reset()
    probabilities = policy.scores(obs, info).probabilities
    samples = policy.batch([obs] * count, [info] * count)
    policy.reset()
    for choice in zip(*(chosen_with(probabilities, one, space) for one in samples), strict=True):
        chances, numbers = choice[0][0], [number for _, number in choice]
        if chances.any():  # otherwise nothing is legal
            assert abs(chances.sum() - 1) < 1e-4 and chances[numbers].all()
            gaps = np.abs(np.bincount(numbers, minlength=len(chances)) / count - chances)
            assert (gaps < 5 * np.sqrt(chances * np.abs(1 - chances) / count) + 3 / count).all()
    return samples


def assert_scores_alike(exported, served, space, observations, infos=None):
    """The export scores as the live policy does, and samples by those scores."""
    for policy in exported, served:
        policy.reset()
    for obs, info in zip(observations[:4], infos or [None] * 4, strict=False):
        assert_same_scores(exported.scores(obs, info), served.scores(obs, info))
        assert_samples_follow_the_scores(exported.fresh_copy(seed=0), space, obs, info, count=100)
