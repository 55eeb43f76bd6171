"""RLlib's model config reaches the encoder or gets a warning, and every algorithm gets the encoder."""

import gymnasium as gym
import numpy as np
import pytest
import ray
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.tqc import TQCConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from torch import nn

from rl_bridges import SpaceError
from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import Ignore, Rows
from rllib_ext import get_codec, load_policy, use_spaces
from tests.rllib_ext.spaces.support import LISTS, WITH_IMAGE, KeyedEnv, built, keyed, small
from tests.rllib_ext.spaces.test_algorithms import train_until_the_encoder_changes
from tests.spaces.catalogue import MAX_LEN
from tests.spaces.envs import SampledEnv

FILTERS, TORQUE = [[3, 4, 2]], Box(-1, 1, (1,))
WITH_MASK = Dict(**WITH_IMAGE, legal=MultiBinary(2))


def runner_for(space, model=(), **keywords):
    config = small(env=lambda _: SampledEnv(space)).rl_module(
        model_config={"fcnet_hiddens": [16], **dict(model)}
    )
    runner = SingleAgentEnvRunner(config=use_spaces(config, max_len=MAX_LEN, **keywords))
    assert sum(map(len, runner.sample(num_timesteps=3))) == 3
    return runner


def layers(runner, kind):
    return [module for module in runner.module.encoder.modules() if isinstance(module, kind)]


@pytest.mark.parametrize(
    ("space", "keywords", "expected"),
    [
        (Box(-1, 1, (3,)), {}, False),
        (Dict(a=Discrete(3), b=Box(-1, 1, (3,))), {}, False),
        (Box(0, 500, (3,)), {"normalize": True}, False),
        (Box(0, 500, (3,)), {}, True),
        (Dict(a=Box(0, 5, (3,), np.int32)), {}, True),
        (Dict(grid=Box(0, 1, (12, 12, 5))), {}, True),
        (Box(-1, 1, (3,)), {"roles": {"all": Rows("")}}, True),
    ],
    ids=str,
)
def test_rllibs_mlp_stays_only_for_small_numbers(space, keywords, expected):
    assert bool(layers(runner_for(space, **keywords), SpaceEncoder)) == expected


def test_normalised_numbers_are_not_scaled_again():
    space = Sequence(Box(0, 512, (1,)))
    states = [runner_for(space, normalize=normalize).module.state_dict() for normalize in (False, True)]
    assert [v.tolist() for state in states for k, v in state.items() if k.endswith("exponents")] == [[9], [0]]


def test_initialisers_are_honoured():
    model = {"conv_kernel_initializer": "ones_", "fcnet_kernel_initializer": "zeros_"}
    model |= {"fcnet_bias_initializer": "constant_", "fcnet_bias_initializer_kwargs": {"val": 0.25}}
    runner = runner_for(WITH_IMAGE, model)
    assert {tuple(layer.weight.unique().tolist()) for layer in layers(runner, nn.Conv2d)} == {(1,)}
    assert {
        (*layer.weight.unique().tolist(), *layer.bias.unique().tolist())
        for layer in layers(runner, nn.Linear)
        if layer.bias is not None
    } == {(0, 0.25)}


@pytest.mark.parametrize("mask", [False, "obs.legal"])
@pytest.mark.parametrize(
    ("model", "override", "is_applied"),
    [
        ({"fcnet_use_layernorm": True}, {"layer_norm": False}, lambda r: layers(r, nn.LayerNorm)),
        ({"conv_filters": FILTERS}, {"conv_filters": None}, lambda r: len(layers(r, nn.Conv2d)) == 1),
        ({"conv_activation": "elu"}, {"conv_activation": nn.ReLU}, lambda r: layers(r, nn.ELU)),
    ],
)
def test_the_model_config_applies_beside_lists_and_masks(model, override, is_applied, mask):
    assert is_applied(runner_for(WITH_MASK, model, action_mask=mask))
    assert not is_applied(runner_for(WITH_MASK, model, action_mask=mask, encoder_kwargs=override))


@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_head_that_follows_a_mask_takes_layer_norm(layer_norm):
    model = {"head_fcnet_hiddens": [8], "head_fcnet_use_layernorm": layer_norm}
    head = runner_for(WITH_MASK, model, action_mask="obs.legal").module.pi
    assert any(isinstance(layer, nn.LayerNorm) for layer in head.modules()) == layer_norm


@pytest.mark.parametrize(
    "space", [Box(0, 255, (20, 20, 3), np.uint8), Dict(grid=Box(0, 1, (12, 12, 5)))], ids=str
)
def test_a_lone_byte_image_and_a_grid_take_conv_filters(space):
    assert [
        layer.out_channels for layer in layers(runner_for(space, {"conv_filters": FILTERS}), nn.Conv2d)
    ] == [3]


