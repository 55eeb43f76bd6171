"""A video holds the frames of greedy play, as an env alone renders them."""

import envpool
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges.pool import make_vec
from tests.export.support import shaken, tianshou_actions
from tests.masked import StrictWithMethod, keywords_for
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built, small

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

POINTER = {"case": "pointer among other choices", "source": "env"}


class Shown(StrictWithMethod):
    """Its frames have odd sides, and show the time, the level and the last action."""

    render_mode = "rgb_array"

    def reset(self, **arguments):
        self.action = -1
        return super().reset(**arguments)

    def step(self, action):
        self.action = action
        return super().step(action)

    def render(self):
        return np.full((9, 15, 3), [40 * self.time, 30 * (self.action + 1), 200], np.uint8)


class PoolOfOne:
    def __init__(self, task, seed, **options):
        self.pool = envpool.make_gymnasium(task, num_envs=1, seed=seed, render_mode="rgb_array", **options)

    def reset(self, seed):
        return self.pool.reset()[0][0], {}

    def step(self, action):
        return *(one[0] for one in self.pool.step(np.array([action]))[:4]), {}

    def render(self):
        return self.pool.render()[0]


def played(env, policy, episodes):
    frames, returns = [], []
    for episode in range(episodes):
        obs, is_over, total = env.reset(seed=None if episode else 3)[0], False, 0.0
        frames.append(env.render())
        while not is_over:
            info = {"action_masks": env.action_masks()} if isinstance(env, Shown) else {}
            obs, reward, terminated, truncated, _ = env.step(policy(obs, info))
            frames.append(env.render())
            is_over, total = terminated or truncated, total + float(reward)
        returns.append(total)
    return np.array(frames), returns


def assert_shows(file, returns, oracle):
    frames, expected = oracle
    assert returns == expected
    with imageio.get_reader(file) as reader:
        found = np.array([frame[: frames.shape[1], : frames.shape[2], :3] for frame in reader], int)
    assert found.shape == frames.shape
    assert np.abs(found - frames).mean(axis=(1, 2, 3)).max() < (3 if file.suffix == ".mp4" else 0.01)


@pytest.mark.usefixtures("local_ray")
def test_rllib_records_a_pool_and_its_callbacks_can_render_it(tmp_path):
    class Renders(RLlibCallback):
        def on_episode_step(self, *, env, env_index, **_):
            frames.append((env.unwrapped.envs[env_index].render(), env.unwrapped.render()[env_index]))

    frames, config = [], small().callbacks(Renders)
    rllib_ext.use_envpool(
        config, "CartPole-v1", num_envs=2, render_mode="rgb_array", eval_kwargs={"max_episode_steps": 6}
    )
    with built(rllib_ext.use_spaces(config, normalize=True)) as algorithm:
        algorithm.train()
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    assert frames and all(np.array_equal(*pair) for pair in frames)
    returns = rllib_ext.record_video(checkpoint, file := tmp_path / "videos" / "a.mp4", episodes=2, seed=3)
    assert returns == [6, 6]
    oracle = PoolOfOne("CartPole-v1", 3, max_episode_steps=6)
    assert_shows(file, returns, played(oracle, rllib_ext.load_policy(checkpoint), 2))
    with pytest.raises(ValueError, match="has 2"):
        rllib_ext.record_video(checkpoint, file, make_vec("CartPole-v1", 2, render_mode="rgb_array"))


@pytest.mark.usefixtures("local_ray")
def test_rllib_records_an_env_with_a_mask_and_a_gymnasium_id(tmp_path):
    config = rllib_ext.use_spaces(small(env=Shown, **POINTER), **keywords_for(POINTER["case"], "env"))
    for name, one in {"own": config, "id": small(env="CartPole-v1")}.items():
        with built(one) as algorithm:
            algorithm.save_to_path(str(tmp_path / name))
    with pytest.raises(ValueError, match="Pass env"):
        rllib_ext.record_video(tmp_path / "own", tmp_path / "a.gif")
    returns = rllib_ext.record_video(tmp_path / "own", tmp_path / "a.gif", Shown(POINTER), episodes=3, seed=3)
    assert_shows(
        tmp_path / "a.gif", returns, played(Shown(POINTER), rllib_ext.load_policy(tmp_path / "own"), 3)
    )
    assert rllib_ext.record_video(tmp_path / "id", tmp_path / "b.gif", max_steps=4) == [4]


@pytest.mark.parametrize(("is_pool", "name"), [(True, "a.mp4"), (False, "a.gif"), (False, "a.MP4")])
def test_tianshou_records_and_changes_nothing(is_pool, name, tmp_path):
    if is_pool:
        shown, oracle = (
            tianshou_ext.EnvPoolVectorEnv.make("CartPole-v1", 1, render_mode="rgb_array"),
            PoolOfOne("CartPole-v1", 3),
        )
        envs = tianshou_ext.use_spaces(
            tianshou_ext.EnvPoolVectorEnv.make("CartPole-v1", 4, 0), normalize=True
        )
    else:
        shown, oracle, keywords = Shown(POINTER), Shown(POINTER), keywords_for(POINTER["case"], "env")
        envs = tianshou_ext.use_spaces(
            DummyVectorEnv([lambda: Shown(POINTER)] * 4), normalize=True, **keywords
        )
    envs.reset()
    torch.manual_seed(0)
    algorithm, before = tianshou_ext.make_algorithm(PPO, envs), envs.bridge.normalizer.get_state()
    returns = tianshou_ext.record_video(shaken(algorithm), file := tmp_path / name, shown, episodes=2, seed=3)
    assert not algorithm.policy.deterministic_eval
    np.testing.assert_equal(envs.bridge.normalizer.get_state(), before)

    def greedy(obs, info):
        return tianshou_actions(algorithm.policy, envs.bridge, [obs], [info])[0]

    frames = played(oracle, greedy, 2)
    assert_shows(file.rename(file.with_suffix(file.suffix.lower())), returns, frames)


def test_bad_requests_leave_an_earlier_video_alone(tmp_path):
    class GoesDark(gym.Wrapper):
        def render(self):
            return (
                None if self.unwrapped.state[1] > 0.1 or self.unwrapped.state[1] < -0.1 else super().render()
            )

    envs = tianshou_ext.use_spaces(DummyVectorEnv([lambda: gym.make("CartPole-v1")]))
    algorithm, env = tianshou_ext.make_algorithm(PPO, envs), gym.make("CartPole-v1", render_mode="rgb_array")
    (file := tmp_path / "a.gif").write_text("earlier")
    for arguments, message in [
        ({"file": tmp_path / "a.avi"}, "ends in .mp4 or .gif"),
        ({"env": envs}, "render_mode"),
        ({"episodes": 0}, "episodes"),
        ({"fps": 0}, "fps"),
        ({"env": GoesDark(env)}, "found None"),
    ]:
        with pytest.raises(ValueError, match=message):
            tianshou_ext.record_video(algorithm, **{"file": file, "env": env} | arguments)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"
