"""Offers EnvPool at full speed, and variable-length observations, for Tianshou."""

from rl_bridges._extras import require_extra
from rl_bridges.spaces.formats import publish
from rl_bridges.upgrade.old_names import refuse_old_names

require_extra("tianshou", "tianshou", "torch")

from tianshou_ext import stored as stored  # noqa: E402
from tianshou_ext.highlevel.envs import SpacesEnvFactory  # noqa: E402
from tianshou_ext.highlevel.networks import SpacesActorFactory, SpacesCriticFactory, SpacesModelFactory  # noqa: E402
from tianshou_ext.highlevel.pools import EnvPoolEnvFactory, EnvPoolFactory  # noqa: E402
from tianshou_ext.learner.algorithms import make_algorithm  # noqa: E402
from tianshou_ext.learner.buffers import PrioritizedVectorReplayBuffer, VectorReplayBuffer  # noqa: E402
from tianshou_ext.module.net import SpaceNet  # noqa: E402
from tianshou_ext.players.venv import PlayersVectorEnv  # noqa: E402
from tianshou_ext.pool.venv import EnvPoolVectorEnv  # noqa: E402
from tianshou_ext.runner.collector import BatchedCollector  # noqa: E402
from tianshou_ext.serving.checkpoints import load_checkpoint, load_policy, save_checkpoint  # noqa: E402
from tianshou_ext.serving.export import export_policy  # noqa: E402
from tianshou_ext.serving.video import record_video  # noqa: E402
from tianshou_ext.spaces.configure import use_spaces  # noqa: E402
from tianshou_ext.spaces.normalize import VectorEnvNormObs  # noqa: E402
from tianshou_ext.training.build import make_trainer  # noqa: E402
from tianshou_ext.training.pretraining import pretrain  # noqa: E402

__all__ = [
    "BatchedCollector",
    "EnvPoolEnvFactory",
    "EnvPoolFactory",
    "EnvPoolVectorEnv",
    "PlayersVectorEnv",
    "PrioritizedVectorReplayBuffer",
    "SpaceNet",
    "SpacesActorFactory",
    "SpacesCriticFactory",
    "SpacesEnvFactory",
    "SpacesModelFactory",
    "VectorEnvNormObs",
    "VectorReplayBuffer",
    "export_policy",
    "load_checkpoint",
    "load_policy",
    "make_algorithm",
    "make_trainer",
    "pretrain",
    "record_video",
    "save_checkpoint",
    "use_spaces",
]
publish(__name__, *map(globals().get, __all__))
refuse_old_names(__name__)
