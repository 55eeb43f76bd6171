"""use_envpool on single runners: exact data, seeds, threads, Atari and bad input."""

import itertools
import os

import envpool
import numpy as np
import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ext import BatchedEnvRunner, use_envpool
from rllib_ext.pool.seeds import pool_seeds
from tests.rllib_ext.runner.support import assert_same_as_stock, small_config

TINY_CNN = {"conv_filters": [[2, [8, 8], 8]], "head_fcnet_hiddens": []}


def pool_config(task="CartPole-v1", num_envs=4, **kwargs):
    return use_envpool(small_config(), task, num_envs=num_envs, **kwargs)


def pool_of(runner):
    return runner.env.unwrapped


def first_observations(runner):
    return {episode.get_observations(0).tobytes() for episode in runner.sample(num_timesteps=1)}


@pytest.mark.parametrize("task", ["CartPole-v1", "HalfCheetah-v4"])
def test_episodes_equal_the_stock_runners(task):
    config = pool_config(task, max_episode_steps=15)
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    assert_same_as_stock(config, [{"num_timesteps": 50}, {"num_episodes": 5}, *[{"num_timesteps": 70}] * 2])


def test_replaying_the_actions_in_a_raw_pool_gives_the_episodes():
    runner = BatchedEnvRunner(config=pool_config(max_episode_steps=20))
    chunks = [chunk for _ in range(5) for chunk in runner.sample(num_timesteps=60)]
    assert {(bool(chunk.is_terminated), bool(chunk.is_truncated)) for chunk in chunks} >= {(1, 0), (0, 1)}
    for env, seed in enumerate(pool_of(runner).seeds):
        raw = envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=seed, max_episode_steps=20)
        for chunk in (chunk for chunk in chunks if chunk.get_infos(0)["env_id"] == env):
            if chunk.t_started == 0:
                observations = [raw.reset()[0][0]]
            observations, rewards = observations[-1:], []
            for action in chunk.get_actions():
                observation, reward, terminated, truncated, _ = raw.step(np.array([action]))
                observations.append(observation[0])
                rewards.append(reward[0])
            np.testing.assert_array_equal(chunk.get_observations(), observations)
            np.testing.assert_array_equal(chunk.get_rewards(), rewards)
            assert (chunk.is_terminated, chunk.is_truncated) == (terminated[0], truncated[0])


class TestSeeds:
    @pytest.mark.parametrize("seed", [0, None])
    def test_no_two_sub_envs_start_alike(self, seed):
        config = pool_config().debugging(seed=seed).env_runners(num_env_runners=3)
        config.evaluation(evaluation_num_env_runners=1)
        evaluation = config.get_evaluation_config_object()
        runners = [BatchedEnvRunner(config=config, worker_index=index) for index in (1, 2, 3)]
        runners.append(BatchedEnvRunner(config=evaluation, worker_index=1))
        assert len(set().union(*map(first_observations, runners))) == 16

    @pytest.mark.parametrize("origin", [(0,), None])
    def test_seeds_cannot_collide_even_on_a_large_cluster(self, origin):
        seeds = [
            seed
            for in_evaluation, num_runners, num_envs in ((False, 500, 512), (True, 50, 300))
            for index in range(num_runners + 1)
            for seed in pool_seeds(
                num_envs=num_envs,
                worker_index=index,
                num_runners=num_runners,
                in_evaluation=in_evaluation,
                origin=origin,
            )
        ]
        assert len(set(seeds)) == len(seeds)
        assert 0 <= min(seeds) < max(seeds) < 2**31

    @pytest.mark.parametrize(("seeds", "distinct"), [((5, 5), 4), ((5, 6), 8), ((None, None), 8)])
    def test_only_the_same_seed_repeats_a_run(self, seeds, distinct):
        config = pool_config()
        starts = [first_observations(BatchedEnvRunner(config=config.debugging(seed=seed))) for seed in seeds]
        assert len(set().union(*starts)) == distinct

    def test_batches_of_whole_episodes_do_not_replay(self):
        runner = BatchedEnvRunner(config=pool_config(num_envs=1))
        assert len({runner.sample(num_episodes=1)[0].get_observations(0).tobytes() for _ in range(3)}) == 3

    def test_the_pool_after_a_failure_does_not_replay(self):
        runner = BatchedEnvRunner(config=pool_config().fault_tolerance(restart_failed_sub_environments=True))
        before = first_observations(runner)
        pool_of(runner).pool.close()
        after = first_observations(runner)
        assert len(before | after) == 8

    def test_a_restored_runner_does_not_replay(self):
        fresh, restored = (BatchedEnvRunner(config=pool_config()) for _ in range(2))
        restored.set_state({"num_env_steps_sampled_lifetime": 1000})
        assert len(first_observations(fresh) | first_observations(restored)) == 8


