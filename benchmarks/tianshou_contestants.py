"""The ways to collect that tianshou_pool.py compares. Each returns a function that does the work."""

import gc
from collections.abc import Callable
from typing import Any

import envpool
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic
from torch.distributions import Independent, Normal

import tianshou_ext

Work = Callable[[], int]
HIDDEN = [64, 64]


def make_policy(task: str) -> ProbabilisticActorPolicy:
    spec = envpool.make_spec(task)
    return policy_for(spec.observation_space.shape, spec.action_space)


def policy_for(shape: tuple[int, ...], actions: gym.Space) -> ProbabilisticActorPolicy:
    if isinstance(actions, gym.spaces.Discrete):
        actor = Net(state_shape=shape, action_shape=actions.n, hidden_sizes=HIDDEN, activation=torch.nn.Tanh)
        return DiscreteActorPolicy(actor=actor, action_space=actions)
    body = Net(state_shape=shape, hidden_sizes=HIDDEN, activation=torch.nn.Tanh)
    return ProbabilisticActorPolicy(
        actor=ContinuousActorProbabilistic(preprocess_net=body, action_shape=actions.shape, unbounded=True),
        dist_fn=lambda pair: Independent(Normal(*pair), 1),
        action_space=actions,
        action_scaling=False,
    )


class JoinsFields(torch.nn.Module):
    """What a user writes to put a Dict observation into an MLP."""

    def __init__(self, actor: torch.nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, obs: Any, **kwargs: Any) -> Any:
        if not isinstance(obs, np.ndarray):
            obs = np.concatenate(list(vars(obs).values()), axis=1, dtype=np.float32)
        return self.actor(obs, **kwargs)


def python_envs(task: str, count: int, kind: str) -> Any:
    # A forked worker would hang if it collected a raw pool that is garbage by now.
    gc.collect()
    envs = {"Dummy": DummyVectorEnv, "Subproc": SubprocVectorEnv}[kind]([lambda: gym.make(task)] * count)
    envs.seed(0)
    return envs


def stock(policy: Any, envs: Any, rounds: int, calls: int = 1) -> Work:
    buffer = VectorReplayBuffer(max(rounds, 1000 if calls > 1 else 0) * len(envs), len(envs))
    return _collecting(Collector(policy, envs, buffer), rounds, calls)


def batched(policy: Any, envs: Any, rounds: int, calls: int = 1) -> Work:
    buffer = tianshou_ext.VectorReplayBuffer(max(rounds, 1000 if calls > 1 else 0) * len(envs), len(envs))
    return _collecting(tianshou_ext.BatchedCollector(policy, envs, buffer), rounds, calls)


def _collecting(collector: Collector, rounds: int, calls: int) -> Work:
    collector.reset()

    def work() -> int:
        if calls == 1 and type(collector) is Collector:
            # Tianshou's Collector can fail on an episode that laps its sub-buffer.
            collector.reset_buffer(keep_statistics=True)
        return sum(
            collector.collect(n_step=rounds * collector.env_num).n_collected_steps for _ in range(calls)
        )

    return work


def bare_loop(policy: Any, pool: Any, rounds: int) -> Work:
    """A reference: the actor, a sample, the pool's step, resets as Tianshou does them, and array writes."""
    count, actions = len(pool), pool.action_space
    obs = pool.reset()[0]
    stored_obs, stored_next = (np.zeros((rounds, *obs.shape), obs.dtype) for _ in range(2))
    stored_act = np.zeros((rounds, count, *actions.shape), actions.dtype)
    stored_reward = np.zeros((rounds, count))
    stored_terminated, stored_truncated = np.zeros((2, rounds, count), bool)

    @torch.no_grad()
    def work() -> int:
        nonlocal obs
        for step in range(rounds):
            act = policy.dist_fn(policy.actor(obs)[0]).sample().numpy()
            stored_obs[step], stored_act[step] = obs, act
            obs, reward, terminated, truncated, _ = pool.step(np.clip(act, -1, 1) if actions.shape else act)
            stored_next[step], stored_reward[step] = obs, reward
            stored_terminated[step], stored_truncated[step] = terminated, truncated
            if len(ended := np.flatnonzero(terminated | truncated)):
                obs[ended] = pool.reset(ended)[0]
        return rounds * count

    return work


class PoolForSb3(VecEnv):
    """The peer's quickest set-up. Unlike our EnvPoolVecEnv, it checks nothing and leaves the infos out."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        super().__init__(len(pool), pool.observation_space, pool.action_space)

    def reset(self) -> np.ndarray:
        return self._pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._pool.send(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self._pool.recv()
        infos: list[dict] = [{} for _ in range(self.num_envs)]
        done = terminated | truncated
        if len(ended := np.flatnonzero(done)):
            for env in ended:
                infos[env] = {"terminal_observation": obs[env].copy(), "TimeLimit.truncated": truncated[env]}
            obs[ended] = self._pool.reset(ended)[0]
        return obs, reward, done, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._pool, attr_name)] * self.num_envs

    def close(self) -> None:
        self._pool.close()

    def _needs_python_envs(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a pool has no Python envs")

    set_attr = env_method = env_is_wrapped = _needs_python_envs
