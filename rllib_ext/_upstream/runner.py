"""Reaches the private state of RLlib's env runners, and of their group."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_runner import ENV_STEP_FAILURE
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_ext._upstream.episodes import EpisodeMaker

_RUNNER_METHODS = {
    "_sample": ["num_timesteps", "num_episodes", "explore", "random_actions", "force_reset"],
    "_try_env_reset": ["seed", "options"],
    "_try_env_step": ["actions"],
    "_make_on_episode_callback": ["which", "idx", "episodes"],
    "_increase_sampled_metrics": ["num_steps", "num_episodes_completed"],
    "_log_env_steps": ["metric", "num_steps"],
}
_RUNNER_FIELDS = [
    "_callbacks",
    "_device",
    "_done_episodes_for_metrics",
    "_env_to_module",
    "_metrics_num_env_steps_sampled",
    "_module_to_env",
    "_needs_initial_reset",
    "_ongoing_episodes_for_metrics",
    "_seed",
    "_weights_seq_no",
    "episodes_to_numpy",
]


class RunnerInternals:
    """Offers the private state of a SingleAgentEnvRunner under names of our own."""

    def __init__(self, runner: SingleAgentEnvRunner) -> None:
        self._runner = runner

    def moved_api(self) -> str | None:
        """Gives the first private name that is no longer what this module expects."""
        for name, parameters in _RUNNER_METHODS.items():
            method = getattr(SingleAgentEnvRunner, name, None)
            if method is None or _parameters(method) != parameters:
                return f"SingleAgentEnvRunner.{name}"
        for name in _RUNNER_FIELDS:
            if not hasattr(self._runner, name):
                return f"SingleAgentEnvRunner.{name}"
        try:
            ours = EpisodeMaker(None, None).episode("id", ([], [], [], []), 0, {}, 0, 0, (None, None))
        except AttributeError as error:
            return f"the fields of episodes ({error})"
        stock = SingleAgentEpisode()
        if _fields(ours) != _fields(stock):
            return "the fields of SingleAgentEpisode"
        if _fields(ours.rewards) != _fields(stock.rewards):
            return "the fields of InfiniteLookbackBuffer"
        return None

    @property
    def device(self) -> Any:
        return self._runner._device

    @property
    def seed(self) -> int | None:
        return getattr(self._runner, "_seed", None)

    @property
    def weights_seq_no(self) -> int:
        return self._runner._weights_seq_no

    @property
    def env_to_module(self) -> list[Any]:
        return self._runner._env_to_module.connectors

    @property
    def module_to_env(self) -> list[Any]:
        return self._runner._module_to_env.connectors

    @property
    def needs_reset(self) -> bool:
        return self._runner._needs_initial_reset

    def request_reset(self) -> None:
        self._runner._needs_initial_reset = True

    def note_reset(self) -> None:
        self._runner._ongoing_episodes_for_metrics.clear()
        self._runner._needs_initial_reset = False

    def reset_env(self) -> tuple[Any, list[dict]]:
        runner = self._runner
        result = runner._try_env_reset(seed=runner._seed if self.needs_reset else None, options=None)
        self.note_reset()
        return result

    def step_env(self, actions: Any) -> Any:
        """Gives the step's results, or None if the env failed and has been replaced."""
        result = self._runner._try_env_step(actions)
        return None if result is ENV_STEP_FAILURE else result

    def has_callback(self, event: str) -> bool:
        """Tells whether the user has one for this event."""
        nothing, functions = getattr(RLlibCallback, event), getattr(self._runner.config, f"callbacks_{event}")
        return any(
            not getattr(one, "__module__", "").startswith("rllib_ext.") for one in force_list(functions)
        ) or any(
            getattr(getattr(callback, event), "__func__", None) is not nothing
            for callback in self._runner._callbacks
        )

    def call_on_episode_end(self, env_index: int, episode: SingleAgentEpisode) -> None:
        episodes = {env_index: episode}
        SingleAgentEnvRunner._make_on_episode_callback(self._runner, "on_episode_end", env_index, episodes)

    def record_sample(self, steps: int, done: list[Any], unfinished: list[Any]) -> None:
        runner = self._runner
        runner._done_episodes_for_metrics.extend(done)
        for chunk in unfinished:
            runner._ongoing_episodes_for_metrics[chunk.id_].append(chunk)
        runner._log_env_steps(metric=runner._metrics_num_env_steps_sampled, num_steps=steps)
        runner._increase_sampled_metrics(steps, len(done))

    def forget_episodes_outside_metrics_window(self) -> None:
        """Every episode metric keeps only its last values, so logging earlier ones is wasted time."""
        runner = self._runner
        done = runner._done_episodes_for_metrics
        surplus = len(done) - max(1, int(np.ceil(runner.config.metrics_num_episodes_for_smoothing)))
        if surplus > 0:
            for episode in done[:surplus]:
                runner._ongoing_episodes_for_metrics.pop(episode.id_, None)
            del done[:surplus]


def _parameters(method: Any) -> list[str]:
    # Once a runner class has been made an actor, Ray has added a tracing parameter to its methods.
    return [name for name in inspect.signature(method).parameters if name not in ("self", "_ray_trace_ctx")]


def _fields(instance: Any) -> set[str]:
    slots = getattr(type(instance), "__slots__", ())
    return {name for name in slots if hasattr(instance, name)} | set(getattr(instance, "__dict__", ()))


def raise_from_remote_runners(group: Any, kind: type[Exception]) -> None:
    """Makes an EnvRunnerGroup raise its runners' errors of this kind, which it would log and retry."""
    manager = group._worker_manager

    def raising(fetch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            results = fetch(*args, **kwargs)
            failed = [result for result in results if not result.ok and isinstance(result.get(), kind)]
            for result in failed:
                manager.set_actor_state(result.actor_id, healthy=True)
            if failed:
                error = failed[0].get()
                raise getattr(error, "cause", error) from error
            return results

        return call

    manager.foreach_actor = raising(manager.foreach_actor)
    manager.fetch_ready_async_reqs = raising(manager.fetch_ready_async_reqs)
