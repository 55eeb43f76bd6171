"""Holds every use of Tianshou's and torch's private API, and checks that it behaves as in Tianshou 2.1."""

import copy
import functools
import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import tianshou
import torch
from tianshou.algorithm import Algorithm
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.data import (
    Batch,
    CachedReplayBuffer,
    Collector,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
    VectorReplayBuffer,
)
from tianshou.data import collector as stock_collector
from tianshou.highlevel.env import EnvFactory

from rl_bridges.nn import stepping

log = logging.getLogger(__name__)

_CURSOR_FIELDS = ("_insertion_idx", "_size", "_ep_len", "_ep_start_idx", "_ep_return")


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"Tianshou {tianshou.__version__} has changed {what}. Use Tianshou's own Collector, upgrade "
        'rl-bridges, or install a Tianshou that it knows: pip install "tianshou==2.1.0"'
    )


def check_collector_class(cls: type) -> None:
    for name in ("_collect", "_compute_action_policy_hidden", "_reset_hidden_state_based_on_type"):
        if getattr(cls, name, None) is not getattr(Collector, name, None):
            raise TypeError(
                f"{cls.__name__} overrides {name}, which BatchedCollector never calls. "
                "Move that logic into the policy or a hook, or derive from Tianshou's Collector."
            )


def envpool_arguments(
    factory: Any, task: str, kwargs: dict[str, Any], mode: Any
) -> tuple[str, dict[str, Any]]:
    """Calls the two methods that subclasses of Tianshou's EnvPoolFactory override."""
    return factory._transform_task(task), factory._transform_kwargs(kwargs, mode)


class MakesOnlyVectorEnvs(EnvFactory):
    def _create_env(self, mode: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} makes only vector envs. Call create_venv.")


