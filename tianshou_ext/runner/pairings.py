"""Refuses pairs of an algorithm, envs and a buffer that would fail later, or learn the wrong thing."""

from itertools import takewhile
from typing import Any

import torch
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import HERReplayBuffer, HERReplayBufferManager, ReplayBuffer
from tianshou.env import VectorEnvNormObs
from tianshou.utils.net.common import Net, Recurrent
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic

from rl_bridges import SpaceError
from rl_bridges.bridge.spec import WRAPPER, spec_of
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.sequence import ListNode
from tianshou_ext._sub_envs import is_vector_env, known_observation_space, layers
from tianshou_ext.module.exploring import ExploringQPolicy
from tianshou_ext.module.net import SpaceNet, state_was_dropped
from tianshou_ext.spaces.bridge import needs_rectangles
from tianshou_ext.spaces.venv import SpacesVectorEnv

_READ_NUMBERS = Net, Recurrent, ContinuousCritic, VectorEnvNormObs


def check_pairing(algorithm: Any, env: Any, buffer: ReplayBuffer) -> None:
    _check_goals_are_visible(env, buffer)
    _check_policy(getattr(algorithm, "policy", algorithm), env)
    for layer in layers(env):
        if isinstance(layer, SpacesVectorEnv) and layer.bridge.packing:
            _check_readers(algorithm, env, layer.bridge.spec)


def _check_readers(algorithm: Any, env: Any, spec: Any) -> None:
    """Refuses packed observations to the parts of Tianshou's that would take them for numbers."""
    wrappers = takewhile(lambda layer: not isinstance(layer, SpacesVectorEnv), layers(env))
    for part in (*wrappers, *(algorithm.modules() if isinstance(algorithm, torch.nn.Module) else ())):
        needs_a_mask = isinstance(part, DiscreteQLearningPolicy) and not isinstance(part, ExploringQPolicy)
        if isinstance(part, _READ_NUMBERS) or (needs_a_mask and spec.packed_plan.is_ragged):
            raise SpaceError(needs_rectangles(type(part).__name__, spec))


def _check_goals_are_visible(env: Any, buffer: ReplayBuffer) -> None:
    if isinstance(buffer, HERReplayBuffer | HERReplayBufferManager) and any(
        isinstance(layer, SpacesVectorEnv) and (layer.bridge.spec.flat or layer.bridge.packing)
        for layer in layers(env)
    ):
        raise ValueError('A HER buffer finds the goals by their keys. Pass layout="padded" to use_spaces.')


def _check_policy(policy: Any, env: Any) -> None:
    actor = getattr(policy, "actor", None)
    net = actor.preprocess if type(actor) is ContinuousActorProbabilistic else None
    if isinstance(net, SpaceNet) and net.stack_num > 1:
        raise state_was_dropped()
    if isinstance(policy, DiscreteQLearningPolicy):
        space = known_observation_space(env) if is_vector_env(env) else env.observation_space
        spec = spec_of(space, WRAPPER)
        if spec and not spec.flat and isinstance(innermost(root_of(spec.codec)), ListNode):
            raise SpaceError(
                "Tianshou's Q-learning policies would read the mask of this padded list as a mask of legal "
                "actions. Use tianshou_ext.use_spaces, not PadObservation."
            )
