"""Guards EnvPool against bad input. Only this package talks to EnvPool, which it imports on first use."""

from rl_bridges.pool.vector import make_vec

__all__ = ["make_vec"]