class ClipsEachFactor:
    """Goes before PPO, which clips each column of a log-probability on its own, but flattens the old ones.

    The policy gives columns for a batch whose `logp_old` has two axes.
    """

    policy: Any
    max_batchsize: int

    def _preprocess_batch(self, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
        batch = super()._preprocess_batch(batch, buffer, indices)  # type: ignore[misc]
        batch.logp_old = batch.logp_old[:, None]
        with torch.no_grad():
            parts = batch.split(self.max_batchsize, shuffle=False, merge_last=True)
            batch.logp_old = torch.cat([self.policy(part).dist.log_prob(part.act) for part in parts])
        return batch


class UpdatesWithoutSampling(DiscreteActorPolicy):
    """Draws no actions in the updates of PPO and A2C, which use only the distribution."""

    def forward(self, batch: Any, state: Any = None) -> Any:
        if not (self.is_within_training_step and "adv" in batch):
            return super().forward(batch, state)
        logits, _ = self.actor(batch.obs, state=state, info=batch.info)
        return unchecked_batch({"logits": logits, "dist": self.dist_fn(logits)})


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


def alpha_optimizers(algorithm: Any) -> list[Any]:
    return [alpha._optim] if isinstance(alpha := getattr(algorithm, "alpha", None), AutoAlpha) else []


def drop_unread_fields(ppo: Any) -> None:
    """Keeps PPO itself from cutting each minibatch from every field of the buffer."""
    ppo._preprocess_batch = functools.partial(fields_for_the_loss, ppo)


def fields_for_the_loss(ppo: Any, batch: Any, buffer: ReplayBuffer, indices: np.ndarray) -> Any:
    if ppo.recompute_adv:
        return type(ppo)._preprocess_batch(ppo, batch, buffer, indices)
    if type(ppo.policy.actor).__module__.startswith("tianshou_ext."):  # which reads no info
        batch.info = Batch()
    batch = type(ppo)._preprocess_batch(ppo, batch, buffer, indices)
    unread = ("obs_next", "rew", "terminated", "truncated", "done", "policy")
    return unchecked_batch({name: field for name, field in batch.items() if name not in unread}, _QuickRows)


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


def is_known_release() -> bool:
    return tianshou.__version__.startswith(("2.0.", "2.1."))


def all_modules(root: torch.nn.Module) -> list[Any]:
    """Gives `root.modules()` at a tenth of the cost, which one-step collects feel."""
    found: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def forward_without_batch(policy: Any) -> Callable[[Any, Any, Any], tuple[Any, Any, Any, dict]] | None:
    """Does ProbabilisticActorPolicy's forward without its result Batch, a tenth of a small policy's time.

    None for any other policy, for one with hooks or compiled, and for a Tianshou whose forward is not known.
    """
    hooks = torch.nn.modules.module
    if (
        type(policy).forward not in (ProbabilisticActorPolicy.forward, UpdatesWithoutSampling.forward)
        or type(policy).__call__ is not torch.nn.Module.__call__
        or "forward" in vars(policy)
        or getattr(policy, "_compiled_call_impl", None) is not None
        or any((policy._forward_hooks, policy._forward_pre_hooks))
        or any((hooks._global_forward_hooks, hooks._global_forward_pre_hooks))
        or ProbabilisticActorPolicy.forward.__module__ != ProbabilisticActorPolicy.__module__
        or not is_known_release()
    ):
        return None

    def forward(obs: Any, info: Any, hidden: Any) -> tuple[Any, Any, Any, dict]:
        parameters, hidden = policy.actor(obs, state=hidden, info=info)
        dist = policy.dist_fn(parameters)
        act = dist.mode if policy.deterministic_eval and not policy.is_within_training_step else dist.sample()
        return act, None if hidden is None else Batch(hidden=hidden).hidden, dist, {}

    return forward


def unchecked_batch(values: dict[str, Any], cls: type[Batch] = Batch) -> Any:
    """Makes a Batch of arrays, tensors and Batches, without the constructor's inspection of them."""
    batch = cls.__new__(cls)
    batch.__dict__.update(values)
    return batch


def batch_fields(batch: Batch) -> dict[str, Any]:
    return batch.__dict__


def stack_dicts(rows: np.ndarray) -> Batch:
    """Batch's own constructor drops the empty dicts in Tianshou 2.0."""
    stack = getattr(stock_collector, "_HACKY_create_info_batch", None)
    stacked = Batch(rows) if stack is None else stack(rows)
    if len(stacked) not in (0, len(rows)):
        raise unsupported("how infos are stacked")
    return stacked


def stored_columns(buffer: ReplayBuffer) -> dict[str, Any]:
    return buffer._meta.__dict__


def stored_lengths(buffer: ReplayBufferManager) -> np.ndarray:
    return buffer._lengths


def random_state(buffer: ReplayBuffer) -> np.random.RandomState:
    return buffer._random_state


def as_stored(buffer: ReplayBuffer, step: dict[str, Any], last_frame: Callable[[Any], Any]) -> dict[str, Any]:
    """Gives `step` without what the buffer's options leave out."""
    if buffer._save_obs_next and not buffer._save_only_last_obs:
        return step
    step = dict(step)
    if not buffer._save_obs_next:
        del step["obs_next"]
    if buffer._save_only_last_obs:
        step.update({key: last_frame(step[key]) for key in ("obs", "obs_next") if key in step})
    return step


def link_sub_buffers(buffer: ReplayBufferManager) -> None:
    """Loading gives each sub-buffer a copy of its rows instead of a view, so it would miss later writes."""
    if stored_columns(buffer):
        buffer._set_batch_for_children()


def adds_as_stock(buffer: ReplayBuffer, harmless: tuple[type, ...]) -> bool:
    """Tells whether `buffer.add` does no more than `Cursors`, column writes and `init_weight` do."""
    if not isinstance(buffer, ReplayBufferManager) or "add" in vars(buffer):
        return False
    adders = {cls for cls in type(buffer).__mro__ if "add" in vars(cls)}
    return (
        adders <= {ReplayBuffer, ReplayBufferManager, PrioritizedReplayBuffer, *harmless}
        and set(map(type, buffer.buffers)) <= {ReplayBuffer, PrioritizedReplayBuffer}
        and buffers_are_known()
    )


class Cursors:
    """Holds every sub-buffer's write position and running episode as arrays. `save` hands them back."""

    def __init__(self, buffer: ReplayBufferManager, reward: np.ndarray) -> None:
        self._buffer = buffer
        self._states = [sub_buffer.__dict__ for sub_buffer in buffer.buffers]
        *counts, returns = zip(*map(itemgetter(*_CURSOR_FIELDS), self._states), strict=True)
        self._loaded, self._size, length, self._start = np.array(counts)
        edges = buffer.subbuffer_edges
        self._offset, self._capacity = edges[:-1], edges[1:] - edges[:-1]
        # Positions count on past the sub-buffer's end, so that a difference of two is a number of steps.
        self._position = self._loaded.copy()
        self._began = self._loaded - length
        # Tianshou adds each reward to a Python 0.0, so float32 rewards are summed in float32.
        self._return = np.array(returns, dtype=type(0.0 + reward[0]))
        # Then any range of envs that steps together writes evenly spaced rows.
        is_level = len(set(counts[0])) == len(set(self._capacity.tolist())) == 1
        self._stride = int(self._capacity[0]) if is_level else None

    def next_rows(self, envs: Any) -> np.ndarray:
        return self._offset[envs] + self._position[envs] % self._capacity[envs]

    def next_index(self, envs: slice | np.ndarray) -> slice | np.ndarray:
        """Gives `next_rows` as a slice if possible, which is twice as fast to write through."""
        stride = self._stride
        if stride is None or type(envs) is not slice:
            return self.next_rows(envs)
        return slice(
            envs.start * stride + self._position.item(envs.start) % stride, envs.stop * stride, stride
        )

    def advance(self, envs: Any, reward: np.ndarray) -> None:
        self._position[envs] += 1
        self._return[envs] += reward

    def end_episodes(self, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ends episodes, and gives their returns and lengths."""
        position = self._position[envs]
        ended = self._return[envs], position - self._began[envs]
        self._return[envs] = 0
        self._began[envs] = self._start[envs] = position
        return ended

    def save(self) -> None:
        written = self._position - self._loaded
        position, size = self._position % self._capacity, np.minimum(self._size + written, self._capacity)
        last = (self._position - 1) % self._capacity
        fields = (
            position,
            size,
            self._position - self._began,
            self._start % self._capacity,
            self._return,
            last,
        )
        rows = zip(self._states, written.tolist(), *(field.tolist() for field in fields), strict=True)
        for state, count, insertion, filled, length, start, episode_return, newest in rows:
            if count:
                state["_insertion_idx"], state["_size"], state["_ep_len"] = insertion, filled, length
                state["_ep_start_idx"], state["_ep_return"] = start, episode_return
                state["last_index"][0] = newest
        np.copyto(self._buffer.last_index, self._offset + last, where=written > 0)
        np.copyto(self._buffer._lengths, size, where=written > 0)


def cut_running_episodes(buffer: ReplayBuffer, env_count: int) -> None:
    """Ends the envs' unfinished episodes as truncated, so that the next transitions do not continue them."""
    if not buffers_are_known():
        if len(buffer) and len(buffer.unfinished_index()):
            raise unsupported("its buffers, so unfinished episodes cannot be cut at a reset")
        return
    if hasattr(buffer, "_restore_cache"):
        buffer._restore_cache()
    first = 1 if isinstance(buffer, CachedReplayBuffer) else 0
    sub_buffers: Any = buffer.buffers if isinstance(buffer, ReplayBufferManager) else [buffer]
    for index in range(first, first + env_count):
        sub_buffer = sub_buffers[index]
        if len(sub_buffer):
            row = buffer.subbuffer_edges[index] + (sub_buffer._insertion_idx - 1) % len(sub_buffer)
            if not buffer.done[row]:
                buffer.truncated[row] = buffer.done[row] = True
                if isinstance(buffer, CachedReplayBuffer):
                    _move_to_main_buffer(buffer, index)
        sub_buffer._ep_return, sub_buffer._ep_len = 0.0, 0
        sub_buffer._ep_start_idx = sub_buffer._insertion_idx


def _move_to_main_buffer(buffer: CachedReplayBuffer, index: int) -> None:
    moved = buffer.main_buffer.update(buffer.buffers[index])
    buffer.buffers[index].reset()
    buffer._lengths[[0, index]] = len(buffer.main_buffer), 0
    buffer.last_index[[0, index]] = moved[-1] if len(moved) else -1, buffer.subbuffer_edges[index]


@functools.cache
def buffers_are_known() -> bool:
    """Fills one small buffer by `add` and another by `Cursors`, and sees that they end up equal."""
    try:
        known = _cursors_match_add()
    except Exception:
        known = False
    if not known:
        log.warning(
            "Tianshou %s has changed its buffers: using their own, slower methods.", tianshou.__version__
        )
    return known


def _cursors_match_add() -> bool:
    stock, ours = VectorReplayBuffer(6, 2), VectorReplayBuffer(6, 2)
    for time in range(8):
        envs = np.array([1] if time == 2 else [0, 1])
        value, done = (envs + time).astype(np.float32) / 3, (envs + time) % 5 == 3
        step = {"obs": value, "act": envs, "rew": value, "obs_next": -value}
        step.update(terminated=done, truncated=np.zeros_like(done), done=done)
        batch: Any = Batch(step)
        _, returns, lengths, _ = stock.add(copy.copy(batch), envs)
        if time == 0:
            ours.add(batch, envs)
            continue
        cursors = Cursors(ours, value)
        for key, column in as_stored(ours, step, lambda frames: frames).items():
            stored_columns(ours)[key][cursors.next_rows(envs)] = column
        cursors.advance(envs, value)
        if not np.array_equal(cursors.end_episodes(envs[done]), (returns[done], lengths[done])):
            return False
        cursors.save()
    return _same_state(stock, ours)


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, ReplayBuffer | Batch):
        first, second = vars(first), vars(second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same_state(first[key], second[key]) for key in first)
    if isinstance(first, np.ndarray) and first.dtype == object:
        return all(map(_same_state, first, second))
    return isinstance(first, np.random.RandomState | np.random.Generator) or np.array_equal(first, second)
