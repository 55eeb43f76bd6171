"""Turns a vector env's infos into one dict per sub-env."""

from typing import Any

import numpy as np
from gymnasium.wrappers.vector import DictInfoToList


class QuickInfoToList(DictInfoToList):
    """Makes the same lists as DictInfoToList, with less work per value."""

    def __init__(self, replaced: DictInfoToList) -> None:
        super().__init__(replaced.env)
        # A vector wrapper closes its env when it is collected.
        self._replaced = replaced

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        return observations, rewards, terminated, truncated, split_infos(infos, self.num_envs)


def split_infos(infos: dict[str, Any], num_envs: int) -> list[dict[str, Any]]:
    split: list[dict[str, Any]] = [{} for _ in range(num_envs)]
    for key, values in infos.items():
        if key.startswith("_"):
            continue
        if isinstance(values, dict):
            values = split_infos(values, num_envs)
        mask = infos.get("_" + key)
        if len(values) != num_envs or (mask is not None and len(mask) != num_envs):
            raise ValueError(f"info[{key!r}]: expected a value and a mask entry for each of {num_envs} envs")
        if mask is None or np.count_nonzero(mask) == num_envs:
            for info, value in zip(split, values, strict=False):
                info[key] = value
        else:
            for env in np.flatnonzero(mask).tolist():
                split[env][key] = values[env]
    return split
