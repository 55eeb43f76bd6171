"""Gives RLlib's default modules our encoder and our action distribution."""

import copy
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.algorithms.bc.bc_catalog import BCCatalog
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_bridges import SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap, action_map_of
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.notes import noted
from rl_bridges.bridge.spec import encoding_of
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.nn.space_encoder import WIDTH
from rl_bridges.spaces.errors import brief_space
from rllib_ext._upstream import model_config_of
from rllib_ext.module.action_distribution import class_for, class_where_rllib_has_none
from rllib_ext.module.choosing import (
    DQNHead,
    DuelingValue,
    OnFeatures,
    PolicyEncoderConfig,
    SACPolicyHead,
    SACValueHead,
    with_policy_encoder,
)

# Modules that format 1 pickled look for the two classes here.
from rllib_ext.module.encoder import (  # noqa: F401
    SpaceEncoderConfig,
    TorchSpaceEncoder,
    activation_named,
    encoder_config,
    encoder_options,
)

_NO_MASK = "To ignore a mask, pass action_mask=False."


class SpacesCatalog:
    """Goes before an algorithm's own catalog."""

    observation_space: Space
    action_space: Space
    latent_dims: Any
    plan: ActionPlan | None = None

    def __init__(self, observation_space: Space, action_space: Space, model_config_dict: Any) -> None:
        encoding = encoding_of(observation_space)
        if encoding and (plan := encoding.plan):
            if plan.actions.space != action_space:  # RLlib gives agents that see alike the first one's space
                actions = action_map_of(action_space) or ActionMap(action_space)
                plan = ActionPlan(plan.codec, actions, plan.roles, plan.mask_paths)
                observation_space = noted(observation_space, replace(encoding, plan=plan))
            self.plan = plan
        self.check_actions(action_space)
        super().__init__(observation_space, action_space, model_config_dict)  # type: ignore[call-arg]

    def check_actions(self, space: Space) -> None:
        """Raises for actions that the algorithm cannot choose."""

    @classmethod
    def _get_encoder_config(
        cls, observation_space: Space, model_config_dict: dict[str, Any], action_space: Space | None = None
    ) -> ModelConfig:
        encoding = encoding_of(observation_space)
        if encoding and encoding.plan and model_config_dict["use_lstm"]:
            return with_policy_encoder(super()._get_encoder_config(observation_space, model_config_dict))  # type: ignore[misc]
        if encoding and encoding.plan:
            return PolicyEncoderConfig(
                encoding=encoding, options=encoder_options(encoding, model_config_dict, True)
            )
        if encoding and model_config_dict["use_lstm"] and len(observation_space.shape or ()) != 1:
            raise SpaceError('use_lstm was set after use_spaces chose the padded layout. Pass layout="flat".')
        # For use_lstm, the base class comes back here for the encoder that goes before the LSTM.
        if encoding and not model_config_dict["use_lstm"]:
            if config := encoder_config(encoding, observation_space, model_config_dict):
                return config
            if not isinstance(observation_space, spaces.Box):
                raise SpaceError(
                    'RLlib has no encoder for padded observations. Pass layout="flat" or an encoder.'
                )
        return super()._get_encoder_config(observation_space, model_config_dict, action_space)  # type: ignore[misc]

    def head(self, cls: type) -> Any:
        config, encoding = model_config_of(self), encoding_of(self.observation_space)
        width = encoding.encoder_kwargs.get("width", WIDTH)  # type: ignore[union-attr]
        activation = activation_named(config["head_fcnet_activation"])
        return cls(self.plan, self.latent_dims[0], width, config["head_fcnet_hiddens"] or (), activation)


class _PolicyCatalog(SpacesCatalog):
    def get_action_dist_cls(self, framework: str) -> type:
        if self.plan:
            return class_for(self.action_space, self.plan.pieces)
        return class_where_rllib_has_none(self.action_space) or super().get_action_dist_cls(framework)  # type: ignore[misc]

    def build_pi_head(self, framework: str) -> Any:
        if self.plan and model_config_of(self)["free_log_std"]:
            raise SpaceError(f"free_log_std cannot be used with masks or roles. {_NO_MASK}")
        return self.head(ActionHead) if self.plan else super().build_pi_head(framework)  # type: ignore[misc]


