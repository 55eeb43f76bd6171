"""A served policy takes what the env gives, and gives what the env takes."""

import envpool
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rl_bridges import SpaceError, validate
from rllib_ext import (
    FlattenObservations,
    ValidateObservations,
    export_policy,
    load_policy,
    use_envpool,
    use_spaces,
)
from tests.rllib_ext.spaces.support import LISTS, built, keyed, observation_for, small
from tests.rllib_ext.spaces.test_config import run_script
from tests.rllib_ext.test_life_cycle import record_inputs
from tests.spaces.catalogue import MAX_LEN

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("ignore:.*precision lowered")]
OBSERVATIONS = [observation_for(keyed(LISTS), key) for key in range(60)]


def saved(config, folder, iterations=0):
    with built(config) as algorithm:
        for _ in range(iterations):
            algorithm.train()
        return algorithm.save_to_path(str(folder))


@pytest.mark.parametrize(
    ("task", "with_spaces"),
    [
        ("CarRacing-v3", True),
        ("Pong-v5", True),
        ("Pong-v5", False),
        ("Pendulum-v1", False),
        ("Cleaner-v0", True),
    ],
)
def test_a_raw_pool_plays_as_the_runners_pool_did(task, with_spaces, tmp_path):
    config = use_envpool(small(), task, num_envs=1)
    if task in ("CarRacing-v3", "Pong-v5"):
        config.rl_module(model_config={"conv_filters": [[2, 8, 8]]})
    with built(use_spaces(config) if with_spaces else config) as algorithm:
        runner = algorithm.env_runner
        runner.sample(num_timesteps=0)
        pool, sent, trained_on = runner.env.unwrapped.pool, [], record_inputs(runner.module)
        step = pool.step
        pool.step = lambda actions: sent.append(actions[0]) or step(actions)
        runner.sample(num_timesteps=3, explore=False)
        raw = envpool.make_gymnasium(task, num_envs=1, seed=runner.env.unwrapped.seeds[0])
        algorithm.save_to_path(str(tmp_path))
    policy, batch = load_policy(tmp_path), raw.reset()[0]
    inputs = record_inputs(policy.module)
    for expected in sent:
        action = policy(
            {key: rows[0] for key, rows in batch.items()} if isinstance(batch, dict) else batch[0]
        )
        assert action in raw.action_space
        np.testing.assert_allclose(action, expected, atol=1e-6)
        batch = raw.step(expected[None])[0]
    if task in ("CarRacing-v3", "Pong-v5"):  # in training, frames stay bytes until the encoder divides them
        trained_on = [(name, frames / np.float32(255)) for name, frames in trained_on]
    np.testing.assert_equal([batch for _, batch in inputs], [batch for _, batch in trained_on])


def test_actions_lie_inside_the_space_in_training_and_when_served(tmp_path):
    actions = Dict(
        turn=Discrete(3, start=-1),
        more=Tuple([Box(10, 20, ()), MultiDiscrete([2, 2], start=[5, -9]), Box(0, np.inf, (2,))]),
    )
    with built(use_spaces(small(actions=actions), max_len=MAX_LEN)) as algorithm:
        algorithm.train()
        received = algorithm.env_runner.env.unwrapped.envs[0].unwrapped.received
        algorithm.save_to_path(str(tmp_path))
    for chosen in (received, load_policy(tmp_path, explore=True).batch(OBSERVATIONS)):
        for action in chosen:
            validate(actions, action)
        assert {action["turn"] for action in chosen} == {-1, 0, 1}


def test_a_policy_that_was_trained_without_the_start_acts_as_it_did_or_raises(tmp_path):
    config = small(body=Discrete(2), actions=Discrete(3, start=-1))
    saved(config.env_runners(env_to_module_connector=lambda *_: FlattenObservations()), tmp_path)
    policy, observation = load_policy(tmp_path), {"body": 0, "key": 0.5}
    bias = policy.module.pi.net.mlp[-1].bias.data
    bias[1] = 100
    assert policy(observation) == 1
    bias[2] = 200
    with pytest.raises(SpaceError, match=r"expected bounds \[-1, 1\], found 2"):
        policy(observation)
    with pytest.raises(ValueError, match="count from 0"):
        export_policy(tmp_path, tmp_path / "exported")


@pytest.mark.parametrize("runners", [0, 1])
def test_dqn_explores_with_the_epsilon_that_it_had_reached(runners, tmp_path):
    config = DQNConfig().training(epsilon=[(0, 1.0), (4, 0.0)], num_steps_sampled_before_learning_starts=99)
    config = small(config, actions=Discrete(9)).env_runners(
        num_env_runners=runners, rollout_fragment_length=8
    )
    config.env_runners(create_local_env_runner=not runners)
    saved(use_spaces(config, max_len=MAX_LEN), tmp_path, iterations=1)
    assert load_policy(tmp_path, explore=True).batch(OBSERVATIONS) == load_policy(tmp_path).batch(
        OBSERVATIONS
    )


class Mirror(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda action, *_: 1 - action)
        return batch


def test_a_module_to_env_connector_is_never_dropped(tmp_path):
    config = small().env_runners(module_to_env_connector=lambda env, spaces: Mirror())
    with pytest.raises(ValueError, match=r"behind other connectors \(\['Mirror'\]\)"):
        load_policy(saved(use_spaces(config, max_len=MAX_LEN), tmp_path))


def test_hand_placed_connectors_run_before_normalisation_and_when_served(tmp_path):
    config = small(body=Box(100, 200, (2,), np.int16)).env_runners(
        env_to_module_connector=lambda env, spaces, device: [ValidateObservations(), FlattenObservations()]
    )
    policy = load_policy(saved(use_spaces(config, layout="padded", normalize=True), tmp_path, iterations=1))
    inputs = record_inputs(policy.module)
    policy({"body": np.int16([150, 150]), "key": 0.2})
    assert np.abs(inputs[0][1]).max() < 1
    with pytest.raises(SpaceError, match="expected bounds"):
        policy({"body": np.int16([150, 250]), "key": 0.2})


def test_serving_needs_neither_the_envs_module_nor_a_callbacks(tmp_path, monkeypatch):
    (modules := tmp_path / "modules").mkdir()
    (modules / "private_env.py").write_text(
        "from tests.rllib_ext.spaces.support import KeyedEnv\n"
        "class Private(KeyedEnv): pass\n"
        "def greet(**_): pass\n"
    )
    monkeypatch.syspath_prepend(modules)
    private = __import__("private_env")
    config = small(env=private.Private, actions=MultiDiscrete([3, 3])).callbacks(on_sample_end=private.greet)
    checkpoint = saved(use_spaces(config, max_len=MAX_LEN, normalize=True), tmp_path / "checkpoint", 1)
    script = (
        "import rllib_ext, tests.rllib_ext.spaces.test_serving as t\n"
        "print(rllib_ext.load_policy('checkpoint').batch(t.OBSERVATIONS))"
    )
    assert str(load_policy(checkpoint).batch(OBSERVATIONS)) in run_script(tmp_path, script)
