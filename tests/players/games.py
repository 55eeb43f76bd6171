"""Small PettingZoo games in which agents die, are born, and are paid while they wait."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from pettingzoo import AECEnv, ParallelEnv

MAX_LEN = 3
LAST_STEP = 9


class Village:
    """`child` is born at step 3. With `mixed`, it has other spaces, and acts in a Box."""

    def __init__(self, mixed=False, render_mode=None):
        self.mixed, self.metadata, self.render_mode = mixed, {"name": "village"}, render_mode
        self.possible_agents = ["adult_0", "adult_1", "child"]

    def observation_space(self, agent):
        if self.mixed and agent == "child":
            return Box(0, 100, (2,))
        return Dict(coins=Sequence(Discrete(5)), clock=Box(0, 100, (2,)))

    def action_space(self, agent):
        return Box(0, 10, (1,)) if self.mixed and agent == "child" else Discrete(4, start=1)

    def begin(self, seed):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.time, self.agents, self.luck = 0, self.possible_agents[:2], self.rng.uniform(50, 100)

    def observe(self, agent):
        clock = np.float32([self.time + self.possible_agents.index(agent) / 4, self.luck])
        if self.mixed and agent == "child":
            return clock
        return {"coins": tuple(range(self.time % (MAX_LEN + 1))), "clock": clock}

    def info(self, agent):
        if self.mixed and agent == "child":
            return {}
        return {"action_mask": np.int8(np.arange(4) != (self.time + int(self.luck)) % 4)}

    def advance(self, actions):
        """Gives the rewards, the terminations and the truncations of all agents."""
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            assert not self.info(agent) or self.info(agent)["action_mask"][action - 1]
        self.time += 1
        paid = float(sum(np.sum(action) for action in actions.values()))
        rewards = {one: paid * (number + 1) - self.time for number, one in enumerate(self.agents)}
        terminated = {one: bool(self.rng.random() < 0.08) for one in self.agents}
        truncated = {one: self.time == LAST_STEP and not terminated[one] for one in self.agents}
        if self.time == 3:
            self.agents = [*self.agents, "child"]
            rewards["child"], terminated["child"], truncated["child"] = 0.0, False, False
        return rewards, terminated, truncated

    def render(self):
        return np.full((16, 16, 3), 20 * self.time, np.uint8)

    def close(self):
        pass


class InTurns(Village, AECEnv):
    """Whose turn it is is drawn, so an agent may move twice running, or never."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.choose_next()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.rewards, self.terminations, self.truncations = self.advance({agent: action})
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0) | self._cumulative_rewards | {agent: 0.0}
        self._accumulate_rewards()
        self.choose_next()
        self._deads_step_first()

    def choose_next(self):
        alive = [one for one in self.agents if not self.terminations[one]] or self.agents
        self.agent_selection = alive[self.rng.integers(len(alive))]
        self.infos = {one: self.info(one) for one in self.agents}


class AtOnce(Village, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return self.seen()

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        rewards, terminated, truncated = self.advance(actions)
        observations, infos = self.seen()
        self.agents = [one for one in self.agents if not (terminated[one] or truncated[one])]
        return observations, rewards, terminated, truncated, infos

    def seen(self):
        return {one: self.observe(one) for one in self.agents}, {one: self.info(one) for one in self.agents}


class Signal(ParallelEnv):
    """Each agent earns 1 for naming its cue. With `mixed`, the second sees and names one of three."""

    def __init__(self, mixed=False):
        self.possible_agents, self.metadata, self.render_mode = ["left", "right"], {}, None
        self.choices = {"left": 2, "right": 3 if mixed else 2}
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return Discrete(self.choices[agent])

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.cues = {one: int(self.rng.integers(count)) for one, count in self.choices.items()}
        return self.cues, {one: {} for one in self.agents}

    def step(self, actions):
        self.agents, ends = [], dict.fromkeys(actions, True)
        rewards = {one: float(actions[one] == self.cues[one]) for one in actions}
        return self.cues, rewards, ends, dict.fromkeys(actions, False), {one: {} for one in actions}
