"""Decides which runs to make, and turns what they show into a report."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from rl_bridges.bridge.settings import settings_of
from rl_bridges.doctor.checks import fixes, runs, traces
from rl_bridges.doctor.checks.inspection import Fault
from rl_bridges.doctor.checks.results import Results
from rl_bridges.doctor.checks.traces import Trace
from rl_bridges.doctor.report import CHECKS, Report
from rl_bridges.doctor.sandbox.driver import DISABLED, NEXT_STEP, SAME_STEP, Script
from rl_bridges.doctor.sandbox.named_env import NamedEnv, NamedKeywords, usage_error
from rl_bridges.doctor.sandbox.process import Failure, Outcome, Sandbox
from rl_bridges.spaces.errors import shortened

_FIRST, _SECOND = Script(seed=0, entropy=100), Script(seed=1000, entropy=200)
_OTHER_ENTROPY = 300
# Two keys of a set keep their order under half of all hash seeds, so envs with such parts get many.
_FEWEST_HASH_SEEDS, _MOST_HASH_SEEDS = 2, 7
_MOST_PATHS = 4


def diagnose(
    env_fn: Callable[[], Any],
    *,
    spaces: Mapping[str, Any] | NamedKeywords | None = None,
    target_space: gym.Space | None = None,
    timeout: float = 60,
    checks: Iterable[str] | None = None,
    image_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Examines the env, Gymnasium vector env or SB3 VecEnv that `env_fn` builds, in child processes.

    `spaces` is a dict of the keywords of `use_spaces`, which say which actions are legal. `target_space` is
    the observation space that the consumer expects. `timeout` is the seconds that any one call to the env
    may take. `checks` names the slow checks to make, if not all. Pictures of image faults go to
    `image_dir`, or to a new temporary folder. `progress` is called with a line before each run.
    """
    if not callable(env_fn):
        raise TypeError(
            "env_fn must be a function that builds the env, like lambda: gymnasium.make(id), "
            f"not {shortened(repr(env_fn))}"
        )
    if target_space is not None and not isinstance(target_space, gym.Space):
        raise TypeError(f"target_space must be a gymnasium.Space, not {type(target_space).__name__}")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    wanted = set(CHECKS if checks is None else [checks] if isinstance(checks, str) else checks)
    if unknown := sorted(wanted - set(CHECKS)):
        raise ValueError(f"There is no check named {unknown[0]!r}. The checks are: {', '.join(CHECKS)}")
    settings = spaces if spaces is None or isinstance(spaces, NamedKeywords) else settings_of(spaces)
    first = replace(_FIRST, settings=None if settings is None else cloudpickle.dumps(settings))
    if image_dir is not None:
        Path(image_dir).mkdir(parents=True, exist_ok=True)

    results = Results(image_dir)
    pickled_target = None if target_space is None else cloudpickle.dumps(target_space)
    try:
        pickled_factory = cloudpickle.dumps(env_fn)
    except Exception as error:
        results.add(Fault("factory", "", f"the factory cannot be pickled: {error}", fixes.FACTORY))
        return results.report("the factory cannot be sent to a child process")
    with Sandbox(pickled_factory, timeout) as sandbox:
        examination = _Examination(sandbox, results, progress or (lambda line: None))
        return examination.run(first, wanted, pickled_target, isinstance(env_fn, NamedEnv))


