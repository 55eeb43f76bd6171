"""Saves what an algorithm has learnt besides its weights, which Tianshou's `state_dict` leaves out."""

from typing import Any

from torch import nn

from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.policy.heads import require_the_same_dependence
from rl_bridges.nn.weights import require_current_weights
from tianshou_ext._upstream.learner import alpha_optimizers, update_counts


class TrainingState(nn.Module):
    """Puts the return scaler, the schedules and the optimiser of SAC's alpha into the `state_dict`."""

    def __init__(self, return_scaler: Any, stepped: list[Any]) -> None:
        super().__init__()
        self.return_scaler, self.stepped = return_scaler, stepped

    def get_extra_state(self) -> dict[str, Any]:
        scaler = self.return_scaler
        returns = scaler and {name: float(getattr(scaler, name)) for name in ("mean", "var", "count")}
        return {"returns": returns, "stepped": [one.state_dict() for one in self.stepped]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if self.return_scaler and state["returns"]:
            vars(self.return_scaler).update(state["returns"])
        for one, own in zip(self.stepped, state["stepped"], strict=True):
            one.load_state_dict(own)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}_extra_state" in state:  # an algorithm that was built by hand saves none
            super()._load_from_state_dict(state, prefix, *args)


def carry_training_state(algorithm: Any) -> None:
    if state := _training_state(algorithm):
        algorithm.training_state = state


def state_outside_the_dict(algorithm: Any) -> dict[str, Any]:
    """Gives what only a checkpoint keeps. An algorithm that was built by hand carries no `TrainingState`."""
    state = None if hasattr(algorithm, "training_state") else _training_state(algorithm)
    return {"counts": update_counts(algorithm), "training": state and state.get_extra_state()}


def set_state_outside_the_dict(algorithm: Any, saved: dict[str, Any]) -> None:
    vars(algorithm).update(saved["counts"])
    if saved["training"] and (state := _training_state(algorithm)):
        state.set_extra_state(saved["training"])


def _training_state(algorithm: Any) -> TrainingState | None:
    scaler = algorithm.ret_rms if getattr(algorithm, "return_scaling", False) else None
    stepped = [*algorithm.lr_schedulers, *alpha_optimizers(algorithm)]
    return TrainingState(scaler, stepped) if stepped or scaler else None


def load_checked_state(algorithm: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks the format first, because Tianshou loads the optimisers before any module can refuse."""
    for name, module in algorithm.named_modules():
        if isinstance(module, SpaceEncoder):
            require_current_weights(state_dict, f"{name}.")
    require_the_same_dependence(algorithm, state_dict)
    return type(algorithm).load_state_dict(algorithm, state_dict, *args, **kwargs)
