"""A preprocessing network for any space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tianshou.utils.net.common import ModuleWithVectorOutput

from rl_bridges import Codec, SpaceError
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.layers import mlp


class SpaceNet(ModuleWithVectorOutput):
    """A `preprocess_net` for the observations of `FlattenObservation` or `PadObservation`.

    Give `action_shape` for a Q critic (SAC, TD3, DDPG), which appends the action to a flat observation.
    `sizes` are the keywords of `rl_bridges.nn.SpaceEncoder`.
    """

    def __init__(
        self, codec: Codec, kind: str = "set", *, action_shape: int | Sequence[int] = 0, **sizes: Any
    ) -> None:
        encoder = SpaceEncoder(codec, kind, **sizes)
        width = encoder.output_dim
        super().__init__(width)
        self.encoder = encoder
        self.action_size = int(np.prod(action_shape))
        self.join = mlp([width + self.action_size, width, width]) if self.action_size else None

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        if self.join is not None:
            features = self.encoder(obs[..., : -self.action_size])
            action = torch.as_tensor(obs[..., -self.action_size :]).to(features)
            return self.join(torch.cat([features, action], -1)), state
        try:
            return self.encoder(obs), state
        except SpaceError as error:
            if isinstance(obs, torch.Tensor):  # collectors pass arrays, and critics tensors
                error.add_note(
                    "In a critic that also takes the action, use SpaceNet(codec, action_shape=...)."
                )
            raise
