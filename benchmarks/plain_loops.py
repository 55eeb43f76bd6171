"""PPO, DQN and SAC by hand, with torch and preallocated arrays. A call trains, and returns its env steps."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

GAMMA, LAMBDA, LEARNING_RATE, ENTROPY, PPO_GRADIENT_CLIP = 0.99, 0.95, 1e-3, 0.01, 0.5


def mlp(sizes: list[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class PlainPPO:
    """A pool resets an env on the step after its end. Such rows are left out, and are not counted."""

    def __init__(
        self, pool: Any, actor: Any, critic: Any, sizes: tuple[int, int, int], observe: Callable = np.asarray
    ) -> None:
        self.pool, self.actor, self.critic, self.observe = pool, actor, critic, observe
        batch, self.minibatch, self.epochs = sizes
        self.parameters = [*actor.parameters(), *critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, LEARNING_RATE)
        first = observe(pool.reset()[0])
        shape = batch // len(first), len(first)
        self.obs = np.zeros((shape[0] + 1, *first.shape), np.float32)
        self.obs[-1] = first
        self.actions = np.zeros(shape, np.int32)
        self.logps, self.rewards = np.zeros((2, *shape), np.float32)
        self.terminated, self.done = np.zeros((2, shape[0] + 1, shape[1]), bool)

    def __call__(self) -> int:
        self.sample()
        advantages, targets = self.advantages()
        is_step = ~self.done[:-1]
        columns = self.obs[:-1], self.actions, self.logps, advantages, targets
        columns = [torch.from_numpy(column[is_step]) for column in columns]
        for _ in range(self.epochs):
            for rows in torch.randperm(len(columns[0])).split(self.minibatch):
                self.update(*(column.index_select(0, rows) for column in columns))
        return len(columns[0])

    @torch.no_grad()
    def sample(self) -> None:
        self.obs[0], self.done[0] = self.obs[-1], self.done[-1]
        for row in range(len(self.actions)):
            policy = Categorical(logits=self.actor(torch.from_numpy(self.obs[row])))
            actions = policy.sample()
            self.actions[row], self.logps[row] = actions.numpy(), policy.log_prob(actions).numpy()
            obs, self.rewards[row], terminated, truncated, _ = self.pool.step(self.actions[row])
            self.obs[row + 1], self.terminated[row + 1] = self.observe(obs), terminated
            self.done[row + 1] = terminated | truncated

    @torch.no_grad()
    def advantages(self) -> tuple[np.ndarray, np.ndarray]:
        parts = torch.from_numpy(self.obs).flatten(0, 1).split(self.minibatch)
        values = torch.cat([self.critic(part) for part in parts]).numpy().reshape(self.done.shape)
        advantages = self.rewards + GAMMA * values[1:] * ~self.terminated[1:] - values[:-1]
        for row in reversed(range(len(advantages) - 1)):
            advantages[row] += GAMMA * LAMBDA * advantages[row + 1] * ~self.done[row + 1]
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values[:-1]

    def update(self, obs: Any, actions: Any, logps: Any, advantages: Any, targets: Any) -> None:
        policy = Categorical(logits=self.actor(obs))
        ratios = (policy.log_prob(actions) - logps).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        errors = (self.critic(obs).flatten() - targets).square()
        self.optimizer.zero_grad()
        (0.5 * errors - gains - ENTROPY * policy.entropy()).mean().backward()
        nn.utils.clip_grad_norm_(self.parameters, PPO_GRADIENT_CLIP)
        self.optimizer.step()


class PlainReplay:
    """Uniform, in a ring of rows. A subclass has `act` and `update`."""

    def __init__(self, pool: Any, capacity: int, n_step: int, steps_per_update: int, steps: int) -> None:
        self.pool, self.n_step, self.steps_per_update, self.steps = pool, n_step, steps_per_update, steps
        first, space = pool.reset()[0], pool.action_space
        shape = capacity // len(first), len(first)
        self.obs = np.zeros((*shape, *first.shape[1:]), np.float32)
        self.actions = np.zeros((*shape, *space.shape), space.dtype)
        self.rewards = np.zeros(shape, np.float32)
        # Whether the observation of a row is an episode's last.
        self.terminated, self.done = np.zeros((2, *shape), bool)
        self.obs[0], self.time, self.random = first, 0, np.random.default_rng(0)
        self.unlearnt = self.num_updates = 0

    def __call__(self) -> int:
        steps = 0
        while steps < self.steps:
            row, following = self.time % len(self.obs), (self.time + 1) % len(self.obs)
            with torch.no_grad():
                self.actions[row] = self.act(torch.from_numpy(self.obs[row]))
            self.obs[following], self.rewards[row], terminated, truncated, _ = self.pool.step(
                self.actions[row]
            )
            self.terminated[following], self.done[following] = terminated, terminated | truncated
            new = np.count_nonzero(~self.done[row])
            self.time, steps, self.unlearnt = self.time + 1, steps + new, self.unlearnt + new
            while self.unlearnt >= self.steps_per_update and self.time > self.n_step:
                self.update(*self.batch(256))
                self.unlearnt, self.num_updates = self.unlearnt - self.steps_per_update, self.num_updates + 1
        return steps

    def batch(self, size: int) -> list[torch.Tensor]:
        ring, count = self.done.shape
        rows = (
            self.random.integers(max(0, self.time - ring + 1), self.time - self.n_step + 1, 2 * size) % ring
        )
        envs = self.random.integers(count, size=2 * size)
        steps = np.flatnonzero(~self.done[rows, envs])[:size]
        rows, envs = rows[steps], envs[steps]
        last, returns, discounts = rows, np.zeros(len(rows), np.float32), np.ones(len(rows), np.float32)
        for _ in range(self.n_step):
            goes_on = ~self.done[last, envs]
            returns += goes_on * discounts * self.rewards[last, envs]
            discounts[goes_on] *= GAMMA
            last = (last + goes_on) % ring
        discounts *= ~self.terminated[last, envs]
        columns = self.obs[rows, envs], self.actions[rows, envs], returns, discounts, self.obs[last, envs]
        return list(map(torch.from_numpy, columns))


class PlainDQN(PlainReplay):
    """Double Q-learning."""

    def __init__(self, pool: Any, hidden: list[int], **options: int) -> None:
        super().__init__(pool, **options)
        self.net = mlp([self.obs.shape[2], *hidden, pool.action_space.n], nn.ReLU)
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), LEARNING_RATE)

    def act(self, obs: torch.Tensor) -> np.ndarray:
        random = self.random.integers(self.pool.action_space.n, size=len(obs))
        return np.where(self.random.random(len(obs)) < 0.1, random, self.net(obs).argmax(1).numpy())

    def update(self, obs: Any, actions: Any, returns: Any, discounts: Any, next_obs: Any) -> None:
        if self.num_updates % 50 == 0:
            self.target.load_state_dict(self.net.state_dict())
        with torch.no_grad():
            best = self.net(next_obs).argmax(1, keepdim=True)
            targets = returns + discounts * self.target(next_obs).gather(1, best).flatten()
        self.optimizer.zero_grad()
        nn.functional.huber_loss(
            self.net(obs).gather(1, actions.long()[:, None]).flatten(), targets
        ).backward()
        self.optimizer.step()


class Critic(nn.Module):
    """RLlib's: an MLP for the observation, one for the action, and a layer that joins them."""

    def __init__(self, inputs: int, width: int, hidden: list[int]) -> None:
        super().__init__()
        self.obs, self.actions = (mlp([size, *hidden], nn.ReLU).append(nn.ReLU()) for size in (inputs, width))
        self.head = mlp([2 * hidden[-1], hidden[-1], 1], nn.ReLU)

    def forward(self, obs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.obs(obs), self.actions(actions)], dim=1))


