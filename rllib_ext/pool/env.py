"""Defines the vector env that use_envpool gives each runner."""

import math
import os
import weakref
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
import ray
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.masking.sources import Probe, usual_source
from rl_bridges.bridge.masking.wiring import has_choices
from rl_bridges.bridge.notes import noted
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.spec import POOL, Spec
from rl_bridges.pool import make_vec
from rl_bridges.pool.scores import GameScores
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.errors import brief_space
from rllib_ext._upstream import leaves_observations_to_rllib
from rllib_ext.pool.scores import log_games
from rllib_ext.pool.seeds import pool_seeds

_pools_built_by: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class RunnerPool(VectorEnv):
    """Is an EnvPool task, made from an `env_config` of `task_id`, `eval_kwargs` and EnvPool's options.

    RLlib tells a vector env nothing about the runner it is for, and EnvPool takes its seeds and threads only
    when built. So the pool itself is built at the first reset, after `attach_pool`.
    """

    pool: Any = None  # Gymnasium also closes an env whose constructor failed

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        options = dict(env_config)
        if "num_envs" not in options:
            raise ValueError(
                'A pool is a vector env: leave gym_env_vectorize_mode at "vector_entry_point", as '
                "use_envpool sets it. Multi-agent configs cannot use a pool."
            )
        self.num_envs = options.pop("num_envs")
        self._task = options.pop("task_id")
        self._eval_options = options.pop("eval_kwargs", None) or {}
        self._options = options
        self._spaces = task_spaces(self._task, options)
        self._frames = Frames.for_space(self._spaces[0])
        self._convert: Any = self._frames or (lambda observations: observations)
        # RLlib's default modules take only floats, with channels last, and cannot act in a Box of integers.
        self._actions = ActionMap(self._spaces[1], as_vectors=True)
        self.single_observation_space, self.single_action_space = self._spaces[0], self._actions.space
        if frames := self._frames:
            spec = Spec(Codec(frames.space), False, self._actions, raw_frames=frames.raw_space, made_by=POOL)
            self.single_observation_space = spec.space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

        self.runner: Any = None
        self.seeds: list[int] = []
        self.num_threads = 0
        self._scores: GameScores | None = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`seed` is not used. RLlib passes the same one before every batch of whole episodes."""
        if self.pool is None:
            self._build()
        observations, infos = self.pool.reset(options=options)
        if self._scores is None and GameScores.applies_to(infos):
            self._scores = GameScores(self.num_envs)
        if self._scores is not None:
            self._scores.reset((options or {}).get("reset_mask", slice(None)))
        return self._convert(observations), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = self._actions.stacked(actions)
        observations, rewards, terminated, truncated, infos = self._built_pool().step(actions)
        if self._scores is not None:
            log_games(self._scores.add(np.arange(self.num_envs), terminated, truncated, infos), self.runner)
        return self._convert(observations), rewards, terminated, truncated, infos

    def give_bytes(self, spec: Spec) -> None:
        """Leaves the frames as bytes, which take a quarter of the room on their way to the network."""
        frames: Any = self._frames
        self._convert = frames.with_channels_last
        self.single_observation_space = noted(gym.spaces.Box(0, 255, frames.space.shape, np.uint8), spec)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def trial_reset(self) -> tuple[Any, dict[str, Any]]:
        """Resets another pool, so that this one's episodes stay as they were seeded."""
        return _trial_reset(self._task, self._options)

    def render(self) -> Any:
        return self._built_pool().render()

    @property
    def envs(self) -> list[Any]:
        """Callbacks render `env.unwrapped.envs[i]`, as a SyncVectorEnv has them."""
        return [_SubEnvView(self, env) for env in range(self.num_envs)]

    def close_extras(self, **kwargs: Any) -> None:
        if self.pool is not None:
            self.pool.close()

    def _built_pool(self) -> Any:
        if self.pool is None:
            raise RuntimeError("Reset the pool before you step or render it.")
        return self.pool

    def _build(self) -> None:
        if self.runner is None:
            raise RuntimeError(
                "The pool does not know its runner: the on_environment_created callback of use_envpool has "
                "been replaced in a dict. Set yours through config.callbacks(...)."
            )
        config = self.runner.config
        options = {**self._options, **(self._eval_options if config.in_evaluation else {})}
        check_options(options)
        self.num_threads = options.pop("num_threads", None) or min(self.num_envs, _cpus_of_this_process())
        self.seeds = seeds_of(self.runner, self.num_envs)
        pool = make_vec(self._task, self.num_envs, self.seeds, num_threads=self.num_threads, **options)
        check_same_spaces(self._spaces, (pool.single_observation_space, pool.single_action_space))
        # For `random_actions`.
        self.action_space.seed(self.seeds[0])
        self.pool, self.render_mode = pool, pool.render_mode
        self.metadata = pool.metadata


