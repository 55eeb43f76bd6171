"""Reads from recorded runs where two of them differ, and how a vector env resets."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.doctor.sandbox.driver import DISABLED, FINAL_KEYS, NEXT_STEP, SAME_STEP, Event
from rl_bridges.doctor.sandbox.snapshots import Difference, differences, row_of, same
from rl_bridges.spaces.errors import brief

Trace = list[Event]

# Not info, where a healthy env may report the time.
_COMPARED = ("obs", "reward", "terminated", "truncated")
NOT_KEPT = "<not kept>"
"""It stands for an observation that was inspected, but for which a long run has no room."""
ENOUGH_ENDS = 3


def is_kept(event: Event) -> bool:
    return not (isinstance(event.obs, str) and event.obs == NOT_KEPT)


class Divergence(NamedTuple):
    first: Difference
    evidence: str


def divergences(pairs: list[tuple[Trace, Trace]]) -> list[Divergence]:
    """Finds the paths that differ first across all pairs of expected and found runs, and how often."""
    firsts: dict[str, tuple[int, str, Difference]] = {}
    counts: Counter[str] = Counter()
    total = 0
    for expected, found in pairs:
        for call, (a, b) in enumerate(zip(expected, found, strict=False)):
            total += 1
            names = _COMPARED if is_kept(a) and is_kept(b) else _COMPARED[1:]
            results = [(getattr(a, name), getattr(b, name), name) for name in names]
            for result in [*results, (a.frame, b.frame, "render()")]:
                for difference in differences(*result):
                    counts[difference.path] += 1
                    if difference.path not in firsts or call < firsts[difference.path][0]:
                        firsts[difference.path] = (call, a.label, difference)
    earliest = min((call for call, _, _ in firsts.values()), default=0)
    return [
        Divergence(
            first, f"{counts[path]} of {total} results differ, first that of {label}: {first.evidence()}"
        )
        for path, (call, label, first) in firsts.items()
        if call == earliest
    ]


def rows_of(trace: Trace, row: int, num_envs: int) -> Trace:
    return [Event(event.label, *row_of(_results(event), row, num_envs).values()) for event in trace]


def _results(event: Event) -> dict[str, Any]:
    return {name: getattr(event, name) for name in _COMPARED}


def episode_ends(trace: Trace) -> Iterator[tuple[int, int]]:
    """Yields the call and the row of each episode's end."""
    for call, event in enumerate(trace):
        for row in np.flatnonzero(event.done).tolist():
            yield call, row


def final_observation(event: Event, row: int, num_envs: int) -> Any:
    for key in FINAL_KEYS:
        if isinstance(event.info, dict) and (finals := event.info.get(key)) is not None:
            return finals[row] if isinstance(finals, tuple) else row_of(finals, row, num_envs)
    return None


def observed_autoreset(trace: Trace, varied: Trace, num_envs: int) -> tuple[str, str] | None:
    """Returns the mode in which a vector env behaved and the evidence, or None if the runs do not tell.

    Both runs step on past the episodes' ends, and differ only in the actions given there.
    """
    ends = list(episode_ends(trace))
    for call, row in ends:
        if final_observation(trace[call], row, num_envs) is not None:
            return SAME_STEP, f"{trace[call].label} ended an episode and put its last observation in info"
    followed = [(call, row) for call, row in ends if call + 1 < len(trace) and trace[call + 1].is_step]
    if not followed:
        return None
    if all(trace[call + 1].done[row] for call, row in followed):
        return DISABLED, "an env whose episode had ended stayed done at the next step"
    rows = {row: rows_of(trace, row, num_envs) for _, row in followed}
    for call, row in followed:
        after = rows[row][call + 1]
        if np.any(after.reward != 0):
            return (
                SAME_STEP,
                f"{after.label}, the step after an episode's end, gave the reward {brief(after.reward)}",
            )
    if divergences([(trace, varied)]):
        return SAME_STEP, "the action of the step after an episode's end changed the results"
    if all(
        same(rows[row][call].obs, rows[row][0].obs)
        and not same(rows[row][call + 1].obs, rows[row][0].obs)
        and same(rows[row][call + 1].obs, rows[row][1].obs)
        for call, row in followed
    ):
        return SAME_STEP, "each step that ended an episode already returned the first observation of the next"
    return NEXT_STEP, "the step after an episode's end ignored its action and gave no reward"


def lost_final_observation(trace: Trace, num_envs: int) -> str | None:
    """Returns any evidence that a same-step env's last observations do not reach the caller."""
    ends = list(episode_ends(trace))
    for call, row in ends:
        if final_observation(trace[call], row, num_envs) is None:
            return f"{trace[call].label} ended an episode and reset env {row}, but kept no last observation"
    # An episode may end where the next begins, but hardly every time, and from somewhere else.
    if len(ends) >= ENOUGH_ENDS and always_ends_at_the_next_start(trace, num_envs):
        return f"at all {len(ends)} episode ends it was the first observation of the next episode"
    return None


def always_ends_at_the_next_start(trace: Trace, num_envs: int) -> bool:
    def is_final(call: int, row: int, other: int) -> bool:
        return same(final_observation(trace[call], row, num_envs), row_of(trace[other].obs, row, num_envs))

    return all(
        is_final(call, row, call) and not is_final(call, row, call - 1) for call, row in episode_ends(trace)
    )
