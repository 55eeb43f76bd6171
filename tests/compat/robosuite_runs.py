"""Records camera frames of two different scenes. A script, since the backend and the repair are per process.

usage: robosuite_runs.py solo|stock|repaired FILE HARD_TASK SOFT_TASK
"""

import gc
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import robosuite

CAMERAS = ["agentview", "robot0_eye_in_hand"]
KEYS = [f"{camera}_image" for camera in CAMERAS]
SETTINGS = {"robots": "Panda", "camera_names": CAMERAS, "camera_heights": 48, "camera_widths": 64}
ACTION = np.full(7, 0.5, np.float32)
CALLS = ["seed", "step", "step", "reset", "step"]


def frames_of(obs):
    return np.stack([obs[key] for key in KEYS], axis=-4)


def call_directly(env, call, seed):
    if call == "step":
        return env.step(ACTION.astype(float))[0]
    hard_reset = env.hard_reset
    if call == "seed":
        env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        env.hard_reset = True
    obs = env.reset()
    env.hard_reset = hard_reset
    return obs


def solo(scenes):
    """The oracle: robosuite as it is. With no collection, its newest context is current and intact."""
    gc.disable()
    runs = []
    for seed, (task, hard_reset) in enumerate(scenes):
        env = robosuite.make(task, hard_reset=hard_reset, **SETTINGS)
        runs.append([frames_of(call_directly(env, call, seed)) for call in CALLS])
    return np.array(runs).swapaxes(0, 1)


def side_by_side(scenes):
    envs = [robosuite.make(task, hard_reset=hard_reset, **SETTINGS) for task, hard_reset in scenes]
    frames = []
    for call in CALLS:
        frames.append([frames_of(call_directly(env, call, seed)) for seed, env in enumerate(envs)])
        gc.collect()
    return np.array(frames)


class Collecting(gym.ObservationWrapper):
    def observation(self, observation):
        gc.collect()
        return observation


def vectorised(vector_class, scenes):
    from rl_bridges.compat.robosuite import make_env

    def make(task, hard_reset):
        return Collecting(
            gym.wrappers.FilterObservation(make_env(task, hard_reset=hard_reset, **SETTINGS), KEYS)
        )

    envs = vector_class([partial(make, *scene) for scene in scenes])
    calls = {
        "seed": lambda: envs.reset(seed=0),
        "reset": envs.reset,
        "step": lambda: envs.step(np.stack([ACTION, ACTION])),
    }
    frames = np.array([frames_of(calls[call]()[0]) for call in CALLS])
    envs.close()
    return frames


if __name__ == "__main__":
    mode, file, hard_task, soft_task = sys.argv[1:]
    scenes = [(hard_task, True), (soft_task, False)]
    gc.freeze()
    if mode == "repaired":
        from rl_bridges.compat.robosuite import fix_rendering

        fix_rendering()
        runs = {"fix_rendering": side_by_side(scenes), "sync": vectorised(gym.vector.SyncVectorEnv, scenes)}
        # Forked from a process that has rendered, which is Gymnasium's default on Linux.
        runs["async"] = vectorised(partial(gym.vector.AsyncVectorEnv, context="fork"), scenes)
    else:
        runs = {mode: {"solo": solo, "stock": side_by_side}[mode](scenes)}
    np.savez(file, **runs)
