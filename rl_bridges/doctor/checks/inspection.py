"""Makes the checks that need the env's own objects, and so run beside it in the child."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_bridges.doctor.checks import fixes
from rl_bridges.doctor.sandbox.driver import FINAL_KEYS, EnvDriver, Event, policys_space
from rl_bridges.doctor.sandbox.snapshots import Difference, differences
from rl_bridges.doctor.sandbox.specs import KEYWORDS
from rl_bridges.spaces.check import validate
from rl_bridges.spaces.compare import diff
from rl_bridges.spaces.errors import Mismatch, SpaceError, brief
from rl_bridges.spaces.tree import compile_space
from rl_bridges.wrappers.alignment import compile_alignment

_RESULTS_WATCHED = 4  # a ring of buffers is reused only after some steps


class Fault(NamedTuple):
    """Holds a finding whose picture is not saved yet."""

    check: str
    path: str
    message: str
    fix: str
    difference: Difference | None = None


def layers_of(env: Any) -> Iterator[Any]:
    """Yields the env and everything that it wraps or holds as a sub-env."""
    yield env
    attributes = getattr(env, "__dict__", {})
    inner = [attributes[name] for name in ("env", "venv") if name in attributes]
    if isinstance(attributes.get("envs"), list | tuple):
        inner += attributes["envs"]
    for layer in inner:
        if layer is not env and hasattr(layer, "step"):
            yield from layers_of(layer)


def packages_of(env: Any) -> frozenset[str]:
    return frozenset(
        cls.__module__.partition(".")[0] for layer in layers_of(env) for cls in type(layer).__mro__
    )


def _detail(mismatch: Mismatch) -> str:
    return str(mismatch).removeprefix(f"{mismatch.path}: ")


def target_faults(driver: EnvDriver, target: gym.Space) -> Iterator[Fault]:
    space = policys_space(driver.env)
    align = fixes.for_alignment(packages_of(driver.built), bool(driver.num_envs))
    try:
        compile_alignment(space, target)
        fix, obstacles = align, {}
    except SpaceError as error:
        fix, obstacles = fixes.RESHAPE, {(m.path, m.what): m for m in error.mismatches}
    for mismatch in diff(target, space):
        message = _detail(obstacles.get((mismatch.path, mismatch.what), mismatch))
        if mismatch.what == "shape" and not obstacles:
            message += ": the same axes in another order"
        own_fix = align.replace("target_space)", "target_space, axes=...)") if "axes=" in message else fix
        yield Fault("target-space", f"obs{mismatch.path}", message, own_fix)


def hash_seed_faults(
    first: dict[str, gym.Space], second: dict[str, gym.Space], seeds: str
) -> Iterator[Fault]:
    for subject, space in first.items():
        mismatches = diff(space, second[subject])
        for mismatch in mismatches:
            fix = fixes.SORT_KEYS if mismatch.what == "key order" else fixes.SORT_SETS
            yield Fault("hash-seed", subject + mismatch.path, f"differs {seeds}: {_detail(mismatch)}", fix)
        if not mismatches:
            others = dict(_character_orders(compile_space(second[subject]), subject))
            for path, order in _character_orders(compile_space(space), subject):
                if order != others[path]:
                    message = (
                        f"Text numbers its characters differently {seeds}, so Gymnasium flattens it "
                        f"differently: expected {brief(order)}, found {brief(others[path])}"
                    )
                    yield Fault("hash-seed", path, message, fixes.CHARSET)


def _character_orders(node: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(node.space, gym.spaces.Text):
        yield path, "".join(node.space.character_list)
    for step, child in node.children():
        yield from _character_orders(child, path + step)


class Inspector:
    """Looks at each result of one env as it comes, and reports each fault once."""

    def __init__(self, driver: EnvDriver, report: Callable[[Fault], None]) -> None:
        self._driver = driver
        self._report = report
        self._seen: set[tuple[str, str, str]] = set()
        self._recent: deque[tuple[Event, Event]] = deque(maxlen=_RESULTS_WATCHED)
        self._basic_fixes = fixes.VECTOR_BASICS if driver.num_envs else fixes.BASICS
        env = driver.env
        if not driver.num_envs and not isinstance(env, gym.Env):
            self._report_basic(
                "", f"expected a gymnasium.Env, found {type(env).__module__}.{type(env).__name__}"
            )
        if not isinstance(metadata := getattr(env, "metadata", None), dict):
            self._report_basic("metadata", f"expected a dict, found {brief(metadata)}")

    def inspect(self, result: Event, copy: Event) -> None:
        self._check_basics(result)
        self._check_values(self._driver.env.observation_space, result.obs, "obs", result.label)
        self._check_final_values(result)
        self._check_earlier_results(result)
        self._recent.append((result, copy))
        for path, message in self._driver.masks.faults.items() if result.is_step else ():
            self._report_once(
                Fault("values", path, message, fixes.KEYWORDS if path == KEYWORDS else fixes.MASK), "mask"
            )
        for name in self._driver.randomness.used:
            message = f"{result.label} used the global generator of {name}, which a process's envs all share"
            self._report_once(Fault("global-generator", "", message, fixes.GLOBAL_GENERATOR), name)

    def _report_once(self, fault: Fault, kind: str = "") -> None:
        key = (
            fault.check,
            re.sub(r"\[\d+\]", "[*]", fault.path) if len(self._seen) > 8 else fault.path,
            kind,
        )
        if key not in self._seen:
            self._seen.add(key)
            self._report(fault)

    def _report_basic(self, path: str, message: str) -> None:
        self._report_once(Fault("basics", path, message, self._basic_fixes[path]))

    def _check_basics(self, result: Event) -> None:
        if not isinstance(result.info, dict):
            self._report_basic(
                "info", f"expected a dict from {result.label}, found {type(result.info).__name__}"
            )
        if not result.is_step:
            return
        shape = (self._driver.num_envs,) if self._driver.num_envs else ()
        for name, kinds, wanted in (
            ("reward", "fiu", "number"),
            ("terminated", "b", "bool"),
            ("truncated", "b", "bool"),
        ):
            value = getattr(result, name)
            is_plain = isinstance(value, int | float | np.generic | np.ndarray)
            if not is_plain or np.shape(value) != shape or np.asarray(value).dtype.kind not in kinds:
                expected = f"an array of {wanted}s with shape {shape}" if shape else f"one {wanted}"
                found = f"{type(value).__name__} {brief(value)}"
                found += f" with shape {tuple(value.shape)}" if getattr(value, "shape", ()) else ""
                self._report_basic(name, f"expected {expected} from {result.label}, found {found}")
            elif not np.isfinite(value).all():
                self._report_basic(
                    name, f"expected a finite number from {result.label}, found {brief(value)}"
                )

    def _check_values(self, space: gym.Space, value: Any, subject: str, label: str) -> None:
        try:
            validate(space, value)
        except SpaceError as error:
            for mismatch in error.mismatches:
                path, is_nan = subject + mismatch.path, bool(re.search(r"\bnan\b", mismatch.found, re.I))
                fix = fixes.for_value(path, mismatch.what, mismatch.expected, is_nan)
                self._report_once(
                    Fault("values", path, f"{_detail(mismatch)}, from {label}", fix),
                    f"{mismatch.what} {is_nan}",
                )

    def _check_final_values(self, result: Event) -> None:
        if self._driver.num_envs and isinstance(result.info, dict):
            space = self._driver.env.single_observation_space
            for key in FINAL_KEYS:
                finals = result.info.get(key, ())
                for final in () if isinstance(finals, dict) else finals:
                    if final is not None:
                        self._check_values(space, final, f"info[{key!r}][i]", result.label)

    def _check_earlier_results(self, latest: Event) -> None:
        for result, copy in list(self._recent):
            now = result.copy()
            changes = [
                change
                for name in ("obs", "reward", "terminated", "truncated", "info")
                for change in differences(getattr(copy, name), getattr(now, name), name)
            ]
            for change in changes:
                self._report_once(self._overwritten(change, copy, latest))
            if changes:
                self._recent = deque((pair for pair in self._recent if pair[1] is not copy), _RESULTS_WATCHED)

    def _overwritten(self, change: Difference, earlier: Event, latest: Event) -> Fault:
        evidence = f"returned by {earlier.label}, was changed by {latest.label}: {change.evidence()}"
        if change.path.startswith(tuple(f"info[{key!r}]" for key in FINAL_KEYS)):
            path = re.sub(r"\[\d+\]", "[i]", change.path, count=1)
            return Fault(
                "final-observation", path, f"the last observation, {evidence}", fixes.COPY_FINAL_INFO, change
            )
        if change.path.startswith("obs") and earlier.done.any() and not latest.is_step:
            return Fault(
                "final-observation",
                change.path,
                f"the last observation, {evidence}",
                fixes.COPY_FINAL,
                change,
            )
        return Fault("reused-buffer", change.path, f"the value, {evidence}", fixes.COPY, change)
