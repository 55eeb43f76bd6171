"""Records videos of a checkpoint's policy."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rl_bridges.bridge.masking.sources import results_of_methods, row_of_infos
from rl_bridges.pool import make_vec
from rl_bridges.video import check_request, require_frames, write_video
from rllib_ext.pool.env import saved_pool_options
from rllib_ext.serving.checkpoints import opened
from rllib_ext.serving.policy import load_policy
from rllib_ext.settings import SEARCHED


def record_video(
    checkpoint: Any,
    file: str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = 1,
    seed: int | None = 0,
    max_steps: int = 2000,
    fps: float | None = None,
) -> list[float]:
    """Records the greedy play of a single-agent checkpoint, and returns each episode's return.

    Args:
        checkpoint: What `algorithm.save()` or `save_to_path()` returned, or its path.
        file: Its name ends in .mp4 or .gif.
        env: An env, or a vector env of one, with `render_mode="rgb_array"`. By default, the checkpoint's
            EnvPool task with its evaluation options, or its Gymnasium id.
        episodes: How many are recorded, one after another.
        seed: That of the first reset.
        max_steps: An episode is cut after so many.
        fps: Frames per second: by default the env's `render_fps`, or 30.
    """
    path, policy = check_request(file, episodes, max_steps, fps), load_policy(checkpoint)
    returns: list[float] = []
    with ExitStack() as stack:
        if env is None:
            with opened(checkpoint) as saved:
                env = stack.enter_context(closing(_env_of(saved.config())))
        env = _Single(env) if isinstance(env, gym.vector.VectorEnv) else env
        require_frames(getattr(env, "render_mode", None))

        def frames() -> Iterator[Any]:
            for episode in range(episodes):
                obs, info = env.reset(seed=None if episode else seed)
                policy.reset()
                returns.append(0.0)
                reward = None
                yield env.render()
                for _ in range(max_steps):
                    masks = results_of_methods(env, policy.mask_methods)
                    obs, reward, terminated, truncated, info = env.step(
                        policy(obs, {**info, **masks}, reward)
                    )
                    returns[-1] += float(reward)
                    yield env.render()
                    if terminated or truncated:
                        break

        write_video(path, frames(), fps, env.metadata)
    return returns


def _env_of(config: dict[str, Any]) -> Any:
    if pool := saved_pool_options(config, in_evaluation=True):
        task, options = pool
        return make_vec(task, 1, **options | {"render_mode": "rgb_array"})
    source = getattr(config["env"], "source", config["env"])
    if not (isinstance(source, str) and (source in gym.registry or ":" in source)):
        raise ValueError(
            'This checkpoint\'s env is no Gymnasium id. Pass env, made with render_mode="rgb_array".'
        )
    options = {key: value for key, value in config["env_config"].items() if key != SEARCHED}
    options["render_mode"] = "rgb_array"
    return gym.make(source, **options)


class _Single:
    """Shows a vector env of one as an env."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        if envs.num_envs != 1:
            raise ValueError(f"A video shows one env, but this vector env has {envs.num_envs}.")
        self._envs, self.render_mode, self.metadata = envs, envs.render_mode, envs.metadata
        self.env = next(iter(getattr(envs.unwrapped, "envs", ())), None)  # where a mask's method is found

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        obs, info = self._envs.reset(seed=seed)
        return next(iterate(self._envs.observation_space, obs)), row_of_infos(info, 0)

    def step(self, action: Any) -> tuple[Any, ...]:
        space = self._envs.single_action_space
        obs, *numbers, info = self._envs.step(concatenate(space, [action], create_empty_array(space, 1)))
        return (
            next(iterate(self._envs.observation_space, obs)),
            *(one[0] for one in numbers),
            row_of_infos(info, 0),
        )

    def render(self) -> Any:
        return self._envs.render()[0]  # type: ignore[index]
