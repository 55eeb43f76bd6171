"""Serves multi-agent and recording runs, whose runners RLlib stops choosing once `env_runner_cls` is set."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def stand_in_for(config: Any) -> tuple[type, str] | None:
    """Gives the runner class that RLlib would choose in place of the single-agent one, and why."""
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError(
            "This env runner needs RLlib's new API stack. Leave config.api_stack() at its defaults."
        )
    if config.output and config.is_multi_agent:
        raise ValueError(
            "RLlib cannot record multi-agent episodes. Leave out config.offline_data(output=...)."
        )
    if config.output:
        from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

        return OfflineSingleAgentEnvRunner, "episodes are recorded"
    if config.is_multi_agent:
        from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

        return MultiAgentEnvRunner, "the config is multi-agent"
    return None


def defers_to_stand_in(cls: Any) -> Any:
    """Sends every public method to the instance's `_stand_in`, if it has one.

    Ray makes an actor without showing `__new__` its arguments, and then calls the methods of the class it was
    given. So a remote runner cannot become another class; it can only pass the calls on.
    """
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(cls, name)):
            setattr(cls, name, _deferring(name, method))
    return cls


def _deferring(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stand_in is not None:
            return getattr(self._stand_in, name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    functools.update_wrapper(call, method)
    # Ray would otherwise find RLlib's own method here, and write to it.
    delattr(call, "__wrapped__")
    return call
