"""Holds every use of Tianshou's private API, to be read for a new release."""

import tianshou
from tianshou.data import Collector


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"Tianshou {tianshou.__version__} has changed {what}. Use Tianshou's own Collector, upgrade "
        'rl-bridges, or install a Tianshou that it knows: pip install "tianshou==2.1.0"'
    )


def is_known_release() -> bool:
    return tianshou.__version__.startswith(("2.0.", "2.1."))


def check_collector_class(cls: type) -> None:
    for name in ("_collect", "_compute_action_policy_hidden", "_reset_hidden_state_based_on_type"):
        if getattr(cls, name, None) is not getattr(Collector, name, None):
            raise TypeError(
                f"{cls.__name__} overrides {name}, which BatchedCollector never calls. "
                "Move that logic into the policy or a hook, or derive from Tianshou's Collector."
            )
