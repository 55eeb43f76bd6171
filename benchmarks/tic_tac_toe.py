"""PettingZoo's tic-tac-toe, learnt by one module that plays both sides."""

import tempfile

import numpy as np
import ray
from pettingzoo.classic.tictactoe import tictactoe
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

from rllib_ext import load_policy, use_spaces


class TicTacToe(PettingZooEnv):
    """Counts the moves to a taken square, for which PettingZoo only ends the game."""

    illegal_moves = 0

    def __init__(self, config=None):
        super().__init__(tictactoe.env())

    def step(self, action):
        agent = self.env.agent_selection
        TicTacToe.illegal_moves += not self.env.observe(agent)["action_mask"][action[agent]]
        return super().step(action)


def self_play(seed: int, iterations: int) -> tuple[int, ...]:
    """The steps, the illegal moves, and the games that are won, drawn and lost against a random player."""
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    TicTacToe.illegal_moves = 0
    config = (
        PPOConfig()
        .environment(TicTacToe)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=16)
        .multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
        .training(
            train_batch_size_per_learner=1024, minibatch_size=256, num_epochs=4, lr=1e-3, entropy_coeff=0.05
        )
        .rl_module(model_config={"fcnet_hiddens": [128, 128], "fcnet_activation": "relu"})
        .debugging(seed=seed)
    )
    algorithm = use_spaces(config, action_mask=True).build_algo()
    for _ in range(iterations):
        steps = int(algorithm.train()["num_env_steps_sampled_lifetime"])
    with tempfile.TemporaryDirectory() as folder:
        policy = load_policy(algorithm.save_to_path(folder))
    algorithm.stop()

    env, rng, results = TicTacToe(), np.random.default_rng(seed), []
    for game in range(1000):
        ours, (observations, _), ends = env.possible_agents[game % 2], env.reset(), {"__all__": False}
        while not ends["__all__"]:
            ((agent, obs),) = observations.items()
            action = policy(obs) if agent == ours else rng.choice(np.flatnonzero(obs["action_mask"]))
            observations, rewards, ends, _, _ = env.step({agent: action})
        results.append(rewards[ours])
    return steps, TicTacToe.illegal_moves, *(results.count(result) for result in (1, 0, -1))
