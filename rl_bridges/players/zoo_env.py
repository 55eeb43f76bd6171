"""Plays one PettingZoo env, turn-based or parallel, and reports what each step shows its agents."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.bridge.masking.sources import USUAL_KEYS, USUAL_METHODS, method_for_agent, method_of
from rl_bridges.players.games import Rules
from rl_bridges.spaces.errors import SpaceError, brief_list


class View(NamedTuple):
    """Holds what one agent sees when it must move, or at its end."""

    seat: int
    obs: Any
    info: dict[str, Any]
    reward: Any
    terminated: bool
    truncated: bool


class Tick(NamedTuple):
    views: list[View]
    state: list[Any] | None
    is_over: bool


class ZooEnv(ABC):
    def __init__(self, env: Any, with_state: bool) -> None:
        self.env, self.seats = env, list(getattr(env, "possible_agents", ()))
        if not self.seats:
            raise SpaceError("This env has no possible_agents. List there every agent that can ever appear.")
        self._numbers = {agent: seat for seat, agent in enumerate(self.seats)}
        self._mask_method = next(
            filter(None, (method_of(env.unwrapped, name) for name in USUAL_METHODS)), None
        )
        self._with_state, self._is_over = with_state, True
        self._state_space = self._own_state_space() if with_state else None
        self._playing: dict[Any, Any] = {}
        """It has the newest observation of each agent that has seen one, and has not ended."""

    def rules(self) -> Rules:
        env = self.env
        views = [env.observation_space(agent) for agent in self.seats]
        parts = views if self._state_space is None else [self._state_space]
        return Rules(
            self.seats,
            views,
            [env.action_space(agent) for agent in self.seats],
            (spaces.Discrete(len(views)), *parts) if self._with_state else (),
            getattr(env, "render_mode", None),
            dict(getattr(env, "metadata", {})),
        )

    def reset(self, seed: int | None) -> Tick:
        self._playing = {}
        tick = self._reset(seed)
        if tick.is_over:
            raise SpaceError("No agent can move after this env's reset.")
        self._is_over = False
        return tick

    def step(self, actions: dict[int, Any]) -> Tick:
        """Takes an action for each seat that must move. After the game's end it starts the next."""
        if self._is_over:
            return self.reset(None)
        tick = self._step({self.seats[seat]: action for seat, action in actions.items()})
        self._is_over = tick.is_over
        return tick

    @abstractmethod
    def _reset(self, seed: int | None) -> Tick: ...

    @abstractmethod
    def _step(self, actions: dict[Any, Any]) -> Tick: ...

    def _view(self, agent: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> View:
        if agent not in self._numbers:
            raise SpaceError(f"The agent {agent!r} is not among possible_agents: {brief_list(self.seats)}.")
        info = dict(info or {})
        if terminated or truncated:
            # A copy, because the env steps on for the others. Some envs show the dead nothing.
            last = self._playing.pop(agent, None)
            obs = copy.deepcopy(last if obs is None else obs)
        else:
            self._playing[agent] = obs
            if self._mask_method and info.keys().isdisjoint(USUAL_KEYS):
                info[USUAL_KEYS[0]] = method_for_agent(self._mask_method, agent)()
        return View(self._numbers[agent], obs, info, reward, bool(terminated), bool(truncated))

    def _state(self, observe: Any) -> list[Any] | None:
        if not self._with_state:
            return None
        if self._state_space is not None:
            return [copy.deepcopy(self.env.state())]
        return [copy.deepcopy(observe(agent)) for agent in self.seats]

    def _own_state_space(self) -> spaces.Space | None:
        self.env.reset()
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        declared = getattr(self.env, "state_space", None)
        return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared


class TurnBasedEnv(ZooEnv):
    def _reset(self, seed: int | None) -> Tick:
        self.env.reset(seed=seed)
        return self._step({})

    def _step(self, actions: dict[Any, Any]) -> Tick:
        env, views = self.env, list[View]()
        for action in actions.values():
            env.step(action)
        state = self._state(lambda agent: env.observe(agent) if agent in env.agents else None)
        while agents := env.agents:
            agent = env.agent_selection
            if any(view.seat == self._numbers.get(agent) for view in views):
                break  # it has just ended, and its next life begins with the next step
            views.append(view := self._view(agent, *env.last()))
            if not (view.terminated or view.truncated):
                break
            env.step(None)
        if gone := self._playing.keys() - agents:
            raise SpaceError(
                f"{brief_list(gone)} left env.agents without a last turn, so their last rewards are unknown. "
                "Set their terminations, and remove them in the step(None) that follows."
            )
        return Tick(views, state, not agents)


class ParallelEnv(ZooEnv):
    def _reset(self, seed: int | None) -> Tick:
        observations, infos = self.env.reset(seed=seed)
        return self._tick(observations, {}, {}, {}, infos)

    def _step(self, actions: dict[Any, Any]) -> Tick:
        return self._tick(*self.env.step(actions))

    def _tick(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Tick:
        alive, views = dict.fromkeys(self.env.agents), []
        # An agent that has ended may still be owed a reward, such as its team's.
        late = [agent for agent, reward in rewards.items() if reward and agent in self._numbers]
        for agent in self._playing | alive | dict.fromkeys(late):
            is_cut = truncated.get(agent, False)
            has_ended = terminated.get(agent, False) or not (is_cut or agent in alive)
            seen = observations.get(agent), rewards.get(agent, 0.0), has_ended, is_cut, infos.get(agent)
            views.append(self._view(agent, *seen))
        return Tick(views, self._state(observations.get), not self._playing)


def zoo_env(env: Any, with_state: bool) -> ZooEnv:
    if not is_raw_petting_zoo(env):
        raise TypeError(
            f"env must make a PettingZoo env without a framework's wrapper, found {type(env).__name__}"
        )
    return (TurnBasedEnv if hasattr(type(env), "last") else ParallelEnv)(env, with_state)
