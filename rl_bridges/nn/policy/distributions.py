"""Defines the distribution of one part of an action, in which unused slots count for nothing.

A list draws its length, then each item on its own. A OneOf draws its index, then that option.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from rl_bridges.bridge.acting.action_map import choice_counts
from rl_bridges.bridge.acting.logits import logit_count
from rl_bridges.bridge.acting.pieces import Choices, Piece, are_uneven
from rl_bridges.nests import map_arrays
from rl_bridges.nn.reading.constants import constant
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

ILLEGAL = -1e30
"""It is the logit of an illegal choice. Minus infinity would give NaN where no choice is legal."""
NO_SUCH_CHOICE = 3 * ILLEGAL
"""It fills up the rows of narrower components. That lies outside the space, so it comes last of all."""
_LARGEST_LEGAL = 1e29
_LOG_STD_LIMIT = 20.0

Measure = Callable[[Any, Any], Tensor]


class _Softmax:
    """Does what a Grid needs of a Categorical, without the slow backward pass of its `logsumexp`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(-1)

    @cached_property
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    def sample(self) -> Tensor:
        rows = self.probs.detach().reshape(-1, self.logits.shape[-1])
        return torch.multinomial(rows, 1, True).view(self.logits.shape[:-1])

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits).sum(-1)


def entropy_of(own: Any, _: Any) -> Tensor:
    return own.entropy()


def kl_of(own: Any, other: Any) -> Tensor:
    if isinstance(own, Categorical | _Softmax):  # torch's is infinite once a probability underflows
        return (own.probs * (own.logits - other.logits)).sum(-1)
    return kl_divergence(own, other)


def is_legal(logits: Tensor) -> Tensor:
    return logits > ILLEGAL / 2


def above_illegal(logits: Tensor) -> Tensor:
    """Keeps a network's outputs above ILLEGAL, however large its inputs were."""
    if torch.compiler.is_compiling():  # an exported model cannot raise, and its argmax would skip a NaN
        logits = logits.nan_to_num(0.0)
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(-_LARGEST_LEGAL, _LARGEST_LEGAL)


class Draws(ABC):
    """Logits have shape `(..., count)`, and every result keeps their leading axes."""

    @abstractmethod
    def draw(self, greedy: bool) -> Any: ...

    @abstractmethod
    def logp(self, value: Any) -> Tensor: ...

    @abstractmethod
    def expect(self, measure: Measure, other: Any) -> Tensor:
        """Sums `measure(own, other's)` over the torch distributions here, weighted by chance of use."""

    def probabilities(self, path: str) -> dict[str, Tensor]:
        """Gives those of each array of choices, end to end, by its path."""
        return {}


class Grid(Draws):
    """Choices under a mask. One that has no legal alternative adds nothing to any sum."""

    def __init__(self, piece: Choices, logits: Tensor) -> None:
        self.piece, logits = piece, logits.unflatten(-1, piece.grid[-2:])
        self.is_open = is_legal(logits.detach().amax(-1))
        self.dist = _Softmax(logits)
        self.start = constant(piece, "start", lambda: piece.start, logits.device) if piece.start.any() else 0

    def draw(self, greedy: bool) -> Tensor:
        drawn = self.dist.logits.argmax(-1) if greedy else self.dist.sample()
        if self.piece.is_joint:
            drawn = (
                drawn
                // self._strides(drawn)
                % constant(self.piece, "widths", lambda: self.piece.widths, drawn.device)
            )
        return (drawn + self.start).to(torch.int8 if self.piece.dtype is np.int8 else torch.int64)

    def logp(self, value: Tensor) -> Tensor:
        chosen = value.reshape(*self.is_open.shape[:-1], len(self.piece.widths)).long() - self.start
        if self.piece.is_joint:
            chosen = (chosen * self._strides(chosen)).sum(-1, keepdim=True)
        chosen = chosen.clamp(0, self.piece.grid[-1] - 1)  # zero-padded steps may lie below `start`
        return (self.dist.logits.gather(-1, chosen[..., None])[..., 0] * self.is_open).sum(-1)

    def expect(self, measure: Measure, other: "Grid") -> Tensor:
        return (measure(self.dist, other.dist) * self.is_open).sum(-1)

    def probabilities(self, path: str) -> dict[str, Tensor]:
        piece, chances = self.piece, self.dist.probs * self.is_open[..., None]
        if not piece.is_joint:
            exists = np.arange(piece.grid[-1]) < np.array(piece.widths)[:, None]
            kept = constant(piece, "real choices", lambda: np.flatnonzero(exists), chances.device)
            return {path: chances.flatten(-2).index_select(-1, kept)}
        marginals = (
            chances[..., 0, :].unflatten(-1, (math.prod(piece.widths[:number]), width, -1)).sum((-3, -1))
            for number, width in enumerate(piece.widths)
        )
        return {
            one.path: torch.cat([next(marginals) for _ in one.widths], -1) for one in piece.members or [piece]
        }

    def _strides(self, like: Tensor) -> Tensor:
        return constant(
            self.piece, "strides", lambda: np.cumprod([1, *self.piece.widths[:0:-1]])[::-1], like.device
        )


