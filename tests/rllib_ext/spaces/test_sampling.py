"""Every way to build and run an env delivers exact observations."""

import pickle
import subprocess
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text
from minigrid.core.mission import MissionSpace
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations as StockFlatten
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.spaces.flexdict import FlexDict
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

from rl_bridges import Codec, SpaceError, contains, diff, register_space
from rl_bridges.bridge.spec import spec_of
from rllib_ext import BatchedEnvRunner, get_codec, use_spaces
from tests.rllib_ext.spaces.support import (
    LISTS,
    WITH_IMAGE,
    KeyedEnv,
    RaggedCartPole,
    Spy,
    built,
    check_episodes,
    keyed,
    keys_of,
    small,
)
from tests.spaces.catalogue import MAX_LEN, SPACES
from tests.spaces.envs import SampledEnv
from tests.spaces.oracle import assert_same

gym.register("Keyed-v0", lambda **config: KeyedEnv(config), disable_env_checker=True)


def sample_and_check(config, body=LISTS, runner_class=SingleAgentEnvRunner, steps=30):
    runner = runner_class(config=config)
    try:
        episodes = runner.sample(num_timesteps=steps) + runner.sample(num_timesteps=steps)
        check_episodes(episodes, Codec(keyed(body), MAX_LEN))
        return runner, episodes
    finally:
        runner.stop()


def test_ragged_cartpole_trains_on_remote_runners_behind_the_stock_flatten(local_ray, spy):
    config = small(env=RaggedCartPole).callbacks(on_environment_created=Spy.start)
    config.env_runners(
        num_env_runners=2,
        num_envs_per_env_runner=2,
        env_to_module_connector=lambda env, spaces, device: StockFlatten(),
    )
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        result = algorithm.train()
        codec = get_codec(algorithm)
        remote = algorithm.env_runner_group.foreach_env_runner(lambda _: Spy.acting, local_env_runner=False)
    assert result["evaluation"]["env_runners"]["episode_return_mean"] > 0
    for seen in (*remote, spy.acting, spy.learning):
        decoded = [codec.unflatten(row) for row in seen]
        assert len({len(value["sequence"]) for value in decoded}) > 2
        for value in decoded:
            state = np.concatenate([[value["cart"]["x"]], *value["rates"]])
            assert_same(value, RaggedCartPole.observation(state))


@pytest.mark.parametrize(("count", "mode"), [(1, "sync"), (3, "sync"), (2, "async")])
@pytest.mark.parametrize("env", [KeyedEnv, "keyed by tune", "Keyed-v0"])
def test_any_env_under_any_vectorisation(local_ray, env, count, mode):
    tune.register_env("keyed by tune", KeyedEnv)
    config = small(env=env).env_runners(num_envs_per_env_runner=count, gym_env_vectorize_mode=mode)
    sample_and_check(use_spaces(config, max_len=MAX_LEN))


@pytest.mark.parametrize("runner_class", [SingleAgentEnvRunner, BatchedEnvRunner])
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_every_space_of_the_catalogue_at_once(layout, runner_class):
    body = Dict(SPACES)
    config = small(body=body).env_runners(num_envs_per_env_runner=2)
    config = use_spaces(config, max_len=MAX_LEN, layout=layout, validate=True)
    _, episodes = sample_and_check(config, body, runner_class, steps=8)
    assert type(episodes[0]).from_state(episodes[0].get_state()).id_ == episodes[0].id_


def test_a_restarted_env_is_encoded_too():
    config = small(fails_after=25).fault_tolerance(restart_failed_sub_environments=True)
    runner, _ = sample_and_check(use_spaces(config, max_len=MAX_LEN), steps=20)
    assert len(runner.env.unwrapped.envs[0].unwrapped.received) < 25


def test_later_calls_undo_nothing():
    calls = []

    class Callbacks(RLlibCallback):
        def on_episode_end(self, **kwargs):
            calls.append("class")

    config = use_spaces(use_spaces(PPOConfig(), max_len=MAX_LEN), validate=True)
    config = small(config).callbacks(
        Callbacks, on_environment_created=lambda **kwargs: calls.append("function")
    )
    config.env_runners(num_envs_per_env_runner=2, env_to_module_connector=lambda env: StockFlatten())
    runner, _ = sample_and_check(config.copy())
    assert set(calls) == {"class", "function"}
    assert "SetEncoder" in repr(runner.module)


def test_a_config_survives_pickling():
    config = pickle.loads(cloudpickle.dumps(use_spaces(PPOConfig(), max_len=MAX_LEN)))
    sample_and_check(small(config))


def test_an_env_replaced_in_a_dict_config_fails_early():
    as_dict = use_spaces(small(), max_len=MAX_LEN).to_dict() | {"env": KeyedEnv}
    with pytest.raises(ValueError, match=r"replaced after use_spaces"):
        SingleAgentEnvRunner(config=PPOConfig.from_dict(as_dict))


