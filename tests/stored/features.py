"""The runs of `make_features.py`: the command, packed lists, dependent choices, games and memory."""

import tree

from rl_bridges.roles import IndexOf
from tests.dependent.dispatch import KEYWORDS
from tests.stored.contents import SIZES

FRAMEWORKS = ["rllib", "tianshou"]
DEPENDENT = {**KEYWORDS, "layout": "packed", "encoder_kwargs": SIZES}
JOBS = {"action_roles": IndexOf("jobs"), "encoder_kwargs": SIZES}
_PPO, _REPLAY = ["minibatch_size=32"], ["minibatch_size=16", "warmup_steps=32", "buffer_size=256"]

RUNS = {
    "packed": ("examples.dispatch:Dispatch", "ppo", f"{__name__}:JOBS", _PPO),
    "dependent": ("tests.dependent.dispatch:Dispatch", "ppo", f"{__name__}:DEPENDENT", _PPO),
    "game": ("TicTacToe-v1", "ppo", None, _PPO),
    "dqn": ("tests.training.envs:Cue", "dqn", "tests.training.envs:SPACES", _REPLAY),
    "sac": ("envpool:Pendulum-v1", "sac", None, _REPLAY),
}
"""By name: the command's target, algorithm, spaces and settings."""


def answers(policy, steps):
    """Gives the scores and the action for each (obs, info, reward) of an episode."""
    policy.reset()
    return tree.flatten([(tuple(policy.scores(*step)), policy(*step)) for step in steps])
