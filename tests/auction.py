"""A turn-based PettingZoo game with a list in its observation."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from pettingzoo import AECEnv


class Auction(AECEnv):
    """Two players take lots in turn."""

    def __init__(self, in_info=False):
        self.in_info, self.metadata, self.possible_agents = in_info, {"name": "auction"}, ["north", "south"]

    def observation_space(self, agent):
        inner = Dict(lots=Sequence(Box(0, 1, ())), turn=Discrete(2))
        return inner if self.in_info else Dict(observation=inner, action_mask=Box(0, 1, (6,), np.int8))

    def action_space(self, agent):
        return Discrete(6)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "north"
        self.lots, self.open = np.random.default_rng(seed).random(5, np.float32), np.int8([1] * 5 + [0])
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.update_infos()

    def observe(self, agent):
        inner = {"lots": tuple(self.lots), "turn": self.possible_agents.index(agent)}
        return inner if self.in_info else {"observation": inner, "action_mask": self.open.copy()}

    def update_infos(self):
        self.infos = {
            agent: {"action_mask": self.open.copy()} if self.in_info else {} for agent in self.agents
        }

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert self.open[action]
        self.open[action] = 0
        self.rewards = {one: float(self.lots[action]) * (one == self.agent_selection) for one in self.agents}
        self._cumulative_rewards[self.agent_selection] = 0
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, not self.open.any())
        self.agent_selection = self.agents[self.agent_selection == "north"]
        self.update_infos()
