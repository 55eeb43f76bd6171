"""Defines the env that `use_players` gives a runner if several policies learn."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.sources import row_of_infos
from rl_bridges.bridge.spec import Spec
from rl_bridges.players.table import Turn
from rl_bridges.spaces.errors import SpaceError
from rllib_ext.players.seats import setup_in


class _Row(NamedTuple):
    seat: Any
    state: list[Any]
    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class GameOfAgents(MultiAgentEnv):
    """Is one game, whose learning seats are the agents. Each gets a step's reward at its next turn."""

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        super().__init__()
        self._config = env_config
        self.report: Callable[[Any], None] = lambda outcome: None
        self._open(in_evaluation=False)
        described = self._setup.agents(self.table)
        self.described: dict[Any, Agent] = {seat: described[group] for seat, group in self.group_of.items()}
        self.possible_agents, self.agents = list(self.described), list(self.described)
        self.observation_spaces = {seat: one.observation_space for seat, one in self.described.items()}
        self.action_spaces = {seat: one.action_space for seat, one in self.described.items()}
        self.states: dict[Any, list[Any]] = {}
        """It has the critic's state for each of the newest observations, as columns of one row."""

    def prepare_for_evaluation(self) -> None:
        self.table.close()
        self._open(in_evaluation=True)

    def follow(self, specs: Mapping[Any, Spec]) -> None:
        for seat, group in self.group_of.items():
            self.table.random_players[group].follow(specs[seat])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        turns = self.table.reset(None if seed is None else [seed])
        while not turns:  # a game may even end before any learning seat has moved
            turns = self._step({})
        self._running: set[Any] = set()
        self._ended: set[Any] = set()
        self._held: list[_Row] = []
        observations, *_, infos = self._results(self._rows(turns))
        return observations, infos

    def step(self, action_dict: dict[Any, Any]) -> Any:
        actions = {group: [action_dict[seat] for seat in seats] for group, seats in self._movers.items()}
        rows = self._held + self._rows(self._step(actions))
        while not (self._movers or len(self.table.finished)):
            rows += self._rows(self._step({}))
        # RLlib ends the game once all agents that it has seen have ended, so a newcomer must be shown first.
        ends = [row for row in rows if row.terminated or row.truncated]
        self._held = ends if self._movers and self._running == {row.seat for row in ends} else []
        return self._results([row for row in rows if row.seat not in {held.seat for held in self._held}])

    def render(self) -> Any:
        return self.table.games.render()

    def close(self) -> None:
        self.table.close()

    def _step(self, actions: dict[str, Any]) -> dict[str, Turn]:
        turns = self.table.step(actions)
        for game in self.table.finished:
            self.report(self.table.outcome(game))
        return turns

    def _open(self, in_evaluation: bool) -> None:
        self._setup = setup_in(self._config, in_evaluation)
        self.table = self._setup.table(1)
        self.group_of = self.table.groups_by_seat()

    def _rows(self, turns: dict[str, Turn]) -> list[_Row]:
        rows = []
        self._movers: dict[str, list[Any]] = {}
        for group, turn in turns.items():
            for row, lane in enumerate(turn.lanes):
                seat = self.table.games.rules.seats[self.table.learning[group][lane]]
                if seat in self._ended:
                    raise SpaceError(
                        f"The agent {seat!r} comes back after its end, which RLlib cannot follow with "
                        "several policies. Give each life a name of its own."
                    )
                state = [column[row : row + 1] for column in turn.states or ()]
                numbers = float(turn.rewards[row]), bool(turn.terminated[row]), bool(turn.truncated[row])
                rows.append(
                    _Row(seat, state, turn.observations[row], *numbers, row_of_infos(turn.infos, row))
                )
                if turn.has_ended[row]:
                    self._ended.add(seat)
                else:
                    self._movers.setdefault(group, []).append(seat)
        return rows

    def _results(self, rows: list[_Row]) -> tuple[dict[Any, Any], ...]:
        seats, *columns = zip(*rows, strict=True)
        self.states, *results = (dict(zip(seats, column, strict=True)) for column in columns)
        self._running = (self._running | self.states.keys()) - {
            r.seat for r in rows if r.terminated or r.truncated
        }
        is_over, is_cut = bool(len(self.table.finished)), any(row.truncated for row in rows)
        _, _, terminated, truncated, _ = results
        terminated["__all__"], truncated["__all__"] = is_over and not is_cut, is_over and is_cut
        return tuple(results)


def group_of_agent(groups: Mapping[Any, str], agent: Any, episode: Any = None, **_: Any) -> str:
    return groups[agent]
