"""One training run of each contestant. Each yields its steps so far and a greedy policy, now and then."""

import tempfile
from collections.abc import Iterator

import numpy as np
import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import VecEnv
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from benchmarks.choosing_tasks import Policy, Task
from rl_bridges import Codec
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.spec import Spec
from rl_bridges.pool import make_vec

ENVS, BATCH, MINIBATCH, LEARNING_RATE = 64, 2048, 256, 1e-3
HIDDEN, MLP = [64, 64], [256, 256]
DQN_BATCH, STEPS_PER_UPDATE, EPSILON = 64, 64, 0.3
POINTS = 8

Run = Iterator[tuple[int, Policy]]


def for_mlp(task: Task) -> Task:
    keywords = (
        task.keywords | {"roles": None, "action_roles": {}, "layout": "flat"} | (task.mlp_changes or {})
    )
    env_config = keywords.pop("env_config", task.env_config)
    return task._replace(env_config=env_config, keywords=keywords, epochs=task.mlp_epochs, gae_lambda=0.8)


def is_due(iteration: int, iterations: int) -> bool:
    return iteration * POINTS // iterations > (iteration - 1) * POINTS // iterations


def rllib_run(task: Task, seed: int, algorithm_name: str, encoder: str | None) -> Run:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    if algorithm_name == "PPO":
        config = PPOConfig().training(train_batch_size_per_learner=task.batch, minibatch_size=task.minibatch)
        config.training(
            num_epochs=task.epochs, lambda_=task.gae_lambda, use_kl_loss=False, clip_param=0.2, grad_clip=0.5
        )
        config.training(
            lr=[[0, task.learning_rate], [task.steps + task.batch, 0.0]],
            vf_clip_param=1e4,
            entropy_coeff=0.01,
        )
    else:
        config = DQNConfig().training(
            train_batch_size_per_learner=DQN_BATCH, lr=task.learning_rate, epsilon=EPSILON
        )
        config.training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": task.steps})
        config.env_runners(rollout_fragment_length=STEPS_PER_UPDATE // ENVS)
        config.reporting(min_sample_timesteps_per_iteration=task.batch, min_time_s_per_iteration=0)
    config.debugging(seed=seed).training(gamma=task.gamma).env_runners(num_env_runners=0)
    if isinstance(task.env, str):
        rllib_ext.use_envpool(config, task.env, num_envs=ENVS)
    else:
        config.environment(task.env, env_config=task.env_config or {})
        rllib_ext.use_batching(config.env_runners(num_envs_per_env_runner=ENVS))
    config.rl_module(model_config={"fcnet_hiddens": HIDDEN if encoder else MLP, "fcnet_activation": "relu"})
    algorithm = rllib_ext.use_spaces(config, encoder=encoder, **task.keywords).build_algo()
    for iteration in range(1, task.steps // task.batch + 1):
        steps = int(algorithm.train()["num_env_steps_sampled_lifetime"])
        is_last = steps + task.batch + ENVS > task.steps + task.batch // 2
        if is_last or is_due(iteration, task.steps // task.batch):
            with tempfile.TemporaryDirectory() as folder:
                yield steps, rllib_ext.load_policy(algorithm.save_to_path(folder)).batch
        if is_last:
            break
    algorithm.stop()


def tianshou_envs(task: Task, seed: int):
    if isinstance(task.env, str):
        envs = tianshou_ext.EnvPoolVectorEnv.make(task.env, ENVS, seed=1000 * seed)
    else:
        envs = DummyVectorEnv([lambda: task.env(task.env_config)] * ENVS)
        envs.seed(1000 * seed)
    return tianshou_ext.use_spaces(envs, **task.keywords)


def tianshou_algorithm(task: Task, envs, algorithm_name: str, encoder: str | None):
    shared = {
        "encoder": encoder,
        "encoder_kwargs": {"hidden_sizes": HIDDEN if encoder else MLP},
        "gamma": task.gamma,
    }
    if algorithm_name == "DQN":
        return tianshou_ext.make_algorithm(DQN, envs, policy_kwargs={"eps_training": EPSILON}, **shared)
    schedule = LRSchedulerFactoryLinear(1, task.steps, task.batch)
    return tianshou_ext.make_algorithm(
        PPO,
        envs,
        policy_kwargs={"deterministic_eval": True},
        optim=AdamOptimizerFactory(lr=task.learning_rate).with_lr_scheduler_factory(schedule),
        gae_lambda=task.gae_lambda,
        **shared,
    )


def tianshou_policy(policy, bridge) -> Policy:
    @torch.no_grad()
    def act(observations, infos):
        result = policy(Batch(obs=bridge.observe(observations, infos=infos), info={}))
        return bridge.act(policy.map_action(result.act))

    return act


def tianshou_run(task: Task, seed: int, algorithm_name: str, encoder: str | None) -> Run:
    torch.manual_seed(seed)
    np.random.seed(seed)
    envs = tianshou_envs(task, seed)
    algorithm = tianshou_algorithm(task, envs, algorithm_name, encoder)
    buffer = tianshou_ext.VectorReplayBuffer(task.batch if algorithm_name == "PPO" else task.steps, ENVS)
    collector = tianshou_ext.BatchedCollector(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    for iteration in range(1, task.steps // task.batch + 1):
        with policy_within_training_step(algorithm.policy):
            if algorithm_name == "PPO":
                collector.collect(n_step=task.batch)
                algorithm.update(buffer=buffer, batch_size=task.minibatch, repeat=task.epochs)
                collector.reset_buffer(keep_statistics=True)
            for _ in range(task.batch // STEPS_PER_UPDATE) if algorithm_name == "DQN" else ():
                collector.collect(n_step=STEPS_PER_UPDATE)
                algorithm.update(buffer=buffer, sample_size=DQN_BATCH)
        if is_due(iteration, task.steps // task.batch):
            yield iteration * task.batch, tianshou_policy(algorithm.policy, envs.bridge)
    collector.close()


class MaskedPool(VecEnv):
    """A pool as SB3 takes it: normalised, reset as an episode ends, with masks behind `action_masks`."""

    def __init__(self, task: str, seed: int):
        self.pool = make_vec(task, ENVS, seed=seed)
        codec, actions = Codec(self.pool.single_observation_space), self.pool.single_action_space
        self.bridge = Bridge(Spec(codec, True, ActionMap(actions), normalize=True))
        super().__init__(ENVS, self.bridge.normalizer.output_space(codec.flat_space), actions)

    def encoded(self, columns):
        self.masks = columns["action_mask"]
        return self.bridge.observe_stacked(columns, update=True)

    def reset(self):
        return self.encoded(self.pool.reset()[0])

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        columns, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        if (done := terminated | truncated).any():
            columns, _ = self.pool.reset(options={"reset_mask": done})
        return self.encoded(columns), rewards, done, [{} for _ in done]

    def env_method(self, method_name, *args, **kwargs):
        return list(self.masks)

    def get_attr(self, attr_name, indices=None):
        return [None] * ENVS

    def set_attr(self, attr_name, value, indices=None):
        raise AttributeError(attr_name)

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * ENVS

    def close(self):
        self.pool.close()


def maskable_ppo_run(task: Task, seed: int, algorithm_name: str, encoder: None) -> Run:
    envs = MaskedPool(task.env, 1000 * seed)
    model = MaskablePPO(
        "MlpPolicy",
        envs,
        n_steps=BATCH // ENVS,
        batch_size=MINIBATCH,
        n_epochs=task.epochs,
        gamma=task.gamma,
        gae_lambda=task.gae_lambda,
        ent_coef=0.01,
        policy_kwargs={"net_arch": MLP, "activation_fn": torch.nn.ReLU},
        seed=seed,
    )
    # Each call of `learn` would start its own schedule.
    model.lr_schedule = lambda _: LEARNING_RATE * (1 - (model.num_timesteps - BATCH) / task.steps)

    def act(rows, infos):
        masks = np.array([row["action_mask"] for row in rows])
        return model.predict(envs.bridge.observe(rows), action_masks=masks, deterministic=True)[0]

    for iteration in range(1, task.steps // BATCH + 1):
        model.learn(BATCH, reset_num_timesteps=False)
        if is_due(iteration, task.steps // BATCH):
            yield iteration * BATCH, act
    envs.close()
