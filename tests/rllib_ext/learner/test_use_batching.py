"""Which parts a config gets, and whole algorithms on them."""

import pickle
import re

import numpy as np
import pytest
import ray
import torch
import tree
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from rl_bridges.roles import PerItem
from rllib_ext import BatchedEnvRunner, use_batching, use_envpool, use_spaces
from rllib_ext.learner.classes import LeanPerItemPPOLearner, LeanPPOLearner
from rllib_ext.learner.replay import ColumnarReplayBuffer, PrioritizedColumnarReplayBuffer
from tests.rllib_ext.learner.test_lean import DoublesRewards, OwnLoss, assert_close
from tests.rllib_ext.runner.support import small_config
from tests.rllib_ext.spaces.support import built

pytestmark = pytest.mark.usefixtures("local_ray")


def our_log(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "rllib_ext"]


def off_policy(config_class=DQNConfig, env="CartPole-v1"):
    return (
        small_config(env, config_class)
        .training(train_batch_size_per_learner=16, num_steps_sampled_before_learning_starts=20, n_step=2)
        .training(training_intensity=6, target_network_update_freq=16)
        .reporting(min_sample_timesteps_per_iteration=120, min_time_s_per_iteration=0)
    )


@pytest.mark.parametrize(
    ("config", "buffer_class"),
    [
        (off_policy, PrioritizedColumnarReplayBuffer),
        (
            lambda: off_policy().training(replay_buffer_config={"type": "EpisodeReplayBuffer"}),
            ColumnarReplayBuffer,
        ),
        (lambda: off_policy(SACConfig, "Pendulum-v1"), PrioritizedColumnarReplayBuffer),
    ],
    ids=["DQN", "uniform DQN", "SAC"],
)
def test_an_iteration_has_the_stock_metrics_and_does_the_same_work(config, buffer_class, caplog):
    with built(config()) as stock, built(use_batching(config())) as ours:
        expected, found = (
            dict(tree.flatten_with_path(one.train() | {"config": 0, "perf": 0})) for one in (stock, ours)
        )
        assert type(ours.local_replay_buffer) is buffer_class
        learnt, sent = ours.learner_group.get_weights()["default_policy"], ours.env_runner.module.get_state()
        assert_close({name: learnt[name] for name in sent}, sent)
        weights = ours.local_replay_buffer.train_batch(100, 1, 0.9, beta=1.0)["weights"]
    assert (len(set(weights.tolist())) > 10) == (buffer_class is PrioritizedColumnarReplayBuffer)
    of_connectors = re.compile("connector|env_to_module")
    assert {path for path in expected if not of_connectors.search(str(path))} <= found.keys()
    for path in [
        ("learners", "default_policy", "num_module_steps_trained"),
        ("learners", "__all_modules__", "num_env_steps_trained_lifetime"),
        ("replay_buffer", "num_env_steps_sampled"),
        ("replay_buffer", "num_env_steps_added"),
        ("env_runners", "weights_seq_no"),
    ]:
        assert found[path] == pytest.approx(expected[path], rel=0.1), path
    assert our_log(caplog) == []


def test_two_learners_make_the_stock_ppo_update():
    def weights(config):
        with built(config.learners(num_learners=2)) as algorithm:
            algorithm.train()
            return algorithm.learner_group.get_weights()["default_policy"]

    def config():
        return small_config().training(
            train_batch_size_per_learner=64, minibatch_size=24, num_epochs=2, lr=1e-3, grad_clip=0.1
        )

    assert_close(weights(config()), weights(use_batching(config())))


def test_two_learners_and_a_remote_runner_set_each_rows_own_priority():
    config = off_policy().learners(num_learners=2).env_runners(num_env_runners=1)
    # Nothing is learnt, so a row's TD error follows from the row.
    config.training(lr=0.0, gamma=0.0, n_step=1, replay_buffer_config={"alpha": 1.0, "beta": 1.0})
    with built(use_batching(config)) as algorithm:
        algorithm.train()
        buffer = algorithm.local_replay_buffer
        batch = buffer.train_batch(300, 1, 0.0, beta=1.0)
        module = algorithm.env_runner.module
        module.set_state(algorithm.learner_group.get_weights()["default_policy"])
    values = module.compute_q_values({"obs": torch.from_numpy(batch["obs"])})["qf_preds"].detach().numpy()
    errors = np.abs(values[np.arange(300), batch["actions"]] - batch["rewards"])
    # A weight is the least priority over the row's own, so this is one number for all learnt rows.
    products = errors * batch["weights"]
    assert np.mean(np.isclose(products, np.median(products), rtol=1e-4)) > 0.7
    assert errors.std() > 1e-3


def report_buffer(*, algorithm, result, **_):
    result["buffer"] = type(algorithm.local_replay_buffer).__name__


