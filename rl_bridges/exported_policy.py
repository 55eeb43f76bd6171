"""Serves an exported policy with onnxruntime."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges.bridge.acting.ragged_actions import in_own_dtype
from rl_bridges.bridge.masking.sources import ActionMask
from rl_bridges.bridge.observing.finite import is_finite, is_not_finite, require_finite
from rl_bridges.bridge.observing.previous import with_previous
from rl_bridges.export.any_size import AnySizeInputs
from rl_bridges.export.files import MODEL, SCORING_MODEL
from rl_bridges.export.folder import NOISE, NOISE_USED, SAMPLED
from rl_bridges.export.ports import Port, assembled
from rl_bridges.export.session import session_for
from rl_bridges.nests import map_arrays, part_at
from rl_bridges.serving.policy import Request, ServedPolicy
from rl_bridges.serving.scores import Scores, scores_from
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.upgrade.exports import read_export

_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(int64)": np.int64,
    "tensor(uint8)": np.uint8,
}


class ExportedPolicy(ServedPolicy):
    """Maps raw observations to the env's actions. It needs onnxruntime, and no framework or torch.

    Call `reset` between episodes if the policy is recurrent, or reads its previous action.

    Args:
        folder: What `export_policy` of either extension wrote.
        explore: Sample as training did when the policy was exported, and do not act greedily.
        seed: That of the samples. None draws fresh entropy.
        action_mask: That of training, if it had a function.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> None:
        interface, self._models = read_export(Path(folder))
        self._interface = interface = interface.following(action_mask)
        super().__init__(interface.outside, bool(interface.state), interface.has_previous, explore, seed)
        self._folder = folder
        self._start()

    def _start(self) -> None:
        self._sessions: dict[str, Any] = {}
        self._noise_for_a_row = 1
        session = self._session(SCORING_MODEL if self.explores else MODEL)
        types = {one.name: one.type for one in session.get_inputs()}
        self._dtypes = {name: _DTYPES.get(types[name]) for name in self._interface.input_names}

    def _session(self, name: str) -> Any:
        if name not in self._models:
            raise ValueError(
                f"The policy in {self._folder} acts only greedily, because its {name} is missing or changed. "
                "Copy it again."
                if self._interface.scoring
                else f"The policy in {self._folder} was exported without {name}, so it acts only greedily. "
                "Export it again."
            )
        if name not in self._sessions:
            self._sessions[name] = session_for(self._models[name])
        return self._sessions[name]

    def _act(self, request: Request) -> tuple[list[Any], Any]:
        count, state = len(request.observations), self._state_for(request)
        actions: list[Any] = [None] * count
        following = [np.empty_like(one) for one in state]
        for rows, inputs in self._batches(request):
            outputs = self._run(inputs + (state if rows is None else [one[rows] for one in state]))
            if rows is None:
                return self._actions(outputs, count), outputs[len(outputs) - len(state) :] or None
            for row, action in zip(rows.tolist(), self._actions(outputs, len(rows)), strict=True):
                actions[row] = action
            for whole, part in zip(following, outputs[len(outputs) - len(state) :], strict=True):
                whole[rows] = part
        return actions, following or None

    def _scores(self, request: Request) -> Scores:
        interface, session = self._interface, self._session(SCORING_MODEL)
        assert interface.scoring
        ((_, inputs),) = self._batches(request)
        feed = self._feed(inputs + self._state_for(request)) | {NOISE: np.zeros(1, np.float32)}
        _, *outputs = (one[0] for one in session.run([NOISE_USED, *interface.scoring.names], feed))
        by_path = dict(zip(interface.scoring.paths, outputs, strict=False))
        value = outputs[-1] if interface.scoring.has_value else None
        return scores_from(root_of(interface.actions), interface.spec, by_path, value)

    def _batches(self, request: Request) -> Iterable[tuple[np.ndarray | None, list[np.ndarray]]]:
        """Gives the model's inputs for each group of rows. None stands for all rows."""
        spec, observations, infos = self._interface.spec, request.observations, request.infos
        if self._interface.has_previous:
            observations = with_previous(self._interface.observations.space, observations, request.previous)
        if spec is None or not spec.packed:
            try:
                return [(None, self._inputs(observations, infos))]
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

    def _feed(self, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: array.astype(dtype or array.dtype, copy=False)
            for (name, dtype), array in zip(self._dtypes.items(), inputs, strict=True)
        }

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Gives the action's arrays, and then the next state's."""
        feed, count = self._feed(inputs), len(inputs[0])
        if not self.explores:
            return self._session(MODEL).run(None, feed)
        names, ports = self._interface.output_names, len(self._interface.action_ports)
        names = [NOISE_USED, *(SAMPLED + name for name in names[:ports]), *names[ports:]]
        # A generator for each call, so that the size of the first try does not change the later samples.
        seed = self._rng and self._rng.integers(2**63)
        while True:  # only the model knows how much noise these items need
            noise = np.random.default_rng(seed).random(count * self._noise_for_a_row, np.float32)
            used, *outputs = self._session(SCORING_MODEL).run(names, feed | {NOISE: noise})
            if used[0] <= len(noise):
                return outputs
            self._noise_for_a_row = -(-int(used[0]) // count)

    def _actions(self, outputs: list[np.ndarray], count: int) -> list[Any]:
        codec, ports = self._interface.actions, self._interface.action_ports
        root, arrays = root_of(codec), list(map(_in_dtype_of, ports, outputs))
        if ports and not ports[0].keys:  # the action is one array
            return list(map(root.unpad, arrays[0]))
        padded = assembled(codec, ports, arrays, lambda none: np.zeros((count, *none.shape[1:]), none.dtype))
        return [root.unpad(map_arrays(lambda array, row=row: array[row], padded)) for row in range(count)]

    def _arrays(self, codec: Codec, ports: list[Port], values: Any) -> list[np.ndarray]:
        """Checks the inputs, since a model cannot raise an error."""
        padded = codec.pad_batch(values)
        arrays = {port.name: part_at(padded, port.keys) for port in ports}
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

    def _state_for(self, request: Request) -> list[np.ndarray]:
        count = len(request.observations)
        return request.state or [np.stack([first] * count) for first in self._interface.state.values()]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_sessions", "_any_size")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


def _in_dtype_of(port: Port, actions: np.ndarray) -> np.ndarray:
    require_finite(actions, "action")
    dtype = getattr(port.node, "dtype", port.dtype)
    return actions.astype(dtype) if dtype.kind == "f" else in_own_dtype(actions, dtype)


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
