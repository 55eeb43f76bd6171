"""Any space and any EnvPool task on RLlib's new API stack."""

from rl_bridges._extras import require_extra
from rllib_ext._versions import ray_advice

require_extra("rllib", "ray", "tree", "torch")

try:
    from rllib_ext.connectors import FlattenObservations, PadObservations, ValidateObservations
    from rllib_ext.envpool import use_envpool
    from rllib_ext.runner import BatchedEnvRunner
    from rllib_ext.spaces.configure import use_spaces
    from rllib_ext.spaces.serving import get_codec, load_policy
except ImportError as error:
    if (error.name or "").partition(".")[0] == "ray":
        raise ImportError(f"{error}. {ray_advice()}") from error
    raise

__all__ = [
    "BatchedEnvRunner",
    "FlattenObservations",
    "PadObservations",
    "ValidateObservations",
    "get_codec",
    "load_policy",
    "use_envpool",
    "use_spaces",
]
