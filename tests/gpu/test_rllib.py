"""A learner or a runner on a GPU learns what it would on the CPU, and is served without one."""

import numpy as np
import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

import rllib_ext
from rl_bridges import ExportedPolicy
from rllib_ext import use_batching, use_spaces
from tests.dependent import cases as dependent
from tests.packed import cases
from tests.packed.cases import drawn, name_of, padded_keywords
from tests.packed.support import assert_same_actions, assert_same_update, config_for
from tests.packed.test_rllib import update_of
from tests.rllib_ext.spaces.support import built, small
from tests.training.test_pretrain import LOADS, SPEEDS, Throttle, assert_drives_like_the_demonstration

pytestmark = pytest.mark.usefixtures("local_ray")

LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}


def is_on_the_gpu(owner):
    module = owner.module["default_policy"] if hasattr(owner.module, "keys") else owner.module
    return all(one.is_cuda for one in module.parameters())


@pytest.mark.parametrize(
    ("make", "cls", "layout", "is_batched", "model"),
    [
        (cases.wait_first, PPOConfig, "packed", True, {}),
        (cases.wait_first, PPOConfig, "packed", True, LSTM),
        (cases.per_item, PPOConfig, "packed", False, {}),
        (cases.per_item, PPOConfig, "padded", True, {}),
        (cases.dict_action, PPOConfig, "flat", False, LSTM),
        (cases.rows, PPOConfig, "flat", True, {}),
        (cases.joint, PPOConfig, "packed", True, {}),
        (dependent.within_items, PPOConfig, "packed", True, {}),
        (cases.graph, DQNConfig, "packed", True, {}),
        (cases.pointer, DQNConfig, "packed", False, {}),
        (cases.no_roles, DQNConfig, "padded", True, {}),
        (cases.listed_mask, SACConfig, "packed", True, {}),
    ],
    ids=name_of,
)
def test_an_update_equals_that_on_the_cpu(make, cls, layout, is_batched, model):
    def update(gpus):
        config = config_for(cls, make, **model).learners(num_gpus_per_learner=gpus)
        keywords = make(6).keywords if layout == "packed" else padded_keywords(make, 6)
        return update_of(use_batching(config) if is_batched else config, keywords | {"layout": layout})

    assert_same_update(update(1), update(0))


@pytest.mark.parametrize(
    ("make", "cls", "learners", "model"),
    [
        (cases.dict_action, PPOConfig, 0, {}),
        (cases.wait_first, PPOConfig, 0, LSTM),
        (cases.per_item, APPOConfig, 0, {}),
        (cases.wait_first, DQNConfig, 1, {}),
    ],
    ids=name_of,
)
def test_a_runner_on_the_gpu_plays_legally_and_its_policy_is_shipped(make, cls, learners, model, tmp_path):
    """RLlib keeps its local runner on the CPU."""
    config = config_for(cls, make, **model).env_runners(num_env_runners=1, num_gpus_per_env_runner=0.25)
    config.learners(num_learners=learners, num_gpus_per_learner=0.25)
    with built(use_batching(use_spaces(config, **make(6).keywords, normalize=True))) as algorithm:
        while "default_policy" not in algorithm.train().get("learners", {}):
            pass
        assert all(one.get() for one in algorithm.learner_group.foreach_learner(is_on_the_gpu))
        assert algorithm.env_runner_group.foreach_env_runner(is_on_the_gpu, local_env_runner=False) == [True]
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    rllib_ext.export_policy(checkpoint, tmp_path / "policy")
    observations, infos = drawn(make(6), 8)
    actions = rllib_ext.load_policy(checkpoint).batch(observations, infos)
    assert np.all(list(map(make(6).is_legal, observations, infos, actions)))
    assert_same_actions(ExportedPolicy(tmp_path / "policy").batch(observations, infos), actions)


def test_demonstrations_are_cloned_into_the_learner(tmp_path):
    config = small(None, Throttle).training(lr=1e-6).learners(num_gpus_per_learner=1)
    with built(use_spaces(config, normalize=True)) as algorithm:
        rllib_ext.pretrain(algorithm, LOADS, SPEEDS, updates=600)
        algorithm.train()
        assert_drives_like_the_demonstration(rllib_ext.load_policy(algorithm.save_to_path(tmp_path)))
