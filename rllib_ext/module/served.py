"""Makes a module and its bridge one policy, from raw observations to the env's actions."""

import copy
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.bridge.observing.previous import previous_when_serving
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import map_arrays
from rl_bridges.spaces.codec import as_column
from rl_bridges.spaces.ragged import is_packed
from rllib_ext.module.catalog import SpacesCatalog
from rllib_ext.settings import ADVICE


class ServedPolicy:
    """Maps raw observations to the env's actions. If it `has_memory`, call `reset` between episodes."""

    def __init__(self, module: RLModule, bridge: Bridge, explore_at: int | None) -> None:
        self.module, self.bridge, self._explore_at = module.eval(), bridge, explore_at
        self.has_memory = module.is_stateful() or bridge.spec.previous
        self.takes_any_size = _takes_any_size(module, bridge.spec)
        self.reset()

    def reset(self) -> None:
        self._state: Any = None
        self._rows_of_state = 0
        self._latest: list[Any] = []

    def __call__(self, obs: Any, info: Any = None, reward: float | None = None) -> Any:
        """Gives the action for one observation.

        `info` is the env's, for a mask. `reward` is the last step's, for a policy with `previous=True`.
        """
        return self.batch([obs], [info], [reward])[0]

    @torch.no_grad()
    def batch(self, observations: Any, infos: Any = None, rewards: Any = None) -> list[Any]:
        """Gives an action for each observation. With an LSTM, each row goes on with its own episode."""
        observations = as_column(observations)
        if infos is not None and not isinstance(infos, dict) and len(infos) != len(observations):
            raise ValueError(
                f"infos: expected one for each of {len(observations)} observations, found {len(infos)}"
            )
        if not len(observations):
            return []
        previous = previous_when_serving(self._latest, rewards, len(observations))
        if self.takes_any_size:
            bridge, referee, encoded = self.bridge.with_any_size(
                lambda one: _observed(one, observations, infos, previous)
            )
        else:
            bridge, referee, encoded = _observed(self.bridge, observations, infos, previous)
        state = self._state_for(len(observations)) if self.module.is_stateful() else None
        chosen, self._state = self.choose(map_arrays(_as_model_input, encoded), state)
        self._rows_of_state, actions = len(observations), map_arrays(np.asarray, chosen)
        if referee:
            referee.check(actions)
        actions = bridge.act(actions)
        self._latest = copy.deepcopy(actions) if bridge.spec.previous else []
        return actions

    def choose(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """Gives the module's actions for encoded tensors, and its next state if it has one."""
        batch = {Columns.OBS: inputs}
        if stateful := self.module.is_stateful():
            batch = {Columns.OBS: map_arrays(lambda tensor: tensor[:, None], inputs), Columns.STATE_IN: state}
        if self._explore_at is None:
            output = self.module.forward_inference(batch)
        else:
            output = self.module.forward_exploration(batch, t=self._explore_at)
        if stateful:
            return map_arrays(lambda tensor: tensor[:, 0], self._actions(output)), output[Columns.STATE_OUT]
        return self._actions(output), None

    def _state_for(self, rows: int) -> Any:
        if self._state is None:
            initial = self.module.get_initial_state()
            return map_arrays(lambda state: torch.stack([torch.as_tensor(state)] * rows), initial)
        if rows != self._rows_of_state:
            raise ValueError(
                f"The LSTM holds the state of {self._rows_of_state} episodes, but got {rows} observations. "
                "Keep the size of the batch, or call reset()."
            )
        return self._state

    def _actions(self, output: dict[str, Any]) -> Any:
        if Columns.ACTIONS in output:
            return output[Columns.ACTIONS]
        logits = output[Columns.ACTION_DIST_INPUTS]
        if self._explore_at is not None:
            return self.module.get_exploration_action_dist_cls().from_logits(logits).sample()
        return self.module.get_inference_action_dist_cls().from_logits(logits).to_deterministic().sample()


def _takes_any_size(module: RLModule, spec: Spec) -> bool:
    """Tells whether our encoder and heads do all that depends on a size. RLlib's own LSTM reads tensors."""
    if spec.packed:
        return True
    is_ours = isinstance(getattr(module, "catalog", None), SpacesCatalog) and spec.encoder is not None
    is_scaled = spec.scale_actions or not (spec.plan and spec.plan.acts_per_item)
    return is_ours and is_scaled and bool(spec.plan or not module.is_stateful())


def _observed(
    bridge: Bridge, observations: Any, infos: Any, previous: Any
) -> tuple[Bridge, Referee | None, Any]:
    referee = bridge.referee(len(observations), ADVICE) if bridge.spec.plan else None
    return (
        bridge,
        referee,
        bridge.observe(observations, infos=infos, legal=referee.note if referee else None, previous=previous),
    )


def _as_model_input(array: np.ndarray) -> Any:
    if is_packed(array):
        return array
    tensor = torch.as_tensor(array)
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # as RLlib's runners do