class PlainSAC(PlainReplay):
    """Twin critics and a learnt temperature, for actions within -1 and 1."""

    def __init__(self, pool: Any, hidden: list[int], **options: int) -> None:
        super().__init__(pool, **options)
        inputs, self.width = self.obs.shape[2], self.actions.shape[2]
        self.actor = mlp([inputs, *hidden, 2 * self.width], nn.ReLU)
        self.critics = nn.ModuleList(Critic(inputs, self.width, hidden) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], 3e-4)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 3e-4)

    def draw(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        means, log_scales = self.actor(obs).chunk(2, dim=1)
        policy = Normal(means, log_scales.clamp(-20, 2).exp())
        actions = (raw := policy.rsample()).tanh()
        return actions, (policy.log_prob(raw) - (1 - actions.square() + 1e-6).log()).sum(1)

    def act(self, obs: torch.Tensor) -> np.ndarray:
        return self.draw(obs)[0].numpy()

    def update(self, obs: Any, actions: Any, returns: Any, discounts: Any, next_obs: Any) -> None:
        def values(critics: nn.ModuleList, *inputs: torch.Tensor) -> torch.Tensor:
            return torch.cat([critic(*inputs) for critic in critics], dim=1)

        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            following, logps = self.draw(next_obs)
            targets = returns + discounts * (
                values(self.targets, next_obs, following).amin(1) - alpha * logps
            )
        self.critic_optimizer.zero_grad()
        (values(self.critics, obs, actions.float()) - targets[:, None]).square().mean().backward()
        self.critic_optimizer.step()

        chosen, logps = self.draw(obs)
        losses = alpha * logps - values(self.critics, obs, chosen).amin(1)
        self.actor_optimizer.zero_grad()
        loss = (losses - self.log_alpha * (logps.detach() - self.width)).mean()
        loss.backward(inputs=self.actor_optimizer.param_groups[0]["params"])
        self.actor_optimizer.step()
        with torch.no_grad():
            for target, critic in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(critic, 0.005)
