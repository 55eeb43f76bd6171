import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_bridges.compat.robosuite.rendering import fix_rendering
from rl_bridges.spaces.errors import brief

_RENDER_SIZE = 256


def make_env(task: str, seed: int | None = None, **robosuite_kwargs: Any) -> gym.Env:
    """Builds `robosuite.make(task, **robosuite_kwargs)` as a Gymnasium env, with rendering repaired.

    Observations are a Dict of what robosuite returns, in its dtypes, with sorted keys. `seed` seeds the
    action space and a first `reset()` that is given none. `robots` defaults to one Panda for each arm.
    `render_mode="rgb_array"` is accepted beside robosuite's own arguments.
    """
    render_mode = robosuite_kwargs.pop("render_mode", None)
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f'render_mode must be None or "rgb_array", not {render_mode!r}')
    fix_rendering()
    import robosuite

    defaults = {
        "robots": ["Panda", "Panda"] if task.startswith("TwoArm") else "Panda",
        "has_offscreen_renderer": bool(robosuite_kwargs.get("use_camera_obs", True) or render_mode),
    }
    # Copied, because an env changes its placement sampler and one factory hands the same one to all.
    kwargs = defaults | copy.deepcopy(robosuite_kwargs)
    if render_mode and not kwargs["has_offscreen_renderer"]:
        raise ValueError('render_mode="rgb_array" needs has_offscreen_renderer=True')
    return RobosuiteEnv(robosuite.make(task, seed=seed, **kwargs), seed, render_mode)


class RobosuiteEnv(gym.Env):
    """Wraps robosuite's own env, which is `.robosuite_env`."""

    def __init__(self, env: Any, seed: int | None, render_mode: str | None) -> None:
        self.robosuite_env = env
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": env.control_freq}
        self._first_seed = seed
        self._started = False
        # With its horizon switched off, robosuite's `done` means only that the task ended the episode.
        self._horizon = None if env.ignore_done else env.horizon
        env.ignore_done = True
        env.rng = _NameSortingGenerator(env.rng.bit_generator)

        sample = self._reset_simulation(rebuild=False)
        self._boxes = {key: _box_for(sample[key]) for key in sorted(_lasting_keys(env, sample))}
        self.observation_space = spaces.Dict(dict(self._boxes))
        low, high = env.action_spec
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32), seed=seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if seed is None and not self._started:
            seed = self._first_seed
        super().reset(seed=seed)
        env = self.robosuite_env
        # In place, because robosuite's objects keep references to the generator.
        env.rng.bit_generator.state = self.np_random.bit_generator.state
        _share_generator(getattr(env, "placement_initializer", None), env.rng)
        # Object sizes are drawn when the model is built, so a seed only decides them through a rebuild.
        observation = self._reset_simulation(rebuild=env.hard_reset or seed is not None)
        self.np_random.bit_generator.state = env.rng.bit_generator.state
        self._started = True
        return self._convert(observation), {}

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        if not self._started:
            raise gym.error.ResetNeeded("Call reset() before step()")
        action = np.array(action, dtype=np.float64)
        if action.shape != self.action_space.shape:
            raise ValueError(f"action: expected shape {self.action_space.shape}, found {action.shape}")
        if not np.isfinite(action).all():
            raise ValueError(f"action: expected finite values, found {brief(action)}")
        observation, reward, terminated, info = self.robosuite_env.step(action)
        truncated = self._horizon is not None and self.robosuite_env.timestep >= self._horizon
        return self._convert(observation), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        env = self.robosuite_env
        camera = env.render_camera[0] if env.render_camera else None
        bottom_up = env.sim.render(width=_RENDER_SIZE, height=_RENDER_SIZE, camera_name=camera)
        return bottom_up[::-1].copy()

    def close(self) -> None:
        self.robosuite_env.close()

    def _reset_simulation(self, rebuild: bool) -> dict[str, Any]:
        env = self.robosuite_env
        configured, env.hard_reset = env.hard_reset, rebuild
        try:
            return env.reset()
        finally:
            env.hard_reset = configured

    def _convert(self, observation: dict[str, Any]) -> dict[str, np.ndarray]:
        return {key: np.array(observation[key], box.dtype, order="C") for key, box in self._boxes.items()}


class _NameSortingGenerator(np.random.Generator):
    """PickPlace and NutAssembly choose an object from a set of names, whose order differs by process."""

    def choice(self, a: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(a, list) and not args and not kwargs and all(isinstance(item, str) for item in a):
            a = sorted(a)
        return super().choice(a, *args, **kwargs)


def _share_generator(sampler: Any, rng: np.random.Generator) -> None:
    """A placement sampler that the user supplies has an unseeded generator of its own."""
    if sampler is not None:
        sampler.rng = rng
        for part in getattr(sampler, "samplers", {}).values():
            _share_generator(part, rng)


def _lasting_keys(env: Any, observation: dict[str, Any]) -> list[str]:
    """Where each reset draws another object, its keys come and go; `object-state` holds their values."""
    if getattr(env, "single_object_mode", 0) != 1:
        return list(observation)
    passing = {name for name, observable in env._observables.items() if observable.modality == "object"}
    return [key for key in observation if key not in passing]


def _box_for(sample: Any) -> spaces.Box:
    array = np.asarray(sample)
    if array.ndim == 3 and array.dtype.kind in "iu":  # a camera frame or a segmentation
        limits = np.iinfo(array.dtype)
        return spaces.Box(limits.min, limits.max, array.shape, array.dtype.type)
    # Some sensors give an int or a bool on one step and a float on the next.
    return spaces.Box(-np.inf, np.inf, array.shape, np.float32 if array.dtype == np.float32 else np.float64)
