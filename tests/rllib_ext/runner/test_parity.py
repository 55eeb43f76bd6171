"""With the same env, seed and weights, the batched loop returns what RLlib's own runner returns."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_bridges.roles import IndexOf, Rows
from rllib_ext import BatchedEnvRunner, use_envpool, use_spaces
from rllib_ext._upstream.sampling import CheckedSingleAgentRunner
from tests.rllib_ext.runner.support import (
    MIXED_SAMPLES,
    SMALL_MODEL,
    Wander,
    assert_same_as_stock,
    assert_same_episode,
    short_pendulum,
    small_config,
    transcript,
)


def flatten(*_):
    return FlattenObservations()


@pytest.mark.parametrize("lookback", [0, 1, 5, 1000])
@pytest.mark.parametrize("to_numpy", [True, False])
def test_chunks_and_lookback(lookback, to_numpy):
    assert_same_as_stock(small_config(episode_lookback_horizon=lookback, episodes_to_numpy=to_numpy))


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_calls(seed):
    random = np.random.default_rng(seed)
    samples = [
        {"num_episodes": int(random.integers(1, 6))}
        if random.random() < 0.15
        else {"num_timesteps": int(random.integers(1, 40)), "force_reset": random.random() < 0.1}
        for _ in range(20)
    ]
    config = small_config(
        Wander,
        num_envs_per_env_runner=int(random.integers(1, 6)),
        episode_lookback_horizon=int(random.integers(0, 6)),
        episodes_to_numpy=bool(seed % 2),
        env_to_module_connector=flatten,
    )
    assert_same_as_stock(config, samples)


@pytest.mark.parametrize("options", [{}, {"episodes_to_numpy": False}, {"env_to_module_connector": flatten}])
def test_whole_episodes(options):
    samples = [
        {"num_timesteps": 30},
        {"num_episodes": 2},
        {"num_episodes": 9},
        {"num_episodes": 0},
        {"num_timesteps": 40},
    ]
    assert_same_as_stock(small_config(**options), samples)


@pytest.mark.parametrize("mode", ["async", "vector_entry_point"])
def test_other_vector_envs(mode):
    assert_same_as_stock(small_config(gym_env_vectorize_mode=mode, num_envs_per_env_runner=2))


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_sizes_from_the_config(batch_mode):
    assert_same_as_stock(small_config(batch_mode=batch_mode, rollout_fragment_length=20), [{}, {}])


@pytest.mark.parametrize(("normalize", "clip"), [(True, False), (False, True), (False, False)])
def test_stored_actions_stay_in_the_modules_space(normalize, clip):
    config = small_config(Wander, env_to_module_connector=flatten)
    assert_same_as_stock(config.environment(normalize_actions=normalize, clip_actions=clip))


@pytest.mark.parametrize(
    ("config_class", "env"),
    [(DQNConfig, "CartPole-v1"), (IMPALAConfig, "CartPole-v1"), (SACConfig, short_pendulum)],
)
def test_other_algorithms_modules(config_class, env):
    config = small_config(env, config_class)
    if config_class is DQNConfig:
        config.training(epsilon=[(0, 1.0), (700, 0.0)])
    assert_same_as_stock(config)


class LearnsItsFirstState(DefaultPPOTorchRLModule):
    def get_initial_state(self):
        return tree.map_structure(
            lambda zeros: zeros + next(self.parameters()).detach().mean(), super().get_initial_state()
        )


@pytest.mark.parametrize("env", ["CartPole-v1", short_pendulum])
@pytest.mark.parametrize("to_numpy", [True, False])
def test_recurrent_modules(env, to_numpy):
    model = {**SMALL_MODEL, "use_lstm": True, "lstm_cell_size": 8, "lstm_num_layers": 2}
    config = small_config(env, episodes_to_numpy=to_numpy).rl_module(model_config=model)
    # Not both in one episode: the stock runner then casts the log-probabilities to integers.
    for explore in (True, False):
        assert_same_as_stock(config, [arguments | {"explore": explore} for arguments in MIXED_SAMPLES])


def test_a_recurrent_module_with_nested_actions():
    """The stock runner fails here: RLlib's distribution drops the time axis of a nested Discrete."""
    config = small_config(Wander, env_to_module_connector=flatten)
    config.rl_module(model_config={**SMALL_MODEL, "use_lstm": True, "lstm_cell_size": 8})
    for episode in BatchedEnvRunner(config=config).sample(num_episodes=6):
        actions = tree.map_structure(torch.from_numpy, episode.get_actions())
        inputs = torch.from_numpy(episode.get_extra_model_outputs("action_dist_inputs"))
        mean, log_std, *logits = inputs.split([2, 2, 3, 2, 4], dim=1)
        expected = torch.distributions.Normal(mean, log_std.exp()).log_prob(actions["move"]).sum(1)
        for part, chosen in zip(logits, [actions["pair"][0], *actions["pair"][1].T], strict=True):
            expected += part.log_softmax(1)[range(len(episode)), chosen]
        np.testing.assert_allclose(episode.get_extra_model_outputs("action_logp"), expected, rtol=1e-5)


