"""Works on columns: an array with one row per env, or a plain dict of columns.

Tianshou's Batch inspects every value that it is given, and its vector envs give one dict per env. Both cost
more than a cheap env's step, so data travels as columns and takes those forms only where other code sees it.
"""

from typing import Any

import numpy as np
from tianshou.data import Batch

from rl_bridges.spaces.ragged import is_packed
from tianshou_ext._upstream.batches import stack_dicts, unchecked_batch

Columns = Any


def take(columns: Columns, rows: Any) -> Columns:
    if type(columns) is dict:
        return {key: take(part, rows) for key, part in columns.items()}
    return columns[rows]


def replaced(columns: Columns, rows: np.ndarray, values: Columns) -> Columns:
    """Gives a copy of `columns` with `values` in `rows`."""
    if type(columns) is dict:
        return {key: replaced(part, rows, values[key]) for key, part in columns.items()}
    if type(columns) is Batch:
        return replaced(from_batch(columns), rows, from_batch(values))
    if columns.shape[1:] != values.shape[1:] and columns.dtype != object:
        raise shape_error("obs", columns, values)
    columns = columns.copy() if can_hold(columns, values) else widened(columns, values)
    columns[rows] = values
    return columns


def can_hold(column: Any, values: Any) -> bool:
    """Is False if writing `values` into `column` would cut off fractions or wrap around. Floats may round."""
    if column.dtype == values.dtype or type(column) is not np.ndarray or column.dtype.kind not in "biu":
        return True
    with np.errstate(invalid="ignore"):
        return values.dtype.kind not in "biuf" or bool((values.astype(column.dtype) == values).all())


def widened(column: np.ndarray, values: np.ndarray) -> np.ndarray:
    return column.astype(np.promote_types(column.dtype, values.dtype))


def concatenate(parts: list[Columns]) -> Columns:
    if type(parts[0]) is dict:
        return {key: concatenate([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)


def shape_error(path: str, expected: Any, found: Any) -> ValueError:
    return ValueError(
        f"{path}: expected shape {tuple(expected.shape[1:])}, found {tuple(found.shape[1:])}. A buffer holds "
        "one shape: wrap the envs in tianshou_ext.use_spaces, or each in PadObservation."
    )


def to_batch(columns: Columns) -> Any:
    if type(columns) is not dict:
        return columns
    return unchecked_batch(
        {key: to_batch(part) if type(part) is dict else part for key, part in columns.items()}
    )


def from_batch(value: Any) -> Columns:
    if type(value) is not Batch:
        return value
    return {key: from_batch(part) for key, part in value.items()}


def to_rows(columns: Columns) -> np.ndarray:
    """Turns a dict of columns into an object array with a dict per env, as Tianshou's vector envs return."""
    if type(columns) is not dict:
        return columns
    by_env = zip(*(to_rows(part) for part in columns.values()), strict=True)
    return np.array([dict(zip(columns, values, strict=True)) for values in by_env], dtype=object)


def from_rows(rows: Any) -> Columns:
    """Reverses `to_rows`. Anything irregular is stacked as Tianshou does it."""
    if type(rows) is not np.ndarray:
        return rows if type(rows) is dict else from_batch(rows)
    if rows.dtype.kind in "biuf" or is_packed(rows):
        return rows
    columns = _stack_regular(rows.tolist()) if rows.ndim == 1 else None
    if columns is not None:
        return columns
    if rows.ndim == 1 and all(isinstance(row, dict) for row in rows):
        return from_batch(stack_dicts(rows))
    return from_batch(Batch(rows=rows).rows)


def _stack_regular(rows: list[Any]) -> dict[str, Any] | None:
    """Stacks dicts that agree in keys, types and shapes. An empty one, as a reset gives, becomes zeros."""
    if any(type(row) is not dict for row in rows):
        return None
    present = [index for index, row in enumerate(rows) if row]
    keys = rows[present[0]].keys() if present else {}
    if any(rows[index].keys() != keys for index in present):
        return None
    columns = {}
    for key in keys:
        values = [rows[index][key] for index in present]
        forms = {
            (type(value), getattr(value, "dtype", None), getattr(value, "shape", ())) for value in values
        }
        if len(forms) > 1 or not isinstance(values[0], int | float | np.generic | np.ndarray):
            return None
        stacked = np.array(values)
        if stacked.dtype.kind not in "biuf" and not is_packed(stacked):
            return None
        columns[key] = np.zeros((len(rows), *stacked.shape[1:]), stacked.dtype)
        columns[key][present] = stacked
    return columns
