"""Decides which learner class stands in a config."""

from functools import cache
from typing import Any

from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner

from rllib_ext.learner.lean import LeanLearner
from rllib_ext.learner.off_policy import LeanReplayLearner
from rllib_ext.learner.per_item import PerItemPPOLearner
from rllib_ext.learner.ppo import LeanPPOLearner


class LeanPerItemPPOLearner(PerItemPPOLearner, LeanPPOLearner):
    pass


class LeanAPPOLearner(APPOTorchLearner, LeanLearner):
    pass


class LeanIMPALALearner(IMPALATorchLearner, LeanLearner):
    pass


class LeanDQNLearner(DQNTorchLearner, LeanReplayLearner):
    pass


class LeanSACLearner(SACTorchLearner, LeanReplayLearner):
    pass


# A subclass comes before its base.
LEAN: dict[type, type] = {
    PerItemPPOLearner: LeanPerItemPPOLearner,
    PPOTorchLearner: LeanPPOLearner,
    APPOTorchLearner: LeanAPPOLearner,
    IMPALATorchLearner: LeanIMPALALearner,
    SACTorchLearner: LeanSACLearner,
    DQNTorchLearner: LeanDQNLearner,
}
_PER_ITEM: dict[type, type] = {LeanPPOLearner: LeanPerItemPPOLearner, PPOTorchLearner: PerItemPPOLearner}


def lean_class(learner_class: type) -> type:
    """Extends the classes in LEAN and their subclasses."""
    return _extended(
        learner_class, *next(pair for pair in LEAN.items() if issubclass(learner_class, pair[0]))
    )


def per_item_class(learner_class: Any) -> Any:
    """Gives a class that clips a ratio for each item, if this one has PPO's loss."""
    for base, ours in _PER_ITEM.items() if isinstance(learner_class, type) else ():
        if issubclass(learner_class, base) and not issubclass(learner_class, PerItemPPOLearner):
            return _extended(learner_class, base, ours)
    return learner_class


@cache
def _extended(learner_class: type, base: type, ours: type) -> type:
    """Ours goes between the user's class and its base, so that the user's methods win."""
    return ours if learner_class is base else type(learner_class.__name__, (learner_class, ours), {})
