"""Makes and reads Batches without their constructor's checks."""

from typing import Any

import numpy as np
from tianshou.data import (
    Batch,
)
from tianshou.data import collector as stock_collector

from tianshou_ext._upstream import unsupported


def unchecked_batch(values: dict[str, Any], cls: type[Batch] = Batch) -> Any:
    """Makes a Batch of arrays, tensors and Batches, without the constructor's inspection of them."""
    batch = cls.__new__(cls)
    batch.__dict__.update(values)
    return batch


def batch_fields(batch: Batch) -> dict[str, Any]:
    return batch.__dict__


def stack_dicts(rows: np.ndarray) -> Batch:
    """Batch's own constructor drops the empty dicts in Tianshou 2.0."""
    stack = getattr(stock_collector, "_HACKY_create_info_batch", None)
    stacked = Batch(rows) if stack is None else stack(rows)
    if len(stacked) not in (0, len(rows)):
        raise unsupported("how infos are stacked")
    return stacked
