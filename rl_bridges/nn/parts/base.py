"""How the parts of an encoder work together."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from rl_bridges.nn.reading.packing import Packing
from rl_bridges.nn.reading.values import Values


class PackedItems(NamedTuple):
    embeddings: Tensor
    packing: Packing


class Outline(NamedTuple):
    """What is known of some features before there are any."""

    dim: int
    arrays: list[tuple[Hashable, range]]
    """The columns that hold a vector or a one-hot, each with a key that is equal for equal spaces."""


def side_by_side(outlines: Iterable[Outline]) -> Outline:
    dim, arrays = 0, []
    for outline in outlines:
        arrays += [(key, range(dim + columns.start, dim + columns.stop)) for key, columns in outline.arrays]
        dim += outline.dim
    return Outline(dim, arrays)


class Level(NamedTuple):
    """What lies beside a part at one level of the space."""

    features: Tensor
    lists: list[PackedItems]
    """The items of the lists among it, if attention needs them."""
    rows: Any = None
    """For each of the part's values, its row of `features`. None if they have the same rows."""


Context = tuple[Level, ...]


def within(context: Context, packing: Packing) -> Context:
    """The context of some values, as that of their items."""
    owners = packing.owners
    return tuple(
        Level(features, lists, owners if rows is None else rows[owners]) for features, lists, rows in context
    )


@dataclass(slots=True)
class PassState:
    """What the parts tell each other by name during one pass."""

    lists: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Each list's part and reading."""
    indices: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Of each IndexOf: the rows of the batch, and the slots that they name."""
    items: dict[str, PackedItems] = field(default_factory=dict)
    item_flags: Any = None
    """By name of a list: `(batch, max_len, count)`."""
    follows_indices: bool = True
    whole: Any = None
    """The Values of the whole observation."""


class PartEncoder(nn.Module):
    """Encodes one part of a space to `dim` features for each of its values.

    A pass has two steps, so that each part can see all others. `read` takes what the part needs from the
    input. `forward` then gets that reading and the context: the `preview` of everything around. For a part
    without lists, the reading, the preview and the features are the same tensor.
    """

    dim: int
    has_lists = False

    def read(self, values: Values, state: PassState) -> Any:
        raise NotImplementedError

    def preview(self, reading: Any, state: PassState) -> Tensor:
        """Rough features, which need no context."""
        return reading

    def lists(self, reading: Any, state: PassState) -> list[PackedItems]:
        """Rough embeddings of the items that other lists may attend to."""
        return []

    def forward(self, reading: Any, context: Context, state: PassState) -> Tensor:
        return self.preview(reading, state)

    def outline(self) -> Outline:
        return Outline(self.dim, [])

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        """Make room for a context with these levels. Called once, when the whole tree stands."""
