"""Keeps what it takes to build a raw pool again, since EnvPool can neither reseed nor pickle one."""

import difflib
import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_bridges._extras import require_extra
from rl_bridges.pool.rendering import require_opengl
from rl_bridges.pool.seeds import Seed, spread_seed
from rl_bridges.pool.trial import require_survivable
from rl_bridges.spaces.errors import brief, shortened

_RENDER_OPTIONS = ("render_mode", "render_env_id", "render_width", "render_height", "render_camera_id")
_SET_PER_RAW_POOL = ("num_envs", "batch_size", "seed", "env_seed")
# EnvPool's C++ uses these as sizes without looking at them.
_SMALLEST = {
    "num_threads": 0,
    "max_episode_steps": 1,
    "frame_skip": 1,
    "frame_stack": 1,
    "stack_num": 1,
    "noop_max": 1,
    "img_height": 1,
    "img_width": 1,
}
# Besides flags, these need no trial: they are checked above, or never reach a task's own code.
_HARMLESS = {*_SMALLEST, "thread_affinity_offset", "render_mode", "render_env_id"}
# What the Atari wrappers of Gymnasium and Stable-Baselines3 call EnvPool's options.
_OTHER_NAMES = {
    "frame_stack": ("stack_num",),
    "n_stack": ("stack_num",),
    "stack_size": ("stack_num",),
    "screen_size": ("img_height", "img_width"),
    "grayscale_obs": ("gray_scale",),
    "terminal_on_life_loss": ("episodic_life",),
    "clip_reward": ("reward_clip",),
}


@dataclass(frozen=True)
class Recipe:
    task: str
    options: Mapping[str, Any]
    seeds: tuple[int, ...]
    batch_size: int

    @classmethod
    def for_task(cls, task: str, num_envs: int, seed: Seed, options: Mapping[str, Any]) -> "Recipe":
        options = dict(options)
        _check_task(task)
        _check_count("num_envs", num_envs, 1)
        batch_size = options.pop("batch_size", None)
        if batch_size is not None:
            _check_count("batch_size", batch_size, 0)
            if batch_size > num_envs:
                raise ValueError(f"batch_size: expected at most num_envs ({num_envs}), found {batch_size}")
        env_seed = options.pop("env_seed", None)
        if env_seed is not None and seed is not None:
            raise ValueError("Pass seed or env_seed, not both.")
        if options.pop("env_type", "gymnasium") not in ("gym", "gymnasium"):
            raise ValueError('Only Gymnasium pools are supported: leave out env_type, or pass "gymnasium".')
        _check_options(task, options)
        seeds = spread_seed(seed if env_seed is None else env_seed, int(num_envs))
        return cls(task, options, tuple(seeds), int(batch_size or num_envs))

    @classmethod
    def of_raw_pool(cls, raw: Any) -> "Recipe":
        _check_raw_pool(raw)
        config = raw.spec.config._asdict()
        task, defaults = _closest_task(raw)
        options = {
            name: value
            for name, value in config.items()
            if name not in _SET_PER_RAW_POOL and value != defaults[name]
        }
        if _from_pixels(raw):
            options["from_pixels"] = True
            options.update({name: config[name] for name in _RENDER_OPTIONS if name in config})
        options.update(
            {name: getattr(raw, f"_{name}") for name in _RENDER_OPTIONS if hasattr(raw, f"_{name}")}
        )
        count = config["num_envs"]
        seeds = config["env_seed"] or range(config["seed"], config["seed"] + count)
        return cls(task, options, tuple(seeds), config["batch_size"] or count)

    @property
    def family(self) -> str:
        """Names the task's package in EnvPool, such as "atari" or "mujoco.dmc"."""
        return _registry().specs[self.task][0].removeprefix("envpool.")

    @property
    def renders_with_opengl(self) -> bool:
        return self.family.startswith("mujoco")

    def spec(self) -> Any:
        """Returns EnvPool's description of the task, without starting a thread."""
        self._try_options()
        try:
            spec = _registry().make_spec(self.task, **self.options)
        except TypeError as error:
            raise TypeError(
                f"{self.task}: an option has the wrong type in {shortened(str(dict(self.options)), 400)}"
            ) from error
        return spec

    def build(self, seeds: Sequence[int], **overrides: Any) -> Any:
        options = {**self.options, **overrides}
        return _registry().make_gymnasium(
            self.task, num_envs=len(seeds), seed=seeds[0], env_seed=list(seeds), **options
        )

    def _try_options(self) -> None:
        if self.options.get("from_pixels"):
            require_opengl(self.task)
        own = {name: value for name, value in self.options.items() if name not in _HARMLESS}
        if not all(isinstance(value, bool) for value in own.values()):
            sizes = {name: self.options[name] for name in _SMALLEST.keys() & self.options.keys()}
            sizes.pop("num_threads", None)
            require_survivable(self.task, own | sizes)


