"""Defines the replay buffer of a game in which several policies learn."""

import copy
from collections.abc import Mapping
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_ext.learner.replay import ColumnarReplayBuffer


class GroupBuffers:
    """Has a buffer for each module, which takes the episodes of its seats. Each has the whole capacity."""

    def __init__(self, by_module: Mapping[str, ColumnarReplayBuffer]) -> None:
        self.by_module = dict(by_module)

    def add(self, episodes: Any) -> None:
        chunks: dict[str, list[Any]] = {name: [] for name in self.by_module}
        for game in force_list(episodes):
            for seat, chunk in game.agent_episodes.items():
                chunks[game.module_for(seat)].append(own := copy.copy(chunk))
                own.id_ = f"{game.id_} {seat!r}"
        for name, buffer in self.by_module.items():
            buffer.add(chunks[name])

    def sample(self, num_items: int, **options: Any) -> list[SingleAgentEpisode]:
        """Gives so many episodes of one step for each module."""
        steps = []
        for name, buffer in self.by_module.items():
            for step in buffer.sample(num_items, **options) if len(buffer) else ():
                step.module_id = step.agent_id = name
                step.multi_agent_episode_id = step.id_
                steps.append(step)
        return steps

    def __len__(self) -> int:
        return sum(map(len, self.by_module.values()))

    def get_added_timesteps(self) -> int:
        return sum(buffer.get_added_timesteps() for buffer in self.by_module.values())

    def get_metrics(self) -> dict[str, Any]:
        return {name: buffer.get_metrics() for name, buffer in self.by_module.items()}

    def get_state(self) -> dict[str, Any]:
        return {name: buffer.get_state() for name, buffer in self.by_module.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, buffer in self.by_module.items():
            buffer.set_state(state[name])
