"""Encodes the observations of a multi-agent env, and maps and checks its actions."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent
from rl_bridges.nests import batch_of_one
from rllib_ext.env.masks import FirstReset, agent_info, agent_method, probes_of_agents
from rllib_ext.players.agents import GameOfAgents
from rllib_ext.settings import ADVICE, Settings


def _of_the_inner_env(name: str) -> Any:
    """Forwards what MultiAgentEnv defines itself, and so `__getattr__` never sees."""
    return property(lambda self: getattr(self.env.unwrapped, name))


class EncodedMultiAgentEnv(MultiAgentEnv):
    """Is no gymnasium.Wrapper, since RLlib reads a multi-agent env's spaces from `.unwrapped`.

    Callbacks reach for the user's env through `.unwrapped` too, so all other attributes are that env's.
    """

    agents = _of_the_inner_env("agents")
    metadata = _of_the_inner_env("metadata")
    render_mode = _of_the_inner_env("render_mode")
    np_random = _of_the_inner_env("np_random")
    np_random_seed = _of_the_inner_env("np_random_seed")

    def __init__(self, env: Any, settings: Settings) -> None:
        inner = env.unwrapped
        agents = list(
            inner.observation_spaces or inner.possible_agents or inner.agents or inner.observation_space
        )
        probes = probes_of_agents(env, agents, first_reset := FirstReset(env))
        described = {
            a: Agent(inner.get_observation_space(a), inner.get_action_space(a), probes[a]) for a in agents
        }
        specs = settings.specs(inner.described if isinstance(inner, GameOfAgents) else described)
        bridges = {agent: Bridge(spec) for agent, spec in specs.items()}
        referees = {agent: bridge.referee(1, ADVICE) for agent, bridge in bridges.items() if bridge.spec.plan}
        observation_spaces = {agent: spec.space() for agent, spec in specs.items()}
        action_spaces = {agent: spec.actions.space for agent, spec in specs.items()}
        self.__dict__.update(
            env=env,
            spec=None,
            _reset=first_reset,
            _bridges=bridges,
            _referees=referees,
            _agent_ids=set(inner.possible_agents or agents),
            observation_spaces=observation_spaces,
            action_spaces=action_spaces,
            observation_space=gym.spaces.Dict(observation_spaces),
            action_space=gym.spaces.Dict(action_spaces),
        )

    @property
    def possible_agents(self) -> list[Any]:
        return self.env.unwrapped.possible_agents or list(self._bridges)

    def get_action_space(self, agent_id: Any) -> gym.Space:
        """RLlib's check of the env, and its random actions, sample from this."""
        space, referee = self.action_spaces[agent_id], self._referees.get(agent_id)
        return referee.sampling_legally(space, 0) if referee else space

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env.unwrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self.__dict__[name] = value
        else:
            setattr(self.env.unwrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.env.unwrapped, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self._reset(seed, options)
        return self._encoded(observations, infos, ()), infos

    def step(self, action_dict: dict[Any, Any]) -> Any:
        for agent in self._referees.keys() & action_dict.keys():
            with _naming(agent, "action"):
                self._referees[agent].check(batch_of_one(action_dict[agent]))
        bridges = self._bridges
        actions = {
            agent: bridges[agent].actions(act) if agent in bridges else act
            for agent, act in action_dict.items()
        }
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = [agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag]
        return self._encoded(observations, infos, ended), rewards, terminated, truncated, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _encoded(self, observations: dict[Any, Any], infos: Any, ended: Container[Any]) -> dict[Any, Any]:
        encoded = {}
        for agent, observation in observations.items():
            with _naming(agent, "observation"):
                spec, has_ended = self._bridges[agent].spec, agent in ended or "__all__" in ended
                if spec.outside:
                    info, call = agent_info(self.env, infos, agent), partial(self._call, agent)
                    observation = spec.outside.with_masks(observation, info, call, has_ended)
                encoded[agent] = self._bridges[agent].encode_one(observation)
                if spec.state:
                    states = self.env.states[agent]
                    encoded[agent] = self._bridges[agent].with_states(encoded[agent][None], states)[0]
                if spec.plan:
                    self._referees[agent].note(batch_of_one(encoded[agent]), ended=has_ended)
        return encoded

    def _call(self, agent: Any, name: str) -> Any:
        return agent_method(self.env, agent, name)()  # type: ignore[misc]


@contextmanager
def _naming(agent: Any, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"(in the {subject} of agent {agent!r})")
        raise
