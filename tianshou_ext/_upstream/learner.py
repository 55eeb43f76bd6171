"""Overrides the private steps of an algorithm's update."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from tianshou.algorithm import Algorithm
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.data import (
    Batch,
    ReplayBuffer,
    to_torch_as,
)

from rl_bridges.nn import stepping
from rl_bridges.spaces.ragged import is_packed
from tianshou_ext._upstream import is_known_release
from tianshou_ext._upstream.batches import batch_fields, unchecked_batch


class ClipsEachFactor:
    """Goes before PPO, which clips each column of a log-probability on its own, but flattens the old ones.

    The policy gives columns for a batch whose `logp_old` has two axes.
    """

    policy: Any
    max_batchsize: int

    def _preprocess_batch(self, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
        ppo: Any = self
        if ppo.recompute_adv:
            ppo._buffer, ppo._indices = buffer, indices
        batch = with_advantages(ppo, batch, buffer, indices)
        batch.logp_old = batch.adv[:, None]
        with torch.no_grad():
            parts = batch.split(self.max_batchsize, shuffle=False, merge_last=True)
            logps = [self.policy(part).dist.log_prob(part.act) for part in parts]
        most = max(one.shape[1] for one in logps)
        batch.logp_old = torch.cat([torch.nn.functional.pad(one, (0, most - one.shape[1])) for one in logps])
        return batch


def keep_packed_actions(a2c: Any) -> None:
    a2c._preprocess_batch = functools.partial(with_advantages, a2c)


def with_advantages(algorithm: Any, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
    """Does A2C's own preparation, which would take packed actions for numbers."""
    batch = algorithm._add_returns_and_advantages(batch, buffer, indices)
    batch.act = _as_tensors(batch.act, batch.v_s)
    return batch


def _as_tensors(actions: Any, like: torch.Tensor) -> Any:
    if isinstance(actions, Batch):
        return unchecked_batch({key: _as_tensors(part, like) for key, part in actions.items()})
    return actions if is_packed(actions) else to_torch_as(actions, like)


class QuickOptimizer(Algorithm.Optimizer):
    """Makes the same step with fewer calls."""

    def step(self, loss: torch.Tensor, retain_graph: bool | None = None, create_graph: bool = False) -> None:
        stepping.require_finite_loss(loss)
        parameters = [one for group in self._optim.param_groups for one in group["params"]]
        for one in parameters:
            one.grad = None
        loss.backward(retain_graph=retain_graph, create_graph=create_graph)
        gradients = [one.grad for one in parameters if one.grad is not None]
        if self._max_grad_norm is not None and gradients:
            with torch.no_grad():
                factor = self._max_grad_norm / (stepping.total_norm(gradients) + 1e-6)
                stepping.scale(gradients, factor.clamp(max=1.0))
        stepping.step(self._optim)


def quicken_optimizers(algorithm: Any) -> None:
    for optimizer in algorithm._optimizers if is_known_release() else ():
        if type(optimizer) is Algorithm.Optimizer:
            stepped = {one for group in optimizer._optim.param_groups for one in group["params"]}
            # Tianshou clips the module's gradients, which a factory need not hand to its optimiser.
            if stepped == set(optimizer._module.parameters()):
                optimizer.__class__ = QuickOptimizer


def torch_optimizers(algorithm: Any) -> list[Any]:
    return [one._optim for one in algorithm._optimizers] + alpha_optimizers(algorithm)


def alpha_optimizers(algorithm: Any) -> list[Any]:
    return [alpha._optim] if isinstance(alpha := getattr(algorithm, "alpha", None), AutoAlpha) else []


def update_counts(algorithm: Any) -> dict[str, int]:
    """They time the copies into a target network, and the updates of a delayed actor."""
    return {
        name: n for name, n in vars(algorithm).items() if name in ("_iter", "_cnt", "critic_gradient_step")
    }


def drop_unread_fields(ppo: Any) -> None:
    """Keeps PPO itself from cutting each minibatch from every field of the buffer."""
    ppo._preprocess_batch = functools.partial(fields_for_the_loss, ppo)


def fields_for_the_loss(ppo: Any, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
    if ppo.recompute_adv:
        return type(ppo)._preprocess_batch(ppo, batch, buffer, indices)
    if type(ppo.policy.actor).__module__.startswith("tianshou_ext."):  # which reads no info
        batch.info = Batch()
    # Tianshou's own arithmetic runs on a copy whose critic passes on the values that it is given.
    vars(twin := copy.copy(ppo))["critic"] = torch.nn.Identity()
    ends = {name: batch[name] for name in ("rew", "terminated", "truncated")}
    valued = twin._add_returns_and_advantages(
        Batch(_values(ppo, batch, buffer, indices) | ends), buffer, indices
    )
    unread = ("obs_next", "rew", "terminated", "truncated", "done", "policy")
    batch = unchecked_batch({name: field for name, field in batch.items() if name not in unread}, _QuickRows)
    batch.act = to_torch_as(batch.act, valued.v_s)
    with torch.no_grad():
        parts = batch.split(ppo.max_batchsize, shuffle=False, merge_last=True)
        batch.logp_old = torch.cat([ppo.policy(part).dist.log_prob(part.act) for part in parts]).flatten()
    batch.update(v_s=valued.v_s, returns=valued.returns, adv=valued.adv)
    return batch


@torch.no_grad()
def _values(ppo: Any, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> dict[str, torch.Tensor]:
    """Tianshou asks the critic twice for each row, although most next observations are those of the next."""

    def of_rows(observations: Any, rows: np.ndarray) -> torch.Tensor:
        parts = np.array_split(rows, max(len(rows) // ppo.max_batchsize, 1))
        return torch.cat([ppo.critic(observations[part]) for part in parts]).flatten()

    values = of_rows(batch.obs, np.arange(len(indices)))
    following, after = values.roll(-1), buffer.next(indices)
    is_known = batch.terminated | ((after == np.roll(indices, -1)) & (after != indices))
    if len(rows := np.flatnonzero(~is_known)):
        following[rows] = of_rows(batch.obs_next, rows)
    return {"obs": values, "obs_next": following}


def compute_targets_in_train_mode(algorithm: Any) -> None:
    """Tianshou leaves the policy in whatever mode its user did, and in eval mode ours would explore."""
    algorithm._preprocess_batch = functools.partial(preprocess_in_train_mode, algorithm)


def preprocess_in_train_mode(algorithm: Any, *args: Any, **kwargs: Any) -> Any:
    state = vars(algorithm.policy)
    was_training, state["training"] = state["training"], True
    try:
        return type(algorithm)._preprocess_batch(algorithm, *args, **kwargs)
    finally:
        state["training"] = was_training


class _QuickRows(Batch):
    """Takes a minibatch's rows without advanced indexing, which is several times slower."""

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype == np.int64):
            return super().__getitem__(index)
        return _rows_of(self, index)


def _rows_of(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, Batch):
        return unchecked_batch({name: _rows_of(field, rows) for name, field in batch_fields(value).items()})
    if isinstance(value, torch.Tensor):
        return value.index_select(0, torch.from_numpy(rows).to(value.device))
    return value.take(rows, axis=0) if isinstance(value, np.ndarray) else value


class UpdatesThroughOthers:
    """Goes before an algorithm's class, if its `update` needs none of the steps that Tianshou asks for."""

    def _update_with_batch(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no update of its own. Call update.")
