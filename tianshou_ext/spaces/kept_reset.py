"""Lets a sub-env's early reset stand for its first one. It lies in the worker, which every call must pass."""

import copy
from functools import partial
from typing import Any

from rl_bridges.bridge.masking.early_reset import EarlyReset

_METHODS = "send", "recv", "reset", "seed", "set_env_attr"
_ATTRIBUTE = "kept_reset"


def first_reset_of(worker: Any) -> tuple[Any, Any]:
    early = (vars(worker).get(_ATTRIBUTE) or _KeptReset(worker)).early
    return early.observation, early.info


def release(worker: Any) -> None:
    """Gives the worker its own methods back."""
    if kept := vars(worker).pop(_ATTRIBUTE, None):
        for name in _METHODS:
            del vars(worker)[name]
        vars(worker).update(kept.patches)


class _KeptReset:
    def __init__(self, worker: Any) -> None:
        def reset() -> Any:
            worker.send(None)
            result = worker.recv()
            return copy.deepcopy(result) if getattr(worker, "share_memory", False) else result

        self.early, self._sent = EarlyReset(reset, env=getattr(worker, "env", None)), None
        self._worker = worker
        self.patches = {name: vars(worker)[name] for name in _METHODS if name in vars(worker)}
        vars(worker).update({name: partial(self._call, name) for name in _METHODS}, **{_ATTRIBUTE: self})

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "recv" and self._sent is not None:
            result, self._sent = self._sent, None
            return result
        if name == "send" and args[0] is None:
            self._sent = self.early.take(kwargs.get("seed"), kwargs.get("options"))
            if self._sent is not None:
                return None
        self.early.discard()
        own = self.patches.get(name) or partial(getattr(type(self._worker), name), self._worker)
        return own(*args, **kwargs)
