"""Lists the moved modules that old pickles name, and makes other loaders fail on them clearly."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from rl_bridges.spaces.formats import UPGRADE_A_FILE, OldFormatError

_BRIDGE, _NN, _RLLIB, _TIANSHOU = "rl_bridges.bridge", "rl_bridges.nn", "rllib_ext", "tianshou_ext"
_CATALOGS = " ".join(f"Spaces{name}Catalog" for name in ("", "PPO", "BC", "DQN", "SAC", "TQC"))
_ENCODERS = "SpaceEncoderConfig TorchSpaceEncoder"
_RUNNER = "SpacesEnvRunner ServesSpaces"

MOVED: dict[str, tuple[str, str]] = {
    f"{_BRIDGE}.action_plan": (f"{_BRIDGE}.masking.action_plan", "ActionPlan"),
    f"{_BRIDGE}.actions": (f"{_BRIDGE}.acting.action_map", "ActionMap"),
    f"{_BRIDGE}.encoding": (f"{_BRIDGE}.spec", "Encoding FlatBox"),
    f"{_BRIDGE}.frames": (f"{_BRIDGE}.observing.frames", "Frames"),
    f"{_BRIDGE}.mask_sources": (f"{_BRIDGE}.masking.outside", "OutsideMasks Source"),
    f"{_BRIDGE}.pieces": (f"{_BRIDGE}.acting.pieces", "Choices Items Piece Pointer"),
    f"{_BRIDGE}.referee": ("", "Referee _LegalSampler"),
    f"{_NN}.attention": ("", "AttentionBlock"),
    f"{_NN}.build": ("", "Options"),
    f"{_NN}.closeness": ("", "Closeness"),
    f"{_NN}.containers": ("", "Choice Fields Nothing"),
    f"{_NN}.encoder": (_NN, "SpaceEncoder"),
    f"{_NN}.graph": ("", "AdjacencyEncoder GraphEncoder"),
    f"{_NN}.heads": (f"{_NN}.policy.heads", "ActionHead"),
    f"{_NN}.hosting": ("", "HostLinear"),
    f"{_NN}.image": ("", "GridEncoder ImageEncoder"),
    f"{_NN}.indices": ("", "IndexEncoder"),
    f"{_NN}.lists": ("", "AttentionEncoder ListSpec SetEncoder TextEncoder"),
    f"{_NN}.numbers": ("", "Numbers"),
    f"{_NN}.situation": (f"{_NN}.policy.encoder", "SituationEncoder"),
    f"{_NN}.tokens": ("", "Embeddings TextEncoder"),
    f"{_RLLIB}.batching": (_RLLIB, "use_batching"),
    f"{_RLLIB}.pool.configure": (_RLLIB, "use_envpool"),
    f"{_RLLIB}.pool_config": (_RLLIB, "use_envpool"),
    f"{_RLLIB}.spaces.action_distribution": (
        f"{_RLLIB}.module.action_distribution",
        "PaddedActionDistribution",
    ),
    f"{_RLLIB}.spaces.catalog": (f"{_RLLIB}.module.catalog", f"{_CATALOGS} {_ENCODERS}"),
    f"{_RLLIB}.spaces.choosing": (f"{_RLLIB}.module.choosing", "SituationConfig TorchSituationEncoder"),
    f"{_RLLIB}.spaces.configure": (_RLLIB, "KeepsSpaces restore_config use_spaces"),
    f"{_RLLIB}.spaces.driver": (_RLLIB, "begin_run end_iteration begin_evaluation end_evaluation"),
    f"{_RLLIB}.spaces.encoder": (f"{_RLLIB}.module.encoder", _ENCODERS),
    f"{_RLLIB}.spaces.encoding": (f"{_BRIDGE}.spec", "Encoding FlatBox"),
    f"{_RLLIB}.spaces.envs": (_RLLIB, "EnvFactory"),
    f"{_RLLIB}.spaces.normalize": (_RLLIB, "NormalizeObservations"),
    f"{_RLLIB}.spaces.pipeline": (_RLLIB, "ConnectorFactory"),
    f"{_RLLIB}.spaces.runner": (_RLLIB, _RUNNER),
    f"{_RLLIB}.spaces.serving": (f"{_RLLIB}.serving.policy", "get_codec load_policy"),
    f"{_RLLIB}.spaces.settings": (_RLLIB, "Settings"),
    f"{_RLLIB}.spaces.vector": (_RLLIB, "EncodeVectorEnv"),
    f"{_TIANSHOU}._rollout": ("", "Lane Progress"),
    f"{_TIANSHOU}._sources": ("", "PoolSource VectorEnvSource"),
    f"{_TIANSHOU}._stats": (_TIANSHOU, "GameCollectStats"),
    f"{_TIANSHOU}.buffers": (_TIANSHOU, "PrioritizedVectorReplayBuffer VectorReplayBuffer"),
    f"{_TIANSHOU}.collector": (_TIANSHOU, "BatchedCollector"),
    f"{_TIANSHOU}.net": (_TIANSHOU, "SpaceNet"),
    f"{_TIANSHOU}.normalize": (_TIANSHOU, "ObservationStatistics VectorEnvNormObs"),
    f"{_TIANSHOU}.runner.rollout": ("", "Lane Progress"),
    f"{_TIANSHOU}.spaces.actors": (
        f"{_TIANSHOU}.module.any_space_policy",
        "Actor AnySpacePolicy BatchDistribution CategoricalActor Critic Features QCritic QModel",
    ),
    f"{_TIANSHOU}.spaces.net": (_TIANSHOU, "SpaceNet"),
    f"{_TIANSHOU}.spaces.networks": (_TIANSHOU, "gaussian"),
    f"{_TIANSHOU}.venv": (_TIANSHOU, "EnvPoolVectorEnv"),
}
"""Each has the module that holds its objects now, or "" if they are only read, and the names to refuse."""

RENAMED = {
    "Actor": "LogitsActor",
    "Encoding": "Spec",
    "Items": "ItemList",
    "RecurrentSituationConfig": "RecurrentPolicyEncoderConfig",
    "RecurrentSituationEncoder": "RecurrentPolicyEncoder",
    "SituationConfig": "SpaceEncoderConfig",
    "SituationEncoder": "PolicyEncoder",
    "TorchSituationEncoder": "TorchSpaceEncoder",
    "_PerItem": "PerItemScorer",
    "_Plain": "Plain",
    "_Pointers": "Pointers",
    "_fields_for_the_loss": "fields_for_the_loss",
}


def refuse_old_names(package: str) -> None:
    """A missing module would give an ImportError, which names no remedy and which RLlib swallows."""
    for name, (_, names) in MOVED.items():
        if name.startswith(package):
            vars(module := ModuleType(name))["__getattr__"] = partial(refuse, name, names.split())
            sys.modules[name] = module


def refuse(module: str, names: list[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    raise OldFormatError(
        f"{module}.{name} belongs to an earlier rl-bridges. If a file names it: {UPGRADE_A_FILE}"
    )
