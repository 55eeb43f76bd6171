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
from rl_bridges.bridge.actions import action_map_of
from rl_bridges.bridge.encoding import encoding_of
from rl_bridges.spaces.actions import ActionDecoder
from rllib_ext.spaces.action_distribution import distribution_class

# Modules that format 1 pickled look for the two classes here.
from rllib_ext.spaces.encoder import SpaceEncoderConfig, TorchSpaceEncoder, encoder_config  # noqa: F401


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
        if encoding and not model_config_dict["use_lstm"]:
            if config := encoder_config(encoding, observation_space, model_config_dict):
                return config
            if not isinstance(observation_space, spaces.Box):
                raise SpaceError(
                    'RLlib has no encoder for padded observations. Pass layout="flat" or an encoder.'
                )
        return super()._get_encoder_config(observation_space, model_config_dict, action_space)  # type: ignore[misc]

    def get_action_dist_cls(self, framework: str) -> type:
        if decoder := _decoder_of(self.action_space):
            return distribution_class(decoder)
        return super().get_action_dist_cls(framework)  # type: ignore[misc]


def _decoder_of(action_space: Space) -> ActionDecoder | None:
    actions = action_map_of(action_space)
    return actions.decoder if actions else None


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
# Format 1 left these on RLlib's MLP.
_NEWER_CATALOGS: dict[str, type] = {"DefaultIQLTorchRLModule": SpacesSACCatalog}

if find_spec("ray.rllib.algorithms.tqc"):
    from ray.rllib.algorithms.tqc.tqc_catalog import TQCCatalog

    class SpacesTQCCatalog(_FixedActionsOnly, SpacesCatalog, TQCCatalog):
        pass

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
