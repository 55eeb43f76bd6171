"""A checkpoint of Tianshou's serves, and trains on as if nothing had happened."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from mpe2 import simple_adversary_v3
from tianshou.algorithm import DQN, PPO, TD3
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

from examples.forage import Forage
from rl_bridges import play_match
from tests.export.support import SMALL, tianshou_actions
from tianshou_ext import (
    BatchedCollector,
    PlayersVectorEnv,
    VectorReplayBuffer,
    load_checkpoint,
    load_policy,
    make_algorithm,
    save_checkpoint,
    use_spaces,
)


def made(**sizes):
    envs = use_spaces(DummyVectorEnv([Forage] * 2), normalize=True)
    return envs, make_algorithm(DQN, envs, encoder_kwargs=SMALL | sizes, target_update_freq=0)


def updated(dqn, buffer):
    with policy_within_training_step(dqn.policy):
        dqn.update(buffer, 16)
    return torch.cat([one.flatten() for one in dqn.policy.parameters()])


def test_the_policy_the_optimiser_the_statistics_and_the_buffer_come_back(tmp_path):
    (envs, dqn), buffer = made(), VectorReplayBuffer(100, 2)
    BatchedCollector(dqn, envs, buffer).collect(n_step=60, reset_before_collect=True)
    updated(dqn, buffer)
    assert save_checkpoint(dqn, tmp_path, buffer=buffer) == tmp_path
    observations = [Forage().reset(seed=seed)[0] for seed in range(20)]
    expected = tianshou_actions(dqn.policy, envs.bridge, observations)
    assert load_policy(tmp_path).batch(observations) == expected

    fresh_envs, fresh = made()
    assert torch.equal(updated(fresh, load_checkpoint(fresh, tmp_path)), updated(dqn, buffer))
    assert (fresh_envs.bridge.observe(observations) == envs.bridge.observe(observations)).all()
    assert load_checkpoint(fresh, save_checkpoint(dqn, tmp_path)) is None
    assert [one.name for one in tmp_path.iterdir()] == ["checkpoint.zip"]


@pytest.mark.parametrize(
    ("cls", "task", "keywords"), [(DQN, "CartPole-v1", {"target_update_freq": 3}), (TD3, "Pendulum-v1", {})]
)
def test_a_target_network_and_a_delayed_actor_keep_their_pace(cls, task, keywords, tmp_path):
    envs = use_spaces(DummyVectorEnv([lambda: gym.make(task)]))
    saved, loaded = (make_algorithm(cls, envs, **keywords) for _ in range(2))
    BatchedCollector(saved, envs, buffer := VectorReplayBuffer(30, 1)).collect(30, reset_before_collect=True)
    updated(saved, buffer)
    copied = load_checkpoint(loaded, save_checkpoint(saved, tmp_path, buffer=buffer))
    for _ in range(4):
        for algorithm, own in (saved, buffer), (loaded, copied):
            torch.manual_seed(0)
            updated(algorithm, own)
        assert all(map(torch.equal, loaded.parameters(), saved.parameters()))


def test_a_hand_built_algorithm_keeps_its_return_scaler_and_its_schedule(tmp_path):
    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")])

    def built():
        policy = DiscreteActorPolicy(
            actor=Net(state_shape=4, action_shape=2), action_space=envs.action_space[0]
        )
        critic = DiscreteCritic(preprocess_net=Net(state_shape=4, hidden_sizes=[4]))
        optim = AdamOptimizerFactory(lr=0.4).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, 4, 1))
        return PPO(policy=policy, critic=critic, optim=optim, return_scaling=True)

    saved, loaded = built(), built()
    BatchedCollector(saved, envs, buffer := VectorReplayBuffer(30, 1)).collect(30, reset_before_collect=True)
    with policy_within_training_step(saved.policy), policy_within_training_step(loaded.policy):
        saved.update(buffer, 30, 1)
        load_checkpoint(loaded, save_checkpoint(saved, tmp_path, envs=envs))
        assert loaded.ret_rms.var == pytest.approx(saved.ret_rms.var) and loaded.ret_rms.count == 30
        loaded.update(buffer, 30, 1)
    assert loaded.lr_schedulers[0].get_last_lr() == [0.2]


def test_another_network_is_refused_and_keeps_its_weights(tmp_path):
    save_checkpoint(made()[1], tmp_path)
    _, other = made(hidden_sizes=[17])
    before = [one.clone() for one in other.parameters()]
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_checkpoint(other, tmp_path)
    assert all(map(torch.equal, before, other.parameters()))


def test_a_hand_built_algorithm_on_plain_envs(tmp_path):
    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")])
    policy = DiscreteActorPolicy(
        actor=Net(state_shape=4, action_shape=2),
        dist_fn=lambda logits: torch.distributions.Categorical(logits=3 * logits),
        action_space=envs.action_space[0],
    )
    critic = DiscreteCritic(preprocess_net=Net(state_shape=4, hidden_sizes=[4]))
    ppo, obs = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory()), np.float32([1, 2, 0.1, 4])
    with pytest.raises(ValueError, match="Pass envs="):
        save_checkpoint(ppo, tmp_path)
    probabilities, value = load_policy(save_checkpoint(ppo, tmp_path, envs=envs)).scores(obs)
    with torch.no_grad():
        np.testing.assert_allclose(probabilities, (3 * policy.actor(obs[None])[0][0]).softmax(0), rtol=1e-5)
        assert value == pytest.approx(critic(obs[None]).item())


def test_each_group_of_a_game_is_served(tmp_path):
    envs = use_spaces(PlayersVectorEnv.make(simple_adversary_v3.parallel_env, 1))
    save_checkpoint(ppo := make_algorithm(PPO, envs, encoder_kwargs=SMALL), tmp_path)
    with pytest.raises(ValueError, match=r"Pass group, one of \['adversary', 'agent'\]"):
        load_policy(tmp_path)
    players = {name: load_policy(tmp_path, name) for name in ppo.groups}
    assert play_match(simple_adversary_v3.parallel_env, players, 2).returns.shape == (2, 2)
    load_checkpoint(fresh := make_algorithm(PPO, envs, encoder_kwargs=SMALL), tmp_path)
    assert all(map(torch.equal, fresh.parameters(), ppo.parameters()))


def test_a_failed_save_and_a_foreign_file_lose_nothing(tmp_path):
    _, dqn = made()
    whole = (file := save_checkpoint(dqn, tmp_path) / "checkpoint.zip").read_bytes()
    with pytest.raises(TypeError, match="pickle"):
        save_checkpoint(dqn, tmp_path, buffer=(one for one in ()))
    assert file.read_bytes() == whole and list(tmp_path.iterdir()) == [file]
    file.write_bytes(whole[:1000])
    with pytest.raises(ValueError, match="damaged"):
        load_policy(tmp_path)
    with pytest.raises(FileExistsError):
        save_checkpoint(dqn, tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder from save_checkpoint"):
        load_policy(tmp_path / "nothing")
