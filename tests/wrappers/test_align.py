import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rl_bridges import SpaceError, diff
from rl_bridges.wrappers import AlignObservation


def image(*shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype)


class Showing(gym.Env):
    """Returns `.value`, as the observation and as the final observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value=None):
        self.observation_space = space
        space.seed(0)
        self.value = space.sample() if value is None else value

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        return self.value, 0.0, True, False, {"final_observation": self.value, "final_obs": self.value}


@pytest.mark.parametrize(("height", "width", "channels"), [(6, 8, 3), (8, 6, 1), (7, 7, 4), (3, 3, 8)])
def test_each_pixel_moves_between_channels_last_and_channels_first(height, width, channels):
    last, first = image(height, width, channels), image(channels, height, width)
    env = Showing(last)
    obs = AlignObservation(env, first).reset()[0]
    for y, x, c in np.ndindex(height, width, channels):
        assert obs[c, y, x] == env.value[y, x, c]
    assert obs.flags.c_contiguous
    np.testing.assert_array_equal(AlignObservation(Showing(first, obs), last).reset()[0], env.value)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_any_order_of_distinct_sizes_is_found(order):
    env = Showing(image(2, 3, 4, 5))
    expected = env.value.transpose(order)
    np.testing.assert_array_equal(AlignObservation(env, image(*expected.shape)).reset()[0], expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ((3, 8, 3), (3, 3, 8)),
        ((8, 3, 3), (3, 8, 3)),
        ((3, 8, 8, 3), (3, 3, 8, 8)),
        ((4, 4, 4, 3), (3, 4, 4, 4)),
    ],
)
def test_an_ambiguous_layout_is_refused(source, target):
    with pytest.raises(SpaceError, match=r"ambiguous.*axes="):
        AlignObservation(Showing(image(*source)), image(*target))


def test_axes_settle_an_ambiguous_layout():
    env = Showing(image(3, 8, 3))
    obs = AlignObservation(env, image(3, 3, 8), axes=(2, 0, 1)).reset()[0]
    np.testing.assert_array_equal(obs, np.moveaxis(env.value, -1, 0))

    env = Showing(spaces.Dict(arm=spaces.Dict(cam=image(3, 3, 3))))
    obs = AlignObservation(env, env.observation_space, axes={"arm.cam": (2, 0, 1)}).reset()[0]
    np.testing.assert_array_equal(obs["arm"]["cam"], np.moveaxis(env.value["arm"]["cam"], -1, 0))


@pytest.mark.parametrize(
    ("axes", "message"),
    [((0, 1, 2), "does not make"), ((2, 0), "does not make"), ({"cam": (2, 0, 1)}, "no Box")],
)
def test_wrong_axes_are_refused(axes, message):
    with pytest.raises(SpaceError, match=message):
        AlignObservation(Showing(image(6, 8, 3)), image(3, 6, 8), axes=axes)


def test_key_order_dtypes_and_final_observations_follow_the_target():
    def space(keys, cam, dtype):
        parts = {"cam": cam, "pair": spaces.Tuple([spaces.Box(-1, 1, (2,), dtype), spaces.Discrete(3)])}
        return spaces.Dict([(key, parts[key]) for key in keys])

    target = space(["pair", "cam"], image(3, 6, 8, dtype=np.float32), np.float32)
    inner = Showing(space(["cam", "pair"], image(6, 8, 3), np.float64))
    env = pickle.loads(pickle.dumps(AlignObservation(inner, target)))
    assert diff(target, env.observation_space) == []
    obs, _, _, _, info = env.step(0)
    for value in (obs, info["final_observation"], info["final_obs"]):
        assert list(value) == ["pair", "cam"]
        assert target.contains(value)
        assert value["cam"].dtype == np.float32
        np.testing.assert_array_equal(value["cam"], np.moveaxis(inner.value["cam"], -1, 0))
        np.testing.assert_array_equal(value["pair"][0], inner.value["pair"][0].astype(np.float32))
        assert value["pair"][1] == inner.value["pair"][1]


def test_the_result_is_not_the_envs_buffer():
    env = Showing(image(6, 8, 3))
    assert not np.shares_memory(AlignObservation(env, image(6, 8, 3)).reset()[0], env.value)


def test_every_part_that_cannot_be_aligned_is_listed():
    source = spaces.Dict(cam=image(6, 8, 3), scaled=image(2), n=spaces.Discrete(3), extra=image(1))
    target = spaces.Dict(cam=image(3, 12, 4), scaled=spaces.Box(0, 1, (2,)), n=spaces.Discrete(4))
    with pytest.raises(SpaceError) as caught:
        AlignObservation(Showing(source), target)
    found = {(mismatch.path, mismatch.what) for mismatch in caught.value.mismatches}
    assert found == {("", "keys"), ("['cam']", "shape"), ("['scaled']", "bounds"), ("['n']", "bounds")}


@pytest.mark.parametrize(
    ("value", "target", "message"),
    [
        ([0.5], image(1), "uint8 holds, found 0.5"),
        ([256.0], image(1), "uint8 holds, found 256"),
        ([np.nan], image(1), "uint8 holds, found nan"),
        ([-1], image(1), "uint8 holds, found -1"),
        ([1e300], spaces.Box(-np.inf, np.inf, (1,)), "float32 holds"),
        ([2**24 + 1], spaces.Box(-np.inf, np.inf, (1,)), "float32 holds"),
        ([2.0], spaces.Box(0, 1, (1,)), "bounds"),
        ([1.0, 1.0], image(1), r"shape \(1,\), found \(2,\)"),
    ],
)
def test_a_value_that_would_change_is_refused_and_the_env_goes_on(value, target, message):
    inner = Showing(spaces.Dict(x=spaces.Box(-np.inf, np.inf, (1,), np.float64)), {"x": np.array(value)})
    env = AlignObservation(inner, spaces.Dict(x=target))
    with pytest.raises(SpaceError, match=rf"obs\['x'\].*{message}"):
        env.reset()
    inner.value = {"x": np.ones(1)}
    assert env.reset()[0]["x"].tolist() == [1]


def test_the_target_must_be_a_space():
    with pytest.raises(TypeError, match="target_space must be"):
        AlignObservation(Showing(image(2)), (2,))
