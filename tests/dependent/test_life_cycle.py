"""Dependent choices, edges, cut tables, a mask from a function and memory go through a run together."""

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, evaluate
from tests.dependent.dispatch import KEYWORDS, Dispatch
from tests.export.support import SMALL, shaken
from tests.memory.test_recurrent import Served
from tests.packed.support import config_for
from tests.rllib_ext.spaces.support import built


def earned_by(policy):
    env, rewards = Dispatch(), [None]
    (obs, info), is_over = env.reset(), False
    policy.reset()
    while not is_over:
        obs, reward, is_over, _, info = env.step(policy(obs, info, rewards[-1]))
        rewards.append(reward)
    return pytest.approx(sum(rewards[1:]), abs=1e-2)


def assert_served_alike(live, folder, earned):
    exported = ExportedPolicy(folder, action_mask=KEYWORDS["action_mask"])
    for policy in live, exported:
        assert earned == earned_by(policy)
        assert evaluate(policy, Dispatch, 2).mean == pytest.approx(earned, abs=1e-2)
        assert len(set(evaluate(policy, Dispatch, 2, best_of=2).returns)) == 2  # the env checks each sample
        policy.reset()
    (obs, info) = (env := Dispatch()).reset()
    ours, theirs = (policy.scores(obs, info) for policy in (live, exported))
    assert ours.value == pytest.approx(theirs.value, abs=1e-4)
    for part, axis in ("job", 1), ("machine", 0):
        assert ours.probabilities[part] == pytest.approx(theirs.probabilities[part], abs=1e-4)
        assert list(ours.probabilities[part] > 0) == list(env.fits.any(axis))


@pytest.mark.timeout(600)  # this network takes a minute to export
@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("runners", "layout", "remembers"), [(1, "flat", True), (0, "packed", False)])
def test_in_rllib(runners, layout, remembers, tmp_path):
    def config():
        own = config_for(PPOConfig, None, use_lstm=remembers, lstm_cell_size=4, max_seq_len=4)
        own.env, own.env_config = Dispatch, {}
        own.env_runners(num_env_runners=runners).training(lr=0.02)
        own.evaluation(evaluation_interval=1, evaluation_duration=2, evaluation_config={"explore": False})
        return rllib_ext.use_batching(
            rllib_ext.use_spaces(own, **KEYWORDS, layout=layout, previous=remembers)
        )

    with built(config()) as algorithm:
        algorithm.train()
        evaluated = algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"]
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    rllib_ext.export_policy(checkpoint, tmp_path / "policy")
    assert_served_alike(rllib_ext.load_policy(checkpoint), tmp_path / "policy", evaluated)
    with built(config()) as algorithm:
        algorithm.restore_from_path(checkpoint)
        assert evaluated == earned_by(rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path / "again"))))
        assert algorithm.train()["training_iteration"] == 3


@pytest.mark.parametrize(
    ("cls", "layout", "memory"), [(SubprocVectorEnv, "padded", None), (DummyVectorEnv, "packed", 4)]
)
def test_in_tianshou(cls, layout, memory, tmp_path):
    def made():
        envs = tianshou_ext.use_spaces(cls([Dispatch] * 2), **KEYWORDS, layout=layout, previous=bool(memory))
        keywords = {"encoder_kwargs": SMALL, "policy_kwargs": {"deterministic_eval": True}, "memory": memory}
        return envs, tianshou_ext.make_algorithm(PPO, envs, **keywords)

    envs, ppo = made()
    collector = tianshou_ext.BatchedCollector(shaken(ppo), envs, tianshou_ext.VectorReplayBuffer(16, 2))
    sizes = {"epoch_num_steps": 32, "collection_step_num_env_steps": 16, "batch_size": 8, "max_epochs": 1}
    ppo.run_training(OnPolicyTrainerParams(training_collector=collector, show_progress=False, **sizes))
    tester = tianshou_ext.BatchedCollector(
        ppo, tianshou_ext.use_spaces(DummyVectorEnv([Dispatch]), like=envs)
    )
    (tested,) = tester.collect(n_episode=1, reset_before_collect=True).returns
    checkpoint = tianshou_ext.save_checkpoint(ppo, tmp_path / "checkpoint")
    tianshou_ext.export_policy(ppo, tmp_path / "policy")
    assert_served_alike(tianshou_ext.load_policy(checkpoint), tmp_path / "policy", tested)
    fresh, loaded = made()
    tianshou_ext.load_checkpoint(loaded, checkpoint)
    assert tested == earned_by(Served(loaded.policy, fresh.bridge))
    for one in envs, fresh:
        one.close()
