"""Works out what the arguments of `use_spaces` mean for a given vector env."""

import inspect
import warnings
from typing import Any

from gymnasium import Space, spaces
from tianshou.env import VectorEnvNormObs

from rl_bridges import Codec
from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.builder import Agent, spec_for, specs_for
from rl_bridges.bridge.masking.sources import ActionMask
from rl_bridges.bridge.masking.wiring import ActionRoles, has_choices, hint_at_pointer
from rl_bridges.bridge.observing.layouts import is_flat
from rl_bridges.bridge.observing.measurements import goal_keys
from rl_bridges.bridge.observing.previous import space_with_previous
from rl_bridges.bridge.other_sizes import beyond_sizes
from rl_bridges.bridge.settings import Settings
from rl_bridges.bridge.spec import WRAPPER, spec_of
from rl_bridges.nests import Keys
from rl_bridges.pool.recipe import is_raw_pool
from rl_bridges.roles import Roles
from rl_bridges.spaces.bounds import MaxLen
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import error_listing
from tianshou_ext._sub_envs import is_vector_env, layers, sub_env_spaces, workers_of
from tianshou_ext.players.venv import PlayersVectorEnv
from tianshou_ext.pool.venv import EnvPoolVectorEnv
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.masks import is_petting_zoo, probe_of
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv


def use_spaces(
    venv: Any,
    *,
    max_len: MaxLen = None,
    action_max_len: MaxLen = None,
    overflow: str = "error",
    validate: bool = False,
    normalize: bool = False,
    layout: str = "auto",
    roles: Roles = None,
    action_roles: ActionRoles = None,
    action_mask: ActionMask = None,
    previous: bool = False,
    like: SpacesVectorEnv | SeatsVectorEnv | BatchBridge | None = None,
) -> Any:
    """Wraps a vector env or a pool, so that every buffer, collector and net takes its spaces.

    Pass the result to `make_algorithm`, or build a network from its `codec` and a policy for its
    `action_space`.

    Args:
        venv: Any of Tianshou's vector envs, an EnvPoolVectorEnv, a PlayersVectorEnv, or a raw pool.
        max_len: Bounds of variable-length observations, if you want any: an int, or a dict from dotted path
            to int.
        action_max_len: The same for actions, which need one unless they are PerItem.
        overflow: "error", or "truncate" to keep the first items of an observation that is too long.
        validate: Check each observation against the env's space, bounds and dtypes included.
        normalize: Standardise the numbers in Boxes. Masks, one-hots, padding, images and goals stay exact.
        layout: "packed", "flat", "padded", or "auto": packed if a list has no bound, a lone Box as it is,
            padded if there is an image or a huge discrete part and the actions are discrete, otherwise flat.
        roles: A dict from dotted path to a role of `rl_bridges.roles`, for SpaceNet and the normaliser.
        action_roles: `IndexOf` or `PerItem` for the whole action, or a dict of these by its paths.
        action_mask: "obs.PATH", "info.KEY", "env.METHOD", a function of the observation and the info, a
            LegalList, or a dict of these by the action's paths. By default a mask under a usual name is
            followed. True requires one, and False ignores it.
        previous: Let the network also read its previous action, and the reward that followed.
        like: Envs from an earlier call, or their `bridge`. These then get its settings and follow its
            statistics, without adding to them. They may have more or fewer items.

    >>> envs = use_spaces(EnvPoolVectorEnv.make("CheetahRun-v1", 4, seed=0), normalize=True)
    >>> envs.reset()[0].shape
    (4, 17)
    >>> envs.close()
    """
    if like is not None:
        arguments, parameters = locals(), inspect.signature(use_spaces).parameters
        given = [n for n, p in parameters.items() if n not in ("venv", "like") and arguments[n] != p.default]
        if given:
            raise ValueError(f"like= brings its own settings. Leave out {given}.")
    of_observations = max_len, action_max_len, overflow, validate, normalize, layout
    settings = _Settings(*of_observations, None, None, roles, action_roles, action_mask, previous)
    venv = _vector_env(venv)
    if isinstance(venv, PlayersVectorEnv):
        return _seats(venv, settings, like)
    observation_space = _shared(sub_env_spaces(venv, "observation_space"), "obs")
    action_space = _shared(action_spaces := sub_env_spaces(venv, "action_space"), "action")
    if spec_of(observation_space, WRAPPER):
        raise ValueError(
            "These envs are in PadObservation or FlattenObservation, which hides their lists. use_spaces "
            "does that job: remove the wrapper, and pass its max_len here."
        )
    if like is not None:
        bridge = _bridge_of(like, observation_space, action_space)
        if bridge.follows_norm_obs != _has_norm_obs(venv):
            raise ValueError("like=: either both envs or neither must be in a VectorEnvNormObs.")
        return SpacesVectorEnv(venv, bridge, False, action_spaces)

    spec = spec_for(settings, Agent(observation_space, action_space, probe_of(venv, action_mask)))
    if action_roles is None and (hint := hint_at_pointer(spec.env_codec, spec.actions)):
        warnings.warn(hint, stacklevel=2)
    bridge = BatchBridge(spec)
    bridge.follows_norm_obs = _has_norm_obs(venv)
    envs = SpacesVectorEnv(venv, bridge, True, action_spaces)
    envs.expects_no_mask = action_mask is None and not spec.masks and has_choices(spec.actions)
    return envs


