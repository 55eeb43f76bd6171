import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rl_bridges import BoundedSequence, diff
from rl_bridges.wrappers import SortKeys


def ordered(**parts):
    """Gymnasium sorts the keys of a plain dict, but keeps those of a list of pairs."""
    return spaces.Dict(list(parts.items()))


def box(value):
    return spaces.Box(value, value + 1, (1,))


class Sampling(gym.Env):
    def __init__(self, space, action_space=None):
        self.observation_space = space
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.last = self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        self.final = self.observation_space.sample()
        return self.reset()[0], 0.0, True, False, {"final_observation": self.final, "other": 1}


def nested(first, second):
    inner = {"a": box(0), "b": box(10)}
    outer = {"a": ordered(**{key: inner[key] for key in (first, second)}), "b": box(20)}
    return ordered(**{key: outer[key] for key in (first, second)})


def test_envs_with_different_key_orders_flatten_alike():
    def layout(env):
        return np.floor(spaces.flatten(env.observation_space, env.reset()[0])).tolist()

    assert layout(Sampling(nested("b", "a"))) == [20, 10, 0]
    assert layout(SortKeys(Sampling(nested("b", "a")))) == [0, 10, 20]
    assert layout(SortKeys(Sampling(nested("a", "b")))) == [0, 10, 20]


CONTAINERS = {
    "Tuple": lambda inner: spaces.Tuple([spaces.Discrete(2), inner]),
    "Sequence": spaces.Sequence,
    "stacked Sequence": lambda inner: spaces.Sequence(inner, stack=True),
    "BoundedSequence": lambda inner: BoundedSequence(inner, 3),
}
if hasattr(spaces, "OneOf"):
    CONTAINERS["OneOf"] = lambda inner: spaces.OneOf([inner, spaces.Discrete(2)])


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_dicts_inside_other_spaces_are_sorted_and_the_original_is_kept(container):
    original = container(nested("b", "a"))
    env = SortKeys(Sampling(original))
    assert diff(container(nested("a", "b")), env.observation_space) == []
    assert diff(container(nested("b", "a")), original) == []


def test_observations_and_final_observations_are_sorted_and_keep_their_values():
    inner = Sampling(spaces.Tuple([nested("b", "a")]))
    env = SortKeys(inner)
    env.reset()
    obs, _, _, _, info = env.step(0)
    for (found,), (expected,) in ((obs, inner.last), (info["final_observation"], inner.final)):
        assert list(found) == list(found["a"]) == ["a", "b"]
        assert found["a"]["b"] == expected["a"]["b"]
    assert info["other"] == 1


def test_the_action_space_is_sorted():
    env = SortKeys(Sampling(box(0), action_space=nested("b", "a")))
    assert diff(nested("a", "b"), env.action_space) == []


def test_keys_of_mixed_types_get_one_order():
    pairs = [(1, box(0)), ("a", box(1))]
    forward, backward = (SortKeys(Sampling(spaces.Dict(order))) for order in (pairs, pairs[::-1]))
    assert list(forward.observation_space.spaces) == list(backward.observation_space.spaces)
    assert list(forward.reset()[0]) == list(backward.reset()[0])
