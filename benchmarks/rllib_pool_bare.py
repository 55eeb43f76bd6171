"""A reference for sampling in RLlib: its own module and episodes, a raw pool, and nothing else."""

from typing import Any

import envpool
import numpy as np
import torch
from ray.rllib.env.single_agent_episode import SingleAgentEpisode


class BareLoop:
    """It checks nothing, and keeps no infos, lookback or metrics."""

    def __init__(self, module: Any, task: str, num_envs: int, num_threads: int, rows: int) -> None:
        self.module = module.eval()
        self.pool = envpool.make_gymnasium(task, num_envs=num_envs, num_threads=num_threads, seed=0)
        space, action_space = module.observation_space, module.action_space
        self.is_continuous = action_space.shape != ()
        self.obs = np.zeros((rows + 1, num_envs, *space.shape), space.dtype)
        self.write_obs(rows, self.pool.reset()[0])
        width = self.forward(self.obs[rows]).shape[1]
        self.logits = np.zeros((rows, num_envs, width), np.float32)
        self.actions = np.zeros(
            (rows, num_envs, *action_space.shape), np.float32 if self.is_continuous else np.int32
        )
        self.logp, self.rewards = np.zeros((2, rows, num_envs), np.float32)
        self.terminated, self.truncated = np.zeros((2, rows, num_envs), bool)
        self.resetting = np.zeros(num_envs, bool)

    def write_obs(self, row: int, obs: np.ndarray) -> None:
        self.obs[row] = np.stack(list(obs.swapaxes(0, 1)), axis=-1) if obs.dtype == np.uint8 else obs

    def forward(self, obs: np.ndarray) -> torch.Tensor:
        # The public method adds a switch to eval mode and back, which a bare loop can do without.
        return self.module._forward_exploration(
            {"obs": torch.from_numpy(obs if obs.dtype == np.uint8 else np.asarray(obs, np.float32))}
        )["action_dist_inputs"]

    def __call__(self) -> int:
        distribution_class = self.module.get_exploration_action_dist_cls()
        self.obs[0] = self.obs[-1]
        for row in range(len(self.rewards)):
            logits = self.forward(self.obs[row])
            distribution = distribution_class.from_logits(logits)
            actions = distribution.sample()
            self.logits[row], self.logp[row] = logits.numpy(), distribution.logp(actions).numpy()
            self.actions[row] = actions.numpy()
            for_env = self.actions[row].clip(-1, 1) if self.is_continuous else self.actions[row]
            obs, self.rewards[row], self.terminated[row], self.truncated[row], _ = self.pool.step(for_env)
            self.write_obs(row + 1, obs)
        return sum(map(len, self.episodes()))

    def episodes(self) -> list[SingleAgentEpisode]:
        done = self.terminated | self.truncated
        episodes = []
        for env, start in enumerate(self.resetting.astype(int).tolist()):
            for stop in [*(np.flatnonzero(done[:-1, env]) + 1).tolist(), len(done)]:
                if start < stop:
                    episodes.append(self.episode(env, start, stop))
                start = stop + 1
        self.resetting = done[-1]
        return episodes

    def episode(self, env: int, start: int, stop: int) -> SingleAgentEpisode:
        steps = slice(start, stop), env
        return SingleAgentEpisode(
            observations=self.obs[start : stop + 1, env].copy(),
            infos=[{}] * (stop - start + 1),
            actions=self.actions[steps].copy(),
            rewards=self.rewards[steps].copy(),
            terminated=self.terminated[stop - 1, env],
            truncated=self.truncated[stop - 1, env],
            extra_model_outputs={
                "action_dist_inputs": self.logits[steps].copy(),
                "action_logp": self.logp[steps].copy(),
            },
            len_lookback_buffer=0,
        )
