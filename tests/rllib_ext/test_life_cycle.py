"""In sampling, evaluation, after a restore and when served, the network gets the reference's input."""

import envpool
import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.models.base import Encoder
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_bridges import ExportedPolicy
from rllib_ext import export_policy, load_policy, use_batching, use_envpool, use_spaces
from rllib_ext._upstream import SAC_NEEDS_A_VECTOR
from rllib_ext._upstream.runner import RunnerInternals
from tests.life_cycle import CLOCK, SHELVES, all_pairs, assert_among, flat_rows, name_of
from tests.life_cycle_roles import (
    CHOICES,
    can_choose,
    info_of,
    is_legal,
    keywords_of,
    layout_keywords,
    network_space,
    reference_for,
    unpacked,
)
from tests.rllib_ext.spaces.support import built, small
from tests.spaces.catalogue import sample

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("ignore:.*precision lowered")]

TASK = "Knapsack-v1"
CASES = all_pairs(
    {
        "algorithm": ["PPO", "APPO", "DQN", "SAC"],
        "runners": ["local", "remote"],
        "runner_class": ["stock", "batched"],
        "source": ["env", "pool"],
        "layout": ["flat", "padded", "packed"],
        "normalize": ["normalised", "raw"],
        "agents": ["single", "multi"],
        "roles": ["roles", "no roles"],
        "choice": CHOICES,
        "shipped": ["served", "exported"],
    },
    possible=lambda algorithm, source, layout, agents, roles, choice, **_: (
        (source, agents) != ("pool", "multi")
        and can_choose(source, roles, choice)
        and not (SAC_NEEDS_A_VECTOR and algorithm == "SAC" and layout != "flat")
    ),
)
# IMPALA shares all but its loss with APPO.
CASES.append(next(case for case in CASES if case["algorithm"] == "APPO") | {"algorithm": "IMPALA"})
# Without a mask, the pool's flags are a column of its Rows.
FLAGS_IN_ROWS = {
    "source": "pool",
    "agents": "single",
    "normalize": "normalised",
    "roles": "roles",
    "choice": "free",
}
CASES.append(CASES[0] | FLAGS_IN_ROWS | {"algorithm": "PPO", "layout": "packed", "shipped": "exported"})


def depot_space(level):
    crate = Dict(kind=Discrete(3), mass=Box(level, level + 20, (2,)))
    return Dict(
        clock=CLOCK, crates=Sequence(crate), fuel=Box(900, 1100, ()), gate=Discrete(2, start=4), **SHELVES
    )


class Depot(gym.Env):
    """Logs every observation that it makes, and refuses an action outside its space or its mask."""

    def __init__(self, config):
        self.observation_space, self.action_space = depot_space(config.get("level", 40)), config["actions"]
        self.log, self.is_free = [], config["is_free"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), info_of(self.latest)

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.is_free or is_legal(self.latest, action)
        self.steps += 1
        return self.observe(), 1.0, self.steps == 5, False, info_of(self.latest)

    def observe(self):
        self.latest = sample(self.observation_space, self.np_random)
        self.log.append(self.latest)
        return self.latest


