"""Records videos of a policy."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import torch
from tianshou.env import DummyVectorEnv

from rl_bridges.bridge.notes import note_on
from rl_bridges.video import check_request, require_frames, write_video
from tianshou_ext._columns import from_rows
from tianshou_ext._sub_envs import is_vector_env, layers, replacing
from tianshou_ext.runner.acting import Decider
from tianshou_ext.spaces.bridge import SERVED_BY
from tianshou_ext.spaces.configure import use_spaces
from tianshou_ext.spaces.venv import SpacesVectorEnv


def record_video(
    algorithm: Any,
    file: str | os.PathLike[str],
    env: Any,
    *,
    episodes: int = 1,
    seed: int | None = 0,
    max_steps: int = 2000,
    fps: float | None = None,
) -> list[float]:
    """Records an algorithm's greedy play, and returns each episode's return.

    Args:
        algorithm: One of Tianshou's, or its policy.
        file: Its name ends in .mp4 or .gif.
        env: An env, or a vector env of one, with `render_mode="rgb_array"`. If the policy was built for envs
            in `use_spaces`, it is encoded like those. No statistics change.
        episodes: How many are recorded, one after another.
        seed: That of the first reset.
        max_steps: An episode is cut after so many.
        fps: Frames per second: by default the env's `render_fps`, or 30.
    """
    path, policy = check_request(file, episodes, max_steps, fps), getattr(algorithm, "policy", algorithm)
    envs = DummyVectorEnv([lambda: env]) if isinstance(env, gym.Env) else env
    if not is_vector_env(envs):
        raise TypeError(f"env: expected a Gymnasium env or one of Tianshou's vector envs, found {env!r}")
    if len(envs) != 1:
        raise ValueError(f"A video shows one env, but this vector env has {len(envs)}.")
    require_frames(envs.get_env_attr("render_mode")[0])
    bridge = note_on(policy.action_space, SERVED_BY)
    if bridge and not any(isinstance(layer, SpacesVectorEnv) for layer in layers(envs)):
        envs = use_spaces(envs, like=bridge)
    decider, returns = Decider(policy, exploration_noise=False), []

    def frames() -> Iterator[Any]:
        for episode in range(episodes):
            (obs, info), hidden = envs.reset(**{} if episode or seed is None else {"seed": seed}), None
            returns.append(0.0)
            yield envs.render()[0]
            for _ in range(max_steps):
                decision = decider.decide(from_rows(obs), info, hidden)
                obs, reward, terminated, truncated, info = envs.step(decision.env_act)
                hidden = decision.hidden
                returns[-1] += float(reward[0])
                yield envs.render()[0]
                if terminated[0] or truncated[0]:
                    break

    with ExitStack() as stack, decider, torch.no_grad():
        settings = [(policy, "deterministic_eval", True), (policy, "is_within_training_step", False)]
        for owner, name, value in settings + [(layer, "update_obs_rms", False) for layer in layers(envs)]:
            if name in vars(owner):
                stack.enter_context(replacing(owner, name, value))
        write_video(path, frames(), fps, envs.get_env_attr("metadata")[0])
    return returns
