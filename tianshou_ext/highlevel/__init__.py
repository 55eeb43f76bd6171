"""Holds the factories for Tianshou's high-level experiment API."""

from functools import partial

from rl_bridges.upgrade.old_names import refuse

__getattr__ = partial(refuse, __name__, ["EnvPoolFactory"])