class _Numbers(Draws):
    """Holds floats or bits."""

    def __init__(self, node: ArrayNode, logits: Tensor) -> None:
        self.node, self.lead = node, logits.shape[:-1]
        if isinstance(node.space, spaces.MultiBinary):
            self.dist: Any = Bernoulli(logits=logits, validate_args=False)
        else:
            mean, log_std = logits[..., : node.size], logits[..., node.size :]
            self.dist = Normal(
                mean, log_std.clamp(-_LOG_STD_LIMIT, _LOG_STD_LIMIT).exp(), validate_args=False
            )

    def draw(self, greedy: bool) -> Tensor:
        if isinstance(self.dist, Bernoulli):
            drawn = (self.dist.logits > 0 if greedy else self.dist.sample()).to(torch.int8)
        else:
            drawn = self.dist.mode if greedy else self.dist.sample()
        return drawn.reshape(self.lead + self.node.shape)

    def logp(self, value: Tensor) -> Tensor:
        return self.dist.log_prob(value.reshape(self.dist.batch_shape).float()).sum(-1)

    def expect(self, measure: Measure, other: "_Numbers") -> Tensor:
        return measure(self.dist, other.dist).sum(-1)

    def probabilities(self, path: str) -> dict[str, Tensor]:
        if not isinstance(self.dist, Bernoulli):
            return {}
        return {path: torch.stack([1 - self.dist.probs, self.dist.probs], -1).flatten(-2)}


class _Components(Draws):
    """Holds choices whose logits lie end to end. Those of a similar width share a tensor, filled up."""

    def __init__(self, node: ArrayNode, logits: Tensor, masked: Choices | None = None) -> None:
        self.node, self.lead, grids = node, logits.shape[:-1], _grids_of(node)
        self._constant = partial(constant, masked or node, device=logits.device)
        start = np.ravel(getattr(node.space, "start", 0)) if masked is None else masked.start
        self.start = self._constant("first choices", lambda: np.int64(start))
        self.order, self.dists, self.are_open = grids.order, [], []
        logits = logits if masked else above_illegal(logits)
        for number, grid in enumerate(grids.columns):
            columns = self._constant(f"logits {number}", grid.copy)
            own = logits[..., columns.clamp(min=0)].masked_fill(columns < 0, NO_SUCH_CHOICE)
            self.are_open.append(is_legal(own.detach().amax(-1)))
            self.dists.append(Categorical(logits=own.log_softmax(-1) if masked else own, validate_args=False))

    def draw(self, greedy: bool) -> Tensor:
        drawn = torch.cat([dist.mode if greedy else dist.sample() for dist in self.dists], -1)
        if len(self.dists) > 1:
            drawn = drawn[..., self._constant("places", self.order.argsort)]
        return (drawn + self.start).reshape(self.lead + self.node.shape)

    def logp(self, value: Tensor) -> Tensor:
        chosen = (value.reshape(*self.lead, len(self.order)) - self.start).long()
        if len(self.dists) > 1:
            chosen = chosen[..., self._constant("order", self.order.copy)]
        shares = chosen.split([dist.batch_shape[-1] for dist in self.dists], -1)
        logps = [  # zero-padded steps may lie outside
            dist.log_prob(share.clamp(0, dist.logits.shape[-1] - 1))
            for dist, share in zip(self.dists, shares, strict=True)
        ]
        return self._sum(logps)

    def expect(self, measure: Measure, other: "_Components") -> Tensor:
        return self._sum(list(map(measure, self.dists, other.dists)))

    def probabilities(self, path: str) -> dict[str, Tensor]:
        grids = zip(self.dists, self.are_open, strict=True)
        filled_up = torch.cat([(dist.probs * is_open[..., None]).flatten(-2) for dist, is_open in grids], -1)
        columns = np.concatenate([grid.ravel() for grid in _grids_of(self.node).columns])
        places = self._constant("real logits", lambda: columns.argsort()[np.count_nonzero(columns < 0) :])
        return {path: filled_up.index_select(-1, places)}

    def _sum(self, by_group: list[Tensor]) -> Tensor:
        """A component without a legal choice adds nothing."""
        return (torch.cat(by_group, -1) * torch.cat(self.are_open, -1)).sum(-1)


