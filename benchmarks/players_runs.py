"""PPO on a game, by each contestant. A call trains on one batch, and returns its steps."""

import tempfile

import envpool
import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn

import rllib_ext
import tianshou_ext
from benchmarks.players_tasks import Game
from rl_bridges import ExportedPolicy


class RLlib:
    def __init__(self, game: Game, seed: int):
        ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
        config = PPOConfig().env_runners(num_env_runners=0).debugging(seed=seed)
        config.training(
            train_batch_size_per_learner=game.batch, minibatch_size=game.minibatch, num_epochs=game.epochs
        )
        config.training(
            lr=[[0, game.lr], [game.steps + game.batch, 0.0]], entropy_coeff=game.entropy, grad_clip=0.5
        )
        config.training(gamma=game.gamma, lambda_=game.gae_lambda, clip_param=0.2, use_kl_loss=False)
        config.training(vf_clip_param=1e4, vf_loss_coeff=0.5).rl_module(
            model_config={"fcnet_activation": "relu"}
        )
        rllib_ext.use_players(config, game.env, num_envs=game.num_envs, **game.players)
        self.algorithm = rllib_ext.use_spaces(config, encoder_kwargs=game.network).build_algo()

    def __call__(self) -> int:
        return int(self.algorithm.train()["env_runners"]["num_env_steps_sampled"])

    def policy(self):
        with tempfile.TemporaryDirectory() as folder:
            return rllib_ext.load_policy(self.algorithm.save_to_path(folder))


class Tianshou:
    def __init__(self, game: Game, seed: int):
        torch.manual_seed(seed)
        np.random.seed(seed)
        self.game = game
        envs = tianshou_ext.PlayersVectorEnv.make(game.env, game.num_envs, 1000 * seed, **game.players)
        envs = tianshou_ext.use_spaces(envs)
        schedule = LRSchedulerFactoryLinear(1, game.steps, game.batch)
        self.algorithm = tianshou_ext.make_algorithm(
            PPO,
            envs,
            encoder_kwargs=game.network,
            optim=AdamOptimizerFactory(lr=game.lr).with_lr_scheduler_factory(schedule),
            gamma=game.gamma,
            gae_lambda=game.gae_lambda,
            ent_coef=game.entropy,
            max_batchsize=game.minibatch,
        )
        buffer = tianshou_ext.VectorReplayBuffer(game.batch, len(envs))
        self.collector = tianshou_ext.BatchedCollector(self.algorithm, envs, buffer)
        self.collector.reset()

    def __call__(self) -> int:
        with policy_within_training_step(self.algorithm.policy):
            steps = self.collector.collect(n_step=self.game.batch).n_collected_steps
            self.algorithm.update(self.collector.buffer, self.game.minibatch, self.game.epochs)
        self.collector.reset_buffer(keep_statistics=True)
        return steps

    def policy(self):
        with tempfile.TemporaryDirectory() as folder:
            tianshou_ext.export_policy(self.algorithm, folder)
            return ExportedPolicy(folder)


class PoolBoards:
    """Each of these gives the movers' seats and inputs, and after a step each seat's reward and the ends."""

    def __init__(self, game: Game):
        self.pool = envpool.make_gymnasium(game.env, num_envs=game.num_envs, num_threads=1)
        self.games, self.is_over = np.arange(game.num_envs), np.zeros(game.num_envs, bool)
        self.obs, self.info = self.pool.reset()

    def movers(self):
        slots = 2 * self.games + self.info["current_player"]
        inputs = np.hstack([self.info["legal_action_mask"], self.obs[slots].reshape(len(slots), -1)])
        return slots[~self.is_over], inputs[~self.is_over]

    def step(self, actions):
        sent = np.zeros(len(self.games), np.int32)
        sent[~self.is_over] = actions
        self.obs, rewards, self.is_over, _, self.info = self.pool.step(sent)
        return rewards, self.is_over.repeat(2)


class ZooBoards:
    def __init__(self, game: Game):
        self.envs = [game.env() for _ in range(game.num_envs)]
        for env in self.envs:
            env.reset()

    def movers(self):
        seats = [env.agent_selection == "player_1" for env in self.envs]
        seen = [env.observe(env.agent_selection) for env in self.envs]
        inputs = [np.append(one["action_mask"], one["observation"]) for one in seen]
        return 2 * np.arange(len(seats)) + seats, np.array(inputs)

    def step(self, actions):
        rewards, is_over = np.zeros((len(actions), 2)), np.zeros(len(actions), bool)
        for game, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            env.step(action)
            if env.terminations["player_0"]:
                rewards[game], is_over[game] = list(env.rewards.values()), True
                env.reset()
        return rewards.ravel(), is_over.repeat(2)