class _Examination:
    """Each `_check_*` method adds its findings and returns None, or the reason why it could not tell."""

    def __init__(self, sandbox: Sandbox, results: Results, progress: Callable[[str], None]) -> None:
        self._sandbox, self._results, self._progress = sandbox, results, progress
        self._repeats: bool | None = None

    def run(self, start: Script, wanted: set[str], pickled_target: bytes | None, is_named: bool) -> Report:
        results = self._results
        first = self._run("one env alone", runs.explore, start, pickled_target, True)
        if not first.messages["loaded"]:
            assert first.failure is not None
            if is_named and not first.failure.hung:
                raise usage_error(first.failure)
            results.add(Fault("factory", "", f"in a worker, {first.failure}", fixes.FACTORY))
            return results.report("the factory cannot be loaded in a child process")
        results.close("factory")
        self._whole_trace = _trace_of(first, "event")
        closes = not (first.failure and first.failure.activity == "close()")
        self._whole_script = replace(_script_of(start, first), closes=closes)
        self._trace = list(takewhile(traces.is_kept, first.messages["event"][: runs.COMPARED_CALLS]))
        self._script = replace(self._whole_script, moves=self._whole_script.moves[: len(self._trace) - 1])
        self._stopped_early = bool(first.failure or first.messages["stopped"])
        if not first.messages["facts"]:
            results.add(*first.messages["fault"], *_failure_faults(first.failure, _FIRST))
            return results.report("the factory gave no usable env")
        self._facts: runs.EnvFacts = first.messages["facts"][0]
        results.packages = self._facts.packages
        self._judge_first_run(first, pickled_target is not None)
        for check, method in (
            ("autoreset", self._check_autoreset),
            ("shared-env", self._check_shared_env),
            ("seeding", self._check_seeding),
            ("hash-seed", self._check_hash_seeds),
            ("isolation", self._check_isolation),
        ):
            if check not in wanted:
                results.skip(check, "not asked for")
            elif check == "autoreset" and not self._facts.num_envs:
                results.skip(check, "not a vector env")
            elif not results.failed(check):
                results.close(check, method())
        results.close("final-observation", self._check_final_observations())
        return results.report("not reached")

    def _run(self, title: str, job: Callable[..., None], *arguments: Any, hash_seed: int = 0) -> Outcome:
        self._progress(title)
        return self._sandbox.run(job, *arguments, hash_seed=hash_seed)

    @property
    def _no_steps(self) -> str | None:
        return None if any(event.is_step for event in self._trace) else "no step() succeeded"

    @property
    def _no_episode_end(self) -> str | None:
        if any(event.done.any() for event in self._whole_trace[:-1]):
            return None
        return (
            self._no_steps
            or f"no episode ended in {len(self._whole_trace)} calls; try a shorter time limit on the env"
        )

    def _judge_first_run(self, first: Outcome, has_target: bool) -> None:
        results, facts, failure = self._results, self._facts, first.failure
        results.add(*first.messages["fault"])
        stepped_past_end = facts.num_envs and self._whole_trace and self._whole_trace[-1].done.any()
        if failure and not failure.hung and stepped_past_end and failure.activity.startswith("step"):
            message = (
                f"declares {facts.autoreset}, but did not reset itself: after an episode's end, {failure}"
            )
            results.add(
                Fault("autoreset", "metadata['autoreset_mode']", message, fixes.for_autoreset(DISABLED))
            )
        elif failure and failure.activity.startswith("step") and first.messages["action may be illegal"]:
            faults = _failure_faults(failure, _FIRST)
            results.add(*(one._replace(fix=fixes.for_an_illegal_action(one.fix)) for one in faults))
        elif not first.messages["keywords refused"]:  # then the action was not drawn among the legal ones
            results.add(*_failure_faults(failure, _FIRST))
        for check in ("crash", "hang"):
            results.close(check, "the run stopped early" if self._stopped_early else None)
        for check in ("basics", "values", "reused-buffer", "global-generator"):
            results.close(check, self._no_steps)
        if mask := "".join(first.messages["mask not followed"]):
            results.skip(
                "values",
                f"the observations fit, but {mask} is for variable-length actions, and was not tried",
            )
        compared = None if first.messages["target compared"] else "the run stopped early"
        if has_target:
            results.close("target-space", compared)
        else:
            results.skip("target-space", "no target_space was given")

    def _check_final_observations(self) -> str | None:
        """Checks that a same-step env hands them over. The first run has looked for overwritten ones."""
        trace, num_envs = self._whole_trace, self._facts.num_envs
        if self._no_episode_end or not num_envs or self._facts.autoreset != SAME_STEP:
            return self._no_episode_end
        if self._unusable_flags or self._results.failed("autoreset"):
            return self._unusable_flags or "the env does not reset as it declares"
        if lost := traces.lost_final_observation(trace, num_envs):
            self._results.add(Fault("final-observation", "info['final_obs']", lost, fixes.COPY_FINAL_INFO))
        elif traces.always_ends_at_the_next_start(trace, num_envs):
            return "too few episodes ended to tell; try a shorter time limit on the env"
        return None

    @property
    def _unusable_flags(self) -> str | None:
        if any(event.is_step and event.done.shape != (self._facts.num_envs,) for event in self._whole_trace):
            return "terminated and truncated do not have one flag for each env"
        return None

    def _check_autoreset(self) -> str | None:
        num_envs, declared = self._facts.num_envs, self._facts.autoreset
        assert num_envs is not None
        if obstacle := self._no_episode_end or self._unusable_flags:
            return obstacle
        trace, script = self._whole_trace, self._whole_script
        if declared == DISABLED:
            end = next(traces.episode_ends(trace))[0]
            script = replace(script, moves=(*script.moves[:end], script.moves[end - 1]))
            past_end = self._run("a step past an episode's end", runs.vary_actions, script, {})
            trace = _trace_of(past_end, "env 0")
            if past_end.failure and not past_end.failure.hung and len(trace) == end + 1:
                return None  # it refuses to go on without a reset, as declared
            if obstacle := _why_incomplete(past_end, script):
                return obstacle
        rows = {call + 1: event.done for call, event in enumerate(trace) if event.done.any()}
        varied = self._run("other actions after an episode's end", runs.vary_actions, script, rows)
        others, obstacle = varied.messages["env 0"], _why_incomplete(varied, script)
        if traces.divergences([(trace, others)]) and not self._is_repeatable():
            others, obstacle = [], "a run does not repeat itself, so other actions tell nothing"
        observed = traces.observed_autoreset(trace, others, num_envs)
        if observed is None:
            return "no step followed an episode's end"
        mode, evidence = observed
        if mode == NEXT_STEP and obstacle:  # only the run with other actions can show this mode
            return obstacle
        if mode != declared:
            message = f"declares {declared}, but behaves as {mode}: {evidence}"
            self._results.add(
                Fault("autoreset", "metadata['autoreset_mode']", message, fixes.for_autoreset(mode))
            )
        return None

    def _check_shared_env(self) -> str | None:
        outcome = self._run("two calls of the factory", runs.build_twice, self._script.closes)
        self._results.add(*outcome.messages["fault"])
        return None if outcome.messages["compared"] else str(outcome.failure)

    def _check_seeding(self) -> str | None:
        if self._no_steps:
            return self._no_steps
        script = replace(self._script, entropy=_OTHER_ENTROPY)
        outcome = self._run("the same seed again", runs.play_twice, script)
        first, again = outcome.messages["first"], outcome.messages["again"]
        if not self._compare("seeding", "with the same seed in a new process", [(self._trace, first)], 1):
            self._repeats = self._repeats or len(first) == len(self._trace) or None
            self._compare("seeding", "with the same seed on an env that has run before", [(first, again)], 1)
        return self._report_failure("seeding", "with the same seed again", outcome.failure)

    def _is_repeatable(self) -> bool:
        """Tells whether the first run repeats itself when all randomness within reach is the same."""
        if self._repeats is None:
            outcome = self._run("the first run again", runs.interleave, [self._script], False)
            again = outcome.messages["env 0"]
            self._repeats = len(again) == len(self._trace) and not traces.divergences([(self._trace, again)])
        return self._repeats

    def _check_hash_seeds(self) -> str | None:
        pickled = self._facts.pickled_spaces
        if pickled is None:
            return "the spaces cannot be pickled"
        script = self._script if not self._no_steps and self._is_repeatable() else None
        for hash_seed in range(
            1, (_MOST_HASH_SEEDS if self._facts.has_ordered_parts else _FEWEST_HASH_SEEDS) + 1
        ):
            seeds = f"between processes with PYTHONHASHSEED 0 and {hash_seed}"
            outcome = self._run(
                f"hash seed {hash_seed}", runs.compare_spaces, script, pickled, seeds, hash_seed=hash_seed
            )
            self._results.add(*outcome.messages["fault"])
            self._compare("hash-seed", seeds, [(self._trace, outcome.messages["env 0"])], 1)
            obstacle = self._report_failure("hash-seed", f"with PYTHONHASHSEED={hash_seed}", outcome.failure)
            if obstacle or self._results.failed("hash-seed"):
                return obstacle
        return None if script else "the spaces agree, but there is no repeatable episode to compare"

    def _check_isolation(self) -> str | None:
        if self._no_steps:
            return self._no_steps
        if self._results.failed("shared-env"):
            return "the factory does not build separate envs"
        if not self._is_repeatable():
            return "a run alone does not repeat itself, so there is nothing to compare with"
        start = replace(_SECOND, closes=self._script.closes, settings=self._script.settings)
        second = self._run("a second env alone", runs.explore, start, None, False)
        if not self._stopped_early:
            self._results.add(*_failure_faults(second.failure, _SECOND))
        if not second.messages["event"]:
            return "a second env did not start"
        scripts, solo = [self._script, _script_of(start, second)], [self._trace, second.messages["event"]]
        for title, job, arguments in self._isolation_runs(scripts):
            outcome = self._run(title, job, *arguments)
            pairs = [(alone, outcome.messages[f"env {index}"]) for index, alone in enumerate(solo)]
            if self._compare("isolation", f"compared with a solo run, {title}", pairs, _MOST_PATHS):
                return None
            if outcome.failure:
                return self._report_failure("isolation", title, outcome.failure)
        return self._check_rows_are_independent() if (self._facts.num_envs or 0) > 1 else None

    def _isolation_runs(
        self, scripts: list[Script]
    ) -> Iterator[tuple[str, Callable[..., None], tuple[Any, ...]]]:
        can_batch = not self._results.failed("values")
        pickled = self._facts.pickled_spaces if can_batch else None
        for force_gc, collection in (
            (True, "garbage collection forced"),
            (False, "garbage collection disabled"),
        ):
            yield f"two envs interleaved, {collection}", runs.interleave, (scripts, force_gc)
            if not self._facts.num_envs:
                yield (
                    f"under SyncVectorEnv, {collection}",
                    runs.vectorise,
                    (scripts, force_gc, False, pickled),
                )
                yield (
                    f"under AsyncVectorEnv, {collection}",
                    runs.vectorise,
                    (scripts, force_gc, True, pickled),
                )

    def _check_rows_are_independent(self) -> str | None:
        num_envs = self._facts.num_envs
        assert num_envs is not None
        for row in (0, num_envs - 1):
            # Only up to the first reset: the rows of a healthy batched env may share one generator.
            first_end = next(traces.episode_ends(self._trace), (len(self._trace), 0))[0]
            script = replace(self._script, moves=self._script.moves[: max(first_end - 1, 0)])
            others = dict.fromkeys(range(len(self._trace)), np.arange(num_envs) != row)
            title = f"with other actions for all sub-envs but number {row}"
            outcome = self._run(title, runs.vary_actions, script, others)
            varied = outcome.messages["env 0"]
            varied = varied[: next(traces.episode_ends(varied), (len(varied), 0))[0]]
            pair = (traces.rows_of(self._trace, row, num_envs), traces.rows_of(varied, row, num_envs))
            if self._compare("isolation", f"in sub-env {row}, {title}", [pair], _MOST_PATHS):
                break
            # Past an episode's end, an env that needs a reset may rightly fail.
            if len(varied) == len(outcome.messages["env 0"]) and (
                obstacle := _why_incomplete(outcome, script)
            ):
                return obstacle
        return None

    def _compare(self, check: str, setting: str, pairs: list[tuple[Trace, Trace]], most: int) -> bool:
        found = traces.divergences(pairs)
        for index, (first, evidence) in enumerate(found[:most], 1):
            others = [other.first.path for other in found[most:]] if index == most else []
            also = f". So do {', '.join(others[:3])}{', ...' * (len(others) > 3)}" if others else ""
            self._results.add(Fault(check, first.path, f"{setting}, {evidence}{also}", _FIXES[check], first))
        return bool(found)

    def _report_failure(self, check: str, setting: str, failure: Failure | None) -> str | None:
        """Reports a failure that the first run did not have. Any other is returned as an obstacle."""
        if failure and self._stopped_early:
            return "the env fails as it did in the first run"
        if failure and not self._results.failed(check):
            self._results.add(Fault(check, "", f"the env ran alone, but {setting}, {failure}", _FIXES[check]))
        return None


_FIXES = {"seeding": fixes.SEEDING, "hash-seed": fixes.SORT_SETS, "isolation": fixes.ISOLATION}


def _trace_of(outcome: Outcome, kind: str) -> Trace:
    trace = list(outcome.messages[kind])
    for call, event in outcome.messages["before an end"]:
        trace[call] = event
    return trace


def _why_incomplete(varied: Outcome, script: Script) -> str | None:
    """Gives the reason why a run of `vary_actions` did not make all its calls."""
    return (
        None
        if len(varied.messages["env 0"]) > len(script.moves)
        else f"in a run with other actions, {varied.failure}"
    )


def _script_of(start: Script, exploration: Outcome) -> Script:
    return replace(start, moves=tuple(exploration.messages["move"][1:]))


def _failure_faults(failure: Failure | None, script: Script) -> list[Fault]:
    if failure is None:
        return []
    fix = fixes.for_failure(failure.place, failure.hung, script.seed)
    return [Fault("hang" if failure.hung else "crash", "", str(failure), fix)]
