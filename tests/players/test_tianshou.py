"""Games in Tianshou."""

import copy
import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges import ExportedPolicy, Snapshots, SpaceError, play_match
from rl_bridges.nests import map_arrays
from tests.players.cases import CASES, recorded
from tests.players.games import MAX_LEN, AtOnce, InTurns, Signal
from tests.players.oracle import fingerprint, raw_observation
from tianshou_ext import (
    BatchedCollector,
    EnvPoolVectorEnv,
    PlayersVectorEnv,
    PrioritizedVectorReplayBuffer,
    VectorReplayBuffer,
    export_policy,
    make_algorithm,
    use_spaces,
)
from tianshou_ext._columns import from_batch
from tianshou_ext.spaces.keys import with_own_keys

SMALL = {"encoder_kwargs": {"hidden_sizes": [16], "width": 8}}


def built(
    env, cls=PPO, size=4096, spaces=None, algorithm=None, num_envs=3, buffer=VectorReplayBuffer, **players
):
    torch.manual_seed(0)
    np.random.seed(0)
    envs = use_spaces(
        PlayersVectorEnv.make(env, num_envs, 0, **players), **{"max_len": MAX_LEN} | (spaces or {})
    )
    algorithm = make_algorithm(cls, envs, **SMALL | (algorithm or {}))
    collector = BatchedCollector(algorithm, envs, buffer(size, len(envs)))
    collector.reset()
    return envs, algorithm, collector


def by_group(collector):
    buffers, bridges = collector.buffer, collector.env.bridges
    policies = getattr(collector.policy, "groups", dict.fromkeys(bridges, collector.policy))
    return [
        (name, bridges[name], policies[name], buffers[name] if len(bridges) > 1 else buffers)
        for name in bridges
    ]


def finished_episodes(collector, running):
    """Reads the buffers. `running` has the steps of unfinished episodes from earlier calls."""
    for name, bridge, policy, buffer in by_group(collector):
        rows = buffer.sample(0)[0] if len(buffer) else ()
        for row in (rows[[index]] for index in range(len(rows))):
            encoded = (from_batch(with_own_keys(obs, bridge.spec.codec)) for obs in (row.obs, row.obs_next))
            seen = [raw_observation(bridge.spec, map_arrays(lambda array: array[0], one)) for one in encoded]
            steps = running.setdefault((name, row.info.env_id[0]), [])
            assert not steps or repr(steps[-1][1]) == repr(seen[0])
            steps.append((*seen, bridge.act(policy.map_action(row.act))[0], row.rew[0]))
            if row.done[0]:
                observations, following, actions, rewards = zip(*steps, strict=True)
                ends = row.terminated[0], row.truncated[0]
                yield (
                    fingerprint(
                        bridge.spec.raw_codec.space, [*observations, following[-1]], actions, rewards, *ends
                    ),
                    sum(rewards),
                )
                steps.clear()


@pytest.mark.parametrize("name", CASES)
def test_each_seats_steps_are_those_of_a_replay_across_collects(name, monkeypatch):
    env, options, recorder = recorded(name, monkeypatch)
    envs, _, collector = built(env, size=12, **options)
    recorder.forget_finished()
    found, running = Counter(), {}
    for number in range(24):
        stats = collector.collect(n_step=12, random=number == 5)
        assert len(collector.buffer) == stats.n_collected_steps >= 12
        episodes = list(finished_episodes(collector, running))
        assert sorted(stats.returns) == pytest.approx(sorted(total for _, total in episodes))
        found.update(episode for episode, _ in episodes)
        collector.reset_buffer(keep_statistics=True)
    assert found == recorder.episodes() and found.total() > 5
    envs.close()


def test_each_move_of_a_lost_game_has_the_target_minus_one():
    _, algorithm, collector = built(tictactoe_v3.env, algorithm={"gamma": 1.0, "gae_lambda": 1.0})
    stats, buffer = collector.collect(n_episode=20), collector.buffer
    batch, indices = buffer.sample(0)
    targets = algorithm._preprocess_batch(batch, buffer, indices).returns.numpy()
    assert targets == pytest.approx(
        np.repeat(batch.rew[batch.done], np.diff(np.flatnonzero(batch.done), prepend=-1)), abs=1e-5
    )
    assert len(stats.returns) == 40 and stats.returns.sum() == 0 and -1 in stats.returns


