"""Converts the `state_dict` of a whole module, and those of its optimisers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.policy.heads import require_the_same_dependence
from rl_bridges.spaces.errors import SpaceError, brief_list
from rl_bridges.upgrade.heads import unfilled_weights
from rl_bridges.upgrade.weights import Conversion, Origin, moved_state

_OPTIMISERS = "_optimizers"
"""A Tianshou algorithm has its optimisers under this name, and so does its state."""


class ModuleState:
    """Holds the state `old` in today's form, for this module. It changes neither."""

    def __init__(self, module: nn.Module, old: Mapping[str, Any]) -> None:
        require_the_same_dependence(module, old)
        self.state, self.frozen = dict(old), list[nn.Parameter]()
        self._conversions: dict[SpaceEncoder, Conversion] = {}
        for path, encoder in module.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            if not isinstance(encoder, SpaceEncoder) or f"{prefix}format" in old:
                continue
            names = [name for name in old if name.startswith((f"{prefix}parts.", f"{prefix}mlp."))]
            if not names and any(isinstance(one, nn.Parameter) for one in encoder.parts.parameters()):
                continue  # an inference-only module of RLlib's saves no critic
            own = {name.removeprefix(prefix): torch.as_tensor(self.state.pop(name)) for name in names}
            conversion = self._conversions[encoder] = Conversion(encoder, own)
            self.state |= {prefix + name: tensor for name, tensor in conversion.state.items()}
            self.frozen += map(encoder.get_parameter, conversion.frozen)
        heads = [(weight, origin) for weight, origin in unfilled_weights(module) if origin.name in old]
        self._heads = dict(heads)
        for _, origin in heads:
            self.state[origin.name] = origin.cut(torch.as_tensor(old[origin.name]))

    @property
    def has_changed(self) -> bool:
        return bool(self._conversions or self._heads)

    def optimiser_state(self, optimiser: torch.optim.Optimizer, old: Mapping[str, Any]) -> dict[str, Any]:
        """Torch's optimisers store their state by position, which is worked out from that in the module."""
        owners = {
            weight: (conversion, conversion.origins.get(name))
            for encoder, conversion in self._conversions.items()
            for name, weight in encoder.named_parameters()
            if name in conversion.state
        }
        owners |= {weight: (weight, origin._replace(name="")) for weight, origin in self._heads.items()}  # type: ignore[misc]
        new: dict[str, Any] = {"state": {}, "param_groups": []}
        for group, stored in zip(optimiser.param_groups, old["param_groups"], strict=True):
            origins = [owners.get(weight, (weight, Origin(""))) for weight in group["params"]]
            wanted = {(owner, origin.name) for owner, origin in origins if origin}
            order = [
                (owner, name)
                for owner in dict.fromkeys(owner for owner, _ in origins)
                for name in getattr(owner, "old_order", [""])
                if (owner, name) in wanted
            ]
            if len(order) != len(stored["params"]):
                raise SpaceError(
                    f"The stored optimiser has {len(stored['params'])} tensors, and not {len(order)}. "
                    "Build it over the same modules as in that run."
                )
            states = dict(zip(order, map(old["state"].get, stored["params"]), strict=True))
            first = sum(len(one["params"]) for one in new["param_groups"])
            for number, (weight, (owner, origin)) in enumerate(
                zip(group["params"], origins, strict=True), first
            ):
                if origin and (state := moved_state(origin, states[owner, origin.name] or {}, weight.shape)):
                    new["state"][number] = state
            options = {key: copy.deepcopy(value) for key, value in stored.items() if key != "param_names"}
            new["param_groups"].append(options | {"params": list(range(first, first + len(origins)))})
        return new


def load_state(into: Any, state: Any) -> None:
    module, *optimisers = into if isinstance(into, tuple) else (into,)
    old, *old_optimisers = state if isinstance(into, tuple) and isinstance(state, tuple | list) else (state,)
    if not (
        isinstance(module, nn.Module) and isinstance(old, Mapping) and len(optimisers) == len(old_optimisers)
    ):
        raise TypeError(
            "load_state takes a module or an algorithm and its state_dict, or (module, optimiser) and a "
            f"state for each, found {type(into).__name__} and {type(state).__name__}"
        )
    converted = ModuleState(module, old)
    new, own = converted.state, module.state_dict()
    if _OPTIMISERS in new and _OPTIMISERS in own:
        pairs = zip(vars(module)[_OPTIMISERS], new[_OPTIMISERS], strict=True)
        new[_OPTIMISERS] = [
            converted.optimiser_state(getattr(one, "_optim", one), stored) for one, stored in pairs
        ]
    states = list(map(converted.optimiser_state, optimisers, old_optimisers))
    if strays := [name for name in own.keys() ^ new.keys() if not name.endswith("_extra_state")]:
        raise SpaceError(
            f"Only one of the state and the {type(module).__name__} has {brief_list(sorted(strays))}."
        )
    before = copy.deepcopy(own)
    try:
        module.load_state_dict(new)
    except Exception:
        module.load_state_dict(before)
        raise
    for optimiser, one in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(one)
    for weight in converted.frozen:
        weight.requires_grad_(False)
