"""Compares actions. It needs only the core."""

import numpy as np


def leaves_of(action):
    if isinstance(action, dict):
        return [leaf for key in sorted(action) for leaf in [key, *leaves_of(action[key])]]
    if isinstance(action, tuple | list):
        return [type(action).__name__, *(leaf for part in action for leaf in leaves_of(part))]
    return [action]


def assert_same_actions(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        for own, others in zip(leaves_of(one), leaves_of(other), strict=True):
            own, others = np.asarray(own), np.asarray(others)
            assert (own.shape, own.dtype.kind) == (others.shape, others.dtype.kind)
            if own.dtype.kind == "f":
                np.testing.assert_allclose(own, others, rtol=2e-4, atol=2e-4)
            else:
                np.testing.assert_array_equal(own, others)


def assert_serves(exported, observations, expected, infos=None):
    """In one batch, and alone."""
    assert_same_actions(exported.batch(observations, infos), expected)
    alone = [
        exported(obs, info) for obs, info in zip(observations, infos or [None] * len(expected), strict=True)
    ]
    assert_same_actions(alone, expected)
