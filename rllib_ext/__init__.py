"""Any space and any EnvPool task on RLlib's new API stack."""

import sys

from rl_bridges._extras import require_extra
from rllib_ext._versions import ray_advice

require_extra("rllib", "ray", "tree", "torch")

try:
    from rllib_ext.batching import use_batching
    from rllib_ext.connectors import FlattenObservations, PadObservations, ValidateObservations
    from rllib_ext.pool_config import use_envpool
    from rllib_ext.runner import BatchedEnvRunner
    from rllib_ext.spaces.configure import use_spaces
    from rllib_ext.spaces.export import export_policy
    from rllib_ext.spaces.serving import get_codec, load_policy
    from rllib_ext.video import record_video
except ImportError as error:
    if (error.name or "").partition(".")[0] == "ray":
        raise ImportError(f"{error}. {ray_advice()}") from error
    raise

# Its path in release 0.1, which pickled functions name.
sys.modules["rllib_ext.pool.configure"] = sys.modules["rllib_ext.pool_config"]

__all__ = [
    "BatchedEnvRunner",
    "FlattenObservations",
    "PadObservations",
    "ValidateObservations",
    "export_policy",
    "get_codec",
    "load_policy",
    "record_video",
    "use_batching",
    "use_envpool",
    "use_spaces",
]
