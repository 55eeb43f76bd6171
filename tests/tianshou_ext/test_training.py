"""Tianshou's trainers, algorithms and experiments on our parts, and the examples."""

import envpool
import numpy as np
import pytest
import torch
from tianshou import data as stock
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.highlevel.config import OnPolicyTrainingConfig
from tianshou.highlevel.env import EnvFactoryRegistered, EnvMode, VectorEnvType
from tianshou.highlevel.experiment import ExperimentConfig, PPOExperimentBuilder
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteCritic

import tianshou_ext as ours
from examples import tianshou_atari_dqn, tianshou_mujoco_ppo, tianshou_ppo
from tests.tianshou_ext.support import assert_same, categorical_policy, q_policy


def ppo(envs, parts):
    critic = DiscreteCritic(preprocess_net=Net(state_shape=(4,), hidden_sizes=[8]))
    return PPO(policy=categorical_policy(envs), critic=critic, optim=AdamOptimizerFactory()), None


def prioritized_dqn(envs, parts):
    algorithm = DQN(policy=q_policy(envs), optim=AdamOptimizerFactory(), n_step_return_horizon=3)
    algorithm.policy.set_eps_training(0.3)
    return algorithm, parts.PrioritizedVectorReplayBuffer(400, 4, alpha=0.6, beta=0.4)


class DrawsAsOurs(stock.VectorReplayBuffer):
    """Tianshou's buffer, with the one random stream in place of one for each env."""

    def sample_indices(self, batch_size):
        stored = np.sort(super().sample_indices(0))
        return np.sort(self._random_state.choice(stored, batch_size)) if batch_size else stored


def sac(envs, parts):
    body = Net(state_shape=(3,), hidden_sizes=[8])
    actor = ContinuousActorProbabilistic(preprocess_net=body, action_shape=(1,), unbounded=True)
    critic = ContinuousCritic(
        preprocess_net=Net(state_shape=(3,), action_shape=(1,), hidden_sizes=[8], concat=True)
    )
    policy, optim = SACPolicy(actor=actor, action_space=envs.action_space[0]), AdamOptimizerFactory()
    algorithm = SAC(policy=policy, policy_optim=optim, critic=critic, critic_optim=optim)
    return algorithm, DrawsAsOurs(400, 4) if parts is stock else None


def trained_weights(make_algorithm, task, parts, collector_class):
    torch.manual_seed(0)
    np.random.seed(0)
    envs, test_envs = (
        ours.EnvPoolVectorEnv.make(task, 4, seed=seed, max_episode_steps=15) for seed in (0, 4)
    )
    algorithm, buffer = make_algorithm(envs, parts)
    buffer = parts.VectorReplayBuffer(400, 4) if buffer is None else buffer
    options = {
        "training_collector": collector_class(algorithm, envs, buffer, exploration_noise=True),
        "test_collector": collector_class(algorithm, test_envs),
        "test_step_num_episodes": 4,
        "max_epochs": 2,
        "epoch_num_steps": 80,
        "collection_step_num_env_steps": 40,
        "batch_size": 20,
        "verbose": False,
        "show_progress": False,
    }
    if isinstance(algorithm, PPO):
        result = algorithm.run_training(OnPolicyTrainerParams(**options))
    else:
        result = algorithm.run_training(
            OffPolicyTrainerParams(update_step_num_gradient_steps_per_sample=0.1, **options)
        )
    return {"best": result.best_reward, "steps": result.train_step, **algorithm.policy.state_dict()}


@pytest.mark.parametrize(
    ("make_algorithm", "task"), [(ppo, "CartPole-v1"), (prioritized_dqn, "CartPole-v1"), (sac, "Pendulum-v1")]
)
def test_training_ends_in_the_same_weights(make_algorithm, task):
    assert_same(
        trained_weights(make_algorithm, task, ours, ours.BatchedCollector),
        trained_weights(make_algorithm, task, stock, stock.Collector),
    )


def test_an_experiment_trains_and_watches():
    factory = ours.EnvPoolFactory(batch_size=2, max_episode_steps=10)
    env_factory = EnvFactoryRegistered(
        task="CartPole-v1",
        venv_type=VectorEnvType.DUMMY,
        envpool_factory=factory,
        render_mode_watch="rgb_array",
    )
    config = ExperimentConfig(
        persistence_enabled=False, watch_num_episodes=1, watch_render=1e-6, device="cpu"
    )
    training = OnPolicyTrainingConfig(
        max_epochs=1,
        epoch_num_steps=64,
        collection_step_num_env_steps=64,
        num_training_envs=4,
        num_test_envs=1,
    )
    result = PPOExperimentBuilder(env_factory, config, training).with_collector_factory(factory).build().run()
    world = result.world
    assert result.trainer_result.train_step == 64
    assert type(world.training_collector) is ours.BatchedCollector
    assert type(world.training_collector.buffer) is ours.VectorReplayBuffer
    assert world.envs.training_envs.is_async
    assert world.envs.watch_env.render()[0].shape == (400, 600, 3)


def test_watching_without_a_display_goes_on(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    envs = ours.EnvPoolFactory().create_venv("Pendulum-v1", 1, EnvMode.WATCH, 3, {"render_mode": "human"})
    assert_same(envs.reset()[0], envpool.make_gymnasium("Pendulum-v1", seed=3).reset()[0])
    envs.step([[0.0]])
    assert (envs.get_env_attr("render_mode"), envs.render()) == (["human"], [None])


def test_the_cartpole_example_learns(tmp_path):
    curve = tmp_path / "runs" / "curve.png"
    random_return, trained_return = tianshou_ppo.main(["--epochs", "2", "--out", str(curve)])
    assert trained_return > 3 * random_return
    assert curve.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("example", "steps"), [(tianshou_mujoco_ppo, 256), (tianshou_atari_dqn, 16)])
def test_short_modes(example, steps):
    result = example.main(["--short"])
    assert (result.train_step, result.update_step) == (steps, 2)
    assert np.isfinite(result.best_score)
