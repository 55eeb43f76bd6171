"""One field of many episode chunks, end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tree

_NESTS = dict, tuple


def map_arrays(function: Callable[..., Any], *structures: Any) -> Any:
    """`tree.map_structure`, which would take longer than the work on a lone array."""
    if isinstance(structures[0], _NESTS):
        return tree.map_structure(function, *structures)
    return function(*structures)


def joined(fields: Sequence[Any]) -> Any:
    """The rows of InfiniteLookbackBuffers without their lookback, as an array or a nest of arrays."""
    return map_arrays(lambda *parts: np.concatenate(parts), *map(_own_rows, fields))


def _own_rows(field: Any) -> Any:
    data, lookback = field.data, field.lookback
    if type(data) is np.ndarray:
        return data[lookback:]
    if field.finalized:
        return map_arrays(lambda column: column[lookback:], data)
    return map_arrays(lambda *rows: np.array(rows), *data[lookback:])
