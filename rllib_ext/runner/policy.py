"""Applies RLlib's connector pipelines and module to whole batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.utils.metrics import RLMODULE_INFERENCE_TIMER
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rl_bridges.bridge.acting.action_map import scaling
from rl_bridges.nn.policy.ragged_logits import RaggedLogits
from rllib_ext._upstream.connectors import ENV_TO_MODULE_DEFAULTS, batched_form
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext.connectors.observations import BatchedConnector
from rllib_ext.module import categorical


def batch_transform(connector: Any) -> Callable[[Any], Any] | None:
    """Gives what an env-to-module piece does to a batch of observations, or None if it needs the episodes."""
    if isinstance(connector, BatchedConnector):
        # A subclass from elsewhere may do more in __call__ than transform_batch does.
        call_is_ours = type(connector).__call__.__module__.startswith("rllib_ext.")
        return connector.transform_batch if call_is_ours else None
    return batched_form(connector)


class BatchedPolicy:
    """Acts for a runner in which `find_obstacle` has found nothing."""

    def __init__(self, runner: Any, internals: RunnerInternals, forward: Callable, explore: bool) -> None:
        self._forward, self._explore = forward, explore
        self._module, self._metrics, self._device = runner.module, runner.metrics, internals.device
        pieces = internals.env_to_module[: -len(ENV_TO_MODULE_DEFAULTS)]
        self._transforms = [transform for piece in pieces if (transform := batch_transform(piece))]
        self.observation_space = (
            pieces[-1].observation_space if pieces else runner.env.single_observation_space
        )

        self._get_actions, *_, bounds, _ = internals.module_to_env
        self._overrides_actions_for_env = bounds.normalize_actions or bounds.clip_actions
        self._to_bounds = scaling(bounds.input_action_space, bounds.normalize_actions, bounds.clip_actions)
        is_stateful = self._module.is_stateful()
        self.initial_state = convert_to_numpy(self._module.get_initial_state()) if is_stateful else None

    def observe(self, observations: Any) -> Any:
        for transform in self._transforms:
            observations = transform(observations)
        return observations

    def act(self, observations: Any, timestep: int, states: Any = None) -> tuple[Any, Any, dict[str, Any]]:
        """Gives the actions in the module's space, the same for the env, and the module's other outputs."""
        batch = {Columns.OBS: self._to_tensors(observations)}
        if states is not None:
            batch = tree.map_structure(lambda rows: rows[:, None], batch)
            batch[Columns.STATE_IN] = tree.map_structure(self._to_tensors, states)
        with self._metrics.log_time(RLMODULE_INFERENCE_TIMER):
            outputs = self._forward(batch, t=timestep) if self._explore else self._forward(batch)
        next_states = {}
        if states is not None:
            outputs = dict(outputs)
            next_states = {Columns.STATE_OUT: tree.map_structure(_to_arrays, outputs.pop(Columns.STATE_OUT))}
            outputs = tree.map_structure(lambda rows: rows.squeeze(1), outputs)
        outputs = next_states | {key: _to_arrays(value) for key, value in self._with_actions(outputs).items()}
        actions = outputs.pop(Columns.ACTIONS)
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, actions)
        if self._overrides_actions_for_env:
            for_env = self._to_bounds(actions) if self._to_bounds else actions
        return actions, for_env, outputs

    def _with_actions(self, outputs: dict[str, Any]) -> dict[str, Any]:
        logits = outputs.get(Columns.ACTION_DIST_INPUTS)
        if (
            self._explore
            and len(outputs) == 1
            and isinstance(logits, torch.Tensor)
            and logits.ndim == 2
            and self._module.get_exploration_action_dist_cls() is TorchCategorical
        ):
            actions, logps = categorical.draw(logits)
            return outputs | {Columns.ACTIONS: actions, Columns.ACTION_LOGP: logps}
        return self._get_actions(
            rl_module=self._module, batch=outputs, episodes=[None], explore=self._explore
        )

    def _to_tensors(self, observations: Any) -> Any:
        if type(observations) is np.ndarray and observations.dtype == np.float32:
            return torch.from_numpy(observations).to(self._device)
        return convert_to_torch_tensor(observations, device=self._device)


def _to_arrays(value: Any) -> Any:
    """Does `convert_to_numpy`, with a short cut for the two usual types."""
    if type(value) is torch.Tensor and value.ndim:
        if value.dtype is torch.float32:
            return value.numpy(force=True)
        if value.dtype is torch.int64:
            return value.numpy(force=True).astype(np.int32)
    return np.asarray(value) if isinstance(value, RaggedLogits) else convert_to_numpy(value)
