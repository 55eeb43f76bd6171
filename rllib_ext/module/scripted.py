"""Lets a module without a network play beside the others. It gets raw observations, as without us."""

from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.core import Columns
from ray.rllib.utils.spaces.space_utils import batch as stacked
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.bridge.masking.sources import OBSERVATIONS
from rl_bridges.bridge.spec import Spec, spec_of
from rl_bridges.nests import map_arrays, row_count
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.tree import is_ragged


def is_scripted(module_class: Any) -> bool:
    return isinstance(module_class, type) and not issubclass(module_class, torch.nn.Module)


def adapt_if_scripted(module: Any) -> None:
    """Patches a runner's own instance, once. RLlib calls these two methods to act."""
    spec = spec_of(module.observation_space) if is_scripted(type(module)) else None
    if spec and "forward_inference" not in vars(module):
        spec = spec.acting_in(module.action_space)
        for name in ("forward_inference", "forward_exploration"):
            setattr(module, name, partial(_forward, module, spec, getattr(module, name)))


def _forward(module: Any, spec: Spec, forward: Any, batch: dict[str, Any], **options: Any) -> Any:
    encoded = map_arrays(lambda array: torch.as_tensor(array).numpy(force=True), batch[Columns.OBS])
    if not any(cls.__name__ == "RandomRLModule" for cls in type(module).__mro__):
        return forward(batch | {Columns.OBS: _raw(encoded, spec)}, **options)
    outputs = forward(batch, **options)
    if spec.plan:
        referee = Referee(spec.plan, row_count(encoded), "")
        referee.note(encoded)
        outputs[Columns.ACTIONS] = referee.made_legal(outputs[Columns.ACTIONS], module.action_space.np_random)
    return outputs


def _raw(encoded: Any, spec: Spec) -> Any:
    """Gives tensors, as RLlib does, or a list where the values cannot be stacked."""
    codec = spec.codec
    # The module's own spec need not have the layout of the agent that it plays.
    is_flat = isinstance(encoded, np.ndarray) and encoded.shape[1:] == (root_of(codec).size,)
    decode = codec.unflatten if is_flat and encoded.dtype.kind == "f" else codec.unpad
    values = [decode(row)[OBSERVATIONS] if spec.sources else decode(row) for row in unbatch(encoded)]
    return values if is_ragged(spec.raw_codec.space) else convert_to_torch_tensor(stacked(values))
