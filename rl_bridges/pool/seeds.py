import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_bridges.spaces.errors import brief

Seed = int | Sequence[int] | np.ndarray | None

# EnvPool takes int32 seeds, and Atari reads a negative one as "use the clock".
_SEED_LIMIT = 2**31


def spread_seed(seed: Seed, count: int) -> list[int]:
    """Gives `seed + i` for an int, one each for a list, and fresh entropy for None."""
    if seed is None:
        seed = secrets.randbelow(_SEED_LIMIT)
    if not is_seed_list(seed):
        first = check_seed(seed)
        return [(first + offset) % _SEED_LIMIT for offset in range(count)]
    return [check_seed(one) for one in _one_each(seed, count)]


def seeds_by_env(seed: Any, ids: Sequence[int]) -> dict[int, int]:
    """Maps the envs that `reset(seed=...)` reseeds to their seeds. None, alone or in a list, reseeds none."""
    if seed is None:
        return {}
    if not is_seed_list(seed):
        first = check_seed(seed)
        return {env: (first + env) % _SEED_LIMIT for env in ids}
    pairs = zip(ids, _one_each(seed, len(ids)), strict=True)
    return {env: check_seed(one) for env, one in pairs if one is not None}


def is_seed_list(seed: object) -> bool:
    return isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim > 0)


def check_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise TypeError(f"seed: expected an int, found {brief(seed)}")
    if seed < 0:
        raise ValueError(f"seed: expected 0 or more, found {seed}")
    return int(seed) % _SEED_LIMIT


def _one_each(seeds: Any, count: int) -> list[Any]:
    if len(seeds) != count:
        raise ValueError(f"seed: expected one int or a list of {count}, found a list of {len(seeds)}")
    return list(seeds)
