"""Encodes the observations of all sub-envs in one call."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from ray.rllib.utils import force_list

from rl_bridges.bridge.acting.action_map import action_map_of
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.wiring import hint_at_pointer
from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.observing.previous import Recall
from rl_bridges.bridge.spec import Spec, spec_of
from rllib_ext.env.masks import FirstReset, RefereedVectorEnv, probe_of_vector, vector_method
from rllib_ext.env.multi_agent import EncodedMultiAgentEnv
from rllib_ext.env.single import Unencoded
from rllib_ext.players.seats import RunnerSeats
from rllib_ext.settings import ADVICE, Settings

HOOKS = "callbacks_on_environment_created"


class EncodeVectorEnv:
    """Finishes the runner's env, as an `on_environment_created` callback."""

    hints_given: tuple[str, ...] = ()

    def __init__(self, settings: Settings, requested: Settings) -> None:
        self.settings = settings
        self.requested = requested
        """It is what the user passed, before the rest of the config had its say."""

    def __call__(self, *, env_runner: Any, **kwargs: Any) -> None:
        # The runner's outermost wrapper turns infos into a list. Ours go beneath it.
        outer = env_runner.env
        vector_env = outer.unwrapped
        if env_runner.config.is_multi_agent:
            if not isinstance(vector_env.envs[0].unwrapped, EncodedMultiAgentEnv):
                raise _undone()
        elif isinstance(vector_env, RunnerSeats):
            vector_env.encode_as(self.settings.of_trial(env_runner.config.env_config))
        elif gym.VectorizeMode(env_runner.config.gym_env_vectorize_mode).value == "vector_entry_point":
            settings = self.settings.of_trial(env_runner.config.env_config)
            own = outer.env.single_observation_space, outer.env.single_action_space
            probe = probe_of_vector(outer.env, first_reset := FirstReset(outer.env))
            spec = settings.specs({None: Agent(*own, probe)})[None]
            if _takes_bytes(spec, settings, env_runner.config) and outer.env is vector_env:
                vector_env.give_bytes(spec)
            else:
                outer.env = EncodedVectorEnv(outer.env, Bridge(spec), first_reset)
        elif isinstance(unencoded := vector_env.single_observation_space, Unencoded):
            vector_env.copy = False  # encoding makes new arrays anyway
            outer.env = EncodedVectorEnv(outer.env, unencoded.bridge, FirstReset(outer.env))
        elif spec_of(vector_env.single_observation_space) is None:
            raise _undone()
        config, encoded = env_runner.config, spec_of(outer.single_observation_space)
        if encoded and encoded.plan and not isinstance(vector_env, RunnerSeats):
            outer.env = RefereedVectorEnv(outer.env, Bridge(encoded).referee(outer.num_envs, ADVICE))
        if not (env_runner.worker_index or config.in_evaluation):
            self.give_hints(config, outer.single_observation_space, outer.single_action_space)

    def give_hints(self, config: Any, observations: Any, actions: Any) -> None:
        """Warns of likely oversights, given the encoded spaces of an env or of its agents."""
        settings, hints = self.settings.of_trial(config.env_config), []
        by_agent = config.is_multi_agent and isinstance(observations, gym.spaces.Dict)
        for own, acts in (
            [(observations[a], actions[a]) for a in observations] if by_agent else [(observations, actions)]
        ):
            if (spec := spec_of(own)) and settings.action_roles is None and not settings.has_own_module:
                hints.append(hint_at_pointer(spec.env_codec, action_map_of(acts)))
        if settings.has_own_module and settings.action_roles:
            hints.append("A module of your own gets no head for action_roles, and must follow them itself.")
        for hint in filter(None, dict.fromkeys(hints)):
            if hint not in self.hints_given:
                self.hints_given += (hint,)
                warnings.warn(hint, stacklevel=3)


def hook_of(config: Any) -> EncodeVectorEnv | None:
    return next(
        (hook for hook in force_list(vars(config).get(HOOKS)) if isinstance(hook, EncodeVectorEnv)), None
    )


class EncodedVectorEnv(VectorWrapper):
    """Does what is left to do: single envs join their own masks and map their own actions, as a pool does."""

    def __init__(self, env: VectorEnv, bridge: Bridge, first_reset: FirstReset) -> None:
        super().__init__(env)
        self._bridge, self._reset = bridge, first_reset
        self._has_single_envs = isinstance(env.single_observation_space, Unencoded)
        self._maps_actions = not (bridge.actions.changes_nothing or note_on(env.single_action_space))
        self._recall = Recall(self.num_envs) if bridge.spec.previous and not self._has_single_envs else None
        self.single_observation_space = bridge.spec.space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        if self._maps_actions:
            self.single_action_space = bridge.actions.space
            self.action_space = batch_space(bridge.actions.space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self._reset(seed, options)
        return self._encoded(observations, infos, None, False, False), infos

    def step(self, actions: Any) -> Any:
        if self._recall:
            self._recall.note(self._bridge.actions.each(actions, self.num_envs), range(self.num_envs))
        actions = self._bridge.actions.stacked(actions) if self._maps_actions else actions
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        return (
            self._encoded(observations, infos, rewards, terminated, truncated),
            rewards,
            terminated,
            truncated,
            infos,
        )

    def _encoded(
        self, observations: Any, infos: dict[str, Any], rewards: Any, terminated: Any, truncated: Any
    ) -> Any:
        if self._has_single_envs:
            return self._bridge.encode(observations)
        if self._recall:
            previous = self._recall.previous(
                range(self.num_envs), rewards, np.logical_or(terminated, truncated)
            )
            observations = self._bridge.with_previous(self._bridge.env_rows(observations), previous)
        if not self._bridge.outside:
            return self._bridge.encode_stacked(observations)
        ended = np.broadcast_to(np.logical_or(terminated, truncated), self.num_envs)
        masks = self._bridge.masks_of_stacked(observations, infos, self.num_envs, ended, self._call)
        return self._bridge.encode_stacked(observations, masks)

    def _call(self, name: str) -> Any:
        return vector_method(self.env, name)()  # type: ignore[misc]


def _takes_bytes(spec: Spec, settings: Settings, config: Any) -> bool:
    """Tells whether nothing reads a pool's frames before an encoder of ours, which divides them itself."""
    is_untouched = not (
        spec.flat or spec.packed or spec.validate or spec.normalize or spec.plan or config.output
    )
    return bool(spec.frames and spec.frames.is_image) and is_untouched and settings.takes_any_layout


def _undone() -> ValueError:
    return ValueError(
        "config.env was replaced after use_spaces(config), so its observations would not be encoded. "
        "Call use_spaces(config) once the env is set."
    )