def test_settings_that_nothing_reads_are_named():
    with pytest.warns(UserWarning, match="no part is an image"):
        runner_for(LISTS, {"conv_filters": FILTERS})
    with pytest.raises(SpaceError, match="roles"):
        runner_for(LISTS, encoder=None, roles={"ids": Ignore()})


def test_huge_discretes_stay_integers_unless_the_network_needs_a_vector():
    class Own(PPOCatalog):
        pass

    space = MultiDiscrete([10_000] * 7)
    assert runner_for(space).module.observation_space == space
    config = small(env=lambda _: SampledEnv(space)).rl_module(rl_module_spec=RLModuleSpec(catalog_class=Own))
    with pytest.warns(UserWarning, match='layout="padded"'):
        assert SingleAgentEnvRunner(config=use_spaces(config)).module.observation_space.shape == (70_000,)


@pytest.mark.usefixtures("local_ray")
def test_tqc_trains_the_encoder():
    config = TQCConfig().training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=8)
    config = small(config, body=WITH_IMAGE, actions=TORQUE).env_runners(rollout_fragment_length=8)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        train_until_the_encoder_changes(algorithm)


@pytest.fixture(scope="module")
def recorded(local_ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    config = small(actions=TORQUE).offline_data(output=f"local://{folder}", output_max_rows_per_file=4)
    with built(use_spaces(config.env_runners(batch_mode="complete_episodes"), max_len=MAX_LEN)) as algorithm:
        algorithm.train()
    return str(folder)


@pytest.mark.parametrize("config_class", [IQLConfig, CQLConfig])
def test_offline_algorithms_train_the_encoder(config_class, recorded):
    config = config_class().environment(observation_space=keyed(LISTS), action_space=TORQUE)
    if config_class is CQLConfig:
        # RLlib's CQL needs an env, and refuses its own default rate.
        config = CQLConfig().environment(KeyedEnv, env_config={"actions": TORQUE}).training(lr=None)
    config.offline_data(
        input_=[recorded],
        input_read_episodes=True,
        actions_in_input_normalized=True,
        input_read_batch_size=4,
        dataset_num_iters_per_learner=2,
        map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
    )
    config.training(train_batch_size_per_learner=16).reporting(
        min_time_s_per_iteration=0, min_train_timesteps_per_iteration=0
    )
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        train_until_the_encoder_changes(algorithm)


@pytest.mark.usefixtures("local_ray")
def test_offline_actions_need_their_units_and_then_keep_them(tmp_path):
    speed, rng = Box(0.5, 2, (1,)), np.random.default_rng(0)
    rows = [
        {"obs": obs, "new_obs": obs, "actions": np.float32([1.2]), "rewards": 0.0, "terminateds": True}
        for obs in rng.random((256, 2), np.float32)
    ]
    ray.data.from_items(rows).write_parquet(str(tmp_path / "data"))
    config = BCConfig().environment(observation_space=Box(0, 1, (2,)), action_space=speed)
    config.offline_data(input_=str(tmp_path / "data"), dataset_num_iters_per_learner=150)
    config.training(train_batch_size_per_learner=32, lr=0.01).rl_module(model_config={"fcnet_hiddens": [8]})
    with pytest.raises(SpaceError, match="in the env's units or in"):
        use_spaces(config).build_algo()
    with built(config.environment(normalize_actions=False, clip_actions=True)) as algorithm:
        algorithm.train()
        policy = load_policy(algorithm.save_to_path(tmp_path / "saved"))
    assert policy(rows[0]["obs"]) == pytest.approx(1.2, abs=0.1)


def test_cql_refuses_the_padded_layout():
    with pytest.raises(SpaceError, match='layout="flat"'):
        use_spaces(
            CQLConfig().environment(observation_space=keyed(LISTS), action_space=TORQUE),
            max_len=MAX_LEN,
            layout="padded",
        )


class OftenEmpty(gym.Env):
    observation_space = Dict(a=Sequence(Box(0, 1, (2,))), b=Sequence(Discrete(3)), grid=Box(0, 1, (5, 5, 1)))
    action_space = Discrete(2)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        a, b = self.np_random.random(2) < 0.1
        return {"a": [[0.5, 1]] * int(a), "b": [1] * int(b), "grid": np.ones((5, 5, 1))}, {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}


@pytest.mark.usefixtures("local_ray")
def test_two_learners_agree_although_some_batches_have_only_empty_lists():
    config = (
        small(env=OftenEmpty)
        .learners(num_learners=2)
        .training(train_batch_size_per_learner=32, minibatch_size=4)
    )
    with built(use_spaces(config, max_len=MAX_LEN, encoder="attention")) as algorithm:
        train_until_the_encoder_changes(algorithm)
        results = algorithm.learner_group.foreach_learner(lambda learner: learner.module.get_state())
        assert get_codec(algorithm).max_len == MAX_LEN
    np.testing.assert_equal(*(result.get() for result in results))