class Teams:
    def __init__(self, game: Game):
        self.envs = [game.env() for _ in range(game.num_envs)]
        self.obs = [env.reset()[0] for env in self.envs]

    def movers(self):
        inputs = np.array([one for by_agent in self.obs for one in by_agent.values()])
        return np.arange(len(inputs)), inputs

    def step(self, actions):
        rewards, is_over = [], []
        for game, (env, own) in enumerate(zip(self.envs, actions.reshape(len(self.envs), -1), strict=True)):
            self.obs[game], paid, *_ = env.step(dict(zip(env.agents, own, strict=True)))
            rewards += paid.values()
            is_over += [not env.agents] * len(paid)
            if not env.agents:
                self.obs[game] = env.reset()[0]
        return np.array(rewards), np.array(is_over)


class PlainLoop:
    """Self-play by hand, with the networks of a Tianshou contestant. GAE runs over each seat's own moves."""

    def __init__(self, game: Game, games, like: Tianshou):
        self.game, self.games, self.actor, self.critic = (
            game,
            games,
            like.algorithm.policy.actor,
            like.algorithm.critic,
        )
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, game.lr, fused=True)
        self.seats = len(like.collector.env)
        size = game.batch + self.seats
        self.obs = np.zeros((size, games.movers()[1].shape[1]), np.float32)
        self.actions, self.following = np.zeros((2, size), np.int64)
        self.logps, self.rewards = np.zeros((2, size), np.float32)

    def logits(self, obs):
        return self.actor.head(self.actor.encoder(obs)).log_softmax(1)

    def values(self, obs):
        return self.critic.last(self.critic.encoder(obs)["features"])[:, 0]

    def __call__(self) -> int:
        rounds, count = self.sample()
        obs = torch.from_numpy(self.obs[:count])
        with torch.no_grad():
            values = torch.cat([self.values(part) for part in obs.split(self.game.minibatch)]).numpy()
        # Row `count` stands for the end of an episode. A move that still waits has no advantage.
        values, advantages, gamma = np.append(values, 0), np.zeros(count + 1, np.float32), self.game.gamma
        for rows in reversed(rounds):
            after = np.minimum(self.following[rows], count)
            later = values[after] + self.game.gae_lambda * advantages[after]
            advantages[rows] = (self.rewards[rows] + gamma * later - values[rows]) * (after >= 0)
        targets, advantages = (
            advantages + values,
            (advantages - advantages.mean()) / (advantages.std() + 1e-8),
        )
        columns = [
            torch.from_numpy(one[:count]) for one in (self.obs, self.actions, self.logps, advantages, targets)
        ]
        for _ in range(self.game.epochs):
            for rows in torch.randperm(count).tensor_split(count // self.game.minibatch):
                self.update(*(column.index_select(0, rows) for column in columns))
        return count

    @torch.no_grad()
    def sample(self):
        last, rounds, count = np.full(self.seats, -1), [], 0
        self.following[:], self.rewards[:] = -1, 0
        while count < self.game.batch:
            slots, inputs = self.games.movers()
            rounds.append(rows := np.arange(count, count := count + len(slots)))
            self.obs[rows], waited = inputs, last[slots] >= 0
            self.following[last[slots][waited]], last[slots] = rows[waited], rows
            logits = self.logits(torch.from_numpy(self.obs[rows]))
            actions = torch.multinomial(logits.exp(), 1)
            self.actions[rows], self.logps[rows] = (
                actions[:, 0].numpy(),
                logits.gather(1, actions)[:, 0].numpy(),
            )
            rewards, has_ended = self.games.step(self.actions[rows])
            self.rewards[last[last >= 0]] += rewards[last >= 0]
            self.following[last[has_ended & (last >= 0)]], last[has_ended] = len(self.obs), -1
        return rounds, count

    def update(self, obs, actions, logps, advantages, targets):
        logits = self.logits(obs)
        ratios = (logits.gather(1, actions[:, None])[:, 0] - logps).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        entropy, errors = -(logits.exp() * logits).sum(1), (self.values(obs) - targets).square()
        self.optimizer.zero_grad()
        (0.5 * errors - gains - self.game.entropy * entropy).mean().backward()
        nn.utils.clip_grad_norm_(self.parameters, 0.5)
        self.optimizer.step()
