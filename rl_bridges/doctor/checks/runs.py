"""Defines the runs that a child process makes. Each takes a channel to the parent and the env factory."""

import copy
import gc
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from rl_bridges.doctor.checks import fixes
from rl_bridges.doctor.checks.inspection import (
    Fault,
    Inspector,
    hash_seed_faults,
    layers_of,
    packages_of,
    target_faults,
)
from rl_bridges.doctor.checks.traces import ENOUGH_ENDS, NOT_KEPT
from rl_bridges.doctor.sandbox.driver import (
    NEXT_STEP,
    SAME_STEP,
    BrokenProtocol,
    EnvDriver,
    Event,
    Script,
    spaces_of,
)
from rl_bridges.doctor.sandbox.specs import KEYWORDS
from rl_bridges.doctor.sandbox.worker import CAN_FORK, Channel
from rl_bridges.nests import map_arrays

Factory = Callable[[], Any]

# Runs are measured in calls and bytes, never in seconds, so that a busy machine gives the same verdict.
_FEWEST_CALLS, _ENOUGH_CALLS, _MOST_CALLS = 5, 100, 5000
COMPARED_CALLS = 250
_MOST_BYTES = 24_000_000
_STEPS_AFTER_RESET = 2
_REPLAYED_CALLS = 50
_MOST_COLLECTIONS = 12


class EnvFacts(NamedTuple):
    """Describes the env to the parent, which never loads the pickled spaces."""

    num_envs: int | None
    autoreset: str
    packages: frozenset[str]
    pickled_spaces: bytes | None
    has_ordered_parts: bool


def explore(
    channel: Channel, factory: Factory, script: Script, pickled_target: bytes | None, seeks_end: bool
) -> None:
    """Runs one env alone on sampled actions, inspects every result, and sends the moves that were made."""
    gc.disable()
    try:
        cloudpickle.dumps(factory)
    except Exception as error:
        channel.send("fault", Fault("factory", "", f"the factory cannot be pickled: {error}", fixes.FACTORY))
    try:
        driver = EnvDriver(factory, script, channel.begin)
        channel.send("facts", _facts(channel, driver))
        inspector = Inspector(driver, partial(channel.send, "fault"))
        if pickled_target:
            channel.begin("loading target_space", starts_up=True)
            for fault in target_faults(driver, pickle.loads(pickled_target)):
                channel.send("fault", fault)
            channel.send("target compared", True)
        _play_sampled_moves(channel, driver, inspector, seeks_end)
        driver.close()
    except BrokenProtocol as broken:
        path, message = broken.args
        channel.send("fault", Fault("basics", path, message, fixes.BASICS[path]))
        channel.send("stopped", True)


def _facts(channel: Channel, driver: EnvDriver) -> EnvFacts:
    spaces = spaces_of(driver.env)
    try:
        pickled = cloudpickle.dumps(spaces)
    except Exception as error:
        pickled = None
        message = f"a space cannot be pickled, so no worker can report it: {error}"
        channel.send(
            "fault", Fault("basics", "observation_space", message, fixes.BASICS["observation_space"])
        )
    has_ordered_parts = any(space.shape is None for space in spaces.values())
    return EnvFacts(driver.num_envs, driver.autoreset, packages_of(driver.built), pickled, has_ordered_parts)


class _TraceSender:
    """Sends a run's events. Once they fill its room, only those near an episode's end stay whole."""

    def __init__(self, channel: Channel, kind: str) -> None:
        self._channel, self._kind = channel, kind
        self._calls = self._size = self._last_end = 0
        self._withheld: tuple[int, Event] | None = None

    @property
    def is_full(self) -> bool:
        return self._calls >= _FEWEST_CALLS and self._calls * self._size > _MOST_BYTES

    def send(self, event: Event, whole: bool = False) -> None:
        self._size = self._size or len(pickle.dumps(event._replace(frame=None)))
        if event.done.any():
            self._last_end = self._calls
            if self._withheld:
                self._channel.send("before an end", self._withheld)
        self._withheld = None
        if self.is_full and not whole and self._calls > self._last_end + _FEWEST_CALLS:
            gc.enable()  # the env's own garbage may be as large
            self._withheld = self._calls, event
            event = event._replace(obs=NOT_KEPT, info=None)
        self._channel.send(self._kind, event)
        self._calls += 1


