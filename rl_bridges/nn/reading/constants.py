"""Keeps the constants of a space on each device, so that a forward pass copies none there."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

_kept: WeakKeyDictionary[Any, dict[tuple[str, torch.device], Tensor]] = WeakKeyDictionary()


def constant(owner: Any, name: str, make: Callable[[], Any], device: torch.device) -> Tensor:
    """Gives `make()` as a tensor, which lives as long as `owner`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # a traced tensor must not outlive its trace
        return torch.tensor(np.array(make()), device=device)
    own = _kept.setdefault(owner, {})
    if (name, device) not in own:
        with torch.inference_mode(False):
            own[name, device] = torch.tensor(np.array(make()), device=device)
    return own[name, device]
