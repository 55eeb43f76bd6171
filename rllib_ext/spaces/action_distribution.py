"""A distribution over padded actions in which unused slots count for nothing.

A list draws its length, then each item on its own. A OneOf draws its index, then that option.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from ray.rllib.core.distribution.distribution import Distribution
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from rl_bridges import SpaceError
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Node, map_arrays
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.discrete import CategoricalNode, MultiBinaryNode
from rl_bridges.spaces.nodes.one_of import OneOfNode
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

_LOG_STD_LIMIT = 20.0


class _Part(ABC):
    """The distribution of one node's values. Logits have shape `(..., logit_count(node))`."""

    @abstractmethod
    def draw(self, greedy: bool) -> Any: ...

    @abstractmethod
    def logp(self, value: Any) -> Tensor: ...

    @abstractmethod
    def expect(self, measure: Callable[[Any, Any], Tensor], other: Any) -> Tensor:
        """Sum `measure(own, other's)` over the torch distributions here, weighted by chance of use."""


class _Numbers(_Part):
    def __init__(self, node: ArrayNode, logits: Tensor) -> None:
        self.node, self.lead = node, logits.shape[:-1]
        self.start: Any = 0
        if isinstance(node, CategoricalNode):
            # Choices with fewer values get impossible ones, so that all fit one tensor.
            offsets = np.arange(max(node.widths))
            possible = offsets < np.array(node.widths)[:, None]
            columns = torch.as_tensor(
                np.where(possible, node.firsts[:, None] + offsets, 0), device=logits.device
            )
            impossible = torch.as_tensor(~possible, device=logits.device)
            self.dist: Any = Categorical(logits=logits[..., columns].masked_fill(impossible, -1e9))
            self.start = torch.as_tensor(np.ravel(node.start).astype(np.int64), device=logits.device)
        elif isinstance(node, MultiBinaryNode):
            self.dist = Bernoulli(logits=logits)
        else:
            mean, log_std = logits[..., : node.size], logits[..., node.size :]
            self.dist = Normal(mean, log_std.clamp(-_LOG_STD_LIMIT, _LOG_STD_LIMIT).exp())

    def draw(self, greedy: bool) -> Tensor:
        if not greedy:
            drawn = self.dist.sample()
        else:
            drawn = self.dist.logits > 0 if isinstance(self.dist, Bernoulli) else self.dist.mode
        if isinstance(self.dist, Bernoulli):
            drawn = drawn.to(torch.int8)
        return (drawn + self.start).reshape(self.lead + self.node.shape)

    def logp(self, value: Tensor) -> Tensor:
        value = value.reshape(self.dist.batch_shape) - self.start
        return self.dist.log_prob(value.long() if isinstance(self.dist, Categorical) else value.float()).sum(
            -1
        )

    def expect(self, measure: Callable[[Any, Any], Tensor], other: "_Numbers") -> Tensor:
        return measure(self.dist, other.dist).sum(-1)


class _Fields(_Part):
    def __init__(self, node: RecordNode, logits: Tensor) -> None:
        self.node, self.zero = node, logits.new_zeros(logits.shape[:-1])
        self.parts = dict(zip(node.fields, _parts(list(node.fields.values()), logits), strict=True))

    def draw(self, greedy: bool) -> Any:
        return self.node.build(part.draw(greedy) for part in self.parts.values())

    def logp(self, value: Any) -> Tensor:
        return sum((part.logp(value[key]) for key, part in self.parts.items()), self.zero)

    def expect(self, measure: Callable[[Any, Any], Tensor], other: "_Fields") -> Tensor:
        return sum((part.expect(measure, other.parts[key]) for key, part in self.parts.items()), self.zero)


class _List(_Part):
    def __init__(self, node: ListNode, logits: Tensor) -> None:
        self.node, lengths = node, node.max_len - node.forced_len + 1
        self.extra_length = Categorical(logits=logits[..., :lengths])
        self.items = _part(
            node.item, logits[..., lengths:].unflatten(-1, (node.max_len, logit_count(node.item)))
        )

    def draw(self, greedy: bool) -> dict[str, Any]:
        length = (self.extra_length.mode if greedy else self.extra_length.sample()) + self.node.forced_len
        used = torch.arange(self.node.max_len, device=length.device) < length[..., None]
        return {"mask": used.to(torch.int8), "values": _filled(self.node.item, self.items.draw(greedy), used)}

    def logp(self, value: Any) -> Tensor:
        used = value["mask"] != 0
        items = self.items.logp(_filled(self.node.item, value["values"], used))
        extra = (used.sum(-1) - self.node.forced_len).clamp(min=0)
        return self.extra_length.log_prob(extra) + torch.where(used, items, 0).sum(-1)

    def expect(self, measure: Callable[[Any, Any], Tensor], other: "_List") -> Tensor:
        longer = self.extra_length.probs.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        chance = torch.nn.functional.pad(longer, (self.node.forced_len, 0), value=1.0)
        items = (chance * self.items.expect(measure, other.items)).sum(-1)
        return measure(self.extra_length, other.extra_length) + items