class TestThreads:
    def test_a_remote_runner_has_as_many_as_cpus(self, local_ray):
        def threads(runner):
            runner.sample(num_timesteps=1)
            return pool_of(runner).pool.pool.config["num_threads"]

        actor = ray.remote(num_cpus=3)(BatchedEnvRunner).remote(config=pool_config(), worker_index=1)
        assert ray.get(actor.apply.remote(threads)) == 3
        ray.kill(actor)

    @pytest.mark.parametrize(
        ("options", "expected"), [({}, min(4, len(os.sched_getaffinity(0)))), ({"num_threads": 3}, 3)]
    )
    def test_a_driver_uses_its_cores_unless_told(self, options, expected):
        runner = BatchedEnvRunner(config=pool_config(**options))
        runner.sample(num_timesteps=1)
        assert pool_of(runner).pool.pool.config["num_threads"] == expected


class TestAtari:
    def test_frames_reach_the_cnn_channels_last(self):
        config = pool_config("Pong-v5", 1, img_height=48, img_width=32).rl_module(model_config=TINY_CNN)
        runner = BatchedEnvRunner(config=config)
        convolution = next(layer for layer in runner.module.modules() if type(layer).__name__ == "Conv2d")
        seen = []
        cnn = next(layer for layer in runner.module.modules() if type(layer).__name__ == "TorchCNN")
        cnn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
        (chunk,) = runner.sample(num_timesteps=5)

        seed = pool_of(runner).seeds[0]
        raw = envpool.make_gymnasium("Pong-v5", num_envs=1, seed=seed, img_height=48, img_width=32)
        frames = [raw.reset()[0][0], *(raw.step(np.array([action]))[0][0] for action in chunk.get_actions())]
        np.testing.assert_array_equal(chunk.get_observations(), np.moveaxis(frames, 1, -1), strict=True)
        np.testing.assert_allclose(np.stack(seen), chunk.get_observations()[:-1] / 255, rtol=1e-6)
        assert convolution.in_channels == 4
        assert chunk.observation_space.contains(chunk.get_observations(0))

    def test_an_image_with_its_channels_last_stays_as_it_is(self):
        runner = BatchedEnvRunner(config=pool_config("CarRacing-v2", 1).rl_module(model_config=TINY_CNN))
        (chunk,) = runner.sample(num_timesteps=1)
        raw = envpool.make_gymnasium("CarRacing-v2", num_envs=1, seed=pool_of(runner).seeds[0])
        np.testing.assert_array_equal(chunk.get_observations(0), raw.reset()[0][0], strict=True)

    @pytest.mark.parametrize("limit", [27000, 250])
    def test_scores_are_whole_unclipped_games(self, limit):
        small = {"img_height": 8, "img_width": 8, "stack_num": 1, "max_episode_steps": limit}
        config = pool_config("SpaceInvaders-v5", 1, episodic_life=True, reward_clip=True, **small)
        runner = BatchedEnvRunner(config=config.rl_module(model_config=TINY_CNN))
        lives = runner.sample(num_timesteps=1200, random_actions=True)
        metrics = runner.get_metrics()

        # The oracle plays the same actions in a pool that clips nothing.
        seed = pool_of(runner).seeds[0]
        raw = envpool.make_gymnasium("SpaceInvaders-v5", num_envs=1, seed=seed, episodic_life=True, **small)
        raw.reset()
        scores, score = [], 0.0
        for life in lives:
            for action in life.get_actions():
                _, reward, _, truncated, info = raw.step(np.array([action]))
                score += reward[0]
            if life.is_done and (info["lives"][0] == 0 or truncated[0]):
                scores, score = [*scores, score], 0.0
            raw.step(np.array([0]))
        assert metrics["num_games"].peek() == len(scores) < metrics["num_episodes"].peek()
        assert metrics["game_score_mean"].peek() == pytest.approx(np.mean(scores))
        assert metrics["game_score_max"].peek() == max(scores) > metrics["episode_return_max"].peek()

    def test_evaluation_can_play_whole_games(self):
        small = {"img_height": 8, "img_width": 8, "stack_num": 1}
        config = pool_config(
            "Breakout-v5", 1, episodic_life=True, eval_kwargs={"episodic_life": False}, **small
        )
        config.rl_module(model_config=TINY_CNN)
        lives_left = [
            BatchedEnvRunner(config=one).sample(num_episodes=1, random_actions=True)[0].get_infos(-1)["lives"]
            for one in (config, config.get_evaluation_config_object())
        ]
        assert lives_left == [4, 0]


