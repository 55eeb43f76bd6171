"""Says how the parts of an encoder work together."""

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
    """Describes what is known of some features before there are any."""

    dim: int
    arrays: list[tuple[Hashable, range]]
    """These columns hold a vector or a one-hot. Each has a key that is equal for equal spaces."""


def side_by_side(outlines: Iterable[Outline]) -> Outline:
    dim, arrays = 0, []
    for outline in outlines:
        arrays += [(key, range(dim + columns.start, dim + columns.stop)) for key, columns in outline.arrays]
        dim += outline.dim
    return Outline(dim, arrays)


class Level(NamedTuple):
    """Describes what lies beside a part at one level of the space."""

    features: Tensor
    lists: list[PackedItems]
    """These are the items of the lists among it, if attention needs them."""
    rows: Any = None
    """It has each value's row of `features`, or is None if they have the same rows."""


Context = tuple[Level, ...]


def within(context: Context, packing: Packing) -> Context:
    """Gives the context of some values, as that of their items."""
    owners = packing.owners
    return tuple(
        Level(features, lists, owners if rows is None else rows[owners]) for features, lists, rows in context
    )


@dataclass(slots=True)
class PassState:
    """Holds what the parts tell each other by name during one pass."""

    lists: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """It has each list's part and reading."""
    indices: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """It has for each IndexOf the rows of the batch, and the slots that they name."""
    items: dict[str, PackedItems] = field(default_factory=dict)
    item_flags: Any = None
    """It maps a list's name to `(batch, max_len, count)`, or to a row for each real item."""
    follows_indices: bool = True
    whole: Any = None
    """These are the Values of the whole observation."""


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
        """Gives rough features, which need no context."""
        return reading

    def lists(self, reading: Any, state: PassState) -> list[PackedItems]:
        """Gives rough embeddings of the items that other lists may attend to."""
        return []

    def forward(self, reading: Any, context: Context, state: PassState) -> Tensor:
        return self.preview(reading, state)

    def outline(self) -> Outline:
        return Outline(self.dim, [])

    def connect(self, levels: list[Outline], beside_lists: bool) -> None:
        """Makes room for a context with these levels. It is called once, when the whole tree stands."""
