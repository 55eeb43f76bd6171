"""One healthy env, and small variations that each have one fault."""

import copy
import os
import random
import signal
import threading
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Walk(gym.Env):
    """A position that drifts with the action, and a picture of it. Episodes last six steps."""

    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            cam=spaces.Box(0, 255, (6, 8, 3), np.uint8), pos=spaces.Box(-10, 10, (2,), np.float32)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.pos = self.start()
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.pos = self.pos + action - 1
        return self.observe(), 1.0, self.steps >= 6, False, {}

    def start(self):
        return self.np_random.uniform(-1, 1, 2)

    def picture(self):
        return np.full((6, 8, 3), int(128 + 10 * self.pos[0]), np.uint8)

    def observe(self):
        return {"cam": self.picture(), "pos": self.pos.astype(np.float32)}


class Endless(Walk):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}


class Segfaults(Walk):
    def step(self, action):
        if self.steps == 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().step(action)


class Raises(Walk):
    def reset(self, *, seed=None, options=None):
        raise KeyError("no such level")


class FailsToClose(Walk):
    def close(self):
        os._exit(3)


class Hangs(Walk):
    def step(self, action):
        if self.steps == 3:
            time.sleep(3600)
        return super().step(action)


class BadBasics(Walk):
    metadata = None

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, np.array([reward]), int(terminated), truncated, None


class OldStep(Walk):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class BadValues(Walk):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            {name: spaces.Box(-1, 1, (2,)) for name in ("dtype", "shape", "bounds", "nan", "fine")}
        )

    def observe(self):
        fine = np.zeros(2, np.float32)
        return {
            "dtype": np.zeros(2),
            "shape": np.zeros(3, np.float32),
            "bounds": fine + (self.steps == 4) * np.float32(2),
            "nan": fine + np.float32(np.nan if self.steps == 5 else 0),
            "fine": fine,
        }


class ReusesBuffer(Walk):
    def picture(self):
        if not self.steps:
            self.frame = np.empty((6, 8, 3), np.uint8)
        self.frame[:] = super().picture()
        return self.frame


class ReusesInfo(Walk):
    def step(self, action):
        self.info = getattr(self, "info", {})
        self.info["steps"] = self.steps
        return *super().step(action)[:4], self.info


class ResetOverwrites(Walk):
    def picture(self):
        if self.steps or not hasattr(self, "frame"):
            self.frame = np.empty((6, 8, 3), np.uint8)
        self.frame[:] = super().picture()
        return self.frame


class SeedsNumpy(Walk):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def start(self):
        return np.random.uniform(-1, 1, 2)


class DrawsFromRandom(Walk):
    def start(self):
        return np.array([random.random(), 0.0])


class IgnoresSeed(Walk):
    def start(self):
        return np.random.default_rng().uniform(-1, 1, 2)


class RemembersEpisodes(Walk):
    episodes = 0

    def start(self):
        self.episodes += 1
        return super().start() / self.episodes


class ReadsClock(Walk):
    def start(self):
        return np.array([time.time_ns() % 999_983 / 1e6, 0])


class KeysFromSet(Walk):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            rig=spaces.Dict([(key, self.observation_space[key]) for key in {"cam", "pos"}])
        )

    def observe(self):
        return {"rig": super().observe()}


class StartFromHash(Walk):
    def start(self):
        return super().start() * (hash("level") % 1000) / 1000


class CharsetFromSet(Walk):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Text(4, charset=frozenset("abcdefgh"))

    def observe(self):
        return "abc"


class SharedCamera(Walk):
    """Draws through whichever env was built last, as robosuite does."""

    def __init__(self):
        super().__init__()
        SharedCamera.current = self

    def picture(self):
        return Walk.picture(self.current if hasattr(self.current, "pos") else self)


class SharedCameraIgnoringSeed(SharedCamera, IgnoresSeed):
    pass


class _Context:
    def __init__(self, owner):
        self.owner, self.cycle = owner, self

    def __del__(self):
        self.owner.blank = True


class FreedByCollector(Walk):
    """A reset orphans an object whose finaliser breaks the camera."""

    def start(self):
        self.context, self.blank = _Context(self), False
        return super().start()

    def picture(self):
        return super().picture() * (not self.blank)


class OnePerProcess(Walk):
    running: ClassVar[list] = []

    def start(self):
        if any(other is not self for other in self.running):
            raise RuntimeError("the simulator is in use")
        self.running.append(self)
        return super().start()


def shared_env():
    env = Walk()
    return lambda: gym.Wrapper(env)


def holding_a_lock():
    lock = threading.Lock()
    return lambda: lock and Walk()


locked = holding_a_lock()


def vector(actual, declared=None, env=Walk):
    envs = SyncVectorEnv([env, env], autoreset_mode=actual)
    envs.metadata = {"autoreset_mode": declared or actual}
    return envs


class DropsFinal(gym.vector.VectorWrapper):
    def step(self, actions):
        obs, reward, terminated, truncated, _ = self.env.step(actions)
        return obs, reward * 0, terminated, truncated, {}


class FinalIsNextFirst(gym.vector.VectorWrapper):
    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        for row in np.flatnonzero(terminated):
            info["final_obs"][row] = {key: copy.copy(batch[row]) for key, batch in obs.items()}
        return obs, reward, terminated, truncated, info


class SwapsActions(gym.vector.VectorWrapper):
    def step(self, actions):
        return self.env.step(actions[::-1])


NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED

ragged_space = spaces.Dict(me=spaces.Box(0, 1, (2,)), others=spaces.Sequence(spaces.Discrete(3)))
channels_first = spaces.Dict(cam=spaces.Box(0, 255, (3, 6, 8), np.uint8), pos=spaces.Box(-10, 10, (2,)))


def noisy():
    print("loading assets")
    return IgnoresSeed()
