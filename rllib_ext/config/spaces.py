"""Puts our env factory, callback, connectors and catalog into a config, and keeps them there."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from gymnasium import VectorizeMode
from gymnasium.spaces import Discrete
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils import force_list

from rl_bridges.bridge.acting.action_map import action_map_of
from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.sources import ActionMask
from rl_bridges.bridge.masking.wiring import ActionRoles, checked_action_roles
from rl_bridges.bridge.settings import KEYWORDS
from rl_bridges.bridge.spec import spec_of
from rl_bridges.keywords import DEFAULT_ENCODER, require_a_reader
from rl_bridges.roles import PerItem, Roles
from rl_bridges.spaces.bounds import MaxLen
from rllib_ext._upstream import (
    CONNECTOR_FACTORY,
    LEARNER_CLASS,
    MODEL_CONFIG,
    MODULE_SPEC,
    is_frozen,
    require_known_config,
    takes_only_vectors,
)
from rllib_ext.callbacks import CALLBACKS
from rllib_ext.config.keeping import KeepsCallbacks, keep, with_callbacks
from rllib_ext.connectors.pipeline import ConnectorFactory, settings_with_hand_placed
from rllib_ext.env.factory import encoded_env_class
from rllib_ext.env.vector import HOOKS, EncodeVectorEnv, hook_of
from rllib_ext.learner.classes import per_item_class
from rllib_ext.module.catalog import has_our_catalog, with_our_catalog
from rllib_ext.module.scripted import is_scripted
from rllib_ext.runner.base import runner_class_for
from rllib_ext.search import for_each_choice, settings_from
from rllib_ext.settings import SEARCHED, Settings

Config = TypeVar("Config", bound=AlgorithmConfig)
Function = TypeVar("Function", bound=Callable[..., Any])

_WATCHED = {
    "env",
    "env_runner_cls",
    "observation_space",
    "action_space",
    "evaluation_config",
    "policies",
    "input_",
    "output",
    "gym_env_vectorize_mode",
    "normalize_actions",
    "rl_module_spec",
    HOOKS,
    LEARNER_CLASS,
    CONNECTOR_FACTORY,
    MODEL_CONFIG,
    MODULE_SPEC,
}


def _keeping_earlier_keywords(function: Function) -> Function:
    """A default in the signature cannot tell a keyword that was left out from one that was given."""

    @wraps(function)
    def call(config: Any, **keywords: Any) -> Any:
        hook = hook_of(config) if isinstance(config, AlgorithmConfig) else None
        earlier = hook.requested.keywords() if hook and not hook.requested.is_implied else {}
        return function(config, **earlier | keywords)

    return call  # type: ignore[return-value]


@_keeping_earlier_keywords
def use_spaces(
    config: Config,
    *,
    max_len: MaxLen = None,
    action_max_len: MaxLen = None,
    overflow: str = "error",
    validate: bool = False,
    normalize: bool = False,
    layout: str = "auto",
    encoder: str | None = DEFAULT_ENCODER,
    encoder_kwargs: Mapping[str, Any] | None = None,
    roles: Roles = None,
    action_roles: ActionRoles = None,
    action_mask: ActionMask = None,
    previous: bool = False,
) -> Config:
    """Makes `config` train on its env's spaces, whatever they are. Changes `config` and returns it.

    Each keyword may be, or hold, a search space of Tune's. A later call changes only those that it names.

    Args:
        max_len: Bounds of variable-length observations, if you want any: an int, or a dict from dotted path
            to int.
        action_max_len: The same for actions, which need one unless they are PerItem.
        overflow: "error", or "truncate" to keep the first items of an observation that is too long.
        validate: Check each observation against the env's space, bounds and dtypes included.
        normalize: Standardise the numbers in Boxes. Masks, one-hots, padding and images stay as they are.
        layout: "packed", "flat", "padded", or "auto": packed if a list has no bound, a lone Box as it is,
            padded if there is an image or a huge discrete part, otherwise flat.
        encoder: "ordered", "set", "attention", or None for RLlib's own MLP. Your own module or catalog does
            not get it.
        encoder_kwargs: Sizes, as keywords of `rl_bridges.nn.SpaceEncoder`.
        roles: A dict from dotted path to a role of `rl_bridges.roles`, for the encoder and the normaliser.
        action_roles: `IndexOf` or `PerItem` for the whole action, or a dict of these by its paths.
        action_mask: "obs.PATH", "info.KEY", "env.METHOD", a function of the observation and the info, a
            LegalList, or a dict of these by the action's paths. By default a mask under a usual name is
            followed. True requires one, and False ignores it.
        previous: Let the network also read its previous action, and the reward that followed.
    """
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(
            f"use_spaces takes an AlgorithmConfig, such as PPOConfig(), found {type(config).__name__}"
        )
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError("use_spaces needs RLlib's new API stack: remove the config.api_stack(...) call.")
    require_known_config(config)
    values: Any = max_len, action_max_len, overflow, validate, normalize, layout, encoder, encoder_kwargs
    values += roles, action_roles, action_mask, previous
    _install(config, settings_from(dict(zip(KEYWORDS, copy.deepcopy(values), strict=True))))
    keep(config, KeepsSpaces)
    return config


def imply_spaces(config: AlgorithmConfig, **keywords: Any) -> None:
    """Sets up what a pool's task needs. A call of `use_spaces`, before or after, has the say."""
    if (hook := hook_of(config)) is None or hook.requested.is_implied:
        _install(config, Settings(is_implied=True, **keywords))
        keep(config, KeepsSpaces)


