"""Builds RLlib's episodes from their fields."""

from typing import Any

import gymnasium as gym
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer


class EpisodeMaker:
    """Fills in episodes directly. The constructors inspect spaces and lengths anew for each one."""

    def __init__(self, observation_space: gym.Space | None, action_space: gym.Space | None) -> None:
        template = SingleAgentEpisode(observation_space=observation_space, action_space=action_space)
        self._observation_space, self._action_space = observation_space, action_space
        self._observations, self._infos, self._actions, self._rewards = (
            (buffer.space, buffer.space_struct)
            for buffer in (template.observations, template.infos, template.actions, template.rewards)
        )

    def episode(
        self,
        id_: str,
        data: tuple[Any, list[dict], Any, Any],
        lookback: int,
        extras: dict[str, tuple[Any, int]],
        t_started: int,
        length: int,
        times: tuple[float | None, float | None],
    ) -> SingleAgentEpisode:
        """`data` is observations, infos, actions and rewards. Each extra output has its own lookback."""
        observations, infos, actions, rewards = data
        episode = object.__new__(SingleAgentEpisode)
        episode.id_ = id_
        episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
        episode.observations = _buffer(observations, lookback, self._observations)
        episode.infos = _buffer(infos, lookback, self._infos)
        episode.actions = _buffer(actions, lookback, self._actions)
        episode.rewards = _buffer(rewards, lookback, self._rewards)
        episode.extra_model_outputs = {
            key: _buffer(values, own_lookback, (None, None)) for key, (values, own_lookback) in extras.items()
        }
        episode.is_terminated = episode.is_truncated = False
        episode.t_started = t_started
        episode.t = t_started + length
        episode._observation_space = self._observation_space
        episode._action_space = self._action_space
        episode._start_time, episode._last_step_time = times
        # Only MultiAgentEpisode reads these two.
        episode._last_added_observation = episode._last_added_infos = None
        episode._custom_data = {}
        return episode


def _buffer(data: Any, lookback: int, space: tuple[Any, Any]) -> InfiniteLookbackBuffer:
    buffer = object.__new__(InfiniteLookbackBuffer)
    buffer.data = data
    buffer.lookback = lookback
    buffer.finalized = type(data) is not list
    buffer._space, buffer._space_struct = space
    return buffer
