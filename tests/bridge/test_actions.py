"""Whatever a network may choose reaches the env inside its space."""

import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

from rl_bridges import Codec, SpaceError, validate
from rl_bridges.bridge.acting.action_map import ActionMap, scaling
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.spec import Spec
from rl_bridges.spaces.actions import ActionDecoder
from tests.spaces.catalogue import FIXED, stack
from tests.spaces.oracle import assert_same

ACTIONS = FIXED | {
    "half float": Box(1, 2, (2,), np.float16),
    "open end": Box(0, np.inf, (2,)),
    "small choices": MultiDiscrete([2, 3], dtype=np.int8),
    "nested": Dict(turn=Discrete(3, start=-1), pair=Tuple([Box(5, 6, ()), Discrete(2)])),
}


@pytest.mark.parametrize("as_vectors", [False, True])
@pytest.mark.parametrize("name", ACTIONS)
def test_each_member_of_the_offered_space_is_an_action_alone_and_in_a_batch(name, as_vectors):
    actions = pickle.loads(pickle.dumps(ActionMap(ACTIONS[name], as_vectors=as_vectors)))
    actions.space.seed(0)
    chosen = [actions.space.sample() for _ in range(20)]
    alone = [actions(one) for one in chosen]
    for action in alone:
        validate(ACTIONS[name], action)
    bridge = Bridge(Spec(Codec(Discrete(1)), True, actions))
    np.testing.assert_equal(bridge.act(stack(actions.space, chosen)), alone)
    np.testing.assert_equal(bridge.act_stacked(stack(actions.space, chosen)), stack(ACTIONS[name], alone))


def test_the_values():
    assert [ActionMap(Discrete(3, start=-1))(choice) for choice in range(3)] == [-1, 0, 1]
    assert_same(ActionMap(Box(0, 1, ()))(np.float32([0.5])), np.array(0.5, np.float32))
    assert ActionMap(Box(0, np.inf, (2,)))(np.float32([-3, 3])).tolist() == [0, 3]
    grid = ActionMap(Box(np.array([[1, 5]]), np.array([[3, 6]]), dtype=np.int32), as_vectors=True)
    assert (grid.space, grid([2, 0]).tolist()) == (MultiDiscrete([3, 2]), [[3, 5]])
    listed = ActionMap(None, ActionDecoder(Codec(Sequence(Box(0, np.inf, ())), 2)))
    assert listed({"mask": np.int8([1, 0]), "values": np.float32([-1, 4])}) == (0,)


@pytest.mark.parametrize("action", [-1, 3, 0.5, np.nan])
def test_an_action_for_the_envs_own_space_is_not_shifted_out_of_it(action):
    with pytest.raises(SpaceError, match=r"expected a member of Discrete\(3\)"):
        ActionMap(Discrete(3, start=-1))(action)


@pytest.mark.parametrize("normalize", [True, False])
def test_scaling_has_the_bits_of_rllibs(normalize):
    space = Dict(a=Box(-2, 5, (3,)), b=Tuple([Box(0, np.inf, (3,)), Box(1, 9, (3,), np.int32)]))
    numbers = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    actions = {"a": numbers, "b": (numbers, numbers.astype(np.int32))}
    expected = (unsquash_action if normalize else clip_action)(actions, get_base_struct_from_space(space))
    assert_same(scaling(space, normalize, True)(actions), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("clip", [False, True])
def test_the_largest_float_is_an_open_end(dtype, clip):
    top = np.finfo(dtype).max
    space = Box(np.array([-top, 0], dtype), np.array([top, top], dtype), dtype=dtype)
    bridge = Bridge(Spec(Codec(Discrete(1)), True, ActionMap(space, clip=clip), scale_actions=True))
    assert not bridge.actions.space.bounded_above.any()
    assert bridge.act_stacked(np.float32([[-3, -3], [0.5, 7]])).tolist() == [[-3, 0], [0.5, 7]]
    assert scaling(space, True, False)(np.float32([-3, -3])).tolist() == [-3, 0]