def test_auto_keeps_images_as_bytes_and_lstm_forces_flat(caplog):
    _, episodes = sample_and_check(use_spaces(small(body=WITH_IMAGE), max_len=MAX_LEN), WITH_IMAGE)
    assert episodes[0].get_observations()["body"]["view"].dtype == np.uint8
    config = use_spaces(small(body=WITH_IMAGE).env_runners(num_envs_per_env_runner=2), max_len=MAX_LEN)
    _, episodes = sample_and_check(config.rl_module(model_config={"use_lstm": True}), WITH_IMAGE)
    assert episodes[0].get_observations().ndim == 2
    assert sum("use_lstm" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("space", [Box(0, 1, (3,)), Box(0, 1, (3, 2)), Box(0, 255, (9, 7, 3), np.uint8)])
def test_auto_leaves_a_lone_box_as_it_is(space):
    runner = SingleAgentEnvRunner(config=use_spaces(small(env=lambda _: SampledEnv(space))))
    episode = runner.sample(num_episodes=1)[0]
    assert runner.module.observation_space == space
    assert_same(episode.get_observations(2), SampledEnv(space).observed(episode.get_infos(2)["key"]))


def test_validation_and_overflow_act_on_raw_values():
    class Overlong(KeyedEnv):
        def reset(self, **kwargs):
            observation, info = super().reset(**kwargs)
            return observation | {"body": {"ids": [1] * 9, "others": []}, "key": -1}, info

    def first_observation(**options):
        runner = SingleAgentEnvRunner(config=use_spaces(small(env=Overlong), max_len=MAX_LEN, **options))
        return runner.sample(num_timesteps=1)[0].get_observations(0)

    with pytest.raises(SpaceError, match=r"obs\['body'\]\['ids'\]: 9 items"):
        first_observation()
    with pytest.raises(SpaceError, match=r"obs\['key'\]: expected bounds"):
        first_observation(overflow="truncate", validate=True)
    assert first_observation(overflow="truncate")[:MAX_LEN].all()


def test_mistakes_fail_before_sampling():
    with pytest.raises(SpaceError, match=r"no length bound: \['body.ids'\]"):
        SingleAgentEnvRunner(config=use_spaces(small(), layout="flat"))
    with pytest.raises(SpaceError, match="Pass action_max_len"):
        SingleAgentEnvRunner(config=use_spaces(small(actions=Sequence(Discrete(2))), max_len=2))
    for options in ({"layout": "wide"}, {"encoder": "cnn"}, {"overflow": "drop"}, {"max_len": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            use_spaces(small(), **options)
    with pytest.raises(TypeError, match="AlgorithmConfig"):
        use_spaces({})


def test_the_spaces_of_rllib_are_part_of_the_core():
    space = FlexDict(shares=Simplex((3,)), items=Repeated(Box(1, 2, ()), 2))
    value = {"shares": np.float32([0.5, 0.25, 0.25]), "items": [np.array(1.5, np.float32)]}
    codec = Codec(space, 9)
    assert codec.flatten(value).tolist() == [1, 0, 1.5, 0, 0.5, 0.25, 0.25]
    assert_same(codec.unpad(codec.pad(value)), value)
    assert contains(space, value | {"items": ()})
    assert not contains(space, value | {"items": [1, 1, 1]})
    assert not contains(space, value | {"shares": np.float32([1, 1, 1])})
    assert diff(space["items"], Repeated(Box(1, 2, ()), 2)) == []
    assert [m.what for m in diff(space["items"], Repeated(Box(1, 2, ()), 3))] == ["length"]


def test_a_registration_reaches_remote_runners(local_ray, spy):
    config = use_spaces(small(env="minigrid:MiniGrid-Fetch-5x5-N2-v0").env_runners(num_env_runners=1))
    charset = "abcdefghijklmnopqrstuvwxyz "
    register_space(
        MissionSpace, space=lambda s: Text(40, charset=charset), encode=lambda s, v: v, decode=lambda s, v: v
    )
    with built(config) as algorithm:
        algorithm.train()
        codec = get_codec(algorithm)
    missions = {codec.unpad(row)["mission"] for row in spy.learning}
    assert missions
    assert all(codec.space["mission"].contains(mission) for mission in missions)
    assert spy.learning[0]["image"].dtype == np.uint8


def test_a_vector_entry_point_is_encoded_as_a_whole(spy):
    def whole_vector_env(config):
        return gym.vector.SyncVectorEnv([lambda: KeyedEnv(config)] * config["num_envs"])

    config = small(env=whole_vector_env, body=WITH_IMAGE, actions=Sequence(Discrete(3)))
    config.env_runners(num_envs_per_env_runner=2, gym_env_vectorize_mode="vector_entry_point")
    runner, _ = sample_and_check(use_spaces(config, max_len=MAX_LEN, action_max_len=2), WITH_IMAGE)
    keys_of(spy.acting, spec_of(runner.module.observation_space).codec)
    assert {len(action) for action in runner.env.unwrapped.envs[0].received} == {0, 1, 2}


def test_a_ray_whose_private_api_has_moved_gets_a_clear_error():
    config = small()
    del config._model_config
    with pytest.raises(RuntimeError, match=r"changed AlgorithmConfig._model_config.*tested on Ray"):
        use_spaces(config)
    script = "import ray.rllib.algorithms, ray.tune.registry as r; del r._global_registry; import rllib_ext"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "tested on Ray" in run.stderr.splitlines()[-1]


def test_each_env_of_a_grid_search_is_encoded_and_an_instance_is_refused():
    config = use_spaces(small(env=tune.grid_search([KeyedEnv, "Keyed-v0"])), max_len=MAX_LEN)
    with pytest.raises(TypeError, match="takes an env class"):
        config.environment(KeyedEnv())
    for env in config.env["grid_search"]:
        sample_and_check(PPOConfig.from_dict(config.to_dict() | {"env": env}))
