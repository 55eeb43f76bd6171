"""Logs RLlib's metrics with less work per value. A small update logs and merges some sixty."""

import math
from typing import Any

import torch
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.metrics.stats import LifetimeSumStats, MeanStats, StatsBase, SumStats


class QuickMetricsLogger(MetricsLogger):
    """Gives the same results. Whatever is new or unusual goes to RLlib's own methods."""

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        stats = _find(self.stats, key)
        kind, is_count = type(stats), type(value) is int
        if not isinstance(stats, StatsBase):
            super().log_value(key, value, **options)
        elif kind is SumStats and is_count and stats._window is None and _is_one_int(stats.values):
            stats.values = [stats.values[0] + value]
        elif kind is LifetimeSumStats and is_count:
            stats._lifetime_sum += value
        else:
            stats.push(value)

    def log_dict(self, value_dict: Any, *, key: Any = None, reduce: Any = "mean", **options: Any) -> None:
        prefix = () if key is None else _path(key)
        for name, value in value_dict.items():
            path = (*prefix, *_path(name))
            if isinstance(value, float | int | torch.Tensor):
                self.log_value(path, value, reduce=reduce, **options)
            else:
                super().log_dict({name: value}, key=key, reduce=reduce, **options)

    def reduce(self, compile: bool = False) -> dict[str, Any]:
        if compile:
            return super().reduce(compile)
        with self._threading_lock:
            return _reduced(self.stats)

    def _key_in_stats(self, flat_key: Any, *, stats: Any = None) -> bool:
        found = _find(self.stats if stats is None else stats, flat_key)
        return found is not None or super()._key_in_stats(flat_key, stats=stats)

    def _get_key(self, flat_key: Any, *, stats: Any = None, key_error: bool = True) -> Any:
        found = _find(self.stats if stats is None else stats, flat_key)
        return super()._get_key(flat_key, stats=stats, key_error=key_error) if found is None else found


def make_quick(logger: MetricsLogger) -> None:
    if type(logger) is MetricsLogger:
        logger.__class__ = QuickMetricsLogger


def aggregate(logger: MetricsLogger, results: list[dict[str, Any]], key: str) -> None:
    """Does `logger.aggregate`, without a search from the top for each value that it knows already."""
    if len(results) != 1:
        logger.aggregate(results, key=key)
    elif rest := _merge_known(logger.stats.get(key, {}), results[0]):
        logger.aggregate([rest], key=key)


def _merge_known(own: dict[str, Any], incoming: dict[str, Any]) -> dict[str, Any]:
    """Returns what is left."""
    rest = {}
    for name, value in incoming.items():
        known = own.get(name)
        if type(known) is dict and type(value) is dict:
            if inner := _merge_known(known, value):
                rest[name] = inner
        elif type(known) is type(value) and isinstance(known, StatsBase) and not known.is_leaf:
            known.merge([value])
        else:
            rest[name] = value
    return rest


def _path(key: Any) -> tuple[Any, ...]:
    return tuple(key) if isinstance(key, tuple | list) else (key,)


def _find(stats: Any, key: Any) -> Any:
    try:
        for name in key if type(key) is tuple else (key,):
            stats = stats[name]
    except (KeyError, TypeError):
        return None
    return stats


def _is_one_int(values: Any) -> bool:
    return len(values) == 1 and type(values[0]) is int


def _reduced(stats: Any) -> Any:
    kind = type(stats)
    if kind is dict:
        return {name: _reduced(part) for name, part in stats.items()}
    if kind is MeanStats and len(stats.values) == 1 and stats.is_leaf:
        value = stats.values[0]
        if isinstance(value, float | int) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            return _handed_over(stats, float(value.item() if isinstance(value, torch.Tensor) else value))
    elif kind is MeanStats and not stats.values and stats.is_leaf:
        return _handed_over(stats, math.nan)
    return stats.reduce(compile=False)


def _handed_over(stats: Any, value: float) -> Any:
    copy = object.__new__(type(stats))
    copy.__dict__.update(stats.__dict__, values=[value], _start_times={})
    stats.values.clear()
    return copy