def _play_sampled_moves(channel: Channel, driver: EnvDriver, inspector: Inspector, seeks_end: bool) -> None:
    actions = copy.deepcopy(driver.env.action_space)
    actions.seed(driver.script.seed)
    sender, ends = _TraceSender(channel, "event"), list[int]()

    def play(is_reset: bool = False, is_compared: bool = True) -> None:
        channel.begin("action_space.sample()")
        move = None if is_reset else cloudpickle.dumps(actions.sample())
        try:
            result = driver.play(move)
        except Exception:
            if driver.calls:
                _blame_the_action(channel, driver)
            raise
        event = result.copy()
        inspector.inspect(result, event)
        sender.send(driver.with_frame(event), whole=is_compared)
        channel.send("move", move)
        ends.extend([driver.calls] * np.count_nonzero(event.done))

    def has_seen(count: int) -> bool:
        """Tells whether so many episodes have ended, and the calls after that have been made."""
        return len(ends) >= count and driver.calls >= ends[count - 1] + _FEWEST_CALLS

    play(is_reset=True)
    while driver.calls < COMPARED_CALLS - 1 - _STEPS_AFTER_RESET:
        if (driver.calls >= _ENOUGH_CALLS and has_seen(1)) or (sender.is_full and not driver.last.done.any()):
            break
        play()
    # A second reset even if no episode ended: it is where simulators rebuild and free things.
    play(is_reset=True)
    for _ in range(_STEPS_AFTER_RESET):
        play()
    wanted = ENOUGH_ENDS if driver.autoreset == SAME_STEP else 1
    last_call = driver.calls + _MOST_CALLS + _FEWEST_CALLS
    while seeks_end and not has_seen(wanted) and driver.calls < last_call:
        play(is_compared=False)
    channel.send("mask not followed", driver.masks.not_followed)


def _blame_the_action(channel: Channel, driver: EnvDriver) -> None:
    """Tells whether a step may have failed only because the doctor does not know the legal actions."""
    if message := driver.masks.faults.get(KEYWORDS):
        channel.send("fault", Fault("values", KEYWORDS, message, fixes.KEYWORDS))
        channel.send("keywords refused", True)
    elif driver.script.settings is None and not driver.masks.has_found_one:
        channel.send("action may be illegal", True)


def build_twice(channel: Channel, factory: Factory, closes: bool) -> None:
    channel.begin("building the env")
    first = factory()
    channel.begin("building a second env")
    second = factory()
    layers = [*layers_of(first), *layers_of(second)]
    for index, layer in enumerate(layers):
        if any(layer is earlier for earlier in layers[:index]):
            within = sum(layer is other for other in layers_of(first)) > 1
            where = "behind several sub-envs" if within else "behind two calls of the factory"
            channel.send(
                "fault", Fault("shared-env", "", f"one {type(layer).__name__} is {where}", fixes.SHARED_ENV)
            )
            break
    channel.send("compared", True)
    channel.begin("close()")
    for env in (first, second):
        if closes and hasattr(env, "close"):
            env.close()


class _GarbageControl:
    """Keeps the garbage collector off, or forces it: after the first calls, and after the first resets."""

    def __init__(self, forced: bool) -> None:
        self._left = {True: _MOST_COLLECTIONS * forced, False: _MOST_COLLECTIONS * forced}
        gc.freeze()  # the imports need no scanning
        if not forced:
            gc.disable()

    def after(self, result: Event) -> None:
        is_plain_step = result.is_step and not result.done.any()
        if self._left[is_plain_step]:
            self._left[is_plain_step] -= 1
            gc.collect()


def interleave(channel: Channel, factory: Factory, scripts: list[Script], force_gc: bool) -> None:
    """Calls one env for each script in turn, in this process. With one script it is a solo run."""
    garbage = _GarbageControl(force_gc)
    drivers = [EnvDriver(factory, script, channel.begin) for script in scripts]
    for call in range(max(len(script.moves) for script in scripts) + 1):
        events = {}
        for index, driver in enumerate(drivers):
            if call <= len(driver.script.moves):
                events[index] = driver.advance().copy()
                garbage.after(driver.last)
        # As a vector env renders: after all have moved.
        for index, event in events.items():
            channel.send(f"env {index}", drivers[index].with_frame(event))
    for driver in drivers:
        driver.close()


def play_twice(channel: Channel, factory: Factory, script: Script) -> None:
    """Plays the script, then its beginning again on the same env."""
    gc.disable()
    driver = EnvDriver(factory, script, channel.begin)
    for kind, moves in (("first", script.moves), ("again", script.moves[:_REPLAYED_CALLS])):
        driver.rewind()
        for _ in range(len(moves) + 1):
            channel.send(kind, driver.with_frame(driver.advance().copy()))
    driver.close()


