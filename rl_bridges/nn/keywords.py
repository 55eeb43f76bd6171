"""Checks the encoder's keywords, so that an error names the one that is wrong."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from rl_bridges.keywords import check_flags
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief

_OF_LISTS = "width", "attention_heads", "attention_layers", "graph_rounds", "direct_lists"
_SIZES = (*_OF_LISTS, "image_channels", "image_features")
_ACTIVATIONS = "activation", "conv_activation"
_OF_THE_MLP = "hidden_sizes", "activation", "layer_norm", "initializer"
_ALL = (*_OF_THE_MLP, *_SIZES, "conv_filters", "conv_activation", "grids", "embeddings", "item_flags")


def check_encoder_kwargs(keywords: Any, only_mlp: bool = False) -> None:
    if keywords is None:
        return
    if not isinstance(keywords, Mapping):
        raise TypeError(
            f"encoder_kwargs: expected a dict of SpaceEncoder's keywords, found {brief(keywords)}"
        )
    known = _OF_THE_MLP if only_mlp else _ALL
    for name, value in keywords.items():
        if name not in known:
            raise TypeError(
                f"encoder_kwargs has no {name!r}{' with encoder=None' * only_mlp}. It takes {list(known)}."
            )
        if expected := _unmet(name, value):
            raise TypeError(f"{name}: expected {expected}, found {brief(value)}")
    check_flags(**{name: keywords.get(name) for name in ("layer_norm", "grids", "embeddings")})
    for name in keywords.keys() & {*_SIZES, "hidden_sizes"}:
        for size in keywords[name] if name == "hidden_sizes" else [keywords[name]]:
            checked_length(size, name)


def _unmet(name: str, value: Any) -> str | None:
    is_list = isinstance(value, Collection) and not isinstance(value, str | Mapping)
    if name == "hidden_sizes" and not is_list:
        return "a list of sizes, such as [64, 64]"
    if name in _ACTIVATIONS and (isinstance(value, nn.Module) or not _makes_a_module(value)):
        return "a class, such as torch.nn.ReLU"
    if name == "initializer" and not (value is None or callable(value)):
        return "a function of a layer"
    if name == "conv_filters" and not (value is None or is_list):
        return "a list of [channels, kernel, stride]"
    return None


def _makes_a_module(value: Any) -> bool:
    try:
        return isinstance(value(), nn.Module)
    except TypeError:
        return False
