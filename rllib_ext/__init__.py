"""Offers any space and any EnvPool task on RLlib's new API stack."""

from rl_bridges._extras import require_extra
from rl_bridges.spaces.formats import publish
from rl_bridges.upgrade.old_names import refuse_old_names
from rllib_ext._versions import ray_advice

require_extra("rllib", "ray", "tree", "torch")

try:
    from rllib_ext import stored as stored
    from rllib_ext.config.batching import use_batching
    from rllib_ext.config.players import use_players
    from rllib_ext.config.pool import use_envpool
    from rllib_ext.config.spaces import use_spaces
    from rllib_ext.connectors.observations import FlattenObservations, PadObservations, ValidateObservations
    from rllib_ext.runner import BatchedEnvRunner
    from rllib_ext.serving.export import export_policy
    from rllib_ext.serving.policy import get_codec, load_policy
    from rllib_ext.serving.video import record_video
    from rllib_ext.training.build import make_config
    from rllib_ext.training.pretraining import pretrain
except ImportError as error:
    if (error.name or "").partition(".")[0] == "ray":
        raise ImportError(f"{error}. {ray_advice()}") from error
    raise

__all__ = [
    "BatchedEnvRunner",
    "FlattenObservations",
    "PadObservations",
    "ValidateObservations",
    "export_policy",
    "get_codec",
    "load_policy",
    "make_config",
    "pretrain",
    "record_video",
    "use_batching",
    "use_envpool",
    "use_players",
    "use_spaces",
]
publish(__name__, *map(globals().get, __all__))
refuse_old_names(__name__)