def test_tune_and_a_restore_keep_the_parts(tmp_path):
    config = use_batching(off_policy().callbacks(on_train_result=report_buffer))
    saving = tune.CheckpointConfig(checkpoint_at_end=True)
    run = tune.RunConfig(
        storage_path=str(tmp_path), stop={"training_iteration": 1}, verbose=0, checkpoint_config=saving
    )
    (result,) = tune.Tuner("DQN", param_space=config, run_config=run).fit()
    restored = Algorithm.from_checkpoint(result.checkpoint.path)
    later = restored.train()
    restored.stop()
    assert result.metrics["buffer"] == later["buffer"] == "PrioritizedColumnarReplayBuffer"
    assert np.isfinite(later["learners"]["default_policy"]["total_loss"])


class OwnStep(DQN):
    def training_step(self):
        return super().training_step()


def multi_agent():
    config = off_policy(env=MultiAgentCartPole).environment(env_config={"num_agents": 1})
    config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"}, n_step=1)
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


OBSTACLES = {
    "learner connector": lambda: use_batching(
        off_policy().training(
            learner_connector=lambda *_: DoublesRewards(),
            replay_buffer_config={"type": "EpisodeReplayBuffer"},
        )
    ),
    "training step": lambda: use_batching(off_policy(lambda: DQNConfig(algo_class=OwnStep))),
    "multi-agent": lambda: use_batching(multi_agent()),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_needs_rllibs_buffer_keeps_it_and_one_line_says_why(reason, caplog):
    with built(OBSTACLES[reason]().training(n_step=1)) as algorithm:
        assert algorithm.train()["replay_buffer"]["num_env_steps_sampled"] > 0
        assert isinstance(algorithm.local_replay_buffer, EpisodeReplayBuffer)
    (line,) = [line for line in our_log(caplog) if "BatchedEnvRunner" not in line]
    assert "replay buffer stays" in line and reason in line


def test_a_buffer_that_the_user_puts_in_later_is_used():
    with built(use_batching(off_policy().training(n_step=1))) as algorithm:
        algorithm.local_replay_buffer = own = PrioritizedEpisodeReplayBuffer(1000)
        algorithm.train()
    assert own.get_sampled_timesteps() > 0


def test_a_newer_ray_keeps_its_own_learner_and_buffer(monkeypatch, caplog):
    monkeypatch.setattr(ray, "__version__", "9.0.0")
    config = use_batching(off_policy())
    assert config.learner_class is DQNConfig().learner_class
    with built(config) as algorithm:
        assert type(algorithm.local_replay_buffer) is PrioritizedEpisodeReplayBuffer
    assert ["not tested on Ray 9.0.0" in line for line in dict.fromkeys(our_log(caplog))] == [True, True]


class OwnRunner(SingleAgentEnvRunner):
    pass


def test_use_envpool_leaves_the_users_own_parts_and_says_so(caplog):
    config = small_config(env_runner_cls=OwnRunner).learners(learner_class=OwnLoss)
    use_envpool(config, "CartPole-v1", num_envs=2).training(
        train_batch_size_per_learner=32, minibatch_size=16, num_epochs=1
    )
    assert (config.env_runner_cls, config.learner_class) == (OwnRunner, OwnLoss)
    assert ["OwnRunner" in our_log(caplog)[0], "OwnLoss" in our_log(caplog)[1]] == [True, True]
    with built(config) as algorithm:
        assert algorithm.train()["learners"]["default_policy"]["calls"] > 0


def test_the_order_of_calls_does_not_matter_and_configs_pickle(caplog):
    def spaces(config):
        return use_spaces(config, max_len=3, action_roles=PerItem("items"))

    for config in (use_batching(spaces(PPOConfig())), spaces(use_batching(use_batching(PPOConfig())))):
        config = pickle.loads(pickle.dumps(config))
        assert (config.env_runner_cls, config.learner_class) == (BatchedEnvRunner, LeanPerItemPPOLearner)
        assert len(config.callbacks_on_algorithm_init) == 3
    assert use_envpool(PPOConfig(), "CartPole-v1", num_envs=1).learner_class is LeanPPOLearner
    assert our_log(caplog) == []


def test_other_configs(caplog):
    assert use_batching(BCConfig()).learner_class is BCConfig().learner_class
    assert len(our_log(caplog)) == 1
    with pytest.raises(TypeError, match="found dict"):
        use_batching({})
    with pytest.raises(ValueError, match="new API stack"):
        use_batching(
            PPOConfig().api_stack(
                enable_env_runner_and_connector_v2=False, enable_rl_module_and_learner=False
            )
        )


def test_episode_lengths_stay_true_where_the_stock_learner_lengthens_them():
    def mean_length(config):
        config.training(train_batch_size_per_learner=600, minibatch_size=600, num_epochs=1)
        with built(config) as algorithm:
            algorithm.train()
            return algorithm.train()["env_runners"]["episode_len_mean"]

    assert (
        mean_length(use_batching(small_config("Pendulum-v1")))
        == 200
        < mean_length(small_config("Pendulum-v1"))
    )
