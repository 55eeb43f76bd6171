"""Pickles a network as its keywords and its layers by name, so that no private class is named."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn

from rl_bridges.spaces.formats import FORMAT, require_format

_PRIVATE = "rl_bridges.nn.parts.", "rl_bridges.nn.policy."


class StoredByName(nn.Module):
    """A subclass calls `_build` in its constructor, and keeps those keywords in `_recipe`."""

    _recipe: dict[str, Any]

    def _build(self, **recipe: Any) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in super().__getstate__().items() if name != "_modules"}
        return {"format": FORMAT, "attributes": attributes, "layers": dict(layers_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "network")
        nn.Module.__init__(self)
        with torch.random.fork_rng(devices=[]):
            self._build(**state["attributes"]["_recipe"])
        self.train(state["attributes"]["training"])
        put_layers(self, state["layers"])
        super().__setstate__(state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        return twin


def without_functions(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what makes torch's own layers, since those are stored themselves, and a lambda cannot be."""
    return {name: value for name, value in keywords.items() if not callable(value)}


def layers_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields by name the public modules below this one, and the tensors that its private ones hold."""
    for name, child in module._modules.items():
        if child is not None and _is_private(child):
            saved = {key for key in child.state_dict() if "." not in key}
            tensors = *child.named_parameters(recurse=False), *child.named_buffers(recurse=False)
            yield from ((f"{prefix}{name}.{key}", tensor) for key, tensor in tensors if key in saved)
            yield from layers_of(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def put_layers(root: nn.Module, layers: Mapping[str, Any]) -> None:
    weights = (one for layer in layers.values() if isinstance(layer, nn.Module) for one in layer.parameters())
    if (weight := next(weights, None)) is not None:
        root.to(weight)  # for the constants, which are not stored
    for name, layer in layers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(owner), attribute, layer)


def _is_private(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return type(module).__module__.startswith(_PRIVATE) or (
        is_container and any(map(_is_private, module.children()))
    )