class _Settings(Settings):
    def action_options(self) -> dict[str, bool]:
        return {"as_vectors": True, "clip": True}

    def prefers_packed(self, codec: Codec, action_space: Space) -> bool:
        # ContinuousCritic and the HER buffers take nothing but arrays.
        needs_arrays = isinstance(action_space, spaces.Box) and action_space.dtype.kind == "f"  # type: ignore[union-attr]
        return not (needs_arrays or self.exact_keys(codec)) and super().prefers_packed(codec, action_space)

    def is_flat(self, codec: Codec, actions: ActionMap, has_masks: bool) -> bool:
        # ContinuousCritic takes nothing but one array.
        return is_flat(codec, self.layout, needs_one_array=isinstance(actions.space, spaces.Box))

    def exact_keys(self, codec: Codec) -> Keys:
        return goal_keys(codec.space)


def _seats(venv: PlayersVectorEnv, settings: Settings, like: Any) -> SeatsVectorEnv:
    agents = venv.agents()
    if like is None:
        specs = specs_for(settings, agents)
        for spec in specs.values() if settings.action_roles is None else ():
            if hint := hint_at_pointer(spec.raw_codec, spec.actions):
                warnings.warn(hint, stacklevel=3)
        return SeatsVectorEnv(venv, {name: BatchBridge(spec) for name, spec in specs.items()}, True)
    known = like.bridges if isinstance(like, SeatsVectorEnv) else dict.fromkeys(agents, like)
    if not agents.keys() <= known.keys():
        raise ValueError(f"like=: it has policies for {list(known)}, but these games need {list(agents)}.")
    return SeatsVectorEnv(
        venv, {name: _bridge_of(known[name], *one[:2]) for name, one in agents.items()}, False
    )


def _vector_env(venv: Any) -> Any:
    if is_raw_pool(venv):
        return EnvPoolVectorEnv(venv)
    first_worker = next(iter(workers_of(venv)), None)
    if (
        is_raw_petting_zoo(venv)
        or is_raw_petting_zoo(getattr(first_worker, "env", None))
        or is_petting_zoo(venv)
    ):
        raise TypeError(
            "Tianshou's PettingZooEnv and multi-agent algorithms learn from wrong rewards and ends. Pass "
            "PlayersVectorEnv.make(make_env, num_envs), where make_env gives the PettingZoo env itself, and "
            "build one algorithm with make_algorithm."
        )
    if not is_vector_env(venv):
        raise TypeError(
            f"use_spaces takes a Tianshou vector env or an EnvPool pool, found {type(venv).__name__}. "
            "For one env, pass DummyVectorEnv([make_env])."
        )
    if (
        isinstance(layers(venv)[-1], PlayersVectorEnv)
        and len(layers(venv)) > 1
        and not isinstance(venv, SeatsVectorEnv)
    ):
        raise TypeError(f"{type(venv).__name__} cannot wrap games. To normalise, pass normalize=True.")
    if any(isinstance(layer, SpacesVectorEnv | SeatsVectorEnv) for layer in layers(venv)):
        raise ValueError("use_spaces has wrapped these envs already. Pass all keywords in one call.")
    return venv


def _has_norm_obs(venv: Any) -> bool:
    return any(isinstance(layer, VectorEnvNormObs) for layer in layers(venv))


def _shared(by_env: list[Space], subject: str) -> Space:
    for env, space in enumerate(by_env):
        if space is not by_env[0]:
            _require_same(by_env[0], space, subject, f"The space of env {env} differs from that of env 0.")
    return by_env[0]


def _bridge_of(like: Any, observation_space: Space, action_space: Space) -> BatchBridge:
    bridge = next(
        (one.bridge for one in layers(like) if isinstance(one, SpacesVectorEnv | SeatsVectorEnv)), like
    )
    if not isinstance(bridge, BatchBridge):
        raise TypeError(f"like: expected envs from use_spaces, or their bridge, found {type(like).__name__}")
    spec = bridge.spec
    observation_space = (
        space_with_previous(observation_space, action_space) if spec.previous else observation_space
    )
    if not (
        diff_but_key_order(spec.raw_codec.space, observation_space)
        or diff_but_key_order(spec.actions.env_space, action_space)
    ):
        return bridge
    reason = "One policy serves these envs and those of like=, so their spaces must agree in all but size."
    for subject, mismatches in beyond_sizes(spec, observation_space, action_space).items():
        if mismatches:
            raise error_listing(mismatches, subject, f"\n{reason}")
    return bridge.any_size or bridge  # type: ignore[return-value]


def _require_same(expected: Space, found: Space, subject: str, reason: str) -> None:
    if mismatches := diff_but_key_order(expected, found):
        raise error_listing(mismatches, subject, f"\n{reason}")