def test_a_recurrent_pointer_on_a_normalised_pool():
    config = small_config().rl_module(model_config={**SMALL_MODEL, "use_lstm": True, "lstm_cell_size": 8})
    use_envpool(config, "Knapsack-v1", num_envs=3)
    roles = {"goods": Rows("weights", "values", "packed_items")}
    use_spaces(config, roles=roles, action_roles=IndexOf("goods"), action_mask=True, normalize=True)
    assert_same_as_stock(config, [{"num_timesteps": 60}] * 3)


def test_a_first_state_that_is_not_zero():
    spec = RLModuleSpec(module_class=LearnsItsFirstState)
    config = small_config().rl_module(rl_module_spec=spec, model_config={**SMALL_MODEL, "use_lstm": True})
    assert_same_as_stock(config, [{"num_timesteps": 300}])


class WithDropout(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.dropout = torch.nn.Dropout()

    def _forward(self, batch, **kwargs):
        outputs = super()._forward({"obs": self.dropout(batch["obs"])}, **kwargs)
        return {**outputs, "nested": {"seen": (batch["obs"].double(), batch["obs"][:, 0] > 0)}}


def test_a_module_with_modes_and_nested_outputs():
    config = small_config().rl_module(rl_module_spec=RLModuleSpec(module_class=WithDropout))
    stock, batched = assert_same_as_stock(config)
    assert batched.module.training == stock.module.training


@pytest.mark.parametrize("env", ["CartPole-v1", short_pendulum])
def test_random_actions(env):
    random = {"num_timesteps": 30, "random_actions": True}
    assert_same_as_stock(small_config(env), [random, random])
    # Where a chunk holds both kinds of action, the stock dtype depends on which came first.
    assert_same_as_stock(
        small_config(env), [random, {"num_timesteps": 30}, {"num_timesteps": 30}], dtypes=False
    )


def test_random_actions_may_follow_the_modules():
    runner = BatchedEnvRunner(config=small_config())
    for random in (False, True, False, False):
        for episode in runner.sample(num_timesteps=12, random_actions=random):
            episode.validate()
            assert ("action_logp" in episode.extra_model_outputs) != random
    assert episode.get_actions().dtype == np.int32


def test_exploration_may_be_switched_in_mid_episode():
    runner = BatchedEnvRunner(config=small_config(short_pendulum))
    for number, explore in enumerate((True, False, True)):
        for episode in runner.sample(num_timesteps=8, explore=explore):
            episode.validate()
            assert episode.t_started == 2 * number
            means = episode.get_extra_model_outputs("action_dist_inputs")[:, :1]
            assert np.array_equal(episode.get_actions(), means) != explore


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"de_mean_to_zero": False},
        {"de_std_to_one": False},
        {"clip_by_value": 0.5},
        {"update_stats": False},
    ],
)
def test_mean_std_filter(options):
    config = small_config(env_to_module_connector=lambda *_: MeanStdFilter(**options))
    stock, batched = assert_same_as_stock(config)
    np.testing.assert_equal(*(runner.get_state("env_to_module_connector") for runner in (stock, batched)))


