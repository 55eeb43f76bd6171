"""Any space and any EnvPool task on RLlib's new API stack."""

from rl_bridges._extras import require_extra

require_extra("rllib", "ray", "tree", "torch")

from rllib_ext.connectors import FlattenObservations, PadObservations, ValidateObservations  # noqa: E402
from rllib_ext.envpool import use_envpool  # noqa: E402
from rllib_ext.runner import BatchedEnvRunner  # noqa: E402
from rllib_ext.spaces.configure import use_spaces  # noqa: E402
from rllib_ext.spaces.serving import get_codec, load_policy  # noqa: E402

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