class _Choice(_Part):
    def __init__(self, node: OneOfNode, logits: Tensor) -> None:
        self.node, count = node, len(node.options)
        self.index = Categorical(logits=logits[..., :count])
        self.options = list(
            enumerate(zip(node.options, _parts(node.options, logits[..., count:]), strict=True))
        )

    def draw(self, greedy: bool) -> dict[str, Any]:
        index = self.index.mode if greedy else self.index.sample()
        options = {str(i): _filled(node, part.draw(greedy), index == i) for i, (node, part) in self.options}
        return {"index": index, "options": options}

    def logp(self, value: Any) -> Tensor:
        total = self.index.log_prob(value["index"].long())
        for i, (node, part) in self.options:
            chosen = value["index"] == i
            total = total + torch.where(chosen, part.logp(_filled(node, value["options"][str(i)], chosen)), 0)
        return total

    def expect(self, measure: Callable[[Any, Any], Tensor], other: "_Choice") -> Tensor:
        total = measure(self.index, other.index)
        for (i, (_, part)), (_, (_, others)) in zip(self.options, other.options, strict=True):
            total = total + self.index.probs[..., i] * part.expect(measure, others)
        return total


def logit_count(node: Node) -> int:
    node = innermost(node)
    if isinstance(node, ListNode):
        return node.max_len - node.forced_len + 1 + node.max_len * logit_count(node.item)
    if isinstance(node, OneOfNode):
        return len(node.options) + sum(map(logit_count, node.options))
    if isinstance(node, RecordNode):
        return sum(map(logit_count, node.fields.values()))
    if isinstance(node, CategoricalNode | MultiBinaryNode):
        return node.size
    if node.space.dtype.kind != "f":
        raise SpaceError(f"RLlib cannot act in an integer Box, found {node.space}. Use MultiDiscrete.")
    return 2 * node.size


def _part(node: Node, logits: Tensor) -> _Part:
    node = innermost(node)
    if isinstance(node, ListNode):
        return _List(node, logits)
    if isinstance(node, OneOfNode):
        return _Choice(node, logits)
    if isinstance(node, RecordNode):
        return _Fields(node, logits)
    assert isinstance(node, ArrayNode)
    return _Numbers(node, logits)


def _parts(nodes: list[Node], logits: Tensor) -> list[_Part]:
    shares = logits.split([logit_count(node) for node in nodes], -1) if nodes else ()
    return [_part(node, share) for node, share in zip(nodes, shares, strict=True)]


def _filled(node: Node, values: Any, used: Tensor) -> Any:
    """`values` with the filler wherever `used` is false."""

    def fill(filler: np.ndarray, value: Tensor) -> Tensor:
        return torch.where(used[(..., *[None] * filler.ndim)], value, torch.as_tensor(filler).to(value))

    return map_arrays(fill, node.filler(()), values)


class PaddedActionDistribution(Distribution):
    root: ClassVar[Node]

    def __init__(self, logits: Tensor, greedy: bool = False) -> None:
        super().__init__()
        self._logits, self._greedy, self._part = logits, greedy, _part(self.root, logits)

    @classmethod
    def from_logits(cls, logits: Tensor, **kwargs: Any) -> "PaddedActionDistribution":
        return cls(logits)

    @classmethod
    def required_input_dim(cls, space: Any, **kwargs: Any) -> int:
        return logit_count(cls.root)

    def to_deterministic(self) -> "PaddedActionDistribution":
        return type(self)(self._logits, greedy=True)

    def sample(self, **kwargs: Any) -> Any:
        return self._part.draw(self._greedy)

    def rsample(self, **kwargs: Any) -> Any:
        raise NotImplementedError("A list's length is discrete, so its samples have no gradient.")

    def logp(self, value: Any, **kwargs: Any) -> Tensor:
        return self._part.logp(value)

    def entropy(self, **kwargs: Any) -> Tensor:
        return self._part.expect(lambda own, _: own.entropy(), self._part)

    def kl(self, other: "PaddedActionDistribution", **kwargs: Any) -> Tensor:
        return self._part.expect(kl_divergence, other._part)


def distribution_class(decoder: ActionDecoder) -> type:
    return type("PaddedActionDistribution", (PaddedActionDistribution,), {"root": decoder.root})
