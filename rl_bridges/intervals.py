"""Gives 95% intervals for measured scores."""

import math

import numpy as np

_Z = 1.96
_FEWEST_DEGREES = {1: 12.706, 2: 4.303}


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Gives Student's interval. From three degrees of freedom on, this series is within 1% of its factor."""
    degrees = max(len(values) - 1, 1)
    factor = _FEWEST_DEGREES.get(degrees) or _Z + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3
    mean, half = float(values.mean()), factor * standard_error(values)
    return mean - half, mean + half


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Gives Wilson's interval, which holds near 0 and 1 too."""
    middle, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    half = _Z * math.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
    return max((middle - half) / scale, 0.0), min((middle + half) / scale, 1.0)
