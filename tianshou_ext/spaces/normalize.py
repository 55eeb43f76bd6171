"""Normalises observations, also Dicts, encoded ones and those of async pools."""

from typing import Any

import numpy as np
from gymnasium import spaces
from tianshou import env as stock
from tianshou.utils import RunningMeanStd

from rl_bridges.bridge.observing.measurements import Measurement, goal_keys, mapped, measurements_of
from rl_bridges.bridge.observing.normalize import Moments
from rl_bridges.bridge.spec import WRAPPER, Spec, spec_of
from rl_bridges.keywords import check_flags
from rl_bridges.nests import batch_of_one, map_arrays, part_at
from rl_bridges.pool.recipe import is_raw_pool
from rl_bridges.spaces.tree import is_ragged
from tianshou_ext._columns import Columns, from_rows, to_rows
from tianshou_ext._sub_envs import ForwardsAsyncState, known_observation_space, layers
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv


class ObservationStatistics(RunningMeanStd):
    """Is a RunningMeanStd that, for a Dict, keeps one per float field: `statistics["position"].mean`.

    Other fields are masks, ids or images, and stay exact, as goals do. The data decides which case applies,
    because Tianshou reports the space of the unwrapped env.
    """

    def __init__(self, clip_max: float | None) -> None:
        super().__init__(clip_max=clip_max)
        self.fields: dict[str, ObservationStatistics] = {}

    def __getitem__(self, key: str) -> "ObservationStatistics":
        return self.fields[key]

    def update(self, data_array: Columns) -> None:
        if type(data_array) is dict:
            for key in self._normalized_keys(data_array):
                self._field(key).update(data_array[key])
        elif np.isfinite(data_array).all():
            super().update(data_array)
        else:
            seen = Moments(self.count, self.mean, self.var * self.count)  # type: ignore[arg-type]
            moments = seen.merged(Moments.of(data_array))
            self.count = moments.samples
            self.mean, self.var = (part.astype(data_array.dtype) for part in (moments.mean, moments.variance))

    def norm(self, data_array: Columns) -> Columns:
        if type(data_array) is not dict:
            return super().norm(data_array)
        keys = self._normalized_keys(data_array)
        return data_array | {key: self._field(key).norm(data_array[key]) for key in keys}

    def _normalized_keys(self, data: dict[str, Columns]) -> list[str]:
        # Stored statistics that cover the goals go on doing so, since weights depend on them.
        exact = [key for key in goal_keys(data) if key not in self.fields]
        return [k for k, v in data.items() if k not in exact and (type(v) is dict or v.dtype.kind == "f")]

    def _field(self, key: str) -> "ObservationStatistics":
        if key not in self.fields:
            self.fields[key] = ObservationStatistics(self.clip_max)
        return self.fields[key]


def _by_flat_column(name: str, elsewhere: float) -> Any:
    """Spreads a field's `mean` or `var` over its columns, for code that saves and sets these arrays."""

    def read(self: "EncodedStatistics") -> np.ndarray:
        values = np.full(self.spec.codec.flat_space.shape, elsewhere)
        for measurement in self.measurements:
            values[measurement.columns()] = np.ravel(getattr(self.of(measurement), name))
        return values

    def write(self: "EncodedStatistics", values: Any) -> None:
        for measurement in self.measurements if np.ndim(values) else ():
            own = np.asarray(values)[measurement.columns()[0]]
            setattr(self.of(measurement), name, own.reshape(measurement.box.shape))

    return property(read, write)


