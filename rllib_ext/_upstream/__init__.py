"""Every use of RLlib's private API. Read this folder for a new Ray."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.core.models import configs
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner import ENV_STEP_FAILURE
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.metrics import ENV_TO_MODULE_CONNECTOR
from ray.rllib.utils.numpy import SMALL_NUMBER, flatten_inputs_to_1d_tensor
from ray.tune.registry import ENV_CREATOR, _global_registry

from rllib_ext._versions import ray_advice

# Attributes of AlgorithmConfig that can be set through its methods, but not read.
CONNECTOR_FACTORY = "_env_to_module_connector"
MODEL_CONFIG = "_model_config"
MODULE_SPEC = "_rl_module_spec"

# In older releases, SAC's critic appends the action to the observation, which must then be a vector.
SAC_NEEDS_A_VECTOR = not hasattr(configs, "MultiStreamEncoderConfig")

ENV_TO_MODULE_DEFAULTS = [
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
]
MODULE_TO_ENV_DEFAULTS = [
    module_to_env.GetActions,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.NormalizeAndClipActions,
    module_to_env.ListifyDataForVectorEnv,
]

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
    """The private state of a SingleAgentEnvRunner, under names of our own."""

    def __init__(self, runner: SingleAgentEnvRunner) -> None:
        self._runner = runner

    def moved_api(self) -> str | None:
        """The first private name that is no longer what this module expects."""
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

    def reset_env(self) -> tuple[Any, list[dict]]:
        runner = self._runner
        runner._ongoing_episodes_for_metrics.clear()
        result = runner._try_env_reset(seed=runner._seed if self.needs_reset else None, options=None)
        runner._needs_initial_reset = False
        return result

    def step_env(self, actions: Any) -> Any:
        """The step's results, or None if the env failed and has been replaced."""
        result = self._runner._try_env_step(actions)
        return None if result is ENV_STEP_FAILURE else result

    def has_callback(self, event: str) -> bool:
        nothing = getattr(RLlibCallback, event)
        return bool(getattr(self._runner.config, f"callbacks_{event}")) or any(
            getattr(getattr(callback, event), "__func__", None) is not nothing
            for callback in self._runner._callbacks
        )

    def call_on_episode_end(self, env_index: int, episode: SingleAgentEpisode) -> None:
        self._runner._make_on_episode_callback("on_episode_end", env_index, {env_index: episode})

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


@contextlib.contextmanager
def repeated_forward(module: Any, explore: bool) -> Iterator[Callable[..., dict[str, Any]]]:
    """The module's forward pass, for many calls in a row.

    Recent releases switch every submodule to eval mode and back in each call, which takes longer than a small
    network does. Here that happens once.
    """
    name = "forward_exploration" if explore else "forward_inference"
    forward, stock = getattr(module, name), getattr(TorchRLModule, name)
    if getattr(forward, "__func__", None) is not stock or not _only_switches_mode(name):
        yield forward
        return
    was_training = module.training
    module.eval()
    try:
        yield getattr(module, f"_{name}")
    finally:
        if was_training:
            module.train()


@functools.cache
def _only_switches_mode(name: str) -> bool:
    """Tries RLlib's method on a stand-in that has nothing else to offer."""
    calls: list[str] = []
    batch = object()

    def forward(given: Any) -> Any:
        calls.append("forward" if torch.is_grad_enabled() else "forward without gradients")
        return given

    module = SimpleNamespace(
        training=True, eval=lambda: calls.append("eval"), train=lambda: calls.append("train")
    )
    setattr(module, f"_{name}", forward)
    try:
        with torch.enable_grad():
            result = getattr(TorchRLModule, name)(module, batch)
    except Exception:
        return False
    return result is batch and calls == ["eval", "forward", "train"]


def seed_replay_buffer(*, algorithm: Any, **_: Any) -> None:
    """An `on_algorithm_init` callback. RLlib leaves the replay buffer's generator unseeded."""
    buffer: Any = getattr(algorithm, "local_replay_buffer", None)
    if algorithm.config.seed is not None and isinstance(getattr(buffer, "rng", None), np.random.Generator):
        buffer.rng = np.random.default_rng(algorithm.config.seed)


class EpisodeMaker:
    """Fills in episodes directly. The constructors inspect spaces and lengths anew for each one."""

    def __init__(self, observation_space: gym.Space | None, action_space: gym.Space | None) -> None:
        template = SingleAgentEpisode(observation_space=observation_space, action_space=action_space)
        self._observation_space, self._action_space = observation_space, action_space
        self._observations, self._infos, self._actions, self._rewards = (
            (buffer.space, buffer.space_struct)
            for buffer in (template.observations, template.infos, template.actions, template.rewards)
        )

    def episode(
        self,
        id_: str,
        data: tuple[Any, list[dict], Any, Any],
        lookback: int,
        extras: dict[str, tuple[Any, int]],
        t_started: int,
        length: int,
        times: tuple[float | None, float | None],
    ) -> SingleAgentEpisode:
        """`data` is observations, infos, actions and rewards. Each extra output has its own lookback."""
        observations, infos, actions, rewards = data
        episode = object.__new__(SingleAgentEpisode)
        episode.id_ = id_
        episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
        episode.observations = _buffer(observations, lookback, self._observations)
        episode.infos = _buffer(infos, lookback, self._infos)
        episode.actions = _buffer(actions, lookback, self._actions)
        episode.rewards = _buffer(rewards, lookback, self._rewards)
        episode.extra_model_outputs = {
            key: _buffer(values, own_lookback, (None, None)) for key, (values, own_lookback) in extras.items()
        }
        episode.is_terminated = episode.is_truncated = False
        episode.t_started = t_started
        episode.t = t_started + length
        episode._observation_space = self._observation_space
        episode._action_space = self._action_space
        episode._start_time, episode._last_step_time = times
        # Only MultiAgentEpisode reads these two.
        episode._last_added_observation = episode._last_added_infos = None
        episode._custom_data = {}
        return episode


