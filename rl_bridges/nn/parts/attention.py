"""Lets packed items attend to each other. The cost follows the lists' real lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_bridges.nn.layers import initialised
from rl_bridges.nn.parts.base import Context
from rl_bridges.nn.reading.packing import Packing

_TOLERATED_WASTE = 4
_TOO_FEW_PAIRS_TO_MIND = 2**16


class AttentionBlock(nn.TransformerEncoderLayer):
    """Applies torch's layer to packed items. With `across`, they also attend to the items of other lists."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.across: CrossAttention | None = None

    def forward(self, items: Tensor, packing: Packing, context: Context) -> Tensor:  # type: ignore[override]
        attention, normed, heads = self.self_attn, self.norm1(items), self.self_attn.num_heads
        projected = functional.linear(normed, attention.in_proj_weight, attention.in_proj_bias)
        if packing.is_full:
            grids = projected.view(packing.lists, packing.max_len, 3 * heads, -1).transpose(1, 2)
            heard = functional.scaled_dot_product_attention(*grids.chunk(3, 1)).transpose(1, 2)  # type: ignore[arg-type]
            heard = heard.reshape(items.shape)
        else:
            queries, entries = projected.tensor_split([normed.shape[1]], 1)
            heard = attend(queries, packing.owners, entries, packing.owners, packing.lists, heads)
        items = items + attention.out_proj(heard)
        if self.across:
            items = items + self.across(normed, context)
        return items + self.linear2(self.linear1(self.norm2(items)).relu())


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries = initialised(nn.Linear(width, width, bias=False))
        self.entries = initialised(nn.Linear(width, 2 * width, bias=False))
        self.out = initialised(nn.Linear(width, width, bias=False))

    def forward(self, items: Tensor, context: Context) -> Tensor:
        queries, heard = self.queries(items), torch.zeros_like(items)
        for features, lists, rows in context:
            if lists and rows is not None:
                owners, order = _sorted(torch.cat([packing.owners for _, packing in lists]))
                others = torch.cat([embeddings for embeddings, _ in lists])[order]
                entries = self.entries(functional.layer_norm(others, others.shape[1:]))
                heard = heard + attend(queries, rows, entries, owners, features.shape[0], self.heads)
        return self.out(heard)


def _sorted(owners: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts stably. ONNX cannot, so the places break the ties."""
    order = (owners * owners.shape[0] + torch.arange(owners.shape[0], device=owners.device)).argsort()
    return owners[order], order


def attend(
    queries: Tensor, askers: Tensor, entries: Tensor, owners: Tensor, groups: int, heads: int
) -> Tensor:
    """Gives what each query finds among the entries of its group, or zeros if there are none.

    An entry is a key and a value side by side. `askers` and `owners` are the sorted group numbers.
    """
    if torch.compiler.is_compiling():  # a graph cannot branch on the lengths
        asked, offered = (
            one.new_zeros(groups).index_add(0, one, torch.ones_like(one)) for one in (askers, owners)
        )
        own = _Side(queries, askers, asked, _most(asked))
        return _attend_on_grids(own, _Side(entries, owners, offered, _most(offered)), heads)
    if not (len(queries) and len(entries)):
        # Every weight must get a gradient, or the other learners of a distributed run would wait for it.
        return 0 * queries + entries.sum() * 0
    asked, offered = (torch.bincount(numbers, minlength=groups) for numbers in (askers, owners))
    most_asked, most_offered = int(asked.max()), int(offered.max())
    if (pairs := groups * most_asked * most_offered) > _TOO_FEW_PAIRS_TO_MIND:
        is_long = torch.maximum(asked, offered) > max(most_asked, most_offered) // 2
        if pairs > _TOLERATED_WASTE * (asked * offered).sum() and not is_long.all():
            found = torch.zeros_like(queries)
            for chosen in (is_long, ~is_long):
                numbers, asking, owned = chosen.cumsum(0) - 1, chosen[askers], chosen[owners]
                sides = queries[asking], numbers[askers[asking]], entries[owned], numbers[owners[owned]]
                found = found.index_put((asking,), attend(*sides, int(chosen.sum()), heads).to(found.dtype))
            return found
    own = _Side(queries, askers, asked, most_asked)
    return _attend_on_grids(own, _Side(entries, owners, offered, most_offered), heads)


class _Side(NamedTuple):
    items: Tensor
    owners: Tensor
    counts: Tensor
    length: Any
    """It is the largest of the counts."""


def _most(counts: Tensor) -> Any:
    most = counts.max().clamp(min=2).item()  # torch treats an axis of 0 or 1 specially
    torch._check(most >= 2)
    return most


def _attend_on_grids(queries: _Side, entries: _Side, heads: int) -> Tensor:
    query_places, query_grid = _on_a_grid(queries, heads)
    keys, values = _on_a_grid(entries, 2 * heads)[1].chunk(2, 1)
    # A softmax over nothing is NaN, so a group without entries attends to a blank one.
    offered = entries.counts.clamp(min=1)[:, None, None, None]
    allowed = torch.arange(entries.length, device=offered.device) < offered
    grid = functional.scaled_dot_product_attention(query_grid, keys, values, allowed)
    return grid.transpose(1, 2).reshape(-1, queries.items.shape[1]).index_select(0, query_places)


def _on_a_grid(side: _Side, heads: int) -> tuple[Tensor, Tensor]:
    """Gives each item's place among `groups * length`, and the items as `(groups, heads, length, dim)`."""
    items, owners, counts, length = side
    shifts = torch.arange(counts.shape[0], device=counts.device) * length - (counts.cumsum(0) - counts)
    places = torch.arange(items.shape[0], device=counts.device) + shifts[owners]
    grid = items.new_zeros(counts.shape[0] * length, items.shape[1]).index_copy(0, places, items)
    return places, grid.view(counts.shape[0], length, heads, items.shape[1] // heads).transpose(1, 2)