def has_many_players(task: Any) -> bool:
    _check_task(task)
    return bool(_registry().specs[task][2].get("max_num_players", 1) > 1)


def is_raw_pool(candidate: object) -> bool:
    """Tells whether EnvPool made `candidate`, without importing EnvPool."""
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(candidate, module.EnvPoolMixin)


def _registry() -> Any:
    if sys.modules.get("envpool") is None:
        require_extra("envpool", "envpool")
    return importlib.import_module("envpool.registration").registry


def _near(name: str, known: Iterable[str]) -> str:
    by_lowercase = {one.lower(): one for one in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=4)
    return f" Did you mean {', '.join(by_lowercase[match] for match in matches)}?" if matches else ""


def _check_task(task: object) -> None:
    if not isinstance(task, str):
        raise TypeError(f'task: expected a name such as "CartPole-v1", found {brief(task)}')
    known = _registry().specs
    if task not in known:
        # Gymnasium's spellings of an Atari game, which EnvPool calls Pong-v5.
        bare = task.removeprefix("ALE/").replace("NoFrameskip", "")
        raise ValueError(f"EnvPool has no task {task!r}.{_near(bare, known)} See envpool.list_all_envs().")


def _check_count(name: str, value: object, smallest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name}: expected an int, found {brief(value)}")
    if value < smallest:
        raise ValueError(f"{name}: expected {smallest} or more, found {value}")


def _check_options(task: str, options: Mapping[str, Any]) -> None:
    module, spec_name, _ = _registry().specs[task]
    fields = getattr(importlib.import_module(module), spec_name).gen_config._fields
    known = {*fields, *_RENDER_OPTIONS, "from_pixels"}
    for name, value in options.items():
        if name not in known:
            hint = _near(name, known) or f" It has {', '.join(sorted(known))}."
            if own := [one for one in _OTHER_NAMES.get(name, ()) if one in known]:
                hint = f" EnvPool calls it {' and '.join(own)}."
            raise TypeError(f"{task} has no option {name!r}.{hint}")
        if name in _SMALLEST:
            _check_count(name, value, _SMALLEST[name])


def _check_raw_pool(raw: Any) -> None:
    if isinstance(raw, str):
        raise TypeError(
            f"Expected a pool, found a task's name. Call EnvPoolVectorEnv.make({raw!r}, num_envs=...)."
        )
    if not is_raw_pool(raw):
        raise TypeError(
            f"Expected a pool from envpool.make_gymnasium(...), without wrappers, found {type(raw).__name__}."
        )
    if not hasattr(raw, "single_action_space"):
        raise TypeError("This pool has the dm_env interface. Make it with envpool.make_gymnasium(...).")
    if not hasattr(raw.spec, "gen_config"):
        raise TypeError(
            "This pool has lost its spec, as happens in gymnasium.make_vec. "
            "Make it with envpool.make_gymnasium(...)."
        )


def _from_pixels(raw: Any) -> bool:
    return type(raw.spec).__name__.endswith("PixelEnvSpec")


def _closest_task(raw: Any) -> tuple[str, dict[str, Any]]:
    """Finds the task whose default config differs least from the pool's, since a pool has no name."""
    spec_class, config = type(raw.spec), raw.spec.config
    candidates = {}
    for task, (module, spec_name, options) in _registry().specs.items():
        if _from_pixels(raw):
            spec_name = spec_name.removesuffix("EnvSpec") + "PixelEnvSpec"
        if module in sys.modules and vars(sys.modules[module]).get(spec_name) is spec_class:
            candidates[task] = spec_class.gen_config(**options)
    if not candidates:
        raise TypeError(f"{type(raw).__name__} belongs to no task in envpool.list_all_envs().")
    task = min(
        candidates, key=lambda name: sum(a != b for a, b in zip(candidates[name], config, strict=True))
    )
    return task, candidates[task]._asdict()