class KeepsSpaces(KeepsCallbacks):
    """Goes before a config's class, so that a later `.environment(...)` or the like undoes nothing."""

    def __setattr__(self, key: str, value: Any) -> None:
        hook, before = hook_of(self), vars(self).get(key)
        super().__setattr__(key, value)
        if hook and key in _WATCHED:
            try:
                _install(self, hook.requested)
            except Exception:
                self.__dict__[key] = before
                raise

    def validate(self) -> None:
        # An algorithm calls this on its own copy, which a dict may have changed behind `__setattr__`.
        if (hook := hook_of(self)) and not is_frozen(self):
            hook.requested.of_trial(self.env_config)
            _install(self, hook.requested)
            if hook.requested.has_rules:
                _require_both_spaces_or_neither(self)
        super().validate()

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        if (hook := hook_of(self)) and hook.requested.searched:
            config["env_config"].setdefault(SEARCHED, copy.deepcopy(hook.requested.searched))
        return config


def _install(config: Any, requested: Settings) -> None:
    """Is safe to repeat: each piece first sheds its earlier self. Nothing changes if anything fails."""
    if is_frozen(config):
        raise ValueError("This config is frozen. Call use_spaces(config.copy(copy_frozen=False)).")
    requested = dataclasses.replace(requested, registrations=requested.registrations.copy())
    factory = getattr(config, CONNECTOR_FACTORY)
    user_factory = factory.user_factory if isinstance(factory, ConnectorFactory) else factory
    spec = with_our_catalog(getattr(config, MODULE_SPEC), _default_spec(config), config.policies)
    module_specs = _module_specs(spec)
    model_configs = [getattr(config, MODEL_CONFIG), *(one.model_config for one in module_specs.values())]
    readers = [one for one in module_specs.values() if not is_scripted(one.module_class)]
    own_modules = [one for one in readers if not has_our_catalog(one)]
    settings = dataclasses.replace(
        settings_with_hand_placed(requested, user_factory),
        use_lstm=any(map(_uses_lstm, model_configs)),
        needs_one_array=takes_only_vectors(config),
        takes_any_layout=user_factory is None and bool(module_specs) and not own_modules,
        has_own_module=bool(own_modules) or not module_specs,
        algorithm_without_masks=_algorithm_without_masks(config, own_modules),
        spells_out_spaces=config.observation_space is not None,
        rectangles_for=_reader_of_rectangles(
            config, requested, user_factory, module_specs, bool(own_modules)
        ),
        scales_actions=bool(config.normalize_actions),
    )
    if settings.is_strict:
        _refuse_idle_settings(config, settings, has_our_module=len(own_modules) < len(readers))
    hooks = [hook for hook in force_list(getattr(config, HOOKS)) if not isinstance(hook, EncodeVectorEnv)]
    changes = {
        "env_runner_cls": runner_class_for(config.env_runner_cls),
        HOOKS: [*hooks, EncodeVectorEnv(settings, requested)],
        CONNECTOR_FACTORY: ConnectorFactory(user_factory, settings),
        MODULE_SPEC: _with_module_specs(
            spec, {k: _with_spaces(one, settings) for k, one in module_specs.items()}
        ),
    }
    changes |= with_callbacks(config, CALLBACKS)
    if _wants_a_ratio_per_item(config, requested):
        changes[LEARNER_CLASS] = for_each_choice(per_item_class, config.learner_class)
    if config.env is not None:
        changes["env"] = encoded_env_class(config.env, settings)
    if isinstance(config.evaluation_config, dict) and config.evaluation_config.get("env") is not None:
        env = encoded_env_class(config.evaluation_config["env"], settings)
        changes["evaluation_config"] = config.evaluation_config | {"env": env}
    if isinstance(config.policies, dict):
        changes["policies"] = {
            name: _with_spaces(policy, settings) for name, policy in config.policies.items()
        }
    changes |= _encoded_spaces(config, settings)
    vars(config).update(changes)


def _reader_of_rectangles(
    config: Any, settings: Settings, user_factory: Any, module_specs: dict[Any, Any], has_own_module: bool
) -> str | None:
    readers = {
        "An env-to-module connector": user_factory is not None,
        "encoder=None": settings.encoder is None and not has_own_module,
        type(config).__name__.removesuffix("Config"): takes_only_vectors(config)
        or bool(_algorithm_without_masks(config, list(module_specs.values()))),
        "A module without a network": any(is_scripted(one.module_class) for one in module_specs.values()),
        "Recording or reading episodes": config.output or config.is_offline,
        "Gymnasium's asynchronous vector env": VectorizeMode(config.gym_env_vectorize_mode)
        is VectorizeMode.ASYNC,
    }
    return next((f"{name} needs" for name, is_there in readers.items() if is_there), None)


