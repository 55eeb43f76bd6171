"""Holds every use of RLlib's private API, to be read for a new Ray. This file has configs and algorithms."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ray._private import ray_constants
from ray.rllib.core.models import configs
from ray.tune.registry import ENV_CREATOR, _global_registry

from rllib_ext._versions import ray_advice

# Attributes of AlgorithmConfig that can be set through its methods, but not read.
CONNECTOR_FACTORY = "_env_to_module_connector"
MODEL_CONFIG = "_model_config"
MODULE_SPEC = "_rl_module_spec"
LEARNER_CLASS = "_learner_class"

# In older releases, SAC's critic appends the action to the observation, which must then be a vector.
SAC_NEEDS_A_VECTOR = not hasattr(configs, "MultiStreamEncoderConfig")


def seed_replay_buffer(*, algorithm: Any, **_: Any) -> None:
    """Seeds the replay buffer's generator, which RLlib does not. It is an `on_algorithm_init` callback."""
    buffer: Any = getattr(algorithm, "local_replay_buffer", None)
    if algorithm.config.seed is not None and isinstance(getattr(buffer, "rng", None), np.random.Generator):
        buffer.rng = np.random.default_rng(algorithm.config.seed)


def require_known_config(config: Any) -> None:
    for name in (CONNECTOR_FACTORY, MODEL_CONFIG, MODULE_SPEC, LEARNER_CLASS):
        if name not in vars(config):
            raise RuntimeError(f"This Ray has changed AlgorithmConfig.{name}. {ray_advice()}")


def model_config_of(catalog: Any) -> dict[str, Any]:
    return catalog._model_config_dict


def is_frozen(config: Any) -> bool:
    return bool(vars(config).get("_is_frozen"))


def takes_only_vectors(config: Any) -> bool:
    """CQL and TQC read the shape of their observations, which a dict has not."""
    names = {"SACConfig"} if SAC_NEEDS_A_VECTOR else {"CQLConfig", "TQCConfig"}
    return any(cls.__name__ in names for cls in type(config).__mro__)


def registered_env_creator(name: str) -> Callable[[Any], Any] | None:
    return _global_registry.get(ENV_CREATOR, name) if _global_registry.contains(ENV_CREATOR, name) else None


def syncs_after_each_iteration(config: Any) -> bool:
    """APPO and IMPALA merge their runners' states only when they happen to send out new weights."""
    return not config._dont_auto_sync_env_runner_states


def leaves_observations_to_rllib(config: Any) -> bool:
    """Tells whether no connector, module or catalog of the user's can read them first."""
    spec = vars(config).get(MODULE_SPEC)
    has_own_module = spec is not None and any(
        getattr(spec, name, None) for name in ("module_class", "catalog_class", "observation_space")
    )
    if has_own_module or config.observation_space or vars(config).get(CONNECTOR_FACTORY):
        return False
    return type(config).get_default_rl_module_spec.__module__.startswith("ray.rllib.algorithms")


def bind_ray_to_loopback() -> None:
    """Ray reads its variable at import. Otherwise it looks up its route to a public DNS server."""
    ray_constants.ENABLE_RAY_CLUSTER = False
