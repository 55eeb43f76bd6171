"""Tianshou's recurrent PPO learns from its sequences as it played them, and remembers."""

import io

import numpy as np
import pytest
import torch
from tianshou.algorithm import A2C, DQN, PPO
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import tianshou_ext
from benchmarks.memory import Cue, score
from rl_bridges import ExportedPolicy, SpaceError
from tests.dependent import cases as dependent
from tests.masks.envs import CASES, Counter
from tests.memory.test_previous import play
from tests.packed import cases
from tests.packed.support import algorithm_for, envs_of
from tianshou_ext import BatchedCollector, PlayersVectorEnv, VectorReplayBuffer


def assert_learns_from_what_it_played(algorithm, envs, collector_class=BatchedCollector, capacity=14):
    """The second rollout begins in mid-episode."""
    played = []
    collector = collector_class(algorithm, envs, VectorReplayBuffer(capacity, len(envs)))
    collector.reset()
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=14)
        collector.reset_buffer(keep_statistics=True)
        with algorithm.policy.register_forward_hook(
            lambda _, __, out: played.append(out.dist.entropy().detach())
        ):
            collector.collect(n_step=14)
        batch = algorithm._preprocess_batch(
            *(sample := collector.buffer.sample(0))[:1], collector.buffer, sample[1]
        )
        parts = list(batch.split(5, merge_last=True))
        learnt = torch.cat([algorithm.policy(part).dist.entropy() for part in parts])
        if learnt.ndim == 1:
            torch.testing.assert_close(learnt.sort().values, torch.cat(played).sort().values)
        assert len(learnt) == 14 and len(parts) > 1
        before = algorithm.policy.actor.cell.weight_hh.clone()
        algorithm.update(collector.buffer, 5, 2)
    assert not torch.equal(before, algorithm.policy.actor.cell.weight_hh)


@pytest.mark.parametrize(
    ("make", "cls", "collector", "keywords"),
    [
        (cases.wait_first, PPO, BatchedCollector, {}),
        (cases.no_roles, PPO, Collector, {"recompute_advantage": True, "return_scaling": True}),
        (cases.rows, A2C, Collector, {}),
        (cases.per_item, PPO, BatchedCollector, {}),
        (cases.per_item, A2C, BatchedCollector, {}),
        (dependent.within_items, PPO, BatchedCollector, {}),
    ],
)
def test_an_update_sees_the_memory_of_play(make, cls, collector, keywords):
    envs = envs_of(make, **make(6).keywords, normalize=True)
    assert_learns_from_what_it_played(
        algorithm_for(envs, cls, memory=8, memory_steps=3, **keywords), envs, collector
    )


def test_each_episode_begins_without_memory():
    envs = envs_of(cases.no_roles)
    for cls in Collector, BatchedCollector:
        cls(algorithm_for(envs, memory=8), envs, buffer := VectorReplayBuffer(24, 2)).collect(
            24, reset_before_collect=True
        )
        assert (~buffer.policy.memory.any(1)).tolist() == [step % 5 == 0 for step in range(12)] * 2


def test_each_seat_of_a_game_has_its_own_memory():
    games = tianshou_ext.use_spaces(PlayersVectorEnv.make("TicTacToe-v1", 2, 0))
    collector = BatchedCollector(
        ppo := algorithm_for(games, memory=8), games, VectorReplayBuffer(200, len(games))
    )
    with policy_within_training_step(ppo.policy):
        collector.collect(n_step=60, reset_before_collect=True)
        batch, rows = collector.buffer.sample(0)
        before = collector.buffer.prev(rows)
        expected = collector.buffer.policy.hidden_state.hidden[before].numpy() * (before != rows)[:, None]
        np.testing.assert_array_equal(batch.policy.memory, expected)
        assert np.isfinite(ppo.update(collector.buffer, 16, 1).loss.mean)
    collector.close()


class Served:
    """Is the manual's way to serve such a policy."""

    def __init__(self, policy, bridge):
        self.policy, self.bridge = policy, bridge

    def reset(self):
        self.state = self.action = None

    def __call__(self, obs, info, reward):
        previous = None if reward is None else (self.action, reward)
        result = self.policy(
            Batch(obs=self.bridge.observe([obs], infos=[info], previous=[previous]), info={}), self.state
        )
        self.state, (self.action,) = result.state, self.bridge.act(self.policy.map_action(result.act))
        return self.action


def test_it_is_saved_served_and_exported_with_masks_and_its_previous_step(tmp_path):
    config, keywords = CASES["a list for a list"]
    envs = tianshou_ext.use_spaces(
        DummyVectorEnv([lambda: Counter(config)] * 2), **keywords, previous=True, normalize=True
    )
    ppo = algorithm_for(envs, memory=8, policy_kwargs={"deterministic_eval": True})
    assert_learns_from_what_it_played(ppo, envs)
    torch.save(ppo, file := io.BytesIO())
    tianshou_ext.export_policy(ppo, tmp_path)
    exported = ExportedPolicy(tmp_path, action_mask=keywords["action_mask"])
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for n in (6, 12):
        assert play(exported, config | {"n": n}) == play(Served(twin.policy, envs.bridge), config | {"n": n})
    larger = tianshou_ext.use_spaces(DummyVectorEnv([lambda: Counter(config | {"n": 12})] * 2), like=envs)
    assert_learns_from_what_it_played(twin, larger)


def test_it_remembers_a_cue():
    assert score("Tianshou", seed=0, steps=6144, delay=3) > 0.95


def test_mistakes_are_named():
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Cue]))
    with pytest.raises(SpaceError, match="memory is for PPO and A2C"):
        tianshou_ext.make_algorithm(DQN, envs, memory=8)
    with pytest.raises(SpaceError, match="memory must be a whole number of at least 1, found True"):
        tianshou_ext.make_algorithm(PPO, envs, memory=True)
    ppo = tianshou_ext.make_algorithm(PPO, envs, memory=8)
    (collector := BatchedCollector(ppo, envs)).collect(8, random=True, reset_before_collect=True)
    with policy_within_training_step(ppo.policy), pytest.raises(ValueError, match="played itself"):
        ppo.update(collector.buffer, 4, 1)
