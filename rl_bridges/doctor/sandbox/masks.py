"""Finds an env's action mask, and turns the script's actions into legal ones."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rl_bridges.bridge.masking.sources import (
    USUAL_KEYS,
    USUAL_METHODS,
    method_of,
    needs_no_argument,
    row_of_infos,
)
from rl_bridges.bridge.random_actions import MaskedActions, keys_of_usual_mask, without_stand_ins
from rl_bridges.doctor.sandbox.snapshots import row_of, snapshot
from rl_bridges.nests import part_at
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.tree import is_ragged


class MaskMethod(NamedTuple):
    name: str
    masks_of_all_envs: Callable[[], Sequence[Any]]


class MaskFollower:
    """Finds the mask as `action_mask=True` does. `env` has Gymnasium's interface; `built` is the user's."""

    has_found_one = False

    def __init__(self, env: Any, built: Any, num_envs: int | None) -> None:
        self._env, self._num_envs = env, num_envs
        prefix = "single_" if num_envs else ""
        observations = getattr(env, f"{prefix}observation_space")
        self._space, self._has_lists = getattr(env, f"{prefix}action_space"), is_ragged(observations)
        # What a mask for a variable-length action means depends on roles, which the doctor does not know.
        self._applies = not is_ragged(self._space)
        self.not_followed = ""
        """It holds the path of such a mask, once one has been seen."""
        self._keys = keys_of_usual_mask(observations)
        self.method = _mask_method(built, num_envs) if not self._keys else None
        self.activity = self.method and f"{self.method.name}()"
        """It is set if finding a legal action runs the user's code."""
        self._sampler: MaskedActions | None = None
        self.faults: dict[str, str] = {}
        """It maps a mask's path to why it does not fit. The script's action is then played."""

    def legal(self, action: Any, obs: Any, info: Any, done: Any, salt: object) -> Any:
        """The same arguments give the same action, in every process."""
        path, masks = self._masks(obs, info)
        self.has_found_one |= bool(path)
        if not (path and self._applies):
            self.not_followed = self.not_followed or path
            return action
        rows = list(iterate(self._env.action_space, action)) if self._num_envs else [action]
        for env, mask in enumerate(masks[: len(rows)]):
            if mask is not None:
                try:
                    rows[env] = self._draw_legal(mask, zlib.crc32(repr((salt, env, rows[env])).encode()))
                except SpaceError as error:
                    self.faults.setdefault(path, without_stand_ins(error))
        if not self._num_envs:
            return rows[0]
        return concatenate(self._space, rows, create_empty_array(self._space, self._num_envs))

    def _masks(self, obs: Any, info: Any) -> tuple[str, list[Any]]:
        """Returns the mask's path, or "" if there is none, and each env's mask or None."""
        count = self._num_envs
        if self._keys:
            with suppress(LookupError, TypeError):  # the check of the values reports that
                path, value = "".join(f"[{key!r}]" for key in self._keys), snapshot(part_at(obs, self._keys))
                return f"obs{path}", [row_of(value, env, count) for env in range(count)] if count else [value]
        if self.method:
            return f"{self.method.name}()", list(self.method.masks_of_all_envs())
        for key in (key for key in USUAL_KEYS if isinstance(info, Mapping) and key in info):
            if not count:
                return f"info[{key!r}]", [info[key]]
            has = np.broadcast_to(info.get(f"_{key}", True), count)
            return f"info[{key!r}]", [row_of_infos(info[key], i) if has[i] else None for i in range(count)]
        return "", []

    def _draw_legal(self, mask: Any, seed: int) -> Any:
        if self._has_lists and isinstance(self._space, spaces.Discrete):
            with suppress(ValueError):  # beside a list, a mask may end with the last item
                mask = np.pad(mask, (0, int(self._space.n) - len(mask))) if np.ndim(mask) == 1 else mask
        self._sampler = self._sampler or MaskedActions(self._space, mask)
        return self._sampler.draw(*MaskedActions.inputs([mask]), np.random.default_rng(seed))[0]


def masks_as_one_info(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Gathers the masks in each env's info into one info, as a Gymnasium vector env has them."""
    keys = (key for key in USUAL_KEYS if any(key in info for info in infos))
    return {key: [snapshot(info.get(key)) for info in infos] for key in keys}


def sub_envs_of(env: Any, num_envs: int | None) -> Sequence[Any]:
    """Those in other processes are left out, since asking one for a method that it lacks can end it."""
    return getattr(getattr(env, "unwrapped", env), "envs", ()) if num_envs else [env]


def _mask_method(env: Any, num_envs: int | None) -> MaskMethod | None:
    for name in USUAL_METHODS:
        methods: list[Any] = [method_of(one, name) for one in sub_envs_of(env, num_envs)]
        if methods and all(map(needs_no_argument, methods)):
            return MaskMethod(name, lambda own=methods: [method() for method in own])  # type: ignore[misc]
    return None
