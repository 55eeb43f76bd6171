"""Holds the names under which checkpoints and pickled configs know the parts of this package.

They are part of the stored format. A class may move or change its name only if its entry here stays.
"""

from rl_bridges.spaces.formats import publish
from rllib_ext._upstream import seed_replay_buffer
from rllib_ext._upstream.sampling import CheckedMultiAgentRunner, CheckedSingleAgentRunner
from rllib_ext.callbacks import begin_evaluation, begin_run, end_evaluation, end_iteration
from rllib_ext.config.batching import KeepsLeanLearner
from rllib_ext.config.keeping import KeepsCallbacks, blank_config
from rllib_ext.config.spaces import KeepsSpaces
from rllib_ext.connectors.normalize import NormalizeObservations
from rllib_ext.connectors.pipeline import ConnectorFactory
from rllib_ext.env.factory import EnvFactory
from rllib_ext.env.vector import EncodeVectorEnv
from rllib_ext.learner.classes import LEAN
from rllib_ext.learner.off_policy import keep_updates_per_step, use_columnar_replay
from rllib_ext.learner.per_item import PerItemPPOLearner
from rllib_ext.module.catalog import CATALOGS, refuse_weights_of_bc
from rllib_ext.module.dqn import SpacesDQNModule
from rllib_ext.players.agents import GameOfAgents, group_of_agent
from rllib_ext.players.seats import RunnerSeats
from rllib_ext.pool.env import RunnerPool, attach_pool
from rllib_ext.runner.base import ServesSpaces, SpacesEnvRunner
from rllib_ext.runner.league import attach_games
from rllib_ext.settings import Settings

globals().update(
    publish(
        __name__,
        *(Settings, blank_config, KeepsCallbacks, KeepsLeanLearner, KeepsSpaces),
        *(EnvFactory, EncodeVectorEnv, RunnerPool, ConnectorFactory, NormalizeObservations),
        *(SpacesEnvRunner, ServesSpaces, CheckedSingleAgentRunner, CheckedMultiAgentRunner),
        *(attach_pool, begin_run, end_iteration, begin_evaluation, end_evaluation),
        *(RunnerSeats, GameOfAgents, attach_games, group_of_agent),
        *(
            SpacesDQNModule,
            refuse_weights_of_bc,
            seed_replay_buffer,
            use_columnar_replay,
            keep_updates_per_step,
        ),
        *(PerItemPPOLearner, *LEAN.values(), *CATALOGS.values()),
    )
)