class TestBadInput:
    @pytest.mark.parametrize(
        ("task", "options", "message"),
        [
            ("Cartpole-v1", {}, "Did you mean CartPole-v1"),
            ("CartPole-v1", {"num_envs": 0}, "num_envs: expected"),
            ("CartPole-v1", {"num_envs": 2.5}, "num_envs: expected"),
            ("CartPole-v1", {"episodic_life": True}, "no option 'episodic_life'"),
            ("CartPole-v1", {"eval_kwargs": {"max_steps": 1}}, "no option 'max_steps'"),
            ("CartPole-v1", {"eval_kwargs": [1]}, "eval_kwargs: expected a dict"),
            ("CartPole-v1", {"seed": 1}, r"config.debugging\(seed"),
            ("CartPole-v1", {"eval_kwargs": {"env_seed": [1]}}, r"config.debugging\(seed"),
            ("CartPole-v1", {"batch_size": 1}, "steps all of a runner's envs together"),
            ("Pong-v5", {"eval_kwargs": {"stack_num": 2}}, "eval_kwargs change the observation space"),
        ],
    )
    def test_it_fails_at_once_and_leaves_the_config_alone(self, task, options, message):
        config = PPOConfig().environment("Acrobot-v1")
        with pytest.raises((TypeError, ValueError), match=message):
            use_envpool(config, task, **{"num_envs": 2, **options})
        assert (config.env, config.env_runner_cls) == ("Acrobot-v1", None)

    def test_another_vectorize_mode(self):
        with pytest.raises(ValueError, match="vector_entry_point"):
            BatchedEnvRunner(config=pool_config().env_runners(gym_env_vectorize_mode="sync"))

    def test_a_later_callback_does_not_unseat_the_pool(self):
        config = pool_config().callbacks(on_environment_created=lambda **_: None)
        expected = first_observations(BatchedEnvRunner(config=pool_config()))
        assert first_observations(BatchedEnvRunner(config=config)) == expected
        assert first_observations(SingleAgentEnvRunner(config=config)) == expected


def test_earlier_callbacks_stay_and_a_second_call_replaces_the_first():
    calls = itertools.count()
    config = small_config().callbacks(on_environment_created=lambda **_: next(calls))
    use_envpool(config, "Pong-v5", num_envs=2, episodic_life=True)
    assert use_envpool(config, "Acrobot-v1", num_envs=3) is config
    runner = BatchedEnvRunner(config=config)
    assert [chunk.get_observations().shape for chunk in runner.sample(num_timesteps=1)] == [(2, 6)] * 3
    assert next(calls) == 1