class _SubEnvView:
    def __init__(self, owner: RunnerPool, index: int) -> None:
        self._owner, self._index = owner, index

    def render(self) -> Any:
        return self._owner._built_pool().pool.render([self._index])[self._index]


def attach_pool(*, env_runner: Any, env: Any, **_: Any) -> None:
    """Completes a runner's pool, as an `on_environment_created` callback."""
    if isinstance(env, RunnerPool):
        env.runner = env_runner
        _require_an_encoder(env_runner.config, env.single_observation_space)


def _require_an_encoder(config: Any, space: gym.Space) -> None:
    is_raw = config.env is RunnerPool and isinstance(space, gym.spaces.Dict)
    if is_raw and leaves_observations_to_rllib(config):
        raise SpaceError(
            f"{config.env_config['task_id']} has Dict observations, for which RLlib's default module has no "
            "encoder. Call rllib_ext.use_spaces(config) too."
        )


def check_options(options: Mapping[str, Any]) -> None:
    for name, instead in (
        ("seed", "Set config.debugging(seed=...); every runner derives its own seeds from it."),
        ("env_seed", "Set config.debugging(seed=...); every runner derives its own seeds from it."),
        ("batch_size", "RLlib steps all of a runner's envs together."),
        ("autoreset_mode", "RLlib's runners need a reset on the step after an episode's end."),
        ("num_envs", "Set evaluation_config={'num_envs_per_env_runner': ...}."),
    ):
        if name in options:
            raise ValueError(f"use_envpool cannot pass {name} to EnvPool. {instead}")


def task_spaces(task: str, options: Mapping[str, Any]) -> tuple[gym.Space, gym.Space]:
    """Gives one env's two spaces. It raises for a task or an option that EnvPool does not know."""
    check_options(options)
    probe = make_vec(task, 1, seed=0, **options)
    probe.close()
    return probe.single_observation_space, probe.single_action_space


def has_a_mask(task: str, options: Mapping[str, Any]) -> bool:
    observations, actions = task_spaces(task, options)
    probe = Probe(lambda: _trial_reset(task, options)[1], lambda name: None)
    return has_choices(ActionMap(actions)) and bool(usual_source(root_of(Codec(observations)), probe))


def _trial_reset(task: str, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    with closing(make_vec(task, 1, seed=0, **options)) as probe:
        return probe.reset()


def saved_pool_options(config: Mapping[str, Any], in_evaluation: bool = False) -> tuple[str, Any] | None:
    """Gives the task and the options of the config in a checkpoint, if its env is a pool."""
    if getattr(config["env"], "source", config["env"]) is not RunnerPool:
        return None
    options = {k: v for k, v in config["env_config"].items() if k not in ("eval_kwargs", "use_spaces")}
    task = options.pop("task_id")
    return task, options | ((in_evaluation and config["env_config"].get("eval_kwargs")) or {})


def check_same_spaces(training: tuple[gym.Space, gym.Space], evaluation: tuple[gym.Space, gym.Space]) -> None:
    for name, expected, found in zip(("observation", "action"), training, evaluation, strict=True):
        if expected != found:
            raise ValueError(
                f"eval_kwargs change the {name} space: expected {brief_space(expected)}, found "
                f"{brief_space(found)}. One module serves both pools, so pass that option to both."
            )


def seeds_of(runner: Any, num_envs: int) -> list[int]:
    return pool_seeds(
        num_envs=num_envs,
        worker_index=runner.worker_index or 0,
        num_runners=runner.config.num_env_runners,
        in_evaluation=runner.config.in_evaluation,
        origin=_seed_origin(runner),
    )


def _seed_origin(runner: Any) -> tuple[int, ...] | None:
    """Gives what a pool's seeds follow from. It differs after an env failure, a restore and a restart."""
    earlier_pools = _pools_built_by[runner] = _pools_built_by.get(runner, -1) + 1
    if runner.config.seed is None or (
        _in_actor() and ray.get_runtime_context().was_current_actor_reconstructed
    ):
        return None
    # An evaluation runner's count depends on when it was last told.
    earlier_steps = 0 if runner.config.in_evaluation else int(runner.num_env_steps_sampled_lifetime)
    return int(runner.config.seed), earlier_pools, earlier_steps


def _in_actor() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().get_actor_id() is not None


def _cpus_of_this_process() -> int:
    if _in_actor():
        return max(1, math.floor(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    # Ray sets no limit for a driver.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
