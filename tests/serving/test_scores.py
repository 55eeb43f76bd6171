"""A served policy's probabilities are those of its samples, and its values are the true ones."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from tianshou.algorithm import DQN, PPO, SAC, TD3
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy
from tests.dependent import cases as dependent
from tests.export.actions import assert_same_scores, assert_samples_follow_the_scores, chosen_with
from tests.export.support import SMALL, served, shaken
from tests.masked import CASES, keywords_for, situations, strict_env
from tests.packed import cases as packed
from tests.packed.support import algorithm_for, envs_of
from tests.rllib_ext.spaces.support import built, small
from tests.spaces.envs import Sampled


@pytest.mark.parametrize("name", CASES)
def test_exactly_the_legal_choices_have_a_chance(name):
    envs = DummyVectorEnv([lambda: strict_env({"case": name, "source": "info"})])
    envs = tianshou_ext.use_spaces(envs, **keywords_for(name, "info"))
    torch.manual_seed(0)
    policy = served(
        shaken(tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL)), explore=True, seed=0
    )
    case = CASES[name]
    for obs, info, legal in zip(*situations(name, 5, "info"), strict=True):
        (action, *_) = assert_samples_follow_the_scores(policy, case.actions, obs, info, count=150)
        found = [
            np.count_nonzero(own) for own, _ in chosen_with(policy.scores(obs, info)[0], action, case.actions)
        ]
        if "joint" in name:
            assert found == [len({pair[side] for pair in legal[0]}) for side in (0, 1)]
        else:
            assert found == list(map(len, legal))


@pytest.mark.parametrize("make", packed.ALL + dependent.ALL, ids=packed.name_of)
def test_samples_follow_the_scores_of_items_and_of_dependent_choices(make):
    policy = served(shaken(algorithm_for(envs_of(make, **make(6).keywords)), 1), explore=True, seed=0)
    for n in (6, 11) if make in packed.ANY_SIZE else (6,):
        for obs, info in zip(*packed.drawn(make(n), 2), strict=True):
            samples = assert_samples_follow_the_scores(policy, make(n).actions, obs, info, count=150)
            assert all(make(n).is_legal(obs, info, one) for one in samples)
            assert list(chosen_with(policy.scores(obs, info)[0], samples[0], make(n).actions))


def test_a_pointer_has_an_entry_for_each_action_and_for_each_further_item():
    policy = served(algorithm_for(envs_of(packed.pointer, 100, **packed.pointer(100).keywords)))
    for items, size in (3, 100), (120, 120):
        (obs,), _ = packed.drawn(packed.listed(items, None, {}, None, least=items), 1)
        probabilities = policy.scores(obs).probabilities
        assert (len(probabilities), np.count_nonzero(probabilities)) == (size, items)


@pytest.mark.usefixtures("local_ray")
def test_rllibs_own_distributions(tmp_path):
    parts = [
        ("z", Discrete(3, start=4)),
        ("m", Box(2, 5, (2,))),
        ("a", Tuple([MultiDiscrete([2, 4]), Discrete(2)])),
    ]
    config = small(env=Sampled, observations=Box(0, 1, (2,)), actions=(space := Dict(parts)))
    with built(rllib_ext.use_spaces(config)) as algorithm:
        algorithm.learner_group.foreach_learner(lambda one: shaken(one.module["default_policy"], 3) and None)
        policy = rllib_ext.load_policy(algorithm.save_to_path(tmp_path), explore=True, seed=0)
    obs = np.float32([0.3, 0.9])
    assert_samples_follow_the_scores(policy, space, obs, count=2000)
    found = policy.scores(obs).probabilities
    assert (len(found["z"]), found["m"], list(map(len, found["a"][0]))) == (3, None, [2, 4])


@pytest.mark.usefixtures("local_ray")
def test_rllibs_ppo_acts_as_its_own_pass_does_without_running_the_critic(tmp_path):
    config = small(env=Sampled, observations=Box(-1, 1, (2,)), actions=Discrete(5))
    with built(config) as algorithm:
        algorithm.learner_group.foreach_learner(lambda one: shaken(one.module["default_policy"], 3) and None)
        policy = rllib_ext.load_policy(algorithm.save_to_path(tmp_path))
    observations, passes = np.random.default_rng(0).uniform(-1, 1, (50, 2)).astype(np.float32), []
    logits = policy.module.forward_inference({"obs": torch.from_numpy(observations)})["action_dist_inputs"]
    policy.module.encoder.critic_encoder.register_forward_hook(lambda *_: passes.append(1))
    actions = [policy(obs) for obs in observations]
    assert (actions, passes) == (logits.argmax(-1).tolist(), []) and len(set(actions)) > 1
    assert np.allclose(
        policy.scores(observations[0]).probabilities, logits[0].softmax(-1).detach(), atol=1e-6
    )
    assert passes == [1]


class Offers(gym.Env):
    """One step earns the level, and the number of the choice. The middle one is illegal."""

    observation_space = Dict(level=Box(0, 1000, (1,)), action_mask=MultiBinary(3))
    action_space = Discrete(3)

    def __init__(self, config=None):
        self.level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.integers(2) * 4
        return self.showing(self.level), {}

    def step(self, action):
        return self.showing(0), float(self.level + action), True, False, {}

    @staticmethod
    def showing(level):
        return {"level": np.float32([900 + level]), "action_mask": np.int8([1, 0, 1])}


def trained_in_tianshou(name, folder):
    torch.manual_seed(0)
    np.random.seed(0)
    (envs := tianshou_ext.use_spaces(DummyVectorEnv([Offers] * 32), normalize=True)).seed(0)
    optim = AdamOptimizerFactory(lr=0.01)
    cls, keywords = {
        "PPO": (PPO, {"optim": optim, "return_scaling": True}),
        "DQN": (DQN, {"optim": optim, "policy_kwargs": {"eps_training": 0.5}}),
        "SAC": (SAC, {"critic_optim": optim, "alpha": 1.0}),
    }[name]
    algorithm = tianshou_ext.make_algorithm(cls, envs, encoder_kwargs={"hidden_sizes": [16]}, **keywords)
    collector = tianshou_ext.BatchedCollector(algorithm, envs, tianshou_ext.VectorReplayBuffer(256, 32))
    sizes = {"epoch_num_steps": 4096, "collection_step_num_env_steps": 256, "max_epochs": 1}
    params = (
        OnPolicyTrainerParams(
            training_collector=collector, show_progress=False, update_step_num_repetitions=3, **sizes
        )
        if name == "PPO"
        else OffPolicyTrainerParams(
            training_collector=collector,
            show_progress=False,
            update_step_num_gradient_steps_per_sample=1 / 16,
            **sizes,
        )
    )
    algorithm.run_training(params)
    tianshou_ext.export_policy(algorithm, folder / "policy")
    return tianshou_ext.load_policy(tianshou_ext.save_checkpoint(algorithm, folder / "checkpoint"))


def trained_in_rllib(name, folder):
    off_policy = {"train_batch_size_per_learner": 64, "num_steps_sampled_before_learning_starts": 256}
    config = {
        "PPO": PPOConfig().training(
            train_batch_size_per_learner=256, minibatch_size=64, num_epochs=3, lr=0.01, vf_clip_param=1e4
        ),
        "DQN": DQNConfig().training(**off_policy, lr=0.01, epsilon=[[0, 1.0], [1000, 0.5]]),
        "SAC": SACConfig().training(**off_policy, critic_lr=0.01),
    }[name]
    config = small(config, Offers).env_runners(num_envs_per_env_runner=32)
    with built(rllib_ext.use_batching(rllib_ext.use_spaces(config, normalize=True))) as algorithm:
        for _ in range(16 if name == "PPO" else 250):
            algorithm.train()
        checkpoint = algorithm.save_to_path(folder / "checkpoint")
    rllib_ext.export_policy(checkpoint, folder / "policy")
    return rllib_ext.load_policy(checkpoint)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
@pytest.mark.parametrize("train", [trained_in_tianshou, trained_in_rllib], ids=["tianshou", "rllib"])
def test_the_values_are_the_true_ones(train, name, tmp_path):
    live, exported = train(name, tmp_path), ExportedPolicy(tmp_path / "policy", explore=True, seed=0)
    for level in 0, 4:
        probabilities, value = scores = live.scores(obs := Offers.showing(level))
        true = level + 2 * probabilities[2] if name == "PPO" else [level, -np.inf, level + 2]
        np.testing.assert_allclose(value, true, atol=0.35)
        assert probabilities[1] == 0 and probabilities.argmax() == live(obs) == 2
        if name == "DQN":
            np.testing.assert_allclose(probabilities, [0.25, 0, 0.75])
        assert_same_scores(exported.scores(obs), scores)
        for policy in exported, live.fresh_copy(seed=0):
            assert_samples_follow_the_scores(policy, Offers.action_space, obs, count=1000)


@pytest.mark.parametrize("cls", [PPO, SAC, TD3])
def test_an_export_samples_a_box_as_training_does_and_repeats_from_its_seed(cls, tmp_path):
    spaces = {"observations": Box(0, 1, (2,)), "actions": Box(0.5, 2, (2,))}
    envs = tianshou_ext.use_spaces(DummyVectorEnv([lambda: Sampled(spaces)] * 50))
    envs.seed(0)
    torch.manual_seed(0)
    algorithm = tianshou_ext.make_algorithm(cls, envs, encoder_kwargs=SMALL)
    tianshou_ext.export_policy(algorithm, tmp_path)
    collector = tianshou_ext.BatchedCollector(algorithm, envs, exploration_noise=True)
    algorithm.policy.is_within_training_step = True
    collector.collect(n_step=4000, reset_before_collect=True)
    batch, _ = collector.buffer.sample(0)
    played, observations = algorithm.policy.map_action(batch.act), list(batch.obs)

    def sampled(seed):
        policy = ExportedPolicy(tmp_path, explore=True, seed=seed)
        return np.array([policy(observations[0]), *policy.batch(observations[1:])])

    for found in sampled(0), served(algorithm, explore=True, seed=0).batch(observations):
        quantiles = [np.quantile(one, [0.1, 0.3, 0.5, 0.7, 0.9], 0) for one in (found, played)]
        np.testing.assert_allclose(*quantiles, atol=0.15 * played.std())
        assert abs(np.corrcoef(np.transpose(found))[0, 1] - np.corrcoef(played.T)[0, 1]) < 0.1
    assert (
        (sampled(1) == sampled(1)).all()
        and (sampled(1) != sampled(2)).any()
        and (sampled(None) != sampled(None)).any()
    )
    assert ExportedPolicy(tmp_path).scores(observations[0]).probabilities is None


def test_scoring_leaves_a_memory_as_it_is_and_reads_it():
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Offers]), previous=True)
    algorithm = shaken(tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL, memory=4), 1)
    policy, obs = served(algorithm), Offers.showing(4)
    first = policy.scores(obs)
    assert_same_scores(policy.scores(obs), first)
    policy(obs)
    assert abs(policy.scores(obs, None, 1.0).value - first.value) > 1e-3
    policy.reset()
    assert_same_scores(policy.scores(obs), first)


def test_greedy_play_is_shipped_without_the_second_model_and_despite_a_critic(tmp_path):
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Offers]))
    ppo, obs = tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL), Offers.showing(0)
    ppo.critic.last.forward = lambda features: features[:, :1] * (1 if features.sum() > 0 else 2)
    with pytest.warns(UserWarning, match="gives no value, because torch cannot"):
        tianshou_ext.export_policy(ppo, tmp_path)
    probabilities, value = ExportedPolicy(tmp_path).scores(obs)
    assert value is None
    (tmp_path / "scores.onnx").unlink()
    assert ExportedPolicy(tmp_path)(obs) == probabilities.argmax()
    with pytest.raises(ValueError, match=r"scores\.onnx is missing"):
        ExportedPolicy(tmp_path, explore=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"explore": True}, "Export it again"),
        ({"seed": 1}, "Pass explore=True"),
        ({"explore": True, "seed": -1}, "seed: expected"),
        ({"explore": "no"}, "explore: expected"),
    ],
)
def test_what_an_export_cannot_honour_is_an_error(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ExportedPolicy("tests/stored/0.2.0/exports/dqn", **keywords)
