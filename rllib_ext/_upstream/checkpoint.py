"""Knows the layout of an Algorithm's checkpoint."""

import pickle
from collections.abc import Container
from pathlib import Path
from typing import Any

import msgpack_numpy
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rl_bridges._pickles import load_without_missing
from rllib_ext._upstream.connectors import ENV_TO_MODULE_DEFAULTS, MODULE_TO_ENV_DEFAULTS

_ARGUMENTS = "class_and_ctor_args.pkl"
_STOCK_PIECES = (
    *ENV_TO_MODULE_DEFAULTS,
    *MODULE_TO_ENV_DEFAULTS,
    env_to_module.AgentToModuleMapping,
    module_to_env.ModuleToAgentUnmapping,
)


class SavedAlgorithm:
    """Reads parts of a checkpoint without starting the algorithm, and without the modules of its config."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = folder / "learner_group" / "learner" / "rl_module"
        if not self._modules.is_dir():
            raise FileNotFoundError(
                f"{folder} is no checkpoint of an Algorithm: it has no learner_group folder."
            )
        self._runner = folder / "env_runner" if (folder / "env_runner").is_dir() else folder
        # An offline algorithm saves neither pipeline.
        self._to_module = self._runner / "env_to_module_connector"
        self._to_env = self._runner / "module_to_env_connector"

    def module_ids(self) -> list[str]:
        return [folder.name for folder in self._modules.iterdir() if folder.is_dir()]

    def module(self, module_id: str) -> RLModule:
        self.observation_space(module_id)  # RLlib would swallow an ImportError, and fail later
        return RLModule.from_checkpoint(str(self._modules / module_id))

    def observation_space(self, module_id: str) -> Any:
        try:
            arguments = pickle.loads((self._modules / module_id / _ARGUMENTS).read_bytes())
        except ImportError as error:
            error.add_note("It defines a class of the saved RLModule or of its spaces, so serving needs it.")
            raise
        return arguments["ctor_args_and_kwargs"][1]["observation_space"]

    def weights(self, module_id: str) -> dict[str, Any]:
        return _state(self._modules / module_id / "module_state")

    def env_observation_space(self) -> Any:
        return _arguments(self._to_module)[0][0] if self._to_module.is_dir() else None

    def spaces_by_agent(self) -> dict[Any, tuple[Any, Any]]:
        """Gives the env's observation and action spaces, if the run is multi-agent."""
        if not any(cls is env_to_module.AgentToModuleMapping for cls, _, _ in _pieces(self._to_module)):
            return {}
        observations, actions = _arguments(self._to_module)[0]
        return {agent: (space, actions[agent]) for agent, space in observations.items()}

    def foreign_connectors(self, known: Container[type]) -> list[str]:
        """Names the pieces in either pipeline that are neither RLlib's defaults nor `known`."""
        classes = [cls for pipeline in (self._to_module, self._to_env) for cls, _, _ in _pieces(pipeline)]
        return [cls.__name__ for cls in classes if cls not in _STOCK_PIECES and cls not in known]

    def env_to_module_pieces(self) -> list[Any]:
        """Gives the pieces that RLlib did not add itself, with their states."""
        pieces = []
        for cls, args, kwargs in _pieces(self._to_module):
            if cls not in _STOCK_PIECES:
                pieces.append(cls(*args, **kwargs))
                if (state := self._to_module / cls.__name__).is_dir():
                    pieces[-1].restore_from_path(state)
        return pieces

    def action_scaling(self) -> tuple[bool, bool]:
        """Gives `normalize_actions` and `clip_actions`."""
        found = [kw for cls, _, kw in _pieces(self._to_env) if cls is module_to_env.NormalizeAndClipActions]
        if self._to_env.is_dir() and not found:
            return False, False
        options = found[0] if found else self.config()
        return options["normalize_actions"], options["clip_actions"]

    def steps_sampled(self) -> int:
        if self._runner != self._folder:
            return int(_state(self._runner / "state")[NUM_ENV_STEPS_SAMPLED_LIFETIME])
        metrics = MetricsLogger(root=True)
        metrics.set_state(_state(self._folder / "algorithm_state")["metrics_logger"])
        return int(metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0))

    def config(self) -> dict[str, Any]:
        return _arguments(self._folder)[0][0]


def _arguments(folder: Path) -> tuple[Any, Any]:
    return load_without_missing((folder / _ARGUMENTS).read_bytes())["ctor_args_and_kwargs"]


def _pieces(pipeline: Path) -> list[tuple[type, Any, Any]]:
    return _arguments(pipeline)[1]["connectors"] if pipeline.is_dir() else []


def _state(stem: Path) -> dict[str, Any]:
    if (packed := stem.with_suffix(".msgpack")).is_file():
        # RLlib's own reader patches msgpack for the whole process, after which Ray's calls garble arrays.
        return msgpack_numpy.unpackb(packed.read_bytes(), strict_map_key=False)
    return pickle.loads(stem.with_suffix(".pkl").read_bytes())