class TwoDepots(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.depots = {"near": Depot(config), "far": Depot({**config, "level": -70})}
        self.agents = self.possible_agents = list(self.depots)
        self.observation_spaces = {agent: depot.observation_space for agent, depot in self.depots.items()}
        self.action_spaces = dict.fromkeys(self.agents, config["actions"])

    def reset(self, *, seed=None, options=None):
        starts = {agent: depot.reset(seed=seed) for agent, depot in self.depots.items()}
        return tuple({agent: start[i] for agent, start in starts.items()} for i in range(2))

    def step(self, actions):
        steps = {agent: self.depots[agent].step(action) for agent, action in actions.items()}
        observations, rewards, ends, _, infos = (
            {agent: step[i] for agent, step in steps.items()} for i in range(5)
        )
        return observations, rewards, ends | {"__all__": ends["near"]}, {}, infos


def keep_raw_observations(*, env_runner, env, **_):
    """Gives the runner `raw_batches()`: by agent, each step's observations of all sub-envs."""
    if hasattr(env, "seeds"):
        env_runner.raw_batches = shadow_pool(env)
        return
    inner = [one.unwrapped for one in env.envs]
    by_agent = (
        {a: [one.depots[a] for one in inner] for a in inner[0].agents}
        if hasattr(inner[0], "depots")
        else {None: inner}
    )
    if None not in by_agent:  # a single agent's log may hold the reset that showed its mask
        for (depot,) in by_agent.values():
            depot.log.clear()  # of RLlib's own checks
    env_runner.raw_batches = lambda: {
        agent: list(zip(*(depot.log for depot in depots), strict=True)) if depots[-1].log else []
        for agent, depots in by_agent.items()
    }


def shadow_pool(env):
    """Repeats each call in a raw pool with the same seeds."""
    reset, step, shadow, batches = env.reset, env.step, [], []

    def note(columns):
        batches.append([{key: column[row] for key, column in columns.items()} for row in range(env.num_envs)])

    def reset_both(**arguments):
        result = reset(**arguments)
        if not shadow:
            shadow.append(envpool.make_gymnasium(TASK, num_envs=env.num_envs, env_seed=env.seeds))
        note(shadow[0].reset()[0])
        return result

    def step_both(actions):
        note(shadow[0].step(np.asarray(actions))[0])
        return step(actions)

    env.reset, env.step = reset_both, step_both
    return lambda: {None: list(batches)}


def record_inputs(module):
    """A list that gets (module id, batch) for each input of the encoders that the module acts with."""
    inputs = []
    for name, part in module.items() if hasattr(module, "keys") else [(None, module)]:
        outermost = next(one for one in part.modules() if isinstance(one, Encoder))
        getattr(outermost, "actor_encoder", outermost).register_forward_pre_hook(
            lambda encoder, given, name=name: inputs.append(
                (name, tree.map_structure(np.array, unpacked(given[0]["obs"], encoder)))
            )
        )
    return inputs


def sampled(runner):
    """What the runner has seen so far, and what it and its network see in one more sample."""
    before, inputs = runner.raw_batches(), record_inputs(runner.module)
    runner.sample(num_timesteps=12, force_reset=True)
    RunnerInternals(runner).request_reset()  # RLlib's buffers cannot take an episode without its start
    return before, {agent: new[len(before[agent]) :] for agent, new in runner.raw_batches().items()}, inputs


def steps_in_the_buffer(algorithm):
    buffer = getattr(algorithm, "local_replay_buffer", None)
    return 0 if buffer is None else buffer.get_num_timesteps()


def configured(algorithm, runners, runner_class, source, layout, normalize, agents, roles, choice, **_):
    config = {
        "PPO": PPOConfig,
        "APPO": APPOConfig,
        "IMPALA": IMPALAConfig,
        "DQN": DQNConfig,
        "SAC": SACConfig,
    }[algorithm]()
    config.training(train_batch_size_per_learner=24).learners(num_learners=0)
    if algorithm in ("DQN", "SAC"):
        config.training(num_steps_sampled_before_learning_starts=12, store_buffer_in_checkpoints=True)
        if agents == "multi":
            config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer", "capacity": 1000})
    else:
        config.training(minibatch_size=24, num_epochs=1)
    actions = Box(10, 20, ()) if (algorithm, choice) == ("SAC", "free") else Discrete(3, start=-1)
    small(config, env=TwoDepots if agents == "multi" else Depot, actions=actions, is_free=choice == "free")
    config.env_runners(num_envs_per_env_runner=1 if agents == "multi" else 2)
    if source == "pool":
        use_envpool(config, TASK, num_envs=2)
    if agents == "multi":
        config.multi_agent(policies={"near", "far"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    if runner_class == "batched":
        use_batching(config)
    else:
        config.env_runners(env_runner_cls=None)
    config.env_runners(
        num_env_runners=int(runners == "remote"),
        rollout_fragment_length=24 if agents == "multi" else 12,
    )
    config.evaluation(evaluation_interval=1, evaluation_duration=4)
    config.callbacks(
        on_environment_created=[*(config.callbacks_on_environment_created or ()), keep_raw_observations]
    )
    keywords = keywords_of({"source": source, "roles": roles, "choice": choice})
    return use_spaces(config, **layout_keywords(layout), normalize=normalize == "normalised", **keywords)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_life_cycle(case, tmp_path):
    config = configured(**case)
    if case["source"] == "pool":
        spec = envpool.make_spec(TASK)
        spaces, actions = {None: spec.observation_space}, spec.action_space
    else:
        spaces = (
            {None: depot_space(40)}
            if case["agents"] == "single"
            else TwoDepots(config.env_config).observation_spaces
        )
        actions = config.env_config["actions"]

    def rows_of(agent, batch):
        return flat_rows(network_space(case, spaces[agent]), batch)

    def references(history):
        made = {agent: reference_for(case, space) for agent, space in spaces.items()}
        for agent, batches in history.items():
            made[agent].show(one for batch in batches for one in batch)
        return made

    def check(inputs, expected_by_agent):
        for agent, expected in expected_by_agent.items():
            found = [row for name, batch in inputs if name == agent for row in rows_of(agent, batch)]
            assert_among(found, expected, at_least=4)

    def check_sampling(algorithm, history=None):
        group = algorithm.env_runner_group
        ((before, new, inputs),) = group.foreach_env_runner(
            sampled, local_env_runner=case["runners"] == "local"
        )
        check(inputs, {a: one.running_inputs(new[a]) for a, one in references(history or before).items()})
        return before

    def evaluated(algorithm, run):
        runner = algorithm.eval_env_runner
        before, inputs = runner.raw_batches(), record_inputs(runner.module)
        run()
        new = {agent: batches[len(before[agent]) :] for agent, batches in runner.raw_batches().items()}
        return {agent: [one for batch in batches for one in batch] for agent, batches in new.items()}, inputs

    with built(config) as algorithm:
        while not algorithm.train()["num_env_steps_sampled_lifetime"]:
            pass
        observations, inputs = evaluated(algorithm, algorithm.train)
        algorithm.save_to_path(str(tmp_path))
        history, held = check_sampling(algorithm), steps_in_the_buffer(algorithm)
    trained = references(history)
    check(inputs, {agent: trained[agent].inputs(seen) for agent, seen in observations.items()})

    for agent, seen in observations.items():
        policy = load_policy(tmp_path, agent)
        inputs = record_inputs(policy.module)
        infos = list(map(info_of, seen))
        served = policy.batch(seen, infos)
        np.testing.assert_allclose(rows_of(agent, inputs[0][1]), trained[agent].inputs(seen), atol=1e-4)
        assert all(map(actions.contains, served))
        assert case["choice"] == "free" or all(map(is_legal, seen, served))
        np.testing.assert_allclose(served, list(map(policy, seen, infos)), rtol=1e-5)
        if case["shipped"] == "exported":
            export_policy(tmp_path, tmp_path / "exported", agent)
            np.testing.assert_allclose(
                ExportedPolicy(tmp_path / "exported").batch(seen, infos), served, rtol=1e-4
            )

    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        assert steps_in_the_buffer(restored) == held
        assert bool(held) == (case["algorithm"] in ("DQN", "SAC"))
        observations, inputs = evaluated(restored, restored.evaluate)
        check(inputs, {agent: trained[agent].inputs(seen) for agent, seen in observations.items()})
        check_sampling(restored, history)
        assert restored.train()["training_iteration"] > 2
    finally:
        restored.stop()