def test_mean_std_filter_on_float64():
    def float64_cartpole(_):
        return gym.wrappers.DtypeObservation(gym.make("CartPole-v1"), np.float64)

    assert_same_as_stock(small_config(float64_cartpole, env_to_module_connector=lambda *_: MeanStdFilter()))


def test_connectors_in_a_row():
    def connectors(env, *_):
        spaces = env.single_observation_space, env.single_action_space
        return [FlattenObservations(*spaces, keys_to_remove=["pair"]), MeanStdFilter()]

    assert_same_as_stock(small_config(Wander, env_to_module_connector=connectors))


def test_metrics_of_more_episodes_than_the_window_holds():
    config = small_config().reporting(metrics_num_episodes_for_smoothing=3)
    assert_same_as_stock(config, [{"num_timesteps": 30}, {"num_timesteps": 400}, {"num_timesteps": 400}])


class Scorekeeper(RLlibCallback):
    def on_episode_end(self, *, episode, prev_episode_chunks, env, env_index, metrics_logger, **_):
        episode.custom_data["seen"] = {
            "is_numpy": episode.is_numpy,
            "earlier_steps": sum(map(len, prev_episode_chunks)),
            "env_steps": env.envs[env_index].unwrapped.steps,
        }
        episode.set_rewards(new_data=episode.get_rewards(-1) + 100, at_indices=-1)
        metrics_logger.log_value("finished", 1, reduce="sum")


@pytest.mark.parametrize("as_class", [True, False])
def test_episode_end_callbacks_see_and_change_the_same(as_class):
    config = small_config(Wander, env_to_module_connector=flatten)
    if as_class:
        config.callbacks(Scorekeeper)
    else:
        config.callbacks(on_episode_end=Scorekeeper().on_episode_end)
    assert_same_as_stock(config)


class Breaks(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.steps_left = config["steps"]

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left == -1:
            raise OSError("the simulator broke")
        return super().step(action)


def test_recovery_from_a_failed_env():
    config = small_config(Breaks).environment(env_config={"steps": 40})
    config.fault_tolerance(restart_failed_sub_environments=True)
    samples = [{"num_timesteps": 60}] * 6
    # At a failure, stock forgets the earlier chunks of episodes that have just ended.
    stock, _ = assert_same_as_stock(config, samples, oracle=CheckedSingleAgentRunner)
    for episodes, metrics in transcript(BatchedEnvRunner, config, samples)[1]:
        ends = [one.t for one in episodes if one.is_done]  # each step pays 1
        assert not ends or metrics["episode_return_mean",] == pytest.approx(np.mean(ends))
    assert stock.env.unwrapped.envs[0].get_wrapper_attr("steps_left") > 0


def test_a_runner_is_usable_after_an_error():
    runner = BatchedEnvRunner(
        config=small_config(Breaks, num_envs_per_env_runner=1).environment(env_config={"steps": 5})
    )
    with pytest.raises(RuntimeError):
        runner.sample(num_timesteps=10)
    episodes = runner.sample(num_timesteps=10)
    assert sum(map(len, episodes)) == 10
    assert episodes[0].t_started == 0


def test_chunks_own_their_data_and_serialise():
    runner = BatchedEnvRunner(config=small_config())
    chunks = runner.sample(num_timesteps=100)
    copies = pickle.loads(pickle.dumps(chunks))
    runner.sample(num_timesteps=100)
    for chunk, copy in zip(chunks, copies, strict=True):
        assert_same_episode(copy, chunk)
        assert chunk.observations.data.base is None
        restored = SingleAgentEpisode.from_state(chunk.get_state())
        np.testing.assert_array_equal(restored.get_observations(), chunk.get_observations())