def compare_spaces(
    channel: Channel, factory: Factory, script: Script | None, pickled: bytes, seeds: str
) -> None:
    """Compares the spaces with those of another process and, if they agree, plays the script."""
    gc.disable()
    driver = EnvDriver(factory, script or Script(0, 0), channel.begin)
    faults = list(hash_seed_faults(pickle.loads(pickled), spaces_of(driver.env), seeds))
    for fault in faults:
        channel.send("fault", fault)
    if script and not faults:
        for _ in range(len(script.moves) + 1):
            channel.send("env 0", driver.with_frame(driver.advance().copy()))
    driver.close()


def vary_actions(channel: Channel, factory: Factory, script: Script, rows: dict[int, np.ndarray]) -> None:
    """Plays a vector env with other actions for some sub-envs: `rows` has a mask for each call.

    It steps on past an episode's end, whichever mode the env declares.
    """
    gc.disable()
    driver = EnvDriver(factory, script, channel.begin)
    driver.autoreset = NEXT_STEP
    actions = copy.deepcopy(driver.env.action_space)
    actions.seed(script.seed + 1)
    sender = _TraceSender(channel, "env 0")
    for call, move in enumerate((None, *script.moves)):
        if move is not None and call in rows:
            original = varied = pickle.loads(move)
            for _ in range(8):  # a sample may happen to be the original
                varied = map_arrays(
                    partial(_replace_unchanged, rows[call]), original, varied, actions.sample()
                )
            move = cloudpickle.dumps(varied)
        sender.send(driver.with_frame(driver.play(move).copy()))
    driver.close()


def _replace_unchanged(rows: np.ndarray, original: Any, varied: Any, sample: Any) -> Any:
    if np.shape(original)[:1] != rows.shape:  # a ragged action
        return original
    unchanged = (np.asarray(original) == varied).reshape(len(rows), -1).all(axis=1)
    result = np.array(varied)
    result[rows & unchanged] = sample[rows & unchanged]
    return result


def vectorise(
    channel: Channel,
    factory: Factory,
    scripts: list[Script],
    force_gc: bool,
    is_async: bool,
    pickled: bytes | None,
) -> None:
    """Plays one env for each script under Gymnasium's SyncVectorEnv or AsyncVectorEnv."""
    builder_pid = os.getpid() if is_async else None
    makers = [partial(_ScriptedEnv, factory, script, force_gc, pickled, builder_pid) for script in scripts]
    channel.begin(f"building {'an Async' if is_async else 'a Sync'}VectorEnv", starts_up=True)
    envs: Any
    if is_async:
        context = "fork" if CAN_FORK else "spawn"
        envs = gym.vector.AsyncVectorEnv(makers, shared_memory=False, context=context, daemon=False)
    else:
        envs = gym.vector.SyncVectorEnv(makers)
    for call in range(max(len(script.moves) for script in scripts) + 1):
        channel.begin(f"call {call} of the vector env")
        envs.step(np.zeros(len(scripts), np.int64)) if call else envs.reset()
        # Copied only now, so that a result is seen as the vector env saw it: after all sub-envs have moved.
        for index, event in enumerate(envs.call("take_result")):
            if event:
                channel.send(f"env {index}", event)
    channel.begin("close()")
    envs.close()


class _ScriptedEnv(gym.Env):
    """Makes its script's next call whenever the vector env calls it.

    It never reports an episode's end, so the env sees the same calls under every autoreset mode. Without
    `pickled` spaces the vector env is given no observations, because it could not batch them.
    """

    def __init__(
        self, factory: Factory, script: Script, force_gc: bool, pickled: bytes | None, builder_pid: int | None
    ) -> None:
        self._result: Event | None = None
        self._driver = None
        self._shows_obs = pickled is not None
        self.action_space = self.observation_space = gym.spaces.Discrete(1)
        if os.getpid() == builder_pid:
            # AsyncVectorEnv only reads this one's spaces. Building the env here would make forking unsafe.
            if pickled:
                self.observation_space = pickle.loads(pickled)["obs"]
            return
        self._garbage = _GarbageControl(force_gc)
        self._driver = EnvDriver(factory, script)
        if pickled:
            self.observation_space = self._driver.env.observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._advance(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._advance(), 0.0, False, False, {}

    def take_result(self) -> Event | None:
        result, self._result = self._result, None
        return self._driver.with_frame(result.copy()) if result and self._driver else None

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.close()

    def _advance(self) -> Any:
        assert self._driver is not None
        if self._driver.calls <= len(self._driver.script.moves):
            self._result = self._driver.advance()
            self._garbage.after(self._result)
        return self._driver.last.obs if self._shows_obs else 0
