"""Encodes the observations of all sub-envs in one call."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from ray.rllib.utils import force_list

from rl_bridges.bridge.acting.action_map import ActionMap, action_map_of
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.wiring import hint_at_pointer
from rl_bridges.bridge.spec import Encoding, encoding_of
from rllib_ext.env.factory import EncodedEnv, EncodedMultiAgentEnv
from rllib_ext.env.masks import FirstReset, RefereedVectorEnv, probe_of_vector, vector_method
from rllib_ext.env.stages import stages_for
from rllib_ext.settings import Settings

HOOKS = "callbacks_on_environment_created"


class EncodeVectorEnv:
    """An `on_environment_created` callback."""

    hints_given: tuple[str, ...] = ()

    def __init__(self, settings: Settings, requested: Settings) -> None:
        self.settings = settings
        self.requested = requested
        """What the user passed, before the rest of the config had its say."""

    def __call__(self, *, env_runner: Any, **kwargs: Any) -> None:
        # The runner's outermost wrapper turns infos into a list. Ours go beneath it.
        outer = env_runner.env
        vector_env = outer.unwrapped
        if env_runner.config.is_multi_agent:
            if not isinstance(vector_env.envs[0].unwrapped, EncodedMultiAgentEnv):
                raise _undone()
        elif gym.VectorizeMode(env_runner.config.gym_env_vectorize_mode).value == "vector_entry_point":
            settings = self.settings.of_trial(env_runner.config.env_config)
            own_spaces = {None: (outer.env.single_observation_space, outer.env.single_action_space)}
            first_reset = FirstReset(outer.env)
            stages = stages_for(settings, own_spaces, {None: probe_of_vector(outer.env, first_reset)})[None]
            outer.env = EncodedVectorEnv(outer.env, *stages, first_reset)
        elif encoding_of(vector_env.single_observation_space) is None:
            raise _undone()
        elif outer.env is vector_env and type(vector_env) is SyncVectorEnv:
            encoded = [env for env in map(_encoded_env_within, vector_env.envs) if env is not None]
            if len(encoded) == vector_env.num_envs:
                outer.env = _batch_encoded(vector_env, encoded)
        config, encoding = env_runner.config, encoding_of(outer.single_observation_space)
        if encoding and encoding.plan:
            outer.env = RefereedVectorEnv(outer.env, encoding.plan)
        if not (env_runner.worker_index or config.in_evaluation):
            self.give_hints(config, outer.single_observation_space, outer.single_action_space)

    def give_hints(self, config: Any, observations: Any, actions: Any) -> None:
        """For the encoded spaces of an env, or of its agents."""
        settings, hints = self.settings.of_trial(config.env_config), []
        by_agent = config.is_multi_agent and isinstance(observations, gym.spaces.Dict)
        for own, acts in (
            [(observations[a], actions[a]) for a in observations] if by_agent else [(observations, actions)]
        ):
            if (
                (encoding := encoding_of(own))
                and settings.action_roles is None
                and not settings.has_own_module
            ):
                hints.append(hint_at_pointer(encoding.raw_codec, action_map_of(acts) or ActionMap(acts)))
        if settings.has_rules and settings.own_modules and settings.action_roles:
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
    def __init__(
        self, env: VectorEnv, encoding: Encoding, actions: ActionMap, first_reset: FirstReset
    ) -> None:
        super().__init__(env)
        self._reset = first_reset
        is_unstacked = isinstance(env.single_observation_space, _Untouched)
        # Unstacked observations come from single envs, which have joined their masks to them.
        self._outside = None if is_unstacked else encoding.outside
        self._bridge = Bridge(replace(encoding, outside=None), actions)
        self._bridge.checks_observations = False
        self._observe = self._bridge.observe if is_unstacked else self._bridge.observe_stacked
        self.single_observation_space = encoding.space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        if not actions.changes_nothing:
            self.single_action_space = actions.space
            self.action_space = batch_space(actions.space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self._reset(seed, options)
        return self._observe(observations, masks=self._masks(infos, None)), infos

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(self._bridge.act_stacked(actions))
        masks = self._outside and self._masks(infos, np.logical_or(terminated, truncated))
        return self._observe(observations, masks=masks), rewards, terminated, truncated, infos

    def _masks(self, infos: dict[str, Any], ended: Any) -> Any:
        return self._outside and self._outside.read_stacked(infos, self.num_envs, ended, self._call)

    def _call(self, name: str) -> Any:
        return vector_method(self.env, name)()  # type: ignore[misc]


class _Untouched(gym.Space):
    """Gymnasium batches the values of a space that it does not know as a plain tuple."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Untouched)


class _RawEnv(gym.Wrapper):
    """The user's env with its observations as they are, still taking the actions that `encoded` takes."""

    def __init__(self, encoded: EncodedEnv) -> None:
        super().__init__(encoded.env)
        self.observation_space, self.action_space = _Untouched(), encoded.action_space
        self._actions = encoded.actions

    def step(self, action: Any) -> Any:
        return self.env.step(self._actions(action))


def _encoded_env_within(env: gym.Env) -> EncodedEnv | None:
    """Looks past the checks of `gym.make`, but not past a wrapper that a callback added."""
    while type(env) in (OrderEnforcing, PassiveEnvChecker):
        env = env.env  # type: ignore[attr-defined]
    return env if isinstance(env, EncodedEnv) else None


def _batch_encoded(vector_env: SyncVectorEnv, envs: list[EncodedEnv]) -> VectorEnv:
    """The same sub-envs and results, several times faster than encoding one by one."""
    raw = SyncVectorEnv([partial(_RawEnv, env) for env in envs], copy=False)
    raw.spec = vector_env.spec
    # Some Gymnasium releases close a vector env, and so these sub-envs, when it is collected.
    raw.replaced = vector_env  # type: ignore[attr-defined]
    return EncodedVectorEnv(raw, envs[0].encoding, ActionMap(raw.single_action_space), FirstReset(raw))


def _undone() -> ValueError:
    return ValueError(
        "config.env was replaced after use_spaces(config), so its observations would not be encoded. "
        "Call use_spaces(config) once the env is set."
    )
