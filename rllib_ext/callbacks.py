"""Callbacks beside the algorithm. They pass on runners' SpaceErrors, and keep the runners up to date."""

from collections.abc import Iterator
from typing import Any

from gymnasium.spaces import Dict
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.notes import note_on
from rl_bridges.spaces.codec import registrations_of
from rllib_ext._upstream import seed_replay_buffer, syncs_after_each_iteration
from rllib_ext._upstream.runner import RunnerInternals, raise_from_remote_runners
from rllib_ext._upstream.sampling import CheckedSampling
from rllib_ext.connectors.normalize import NormalizeObservations, normalizer_among
from rllib_ext.env.vector import hook_of
from rllib_ext.learner.off_policy import use_columnar_replay
from rllib_ext.recorded_actions import require_known_units
from rllib_ext.restoring import guard_restoring


def begin_run(*, algorithm: Any, **_: Any) -> None:
    for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
        raise_from_remote_runners(group, SpaceError)
    guard_restoring(algorithm)
    config = algorithm.config
    # Only now are the spaces known, so that checkpoints can do without the other registrations.
    if algorithm.spaces:
        used = [cls for codec in _codecs(algorithm.spaces) for cls in registrations_of(codec)]
        for hook in filter(None, map(hook_of, (config, algorithm.evaluation_config))):
            hook.settings.registrations.keep_only(used)
        if getattr(algorithm.env_runner, "env", None) is None and (ours := hook_of(config)):
            ours.give_hints(config, *algorithm.spaces[INPUT_ENV_SINGLE_SPACES])
    if config.is_offline and (own := hook_of(config)) and own.requested.is_strict:
        try:
            require_known_units(config, config.action_space or algorithm.spaces[INPUT_ENV_SINGLE_SPACES][1])
        except SpaceError:
            algorithm.cleanup()
            raise
    is_shared = config.merge_env_runner_states and config.broadcast_env_runner_states
    if _normalizer(algorithm) and config.num_env_runners and not is_shared:
        algorithm.cleanup()  # `stop` needs a finished constructor
        raise ValueError(
            "normalize=True needs merge_env_runner_states and broadcast_env_runner_states. Without them, "
            "the runners do not sample with the statistics that evaluation and checkpoints get."
        )


def end_iteration(*, algorithm: Any, **_: Any) -> None:
    end_evaluation(algorithm=algorithm)  # in case one failed
    normalizer = None if syncs_after_each_iteration(algorithm.config) else _normalizer(algorithm)
    if normalizer and (merged := _gather(algorithm, normalizer)):
        _send(merged, algorithm.env_runner_group, algorithm.config)


def begin_evaluation(*, algorithm: Any, **_: Any) -> None:
    """RLlib sends a local evaluation runner no state, and remote ones that of the iteration before."""
    _tell_training_runner(algorithm, is_evaluating=True)
    normalizer = _normalizer(algorithm)
    if normalizer is None:
        return
    if not algorithm.config.evaluation_parallel_to_training:
        _gather(algorithm, normalizer)
    if algorithm.eval_env_runner_group is None:
        normalizer.frozen = True  # the training runner evaluates
        return
    _send(normalizer.get_state(), algorithm.eval_env_runner_group, algorithm.config)


def end_evaluation(*, algorithm: Any, **_: Any) -> None:
    _tell_training_runner(algorithm, is_evaluating=False)
    if normalizer := _normalizer(algorithm):
        normalizer.frozen = False


def replace_statistics(algorithm: Any, statistics: dict[str, Any]) -> None:
    """Gives them to a single-agent run, as a restore would."""
    normalizer = _normalizer(algorithm)
    assert normalizer
    normalizer.set_state({"agents": [[None, statistics]]})
    _send(normalizer.get_state(), algorithm.env_runner_group, algorithm.config, local_env_runner=False)


CALLBACKS: dict[str, list[Any]] = {
    "callbacks_on_algorithm_init": [begin_run, seed_replay_buffer, use_columnar_replay],
    "callbacks_on_train_result": [end_iteration],
    "callbacks_on_evaluate_start": [begin_evaluation],
    "callbacks_on_evaluate_end": [end_evaluation],
}


def _tell_training_runner(algorithm: Any, is_evaluating: bool) -> None:
    evaluates = algorithm.eval_env_runner_group is None and algorithm.env_runner_group is not None
    if evaluates and isinstance(algorithm.env_runner, CheckedSampling):
        algorithm.env_runner.set_evaluating(is_evaluating)


def _normalizer(algorithm: Any) -> NormalizeObservations | None:
    """Gives the copy that checkpoints hold. An offline algorithm has none."""
    if algorithm.env_runner_group is None:
        return None
    if algorithm.env_runner is None:
        return normalizer_among(algorithm.env_to_module_connector.connectors)
    return normalizer_among(RunnerInternals(algorithm.env_runner).env_to_module)


def _gather(algorithm: Any, normalizer: NormalizeObservations) -> dict[str, Any] | None:
    states = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.get_state(components=[COMPONENT_ENV_TO_MODULE_CONNECTOR]),
        local_env_runner=False,
        timeout_seconds=algorithm.config.sync_filters_on_rollout_workers_timeout_s,
    )
    own = [state[COMPONENT_ENV_TO_MODULE_CONNECTOR][NormalizeObservations.__name__] for state in states]
    return normalizer.merge_states(own) if own else None


def _send(statistics: dict[str, Any], group: Any, config: Any, **options: Any) -> None:
    """Waits for the runners, since RLlib drops a call without waiting while an earlier one is under way."""
    state = {COMPONENT_ENV_TO_MODULE_CONNECTOR: {NormalizeObservations.__name__: statistics}}
    group.foreach_env_runner(
        lambda runner: runner.set_state(state),
        timeout_seconds=config.sync_filters_on_rollout_workers_timeout_s,
        **options,
    )


def _codecs(spaces: dict[str, Any]) -> Iterator[Codec]:
    for space in spaces[INPUT_ENV_SINGLE_SPACES]:
        by_agent = space.values() if isinstance(space, Dict) else ()
        for one in (space, *by_agent):
            note = note_on(one)
            if codec := getattr(getattr(note, "decoder", note), "codec", None):
                yield codec
