"""Knows RLlib's own connector pieces: the default ones, their options, and their work on a batch."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.utils.metrics import ENV_TO_MODULE_CONNECTOR
from ray.rllib.utils.numpy import SMALL_NUMBER, flatten_inputs_to_1d_tensor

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


def batched_form(connector: Any) -> Callable[[Any], Any] | None:
    """Gives what one of RLlib's own env-to-module pieces does as a function of a batch, if we have it."""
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
    """Does MeanStdFilter bit for bit: each row joins the statistics and is then normalised with them."""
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
    """Gives the mean before the first row and after each. A closed form would round differently."""
    means = [mean]
    for row, count in zip(rows, counts.tolist(), strict=True):
        mean = mean + (row - mean) / count
        means.append(mean)
    return np.array(means)


def _running_sums(start: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.cumsum(np.concatenate([start[None], terms]), axis=0)[1:]


def stock_flatten_options(connector: Any) -> tuple[Any, ...] | None:
    """Gives the options that make RLlib's own FlattenObservations do more than flatten everything."""
    if type(connector) is not FlattenObservations:
        return None
    return connector._agent_ids, getattr(connector, "_keys_to_remove", None)


def come_from_a_runner(connector_arguments: dict[str, Any]) -> bool:
    return connector_arguments.get("metrics_prefix_key") == (ENV_TO_MODULE_CONNECTOR,)
