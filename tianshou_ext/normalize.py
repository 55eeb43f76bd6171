"""Observation normalisation that also takes Dict observations and async pools."""

from typing import Any

import numpy as np
from tianshou import env as stock
from tianshou.utils import RunningMeanStd

from rl_bridges.pool.recipe import is_raw_pool
from tianshou_ext._columns import Columns, from_rows, to_rows
from tianshou_ext.venv import EnvPoolVectorEnv


class ObservationStatistics(RunningMeanStd):
    """A RunningMeanStd that, for a Dict, keeps one per float field: `statistics["position"].mean`.

    Other fields are masks, ids or images, and stay exact. The data decides which case applies, because
    Tianshou reports the space of the unwrapped env.
    """

    def __init__(self, clip_max: float | None) -> None:
        super().__init__(clip_max=clip_max)
        self.fields: dict[str, ObservationStatistics] = {}

    def __getitem__(self, key: str) -> "ObservationStatistics":
        return self.fields[key]

    def update(self, data_array: Columns) -> None:
        if type(data_array) is not dict:
            super().update(data_array)
            return
        for key, value in data_array.items():
            if _is_normalized(value):
                self._field(key).update(value)

    def norm(self, data_array: Columns) -> Columns:
        if type(data_array) is not dict:
            return super().norm(data_array)
        return {
            key: self._field(key).norm(value) if _is_normalized(value) else value
            for key, value in data_array.items()
        }

    def _field(self, key: str) -> "ObservationStatistics":
        if key not in self.fields:
            self.fields[key] = ObservationStatistics(self.clip_max)
        return self.fields[key]


def _is_normalized(field: Columns) -> bool:
    return type(field) is dict or field.dtype.kind == "f"


class VectorEnvNormObs(stock.VectorEnvNormObs):
    """Tianshou's wrapper of this name, which also takes Dict observations, async envs and raw pools."""

    def __init__(self, venv: Any, update_obs_rms: bool = True, clip_max: float | None = 10.0) -> None:
        super().__init__(EnvPoolVectorEnv(venv) if is_raw_pool(venv) else venv, update_obs_rms)
        self.obs_rms = ObservationStatistics(clip_max)

    def __getattr__(self, name: str) -> Any:
        if name in ("waiting_id", "ready_id", "env_num", "wait_num", "timeout", "is_closed"):
            return getattr(self.venv, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        obs, info = self.venv.reset(env_id, **kwargs)
        return to_rows(normalized(self, from_rows(obs))), info

    def step(self, action: Any, id: Any = None) -> Any:
        obs, *rest = self.venv.step(action, id)
        return to_rows(normalized(self, from_rows(obs))), *rest


def normalized(wrapper: stock.VectorEnvNormObs, obs: Columns) -> Columns:
    """What `wrapper`, ours or Tianshou's, does to a batch of observations."""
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
