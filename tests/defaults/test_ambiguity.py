"""A mask or a pointer that could mean two things is refused, and each meaning can be had."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from tianshou.algorithm import PPO

import rllib_ext
from rl_bridges import BoundedSequence, SpaceError
from rl_bridges.roles import IndexOf
from tests.defaults.support import SMALL, Scripted, received_by, received_in, scripted_envs
from tests.rllib_ext.spaces.support import built, small
from tianshou_ext import BatchedCollector, make_algorithm


def in_tianshou(config, **keywords):
    envs = scripted_envs(config, **keywords)
    BatchedCollector(make_algorithm(PPO, envs, **SMALL), envs).collect(n_step=200, reset_before_collect=True)
    return received_in(envs)


def in_rllib(config, **keywords):
    with built(rllib_ext.use_spaces(small(env=Scripted, **config), **keywords)) as algorithm:
        algorithm.env_runner.sample(num_timesteps=200)
        return received_by(algorithm)


@pytest.fixture(params=[in_tianshou, in_rllib])
def play(request, local_ray):
    return request.param


GRID = np.int8([[0, 1, 0, 0, 0], [1, 0, 0, 0, 1]])
TWO_CHOICES = {
    "obs": {"observations": Dict(open=MultiBinary((2, 5))), "observe": lambda _: {"open": GRID}},
    "info": {"info": lambda _: {"open": GRID}},
}


@pytest.mark.parametrize("kind", TWO_CHOICES)
def test_a_mask_that_may_be_joint_or_rows_must_say_which(play, kind):
    config = TWO_CHOICES[kind] | {"actions": MultiDiscrete([2, 5])}
    with pytest.raises(SpaceError, match=f'ambiguous.*action_mask="{kind}.open:joint".*"{kind}.open:rows"'):
        play(config, action_mask=f"{kind}.open")
    assert set(map(tuple, play(config, action_mask=f"{kind}.open:rows"))) == {(1, 0), (1, 4)}
    assert set(map(tuple, play(config, action_mask=f"{kind}.open:joint"))) == {(0, 1), (1, 0), (1, 4)}


LOT = Dict(open=Discrete(2), price=Box(0, 1, ()))


def market(count, actions, lots=None):
    shown = {"lots": [{"open": int(i in (1, 2)), "price": 0.5} for i in range(count)]}
    return {"observations": Dict(lots=lots or Sequence(LOT)), "actions": actions, "observe": lambda _: shown}


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        (market(3, Discrete(512)), {"max_len": 16}),
        (market(3, Discrete(8)), {"max_len": 4}),
        (market(6, Discrete(6)), {"max_len": 4, "overflow": "truncate", "action_mask": "obs.lots.*.open"}),
    ],
)
def test_values_that_may_name_unseen_items_are_refused(play, config, keywords):
    with pytest.raises(SpaceError, match=r"values behind the list's .* raise max_len .*BoundedSequence"):
        play(config, action_roles=IndexOf("lots"), **keywords)


@pytest.mark.parametrize(("count", "overflow"), [(3, "error"), (6, "truncate")])
def test_items_beyond_the_slots_are_never_chosen_and_the_choices_behind_them_are(play, count, overflow):
    keywords = {"max_len": {"lots": 4}, "overflow": overflow, "action_mask": "obs.lots.*.open"}
    config = market(count, Discrete(21), BoundedSequence(LOT, 20))
    assert set(play(config, action_roles=IndexOf("lots"), **keywords)) == {1, 2, 20}


def test_a_choice_or_two_behind_the_slots_stay_ordinary(play):
    assert set(play(market(2, Discrete(6)), max_len=4, action_roles=IndexOf("lots"))) == {0, 1, 4, 5}
