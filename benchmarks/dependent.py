"""What policies learn whose choices depend on each other, and what they learn on highway-env's table."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from benchmarks import choosing_runs as runs
from benchmarks.choosing_tasks import TEST_SEED, Policy, Task
from benchmarks.harness import Table, two_at_a_time
from rl_bridges import LegalList
from rl_bridges.roles import Given, IndexOf, Rows

ROUNDS = 16
RUNS = {"RLlib": runs.rllib_run, "Tianshou": runs.tianshou_run}


class Rounds(gym.Env):
    """Asks one question after another."""

    def __init__(self, config=None):
        self.obs = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round, self.obs = 0, self.ask(self.np_random)
        return self.obs, {}

    def step(self, action):
        reward, self.round, self.obs = self.reward(self.obs, action), self.round + 1, self.ask(self.np_random)
        return self.obs, float(reward), self.round == ROUNDS, False, {}

    def ask(self, rng):
        return {
            key: np.float32(rng.uniform(space.low, space.high))
            for key, space in self.observation_space.items()
        }


class ClosestPair(Rounds):
    observation_space = Dict(jobs=Box(-1, 1, (5, 2)), machines=Box(-1, 1, (5, 2)))
    action_space = Dict(job=Discrete(5), machine=Discrete(5))

    def reward(self, obs, action):
        return -np.linalg.norm(obs["jobs"][action["job"]] - obs["machines"][action["machine"]])


class JobAndSpeed(Rounds):
    """A job has a worth, and the speed that it needs."""

    observation_space = Dict(jobs=Box(0, 1, (8, 2)))
    action_space = Dict(job=Discrete(8), speed=Box(0, 1, (1,)))

    def reward(self, obs, action):
        worth, speed = obs["jobs"][action["job"]]
        return -2 * (obs["jobs"][:, 0].max() - worth) - abs(action["speed"][0] - speed)


class Triples(Rounds):
    """One in twenty triples is legal. A choice earns a third if it suits the cue, or the one before it."""

    observation_space = Dict(cue=Discrete(4), action_mask=MultiBinary([40] * 3))
    action_space = MultiDiscrete([40] * 3)

    def ask(self, rng):
        return {
            "cue": rng.integers(4),
            "action_mask": np.int8(rng.integers(20, size=[40] * 3, dtype=np.int8) == 0),
        }

    def reward(self, obs, action):
        if not obs["action_mask"][tuple(action)]:
            raise RuntimeError(f"{action} is illegal")
        return np.mean(action % 4 == [obs["cue"], *action[:2] // 10])


def mean_reward(cls: type, count: int, policy: Policy, env_config=None) -> float:
    env, rng = cls(), np.random.default_rng(TEST_SEED)
    observations = [env.ask(rng) for _ in range(count)]
    return np.mean(list(map(env.reward, observations, policy(observations, None))))


def task_for(cls: type, count: int, steps: int, roles: dict, action_roles: dict, **settings) -> Task:
    keywords = {"roles": roles, "action_roles": action_roles} | settings.pop("keywords", {})
    return Task(cls, partial(mean_reward, cls, count), "reward", steps, 0.0, keywords, **settings)


JOBS, MACHINES = {"job": Rows("jobs")}, {"machine": Rows("machines")}
TASKS = {
    "ClosestPair": task_for(
        ClosestPair,
        4096,
        55_296,
        JOBS | MACHINES,
        {"job": IndexOf("job"), "machine": IndexOf("machine", given="job")},
        epochs=4,
    ),
    "JobAndSpeed": task_for(
        JobAndSpeed, 4096, 55_296, JOBS, {"job": IndexOf("job"), "speed": Given("job")}, epochs=4
    ),
    "Triples": task_for(
        Triples, 256, 3072, {}, {}, keywords={"layout": "packed"}, batch=256, minibatch=64, learning_rate=5e-3
    ),
}


def final_score(name: str, framework: str, seed: int, quick: bool) -> tuple[int, float]:
    task = TASKS[name]._replace(steps=TASKS[name].batch) if quick else TASKS[name]
    *_, (steps, policy) = RUNS[framework](task, seed, "PPO", "ordered")
    return steps, task.score(policy)


def choices(quick: bool) -> Table:
    table = Table("Mean reward of greedy play (one figure per seed)", ["Task", "Steps", *RUNS])
    seeds = [1] if quick else [1, 2, 3]
    with two_at_a_time() as workers:
        jobs = {
            name: [
                [workers.submit(final_score, name, framework, seed, quick) for seed in seeds]
                for framework in RUNS
            ]
            for name in TASKS
        }
    for name, by_framework in jobs.items():
        steps = max(job.result()[0] for own in by_framework for job in own)
        cells = (", ".join(f"{job.result()[1]:.3f}" for job in own) for own in by_framework)
        table.rows.append([name, f"{steps:,}", *cells])
    return table


def highway_env(config=None) -> gym.Env:
    return gym.make("highway_env:highway-fast-v0")


def drive(policy: Policy, episodes: int) -> np.ndarray:
    """Gives each episode's return."""
    env, returns = highway_env(), np.zeros(episodes)
    for episode in range(episodes):
        obs, is_over = env.reset(seed=TEST_SEED + episode)[0], False
        while not is_over:
            (action,) = policy([obs], [{"get_available_actions": env.unwrapped.get_available_actions()}])
            obs, reward, terminated, truncated, _ = env.step(action)
            returns[episode], is_over = returns[episode] + reward, terminated or truncated
    return returns


def highway_returns(player: str, quick: bool) -> np.ndarray:
    keywords = {
        "roles": {"car": Rows("", used="[:, 0]")},
        "action_mask": LegalList("env.get_available_actions"),
        "normalize": True,
    }
    task = Task(
        highway_env,
        drive,
        "return",
        256 if quick else 3072,
        0.8,
        keywords,
        epochs=10,
        batch=256,
        minibatch=64,
    )
    rng = np.random.default_rng(0)
    if player in RUNS:
        *_, (_, policy) = RUNS[player](task, 0, "PPO", "ordered")
        return drive(policy, 2 if quick else 30)
    return drive(lambda _, infos: [rng.choice(infos[0]["get_available_actions"])], 2 if quick else 30)


def highway(quick: bool) -> Table:
    players = [*RUNS, "Random legal play"]
    with two_at_a_time() as workers:
        results = list(workers.map(partial(highway_returns, quick=quick), players))
    cells = [f"{one.mean():.1f} ± {one.std(ddof=1) / len(one) ** 0.5:.1f}" for one in results]
    return Table("Return on highway-fast-v0, with its standard error (one seed)", players, [cells])


CASES = {"choices": choices, "highway": highway}