def _buffer(data: Any, lookback: int, space: tuple[Any, Any]) -> InfiniteLookbackBuffer:
    buffer = object.__new__(InfiniteLookbackBuffer)
    buffer.data = data
    buffer.lookback = lookback
    buffer.finalized = type(data) is not list
    buffer._space, buffer._space_struct = space
    return buffer


def batched_form(connector: Any) -> Callable[[Any], Any] | None:
    """What one of RLlib's own env-to-module pieces does, as a function of a whole batch, if we have it."""
    if type(connector) is env_to_module.MeanStdFilter:
        if not connector._multi_agent and isinstance(connector.input_observation_space, gym.spaces.Box):
            return lambda observations: _filter_batch(connector, observations)
    elif type(connector) is FlattenObservations and not (
        connector._multi_agent or connector._as_learner_connector
    ):
        return lambda observations: _flatten_batch(connector, observations)
    return None


def _flatten_batch(connector: Any, observations: Any) -> np.ndarray:
    if connector._keys_to_remove:
        observations = {
            key: part for key, part in observations.items() if key not in connector._keys_to_remove
        }
    return flatten_inputs_to_1d_tensor(observations, connector._input_obs_base_struct, batch_axis=True)


def _filter_batch(connector: Any, batch: np.ndarray) -> np.ndarray:
    """MeanStdFilter, bit for bit: each row joins the statistics and is then normalised with them."""
    if connector._filters is None:
        connector._init_new_filters()
    filter_ = connector._filters[None]
    stats = filter_.running_stats
    if not connector._update_stats:
        return filter_(batch, update=False)
    if stats.num_pushes == 0 or batch.ndim == 1 or batch.shape[1:] != stats.shape:
        return np.stack([filter_(row) for row in batch])

    # `filter_.buffer` stays behind: the connector never reads it.
    rows = batch.astype(np.float64)
    counts = stats.num_pushes + np.arange(1.0, len(rows) + 1)
    means = _running_means(stats.mean_array, rows, counts)
    counts = counts.reshape(-1, *[1] * stats.mean_array.ndim)
    deltas, centred = rows - means[:-1], rows - means[1:]
    squares = deltas * centred
    sums = _running_sums(stats.sum_sq_diff_array, squares)
    stats.num_pushes += len(rows)
    stats.num_pushes_delta += len(rows)
    stats.mean_array[...] = means[-1]
    stats.mean_delta_array[...] = _running_sums(stats.mean_delta_array, deltas / counts)[-1]
    stats.sum_sq_diff_array[...] = sums[-1]
    stats.sum_sq_diff_delta_array[...] = _running_sums(stats.sum_sq_diff_delta_array, squares)[-1]

    result = centred if filter_.demean else batch
    if filter_.destd:
        variances = (sums / (counts - 1)).astype(np.float32)
        result = result / (np.sqrt(np.maximum(0, variances)) + SMALL_NUMBER)
    if filter_.clip:
        result = np.clip(result, -filter_.clip, filter_.clip)
    return result.astype(batch.dtype)


def _running_means(mean: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean before the first row and after each. A closed form would round differently."""
    means = [mean]
    for row, count in zip(rows, counts.tolist(), strict=True):
        mean = mean + (row - mean) / count
        means.append(mean)
    return np.array(means)


def _running_sums(start: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.cumsum(np.concatenate([start[None], terms]), axis=0)[1:]


def require_known_config(config: Any) -> None:
    for name in (CONNECTOR_FACTORY, MODEL_CONFIG, MODULE_SPEC):
        if name not in vars(config):
            raise RuntimeError(f"This Ray has changed AlgorithmConfig.{name}. {ray_advice()}")


def is_frozen(config: Any) -> bool:
    return bool(vars(config).get("_is_frozen"))


def takes_only_vectors(config: Any) -> bool:
    """CQL and TQC read the shape of their observations, which a dict has not."""
    names = {"SACConfig"} if SAC_NEEDS_A_VECTOR else {"CQLConfig", "TQCConfig"}
    return any(cls.__name__ in names for cls in type(config).__mro__)


def registered_env_creator(name: str) -> Callable[[Any], Any] | None:
    return _global_registry.get(ENV_CREATOR, name) if _global_registry.contains(ENV_CREATOR, name) else None


def stock_flatten_options(connector: Any) -> tuple[Any, ...] | None:
    """For RLlib's own FlattenObservations, the options that make it do more than flatten everything."""
    if type(connector) is not FlattenObservations:
        return None
    return connector._agent_ids, getattr(connector, "_keys_to_remove", None)


def come_from_a_runner(connector_arguments: dict[str, Any]) -> bool:
    return connector_arguments.get("metrics_prefix_key") == (ENV_TO_MODULE_CONNECTOR,)


def syncs_after_each_iteration(config: Any) -> bool:
    """APPO and IMPALA merge their runners' states only when they happen to send out new weights."""
    return not config._dont_auto_sync_env_runner_states


def raise_from_remote_runners(group: Any, kind: type[Exception]) -> None:
    """Make an EnvRunnerGroup raise its runners' errors of this kind, which it would log and retry."""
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
