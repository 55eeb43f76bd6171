"""Plays a script of resets and actions on an env, a Gymnasium vector env or an SB3 VecEnv."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.doctor.sandbox.masks import MaskFollower, masks_as_one_info
from rl_bridges.doctor.sandbox.named_env import NamedKeywords
from rl_bridges.doctor.sandbox.randomness import PrivateRandomness
from rl_bridges.doctor.sandbox.snapshots import snapshot
from rl_bridges.doctor.sandbox.specs import SpecFollower
from rl_bridges.players.as_env import GameAsEnv
from rl_bridges.players.zoo_games import ZooGames
from rl_bridges.spaces.errors import brief

NEXT_STEP, SAME_STEP, DISABLED = "next-step", "same-step", "disabled"
FINAL_KEYS = ("final_obs", "final_observation")
# Frames are slow and large, so only the first few after the first few resets are taken.
_FRAMES_AFTER_A_RESET, _RESETS_WITH_FRAMES = 4, 3


@dataclass(frozen=True)
class Script:
    """Lists the moves after `reset(seed)`: a pickled action for a step, or None for a reset.

    After an episode's end the next move is a reset too, unless the env resets itself.
    """

    seed: int
    entropy: int
    moves: tuple[bytes | None, ...] = ()
    closes: bool = True
    """This is False once close() is known to fail, so that it does not spoil every run."""
    settings: bytes | None = None
    """These are pickled Settings or NamedKeywords, if the user gave the keywords of `use_spaces`."""


class Event(NamedTuple):
    """Holds what one call returned. A reset has no reward and no flags."""

    label: str
    obs: Any
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    info: Any = None
    frame: Any = None
    """It holds what `render()` gave afterwards, if it was called."""

    @property
    def is_step(self) -> bool:
        return self.label.startswith("step")

    @property
    def done(self) -> Any:
        if not self.is_step:
            return np.False_
        return np.logical_or(np.ravel(self.terminated), np.ravel(self.truncated))

    def copy(self) -> "Event":
        results = map(snapshot, (self.obs, self.reward, self.terminated, self.truncated))
        return Event._make((self.label, *results, snapshot(self.info, open_objects=False), self.frame))


class BrokenProtocol(Exception):
    """The env's interface is too far from Gymnasium's to go on. The arguments are a path and the evidence."""


class EnvDriver:
    def __init__(
        self, factory: Callable[[], Any], script: Script, announce: Callable[[str], None] = lambda _: None
    ) -> None:
        self.script = script
        self.randomness = PrivateRandomness(script.entropy)
        self._announce = announce
        announce("building the env")
        with self.randomness.installed():
            self.built = factory()
            if is_raw_petting_zoo(built := self.built):
                self.built = GameAsEnv(ZooGames(lambda: built, 1, False, 0), built)
        is_sb3 = hasattr(self.built, "env_method") and hasattr(self.built, "step_wait")
        self.env: Any = _FromSB3(self.built) if is_sb3 else self.built
        if not (callable(getattr(self.env, "reset", None)) and callable(getattr(self.env, "step", None))):
            raise BrokenProtocol("", f"expected an env from the factory, found {type(self.env).__name__}")
        is_vector = is_sb3 or isinstance(self.env, gym.vector.VectorEnv)
        self.num_envs: int | None = self.env.num_envs if is_vector else None
        self.autoreset = _declared_autoreset(self.env) if is_vector else DISABLED
        self.rewind()

    @cached_property
    def masks(self) -> MaskFollower | SpecFollower:
        if self.script.settings is not None:
            settings = cloudpickle.loads(self.script.settings)
            settings = settings.load_in_worker() if isinstance(settings, NamedKeywords) else settings
            if not isinstance(self.built, GameAsEnv):
                return SpecFollower(self.env, self.built, self.num_envs, settings)
            self.built.settings = settings
        return MaskFollower(self.env, self.built, self.num_envs)

    def rewind(self) -> None:
        self.calls = self._resets = self._calls_since_reset = 0
        self.last = Event("", None)

    def advance(self) -> Event:
        """Makes the script's next call. The result is the env's own objects, not a copy."""
        return self.play(self.script.moves[self.calls - 1] if self.calls else None)

    def play(self, move: bytes | None) -> Event:
        if not self.calls:
            self.last = self._reset(f"reset(seed={self.script.seed})", seed=self.script.seed)
        elif move is None:
            self.last = self._reset(f"reset() (call {self.calls})")
        elif self.autoreset == DISABLED and self.last.done.any():
            masked = {"options": {"reset_mask": self.last.done}} if self.num_envs else {}
            self.last = self._reset(f"reset() after an episode (call {self.calls})", **masked)
        else:
            self.last = self._step(self._legal(pickle.loads(move)))
        self.calls += 1
        self._resets += not self.last.is_step
        self._calls_since_reset = self._calls_since_reset + 1 if self.last.is_step else 0
        return self.last

    def with_frame(self, copy: Event) -> Event:
        """Renders the env as it is now, if the last call is one of those that get a frame."""
        if self._resets > _RESETS_WITH_FRAMES or self._calls_since_reset >= _FRAMES_AFTER_A_RESET:
            return copy
        mode = getattr(self.env, "render_mode", None)
        # Without a mode, many a hand-written env renders all the same. Others may refuse.
        is_attempt = mode is None and _declared_render_modes(self.env) == ["rgb_array"]
        if not is_attempt and (mode is None or mode == "human" or str(mode).endswith("_list")):
            return copy
        self._announce(f"render() after {copy.label}")
        with suppress(Exception) if is_attempt else nullcontext(), self.randomness.installed():
            return copy._replace(frame=snapshot(self.env.render()))
        return copy

    def close(self) -> None:
        self._announce("close()")
        if self.script.closes and hasattr(self.env, "close"):
            with self.randomness.installed():
                self.env.close()

    def _legal(self, action: Any) -> Any:
        """Picks a legal action anew in each run, since a faulty env may be in another state each time."""
        if self.masks.activity:
            self._announce(f"{self.masks.activity} (call {self.calls})")
        with self.randomness.installed() if self.masks.activity else nullcontext():
            last, salt = self.last, (self.script.seed, self.calls)
            return self.masks.legal(action, last.obs, last.info, last.done, salt)

    def _reset(self, label: str, **kwargs: Any) -> Event:
        self._announce(label)
        with self.randomness.installed():
            result = self.env.reset(**kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise BrokenProtocol("reset()", f"expected (obs, info), found {_outline(result)}")
        return Event(label, result[0], info=result[1])

    def _step(self, action: Any) -> Event:
        label = f"step() (call {self.calls})"
        self._announce(label)
        with self.randomness.installed():
            result = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            expected = "(obs, reward, terminated, truncated, info)"
            raise BrokenProtocol("step()", f"expected {expected}, found {_outline(result)}")
        return Event(label, *result)


def spaces_of(env: Any) -> dict[str, gym.Space]:
    """Returns the spaces of one env, also for a vector env."""
    prefix = "single_" if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "venv") else ""
    found = {}
    for subject, name in (("obs", "observation_space"), ("action", "action_space")):
        found[subject] = space = getattr(env, prefix + name, None)
        if not isinstance(space, gym.Space):
            raise BrokenProtocol(name, f"expected a gymnasium.Space as {prefix}{name}, found {brief(space)}")
    return found  # type: ignore[return-value]


def policys_space(env: Any) -> gym.Space:
    """Returns the observation space that a policy gets, which in a game is that of one seat."""
    return env.seats_space if isinstance(env, GameAsEnv) else spaces_of(env)["obs"]


def _outline(result: Any) -> str:
    return f"a tuple of {len(result)}" if isinstance(result, tuple) else type(result).__name__


def _declared_render_modes(env: Any) -> list[str]:
    metadata = getattr(env, "metadata", None)
    return list(metadata.get("render_modes") or ()) if isinstance(metadata, dict) else []


def _declared_autoreset(env: Any) -> str:
    metadata = getattr(env, "metadata", None)
    mode = metadata.get("autoreset_mode") if isinstance(metadata, dict) else None
    if mode is None:
        return SAME_STEP if gym.__version__.startswith("0.") else NEXT_STEP
    name = str(getattr(mode, "value", mode)).lower()
    return SAME_STEP if "same" in name else DISABLED if "disabled" in name else NEXT_STEP


class _FromSB3:
    """Gives a VecEnv Gymnasium's vector interface, and hands on the VecEnv's own arrays."""

    def __init__(self, venv: Any) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.render_mode, self.render = getattr(venv, "render_mode", None), venv.get_images
        self.metadata = {"autoreset_mode": SAME_STEP}
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = gym.vector.utils.batch_space(venv.observation_space, venv.num_envs)
        self.action_space = gym.vector.utils.batch_space(venv.action_space, venv.num_envs)

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        return self.venv.reset(), masks_as_one_info(self.venv.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, ...]:
        obs, rewards, dones, infos = self.venv.step(actions)
        truncated = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        finals = [info.get("terminal_observation") for info in infos]
        info = {"final_obs": finals} if any(final is not None for final in finals) else {}
        running = zip(infos, self.venv.unwrapped.reset_infos, dones, strict=True)
        info |= masks_as_one_info([first if done else latest for latest, first, done in running])
        return obs, rewards, dones & ~truncated, truncated, info

    def close(self) -> None:
        self.venv.close()
