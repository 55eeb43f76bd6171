"""Repairs robosuite 1.5. Importing this module neither imports nor changes robosuite."""

from rl_bridges.compat.robosuite.env import make_env
from rl_bridges.compat.robosuite.rendering import fix_rendering

__all__ = ["fix_rendering", "make_env"]
