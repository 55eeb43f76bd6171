"""Keeps RLlib from treating a SpaceError as a crash. A retry would only meet the same value again."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list

from rl_bridges import SpaceError
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext._upstream.sampling import CheckedMultiAgentRunner, CheckedSingleAgentRunner
from rllib_ext.callbacks import begin_run
from rllib_ext.connectors.normalize import normalizer_among
from rllib_ext.connectors.observations import BatchedConnector
from rllib_ext.connectors.pipeline import BUILD_ERROR
from rllib_ext.env.masks import EnvRequest, env_request
from rllib_ext.module.scripted import adapt_if_scripted
from rllib_ext.runner.stand_in import defers_to_stand_in, stand_in_for
from rllib_ext.search import is_grid

_CHECKED = {SingleAgentEnvRunner: CheckedSingleAgentRunner, MultiAgentEnvRunner: CheckedMultiAgentRunner}


class ServesSpaces:
    """Goes before a runner's class, and does nothing unless one of the `use_` calls has set the config up.

    A remote runner that meets a SpaceError stays alive and raises it, for `begin_run` to pass on.
    """

    config: Any
    env: Any
    module: Any
    _serves_spaces = False
    _build_error: SpaceError | None = None
    _is_sampling = False

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        self._serves_spaces = _uses_spaces(config)
        try:
            super().__init__(config=config, **kwargs)  # type: ignore[call-arg]
        except Exception as error:
            if (cause := self._space_error_behind(error)) is None:
                raise
            if not kwargs.get("worker_index"):
                raise cause from None
            # The error of an actor's constructor is only logged. This one travels with the spaces.
            self._build_error = cause
            return
        for piece in RunnerInternals(self).env_to_module:
            if isinstance(piece, BatchedConnector):
                piece.refuse_mangled_values()
        if self._serves_spaces and (normalizer := normalizer_among(RunnerInternals(self).env_to_module)):
            normalizer.frozen = config.in_evaluation

    def assert_healthy(self) -> None:
        if self._build_error is None:
            super().assert_healthy()  # type: ignore[misc]

    def get_spaces(self) -> dict[str, Any]:
        return {BUILD_ERROR: self._build_error} if self._build_error else super().get_spaces()  # type: ignore[misc]

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """RLlib's own answers any exception with a minute's sleep and an exit."""
        errors = []

        def catching(runner: Any) -> Any:
            try:
                return func(runner, *args, **kwargs)
            except Exception as error:
                if (cause := self._build_error or self._space_error_behind(error)) is None:
                    raise
                errors.append(cause)

        result = super().apply(catching)  # type: ignore[misc]
        if errors:
            raise errors[0]
        return result

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        self._is_sampling = True
        if self._serves_spaces and self.module is not None:
            for module in self.module.values() if self.config.is_multi_agent else [self.module]:
                adapt_if_scripted(module)
        try:
            return super().sample(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            if (cause := self._space_error_behind(error)) is None:
                if isinstance(error, SpaceError):
                    RunnerInternals(self).request_reset()
                raise
        finally:
            self._is_sampling = False
        RunnerInternals(self).request_reset()
        if gym.VectorizeMode(self.config.gym_env_vectorize_mode) is gym.VectorizeMode.ASYNC:
            self.make_env()  # the sub-env's process has ended
        raise cause

    def make_env(self) -> None:
        # With restart_failed_sub_environments, RLlib calls this while it handles the env's error.
        if self._is_sampling and (cause := self._space_error_behind(sys.exception())):
            raise cause
        is_sync = gym.VectorizeMode(self.config.gym_env_vectorize_mode) is gym.VectorizeMode.SYNC
        # A user's callback may wrap the envs, and then expects encoded observations from each.
        all_at_once = is_sync and not RunnerInternals(self).has_callback("on_environment_created")
        token = env_request.set(EnvRequest(RunnerInternals(self).seed, all_at_once))
        try:
            super().make_env()  # type: ignore[misc]
        finally:
            env_request.reset(token)

    def _space_error_behind(self, error: BaseException | None) -> SpaceError | None:
        """RLlib raises errors of its own from those of an env's step and of its checks."""
        while error is not None and not isinstance(error, SpaceError):
            error = error.__cause__
        return error if self._serves_spaces else None


@defers_to_stand_in
class SpacesEnvRunner(ServesSpaces, CheckedSingleAgentRunner):
    """Is the runner that RLlib would choose for the config, with ServesSpaces."""

    _stand_in: Any = None

    def __new__(cls, *, config: Any = None, **kwargs: Any) -> Any:
        if config is not None and (choice := stand_in_for(config)):
            return cls._make_stand_in(*choice, config, kwargs)
        return super().__new__(cls)

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        if choice := stand_in_for(config):
            self._stand_in = self._make_stand_in(*choice, config, kwargs)
        else:
            super().__init__(config=config, **kwargs)

    @classmethod
    def _make_stand_in(cls, runner_class: type, reason: str, config: Any, kwargs: dict[str, Any]) -> Any:
        return _serving_spaces(runner_class)(config=config, **kwargs)


def runner_class_for(chosen: Any) -> Any:
    """Gives what stands in `config.env_runner_cls` for the user's choice."""
    if is_grid(chosen):
        return {"grid_search": [runner_class_for(one) for one in chosen["grid_search"]]}
    if chosen is None:
        return SpacesEnvRunner
    return _serving_spaces(chosen) if isinstance(chosen, type) else chosen


@cache
def _serving_spaces(runner_class: type) -> type:
    bases: list[type] = (
        [runner_class] if issubclass(runner_class, ServesSpaces) else [ServesSpaces, runner_class]
    )
    for stock, checked in _CHECKED.items():
        if runner_class is stock:
            bases[-1] = checked
        elif issubclass(runner_class, stock) and not issubclass(runner_class, checked):
            bases.append(checked)
    return runner_class if bases == [runner_class] else type(runner_class.__name__, tuple(bases), {})


def _uses_spaces(config: Any) -> bool:
    return begin_run in force_list(config.callbacks_on_algorithm_init)
