"""Each algorithm learns from exact observations."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_bridges import Codec
from rllib_ext import get_codec, load_policy, use_spaces
from tests.rllib_ext.spaces.support import (
    EPISODE_LENGTH,
    LISTS,
    WITH_IMAGE,
    KeyedEnv,
    built,
    keyed,
    keys_of,
    observation_for,
    rows,
    small,
)
from tests.spaces.catalogue import MAX_LEN

pytestmark = pytest.mark.usefixtures("local_ray")
both_layouts = pytest.mark.parametrize("body", [LISTS, WITH_IMAGE], ids=["flat", "padded"])


def item_weights(algorithm):
    weights = algorithm.learner_group.get_weights()["default_policy"]
    return np.concatenate([np.ravel(array) for name, array in weights.items() if ".embed." in name])


def train_until_the_encoder_changes(algorithm):
    before = item_weights(algorithm)
    for _ in range(20):
        algorithm.train()
        if not np.array_equal(after := item_weights(algorithm), before):
            assert np.isfinite(after).all()
            return
    raise AssertionError("the list encoder was never updated")


@pytest.mark.parametrize(("body", "use_lstm"), [(LISTS, False), (WITH_IMAGE, False), (LISTS, True)])
@pytest.mark.parametrize("config_class", [PPOConfig, APPOConfig, IMPALAConfig])
def test_on_policy(config_class, body, use_lstm, spy):
    config = config_class().training(train_batch_size_per_learner=24, minibatch_size=24, num_epochs=1)
    config = small(config, body=body).env_runners(rollout_fragment_length=12).learners(num_learners=0)
    config.rl_module(model_config={"fcnet_hiddens": [16], "use_lstm": use_lstm, "max_seq_len": 4})
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        train_until_the_encoder_changes(algorithm)
        codec = get_codec(algorithm)
    # Sequences are filled up with zeros.
    keys = keys_of([row for row in list(spy.learning) if not use_lstm or row.any()], codec)
    assert set(keys % 100) >= set(range(EPISODE_LENGTH))


@both_layouts
@pytest.mark.parametrize(
    ("config_class", "actions"), [(DQNConfig, Discrete(2)), (SACConfig, Box(-1, 1, (2,)))]
)
def test_off_policy_with_three_step_replay(config_class, actions, body, monkeypatch):
    config = config_class().training(
        n_step=3, gamma=0.5, train_batch_size_per_learner=16, num_steps_sampled_before_learning_starts=24
    )
    config = small(config, body=body, actions=actions).env_runners(rollout_fragment_length=12)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        module, batches = algorithm.learner_group._learner.module["default_policy"], []
        forward = module.forward_train
        monkeypatch.setattr(
            module, "forward_train", lambda batch: batches.append(dict(batch)) or forward(batch)
        )
        train_until_the_encoder_changes(algorithm)
        codec = get_codec(algorithm)
    for batch in batches:
        batch = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.numpy(), batch)
        keys, next_keys = (keys_of(rows(batch[column]), codec) for column in ("obs", "new_obs"))
        assert list(next_keys - keys) == list(batch["n_step"])
        assert 3 in batch["n_step"]
        for key, steps, reward in zip(keys, batch["n_step"], batch["rewards"], strict=True):
            assert reward == sum(0.5**i * ((key + i) % 3) for i in range(steps))


def test_recording_and_then_behaviour_cloning(tmp_path, spy):
    recording = small().offline_data(output=f"local://{tmp_path}", output_max_rows_per_file=4)
    recording.env_runners(batch_mode="complete_episodes")
    with built(use_spaces(recording, max_len=MAX_LEN)) as algorithm:
        algorithm.train()
        codec = get_codec(algorithm)
    recorded = set(keys_of(spy.learning, codec))
    spy.learning.clear()
    cloning = BCConfig().environment(observation_space=keyed(LISTS), action_space=Discrete(2))
    cloning.offline_data(
        input_=[str(tmp_path)],
        input_read_episodes=True,
        input_read_batch_size=4,
        dataset_num_iters_per_learner=2,
        map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
    )
    cloning.training(train_batch_size_per_learner=16)
    with built(use_spaces(cloning, max_len=MAX_LEN)) as algorithm:
        train_until_the_encoder_changes(algorithm)
    assert set(keys_of(spy.learning, codec)) <= recorded


def test_a_catalog_of_the_user_is_kept():
    class Own(PPOCatalog):
        pass

    config = use_spaces(small(), max_len=MAX_LEN).rl_module(rl_module_spec=RLModuleSpec(catalog_class=Own))
    assert type(SingleAgentEnvRunner(config=config).module.catalog) is Own


def test_the_encoder_takes_its_kind_and_sizes():
    config = use_spaces(small(), max_len=MAX_LEN, encoder="attention", encoder_kwargs={"width": 12})
    weights = SingleAgentEnvRunner(config=config).module.state_dict()
    assert {tuple(w.shape) for name, w in weights.items() if name.endswith("positions")} == {(4, 12), (3, 12)}


RESUME = """
import sys
import ray
from ray.rllib.algorithms.algorithm import Algorithm
import rllib_ext
from tests.rllib_ext.spaces.support import *

