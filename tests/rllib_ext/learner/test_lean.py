"""From the same episodes and seed, a lean learner ends with the stock one's weights and metrics."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rl_bridges.roles import IndexOf, Rows
from rllib_ext import BatchedEnvRunner, use_batching, use_envpool, use_spaces
from rllib_ext._upstream.learner import ReplayBatch
from rllib_ext._upstream.metrics import QuickMetricsLogger, aggregate
from rllib_ext.learner.lean import LeanLearner
from rllib_ext.learner.replay import PrioritizedColumnarReplayBuffer
from tests.rllib_ext.runner.support import SMALL_MODEL, Wander, short_pendulum, small_config

MINIBATCHES = {"num_epochs": 3, "minibatch_size": 32, "shuffle_batch_per_epoch": True}


def comparable(metrics):
    """A timer counts only by its name."""
    values = tree.flatten_with_path(MetricsLogger.peek_results(metrics))
    return {path: 0 if "timer" in str(path) else value for path, value in values}


def assert_close(expected, found):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=2e-4, atol=2e-5, err_msg=str(name))


def learners(config):
    runner = BatchedEnvRunner(config=config)
    lean_config = use_batching(config.copy())
    stock, lean = (one.build_learner(spaces=runner.get_spaces()) for one in (config, lean_config))
    assert isinstance(lean, LeanLearner) and not isinstance(stock, LeanLearner)
    lean.module.set_state(stock.module.get_state())
    return runner, stock, lean


def weights_of(learner):
    return {name: one.copy() for name, one in learner.module.get_state()["default_policy"].items()}


def assert_same_updates(config, data=None, **options):
    runner, stock, lean = learners(config)
    before = weights_of(stock)
    for number in range(1, 4):
        episodes = runner.sample(num_timesteps=100)
        inputs, results = data(episodes) if data else {"episodes": episodes}, []
        for learner in (stock, lean):
            np.random.seed(number), torch.manual_seed(number)
            timesteps = {"num_env_steps_sampled_lifetime": 100 * number}
            # IMPALA's own would hand the batch to a thread that calls this.
            result = Learner.update(learner, **copy.deepcopy(inputs), timesteps=timesteps, **options)
            results.append(comparable(result))
        assert_close(*results)
        assert_close(weights_of(stock), weights_of(lean))
    assert max(np.abs(before[name] - one).max() for name, one in weights_of(lean).items()) > 1e-3
    for learner in (stock, lean):
        getattr(learner, "shutdown", lambda: None)()
    return stock, lean


def ppo(env="CartPole-v1", **training):
    return small_config(env).training(**{"lr": 1e-3, **training})


def wander():
    return ppo(Wander).env_runners(env_to_module_connector=lambda *_: FlattenObservations())


class WithSGD(PPOTorchLearner):
    def configure_optimizers_for_module(self, module_id, config):
        parameters = self.get_parameters(self.module[module_id])
        self.register_optimizer(
            module_id=module_id, optimizer=torch.optim.SGD(parameters, 0.01), params=parameters
        )


def knapsack():
    """A weight that shifts all items' scores has only rounding for a gradient, which Adam would scale up."""
    config = use_envpool(ppo(), "Knapsack-v1", num_envs=4).learners(learner_class=WithSGD)
    roles = {"goods": Rows("weights", "values", "packed_items")}
    return use_spaces(config, roles=roles, action_roles=IndexOf("goods"), action_mask=True, layout="padded")


class MasksWithInfinity(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.pi.register_forward_hook(lambda _, __, logits: logits + torch.tensor([0, -torch.inf, 0]))


def masked_by_its_module():
    spec = RLModuleSpec(MasksWithInfinity, model_config=SMALL_MODEL)
    return ppo("Acrobot-v1", entropy_coeff=0.1, kl_coeff=2.0).rl_module(rl_module_spec=spec)


CONFIGS = {
    "defaults": ppo,
    "continuous": partial(ppo, short_pendulum, entropy_coeff=0.01, vf_clip_param=2000.0),
    "nested actions": wander,
    "logits of minus infinity": masked_by_its_module,
    "a pointer on a padded Dict": knapsack,
    "episodes of lists": lambda: ppo().env_runners(episodes_to_numpy=False, episode_lookback_horizon=3),
    "schedules": partial(ppo, lr=[[0, 3e-3], [400, 0.0]], entropy_coeff=[[0, 0.0], [300, 0.3]]),
    "global norm": partial(ppo, grad_clip=0.05, use_kl_loss=False, clip_param=0.01),
    "each norm": partial(ppo, grad_clip=0.01, grad_clip_by="norm"),
    "values": partial(ppo, grad_clip=0.001, grad_clip_by="value"),
    "no critic": partial(ppo, use_critic=False, kl_coeff=5.0),
    "torch's scheduler": lambda: ppo().experimental(
        _torch_lr_scheduler_classes=[partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)]
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_ppo(name):
    _, lean = assert_same_updates(CONFIGS[name](), **MINIBATCHES)
    assert lean.stock_connectors_reason is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_epochs": 2},
        {"minibatch_size": 500, "num_epochs": 7, "shuffle_batch_per_epoch": True},
        {"minibatch_size": 16, "num_total_minibatches": 5},
    ],
)
def test_other_minibatches(options):
    assert_same_updates(ppo(), **options)


