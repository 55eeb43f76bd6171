"""RLlib trains on packed observations as on padded ones, and says where it cannot."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rl_bridges import SpaceError
from rl_bridges.nn import SpaceEncoder
from rllib_ext import get_codec, load_policy, use_batching, use_spaces
from tests.packed import cases
from tests.packed.cases import drawn, name_of, padded_keywords
from tests.packed.support import assert_same_update, config_for
from tests.rllib_ext.spaces.support import built

pytestmark = pytest.mark.usefixtures("local_ray")


def update_of(config, keywords):
    with built(use_spaces(config, **keywords, normalize=True)) as algorithm:

        def weights():
            state = algorithm.learner_group.get_weights()["default_policy"]
            return torch.cat([torch.tensor(one).ravel().float() for one in state.values()])

        before = weights()
        np.random.seed(0)
        algorithm.train()
        return weights() - before


@pytest.mark.parametrize(
    ("make", "cls", "is_batched"),
    [
        (cases.wait_first, PPOConfig, True),
        (cases.flag_in_items, PPOConfig, False),
        (cases.wait_first, DQNConfig, True),
        (cases.pointer, DQNConfig, False),
        (cases.no_roles, DQNConfig, True),
        (cases.listed_mask, SACConfig, True),
        (cases.dict_action, PPOConfig, True),
        (cases.per_item, PPOConfig, True),
        (cases.lone_per_item, PPOConfig, False),
        (cases.rows_per_item, PPOConfig, True),
        (cases.joint, PPOConfig, True),
    ],
    ids=name_of,
)
def test_an_update_equals_that_of_the_padded_layout(make, cls, is_batched):
    def config():
        # Other actions than one Discrete take other random numbers in each layout.
        own = config_for(cls, make).env_runners(explore=make in cases.ONE_CHOICE)
        return use_batching(own) if is_batched else own

    found = update_of(config(), make(6).keywords | {"layout": "packed"})
    assert_same_update(found, update_of(config(), padded_keywords(make, 6)))


@pytest.mark.parametrize(
    ("make", "is_batched"), [(cases.wait_first, True), (cases.per_item, False)], ids=name_of
)
def test_an_lstm_updates_as_in_the_flat_layout(make, is_batched):
    def config():
        own = config_for(PPOConfig, make, use_lstm=True, lstm_cell_size=4, max_seq_len=3).env_runners(
            explore=False
        )
        return use_batching(own) if is_batched else own

    flat = padded_keywords(make, 6) | {"layout": "flat"}
    assert_same_update(update_of(config(), make(6).keywords), update_of(config(), flat))


def test_an_lstm_without_masks_is_served(tmp_path):
    config = config_for(PPOConfig, cases.no_roles, use_lstm=True, lstm_cell_size=4, max_seq_len=3)
    config.env_config["make"] = lambda n: cases.no_roles(n)._replace(is_legal=lambda *_: True)
    with built(use_spaces(config, action_mask=False)) as algorithm:
        algorithm.train()
        policy = load_policy(algorithm.save_to_path(str(tmp_path)))
    assert policy.has_memory
    assert set(policy.batch(drawn(cases.no_roles(30), 4)[0])) <= {0, 1, 2}


@pytest.mark.parametrize("cls", [APPOConfig, IMPALAConfig])
def test_the_asynchronous_algorithms_take_ragged_logits_and_actions(cls):
    config = config_for(cls, cases.per_item, n=80).learners(num_learners=0)
    config.training(**{"use_kl_loss": True} if cls is APPOConfig else {})
    with built(use_spaces(config, **cases.per_item(80).keywords)) as algorithm:
        losses = (
            algorithm.train().get("learners", {}).get("default_policy", {}).get("total_loss")
            for _ in range(50)
        )
        assert np.isfinite(next(loss for loss in losses if loss is not None))


def test_random_actions_are_legal():
    with built(use_spaces(config_for(PPOConfig, cases.per_item), **cases.per_item(6).keywords)) as algorithm:
        assert sum(map(len, algorithm.env_runner.sample(num_timesteps=20, random_actions=True))) >= 20


class Own(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.encoder = SpaceEncoder(get_codec(self.observation_space), hidden_sizes=[4])

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.encoder(batch[Columns.OBS])[:, :3]}

    def compute_values(self, batch, embeddings=None):
        return self.encoder(batch[Columns.OBS])[:, 3]


def free(n):
    return cases.listed(n, cases.Discrete(3), {}, lambda *_: True)


def test_a_module_of_your_own_can_ask_for_it():
    config = config_for(PPOConfig, free).rl_module(rl_module_spec=RLModuleSpec(module_class=Own))
    assert_same_update(
        update_of(config.copy(), {"layout": "packed"}), update_of(config.copy(), {"max_len": 6})
    )


@pytest.mark.parametrize(
    ("change", "reader"),
    [
        (lambda c: c.rl_module(rl_module_spec=RLModuleSpec(module_class=Own)), "A module of your own"),
        (
            lambda c: c.env_runners(env_to_module_connector=lambda *_: MeanStdFilter()),
            "An env-to-module connector",
        ),
        (lambda c: c.env_runners(gym_env_vectorize_mode="async"), "asynchronous vector env"),
        (lambda c: use_spaces(c, encoder=None), "encoder=None"),
        (lambda c: c.offline_data(output="episodes"), "Recording or reading"),
    ],
)
def test_parts_that_need_rectangles_ask_for_max_len(change, reader):
    config = change(use_spaces(config_for(PPOConfig, free)))
    with pytest.raises(SpaceError, match=rf"{reader}.* arrays of one shape.*\['jobs'\]. Pass max_len=32"):
        config.env(config.env_config)


@pytest.mark.parametrize("keeps_steps", [True, False])
def test_a_checkpoint_restores_in_another_layout_unless_it_holds_steps(tmp_path, keeps_steps):
    def config(**layout):
        own = config_for(DQNConfig, cases.much_ignored)
        return use_spaces(own, **cases.much_ignored(6).keywords, normalize=True, **layout)

    with built(config(layout="flat").training(store_buffer_in_checkpoints=keeps_steps)) as algorithm:
        algorithm.train()
        flat = algorithm.save_to_path(str(tmp_path / "flat"))
    with built(config()) as algorithm:
        if keeps_steps:
            with pytest.raises(SpaceError, match='layout="flat" and the max_len'):
                algorithm.restore_from_path(flat)
        else:
            algorithm.restore_from_path(flat)
            packed = load_policy(algorithm.save_to_path(str(tmp_path / "packed")))
            observations, _ = drawn(cases.much_ignored(6), 50)
            assert packed.batch(observations) == load_policy(flat).batch(observations)
        algorithm.train()


def test_each_env_packs_its_own_beside_a_callback_that_may_wrap_them():
    def update(**callbacks):
        config = config_for(PPOConfig, cases.wait_first).callbacks(**callbacks)
        return update_of(config, cases.wait_first(6).keywords)

    assert_same_update(update(on_environment_created=lambda **_: None), update())
