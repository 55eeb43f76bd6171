"""Makes DQN and SAC save their buffer, warm up after a restore, and refuse what a buffer gets wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray.rllib.utils import force_list
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

from rllib_ext._upstream import replay as internals
from rllib_ext._upstream.metrics import aggregate
from rllib_ext._versions import untested_ray
from rllib_ext.learner.replay import longest_run

_COMPONENT = "local_replay_buffer"
_OURS = (
    "The buffer of rl-bridges has no such fault. It serves one agent, or use_players, with RLlib's own "
    "training step and replay_buffer_config type; with a learner connector, the prioritized one (alpha=0 "
    "makes that uniform)."
)


def guard_replay(algorithm: Any) -> None:
    """Patches the instance, because Tune and `from_checkpoint` choose the class, and checkpoints name it."""
    for name, guard in (
        ("training_step", _training_step),
        ("get_state", _get_state),
        ("set_state", _set_state),
    ):
        setattr(algorithm, name, partial(guard, algorithm, getattr(algorithm, name)))


def fill_buffer(algorithm: Any) -> None:
    metrics = algorithm.metrics
    with metrics.log_time((names.TIMERS, names.ENV_RUNNER_SAMPLING_TIMER)):
        episodes, results = internals.sample_with_metrics(algorithm)
    if untested_ray():
        metrics.aggregate(results, key=names.ENV_RUNNER_RESULTS)
    else:
        aggregate(metrics, results, names.ENV_RUNNER_RESULTS)
    with metrics.log_time((names.TIMERS, names.REPLAY_BUFFER_ADD_DATA_TIMER)):
        algorithm.local_replay_buffer.add(episodes)


def _training_step(algorithm: Any, step: Callable[[], Any]) -> Any:
    config, buffer = algorithm.config, algorithm.local_replay_buffer
    if isinstance(buffer, EpisodeReplayBuffer):
        _refuse_faults(buffer, config)
    added = getattr(buffer, "get_added_timesteps", None)
    steps = algorithm.metrics.peek(
        (names.ENV_RUNNER_RESULTS, names.NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0
    )
    # RLlib counts the steps of the whole run, of which a restored buffer may hold none.
    if added and added() < config.num_steps_sampled_before_learning_starts <= steps:
        return fill_buffer(algorithm)
    return step()


def _refuse_faults(buffer: Any, config: Any) -> None:
    name, n_step = type(buffer).__name__, config.n_step
    if longest_run(n_step) > 1 and type(buffer).sample.__module__.startswith("ray.rllib."):
        raise ValueError(
            f"With n_step={n_step}, RLlib's {name} never trains an episode's last steps, or loses its end. "
            f"Set n_step=1. {_OURS}"
        )
    if buffer.get_num_timesteps() > buffer.capacity and buffer.get_num_episodes() == 1:
        raise ValueError(
            f"An episode has outgrown the capacity of {buffer.capacity} steps, and RLlib's {name} would grow "
            f"with it. Give the env a time limit, or raise the capacity. {_OURS}"
        )


def _get_state(
    algorithm: Any, get_state: Callable[..., Any], components: Any = None, **options: Any
) -> dict[str, Any]:
    state = get_state(components, **options)
    is_wanted = components is None and _COMPONENT not in force_list(options.get("not_components"))
    if is_wanted and algorithm.config.store_buffer_in_checkpoints:
        state[_COMPONENT] = algorithm.local_replay_buffer.get_state()
    return state


def _set_state(algorithm: Any, set_state: Callable[[Any], None], state: dict[str, Any]) -> None:
    if _COMPONENT in state:
        algorithm.local_replay_buffer.set_state(state[_COMPONENT])
    set_state(state)
