"""What a trained algorithm or its checkpoint knows about raw observations."""

import os
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Dict
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from rl_bridges import Codec
from rl_bridges.spaces.nodes.base import map_arrays
from rllib_ext._upstream import SavedAlgorithm
from rllib_ext.action_mapping import action_mapping
from rllib_ext.connectors import BatchedConnector
from rllib_ext.spaces.encoding import decoder_of, encoding_of
from rllib_ext.spaces.normalize import NormalizeObservations

_NOT_ENCODED = "Its observations were not encoded by use_spaces, PadObservations or FlattenObservations."


def get_codec(algorithm_or_checkpoint: Any, module_id: str | None = None) -> Codec:
    """The codec of a module's observations, from an Algorithm, a checkpoint's path or a Tune Checkpoint."""
    if isinstance(algorithm_or_checkpoint, Algorithm):
        algorithm = algorithm_or_checkpoint
        spaces = algorithm.learner_group.foreach_learner(_observation_spaces).result_or_errors[0].get()
        module_id = _chosen(module_id, list(spaces))
        module_space, env_space = (
            spaces[module_id],
            (algorithm.spaces or {}).get(INPUT_ENV_SINGLE_SPACES, [None])[0],
        )
    else:
        saved = SavedAlgorithm(_folder(algorithm_or_checkpoint))
        module_id = _chosen(module_id, saved.module_ids())
        module_space, env_space = saved.observation_space(module_id), saved.env_observation_space()
    # A connector of the user's may have changed the space after the env encoded it.
    candidates = [module_space, env_space, env_space.get(module_id) if isinstance(env_space, Dict) else None]
    for encoding in filter(None, map(encoding_of, candidates)):
        return encoding.codec
    raise ValueError(f"Module {module_id!r} has no codec. {_NOT_ENCODED}")


class ServedPolicy:
    """Maps one raw observation to one raw action. Call `reset` between episodes if the module has an LSTM."""

    def __init__(self, saved: SavedAlgorithm, module_id: str, agent_id: Any, explore: bool) -> None:
        self.module = RLModule.from_checkpoint(str(saved.module_folder(module_id))).eval()
        encoding = encoding_of(self.module.observation_space)
        pieces = saved.custom_connectors()
        if foreign := [type(piece).__name__ for piece in pieces if not isinstance(piece, BatchedConnector)]:
            raise ValueError(
                f"This policy was trained behind other connectors ({foreign}). Encode observations with "
                "get_codec(checkpoint), and pass them through RLlib's EnvToModulePipeline.from_checkpoint."
            )
        if encoding is None:
            raise ValueError(f"Cannot serve module {module_id!r}. {_NOT_ENCODED}")
        self._encoding, self._explore, self._normalizer = encoding, explore, None
        for piece in pieces:
            if isinstance(piece, NormalizeObservations):
                agent = (module_id if agent_id is None else agent_id) if piece.multi_agent else None
                if agent not in piece.normalizers:
                    raise ValueError(
                        f"Each agent is normalised alone: pass agent_id, one of {list(piece.normalizers)}"
                    )
                self._normalizer = piece.normalizers[agent]
        config = saved.config()
        self._scale = action_mapping(
            self.module.action_space, config["normalize_actions"], config["clip_actions"]
        )
        self._decoder = decoder_of(self.module.action_space)
        self.reset()

    def reset(self) -> None:
        self._state = map_arrays(lambda state: torch.as_tensor(state)[None], self.module.get_initial_state())

    @torch.no_grad()
    def __call__(self, observation: Any) -> Any:
        encoded = self._encoding.batch([observation])
        if self._normalizer:
            encoded = self._normalizer(encoded, update=False)
        batch = {Columns.OBS: map_arrays(_as_model_input, encoded)}
        if stateful := self.module.is_stateful():
            batch = {
                Columns.OBS: map_arrays(lambda t: t[None], batch[Columns.OBS]),
                Columns.STATE_IN: self._state,
            }
        output = (
            self.module.forward_exploration(batch, t=0)
            if self._explore
            else self.module.forward_inference(batch)
        )
        if stateful:
            self._state = output[Columns.STATE_OUT]
        action = map_arrays(lambda t: t.numpy()[(0, 0) if stateful else 0], self._actions(output))
        if self._scale:
            action = self._scale(action)
        return self._decoder(action) if self._decoder else action

    def _actions(self, output: dict[str, Any]) -> Any:
        if Columns.ACTIONS in output:
            return output[Columns.ACTIONS]
        logits = output[Columns.ACTION_DIST_INPUTS]
        if self._explore:
            return self.module.get_exploration_action_dist_cls().from_logits(logits).sample()
        return self.module.get_inference_action_dist_cls().from_logits(logits).to_deterministic().sample()


def load_policy(
    checkpoint: Any, module_id: str | None = None, *, agent_id: Any = None, explore: bool = False
) -> ServedPolicy:
    """A function from a raw observation to a raw action. Needs no Ray cluster and no env.

    It encodes, normalises and maps actions as training did. `agent_id` picks the normalisation statistics
    of a multi-agent run, and defaults to `module_id`.
    """
    saved = SavedAlgorithm(_folder(checkpoint))
    return ServedPolicy(saved, _chosen(module_id, saved.module_ids()), agent_id, explore)


def _as_model_input(array: Any) -> torch.Tensor:
    tensor = torch.as_tensor(array)
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # as RLlib's runners do


def _observation_spaces(learner: Any) -> dict[str, Any]:
    return {module_id: module.unwrapped().observation_space for module_id, module in learner.module.items()}


def _folder(checkpoint: Any) -> Path:
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)  # what `algorithm.save()` returns
    if hasattr(checkpoint, "to_directory"):
        checkpoint = checkpoint.path if os.path.isdir(checkpoint.path) else checkpoint.to_directory()
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"expected a checkpoint or its path, found {type(checkpoint).__name__}")
    return Path(checkpoint).resolve()


def _chosen(module_id: str | None, module_ids: list[str]) -> str:
    if module_id is None:
        module_id = module_ids[0] if len(module_ids) == 1 else DEFAULT_MODULE_ID
    if module_id not in module_ids:
        raise ValueError(f"Pass module_id, one of {sorted(module_ids)}")
    return module_id
