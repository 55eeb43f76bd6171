"""Which learner class stands in a config. Checkpoints name these."""

from functools import cache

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
PER_ITEM: dict[type, type] = {PPOTorchLearner: PerItemPPOLearner, LeanPPOLearner: LeanPerItemPPOLearner}


@cache
def lean_class(learner_class: type) -> type:
    """For the classes in LEAN and their subclasses."""
    if learner_class in LEAN:
        return LEAN[learner_class]
    lean = next(lean for stock, lean in LEAN.items() if issubclass(learner_class, stock))
    return type(learner_class.__name__, (learner_class, lean), {})
