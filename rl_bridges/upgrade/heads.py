"""Drops the filler from heads that format 2 filled up to the widest component, however uneven those were."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from rl_bridges.bridge.acting.pieces import Choices
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.upgrade.weights import Origin


def unfilled_weights(module: nn.Module) -> Iterator[tuple[nn.Parameter, Origin]]:
    """Yields each such weight. Its origin has its name in the module, and leaves a converted one as it is."""
    for path, head in module.named_modules(remove_duplicate=False):
        for number, piece in enumerate(head.plan.pieces if isinstance(head, ActionHead) else ()):
            if isinstance(piece, Choices) and piece.is_end_to_end:
                is_real = torch.tensor(
                    (np.arange(max(piece.widths)) < np.array(piece.widths)[:, None]).ravel()
                )
                prefix = f"{path}.pieces.{number}".removeprefix(".")
                for name, weight in module.get_submodule(prefix).named_parameters(prefix):
                    yield weight, Origin(name, partial(_real_rows, is_real))


def _real_rows(is_real: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return old[is_real] if len(old) == len(is_real) else old
