"""Joins one field of many episode chunks, end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_bridges.nests import map_arrays


def concatenated(fields: Sequence[Any]) -> Any:
    """Joins the rows of InfiniteLookbackBuffers without their lookback, as an array or a nest of arrays."""
    return map_arrays(lambda *parts: np.concatenate(parts), *map(_own_rows, fields))


def _own_rows(field: Any) -> Any:
    data, lookback = field.data, field.lookback
    if type(data) is np.ndarray:
        return data[lookback:]
    if field.finalized:
        return map_arrays(lambda column: column[lookback:], data)
    return map_arrays(lambda *rows: np.array(rows), *data[lookback:])
