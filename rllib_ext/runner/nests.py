"""Walks the nests that recurrent states come in, which happens several times a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree


def map_nest(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`tree.map_structure`, with a short cut for plain dicts of arrays."""
    if isinstance(nest, (np.ndarray, torch.Tensor)):
        return function(nest, *others)
    if type(nest) is dict and all(type(other) is dict and other.keys() == nest.keys() for other in others):
        return {key: map_nest(function, part, *(one[key] for one in others)) for key, part in nest.items()}
    return tree.map_structure(function, nest, *others)
