"""Gives RLlib's default modules our encoder and our action distribution."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.algorithms.bc.bc_catalog import BCCatalog
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models.utils import get_activation_fn
from torch import nn

from rl_bridges import SpaceError
from rl_bridges.bridge.actions import action_map_of
from rl_bridges.bridge.encoding import Encoding, encoding_of
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.encoder import needs_more_than_an_mlp
from rl_bridges.spaces.actions import ActionDecoder
from rllib_ext.spaces.action_distribution import distribution_class


@dataclass
class SpaceEncoderConfig(ModelConfig):
    encoding: Any = None
    options: Any = None

    @property
    def output_dims(self) -> tuple[int]:
        return (self.options["hidden_sizes"][-1],)

    def build(self, framework: str = "torch") -> Encoder:
        return TorchSpaceEncoder(self)


class TorchSpaceEncoder(TorchModel, Encoder):
    def __init__(self, config: SpaceEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        self.net = SpaceEncoder(config.encoding.codec, config.encoding.encoder, **config.options)

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {ENCODER_OUT: self.net(inputs[Columns.OBS])}


class SpacesCatalog:
    """Goes before an algorithm's own catalog."""

    action_space: Space

    @classmethod
    def _get_encoder_config(
        cls, observation_space: Space, model_config_dict: dict[str, Any], action_space: Space | None = None
    ) -> ModelConfig:
        encoding = encoding_of(observation_space)
        if encoding and model_config_dict["use_lstm"] and len(observation_space.shape or ()) != 1:
            raise SpaceError('use_lstm was set after use_spaces chose the padded layout. Pass layout="flat".')
        # For use_lstm, the base class comes back here for the encoder that goes before the LSTM.
        if (
            not encoding
            or model_config_dict["use_lstm"]
            or _stock_serves(encoding, observation_space, model_config_dict)
        ):
            if encoding and not isinstance(observation_space, spaces.Box):
                raise SpaceError(
                    'RLlib has no encoder for padded observations. Pass layout="flat" or an encoder.'
                )
            return super()._get_encoder_config(observation_space, model_config_dict, action_space)  # type: ignore[misc]
        options = {
            "hidden_sizes": list(model_config_dict["fcnet_hiddens"]),
            "activation": get_activation_fn(model_config_dict["fcnet_activation"], "torch") or nn.Identity,
            **encoding.encoder_kwargs,
        }
        if not options["hidden_sizes"]:
            raise SpaceError("fcnet_hiddens needs at least one layer: its last size is the encoder's output.")
        return SpaceEncoderConfig(input_dims=observation_space.shape, encoding=encoding, options=options)

    def get_action_dist_cls(self, framework: str) -> type:
        if decoder := _decoder_of(self.action_space):
            return distribution_class(decoder)
        return super().get_action_dist_cls(framework)  # type: ignore[misc]


def _decoder_of(action_space: Space) -> ActionDecoder | None:
    actions = action_map_of(action_space)
    return actions.decoder if actions else None


def _stock_serves(encoding: Encoding, space: Space, model_config: dict[str, Any]) -> bool:
    if encoding.encoder is None:
        return True
    if not isinstance(space, spaces.Box):
        return False
    if len(space.shape) == 3 and model_config.get("conv_filters"):
        return True  # the user described a CNN of their own
    is_vector = len(space.shape) == 1 and space.dtype in (np.float32, np.float64)
    return is_vector and not encoding.encoder_kwargs and not needs_more_than_an_mlp(encoding.codec)


class _FixedActionsOnly:
    def __init__(
        self, observation_space: Space, action_space: Space, model_config_dict: dict[str, Any]
    ) -> None:
        if _decoder_of(action_space):
            raise SpaceError("DQN and SAC cannot choose variable-length actions. Use PPO.")
        super().__init__(observation_space, action_space, model_config_dict)  # type: ignore[call-arg]


class SpacesPPOCatalog(SpacesCatalog, PPOCatalog):
    pass


class SpacesBCCatalog(SpacesCatalog, BCCatalog):
    pass


class SpacesDQNCatalog(_FixedActionsOnly, SpacesCatalog, DQNCatalog):
    pass


class SpacesSACCatalog(_FixedActionsOnly, SpacesCatalog, SACCatalog):
    pass


_CATALOGS = {
    "DefaultPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultAPPOTorchRLModule": SpacesPPOCatalog,
    "DefaultBCTorchRLModule": SpacesBCCatalog,
    "DefaultDQNTorchRLModule": SpacesDQNCatalog,
    "DefaultSACTorchRLModule": SpacesSACCatalog,
    "DefaultCQLTorchRLModule": SpacesSACCatalog,
}


def with_our_catalog(spec: Any, default: Any, module_ids: Any) -> Any:
    """A copy of the user's module spec, in which each default module with no catalog gets ours."""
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
    return replace(spec, catalog_class=_CATALOGS.get(module_class.__name__))