class _Grids(NamedTuple):
    columns: list[np.ndarray]
    """Each has a row for each of its components, with the numbers of that one's logits, and then -1."""
    order: np.ndarray
    """It has the component of each row."""


_known_grids: WeakKeyDictionary[ArrayNode, _Grids] = WeakKeyDictionary()


def _grids_of(node: ArrayNode) -> _Grids:
    if node not in _known_grids:
        widths = np.ravel(choice_counts(node.space))  # type: ignore[arg-type]
        firsts, sizes = widths.cumsum() - widths, np.ceil(np.log2(widths)) * are_uneven(widths)
        groups, columns = [np.flatnonzero(sizes == size) for size in np.unique(sizes)], []
        for rows in groups:
            offsets = np.arange(widths[rows].max())
            columns.append(np.where(offsets < widths[rows, None], firsts[rows, None] + offsets, -1))
        _known_grids[node] = _Grids(columns, np.concatenate(groups))
    return _known_grids[node]


class _Fields(Draws):
    def __init__(self, node: RecordNode, logits: Tensor) -> None:
        self.node, self.zero = node, logits.new_zeros(logits.shape[:-1])
        self.parts = dict(zip(node.fields, _each(list(node.fields.values()), logits), strict=True))

    def draw(self, greedy: bool) -> Any:
        return self.node.build(part.draw(greedy) for part in self.parts.values())

    def logp(self, value: Any) -> Tensor:
        return sum((part.logp(value[key]) for key, part in self.parts.items()), self.zero)

    def expect(self, measure: Measure, other: "_Fields") -> Tensor:
        return sum((part.expect(measure, other.parts[key]) for key, part in self.parts.items()), self.zero)

    def probabilities(self, path: str) -> dict[str, Tensor]:
        by_field = (part.probabilities(join(path, key)) for key, part in self.parts.items())
        return {own: chances for found in by_field for own, chances in found.items()}


class _List(Draws):
    def __init__(self, node: ListNode, logits: Tensor) -> None:
        self.node, lengths = node, node.max_len - node.forced_len + 1
        self.extra_length = Categorical(logits=logits[..., :lengths], validate_args=False)
        self.items = draws_of(
            node.item, logits[..., lengths:].unflatten(-1, (node.max_len, logit_count(node.item)))
        )

    def draw(self, greedy: bool) -> dict[str, Any]:
        length = (self.extra_length.mode if greedy else self.extra_length.sample()) + self.node.forced_len
        used = torch.arange(self.node.max_len, device=length.device) < length[..., None]
        return {"mask": used.to(torch.int8), "values": filled(self.node.item, self.items.draw(greedy), used)}

    def logp(self, value: Any) -> Tensor:
        used = value["mask"] != 0
        items = self.items.logp(filled(self.node.item, value["values"], used))
        extra = (used.sum(-1) - self.node.forced_len).clamp(min=0)
        return self.extra_length.log_prob(extra) + torch.where(used, items, 0).sum(-1)

    def expect(self, measure: Measure, other: "_List") -> Tensor:
        longer = self.extra_length.probs.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        chance = torch.nn.functional.pad(longer, (self.node.forced_len, 0), value=1.0)
        items = (chance * self.items.expect(measure, other.items)).sum(-1)
        return measure(self.extra_length, other.extra_length) + items


