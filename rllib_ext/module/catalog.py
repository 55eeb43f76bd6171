"""Gives RLlib's default modules our encoder and our action distribution."""

import copy
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.algorithms.bc.bc_catalog import BCCatalog
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.models.configs import CNNEncoderConfig, ModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_bridges import SpaceError
from rl_bridges.bridge.acting.action_map import action_map_of
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.notes import noted
from rl_bridges.bridge.spec import spec_of
from rl_bridges.nn.policy.encoder import POINTER_WIDTH
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.spaces.errors import brief_space
from rllib_ext._upstream import model_config_of
from rllib_ext.module.action_distribution import class_for, class_where_rllib_has_none
from rllib_ext.module.choosing import (
    DQNHead,
    DuelingValue,
    OnFeatures,
    RecurrentPolicyEncoderConfig,
    SACPolicyHead,
    SACValueHead,
    fields_of,
)
from rllib_ext.module.dqn import SpacesDQNModule
from rllib_ext.module.encoder import (
    FramesEncoderConfig,
    activation_named,
    encoder_config,
    has_image_frames,
    suits_rllib,
)
from rllib_ext.settings import HEAD_LAYER_NORM

BC_DOES_NOT_FIT = (
    "These weights are BC's, whose layers have other names than those of PPO, APPO and IMPALA, so none was "
    "loaded. Call rllib_ext.pretrain(algorithm, observations, actions), or clone with MARWIL(beta=0)."
)
_NO_MASK = "To ignore a mask, pass action_mask=False."


class SpacesCatalog:
    """Supplies our encoder and heads. It comes before an algorithm's own catalog among the bases."""

    observation_space: Space
    action_space: Space
    latent_dims: Any
    plan: ActionPlan | None = None
    has_a_critic = False

    def __init__(self, observation_space: Space, action_space: Space, model_config_dict: Any) -> None:
        if (spec := spec_of(observation_space)) and (spec.plan or spec.state):
            if spec.state and not self.has_a_critic:
                raise SpaceError(
                    "critic_state=True needs a critic beside the actor. Use PPO, APPO or IMPALA."
                )
            observation_space = noted(observation_space, spec := spec.acting_in(action_space))
            self.plan = spec.any_plan
        self.check_actions(action_space)
        super().__init__(observation_space, action_space, model_config_dict)  # type: ignore[call-arg]

    def check_actions(self, space: Space) -> None:
        """Raises for actions that the algorithm cannot choose."""

    @classmethod
    def _get_encoder_config(
        cls, observation_space: Space, model_config_dict: dict[str, Any], action_space: Space | None = None
    ) -> ModelConfig:
        spec, use_lstm = spec_of(observation_space), model_config_dict["use_lstm"]
        is_vector = len(observation_space.shape or ()) == 1
        if spec and use_lstm and not (spec.plan or is_vector or (spec.encoder is None and spec.frames)):
            raise SpaceError('use_lstm was set after use_spaces chose the padded layout. Pass layout="flat".')
        # For use_lstm, the base class comes back here for the encoder that goes before the LSTM.
        if spec and not use_lstm:
            if not suits_rllib(spec, observation_space, model_config_dict):
                return encoder_config(spec, observation_space, model_config_dict)
            if not isinstance(observation_space, spaces.Box):
                raise SpaceError(
                    'RLlib has no encoder for padded observations. Pass layout="flat" or an encoder.'
                )
        config = super()._get_encoder_config(observation_space, model_config_dict, action_space)  # type: ignore[misc]
        if spec and (spec.plan or spec.packed):
            return RecurrentPolicyEncoderConfig(**fields_of(config))
        if spec and has_image_frames(spec) and type(config) is CNNEncoderConfig:
            return FramesEncoderConfig(**fields_of(config))
        return config

    def head(self, cls: type) -> Any:
        config, keywords = model_config_of(self), spec_of(self.observation_space).encoder_kwargs  # type: ignore[union-attr]
        layers = config["head_fcnet_hiddens"] or (), activation_named(config["head_fcnet_activation"])
        layer_norm = keywords.get(HEAD_LAYER_NORM, config.get("head_fcnet_use_layernorm"))
        return cls(
            self.plan, self.latent_dims[0], keywords.get("width", POINTER_WIDTH), *layers, bool(layer_norm)
        )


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
        if (actions := action_map_of(space)).decoder:
            raise SpaceError(f"{self.algorithm} cannot choose variable-length actions. Use PPO.")
        if not isinstance(space, self.acts_in):
            kinds = " or ".join(cls.__name__ for cls in self.acts_in)
            raise SpaceError(
                f"{self.algorithm} cannot act in {brief_space(actions.env_space)}: it needs one {kinds}. "
                "Use PPO."
            )
        if self.plan and not self.plan.lone_choice:
            raise SpaceError(f"{self.algorithm} cannot choose one action for each item. Use PPO.")

    def head(self, cls: type) -> Any:
        if model_config_of(self)["use_lstm"]:
            raise SpaceError(
                f"{self.algorithm} cannot train with use_lstm under masks or roles. Use PPO. {_NO_MASK}"
            )
        return super().head(cls)


