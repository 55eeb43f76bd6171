"""Reads and writes a codec's packed batches as arrays of bytes.

Such an array has one column. With a critic's state, the codec's space is `(observation, (part, ...))`, and
each part has one more column, so that an actor can leave those out.
"""

from typing import Any

import numpy as np

from rl_bridges.spaces.codec import Codec, root_of, row_format_of
from rl_bridges.spaces.packed.rows import RowFormat, as_array
from rl_bridges.spaces.ragged import Packed, is_packed


def read_packed(codec: Codec, rows: Any, to_change: bool = False) -> Packed:
    """Unless it is `to_change`, the result may be shared with other readers of these rows."""
    if isinstance(rows, Packed):
        return rows
    read = RowFormat.read if to_change else RowFormat.shared
    if rows.shape[-1] == 1:
        return read(row_format_of(codec), rows[..., 0])
    first, *state = (read(row_format_of(codec, node), rows[..., i]) for i, node in enumerate(_columns(codec)))
    packed = Packed({0: first.values, 1: dict(enumerate(part.values for part in state))}, first.lead)
    packed.rest, packed.without_state = first.rest, first
    return packed


def written(codec: Codec, packed: Packed) -> np.ndarray:
    if packed.without_state is None:
        return as_array([row_format_of(codec).write(packed)], packed.lead)
    parts = [packed.without_state, *(Packed(values, packed.lead) for values in packed.values[1].values())]
    columns = [
        row_format_of(codec, node).write(one) for node, one in zip(_columns(codec), parts, strict=True)
    ]
    return as_array(columns, packed.lead)


def without_state(observations: Any, flat_size: int) -> Any:
    """Gives the actor's share of observations that a critic's state follows, in either layout."""
    if isinstance(observations, Packed):
        return observations.without_state
    return observations[..., : 1 if is_packed(observations) else flat_size]


def _columns(codec: Codec) -> list[Any]:
    root: Any = root_of(codec)
    return [root.fields[0], *root.fields[1].fields.values()]
