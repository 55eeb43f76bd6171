"""Holds the names under which pickled algorithms, envs and experiments know the parts of this package.

They are part of the stored format. A class may move or change its name only if its entry here stays.
"""

from rl_bridges.spaces.formats import publish
from tianshou_ext._upstream.learner import (
    ClipsEachFactor,
    QuickOptimizer,
    fields_for_the_loss,
    preprocess_in_train_mode,
    with_advantages,
)
from tianshou_ext._upstream.policy import UpdatesWithoutSampling
from tianshou_ext._upstream.sequences import in_sequences
from tianshou_ext.learner.algorithms import PerItemPPO
from tianshou_ext.learner.groups import GroupBuffers, GroupPolicies, OffPolicyGroups, OnPolicyGroups
from tianshou_ext.learner.n_step import compute_nstep_return
from tianshou_ext.learner.training_state import TrainingState, load_checked_state
from tianshou_ext.module.actors import CategoricalActor, Critic, Features, LogitsActor, QCritic, QModel
from tianshou_ext.module.any_space_policy import AnySpacePolicy, distribution_for
from tianshou_ext.module.exploring import ExploringDeterministicPolicy, ExploringQPolicy
from tianshou_ext.module.memory import RecurrentActor, RememberingCritic
from tianshou_ext.module.networks import gaussian
from tianshou_ext.runner.games import PlayersCollectStats
from tianshou_ext.runner.stats import GameCollectStats
from tianshou_ext.spaces.bridge import BatchBridge, ShapelessBox
from tianshou_ext.spaces.normalize import EncodedStatistics, ObservationStatistics
from tianshou_ext.spaces.seats import SeatsVectorEnv
from tianshou_ext.spaces.venv import SpacesVectorEnv

publish(
    __name__,
    *(BatchBridge, ShapelessBox, SpacesVectorEnv, EncodedStatistics, ObservationStatistics, GameCollectStats),
    *(LogitsActor, CategoricalActor, QModel, QCritic, Critic, Features, gaussian, distribution_for),
    *(AnySpacePolicy, ExploringDeterministicPolicy, ExploringQPolicy, UpdatesWithoutSampling),
    *(PerItemPPO, ClipsEachFactor, QuickOptimizer, TrainingState, load_checked_state),
    *(SeatsVectorEnv, PlayersCollectStats, GroupBuffers, GroupPolicies, OnPolicyGroups, OffPolicyGroups),
    *(compute_nstep_return, fields_for_the_loss, preprocess_in_train_mode, with_advantages),
    *(RecurrentActor, RememberingCritic, in_sequences),
)
