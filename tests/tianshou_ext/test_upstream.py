"""A Tianshou that has changed gets its own slower methods or an error, and EnvPool is optional."""

import subprocess
import sys

import pytest
import tianshou
from tianshou.data import Collector, ReplayBuffer

from tests.tianshou_ext.support import categorical_policy
from tests.tianshou_ext.test_parity import BUFFERS, EPISODES, STEPS, assert_parity, pool
from tianshou_ext import BatchedCollector
from tianshou_ext._upstream.buffers import buffers_are_known
from tianshou_ext._upstream.policy import forward_without_batch


@pytest.fixture
def buffers_count_their_adds(monkeypatch):
    """As a later Tianshou might: private state that writing by columns would leave behind."""
    original = ReplayBuffer._update_state_pre_add

    def counting(self, rew, done):
        self.add_count = vars(self).get("add_count", 0) + 1
        return original(self, rew * 2, done)

    monkeypatch.setattr(ReplayBuffer, "_update_state_pre_add", counting)
    buffers_are_known.cache_clear()
    yield
    buffers_are_known.cache_clear()


def test_this_tianshou_gets_the_fast_paths():
    assert buffers_are_known()
    assert forward_without_batch(categorical_policy(pool()())) is not None


def test_changed_buffers_get_their_own_add(buffers_count_their_adds, caplog):
    assert_parity(make_buffer=BUFFERS["ours"], make_envs=pool(max_episode_steps=12), calls=STEPS + EPISODES)
    assert sum("has changed its buffers" in message for message in caplog.messages) == 1


def test_changed_buffers_never_join_two_episodes(buffers_count_their_adds):
    envs = pool()()
    collector = BatchedCollector(categorical_policy(envs), envs)
    collector.collect(n_step=4, reset_before_collect=True)
    assert not collector.buffer.hasnull()
    with pytest.raises(RuntimeError, match="cannot be cut"):
        collector.collect(n_step=4, reset_before_collect=True)
    collector.reset()
    assert collector.collect(n_step=4).n_collected_steps == len(collector.buffer) == 4


def test_a_later_or_hooked_policy_is_called_itself(monkeypatch):
    envs = pool()()
    policy, calls = categorical_policy(envs), []
    hook = policy.register_forward_hook(lambda *_: calls.append(1))
    BatchedCollector(policy, envs).collect(n_step=8, reset_before_collect=True)
    assert len(calls) == 2
    hook.remove()
    monkeypatch.setattr(tianshou, "__version__", "2.2.0")
    assert forward_without_batch(policy) is None
    assert_parity()


def test_overriding_a_private_step_is_refused():
    class Custom(BatchedCollector):
        def _compute_action_policy_hidden(self, *args, **kwargs):
            return Collector._compute_action_policy_hidden(self, *args, **kwargs)

    envs = pool()()
    with pytest.raises(TypeError, match="never calls"):
        Custom(categorical_policy(envs), envs)


WITHOUT_ENVPOOL = """
import sys
sys.modules["envpool"] = sys.modules["ray"] = None
import gymnasium as gym
from tianshou.algorithm.algorithm_base import Policy
from tianshou.env import DummyVectorEnv
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv

# Compiling Tianshou's return functions takes seconds, and nothing here learns.
Policy._compile = staticmethod(lambda: None)
envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")] * 2)
collector = BatchedCollector(Policy(envs.action_space[0]), envs)
print(collector.collect(n_step=6, random=True, reset_before_collect=True).n_collected_steps)
try:
    EnvPoolVectorEnv.make("CartPole-v1", 2)
except ImportError as error:
    print(error)
"""


def test_envpool_is_optional():
    run = subprocess.run([sys.executable, "-c", WITHOUT_ENVPOOL], capture_output=True, text=True, timeout=250)
    assert run.returncode == 0, run.stderr
    assert run.stdout == '6\nenvpool is not installed. Install it with: pip install "rl-bridges[envpool]"\n'
