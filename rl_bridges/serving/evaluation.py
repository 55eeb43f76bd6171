"""Scores a policy on fixed episodes, with an interval."""

import copy
import math
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from rl_bridges.bridge.masking.sources import USUAL_METHODS
from rl_bridges.bridge.spec import Spec
from rl_bridges.intervals import mean_interval
from rl_bridges.players.random_player import RandomPlayer
from rl_bridges.pool.seeds import spread_seed
from rl_bridges.serving.lanes import EnvLanes, Lanes, Moment, PoolLanes
from rl_bridges.serving.policy import ServedPolicy
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief
from rl_bridges.tasks.one_lane import OneLane, is_vector
from rl_bridges.tasks.task import Task, task_of

_MOST_ENVS = 32
_AS_GOOD_AS_ENDLESS = 200_000

Act = Callable[[list[int], list[Moment]], list[Any]]
"""It gives an action for each running lane, from the newest moments of all."""


@dataclass
class Episode:
    total: float = 0.0
    actions: list[Any] = field(default_factory=list)
    is_terminated: bool = False
    has_ended: bool = False


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    actions: list[list[Any]] = field(repr=False)
    """It has those of each episode that counts."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Gives the 95% interval of the mean."""
        return mean_interval(self.returns)

    def __str__(self) -> str:
        return "mean return {:.4g} ({:.4g} to {:.4g})".format(self.mean, *self.interval)


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 100,
    *,
    seed: int | None = 0,
    best_of: int = 1,
    max_steps: int | None = None,
) -> Evaluation:
    """Plays whole episodes, and gives their returns with the mean and its interval.

    Args:
        policy: A `policy(obs, info)`, such as an `ExportedPolicy`, or "random" for legal moves at random.
        env: An env, a function that builds one, a Gymnasium id, an EnvPool task, or another TARGET of the
            command line. Of all but the first, many episodes run at once.
        episodes: How many count.
        seed: Episode i begins with `reset(seed=seed + i)`.
        best_of: Each episode is played so often, and its best return counts. A policy of ours then samples.
        max_steps: An episode is cut after so many.

    >>> evaluate(lambda obs, info: int(obs[2] + obs[3] > 0), "CartPole-v1", 3, max_steps=50).returns
    array([50., 50., 50.])
    """
    if not (isinstance(policy, str) and policy == "random") and (
        not callable(policy) or isinstance(policy, type)
    ):
        raise TypeError(f'policy: expected "random" or a policy(obs, info), found {brief(policy)}')
    seeds, tries = spread_seed(seed, checked_length(episodes, "episodes")), checked_length(best_of, "best_of")
    max_steps = None if max_steps is None else checked_length(max_steps, "max_steps")
    if is_given := isinstance(env, gym.Env) or is_vector(env):
        lanes: Lanes = EnvLanes(lambda: OneLane(env) if is_vector(env) else env, 1)
    elif (task := task_of(env)).is_game:
        raise TypeError("This is a game of many players. Use rl_bridges.play_match.")
    else:
        lanes = lanes_for(task)
    with nullcontext() if is_given else closing(lanes):
        best = best_episodes(policy, lanes, seeds, tries, max_steps)
    return Evaluation(np.array([one.total for one in best]), [one.actions for one in best])


def lanes_for(task: Task, most_envs: int = _MOST_ENVS) -> Lanes:
    return PoolLanes(task.env) if task.is_pool else EnvLanes(task.env, min(most_envs, _MOST_ENVS))


def best_episodes(
    policy: Any, lanes: Lanes, seeds: list[int], tries: int, max_steps: int | None, spec: Spec | None = None
) -> list[Episode]:
    """Gives each seed's best try. The random player follows the masks of `spec`, or else the usual ones."""
    if isinstance(policy, ServedPolicy):
        lanes.methods = policy.mask_methods
        policy = policy.fresh_copy(seeds[0] if tries > 1 and not policy.explores else None)
    elif isinstance(policy, str):
        sources = spec.outside.sources if spec and spec.outside else ()
        lanes.methods = [one.name for one in sources if one.kind == "env"] if spec else USUAL_METHODS
    rng, best, firsts = np.random.default_rng([seeds[0], 1]), dict[int, Episode](), dict[int, Any]()
    # A user's policy with a memory plays one episode after another.
    width = 1 if hasattr(policy, "reset") and not isinstance(policy, ServedPolicy) else lanes.width
    for start in range(0, len(seeds) * tries, width):
        numbers = [one // tries for one in range(start, min(start + width, len(seeds) * tries))]
        moments = lanes.reset([seeds[number] for number in numbers])
        for number, moment in zip(numbers, moments, strict=True) if tries > 1 else ():
            firsts = firsts if number in firsts else {number: copy.deepcopy(moment.obs)}
            if not data_equivalence(firsts[number], moment.obs):
                raise ValueError(
                    "best_of needs an env that begins alike from the same seed, but the seed "
                    f"{seeds[number]} gave two first observations. `rl-bridges check` finds the cause."
                )
        act = _actor(policy, lanes, len(numbers), rng, spec)
        for number, episode in zip(numbers, _played(act, lanes, moments, max_steps), strict=True):
            best[number] = max(best.get(number, episode), episode, key=lambda one: one.total)
    return list(best.values())


def _played(act: Act, lanes: Lanes, moments: list[Moment], max_steps: int | None) -> list[Episode]:
    episodes, running = [Episode() for _ in moments], list(range(len(moments)))
    for _ in range(max_steps or _AS_GOOD_AS_ENDLESS):
        actions = act(running, moments)
        kept = copy.deepcopy(actions) if isinstance(actions[0], dict | list | np.ndarray) else actions
        for lane, action, moment in zip(running, kept, lanes.step(running, actions), strict=True):
            if not math.isfinite(reward := moment.reward or 0.0):
                raise ValueError(f"reward: expected a finite number, found {reward}")
            episodes[lane].total += reward
            episodes[lane].actions.append(action)
            if moment.terminated or moment.truncated:
                episodes[lane].has_ended, episodes[lane].is_terminated = True, bool(moment.terminated)
                # A batch with a memory keeps its size, and a last observation may lack its mask.
                moment = moments[lane]._replace(reward=0.0)
            moments[lane] = moment
        if not (running := [lane for lane in running if not episodes[lane].has_ended]):
            return episodes
    if max_steps is None:
        raise ValueError(f"An episode has not ended after {_AS_GOOD_AS_ENDLESS:,} steps. Pass max_steps.")
    return episodes


def _actor(policy: Any, lanes: Lanes, count: int, rng: np.random.Generator, spec: Spec | None) -> Act:
    """Begins `count` episodes."""
    if isinstance(policy, str):
        player = RandomPlayer(*lanes.spaces)
        if spec:
            player.follow(spec)
        return lambda running, moments: partial(player.draw, rng=rng)(*_columns(running, moments)[:2])
    if isinstance(policy, ServedPolicy):
        policy.reset()
        if not policy.has_memory:
            return lambda running, moments: policy.batch(*_columns(running, moments))
        return lambda running, moments: _at(policy.batch(*_columns(range(count), moments)), running)
    if hasattr(policy, "reset"):
        policy.reset()
    return lambda running, moments: [policy(*moments[lane][:2]) for lane in running]


def _columns(lanes: Any, moments: list[Moment]) -> list[list[Any]]:
    """Gives the observations, the infos and the rewards."""
    return [list(column) for column in zip(*_at(moments, lanes), strict=True)][:3]


def _at(values: list[Any], lanes: Any) -> list[Any]:
    return [values[lane] for lane in lanes]
