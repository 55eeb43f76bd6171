"""Provides VecEnvs for Stable-Baselines3: one over a pool, and wrappers for imitation."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ImportError(
        "stable_baselines3 is not installed. Install it with: pip install stable-baselines3",
        name="stable_baselines3",
    )

from rl_bridges.compat.sb3.pool import EnvPoolVecEnv
from rl_bridges.compat.sb3.wrappers import VecAlignObservation, VecEpisodeRecorder

__all__ = ["EnvPoolVecEnv", "VecAlignObservation", "VecEpisodeRecorder"]
