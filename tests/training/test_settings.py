"""Both frameworks get the same settings from one call, and keep their number of updates per step."""

import pytest
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

import rllib_ext
import tianshou_ext
from examples.roles import TSP
from rl_bridges import evaluate
from rl_bridges.training.plan import plan_for
from tests.export.support import served
from tests.rllib_ext.spaces.support import built, small
from tests.training import envs


def test_the_settings_follow_the_spaces():
    def settings(*arguments):
        return plan_for(*arguments).settings

    assert settings("TSP-v1", "ppo", TSP)["gamma"] == 1 > settings("CartPole-v1", "ppo")["gamma"]
    assert settings("Pendulum-v1", "ppo")["entropy"] == 0 < settings("CartPole-v1", "ppo")["entropy"]
    assert settings("CartPole-v1", "ppo")["normalize"] and not settings("Taxi-v3", "ppo")["normalize"]
    assert 2 * 4 * 84 * 84 * settings("envpool:Pong-v5", "dqn")["buffer_size"] <= 2**30
    own = {"normalize": False, "encoder_kwargs": {"hidden_sizes": (9,)}}
    assert settings("CartPole-v1", "ppo", own).items() >= {"normalize": False}.items()
    with pytest.raises(ValueError, match="keywords of use_spaces say"):
        plan_for("CartPole-v1", "ppo", own).with_settings({"hidden_sizes": [8]})
    assert (
        plan_for("CartPole-v1", "dqn").with_settings({"num_envs": 10}).settings.items()
        >= {
            "batch_size": 520,
            "steps_per_update": 20,
        }.items()
    )


@pytest.mark.usefixtures("local_ray")
def test_one_call_gives_either_framework_what_learns(tmp_path):
    keywords = {"steps": 4096, "seed": 0, "batch_size": 256, "minibatch_size": 64, "learning_rate": 0.01}
    (trainer := tianshou_ext.make_trainer(envs.UsualCue, **keywords)).run()
    assert trainer.params.training_collector.collect_step == 4096
    with built(rllib_ext.make_config(envs.UsualCue, **keywords)) as algorithm:
        for _ in range(16):
            algorithm.train()
        policies = served(trainer.algorithm), rllib_ext.load_policy(algorithm.save_to_path(tmp_path))
    assert [evaluate(policy, envs.UsualCue).mean for policy in policies] == [2, 2]


def rows_per_step(config):
    config.training(num_steps_sampled_before_learning_starts=0).reporting(
        min_sample_timesteps_per_iteration=192
    )
    with built(config) as algorithm:
        result = algorithm.train()
    rows = result["learners"]["__all_modules__"]["num_module_steps_trained_lifetime"]
    return rows / result["num_env_steps_sampled_lifetime"]


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("cls", "task"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")])
def test_a_pool_trains_on_as_many_rows_per_step_as_one_env_unless_the_user_has_chosen(cls, task):
    def config():
        return rllib_ext.use_envpool(small(cls().training(train_batch_size_per_learner=8)), task, num_envs=64)

    assert rows_per_step(config()) == 8
    assert rows_per_step(config().training(training_intensity=0.5)) == 0.5
    assert rows_per_step(config().env_runners(rollout_fragment_length=1)) == 8 / 64


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(("num_envs", "runners"), [(2, 0), (64, 0), (16, 1)], ids=["few", "many", "remote"])
def test_updates_per_step_do_not_depend_on_the_envs(num_envs, runners):
    keywords = {"steps": 512, "num_envs": num_envs, "minibatch_size": 32, "steps_per_update": 8}
    config = rllib_ext.make_config("envpool:Pendulum-v1", "sac", runners=runners, **keywords)
    assert rows_per_step(config) == 4
    trainer = tianshou_ext.make_trainer("CartPole-v1", "dqn", **keywords)
    trainer.run()
    (steps,) = {int(one["step"]) for one in trainer.algorithm.optim.state_dict()["state"].values()}
    assert steps == 512 / 8
