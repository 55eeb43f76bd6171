"""Serves an exported policy with onnxruntime."""

import copy
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges.bridge.acting.ragged_actions import in_own_dtype
from rl_bridges.bridge.masking.sources import ActionMask
from rl_bridges.bridge.observing.finite import is_finite, is_not_finite, require_finite
from rl_bridges.bridge.observing.previous import previous_when_serving, with_previous
from rl_bridges.export.any_size import AnySizeInputs
from rl_bridges.export.ports import Port, arrays_for, assembled
from rl_bridges.export.session import session_for
from rl_bridges.nests import map_arrays, part_at
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import Codec, as_column, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.upgrade.exports import read_export

_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(int64)": np.int64,
    "tensor(uint8)": np.uint8,
}


class ExportedPolicy:
    """Maps raw observations to the env's greedy actions. It needs onnxruntime, and no framework or torch.

    Call `reset` between episodes if the policy is recurrent, or reads its previous action.

    Args:
        folder: What `export_policy` of either extension wrote.
        action_mask: That of training, if it had a function.
    """

    def __init__(self, folder: str | os.PathLike[str], *, action_mask: ActionMask = None) -> None:
        interface, self._model = read_export(Path(folder))
        self._interface = interface.following(action_mask)
        self._start()
        self.reset()

    def _start(self) -> None:
        self._session = session_for(self._model)
        self._dtypes = {one.name: _DTYPES.get(one.type) for one in self._session.get_inputs()}

    @property
    def has_memory(self) -> bool:
        return bool(self._interface.state) or self._interface.has_previous

    def reset(self) -> None:
        """Forgets the recurrent state and the previous actions, if it has those."""
        self._actions: list[Any] = []
        self._state: list[np.ndarray] = []

    def __call__(self, obs: Any, info: Any = None, reward: float | None = None) -> Any:
        """Gives the action for one observation.

        `info` is the env's, for a mask. `reward` is the last step's, for a policy with `previous=True`.
        """
        return self.batch([obs], [info], [reward])[0]

    def batch(self, observations: Any, infos: Any = None, rewards: Any = None) -> list[Any]:
        """Gives an action for each observation. With an LSTM, each row goes on with its own episode."""
        observations = as_column(observations)
        count = len(observations)
        if infos is not None and not isinstance(infos, Mapping) and len(infos) != count:
            raise ValueError(f"infos: expected one for each of {count} observations, found {len(infos)}")
        if not count:
            return []
        if self._interface.has_previous:
            previous = previous_when_serving(self._actions, rewards, count)
            observations = with_previous(self._interface.observations.space, observations, previous)
        state = self._state_for(count)
        actions: list[Any] = [None] * count
        following = [np.empty_like(one) for one in state]
        for rows, inputs in self._batches(observations, infos):
            chosen, own = self._run(inputs, [one[rows] for one in state])
            for row, action in zip(rows.tolist(), chosen, strict=True):
                actions[row] = action
            for whole, part in zip(following, own, strict=True):
                whole[rows] = part
        self._state = following
        if self._interface.has_previous:
            self._actions = copy.deepcopy(actions)
        return actions

    def _batches(self, observations: Any, infos: Any) -> Iterable[tuple[np.ndarray, list[np.ndarray]]]:
        spec = self._interface.spec
        if spec is None or not spec.packed:
            try:
                return [(np.arange(len(observations)), self._inputs(observations, infos))]
            except SpaceError:
                if spec is None:
                    raise
        return self._any_size.batches(observations, infos)

    @cached_property
    def _any_size(self) -> AnySizeInputs:
        return AnySizeInputs(self._interface)

    def _inputs(self, observations: Any, infos: Any) -> list[np.ndarray]:
        """Pads to the sizes of training."""
        interface = self._interface
        if interface.validate:
            validate_column(root_of(interface.observations), observations)
        inputs = self._arrays(interface.observations, interface.observation_ports, observations)
        if (outside := interface.outside) and interface.masks:
            masks = root_of(interface.masks).column_of(outside.read_rows(observations, infos))
            inputs += self._arrays(interface.masks, interface.mask_ports, masks)
        return inputs

    def _run(self, inputs: list[np.ndarray], state: list[np.ndarray]) -> tuple[list[Any], list[np.ndarray]]:
        interface, count = self._interface, len(inputs[0])
        feed = {
            name: array.astype(self._dtypes[name] or array.dtype, copy=False)
            for name, array in zip(interface.input_names, inputs + state, strict=True)
        }
        outputs, ports = self._session.run(None, feed), interface.action_ports
        for array in outputs[: len(ports)]:
            require_finite(array, "action")
        arrays = [
            array.astype(dtype)
            if (dtype := getattr(p.node, "dtype", p.dtype)).kind == "f"
            else in_own_dtype(array, dtype)
            for p, array in zip(ports, outputs, strict=False)
        ]
        padded = assembled(
            interface.actions, ports, arrays, lambda none: np.zeros((count, *none.shape[1:]), none.dtype)
        )
        root = root_of(interface.actions)
        return [
            root.unpad(map_arrays(lambda array, row=row: array[row], padded)) for row in range(count)
        ], outputs[len(ports) :]

    def _arrays(self, codec: Codec, ports: list[Port], values: Any) -> list[np.ndarray]:
        """Checks the inputs, since a model cannot raise an error."""
        arrays = dict(
            zip((port.name for port in ports), arrays_for(ports, codec.pad_batch(values)), strict=True)
        )
        for port in ports:
            array, check = arrays[port.name], self._interface.checks.get(port.name, {})
            if check == "flags":
                _refuse((array != 0) & (array != 1), array, port, "a mask of zeros and ones")
            elif check == "bounds":
                box = part_at(codec.padded_space, port.keys)
                _refuse(
                    (array < box.low) | (array > box.high), array, port, f"values of {port.node.summary()}"
                )
            elif array.dtype.kind == "f" and not is_finite(array):
                _require_numbers(array, port, check, arrays.get(check.get("read_where")))
            elif array.dtype == np.uint64 and self._dtypes[port.name] == np.int64:
                _refuse(array >= 2**63, array, port, "numbers below 2**63, or a newer export")
        return list(arrays.values())

    def _state_for(self, count: int) -> list[np.ndarray]:
        if not self._state:
            return [np.stack([first] * count) for first in self._interface.state.values()]
        if (held := len(self._state[0])) != count:
            raise ValueError(
                f"The LSTM holds the state of {held} episodes, but got {count} observations. "
                "Keep the size of the batch, or call reset()."
            )
        return self._state

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_session", "_any_size")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


def _require_numbers(array: np.ndarray, port: Port, check: dict[str, Any], used: np.ndarray | None) -> None:
    """Overwrites those that the network does not read, as training does."""
    is_wrong = is_not_finite(array)
    if check.get("read_where") is False:
        array[is_wrong] = 0
    elif used is not None:
        array[is_wrong & (used == 0).reshape(used.shape + (1,) * (array.ndim - used.ndim))] = 0
    is_wrong = is_not_finite(array) & ~(np.isinf(array) & check.get("may_be_infinite", False))
    _refuse(is_wrong, array, port, "a finite float32 number")


def _refuse(wrong: np.ndarray, array: np.ndarray, port: Port, expected: str) -> None:
    if np.count_nonzero(wrong):
        raise SpaceError(f"{port.name}: expected {expected}, found {array[wrong][0]}")
