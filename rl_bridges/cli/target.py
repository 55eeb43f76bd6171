"""Reads the observation space of a command's TARGET in a child process."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym

from rl_bridges.doctor.sandbox.driver import EnvDriver, Script, policys_space
from rl_bridges.doctor.sandbox.named_env import NamedEnv, NamedKeywords, usage_error
from rl_bridges.doctor.sandbox.process import Sandbox
from rl_bridges.doctor.sandbox.worker import Channel
from rl_bridges.spaces.check import contains
from rl_bridges.spaces.tree import is_ragged


def ask_child(target: str, timeout: float, job: Callable[..., None], *arguments: Any) -> Any:
    """Runs `job` on the env or space that `target` names, and returns the "answer" that it sends."""
    with Sandbox(cloudpickle.dumps(NamedEnv(target, may_be_space=True)), timeout) as sandbox:
        outcome = sandbox.run(job, *arguments)
    if outcome.failure:
        raise usage_error(outcome.failure)
    return outcome.messages["answer"][0]


def observation_space(channel: Channel, source: Any) -> gym.Space:
    if isinstance(source, gym.Space):
        return source
    driver = EnvDriver(source, Script(0, 0), channel.begin)
    space = policys_space(driver.env)
    driver.close()
    return space


def space_and_first_observation(channel: Channel, source: Any) -> tuple[gym.Space, Any]:
    """The observation is None unless the env gives a member of its space. Faults are left to `check`."""
    if isinstance(source, gym.Space):
        return source, None
    driver, first = EnvDriver(source, Script(0, 0), channel.begin), None
    with suppress(Exception):
        first = driver.advance().obs
    space = policys_space(driver.env)
    driver.close()
    return space, first if not is_ragged(space) and contains(space, first) else None


def send_space(channel: Channel, source: Any) -> None:
    channel.send("answer", cloudpickle.dumps(observation_space(channel, source)))


def named_keywords(options: argparse.Namespace) -> NamedKeywords | None:
    """Tries `--spaces` in a child process, so that a mistake in it is not taken for a fault of the env."""
    if options.spaces is None:
        return None
    ask_child(options.target, options.timeout, _load, keywords := NamedKeywords(options.spaces))
    return keywords


def _load(channel: Channel, source: Any, keywords: NamedKeywords) -> None:
    keywords.load_in_worker()
    channel.send("answer", None)
