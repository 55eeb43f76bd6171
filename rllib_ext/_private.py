"""Uses of RLlib's private API and of its checkpoint layout."""

import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.rllib.connectors.env_to_module import EnvToModulePipeline, FlattenObservations
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.tune.registry import ENV_CREATOR, _global_registry

# Attributes of AlgorithmConfig that can be set through its methods, but not read.
CONNECTOR_FACTORY = "_env_to_module_connector"
MODEL_CONFIG = "_model_config"
MODULE_SPEC = "_rl_module_spec"

_DEFAULT_CONNECTORS = {
    "AddObservationsFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "NumpyToTensor",
}


def registered_env_creator(name: str) -> Callable[[Any], Any] | None:
    return _global_registry.get(ENV_CREATOR, name) if _global_registry.contains(ENV_CREATOR, name) else None


def stock_flatten_options(connector: Any) -> tuple[Any, ...] | None:
    """For RLlib's own FlattenObservations, the options that make it do more than flatten everything."""
    if type(connector) is not getattr(FlattenObservations, "func", FlattenObservations):
        return None
    return connector._agent_ids, getattr(connector, "_keys_to_remove", None)


def inside_single_agent_runner() -> bool:
    """Whether a single-agent runner is building its connectors, rather than a user who serves a policy.

    A connector is told nothing about its caller until data flows, and by then a remote runner's error
    would only get it restarted.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(
            frame.f_locals.get("self"), SingleAgentEnvRunner
        ):
            return True
    return False


class SavedAlgorithm:
    """Reads parts of an Algorithm's checkpoint without starting it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = folder / "learner_group" / "learner" / "rl_module"
        if not self._modules.is_dir():
            raise FileNotFoundError(
                f"{folder} is no checkpoint of an Algorithm: it has no learner_group folder."
            )
        places = [folder / "env_runner" / "env_to_module_connector", folder / "env_to_module_connector"]
        self._pipeline = next((place for place in places if place.is_dir()), None)

    def config(self) -> dict[str, Any]:
        return _constructor_arguments(self._folder)[0][0]

    def module_ids(self) -> list[str]:
        return [folder.name for folder in self._modules.iterdir() if folder.is_dir()]

    def module_folder(self, module_id: str) -> Path:
        return self._modules / module_id

    def observation_space(self, module_id: str) -> Any:
        return _constructor_arguments(self.module_folder(module_id))[1]["observation_space"]

    def env_observation_space(self) -> Any:
        return self._pipeline and _constructor_arguments(self._pipeline)[0][0]

    def custom_connectors(self) -> list[Any]:
        """The env-to-module pieces that RLlib did not add itself, with their states."""
        if self._pipeline is None:
            return []
        pipeline = EnvToModulePipeline.from_checkpoint(str(self._pipeline))
        return [piece for piece in pipeline.connectors if type(piece).__name__ not in _DEFAULT_CONNECTORS]


def _constructor_arguments(folder: Path) -> tuple[Any, Any]:
    return pickle.loads((folder / "class_and_ctor_args.pkl").read_bytes())["ctor_args_and_kwargs"]
