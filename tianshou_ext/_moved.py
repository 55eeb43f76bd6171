"""Pickles and programs of release 0.1 name modules that have moved since."""

import sys
from importlib import import_module

_NEW_PATHS = {
    "_acting": "runner.acting",
    "_interrupts": "runner.interrupts",
    "_null_watch": "learner.null_watch",
    "_rollout": "runner.rollout",
    "_sources": "runner.sources",
    "_stats": "runner.stats",
    "_writer": "runner.writer",
    "buffers": "learner.buffers",
    "collector": "runner.collector",
    "net": "spaces.net",
    "normalize": "spaces.normalize",
    "venv": "pool.venv",
}


def keep_old_paths() -> None:
    for old, new in _NEW_PATHS.items():
        module = sys.modules[f"tianshou_ext.{old}"] = import_module(f"tianshou_ext.{new}")
        setattr(sys.modules["tianshou_ext"], old, module)
