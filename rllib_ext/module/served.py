"""Makes a module and its bridge one policy, from raw observations to the env's actions."""

from ray.rllib.core.rl_module.rl_module import RLModule

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.spec import Spec
from rl_bridges.nn.live_policy import LivePolicy
from rllib_ext.module.catalog import SpacesCatalog
from rllib_ext.module.decisions import decider_for
from rllib_ext.settings import ADVICE


class ModulePolicy(LivePolicy):
    """It explores as its module did after so many `steps`."""

    advice = ADVICE

    def __init__(
        self, module: RLModule, bridge: Bridge, steps: int, explore: bool, seed: int | None = None
    ) -> None:
        self.module = module.eval()
        decide = decider_for(module, bridge.spec, steps)
        takes_any_size = _takes_any_size(module, bridge.spec)
        super().__init__(bridge, decide, module.is_stateful(), takes_any_size, explore, seed)


def _takes_any_size(module: RLModule, spec: Spec) -> bool:
    """Tells whether our encoder and heads do all that depends on a size. RLlib's own LSTM reads tensors."""
    if spec.packed:
        return True
    is_ours = isinstance(getattr(module, "catalog", None), SpacesCatalog) and spec.encoder is not None
    is_scaled = spec.scale_actions or not (spec.plan and spec.plan.acts_per_item)
    return is_ours and is_scaled and bool(spec.plan or not module.is_stateful())
