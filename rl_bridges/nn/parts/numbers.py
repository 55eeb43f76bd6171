"""Brings arrays that enter as numbers to a size that does not saturate a network."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_bridges.nn.layers import cast
from rl_bridges.nn.parts.base import Outline, PartEncoder, PassState, side_by_side
from rl_bridges.nn.reading.constants import constant
from rl_bridges.nn.reading.values import Values
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.discrete import CategoricalNode
from rl_bridges.spaces.nodes.ranges import AS_GOOD_AS_OPEN, ends, far_origin, is_open, is_wide, reach

KNEE = 3.0
"""A number that has no bound enters as it is up to this size."""
_MOST_MAGNIFICATION = 1e4
_LONGEST_COMPARED = 64


class Ranges(NamedTuple):
    """Describes some flat columns, with one entry of each array for each column."""

    wide: np.ndarray
    open: np.ndarray
    exponents: np.ndarray
    """A division by 2 to this power brings the bounds within [-1, 1]."""
    lows: np.ndarray
    highs: np.ndarray
    origins: np.ndarray
    """It is the low bound where a range lies too far from zero for float32, and otherwise 0."""
    kind: Hashable = None
    """It is equal for the vectors and choices whose distance means something."""

    @classmethod
    def of(cls, node: ArrayNode, is_standardised: bool = False, may_be_far: bool = False) -> "Ranges":
        zeros = np.zeros(node.size)
        if isinstance(node, CategoricalNode):
            kind = (tuple(node.widths), *np.ravel(node.start).tolist())
            return cls(zeros > 0, zeros > 0, zeros, zeros, zeros, zeros, kind)
        lows, highs = (end.ravel().astype(np.float64) for end in ends(node))
        wide, is_raw = is_wide(node), not is_standardised
        origin = far_origin(node) if may_be_far and is_raw else None
        return cls(
            wide,
            is_open(node) & is_raw,
            np.ceil(np.log2(np.where(wide & is_raw, reach(node), 1))),
            lows,
            highs,
            zeros if origin is None else origin.ravel().astype(np.float64),
            (lows.tobytes(), highs.tobytes())
            if len(node.shape) == 1 < node.size <= _LONGEST_COMPARED
            else None,
        )

    def as_one_column(self) -> "Ranges":
        ends = self.wide.any(), self.open.any(), self.exponents.max(), self.lows.min(), self.highs.max(), 0.0
        return Ranges(*map(np.atleast_1d, ends))  # type: ignore[arg-type]


class Numbers(PartEncoder):
    """Reads flat columns. Those with wide bounds are divided by them, and also enter in up to two other ways.

    A double logarithm keeps small values apart where the bounds are far too generous. A range that lies far
    from zero is also stretched to [-1, 1]. Where a bound is missing, large values are compressed.
    """

    knees: Tensor | None
    exponents: Tensor
    centring: Tensor
    origins: Tensor
    wide: Tensor
    offset: Tensor

    def __init__(self, arrays: list[Ranges], is_shifted: bool = False) -> None:
        """`is_shifted` tells whether the codec has taken the origins off already."""
        super().__init__()
        columns = zip(*(one[:-1] for one in arrays), strict=True) if arrays else [[np.zeros(0, bool)]] * 6
        wide, is_open, exponents, lows, highs, origins = map(np.concatenate, columns)
        self.arrays = side_by_side(
            Outline(len(one.wide), [(one.kind, range(len(one.wide)))] if one.kind else []) for one in arrays
        ).arrays
        self.size = self.dim = len(wide)
        self.exact_origins, self._subtracts_origins = origins, bool(origins.any()) and not is_shifted
        # Weights are only right for their scales, so those are stored with them.
        self.register_buffer("knees", knees_for(is_open))
        self.is_scaled = bool(wide.any())
        if not self.is_scaled:
            return
        with np.errstate(all="ignore"):
            lows, highs = (lows - origins) / 2**exponents, (highs - origins) / 2**exponents
            middles, halves = (highs + lows) / 2, (highs - lows) / 2
            offset = (wide & (np.abs(middles) > 2 * halves)) | (origins != 0)
        least = np.where(origins != 0, 1e-30, 1 / _MOST_MAGNIFICATION)
        centring = middles[offset], 1 / np.maximum(halves, least)[offset]
        self.dim += int(wide.sum() + offset.sum())
        self.register_buffer("exponents", torch.tensor(exponents, dtype=torch.float32))
        self.register_buffer("centring", torch.tensor(np.array(centring), dtype=torch.float32))
        self.register_buffer("origins", torch.tensor(origins / 2**exponents).float(), persistent=False)
        self.register_buffer("wide", torch.tensor(np.flatnonzero(wide)), persistent=False)
        self.register_buffer("offset", torch.tensor(np.flatnonzero(offset)), persistent=False)

    def outline(self) -> Outline:
        return Outline(self.dim, self.arrays)

    def read(self, values: Values, state: PassState) -> Tensor:
        if self._subtracts_origins:
            exact = values.numbers(torch.float64)
            numbers = (exact - constant(self, "origins", lambda: self.exact_origins, exact.device)).float()
        else:
            numbers = values.numbers()
        return cast(self.features(numbers), values.like.dtype)

    def features(self, numbers: Tensor) -> Tensor:
        if not self.is_scaled:
            return compressed(numbers, self.knees)
        # The exponents are rounded, since frameworks average buffers into their target networks.
        divisors = cast(self.exponents, numbers.dtype).round().exp2()
        from_origins = numbers / divisors
        scaled = from_origins + self.origins
        wide = (scaled * divisors)[:, self.wide]
        columns = [compressed(scaled, self.knees), _double_log(wide)]
        if len(self.offset):
            columns.append(
                ((from_origins[:, self.offset] - self.centring[0]) * self.centring[1]).clamp(-1, 1)
            )
        return torch.cat(columns, 1)


def knees_for(is_open: np.ndarray) -> Tensor | None:
    return torch.tensor(np.where(is_open, KNEE, AS_GOOD_AS_OPEN)).float() if is_open.any() else None


def compressed(numbers: Tensor, knees: Tensor | None) -> Tensor:
    if knees is None:
        return numbers
    within = torch.minimum(torch.maximum(numbers, -knees), knees)
    return within + _double_log(numbers - within)


def _double_log(numbers: Tensor) -> Tensor:
    return numbers.abs().log1p().log1p() * numbers.sign()
