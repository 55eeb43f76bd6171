"""Defines a preprocessing network for any space."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch
from tianshou.utils.net.common import ModuleWithVectorOutput

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.notes import note_on
from rl_bridges.keywords import DEFAULT_ENCODER
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.layers import mlp
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import require_bounds, root_of
from rl_bridges.spaces.nodes.converted import innermost
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.tree import is_ragged
from tianshou_ext.spaces.keys import with_own_keys

_MOST_FIRST_STEPS_IN_A_ROW = 100


class SpaceNet(ModuleWithVectorOutput):
    """Is a `preprocess_net` for the observations of `use_spaces`, `FlattenObservation` or `PadObservation`.

    `codec` is that of the envs, and `kind` is "ordered", "set" or "attention", as in `SpaceEncoder`.
    Give `action_shape` for a Q critic (SAC, TD3, DDPG), which appends the action to a flat observation.
    Give the buffer's `stack_num` if it stacks observations that the env does not: the net then reads that
    many, and remembers the earlier ones in its state while it acts. `sizes` are the keywords of
    `rl_bridges.nn.SpaceEncoder`.
    """

    def __init__(
        self,
        codec: Codec,
        kind: str = DEFAULT_ENCODER,
        *,
        action_shape: int | Sequence[int] = 0,
        stack_num: int = 1,
        **sizes: Any,
    ) -> None:
        if action_shape:
            require_bounds(codec, "A critic that gets the action appended to the observation needs")
        encoder = SpaceEncoder(codec, kind, **sizes)
        width = encoder.output_dim
        super().__init__(width)
        self.encoder, self.stack_num = encoder, checked_length(stack_num, "stack_num")
        self._first_steps_in_a_row = 0
        self._warnings: tuple[str, ...] = ()
        self._is_lone_list = isinstance(innermost(root_of(codec)), ListNode)
        self.action_size = int(np.prod(action_shape))
        inputs = self.stack_num * width + self.action_size
        self.join = mlp([inputs, width, width]) if inputs > width else None
        if _hides_lists(codec):
            self._warn(
                "This codec is of a space that is encoded already, so SpaceNet sees only numbers, and none "
                "of the lists. Pass envs.codec, and not Codec(envs.observation_space)."
            )

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        if self._is_lone_list and isinstance(obs, Batch) and "mask" in obs and "obs" not in obs:
            self._warn(
                "These observations have a padded list's mask at `obs.mask`, which Tianshou's Q-learning "
                "policies read as a mask of legal actions. Use tianshou_ext.use_spaces, not PadObservation."
            )
        if self.action_size:
            self._require_an_action(obs)
            obs, action = obs[..., : -self.action_size], obs[..., -self.action_size :]
        features = self._features(obs)
        if self.stack_num > 1:
            features, state = self._with_earlier_ones(features, state)
        elif features.ndim > 2:
            self._warn(
                f"SpaceNet got {features.shape[1]} observations in each row, and gives features for each. "
                f"For Tianshou's own actors and critics, pass SpaceNet(codec, stack_num={features.shape[1]})."
            )
        if self.action_size:
            features = torch.cat([features, torch.as_tensor(action).to(features)], -1)
        return features if self.join is None else self.join(features), state

    def _require_an_action(self, obs: Any) -> None:
        size = self.stack_num * root_of(self.encoder.codec).size
        if isinstance(obs, Batch | dict) or obs.shape[-1:] == (size,):
            raise SpaceError(
                "SpaceNet's action_shape is for a critic that gets the action appended to the observation, "
                "and these observations have none. For a DQN model, use make_algorithm(DQN, envs), or "
                "DiscreteActor(preprocess_net=SpaceNet(codec), action_shape=..., softmax_output=False)."
            )

    def _features(self, obs: Any) -> torch.Tensor:
        size = root_of(self.encoder.codec).size
        if self.stack_num > 1 and isinstance(obs, torch.Tensor) and obs.shape[1:] == (self.stack_num * size,):
            obs = obs.unflatten(1, (self.stack_num, size))  # continuous critics join the stack
        try:
            return self.encoder(with_own_keys(obs, self.encoder.codec))
        except SpaceError as error:
            if isinstance(obs, torch.Tensor) and not self.action_size:  # collectors pass arrays
                error.add_note(
                    "In a critic that also takes the action, use SpaceNet(codec, action_shape=...)."
                )
            elif not isinstance(obs, torch.Tensor):
                error.add_note("SpaceNet takes the observations of envs in tianshou_ext.use_spaces.")
            raise

    def _with_earlier_ones(self, features: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
        """Stacks as the buffer does: oldest first, and an episode's first observation for missing ones."""
        if features.ndim > 2:
            if features.shape[1:-1] != (self.stack_num,):
                raise SpaceError(
                    f"expected stacks of stack_num={self.stack_num} observations, "
                    f"found {tuple(features.shape[1:-1])}"
                )
            return features.flatten(1), state
        stack = features[:, None].repeat(1, self.stack_num, 1)
        self._first_steps_in_a_row = self._first_steps_in_a_row + 1 if state is None else 0
        if self._first_steps_in_a_row > _MOST_FIRST_STEPS_IN_A_ROW:
            self._first_steps_in_a_row = 0
            raise state_was_dropped()
        if state is not None:
            goes_on = torch.as_tensor(state["goes_on"], device=features.device)[:, None, None]
            stack[:, :-1] = torch.where(
                goes_on, torch.as_tensor(state["earlier"]).to(features), stack[:, :-1]
            )
        # Arrays, since Collector does not clear tensors at the end of an episode.
        state = Batch(
            earlier=stack[:, 1:].float().numpy(force=True).copy(), goes_on=np.ones(len(stack), bool)
        )
        return stack.flatten(1), state

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings += (message,)
            warnings.warn(message, stacklevel=3)


def state_was_dropped() -> SpaceError:
    return SpaceError(
        "SpaceNet(stack_num=...) never gets its state back, so it would act without its history. "
        "Tianshou's ContinuousActorProbabilistic drops it. Stack in the env, with FrameStackObservation."
    )


def _hides_lists(codec: Codec) -> bool:
    specs = (note_on(node.space) for node in root_of(codec).descendants())
    return any(is_ragged(spec.codec.space) for spec in specs if spec)
