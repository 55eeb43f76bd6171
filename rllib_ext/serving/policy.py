"""Serves a checkpoint's policy, from raw observations to the env's actions."""

import dataclasses
from typing import Any

import torch
from gymnasium import Space, spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.spec import spec_of
from rl_bridges.nn.weights import require_finite_weights
from rl_bridges.spaces.bounds import MaxLen
from rllib_ext.module.served import ModulePolicy
from rllib_ext.serving.checkpoints import opened
from rllib_ext.serving.saved_bridge import saved_bridge

_NOT_ENCODED = "Its observations were not encoded by use_spaces, PadObservations or FlattenObservations."


def get_codec(algorithm_or_checkpoint: Any, module_id: str | None = None) -> Codec:
    """Gives the codec of a module's observations, for a network or a conversion of your own.

    Args:
        algorithm_or_checkpoint: An Algorithm, a checkpoint or its path, or a module's observation space.
        module_id: Which module, if there are several.
    """
    if isinstance(algorithm_or_checkpoint, Space):
        if spec := spec_of(algorithm_or_checkpoint):
            return spec.codec
        raise ValueError(f"This space has no codec. {_NOT_ENCODED}")
    if isinstance(algorithm_or_checkpoint, Algorithm):
        algorithm = algorithm_or_checkpoint
        by_module = algorithm.learner_group.foreach_learner(_observation_spaces).result_or_errors[0].get()
        module_id = _chosen(module_id, list(by_module))
        module_space = by_module[module_id]
        env_space = (algorithm.spaces or {}).get(INPUT_ENV_SINGLE_SPACES, [None])[0]
    else:
        with opened(algorithm_or_checkpoint) as saved:
            module_id = _chosen(module_id, saved.module_ids())
            module_space, env_space = saved.observation_space(module_id), saved.env_observation_space()
    # A connector of the user's may have changed the space after the env encoded it.
    agent_space = env_space.get(module_id) if isinstance(env_space, spaces.Dict) else None
    for spec in filter(None, map(spec_of, (module_space, env_space, agent_space))):
        return spec.codec
    raise ValueError(f"Module {module_id!r} has no codec. {_NOT_ENCODED}")


def load_policy(
    checkpoint: Any,
    module_id: str | None = None,
    *,
    agent_id: Any = None,
    explore: bool = False,
    seed: int | None = None,
    max_len: MaxLen = None,
) -> ModulePolicy:
    """Gives a function from a raw observation to the env's action. It needs no Ray cluster and no env.

    It converts, encodes, normalises and maps actions as training did.

    Args:
        checkpoint: What `algorithm.save()` or `save_to_path()` returned, or its path.
        module_id: Which module, if there are several.
        agent_id: Whose raw spaces, if the module's agents differ in those. It defaults to `module_id`.
        explore: Act as training did when it was saved, with DQN's epsilon of that time, and not greedily.
        seed: That of the samples. With None, they come from torch's own generator.
        max_len: Higher bounds for lists than in training. Actions and masks that follow a list grow with it.
    """
    with opened(checkpoint) as saved:
        module_id = _chosen(module_id, saved.module_ids())
        require_finite_weights(module := saved.module(module_id))
        bridge = saved_bridge(saved, module, module_id, agent_id, max_len)
        steps = saved.steps_sampled()
    module = module if max_len is None else _rebuilt_for(module, bridge)
    return ModulePolicy(module, bridge, steps, explore, seed)


def _rebuilt_for(module: RLModule, bridge: Any) -> RLModule:
    space = bridge.spec.space()
    space = bridge.spec.noting(bridge.normalizer.output_space(space)) if bridge.normalizer else space
    spec = RLModuleSpec.from_module(module)
    with torch.random.fork_rng(devices=[]):
        rebuilt = dataclasses.replace(
            spec, observation_space=space, action_space=bridge.actions.space
        ).build()
    try:
        rebuilt.load_state_dict(module.state_dict())
    except (RuntimeError, SpaceError) as error:
        raise SpaceError(
            "This module's weights depend on the bounds of training, so it cannot take max_len. Those of our "
            "encoders do not."
        ) from error
    return rebuilt


def _observation_spaces(learner: Any) -> dict[str, Any]:
    return {module_id: module.unwrapped().observation_space for module_id, module in learner.module.items()}


def _chosen(module_id: str | None, module_ids: list[str]) -> str:
    if module_id is None:
        module_id = module_ids[0] if len(module_ids) == 1 else DEFAULT_MODULE_ID
    if module_id not in module_ids:
        raise ValueError(f"Pass module_id, one of {sorted(module_ids)}")
    return module_id
