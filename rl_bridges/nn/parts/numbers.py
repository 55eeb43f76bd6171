"""Arrays that enter as numbers, brought to a size that does not saturate a network."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_bridges.nn.layers import cast
from rl_bridges.nn.parts.base import Outline, PartEncoder, PassState, side_by_side
from rl_bridges.nn.reading.values import Values
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.ranges import ends, is_wide, reach

_MOST_MAGNIFICATION = 1e4
_LONGEST_COMPARED = 64


class Ranges(NamedTuple):
    """One entry for each flat column."""

    wide: np.ndarray
    exponents: np.ndarray
    """A division by 2 to this power brings the bounds within [-1, 1]."""
    lows: np.ndarray
    highs: np.ndarray
    kind: Hashable = None
    """Equal for the vectors and choices whose distance means something."""

    @classmethod
    def of(cls, node: ArrayNode, is_standardised: bool) -> "Ranges":
        if isinstance(node, CategoricalNode):
            zeros = np.zeros(node.size)
            return cls(zeros > 0, zeros, zeros, zeros, (tuple(node.widths), *np.ravel(node.start).tolist()))
        wide, (lows, highs) = is_wide(node), (end.ravel().astype(np.float64) for end in ends(node))
        exponents = np.ceil(np.log2(np.where(wide & (not is_standardised), reach(node), 1)))
        is_vector = len(node.shape) == 1 and 1 < node.size <= _LONGEST_COMPARED
        return cls(wide, exponents, lows, highs, (lows.tobytes(), highs.tobytes()) if is_vector else None)

    def as_one_column(self) -> "Ranges":
        ranges = self.wide.any(), self.exponents.max(), self.lows.min(), self.highs.max()
        wide, exponents, lows, highs = map(np.atleast_1d, ranges)
        return Ranges(wide, exponents, lows, highs)


class Numbers(PartEncoder):
    """Flat columns. Those with wide bounds are divided by them, and also enter in up to two other ways.

    A double logarithm keeps small values apart where the bounds are far too generous. A range that lies far
    from zero is also stretched to [-1, 1].
    """

    exponents: Tensor
    centring: Tensor
    wide: Tensor
    offset: Tensor

    def __init__(self, arrays: list[Ranges]) -> None:
        super().__init__()
        columns = zip(*(one[:4] for one in arrays), strict=True) if arrays else [[[]]] * 4
        wide, exponents, lows, highs = map(np.concatenate, columns)
        self.arrays = side_by_side(
            Outline(len(one.wide), [(one.kind, range(len(one.wide)))] if one.kind else []) for one in arrays
        ).arrays
        self.size = self.dim = len(wide)
        self.is_scaled = bool(wide.any())
        if not self.is_scaled:
            return
        with np.errstate(all="ignore"):
            lows, highs = lows / 2**exponents, highs / 2**exponents
            middles, halves = (highs + lows) / 2, (highs - lows) / 2
            offset = wide & (np.abs(middles) > 2 * halves)
        centring = middles[offset], 1 / np.maximum(halves[offset], 1 / _MOST_MAGNIFICATION)
        self.dim += int(wide.sum() + offset.sum())
        # Weights are only right for their scales, so those are stored with them.
        self.register_buffer("exponents", torch.tensor(exponents, dtype=torch.float32))
        self.register_buffer("centring", torch.tensor(np.array(centring), dtype=torch.float32))
        self.register_buffer("wide", torch.tensor(np.flatnonzero(wide)), persistent=False)
        self.register_buffer("offset", torch.tensor(np.flatnonzero(offset)), persistent=False)

    def outline(self) -> Outline:
        return Outline(self.dim, self.arrays)

    def read(self, values: Values, state: PassState) -> Tensor:
        return cast(self.features(values.numbers()), values.like.dtype)

    def features(self, numbers: Tensor) -> Tensor:
        if not self.is_scaled:
            return numbers
        scaled, wide = divided(numbers, self.exponents), numbers[:, self.wide]
        columns = [scaled, wide.abs().log1p().log1p() * wide.sign()]
        if len(self.offset):
            columns.append(((scaled[:, self.offset] - self.centring[0]) * self.centring[1]).clamp(-1, 1))
        return torch.cat(columns, 1)


def divided(numbers: Tensor, exponents: Tensor) -> Tensor:
    # Rounded, since frameworks average buffers into their target networks.
    return numbers / exponents.to(numbers.dtype).round().exp2()
