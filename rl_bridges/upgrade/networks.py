"""Rebuilds the networks in an old pickle, and moves their optimisers to the new weights."""

import copy
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.spec import Spec
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.policy.encoder import LegalActions, PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.nn.storing import StoredByName
from rl_bridges.upgrade.heads import unfilled_weights
from rl_bridges.upgrade.objects import masks_as_tables
from rl_bridges.upgrade.weights import Conversion, moved_state, old_feature_count

State = dict[str, Any]
_OLD_ATTRIBUTES = "_options", "_has_host", "_is_as_format_1", "_root", "_is_plain_mask"


class OldPart(nn.Module):
    """Holds only the tensors and the sizes of a part of an old encoder."""


class OldNetworks:
    def __init__(self) -> None:
        # By old weight: the name that it had, and its encoder with that one's conversion.
        self._moved: dict[nn.Parameter, tuple[str, SpaceEncoder, Conversion]] = {}

    def part_class(self, name: str) -> type:
        return type(name, (OldPart,), {})

    def convert(self, instance: Any, state: State) -> bool:
        """Gives an old network of ours its state, and tells whether it was one."""
        if "_modules" not in state or not isinstance(instance, StoredByName | PolicyEncoder):
            return False
        nn.Module.__setstate__(instance, state)
        if isinstance(instance, SpaceEncoder):
            self._rebuild(instance)
        elif isinstance(instance, PolicyEncoder):
            instance._buffers.clear()
            instance.legal = LegalActions(instance.plan).to(next(instance.parameters()).device)
        else:
            instance._recipe = _recipe_of(instance)
        for name in _OLD_ATTRIBUTES:
            vars(instance).pop(name, None)
        return True

    def finish(self, objects: Iterable[Any]) -> None:
        objects = list(objects)
        heads = dict(pair for one in objects if isinstance(one, ActionHead) for pair in unfilled_weights(one))
        for weight, origin in heads.items():
            weight.data, weight.grad = origin.cut(weight.data), None  # type: ignore[assignment]
        for one in objects:
            if isinstance(one, torch.optim.Optimizer):
                for weight in (weight for weight in heads if weight in one.state):
                    one.state[weight] = moved_state(heads[weight], one.state[weight], weight.shape)
                for group in one.param_groups:
                    group["params"] = self._moved_weights(one, group["params"])
                    group.pop("param_names", None)
            elif isinstance(one, nn.Module) and getattr(function := vars(one).get("dist_fn"), "args", None):
                _name_the_spec(one, function)

    def _rebuild(self, old: SpaceEncoder) -> None:
        held = nn.ModuleDict({"parts": old.parts, "mlp": old.mlp})
        weights = dict(held.named_parameters())
        with torch.random.fork_rng(devices=[]):
            keywords = _keywords_of(old)
            if not (len(old.mlp) or old.codec.roles):
                keywords |= {"grids": False, "embeddings": False}
                if count := old_feature_count(SpaceEncoder(old.codec, **keywords)):
                    keywords |= {"hidden_sizes": [count], "activation": nn.Identity}
            new = SpaceEncoder(old.codec, **keywords).train(old.training)
        new.to(next(iter(weights.values()), new.format))
        conversion = Conversion(new, held.state_dict())
        new.load_state_dict(conversion.state)
        for name, weight in new.named_parameters():
            origin = conversion.origins.get(name)
            weight.requires_grad_(
                weights[origin.name].requires_grad if origin else name not in conversion.frozen
            )
        old._modules.update(new._modules)
        old._buffers.pop("_like", None)
        old._buffers.update(new._buffers)
        vars(old).update({name: value for name, value in vars(new).items() if name not in vars(held)})
        self._moved |= {weight: (name, new, conversion) for name, weight in weights.items()}

    def _moved_weights(
        self, optimiser: torch.optim.Optimizer, weights: list[nn.Parameter]
    ) -> list[nn.Parameter]:
        states = {self._moved[one][:2]: optimiser.state.pop(one, {}) for one in weights if one in self._moved}
        found: dict[nn.Parameter, None] = {}
        for old in weights:
            if old not in self._moved:
                found[old] = None
                continue
            _, encoder, conversion = self._moved[old]
            for name, weight in encoder.named_parameters():
                origin = conversion.origins.get(name)
                if weight in found or (origin and (origin.name, encoder) not in states):
                    continue
                found[weight] = None
                if origin and (state := moved_state(origin, states[origin.name, encoder], weight.shape)):
                    optimiser.state[weight] = state
        return list(found)


def _keywords_of(old: Any) -> State:
    layers = list(old.mlp)
    activations = [
        layer for layer in layers if not hasattr(layer, "out_features") and type(layer) is not nn.LayerNorm
    ]
    keywords = {
        "hidden_sizes": [layer.out_features for layer in layers if hasattr(layer, "out_features")],
        "activation": partial(copy.deepcopy, activations[0] if activations else nn.Identity()),
        "layer_norm": any(type(layer) is nn.LayerNorm for layer in layers),
        "direct_lists": 2**20,
    }
    if options := vars(old).get("_options"):
        return keywords | vars(options) | {"item_flags": dict(options.item_flags)}
    keywords |= {"kind": "set", "attention_heads": 1, "embeddings": False}
    for part in old.modules():  # format 1 kept no options
        name = type(part).__name__
        if name in ("SetEncoder", "AttentionEncoder", "GraphEncoder", "TextEncoder"):
            keywords["width"] = part.dim // 2
        if name == "AttentionEncoder":
            heads = part.blocks[0].self_attn.num_heads
            keywords |= {"kind": "attention", "attention_heads": heads, "attention_layers": len(part.blocks)}
        elif name == "GraphEncoder":
            keywords["graph_rounds"] = len(part.messages)
        elif name == "ImageEncoder":
            keywords |= {"image_channels": part.net[0].out_channels, "image_features": part.dim}
    return keywords


def _spec_of(plan: ActionPlan) -> Spec:
    return Spec(plan.codec, True, plan.actions, action_roles=plan.roles, masks=masks_as_tables(plan))


def _recipe_of(network: Any) -> State:
    """Gives the keywords of one of the Tianshou extension's actors or critics."""
    net = network.encoder.net
    recipe = dict(getattr(net, "_recipe", {"kind": None, "hidden_sizes": [net.output_dim]}))
    keywords = {name: value for name, value in recipe.items() if name not in ("codec", "kind", "item_flags")}
    bridge = sys.modules["tianshou_ext.stored"].BatchBridge(_spec_of(network.encoder.plan))
    return {"bridge": bridge, "kind": recipe["kind"], "keywords": keywords}


def _name_the_spec(policy: Any, function: Any) -> None:
    if isinstance(plan := function.args[0], ActionPlan):
        policy.dist_fn = partial(sys.modules["tianshou_ext.stored"].distribution_for, _spec_of(plan))
