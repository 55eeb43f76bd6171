"""Decides which seeds a runner's pool gets.

RLlib seeds runner w with `seed + w` and EnvPool seeds env i with `seed + i`, so neighbours would share all
streams but one. Here the seeds are dealt out like cards: each runner owns every k-th one, and takes a block
of its own for each pool it builds.
"""

import secrets

import numpy as np

_SEED_LIMIT = 2**31


def pool_seeds(
    *, num_envs: int, worker_index: int, num_runners: int, in_evaluation: bool, origin: tuple[int, ...] | None
) -> list[int]:
    """`origin` picks the block: equal origins give equal seeds, and None draws a block at random."""
    # Even seeds train and odd ones evaluate, since the two groups differ in size.
    stride = 2 * (max(num_runners, worker_index) + 1)
    num_blocks = _SEED_LIMIT // (stride * num_envs)
    if origin is None:
        block = secrets.randbelow(num_blocks)
    else:
        block = int(np.random.SeedSequence(origin).generate_state(1, np.uint64)[0]) % num_blocks
    first = block * stride * num_envs + 2 * worker_index + in_evaluation
    return list(range(first, first + stride * num_envs, stride))
