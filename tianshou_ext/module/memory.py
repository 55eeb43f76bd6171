"""Holds a recurrent actor, and a critic that reads its memory."""

from typing import Any

import numpy as np
import torch
from tianshou.data import Batch
from torch import Tensor, nn

from rl_bridges.nn.policy.encoder import HeadInput
from rl_bridges.nn.policy.heads import ActionHead
from tianshou_ext._upstream.batches import unchecked_batch
from tianshou_ext._upstream.sequences import MEMORY, SEEN, STARTS
from tianshou_ext.module.actors import Critic, Network

_FIRST_RETENTION = 2.0
"""With this bias a new cell keeps 88% of its memory at each step, so that gradients reach far back."""


class RecurrentActor(Network):
    """Its head reads the observation's features beside a GRU's memory, so that no step waits for the GRU."""

    def _build(self, **recipe: Any) -> None:
        super()._build(**recipe)
        width, self.size = self.encoder.output_dim, recipe["memory"]
        self.cell = nn.GRUCell(width, self.size)
        self.cell.bias_hh.data[self.size : 2 * self.size] += _FIRST_RETENTION
        self.head = ActionHead(self.encoder.plan, width + self.size, self.encoder.item_dim)

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> Any:
        if isinstance(obs, Batch) and MEMORY in obs:
            inputs = self.encoded(obs[SEEN])
            return self._logits(inputs, self._unrolled(inputs["features"], obs[MEMORY], obs[STARTS])), None
        inputs = self.encoded(obs)
        memory = self.cell(inputs["features"], self.memory_in(state, inputs["features"].shape[0]))
        return self._logits(inputs, memory), unchecked_batch({"hidden": memory.detach()})

    def memory_in(self, state: Any, count: Any) -> Tensor:
        like = self.cell.bias_hh
        return (
            like.new_zeros(count, self.size) if state is None else torch.as_tensor(state["hidden"]).to(like)
        )

    def _logits(self, inputs: HeadInput, memory: Tensor) -> Any:
        return self.head(inputs | {"features": torch.cat([inputs["features"], memory], 1)})

    def _unrolled(self, features: Tensor, stored: np.ndarray, starts: np.ndarray) -> Tensor:
        """Each sequence begins with the memory that was stored when it was played."""
        firsts, sequences = np.flatnonzero(starts), starts.cumsum() - 1
        places = np.arange(len(starts)) - firsts[sequences]
        steps, rows = places.max() + 1, torch.from_numpy(places * len(firsts) + sequences).to(features.device)
        grid = features.new_zeros(steps * len(firsts), features.shape[1]).index_copy(0, rows, features)
        memories = [torch.from_numpy(stored[firsts]).to(features)]
        for step in grid.chunk(steps):
            memories.append(self.cell(step, memories[-1]))
        return torch.cat(memories[1:]).index_select(0, rows)


class RememberingCritic(Critic):
    """Reads the memory that the actor had before the step, which is all the past that its play follows."""

    def forward(self, obs: Any, act: Any = None, info: Any = None) -> Tensor:
        return super().forward(obs[SEEN], obs[MEMORY])


def is_recurrent(policy: nn.Module) -> bool:
    layers = policy.modules()
    return any(
        isinstance(one, nn.RNNBase | nn.RNNCellBase) or getattr(one, "stack_num", 1) > 1 for one in layers
    )