def test_dqn_explores_and_sees_its_losses():
    buffer = partial(PrioritizedVectorReplayBuffer, alpha=0.6, beta=0.4)
    _, algorithm, collector = built(
        "TicTacToe-v1", DQN, buffer=buffer, algorithm={"policy_kwargs": {"eps_training": 1.0}}
    )
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=600)
        algorithm.update(collector.buffer, 32)
    steps = collector.buffer.sample(0)[0]
    assert len(set(steps.act[steps.obs.mask.all(1)])) == 9
    assert (steps.rew == -1).sum() == (steps.rew == 1).sum() > 20


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_tianshous_trainer_teaches_each_group_its_own_task(cls):
    env, keywords = partial(Signal, mixed=True), {"optim": AdamOptimizerFactory(lr=0.02)}
    keywords |= {"policy_kwargs": {"deterministic_eval": True}} if cls is PPO else {}
    envs, algorithm, collector = built(env, cls, 256, algorithm=keywords, num_envs=16)
    test_envs = use_spaces(PlayersVectorEnv.make(env, 4, 9), like=envs)
    own = (
        {"update_step_num_repetitions": 4}
        if cls is PPO
        else {"update_step_num_gradient_steps_per_sample": 0.04}
    )
    params = (OnPolicyTrainerParams if cls is PPO else OffPolicyTrainerParams)(
        training_collector=collector,
        test_collector=BatchedCollector(algorithm, test_envs),
        max_epochs=1,
        epoch_num_steps=2048,
        collection_step_num_env_steps=256,
        test_step_num_episodes=30,
        show_progress=False,
        **own,
    )
    assert algorithm.run_training(params).best_reward == 1
    _, fresh, _ = built(env, cls, algorithm=keywords)
    fresh.load_state_dict(copy.deepcopy(algorithm.state_dict()))
    assert (
        BatchedCollector(fresh, test_envs).collect(n_episode=9, reset_before_collect=True).returns.tolist()
        == [1] * 18
    )
    with pytest.raises(TypeError, match=r"collector\.buffer"):
        algorithm.update(VectorReplayBuffer(8, 1), 4)


def test_a_box_action_is_the_same_in_the_game_and_from_the_export(tmp_path):
    played = []

    class Noting(AtOnce):
        def step(self, actions):
            played.extend((self.observe(one), action) for one, action in actions.items() if one == "child")
            return super().step(actions)

    env = partial(Noting, mixed=True)
    _, algorithm, collector = built(env, SAC, opponents={"adult": "random"})
    collector.collect(n_step=20)
    export_policy(algorithm, tmp_path)
    observations, actions = zip(*played, strict=True)
    assert np.ravel(ExportedPolicy(tmp_path).batch(observations)) == pytest.approx(
        np.ravel(actions), abs=1e-4
    )
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=60)
    assert np.std([action for _, action in played[-40:]]) > 5 * np.std(actions)


def test_a_snapshot_keeps_its_weights_and_statistics():
    envs, algorithm, collector = built(InTurns, spaces={"normalize": True}, opponents=Snapshots(100, 2))
    (pool,) = envs.venv.table.seating.pools.values()
    collector.collect(n_step=160)
    snapshot, probe = pool.players[-1].policy["adult"], InTurns()
    probe.reset(0)

    def logits(policy, bridge):
        return policy(
            Batch(obs=bridge.observe([probe.observe("child")], infos=[probe.info("child")]), info={})
        ).logits

    before = logits(snapshot._policy, snapshot._bridge)
    with policy_within_training_step(algorithm.policy):
        algorithm.update(collector.buffer, 32, 2)
        stats = collector.collect(n_step=300)
    assert torch.equal(before, logits(snapshot._policy, snapshot._bridge))
    assert not torch.equal(before, logits(algorithm.policy, envs.bridge))
    assert len(pool.players) == 2 and snapshot not in [player.policy["adult"] for player in pool.players]
    assert stats.versus == {"snapshots": {"wins": stats.wins, "draws": stats.draws, "losses": stats.losses}}


