"""Joins the train batch of PPO, APPO and IMPALA from whole arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.connectors import learner as stock
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import metrics as names
from ray.rllib.utils.metrics.utils import to_snake_case

from rl_bridges.nests import map_arrays
from rllib_ext.learner.joining import concatenated
from rllib_ext.learner.minibatches import take_rows

SHUFFLED_REAL_STEPS = "shuffled_real_steps"
"""With this entry in `learner_config_dict`, extra rows are dropped and the first epoch is shuffled too."""
_REPLACED = [
    stock.AddOneTsToEpisodesAndTruncate,
    stock.AddObservationsFromEpisodesToBatch,
    stock.AddColumnsFromEpisodesToTrainBatch,
    stock.AddTimeDimToBatchAndZeroPad,
    stock.AddStatesFromEpisodesToBatch,
    stock.BatchIndividualItems,
]
_KEPT = (stock.NumpyToTensor, stock.GeneralAdvantageEstimation)
_FLAGS = (Columns.LOSS_MASK, Columns.TERMINATEDS, Columns.TRUNCATEDS)


def obstacle_to_joining(pieces: list[Any], module: Any, episodes: Sequence[Any]) -> str | None:
    if type(episodes[0]) is not SingleAgentEpisode or list(module.keys()) != [DEFAULT_MODULE_ID]:
        return "there are several agents or modules"
    if module.is_stateful():
        return "the module is stateful"
    kinds = list(map(type, pieces))
    if foreign := [kind.__name__ for kind in kinds if kind not in (*_REPLACED, *_KEPT)]:
        return f"the learner connector {foreign[0]} needs single episodes"
    if kinds[: len(_REPLACED)] != _REPLACED or not set(kinds[len(_REPLACED) :]) <= set(_KEPT):
        return "the learner pipeline does not have RLlib's default pieces"
    outputs = episodes[0].extra_model_outputs.keys()
    if not all(len(episode) and episode.extra_model_outputs.keys() == outputs for episode in episodes):
        return "some episodes are empty, or have other model outputs than the rest"
    return None


def joined_batch(
    pieces: list[Any], module: Any, episodes: Sequence[Any], metrics: Any, options: Any
) -> MultiAgentBatch:
    """Gives and logs what a pipeline of these pieces does, but leaves the episodes as they are."""
    prefix = ALL_MODULES, names.LEARNER_CONNECTOR
    timers = [
        (*prefix, names.TIMERS, names.CONNECTOR_TIMERS, to_snake_case(type(p).__name__)) for p in pieces
    ]
    last = len(_REPLACED) - 1
    with metrics.log_time((*prefix, names.CONNECTOR_PIPELINE_TIMER)):
        for timer in timers[:last]:
            metrics.log_value(timer, 0.0)
        with metrics.log_time(timers[last]):
            batch = {DEFAULT_MODULE_ID: _columns(episodes, _last_flags(pieces[: last + 1], module))}
        # The remaining pieces ask the episodes only for their total length.
        whole = SingleAgentEpisode()
        whole.t = rows = len(batch[DEFAULT_MODULE_ID][Columns.REWARDS])
        for piece, timer in zip(pieces[last + 1 :], timers[last + 1 :], strict=True):
            with metrics.log_time(timer):
                batch = piece(
                    rl_module=module, batch=batch, episodes=[whole], shared_data={}, metrics=metrics
                )
    metrics.log_value((ALL_MODULES, names.LEARNER_CONNECTOR_SUM_EPISODES_LENGTH_IN), rows - len(episodes))
    metrics.log_value((ALL_MODULES, names.LEARNER_CONNECTOR_SUM_EPISODES_LENGTH_OUT), rows)
    columns = batch[DEFAULT_MODULE_ID]
    shuffles = bool(options.get(SHUFFLED_REAL_STEPS))
    if (shuffles or "seat" in episodes[0].custom_data) and Columns.ADVANTAGES in columns:
        columns = _without_extra_rows(columns, shuffles)
    return MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(columns)}, len(columns[Columns.REWARDS]))


def _without_extra_rows(columns: dict[str, Any], shuffles: bool) -> dict[str, Any]:
    """In short episodes, such as a seat's, these rows fill the minibatches and skew the advantages' scale."""
    rows = columns[Columns.LOSS_MASK].nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))] if shuffles else rows
    columns = map_arrays(partial(take_rows, rows=rows), dict(columns))
    advantages = columns[Columns.ADVANTAGES]
    deviation = advantages.std(correction=0).clamp(min=1e-4)
    return columns | {Columns.ADVANTAGES: (advantages - advantages.mean()) / deviation}


def _columns(episodes: Sequence[Any], last_flags: dict[str, np.ndarray]) -> dict[str, Any]:
    """Each episode gets an extra row, for its last observation's value. That row repeats the last action."""
    ends = np.cumsum([len(episode) + 1 for episode in episodes])
    is_step = np.ones(ends[-1], bool)
    is_step[ends - 1] = False
    with_extra_rows = partial(map_arrays, partial(np.take, indices=is_step.cumsum() - 1, axis=0))
    columns = {
        Columns.OBS: concatenated([episode.observations for episode in episodes]),
        Columns.ACTIONS: with_extra_rows(concatenated([episode.actions for episode in episodes])),
        Columns.REWARDS: np.zeros(len(is_step)),
    }
    columns[Columns.REWARDS][is_step] = concatenated([episode.rewards for episode in episodes])
    endings = [2 * (not episode.is_terminated) + bool(episode.is_truncated) for episode in episodes]
    for name, flags in last_flags.items():
        columns[name] = np.full(len(is_step), name == Columns.LOSS_MASK)
        columns[name][ends - 2], columns[name][ends - 1] = flags[endings].T
    for name in episodes[0].extra_model_outputs:
        if name not in (*columns, Columns.STATE_IN, Columns.STATE_OUT):
            columns[name] = with_extra_rows(
                concatenated([episode.extra_model_outputs[name] for episode in episodes])
            )
    return columns


def _last_flags(pieces: list[Any], module: Any) -> dict[str, np.ndarray]:
    """Gives the flags of the last step and of the extra row, by ending. They vary with Ray's release."""
    episodes = [
        SingleAgentEpisode(
            observations=[0.0, 0.0],
            actions=[0],
            rewards=[0.0],
            terminated=terminated,
            truncated=truncated,
            len_lookback_buffer=0,
        )
        for terminated in (True, False)
        for truncated in (False, True)
    ]
    batch: dict[str, Any] = {}
    for piece in pieces:
        batch = piece(rl_module=module, batch=batch, episodes=episodes, shared_data={})
    return {name: batch[DEFAULT_MODULE_ID][name].reshape(-1, 2) for name in _FLAGS}
