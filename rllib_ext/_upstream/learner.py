"""Defines the private steps of a learner's update."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator
from ray.rllib.utils.torch_utils import clip_gradients, convert_to_torch_tensor


def inherits(cls: type, method: str, base: type) -> bool:
    """Tells whether `cls` has the method of `base`. Ray wraps every method of an actor's class."""
    return inspect.unwrap(getattr(cls, method)) is inspect.unwrap(getattr(base, method))


class MinibatchPlan(NamedTuple):
    batch: MultiAgentBatch
    size: int
    total: int
    shuffle: bool


class ReplayBatch(MultiAgentBatch):
    """Holds nothing but arrays, so a learner need not search it for them."""

    def on(self, device: Any) -> MultiAgentBatch:
        def convert(column: Any) -> Any:
            if type(column) is np.ndarray and column.dtype not in (np.float64, object):
                return torch.from_numpy(column).to(device)
            return convert_to_torch_tensor(column, device)

        converted = {
            name: SampleBatch({key: convert(column) for key, column in columns.items()})
            for name, columns in self.policy_batches.items()
        }
        return MultiAgentBatch(converted, self.count)


class LearnerSteps(TorchLearner):
    """Offers the steps to a subclass, under names of our own. Each may return None for RLlib's way."""

    more_minibatches_follow = False
    """RLlib keeps a loss's metrics only for an update's last minibatch."""

    def batch_of(self, episodes: list[Any], connectors: list[Any]) -> MultiAgentBatch | None:
        return None

    def minibatches_of(self, plan: MinibatchPlan) -> Iterable[MultiAgentBatch] | None:
        return None

    clip_gradients: Callable[..., Any] = staticmethod(clip_gradients)

    def descend(self, losses: dict[str, Any]) -> None:
        self.apply_gradients(self.postprocess_gradients(self.compute_gradients(losses)))

    def plain_optimizers(self) -> list[Any] | None:
        """Gives None if a step needs more than their `step`: a loss scale, or torch's own schedulers."""
        is_plain = self._grad_scalers is None and self._lr_scheduler_classes is None
        return list(self._named_optimizers.values()) if is_plain else None

    def holds_gradients(self, gradients: dict[Any, Any]) -> bool:
        return all(self._params[name].grad is gradient for name, gradient in gradients.items())

    def _uncompiled_update(self, batch: dict[str, Any], **arguments: Any) -> Any:
        if not self._is_alone_and_in_train_mode(batch):
            return super()._uncompiled_update(batch, **arguments)
        if not self.more_minibatches_follow:
            self._compute_off_policyness(batch)
        # The public method would set the mode of every submodule again.
        outputs = {name: self.module[name]._forward_train(columns) for name, columns in batch.items()}
        losses = self.compute_losses(fwd_out=outputs, batch=batch)
        self.descend(losses)
        return outputs, losses, {}

    def _is_alone_and_in_train_mode(self, batch: dict[str, Any]) -> bool:
        modules = [self.module[name] for name in batch]
        return (
            self.config.num_learners <= 1
            and type(self.module) is MultiRLModule
            and all(
                type(one).forward_train is TorchRLModule.forward_train and one.training for one in modules
            )
        )

    def _get_clip_function(self) -> Callable[..., Any]:
        return self.clip_gradients

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        batch = None
        if training_data.episodes and training_data.batch is None and self._learner_connector is not None:
            batch = self.batch_of(training_data.episodes, self._learner_connector.connectors)
        elif type(training_data.batch) is ReplayBatch:
            batch = training_data.batch.on(self._device)
        return super()._make_batch_if_necessary(training_data) if batch is None else batch

    def _create_iterator_if_necessary(self, **arguments: Any) -> Any:
        stock = super()._create_iterator_if_necessary(**arguments)
        if type(stock) is not MiniBatchCyclicIterator:
            return stock
        batch, size = stock._batch, stock._minibatch_size
        rows = max(map(len, batch.policy_batches.values()))
        total = stock._num_total_minibatches or math.ceil(arguments["num_epochs"] * rows / size)
        return self.minibatches_of(MinibatchPlan(batch, size, total, stock._shuffle_batch_per_epoch)) or stock