def test_a_test_counts_the_first_games_to_begin():
    _, _, collector = built("TicTacToe-v1", num_envs=16, opponents="random")
    for games in (5, 40):
        stats = collector.collect(n_episode=games)
        assert Counter(stats.returns) == +Counter({1: stats.wins, 0: stats.draws, -1: stats.losses})
        assert len(stats.returns) == games


@pytest.mark.parametrize("env", [AtOnce, "KuhnPoker-v1"])
def test_only_the_critic_reads_the_state(env):
    envs, algorithm, collector = built(env, critic_state=True)
    collector.collect(n_step=30)
    obs, spec = collector.buffer.sample(0)[0].obs, envs.bridge.spec
    size, blind = spec.codec.flat_space.shape[0], copy.deepcopy(obs)
    blind.obs[:, size:] = 0
    assert torch.equal(algorithm.policy.actor(obs)[0], algorithm.policy.actor(blind)[0])
    assert (algorithm.critic(obs) != algorithm.critic(blind)).all()
    for own, (_, mine, theirs) in map(
        spec.for_critic.codec.unflatten, obs.obs if isinstance(env, str) else ()
    ):
        assert np.array_equal(mine, own["observations"]) and (mine[:3] != theirs[:3]).any()
    with pytest.raises(SpaceError, match="PPO and A2C"):
        make_algorithm(DQN, envs)


@pytest.mark.parametrize("max_len", [MAX_LEN, None])
def test_the_life_cycle_of_a_game(max_len, tmp_path):
    """Normalisation, a state, openings, subprocesses, a restore, a pickle and an export, all together."""
    keywords = {
        "spaces": {"normalize": True, "max_len": max_len},
        "critic_state": True,
        "openings": 2,
        "processes": 1,
    }
    keywords["algorithm"] = {"policy_kwargs": {"deterministic_eval": True}}
    envs, algorithm, collector = built(InTurns, opponents=["self", "snapshots", "random"], **keywords)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=200)
        algorithm.update(collector.buffer, 64, 2)
    restored_envs, restored, _ = built(InTurns, **keywords)
    restored.load_state_dict(algorithm.state_dict())
    export_policy(restored, tmp_path)
    exported, compared = ExportedPolicy(tmp_path), []

    def both(obs, info):
        chosen = algorithm.policy(Batch(obs=envs.bridge.observe([obs], infos=[info]), info={})).act
        compared.append(envs.bridge.act(chosen)[0] == exported(obs, info))
        return exported(obs, info)

    play_match(InTurns, [both, exported, "random"], 12)
    assert len(compared) > 15 and all(compared)
    twin = pickle.loads(pickle.dumps(collector))
    assert twin.collect(n_step=20).n_collected_steps >= 20
    against = built(InTurns, opponents=exported)[2].collect(n_episode=6)
    assert sum(against.versus["ExportedPolicy"].values()) == 6
    for one in (envs, restored_envs, twin):
        one.close()


def test_after_an_envs_error_the_collector_works_again():
    class Flaky(AtOnce):
        failures = 1

        def step(self, actions):
            if self.time == 2 and Flaky.failures:
                Flaky.failures -= 1
                raise OSError("lost the connection")
            return super().step(actions)

    _, _, collector = built(Flaky)
    with pytest.raises(OSError, match="connection"):
        collector.collect(n_step=100)
    collector.collect(n_step=100)
    steps = collector.buffer.sample(0)[0]
    goes_on = ~steps.done[:-1] & (np.diff(steps.info.env_id) == 0)
    assert np.array_equal(steps.obs_next.obs[:-1][goes_on], steps.obs.obs[1:][goes_on])


def test_other_ways_name_the_right_one():
    with pytest.raises(TypeError, match=r"PlayersVectorEnv\.make"):
        use_spaces(DummyVectorEnv([lambda: PettingZooEnv(tictactoe_v3.env())]))
    raw = EnvPoolVectorEnv.make("TicTacToe-v1", 4)
    algorithm = make_algorithm(PPO, envs := use_spaces(raw), **SMALL)
    with pytest.raises(TypeError, match="use_spaces"):
        BatchedCollector(algorithm, raw)
    with pytest.raises(ValueError, match=r"makes 8.*len\(envs\)"):
        BatchedCollector(algorithm, envs, VectorReplayBuffer(64, 4))
    with pytest.raises(TypeError, match="BatchedCollector"):
        Collector(algorithm, envs).reset()
