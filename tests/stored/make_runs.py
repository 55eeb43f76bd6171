"""Adds checkpoints, statistics and pools to a release's folder: `python -m tests.stored.make_runs FOLDER`."""

import copy
import pickle
import sys
from pathlib import Path

import cloudpickle
import envpool
import numpy as np
import ray
import torch
from tianshou.env import DummyVectorEnv

from rl_bridges.pool import make_vec
from rllib_ext import load_policy
from tests.rllib_ext.spaces.support import built
from tests.rllib_ext.test_life_cycle import record_inputs
from tests.stored.contents import Yard, flat_yard, padded_yard
from tests.stored.runs import POOLS, RUNS
from tests.tianshou_ext.support import HashPolicy
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorEnvNormObs, VectorReplayBuffer

folder = Path(sys.argv[1]).resolve() / "runs"
folder.mkdir()


def store(name, value):
    (folder / f"{name}.pkl").write_bytes(cloudpickle.dumps(value))


def raw_observations(name, config):
    if name not in POOLS:
        return [Yard(config.env_config).reset(seed=seed)[0] for seed in range(4)]
    task, options = POOLS[name]
    pool = envpool.make_gymnasium(task, num_envs=4, seed=0, **options)
    pool.reset()
    for _ in range(3):
        batch = pool.step(np.array([pool.action_space.sample() for _ in range(4)]))[0]
    return [{k: v[i] for k, v in batch.items()} for i in range(4)] if isinstance(batch, dict) else list(batch)


def module_inputs(name, checkpoint, observations):
    """Of a frame, by the manual's recipe. Otherwise what the served module is given."""
    if POOLS.get(name, [None])[0] == "Pong-v5":
        return np.moveaxis(observations, 1, -1) / np.float32(255)
    seen = record_inputs((policy := load_policy(checkpoint)).module)
    policy.batch(observations)
    return seen[0][1]


ray.init(address="local", include_dashboard=False)
expected = {}
for name, run in RUNS.items():
    config = run()
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(folder / name))
        observations = raw_observations(name, config)
        inputs = module_inputs(name, folder / name, observations)
        outputs = algorithm.get_module().forward_inference({"obs": torch.as_tensor(inputs)})
    outputs = outputs.get("action_dist_inputs", outputs.get("actions")).detach().numpy()
    expected[name] = {"observations": observations, "inputs": inputs, "outputs": outputs}
store("config", RUNS["flat"]())

wrapped = {
    "array": lambda: EnvPoolVectorEnv.make("Pendulum-v1", 2, seed=0),
    "goals": lambda: EnvPoolVectorEnv.make("FetchReach-v4", 2, seed=0),
    "flat": lambda: DummyVectorEnv([flat_yard] * 2),
    "padded": lambda: DummyVectorEnv([padded_yard] * 2),
}
statistics = {}
for name, make in wrapped.items():
    training, test = VectorEnvNormObs(make()), VectorEnvNormObs(make(), update_obs_rms=False)
    for seed in range(10):
        training.reset(seed=seed)
    statistics[name] = copy.deepcopy(training.get_obs_rms())
    test.set_obs_rms(statistics[name])
    expected[f"statistics of {name}"] = test.reset(seed=20)[0]
store("statistics", statistics)

pools = {
    "tianshou": EnvPoolVectorEnv.make("CartPole-v1", 3, seed=5, batch_size=2, max_episode_steps=7),
    "gymnasium": make_vec("Pendulum-v1", 2, seed=5),
    "normalised": VectorEnvNormObs(EnvPoolVectorEnv.make("CheetahRun-v1", 2, seed=5)),
}
pools["normalised"].reset()
store("pools", pools)
expected["pools"] = {name: pool.reset()[0] for name, pool in pickle.loads(pickle.dumps(pools)).items()}

envs = VectorEnvNormObs(EnvPoolVectorEnv.make("CartPole-v1", 2, seed=5))
collector = BatchedCollector(HashPolicy(envs.action_space[0]), envs, VectorReplayBuffer(40, 2))
collector.collect(n_step=10, reset_before_collect=True)
store("collector", collector)
store("expected", expected)
