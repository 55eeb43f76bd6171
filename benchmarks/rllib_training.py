"""RLlib's contestants in whole training."""

from typing import Any

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from benchmarks.plain_loops import ENTROPY, GAMMA, LAMBDA, LEARNING_RATE, PPO_GRADIENT_CLIP
from rllib_ext import use_envpool
from rllib_ext._upstream import seed_replay_buffer

BUFFERS = {"uniform": "EpisodeReplayBuffer", "prioritized": "PrioritizedEpisodeReplayBuffer"}


def ppo(sizes: tuple[int, int, int], hidden: list[int], activation: str = "tanh") -> PPOConfig:
    batch, minibatch, epochs = sizes
    return (
        PPOConfig()
        .training(train_batch_size_per_learner=batch, minibatch_size=minibatch, num_epochs=epochs)
        .training(lr=LEARNING_RATE, gamma=GAMMA, lambda_=LAMBDA, grad_clip=PPO_GRADIENT_CLIP, clip_param=0.2)
        .training(use_kl_loss=False, entropy_coeff=ENTROPY, vf_loss_coeff=0.5, vf_clip_param=1e4)
        .rl_module(model_config={"fcnet_hiddens": hidden, "fcnet_activation": activation})
    )


def impala(hidden: list[int], steps: int) -> IMPALAConfig:
    return (
        IMPALAConfig()
        .env_runners(rollout_fragment_length=32)
        .training(train_batch_size_per_learner=2048)
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": hidden})
        .reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
    )


def dqn(buffer: str, hidden: list[int], **options: int) -> DQNConfig:
    config = DQNConfig().training(lr=LEARNING_RATE, dueling=False, epsilon=0.1, grad_clip=None)
    config.training(target_network_update_freq=50 * options["steps_per_update"])
    return _replaying(config, buffer, hidden, **options)


def sac(buffer: str, hidden: list[int], **options: int) -> SACConfig:
    config = SACConfig().training(actor_lr=3e-4, critic_lr=3e-4, alpha_lr=3e-4, tau=0.005)
    config = _replaying(config, buffer, hidden, **options)
    fusion = {"fusionnet_hiddens": [], "fusionnet_activation": "relu"}
    return config.rl_module(model_config={**config.model_config, **fusion})


def _replaying(
    config: Any, buffer: str, hidden: list[int], capacity: int, n_step: int, steps_per_update: int, steps: int
) -> Any:
    return (
        config.training(train_batch_size_per_learner=256, training_intensity=256 / steps_per_update)
        .training(n_step=n_step, gamma=GAMMA, num_steps_sampled_before_learning_starts=0)
        .training(
            replay_buffer_config={"type": BUFFERS[buffer], "capacity": capacity, "alpha": 0.6, "beta": 0.4}
        )
        .rl_module(
            model_config={"fcnet_hiddens": hidden, "fcnet_activation": "relu", "head_fcnet_hiddens": []}
        )
        .reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
    )


def ours(config: Any, task: str, num_envs: int, seed: int = 0) -> Any:
    return use_envpool(config.env_runners(num_env_runners=0).debugging(seed=seed), task, num_envs=num_envs)


def stock_on_a_pool(config: Any, task: str, num_envs: int, seed: int = 0) -> Any:
    """Only the env is ours."""
    ours(config, task, num_envs, seed).env_runners(env_runner_cls=None).learners(learner_class=None)
    # `callbacks(...)` would keep the one that swaps our buffer in.
    vars(config).update(callbacks_on_algorithm_init=seed_replay_buffer)
    return config


def stock_cartpoles(config: Any, num_envs: int) -> Any:
    """RLlib's fastest set-up for CartPole: Gymnasium's vector env in NumPy."""
    options = {"num_envs_per_env_runner": num_envs, "gym_env_vectorize_mode": "vector_entry_point"}
    return config.environment("CartPole-v1").env_runners(num_env_runners=0, **options).debugging(seed=0)


class Training:
    """Each call is one iteration."""

    def __init__(self, config: Any) -> None:
        self.algorithm, self.steps, self.result = config.build_algo(), 0, {}

    def __call__(self) -> int:
        self.result = self.algorithm.train()
        before, self.steps = self.steps, int(self.result["num_env_steps_sampled_lifetime"])
        return self.steps - before

    def close(self) -> None:
        self.algorithm.stop()
