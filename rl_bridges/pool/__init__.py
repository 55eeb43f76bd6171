"""Guards EnvPool against bad input. Only this package talks to EnvPool, which it imports on first use."""

from rl_bridges.pool.pool import Pool
from rl_bridges.pool.recipe import Recipe
from rl_bridges.pool.vector import PoolVectorEnv, make_vec
from rl_bridges.spaces.formats import publish

__all__ = ["make_vec"]


publish(__name__, Pool, PoolVectorEnv, Recipe)