def _algorithm_without_masks(config: AlgorithmConfig, own_modules: list[Any]) -> str | None:
    default = getattr(_default_spec(config), "module_class", None)
    is_rllibs = default is not None and default.__module__.startswith("ray.rllib.algorithms")
    if is_rllibs and any(
        one.module_class in (None, default) and not one.catalog_class for one in own_modules
    ):
        return type(config).__name__.removesuffix("Config")
    return None


def _refuse_idle_settings(config: Any, settings: Settings, has_our_module: bool) -> None:
    if has_our_module and settings.encoder is None:
        require_a_reader(settings.roles or {}, settings.normalize)
    if settings.normalize and (config.output or config.is_offline):
        raise ValueError(
            "normalize=True cannot be used with recorded episodes, which do not hold the statistics. Leave "
            "it off both where they are recorded and where they are read."
        )


def _wants_a_ratio_per_item(config: AlgorithmConfig, settings: Settings) -> bool:
    has_items = any(
        isinstance(role, PerItem) for role in checked_action_roles(settings.action_roles).values()
    )
    may_have_items = has_items or "action_roles" in (settings.searched or ())
    return may_have_items and isinstance(config, PPOConfig)


def _require_both_spaces_or_neither(config: AlgorithmConfig) -> None:
    policies = config.policies.values() if isinstance(config.policies, dict) else ()
    for holder in filter(None, (config, *policies, *_module_specs(getattr(config, MODULE_SPEC)).values())):
        if (holder.observation_space is None) != (holder.action_space is None):
            raise ValueError(
                "Masks and action roles tie the two spaces together. Spell out both observation_space and "
                "action_space, or leave both to the env."
            )


def _default_spec(config: AlgorithmConfig) -> Any:
    try:
        return config.get_default_rl_module_spec()
    except NotImplementedError:  # a bare AlgorithmConfig, good only for sampling
        return None


def _module_specs(spec: Any) -> dict[Any, Any]:
    if isinstance(spec, MultiRLModuleSpec):
        return spec.rl_module_specs if isinstance(spec.rl_module_specs, dict) else {}
    return {} if spec is None else {None: spec}


def _with_module_specs(spec: Any, module_specs: dict[Any, Any]) -> Any:
    if isinstance(spec, MultiRLModuleSpec) and module_specs:
        spec = copy.copy(spec)
        spec.rl_module_specs = module_specs
        return spec
    return module_specs.get(None, spec)


def _uses_lstm(model_config: Any) -> bool:
    if isinstance(model_config, Mapping):
        return bool(model_config.get("use_lstm"))
    return bool(getattr(model_config, "use_lstm", False))


def _with_spaces(spec: Any, settings: Settings) -> Any:
    spec = PolicySpec(*spec) if isinstance(spec, tuple | list) else copy.copy(spec)
    if spec is not None:
        vars(spec).update(_encoded_spaces(spec, settings))
    return spec


def _encoded_spaces(holder: Any, settings: Settings) -> dict[str, Any]:
    """Encodes the spaces that the user spelt out, for offline data or for one module."""
    if settings.searched and (holder.observation_space is not None or holder.action_space is not None):
        raise ValueError(
            f"Tune cannot search over {list(settings.searched)} while the config spells out spaces, which "
            "must be encoded at once. Leave the spaces to the env, or make one config for each value."
        )
    observations, actions = holder.observation_space, holder.action_space
    if earlier := spec_of(observations):
        if earlier.plan and settings.action_mask is None and settings.action_roles is None:
            return {}
        codec = earlier.env_codec
        max_len, roles = settings.max_len or codec.max_len, settings.roles or codec.roles
        observations, settings = codec.space, dataclasses.replace(settings, max_len=max_len, roles=roles)
    if observations is None and (actions is None or settings.has_rules):
        return {}
    if settings.previous and observations is not None and actions is None:
        raise ValueError("previous=True needs the action_space beside the config's observation_space.")
    if (settings.has_rules or settings.previous) and actions is not None:
        actions = action_map_of(actions).env_space
    if observations is None or actions is None:  # rules need both
        settings = dataclasses.replace(settings, action_mask=False, action_roles=None, previous=False)
    probe = earlier.outside.as_probe() if earlier and earlier.outside else None
    both: list[Any] = [Discrete(1) if space is None else space for space in (observations, actions)]
    spec = settings.specs({None: Agent(both[0], both[1], probe)}, complete=False)[None]
    encoded = {"observation_space": spec.space(), "action_space": spec.actions.space}
    return {name: space for name, space in encoded.items() if getattr(holder, name) is not None}
