"""Whether a recurrent policy remembers a cue, under a mask."""

import tempfile

import gymnasium as gym
import numpy as np
import ray
import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from benchmarks.harness import Table, two_at_a_time

ENVS, BATCH, MINIBATCH, EPOCHS, LEARNING_RATE, MEMORY = 32, 1024, 256, 4, 1e-2, 32
STEPS, EPISODES, ENTROPY = 81_920, 256, 0.1


class Cue(gym.Env):
    """Shows one of four cues, and asks for it so many steps later. Until then only waiting is legal."""

    observation_space, action_space = Dict(cue=Discrete(5), action_mask=MultiBinary(5)), Discrete(5)

    def __init__(self, config=None):
        self.delay = (config or {}).get("delay", 10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(1, 5)
        return self.observe(), {}

    def step(self, action):
        if not self.observe()["action_mask"][action]:
            raise RuntimeError(f"{action} is illegal")
        self.time += 1
        return self.observe(), float(action == self.cue), self.time > self.delay, False, {}

    def observe(self):
        mask = (np.arange(5) > 0) == (self.time == self.delay)
        return {"cue": self.cue * (self.time == 0), "action_mask": np.int8(mask)}


def in_rllib(seed: int, steps: int, delay: int) -> float:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    config = PPOConfig().environment(Cue, env_config={"delay": delay}).debugging(seed=seed)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS)
    config.training(train_batch_size_per_learner=BATCH, minibatch_size=MINIBATCH, num_epochs=EPOCHS)
    config.training(
        lr=LEARNING_RATE,
        lambda_=0.95,
        use_kl_loss=False,
        clip_param=0.2,
        grad_clip=0.5,
        entropy_coeff=ENTROPY,
    )
    config.rl_module(
        model_config={"fcnet_hiddens": [32], "use_lstm": True, "lstm_cell_size": MEMORY, "max_seq_len": 16}
    )
    algorithm = rllib_ext.use_batching(rllib_ext.use_spaces(config, previous=True)).build_algo()
    for _ in range(steps // BATCH):
        algorithm.train()
    with tempfile.TemporaryDirectory() as folder:
        policy = rllib_ext.load_policy(algorithm.save_to_path(folder))
    algorithm.stop()
    envs = [Cue({"delay": delay}) for _ in range(EPISODES)]
    observations, rewards = [env.reset(seed=10**6 + number)[0] for number, env in enumerate(envs)], None
    for _ in range(delay + 1):
        actions = policy.batch(observations, None, rewards)
        observations, rewards, *_ = zip(*map(Cue.step, envs, actions), strict=True)
    return np.mean(rewards)


def in_tianshou(seed: int, steps: int, delay: int) -> float:
    torch.manual_seed(seed)
    np.random.seed(seed)
    envs = tianshou_ext.use_spaces(DummyVectorEnv([lambda: Cue({"delay": delay})] * ENVS), previous=True)
    envs.seed(1000 * seed)
    ppo = tianshou_ext.make_algorithm(
        PPO,
        envs,
        memory=MEMORY,
        ent_coef=ENTROPY,
        encoder_kwargs={"hidden_sizes": [32]},
        policy_kwargs={"deterministic_eval": True},
        optim=AdamOptimizerFactory(lr=LEARNING_RATE),
    )
    (
        collector := tianshou_ext.BatchedCollector(ppo, envs, tianshou_ext.VectorReplayBuffer(BATCH, ENVS))
    ).reset()
    with policy_within_training_step(ppo.policy):
        for _ in range(steps // BATCH):
            collector.collect(n_step=BATCH)
            ppo.update(collector.buffer, MINIBATCH, EPOCHS)
            collector.reset_buffer(keep_statistics=True)
    envs.seed(10**6)
    return collector.collect(n_episode=EPISODES, reset_before_collect=True).returns.mean()


RUNS = {"RLlib": in_rllib, "Tianshou": in_tianshou}


def score(framework: str, seed: int, steps: int = STEPS, delay: int = 10) -> float:
    return RUNS[framework](seed, steps, delay)


def cue(quick: bool) -> Table:
    seeds, steps = ([1], BATCH) if quick else ([1, 2, 3], STEPS)
    with two_at_a_time() as workers:
        jobs = [[workers.submit(score, framework, seed, steps) for seed in seeds] for framework in RUNS]
    cells = [", ".join(f"{job.result():.2f}" for job in own) for own in jobs]
    return Table(
        "Share of cues named after 10 steps (one figure per seed)", ["Steps", *RUNS], [[f"{steps:,}", *cells]]
    )


CASES = {"cue": cue}