@pytest.mark.parametrize("config_class", [APPOConfig, IMPALAConfig])
def test_appo_and_impala(config_class):
    config = small_config(config_class=config_class, rollout_fragment_length=1).training(lr=2e-3)
    _, lean = assert_same_updates(config)
    assert lean.stock_connectors_reason is None


@pytest.mark.parametrize(("config_class", "env"), [(DQNConfig, "CartPole-v1"), (SACConfig, short_pendulum)])
def test_dqn_and_sac(config_class, env):
    buffer = PrioritizedColumnarReplayBuffer(1000, 0.6, seed=0)

    def replayed(episodes):
        buffer.add(episodes)
        return {"batch": ReplayBatch({"default_policy": SampleBatch(buffer.train_batch(32, 2, 0.9))}, 32)}

    rate = {"lr": 2e-3} if config_class is DQNConfig else {"critic_lr": 2e-3}
    assert_same_updates(small_config(env, config_class).training(grad_clip=0.1, **rate), replayed)


class OwnLoss(PPOTorchLearner):
    def compute_loss_for_module(self, *, module_id, **arguments):
        loss = super().compute_loss_for_module(module_id=module_id, **arguments)
        self.metrics.log_value((module_id, "calls"), 1, reduce="sum")
        entropy = float(self.metrics.peek((module_id, "entropy")))
        return loss + entropy * sum(one.square().sum() for one in self.module[module_id].parameters())


class Spoils(PPOTorchLearner):
    def compute_gradients(self, losses, **arguments):
        gradients = super().compute_gradients(losses, **arguments)
        next(iter(gradients.values())).view(-1)[0] = np.nan
        return gradients


class SpoilsItsLoss(PPOTorchLearner):
    def compute_loss_for_module(self, *, module_id, **arguments):
        weight = next(self.module[module_id].parameters()).view(-1)[0]
        return (
            super().compute_loss_for_module(module_id=module_id, **arguments)
            + (weight - weight.detach()).sqrt()
        )


@pytest.mark.parametrize("learner_class", [OwnLoss, Spoils, SpoilsItsLoss])
def test_a_learner_of_the_users(learner_class):
    _, lean = assert_same_updates(ppo().learners(learner_class=learner_class), **MINIBATCHES)
    assert isinstance(lean, learner_class)


class DoublesRewards(ConnectorV2):
    def __call__(self, *, episodes, batch, **_):
        for episode in episodes:
            episode.set_rewards(new_data=2 * episode.get_rewards(-1), at_indices=-1)
        return batch


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda: ppo(learner_connector=lambda *_: DoublesRewards()), "DoublesRewards"),
        (
            lambda: ppo().rl_module(model_config={**SMALL_MODEL, "use_lstm": True, "max_seq_len": 5}),
            "stateful",
        ),
    ],
)
def test_what_needs_rllibs_connectors_gets_them_and_one_line(config, reason, caplog):
    assert_same_updates(config(), **MINIBATCHES)
    (line,) = [record.getMessage() for record in caplog.records if record.name == "rllib_ext"]
    assert reason in line


def test_either_learner_goes_on_from_the_others_state():
    runner, stock, lean = learners(ppo(use_kl_loss=False))
    episodes = runner.sample(num_timesteps=100)
    for source in (stock, lean):
        source.update(episodes=copy.deepcopy(episodes), num_epochs=2)
        state = copy.deepcopy(source.get_state())
        for learner in (stock, lean):
            learner.set_state(copy.deepcopy(state))
            learner.update(episodes=copy.deepcopy(episodes), num_epochs=3)
        assert_close(weights_of(stock), weights_of(lean))


def test_the_quick_logger_and_its_merging_equal_rllibs():
    random, compiled = np.random.default_rng(0), []
    kinds = [{"reduce": name} for name in ("sum", "lifetime_sum", "mean", "ema", "max", "item_series")]
    kinds += [{"window": 1}, {"window": 3}, {"reduce": "sum", "window": 2}]
    rounds = [
        [(random.integers(9), random.choice([1, 2.5, np.nan]), random.random()) for _ in range(15)]
        for _ in range(20)
    ]
    for cls, merge in ((MetricsLogger, MetricsLogger.aggregate), (QuickMetricsLogger, aggregate)):
        leaf, root, results = cls(), MetricsLogger(root=True), []
        for number, values in enumerate(rounds):
            for kind, value, draw in values:
                leaf.log_value(("a", str(kind)), 1 if value == 1 else float(value), **kinds[kind])
                leaf.log_dict({"x": torch.tensor(draw), "deep": {"y": draw}}, key="b", window=1)
            merge(root, [leaf.reduce()], key="all")
            if number % 3 == 2:
                results.append(root.compile())
        compiled.append(results)
    np.testing.assert_equal(*compiled)
