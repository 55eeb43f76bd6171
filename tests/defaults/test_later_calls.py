"""A config's later calls undo none of ours."""

import pickle

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

from rl_bridges.roles import PerItem
from rllib_ext import use_batching, use_envpool, use_spaces
from rllib_ext.learner.per_item import PerItemPPOLearner
from rllib_ext.learner.ppo import LeanPPOLearner
from rllib_ext.learner.replay import ColumnarReplayBuffer
from tests.defaults.test_replay import off_policy
from tests.masked import keywords_for, strict_env
from tests.rllib_ext.spaces.support import built, small

pytestmark = pytest.mark.usefixtures("local_ray")


def mark(*, algorithm, **_):
    algorithm.buffer_at_init = algorithm.local_replay_buffer


@pytest.mark.parametrize(
    "use", [use_batching, use_spaces, lambda config: use_envpool(config, "CartPole-v1", num_envs=2)]
)
def test_a_later_callback_runs_beside_ours(use, tmp_path):
    config = use(off_policy()).callbacks(on_algorithm_init=print).callbacks(on_algorithm_init=mark)
    with built(pickle.loads(pickle.dumps(config)) if use is use_batching else config) as algorithm:
        assert print not in algorithm.config.callbacks_on_algorithm_init
        algorithm.save_to_path(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    restored.stop()
    for one in (algorithm, restored):
        assert isinstance(one.buffer_at_init, ColumnarReplayBuffer)
    assert algorithm.buffer_at_init.rng.random() == restored.buffer_at_init.rng.random()


class Own(PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        self.metrics.log_value(("default_policy", "own"), 1, reduce="sum")
        return super().compute_loss_for_module(**kwargs)


STEPS = {
    "s": lambda config: use_spaces(config, **keywords_for("per item")),
    "b": use_batching,
    "l": lambda config: config.learners(learner_class=Own),
}


@pytest.mark.parametrize("order", ["sl", "ls", "sbl", "bsl", "bls", "slb", "lbs"])
def test_a_learner_of_ones_own_keeps_the_ratio_for_each_item(order):
    config = small(env=strict_env, case="per item")
    for step in order:
        STEPS[step](config)
    wanted = [Own, PerItemPPOLearner, *[LeanPPOLearner] * ("b" in order), PPOTorchLearner]
    assert [cls for cls in config.learner_class.__mro__ if cls in wanted] == wanted
    if order in ("sl", "sbl"):
        with built(config) as algorithm:
            assert algorithm.train()["learners"]["default_policy"]["own"] > 0


def test_each_learner_of_a_grid_search_is_extended():
    config = use_batching(use_spaces(PPOConfig(), action_roles=PerItem("things")))
    config.learners(learner_class=tune.grid_search([Own, PPOTorchLearner]))
    for cls in config.to_dict()["_learner_class"]["grid_search"]:
        assert issubclass(cls, PerItemPPOLearner) and issubclass(cls, LeanPPOLearner)