class EncodedStatistics(ObservationStatistics):
    """Follows a wrapper's layout. Only real items count, and all slots of a list share statistics."""

    mean = _by_flat_column("mean", 0.0)
    var = _by_flat_column("var", 1.0)

    def __init__(self, clip_max: float | None, spec: Spec) -> None:
        super().__init__(clip_max)
        self.spec = spec
        self.measurements = _normalized_parts(spec)

    def of(self, measurement: Measurement) -> ObservationStatistics:
        statistics: ObservationStatistics = self
        for key in measurement.keys or ("",):
            statistics = statistics._field(key)
        return statistics

    def update(self, data_array: Columns) -> None:
        def counted(statistics: ObservationStatistics, values: np.ndarray) -> np.ndarray:
            if len(values):
                statistics.update(values)
            return values

        self._mapped(data_array, counted)
        self.count += len(data_array) if self.spec.flat else 0

    def norm(self, data_array: Columns) -> Columns:
        return self._mapped(data_array, ObservationStatistics.norm)

    def _mapped(self, data: Columns, function: Any) -> Columns:
        def of_rows(index: int, rows: np.ndarray) -> np.ndarray:
            measurement = self.measurements[index]
            values = rows.reshape(len(rows), *measurement.box.shape)
            return function(self.of(measurement), values).reshape(rows.shape)

        if self._is_one_observation(data):
            batch = self._mapped(batch_of_one(data), function)
            return map_arrays(lambda array: array[0], batch)
        return mapped(data, self.spec.flat, self.measurements, of_rows)

    def _is_one_observation(self, data: Columns) -> bool:
        if self.spec.flat or not self.measurements:
            return self.spec.flat and np.ndim(data) == 1
        first = self.measurements[0]
        return np.ndim(part_at(data, first.keys)) == first.starts.ndim + len(first.box.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "measurements"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, measurements=_normalized_parts(state["spec"]))


class VectorEnvNormObs(ForwardsAsyncState, stock.VectorEnvNormObs):
    """Is Tianshou's wrapper of this name, also for Dicts, encoded observations, async envs and raw pools.

    Args:
        venv: A vector env or a pool.
        update_obs_rms: Whether its observations add to the statistics. Turn it off for test envs.
        clip_max: The largest size of a standardised number, or None.
    """

    def __init__(self, venv: Any, update_obs_rms: bool = True, clip_max: float | None = 10.0) -> None:
        check_flags(update_obs_rms=update_obs_rms)
        super().__init__(EnvPoolVectorEnv(venv) if is_raw_pool(venv) else venv, update_obs_rms)
        if any(isinstance(layer, SpacesVectorEnv) for layer in layers(self.venv)):
            raise ValueError("These envs come from use_spaces. Pass normalize=True to it instead.")
        spec = spec_of(known_observation_space(self.venv), WRAPPER)
        if spec and _needs_the_layout(spec):
            self.obs_rms = EncodedStatistics(clip_max, spec)
        else:
            self.obs_rms = ObservationStatistics(clip_max)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        obs, info = self.venv.reset(env_id, **kwargs)
        return to_rows(normalized(self, from_rows(obs))), info

    def step(self, action: Any, id: Any = None) -> Any:
        obs, *rest = self.venv.step(action, id)
        return to_rows(normalized(self, from_rows(obs))), *rest


def normalized(wrapper: stock.VectorEnvNormObs, obs: Columns) -> Columns:
    """Does to a batch of observations what `wrapper`, ours or Tianshou's, does."""
    statistics = wrapper.obs_rms
    if not statistics:
        return obs
    if type(obs) is dict and type(statistics) is RunningMeanStd:
        raise TypeError(
            "Tianshou's RunningMeanStd cannot normalise Dict observations. "
            "Use tianshou_ext.VectorEnvNormObs, and statistics from its get_obs_rms()."
        )
    if wrapper.update_obs_rms:
        statistics.update(obs)
    return statistics.norm(obs)


def _normalized_parts(spec: Spec) -> list[Measurement]:
    """Gives every Box of the flat layout, but only what a Dict would have normalised of the padded one."""
    exact = () if spec.flat else goal_keys(spec.codec.space)
    found = measurements_of(spec.codec)
    return [
        m for m in found if (spec.flat or m.box.dtype.kind == "f") and not (m.keys and m.keys[0] in exact)
    ]


def _needs_the_layout(spec: Spec) -> bool:
    """Tells whether one float array holds both measured numbers and others."""
    if spec.codec.roles:
        return True
    if not spec.flat:
        return is_ragged(spec.codec.space)
    measured = sum(measurement.columns().size for measurement in _normalized_parts(spec))
    return measured < spec.codec.flat_space.shape[0] and not isinstance(spec.codec.space, spaces.Box)
