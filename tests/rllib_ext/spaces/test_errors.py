"""A SpaceError reaches the caller. RLlib would sleep and retry, so a miss times out."""

import pytest
from gymnasium.spaces import Discrete, Sequence
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_bridges import SpaceError
from rllib_ext import BatchedEnvRunner, use_envpool, use_spaces
from tests.auction import Auction
from tests.rllib_ext.spaces.support import LISTS, KeyedEnv, built, small
from tests.rllib_ext.spaces.test_multi_agent import team
from tests.spaces.catalogue import MAX_LEN

pytestmark = pytest.mark.usefixtures("local_ray")
TOO_LONG = r"obs\['body'\]\['ids'\]: \d items, but max_len is"


class Swelling(KeyedEnv):
    """Its third step has too many items, unless `env_config` says which does, or it has been mended."""

    def __init__(self, config):
        super().__init__(config)
        self.swells_at = config.get("swells_at", 3)

    def step(self, action):
        observation, *rest = super().step(action)
        if len(self.received) == self.swells_at:
            observation["body"]["ids"] = [0] * 9
        return observation, *rest


class OwnRunner(SingleAgentEnvRunner):
    pass


def patient(config):
    """So that RLlib's retry would outlast the test's time limit."""
    config.fault_tolerance(delay_between_env_runner_restarts_s=1000)
    return config.env_runners(sample_timeout_s=1000)


@pytest.mark.parametrize(
    ("config_class", "runners", "runner_class", "restarts_envs"),
    [
        (PPOConfig, 1, None, False),
        (DQNConfig, 1, BatchedEnvRunner, True),
        (APPOConfig, 1, OwnRunner, True),
        (PPOConfig, 0, None, True),
        (PPOConfig, 0, BatchedEnvRunner, False),
    ],
)
def test_train_raises_it_and_works_again(config_class, runners, runner_class, restarts_envs):
    config = config_class().training(train_batch_size_per_learner=24, minibatch_size=24, num_epochs=1)
    config = patient(small(config, env=Swelling)).learners(num_learners=0)
    config.env_runners(num_env_runners=runners, env_runner_cls=runner_class, rollout_fragment_length=12)
    config.fault_tolerance(restart_failed_sub_environments=restarts_envs)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:

        def train_until_steps_arrive():
            while not algorithm.train().get("num_env_steps_sampled_lifetime"):
                pass

        with pytest.raises(SpaceError, match=TOO_LONG) as raised:
            train_until_steps_arrive()
        assert raised.value.mismatches[0].what == "length"
        train_until_steps_arrive()
        assert algorithm.env_runner_group.num_healthy_remote_workers() == runners


@pytest.mark.parametrize("checks_env", [True, False])
def test_a_remote_multi_agent_runner_raises_it(checks_env):
    config = patient(team({"a": Sequence(Discrete(2))})).env_runners(num_env_runners=1)
    config.environment(disable_env_checking=not checks_env)
    with (
        pytest.raises(SpaceError, match="but max_len is 1"),
        built(use_spaces(config, max_len=1)) as algorithm,
    ):
        algorithm.train()


def test_an_async_sub_env_raises_it():
    config = small(env=Swelling).env_runners(num_envs_per_env_runner=2, gym_env_vectorize_mode="async")
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        for _ in range(2):  # the new sub-envs fail alike
            with pytest.raises(SpaceError, match=TOO_LONG):
                algorithm.train()


def test_a_remote_evaluation_runner_raises_it():
    config = patient(small(env=Swelling, swells_at=None)).evaluation(
        evaluation_interval=1,
        evaluation_num_env_runners=1,
        evaluation_config={"env_config": {"swells_at": 2}},
    )
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm, pytest.raises(SpaceError, match=TOO_LONG):
        algorithm.train()


def test_other_failures_are_still_retried():
    config = small(fails_after=30).fault_tolerance(restart_failed_sub_environments=True)
    config.env_runners(rollout_fragment_length=12)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        assert algorithm.train()["env_runners"]["num_env_step_failures"] == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: use_spaces(small(), layout="flat"), "no length bound"),
        (
            lambda: use_spaces(team({"a": LISTS}), layout="flat").env_runners(create_local_env_runner=False),
            "no length bound",
        ),
        (
            lambda: use_spaces(
                small(DQNConfig(), actions=Sequence(Discrete(2))), max_len=4, action_max_len=2
            ),
            "cannot choose variable-length",
        ),
    ],
)
def test_the_build_raises_what_only_remote_runners_meet(config, message):
    with pytest.raises(SpaceError, match=message):
        patient(config()).env_runners(num_env_runners=1).build_algo()


def test_tune_reports_it_from_the_build_and_from_training(tmp_path):
    config = patient(small(env=Swelling)).env_runners(num_env_runners=1)
    use_spaces(config, max_len=tune.grid_search([None, MAX_LEN]), layout="flat")
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    unbounded, swollen = (
        str(result.error) for result in tune.Tuner("PPO", param_space=config, run_config=run).fit()
    )
    assert (
        'SpaceError: layout="flat" needs arrays of one shape. These parts have no length bound' in unbounded
    )
    assert "SpaceError: obs['body']['ids']: 9 items" in swollen


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_dict_pool_without_use_spaces_and_a_raw_petting_zoo_env_name_the_fix():
    with pytest.raises(SpaceError, match=r"CheetahRun-v1 has Dict observations.*use_spaces"):
        use_envpool(small(), "CheetahRun-v1", num_envs=2).build_algo()
    with pytest.raises(SpaceError, match="PettingZooEnv"):
        use_spaces(small(env=Auction), max_len=5).build_algo()