policy = rllib_ext.load_policy(sys.argv[1])
codec = rllib_ext.get_codec(sys.argv[1])
print("actions", [policy(observation_for(codec.space, key)).item() for key in range(3)])
assert not ray.is_initialized()
ray.init(address="local", num_cpus=1, include_dashboard=False)
algorithm = Algorithm.from_checkpoint(sys.argv[1])
Spy.start()
print("iteration", algorithm.train()["training_iteration"], len(keys_of(Spy.learning, codec)) >= 48)
"""


def test_a_tune_run_resumes_and_serves_in_a_new_process(tmp_path):
    config = use_spaces(small(body=WITH_IMAGE, actions=Box(10, 20, (1,))), max_len=MAX_LEN)
    run = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert result.error is None
    policy, codec = load_policy(result.checkpoint), get_codec(result.checkpoint)
    actions = [policy(observation_for(codec.space, key)).item() for key in range(3)]
    printed = subprocess.check_output([sys.executable, "-c", RESUME, result.checkpoint.path], text=True)
    assert f"actions {actions}" in printed
    assert "iteration 3 True" in printed


@pytest.mark.parametrize(("use_lstm", "runners"), [(False, 1), (True, 0)])
def test_a_served_policy_acts_as_the_runner_does(tmp_path, use_lstm, runners):
    config = small(actions=Box(10, 20, (2,))).env_runners(num_env_runners=runners)
    config.rl_module(model_config={"fcnet_hiddens": [16], "use_lstm": use_lstm, "max_seq_len": 4})
    with built(use_spaces(config, max_len=MAX_LEN, normalize=not use_lstm)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(tmp_path))

        def play(runner):
            # Statistics stay as they were saved, as they do when serving.
            for piece in runner._env_to_module.connectors[: not use_lstm]:
                piece.frozen = True
            runner.sample(num_episodes=1, explore=False)
            env = runner.env.unwrapped.envs[0].unwrapped
            return env.key - EPISODE_LENGTH, env.received[-EPISODE_LENGTH:]

        ((first_key, actions),) = algorithm.env_runner_group.foreach_env_runner(
            play, local_env_runner=not runners
        )
    policy, env = load_policy(tmp_path), KeyedEnv()
    for _ in range(2):
        policy.reset()
        served = [
            policy(observation_for(env.observation_space, first_key + t)) for t in range(EPISODE_LENGTH)
        ]
        np.testing.assert_allclose(served, actions, rtol=1e-5)
    policy.reset()
    for t in range(EPISODE_LENGTH):
        both = policy.batch([observation_for(env.observation_space, key + t) for key in (100, first_key)])
        np.testing.assert_allclose(both[1], actions[t], rtol=1e-5)
    if use_lstm:
        with pytest.raises(ValueError, match="state of 2 episodes"):
            policy(observation_for(env.observation_space, 0))
    assert get_codec(policy.module.observation_space).flat_space == get_codec(tmp_path).flat_space
    assert get_codec(tmp_path).flat_space == Codec(keyed(LISTS), MAX_LEN).flat_space
    with pytest.raises(ValueError, match="default_policy"):
        get_codec(tmp_path, "other")
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        get_codec(tmp_path / "nothing")
