"""Holds every use of Tianshou's private API, to be read for a new release."""

import copy
import functools
import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import tianshou
import torch
from tianshou.algorithm import Algorithm
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.data import (
    Batch,
    CachedReplayBuffer,
    Collector,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
    VectorReplayBuffer,
)
from tianshou.data import collector as stock_collector
from tianshou.highlevel.env import EnvFactory

from rl_bridges.nn import stepping


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"Tianshou {tianshou.__version__} has changed {what}. Use Tianshou's own Collector, upgrade "
        'rl-bridges, or install a Tianshou that it knows: pip install "tianshou==2.1.0"'
    )


def is_known_release() -> bool:
    return tianshou.__version__.startswith(("2.0.", "2.1."))


def check_collector_class(cls: type) -> None:
    for name in ("_collect", "_compute_action_policy_hidden", "_reset_hidden_state_based_on_type"):
        if getattr(cls, name, None) is not getattr(Collector, name, None):
            raise TypeError(
                f"{cls.__name__} overrides {name}, which BatchedCollector never calls. "
                "Move that logic into the policy or a hook, or derive from Tianshou's Collector."
            )