def refuse_weights_of_bc(head: Any, keys: Any) -> None:
    """RLlib loads with strict=False, and no name of BC's module is one of PPO's."""
    if any(name.startswith("_pi_head.") for name in keys.unexpected_keys):
        raise SpaceError(BC_DOES_NOT_FIT)


class SpacesPPOCatalog(_PolicyCatalog, PPOCatalog):
    has_a_critic = True

    def build_actor_critic_encoder(self, framework: str) -> Any:
        config, spec = self.actor_critic_encoder_config, spec_of(self.observation_space)
        if not (spec and spec.state):
            return super().build_actor_critic_encoder(framework)
        encoder = replace(config, shared=False).build(framework=framework)
        if encoder.critic_encoder is not None:
            encoder.critic_encoder = replace(config.base_encoder_config, spec=spec.for_critic).build(
                framework
            )
        return encoder

    def build_pi_head(self, framework: str) -> Any:
        (head := super().build_pi_head(framework)).register_load_state_dict_post_hook(refuse_weights_of_bc)
        return head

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


CATALOGS: dict[str, type] = {
    "DefaultPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultAPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultBCTorchRLModule": SpacesBCCatalog,
    "DefaultDQNTorchRLModule": SpacesDQNCatalog,
    "DefaultSACTorchRLModule": SpacesSACCatalog,
    "DefaultCQLTorchRLModule": SpacesSACCatalog,
    "DefaultIQLTorchRLModule": SpacesSACCatalog,
}

if find_spec("ray.rllib.algorithms.tqc"):
    from ray.rllib.algorithms.tqc.tqc_catalog import TQCCatalog

    class SpacesTQCCatalog(_ValueCatalog, TQCCatalog):
        algorithm, acts_in = "TQC", (spaces.Box,)

    CATALOGS["DefaultTQCTorchRLModule"] = SpacesTQCCatalog


def with_our_catalog(spec: Any, default: Any, module_ids: Any) -> Any:
    """Gives a copy of the user's module spec, in which each default module with no catalog gets ours."""
    if not isinstance(default, RLModuleSpec):
        return spec
    if isinstance(spec, MultiRLModuleSpec):
        spec = copy.copy(spec)
        given = spec.rl_module_specs
        if isinstance(given, dict):
            given = dict.fromkeys(module_ids if len(module_ids) > 1 else ()) | given
            spec.rl_module_specs = {name: with_our_catalog(one, default, ()) for name, one in given.items()}
        return spec
    spec = spec or RLModuleSpec()
    module_class = spec.module_class or default.module_class
    if spec.catalog_class or not module_class.__module__.startswith("ray.rllib.algorithms"):
        return spec
    if module_class is DefaultDQNTorchRLModule:
        spec = replace(spec, module_class=SpacesDQNModule)
    return replace(spec, catalog_class=CATALOGS.get(module_class.__name__))


def has_our_catalog(spec: Any) -> bool:
    return isinstance(spec.catalog_class, type) and issubclass(spec.catalog_class, SpacesCatalog)
