"""EnvPool at full speed, and variable-length observations, for Tianshou."""

from rl_bridges._extras import require_extra

require_extra("tianshou", "tianshou", "torch")

from tianshou_ext.buffers import PrioritizedVectorReplayBuffer, VectorReplayBuffer  # noqa: E402
from tianshou_ext.collector import BatchedCollector  # noqa: E402
from tianshou_ext.highlevel import EnvPoolFactory  # noqa: E402
from tianshou_ext.net import SpaceNet  # noqa: E402
from tianshou_ext.normalize import VectorEnvNormObs  # noqa: E402
from tianshou_ext.spaces.configure import use_spaces  # noqa: E402
from tianshou_ext.venv import EnvPoolVectorEnv  # noqa: E402

__all__ = [
    "BatchedCollector",
    "EnvPoolFactory",
    "EnvPoolVectorEnv",
    "PrioritizedVectorReplayBuffer",
    "SpaceNet",
    "VectorEnvNormObs",
    "VectorReplayBuffer",
    "use_spaces",
]