class _Choice(Draws):
    def __init__(self, node: OneOfNode, logits: Tensor) -> None:
        self.node, count = node, len(node.options)
        self.index = Categorical(logits=logits[..., :count], validate_args=False)
        self.options = list(
            enumerate(zip(node.options, _each(node.options, logits[..., count:]), strict=True))
        )

    def draw(self, greedy: bool) -> dict[str, Any]:
        index = self.index.mode if greedy else self.index.sample()
        options = {str(i): filled(node, part.draw(greedy), index == i) for i, (node, part) in self.options}
        return {"index": index, "options": options}

    def logp(self, value: Any) -> Tensor:
        total = self.index.log_prob(value["index"].long())
        for i, (node, part) in self.options:
            chosen = value["index"] == i
            total = total + torch.where(chosen, part.logp(filled(node, value["options"][str(i)], chosen)), 0)
        return total

    def expect(self, measure: Measure, other: "_Choice") -> Tensor:
        total = measure(self.index, other.index)
        for (i, (_, part)), (_, (_, others)) in zip(self.options, other.options, strict=True):
            total = total + self.index.probs[..., i] * part.expect(measure, others)
        return total


def draws_for(piece: Piece, logits: Tensor) -> Draws:
    if not isinstance(piece, Choices):
        return draws_of(piece.node, logits)
    return _Components(piece.node, logits, piece) if piece.is_end_to_end else Grid(piece, logits)


def draws_of(node: Node, logits: Tensor) -> Draws:
    node = innermost(node)
    if isinstance(node, ListNode):
        return _List(node, logits)
    if isinstance(node, OneOfNode):
        return _Choice(node, logits)
    if isinstance(node, RecordNode):
        return _Fields(node, logits)
    assert isinstance(node, ArrayNode)
    has_choices = not isinstance(node.space, spaces.MultiBinary) and choice_counts(node.space) is not None
    return _Components(node, logits) if has_choices else _Numbers(node, logits)


def _each(nodes: list[Node], logits: Tensor) -> list[Draws]:
    shares = logits.split([logit_count(node) for node in nodes], -1) if nodes else ()
    return [draws_of(node, share) for node, share in zip(nodes, shares, strict=True)]


def filled(node: Node, values: Any, used: Tensor) -> Any:
    """Gives `values` with the filler wherever `used` is false."""

    numbers = itertools.count()

    def fill(filler: np.ndarray, value: Tensor) -> Tensor:
        blank = constant(node, f"filler {next(numbers)}", lambda: filler, value.device)
        return torch.where(used[(..., *[None] * filler.ndim)], value, blank.to(value.dtype))

    return map_arrays(fill, _filler(node, ()), values)


def _filler(node: Node, lead: tuple[int, ...]) -> Any:
    """Gives the node's own filler, except that the choices in a Box count from zero."""
    node = innermost(node)
    if isinstance(node, ListNode):
        return node.filler(lead) | {"values": _filler(node.item, (*lead, node.max_len))}
    if isinstance(node, OneOfNode):
        return node.filler(lead) | {"options": {str(i): _filler(o, lead) for i, o in enumerate(node.options)}}
    if isinstance(node, RecordNode):
        return node.build(_filler(field, lead) for field in node.fields.values())
    is_choice = isinstance(node.space, spaces.Box) and choice_counts(node.space) is not None
    return np.zeros_like(node.filler(lead)) if is_choice else node.filler(lead)
