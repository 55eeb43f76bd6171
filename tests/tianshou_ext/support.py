"""Policies, an env and the two oracles that the collector tests share."""

import dataclasses
import zlib

import envpool
import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.data import Batch
from tianshou.utils.net.common import Net, Recurrent
from tianshou.utils.net.continuous import ContinuousActorProbabilistic
from torch.distributions import Independent, Normal


def leaves(value, path=""):
    """Every array of a Batch, a dict or an array, by path."""
    if isinstance(value, Batch | dict):
        return {k: v for key, part in value.items() for k, v in leaves(part, f"{path}/{key}").items()}
    return {path: value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)}


def hashed_action(obs, space):
    """An action that depends on every bit of one observation."""
    digest = 0
    for _, leaf in sorted(leaves(obs).items()):
        digest = zlib.crc32(leaf.tobytes(), digest)
    if isinstance(space, gym.spaces.Discrete):
        return space.start + (digest >> 8) % space.n
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.start + np.random.default_rng(digest).integers(space.nvec)
    fractions = np.random.default_rng(digest).random(space.shape)
    low, high = np.clip([space.low, space.high], -10, 10)
    return (low + fractions * (high - low)).astype(space.dtype)


class HashPolicy(Policy):
    """With `recurrent`, its state counts the steps of the running episode."""

    def __init__(self, action_space, recurrent=False):
        super().__init__(action_space=action_space, action_bound_method=None)
        self.recurrent = recurrent
        self.before_forward = None

    def forward(self, batch, state=None):
        if self.before_forward is not None:
            self.before_forward()
        rows = len(batch.obs)
        act = np.array([hashed_action(batch.obs[row], self.action_space) for row in range(rows)])
        if not self.recurrent:
            return Batch(act=act)
        return Batch(act=act, state=(torch.zeros(rows, 1) if state is None else state) + 1)


class InfoPolicy(Policy):
    def forward(self, batch, state=None):
        act = (batch.info.elapsed_step // 2 + batch.info.env_id) % 2
        return Batch(act=act, policy=Batch(seen=batch.info.elapsed_step))


def categorical_policy(envs):
    net = Net(
        state_shape=envs.observation_space[0].shape, action_shape=envs.action_space[0].n, hidden_sizes=[8]
    )
    return DiscreteActorPolicy(actor=net, action_space=envs.action_space[0])


def gaussian_policy(envs):
    net = Net(state_shape=envs.observation_space[0].shape, hidden_sizes=[8])
    space = envs.action_space[0]
    actor = ContinuousActorProbabilistic(preprocess_net=net, action_shape=space.shape, unbounded=True)
    return ProbabilisticActorPolicy(
        actor=actor,
        dist_fn=lambda pair: Independent(Normal(*pair), 1),
        action_space=space,
        action_bound_method="tanh",
    )


def q_policy(envs, recurrent=False):
    shapes = {"state_shape": envs.observation_space[0].shape, "action_shape": envs.action_space[0].n}
    model = (
        Recurrent(layer_num=1, hidden_layer_size=8, **shapes)
        if recurrent
        else Net(hidden_sizes=[8], **shapes)
    )
    return DiscreteQLearningPolicy(model=model, action_space=envs.action_space[0], eps_inference=0.4)


class Countdown(gym.Env):
    """Episodes of a fixed length, a Dict observation, and infos whose keys come and go."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        clock=gym.spaces.Box(0, 1000, (2,)), inner=gym.spaces.Dict(action=gym.spaces.Discrete(2))
    )

    def __init__(self, length):
        self.length, self.episode, self.fail_next_step = length, 0, False

    def reset(self, *, seed=None, options=None):
        self.time, self.episode = 0, self.episode + 1
        return self._obs(0), {}

    def step(self, action):
        self.time += 1
        if self.fail_next_step:
            self.fail_next_step = False
            raise OSError("the simulator broke")
        over = self.time == self.length
        info = {"time": self.time, **({"result": {"won": 1.5}} if over else {})}
        return self._obs(int(action)), self.time / 3, over, False, info

    def _obs(self, action):
        return {"clock": np.array([self.episode, self.time], np.float32), "inner": {"action": action}}


def assert_same(found, expected):
    found, expected = leaves(found), leaves(expected)
    assert found.keys() == expected.keys()
    for path, leaf in expected.items():
        np.testing.assert_array_equal(found[path], leaf, err_msg=path, strict=True)


def buffer_state(buffer):
    """Everything that a buffer holds, positions and running episodes included."""
    state = {"columns": buffer._meta, "last": buffer.last_index, "length": len(buffer)}
    for index, sub_buffer in enumerate(vars(buffer).get("buffers", [buffer])):
        fields = ("_insertion_idx", "_size", "_ep_len", "_ep_start_idx", "_ep_return", "last_index")
        state[str(index)] = {name: np.array(getattr(sub_buffer, name), float) for name in fields}
    if "weight" in vars(buffer):
        state["priorities"] = buffer.weight[np.arange(buffer.maxsize)]
    return state


def untimed(stats):
    fields = dataclasses.asdict(stats)
    return {key: value for key, value in fields.items() if key not in ("collect_time", "collect_speed")}


def stored_by(buffer, env):
    return buffer[buffer.subbuffer_edges[env] + np.arange(len(buffer.buffers[env]))]


def count_bad_transitions(buffer, task, seed, check_actions=True, **options):
    """Replay each sub-buffer's actions in a fresh one-env pool, through EnvPool's own public API."""
    bad = 0
    for env in range(buffer.buffer_num):
        pool = envpool.make_gymnasium(task, num_envs=1, seed=seed + env, **options)
        obs, _ = pool.reset()
        stored = stored_by(buffer, env)
        for row in range(len(stored.rew)):
            obs_next, reward, terminated, truncated, info = pool.step(stored.act[row : row + 1])
            ended = terminated[0] or truncated[0]
            # Some families ignore this option.
            overdue = (
                not ended
                and "lives" not in info
                and info["elapsed_step"][0] == options.get("max_episode_steps")
            )
            truncated = truncated | overdue
            pairs = [(stored.obs[row], obs), (stored.obs_next[row], obs_next), (stored.rew[row], reward)]
            pairs += [(stored.terminated[row], terminated), (stored.truncated[row], truncated)]
            if check_actions:
                pairs.append((stored.act[row], hashed_action(stored.obs[row], pool.action_space)[None]))
            bad += not all(_equal_to_first_row(*pair) for pair in pairs)
            obs = (
                pool.reset()[0] if overdue else pool.step(stored.act[row : row + 1])[0] if ended else obs_next
            )
    return bad


def _equal_to_first_row(value, rows):
    value, rows = leaves(value), leaves(rows)
    return value.keys() == rows.keys() and all(
        np.array_equal(value[path].ravel(), rows[path][0].ravel()) for path in rows
    )


def assert_episodes_are_chained(buffer):
    """Within an episode, each transition starts from the observation that the last one ended in."""
    rows = buffer.sample_indices(0)
    following = buffer.next(rows)
    inside = following != rows
    assert inside.any()
    assert_same(buffer.obs[following[inside]], buffer.obs_next[rows[inside]])
