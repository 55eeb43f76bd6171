"""Lets RLlib's DQN module train on packed observations."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns

from rl_bridges.spaces.ragged import is_packed


class SpacesDQNModule(DefaultDQNTorchRLModule):
    """For double Q-learning, its base class joins the observations and the next ones with `torch.cat`."""

    def _forward_train(self, batch: dict[str, Any]) -> dict[str, Any]:
        if is_packed(batch[Columns.OBS]):
            batch = {**batch} | {
                name: batch[name].view(_Joinable) for name in (Columns.OBS, Columns.NEXT_OBS)
            }
        return super()._forward_train(batch)


class _Joinable(np.ndarray):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return np.concatenate(list(map(np.asarray, args[0]))) if function is torch.cat else NotImplemented