class _ValueCatalog(SpacesCatalog):
    algorithm: str
    acts_in: tuple[type, ...]

    def check_actions(self, space: Space) -> None:
        actions = action_map_of(space)
        if actions and actions.decoder:
            raise SpaceError(f"{self.algorithm} cannot choose variable-length actions. Use PPO.")
        if not isinstance(space, self.acts_in):
            kinds = " or ".join(cls.__name__ for cls in self.acts_in)
            found = actions.env_space if actions else space
            raise SpaceError(
                f"{self.algorithm} cannot act in {brief_space(found)}: it needs one {kinds}. Use PPO."
            )
        if self.plan and not self.plan.lone_choice:
            raise SpaceError(f"{self.algorithm} cannot choose one action for each item. Use PPO.")

    def head(self, cls: type) -> Any:
        if model_config_of(self)["use_lstm"]:
            raise SpaceError(
                f"{self.algorithm} cannot train with use_lstm under masks or roles. Use PPO. {_NO_MASK}"
            )
        return super().head(cls)


class SpacesPPOCatalog(_PolicyCatalog, PPOCatalog):
    def build_vf_head(self, framework: str) -> Any:
        head = super().build_vf_head(framework)
        return OnFeatures(head) if self.plan else head


class SpacesBCCatalog(_PolicyCatalog, BCCatalog):
    pass


class SpacesDQNCatalog(_ValueCatalog, DQNCatalog):
    algorithm, acts_in = "DQN", (spaces.Discrete,)

    def build_af_head(self, framework: str) -> Any:
        if self.plan and self.num_atoms > 1:
            raise SpaceError(
                f"DQN cannot follow masks or roles with num_atoms above 1. Set it to 1. {_NO_MASK}"
            )
        return self.head(DQNHead) if self.plan else super().build_af_head(framework)

    def build_vf_head(self, framework: str) -> Any:
        head = super().build_vf_head(framework)
        return DuelingValue(head, self.plan) if self.plan else head


class SpacesSACCatalog(_ValueCatalog, SACCatalog):
    algorithm, acts_in = "SAC", (spaces.Discrete, spaces.Box)

    def build_pi_head(self, framework: str) -> Any:
        return self.head(SACPolicyHead) if self.plan else super().build_pi_head(framework)

    def build_qf_encoder(self, framework: str) -> Any:
        # Ray 2.54 would give the critic a plain MLP, whose output has no masks or items.
        return self.build_encoder(framework) if self.plan else super().build_qf_encoder(framework)

    def build_qf_head(self, framework: str) -> Any:
        return self.head(SACValueHead) if self.plan else super().build_qf_head(framework)


_CATALOGS = {
    "DefaultPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultAPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultBCTorchRLModule": SpacesBCCatalog,
    "DefaultDQNTorchRLModule": SpacesDQNCatalog,
    "DefaultSACTorchRLModule": SpacesSACCatalog,
    "DefaultCQLTorchRLModule": SpacesSACCatalog,
}
# Format 1 left these on RLlib's MLP.
_NEWER_CATALOGS: dict[str, type] = {"DefaultIQLTorchRLModule": SpacesSACCatalog}

if find_spec("ray.rllib.algorithms.tqc"):
    from ray.rllib.algorithms.tqc.tqc_catalog import TQCCatalog

    class SpacesTQCCatalog(_ValueCatalog, TQCCatalog):
        algorithm, acts_in = "TQC", (spaces.Box,)

    _NEWER_CATALOGS["DefaultTQCTorchRLModule"] = SpacesTQCCatalog


def with_our_catalog(spec: Any, default: Any, module_ids: Any, stored_format: int) -> Any:
    """A copy of the user's module spec, in which each default module with no catalog gets ours."""
    if not isinstance(default, RLModuleSpec):
        return spec
    if isinstance(spec, MultiRLModuleSpec):
        spec = copy.copy(spec)
        given = spec.rl_module_specs
        if isinstance(given, dict):
            given = dict.fromkeys(module_ids if len(module_ids) > 1 else ()) | given
            spec.rl_module_specs = {
                name: with_our_catalog(one, default, (), stored_format) for name, one in given.items()
            }
        return spec
    spec = spec or RLModuleSpec()
    module_class = spec.module_class or default.module_class
    if spec.catalog_class or not module_class.__module__.startswith("ray.rllib.algorithms"):
        return spec
    catalogs = _CATALOGS if stored_format == 1 else _CATALOGS | _NEWER_CATALOGS
    return replace(spec, catalog_class=catalogs.get(module_class.__name__))


def has_our_catalog(spec: Any) -> bool:
    return isinstance(spec.catalog_class, type) and issubclass(spec.catalog_class, SpacesCatalog)
