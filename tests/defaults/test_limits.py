"""What cannot be honoured is refused at once, by name."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tianshou.algorithm import PPO

import rllib_ext
from rl_bridges import SpaceError
from tests.defaults.support import Scripted, scripted_envs
from tests.rllib_ext.spaces.support import small
from tianshou_ext import make_algorithm

HUGE = {
    "integers": ({"actions": Box(0, 65535, (1000,), np.int32)}, None, "65,536,000"),
    "one choice": ({"actions": Discrete(10**9)}, None, "1,000,000,000"),
    "one choice with a mask": ({"actions": Discrete(10**9)}, "info.open", "1,000,000,000"),
    "uneven": ({"actions": MultiDiscrete([2] * 50_000 + [50_000])}, None, "2,500,050,000"),
    "joint": (
        {"actions": MultiDiscrete([10] * 7), "observations": Dict(open=MultiBinary([10] * 7))},
        "obs.open",
        "10,000,000",
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_too_many_logits_are_refused(name):
    config, mask, count = HUGE[name]
    with pytest.raises(SpaceError, match=f"needs {count} logits, and the limit is"):
        make_algorithm(PPO, scripted_envs(config, action_mask=mask))
    with pytest.raises(SpaceError, match=f"needs {count} logits, and the limit is"):
        rllib_ext.use_spaces(small(env=Scripted, **config), action_mask=mask).build_algo()
