"""Holds logits whose number follows the items of each observation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_bridges.bridge.acting.logits import outputs_for
from rl_bridges.bridge.masking.packed_plan import Legal, PackedPlan, read_shares, write_shares
from rl_bridges.nn.policy.distributions import ILLEGAL
from rl_bridges.spaces.packed.rows import as_array

UNUSED = 2 * ILLEGAL
"""Where nothing is legal, this puts a real choice before an unused slot."""


@dataclass(eq=False)
class RaggedLogits:
    """Frameworks can cut it into rows and store those, as they do with a packed observation.

    It is a dataclass because distributed training looks through a module's outputs for tensors.
    """

    plan: PackedPlan
    legal: Legal
    lead: tuple[Any, ...]
    fixed: Tensor
    """It has a row for each observation, with the logits of the other pieces."""
    parts: list[Tensor]
    """It has a logit for each entry of each pick, and then for each rule a row for each item."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return *self.lead, 1

    @property
    def device(self) -> torch.device:
        return self.fixed.device

    @property
    def is_traced(self) -> bool:
        """Tells whether it is part of an exported model, where sizes are not known."""
        return any(isinstance(items.lengths, Tensor) for items in self.legal.items.values())

    def tensor(self, array: Any) -> Tensor:
        return array if isinstance(array, Tensor) else torch.from_numpy(array).to(self.device)

    def grid(self, pick: int, values: Tensor, blank: float = UNUSED, least_width: int = 0) -> Tensor:
        """Lays out a value for each entry of a pick by choice, with a row for each observation."""
        rows, choices, width = self.legal.entries[pick]
        width = max(width, least_width) if isinstance(rows, np.ndarray) else width
        grid = values.new_full((self.legal.count * width,), blank)
        return grid.index_copy(0, self.tensor(rows * width + choices), values).view(self.legal.count, width)

    def with_stored(self, rows: np.ndarray) -> "RaggedLogits":
        """Gives the logits that were stored for these observations.

        The rows that RLlib adds to an episode or a sequence have none of their own, and get zeros.
        """
        sizes = (4 * sum(counts for own in self._shares for counts in own)).tolist()  # type: ignore[union-attr]
        stored = [
            row if type(row) is bytes and len(row) == size else bytes(size)
            for row, size in zip(rows.ravel().tolist(), sizes, strict=True)
        ]
        arrays = zip(
            read_shares(stored, self._shares, np.dtype("<f4")), (self.fixed, *self.parts), strict=True
        )
        fixed, *parts = (self.tensor(array).view(own.shape) for array, own in arrays)
        return replace(self, fixed=fixed, parts=parts)

    def squeeze(self, axis: int) -> "RaggedLogits":
        return replace(self, lead=self.lead[:axis] + self.lead[axis + 1 :])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._rows

    def __len__(self) -> int:
        return self.lead[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._rows[index].copy()

    @cached_property
    def _shares(self) -> list[list[np.ndarray]]:
        per_item = [outputs_for(rule.piece) for rule in self.plan.rules]
        return self.plan.shares(self.legal, self.fixed.shape[1], per_item)

    @cached_property
    def _rows(self) -> np.ndarray:
        arrays = [one.float().numpy(force=True) for one in (self.fixed, *self.parts)]
        return as_array([write_shares(arrays, self._shares)], self.lead)
