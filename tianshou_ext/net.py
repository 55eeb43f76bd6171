"""A preprocessing network for any space."""

import functools
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Batch
from tianshou.utils.net.common import ModuleWithVectorOutput

from rl_bridges import Codec, SpaceError
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.layers import mlp
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.sequence import ListNode
from tianshou_ext.spaces.keys import StorableKeys


class SpaceNet(ModuleWithVectorOutput):
    """A `preprocess_net` for the observations of `use_spaces`, `FlattenObservation` or `PadObservation`.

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
        self._is_lone_list = isinstance(innermost(root_of(codec)), ListNode)
        self.action_size = int(np.prod(action_shape))
        self.join = mlp([width + self.action_size, width, width]) if self.action_size else None

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        if self._is_lone_list and isinstance(obs, Batch) and "mask" in obs and _called_by_q_policy():
            raise SpaceError(
                "Tianshou's Q-learning policies read `obs.mask` as a mask of legal actions, but this is "
                "a padded list's. Use tianshou_ext.use_spaces in place of PadObservation."
            )
        if self.join is not None:
            features = self.encoder(obs[..., : -self.action_size])
            action = torch.as_tensor(obs[..., -self.action_size :]).to(features)
            return self.join(torch.cat([features, action], -1)), state
        try:
            return self.encoder(self._with_own_keys(obs)), state
        except SpaceError as error:
            if isinstance(obs, torch.Tensor):  # collectors pass arrays, and critics tensors
                error.add_note(
                    "In a critic that also takes the action, use SpaceNet(codec, action_shape=...)."
                )
            raise

    def _with_own_keys(self, obs: Any) -> Any:
        if not isinstance(obs, dict | Batch):
            return obs
        try:
            return _storable_keys(self.encoder.codec).restored(obs)
        except KeyError:  # the encoder says what is missing
            return obs


@functools.lru_cache(maxsize=64)
def _storable_keys(codec: Codec) -> StorableKeys:
    return StorableKeys(codec.padded_space)


def _called_by_q_policy() -> bool:
    # Nothing else tells a net who uses it, and the fault is silent if max_len equals the number of actions.
    forwards = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    return any(isinstance(frame.f_locals.get("self"), DiscreteQLearningPolicy) for frame in forwards)
