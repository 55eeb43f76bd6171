import gymnasium as gym
import numpy as np
import pytest
import tianshou
import torch
from tianshou.highlevel import experiment as builders
from tianshou.highlevel.config import OffPolicyTrainingConfig, OnPolicyTrainingConfig
from tianshou.highlevel.env import EnvFactory, VectorEnvType
from tianshou.highlevel.params.algorithm_params import PPOParams
from tianshou.highlevel.persistence import PolicyPersistence

from rl_bridges import SpaceError
from tests.masked import keywords_for, strict_env
from tianshou_ext import (
    BatchedCollector,
    EnvPoolEnvFactory,
    SpacesActorFactory,
    SpacesCriticFactory,
    SpacesEnvFactory,
    SpacesModelFactory,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

SMALL = {"encoder_kwargs": {"width": 8, "hidden_sizes": [16], "image_features": 8}}


class StrictEnvs(EnvFactory):
    def __init__(self, name):
        super().__init__(VectorEnvType.DUMMY)
        self.name = name

    def _create_env(self, mode):
        return strict_env({"case": self.name})


def builder_for(algorithm, envs, steps=32, **settings):
    sizes = {"max_epochs": 1, "epoch_num_steps": steps, "num_training_envs": 4, "num_test_envs": 1}
    sizes |= {"collection_step_num_env_steps": min(steps // 2, 256), "batch_size": min(steps // 4, 128)}
    is_on_policy = algorithm in ("PPO", "A2C")
    training = (
        OnPolicyTrainingConfig(**sizes, buffer_size=256, update_step_num_repetitions=4 if steps > 32 else 1)
        if is_on_policy
        else OffPolicyTrainingConfig(**sizes, start_timesteps=8, start_timesteps_random=True)
    )
    config = builders.ExperimentConfig(
        **{"persistence_enabled": False, "watch": False, "device": "cpu"} | settings
    )
    return getattr(builders, f"{algorithm}ExperimentBuilder")(envs, config, training)


def with_our_networks(builder, **actor):
    if hasattr(builder, "with_model_factory"):
        return builder.with_model_factory(SpacesModelFactory(**SMALL))
    builder.with_actor_factory(SpacesActorFactory(**SMALL, **actor))
    choose = getattr(builder, "with_critic_factory", None) or builder.with_common_critic_factory
    return choose(SpacesCriticFactory(**SMALL))


def assert_trains(builder):
    experiment = builder.build()
    before = experiment.create_experiment_world().algorithm.policy.state_dict()
    world = experiment.run().world
    assert any(
        not torch.equal(one, before[name]) for name, one in world.algorithm.policy.state_dict().items()
    )
    return world


@pytest.mark.parametrize(
    ("task", "algorithm", "actor"),
    [
        ("Pong-v5", "DQN", {}),
        ("HalfCheetah-v4", "SAC", {"conditioned_sigma": True}),
        ("CheetahRun-v1", "TD3", {"deterministic": True}),
        ("FetchReach-v4", "DDPG", {"deterministic": True}),
        ("MiniGrid-Empty-5x5-v0", "DiscreteSAC", {}),
        ("Taxi-v3", "A2C", {}),
        ("CheetahRun-v1", "PPO", None),
        ("Pong-v5", "PPO", None),
        ("HalfCheetah-v4", "SAC", None),
    ],
)
def test_a_task_that_gymnasium_cannot_make(task, algorithm, actor):
    envs = EnvPoolEnvFactory(task, test_kwargs={"max_episode_steps": 7})
    builder = builder_for(algorithm, envs)
    world = assert_trains(
        builder if actor is None else with_our_networks(builder, **actor).with_collector_factory(envs)
    )
    assert isinstance(world.training_collector, BatchedCollector) == (actor is not None)
    assert world.envs.test_envs.get_env_attr("max_episode_steps") == [7]
    assert world.envs.training_envs.get_env_attr("max_episode_steps")[0] > 7


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("pointer", "DQN"),
        ("one choice", "DiscreteSAC"),
        ("joint", "PPO"),
        ("two pointers", "PPO"),
        ("bits", "A2C"),
    ],
)
def test_masks_and_roles_on_any_factory(name, algorithm):
    assert_trains(
        with_our_networks(builder_for(algorithm, SpacesEnvFactory(StrictEnvs(name), **keywords_for(name))))
    )


def test_it_learns_and_restores_with_its_statistics(tmp_path):
    pools = EnvPoolEnvFactory("CartPole-v1", max_episode_steps=200, training_kwargs={"batch_size": 2})
    settings = {"persistence_enabled": True, "persistence_base_dir": str(tmp_path), "watch_render": 0}
    if tianshou.__version__.startswith("2.0."):
        settings["policy_persistence_mode"] = PolicyPersistence.Mode.POLICY_STATE_DICT

    def experiment(**more):
        builder = builder_for("PPO", SpacesEnvFactory(pools, normalize=True), 6144, **settings | more)
        builder.with_ppo_params(PPOParams(lr=3e-3, deterministic_eval=True))
        return with_our_networks(builder).with_collector_factory(pools).build()

    result = experiment(watch=True, watch_num_episodes=1).run("first")
    assert result.trainer_result.best_reward > 100
    trained = result.world
    restored = experiment(policy_restore_directory=trained.persist_directory).create_experiment_world(
        "second"
    )
    obs = np.random.default_rng(0).normal(0, 0.1, (5, 4)).astype(np.float32)
    np.testing.assert_array_equal(
        *(world.envs.test_envs.bridge.observe(obs) for world in (trained, restored))
    )
    assert not np.allclose(restored.envs.test_envs.bridge.observe(obs), obs, atol=0.05)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: EnvPoolEnvFactory("Pong-v5", test_kwargs={"episodic_lif": 1}), TypeError, "episodic_life"),
        (lambda: EnvPoolEnvFactory("Pong-v5", batch_size=2), ValueError, "training_kwargs"),
        (lambda: EnvPoolEnvFactory("Pong-v5", seed=2), ValueError, "Leave out"),
        (lambda: SpacesEnvFactory(StrictEnvs("bits"), normalise=True), TypeError, "normalise"),
        (lambda: SpacesEnvFactory(gym.make("CartPole-v1")), TypeError, "expected a factory"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "algorithm", "is_ours", "message"),
    [
        ("in a Dict", "PPO", True, "make_algorithm"),
        ("per item, as an array", "PPO", True, "make_algorithm"),
        ("pointer", "PPO", False, "SpacesActorFactory"),
        ("joint", "DQN", True, "needs one Discrete"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(name, algorithm, is_ours, message):
    builder = builder_for(algorithm, SpacesEnvFactory(StrictEnvs(name), **keywords_for(name)))
    with pytest.raises(SpaceError, match=message):
        (with_our_networks(builder) if is_ours else builder).build().create_experiment_world()
