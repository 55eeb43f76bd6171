"""`SpaceEncoder` as an encoder of RLlib's, with the settings of its model config."""

import warnings
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.models.utils import get_activation_fn, get_initializer_fn
from torch import nn

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.observing.measurements import measurements_of
from rl_bridges.bridge.spec import Encoding
from rl_bridges.nn import SpaceEncoder
from rl_bridges.spaces.codec import plan_of, with_standardised
from rl_bridges.spaces.plan import Network

_FOR_AN_MLP = {Network.NUMBERS, Network.ONE_HOT, Network.FIELDS}
_FOR_AN_MLP_IN_FORMAT_1 = {*_FOR_AN_MLP, Network.SCALED, Network.GRID, Network.EMBEDDING}

_warned_of: weakref.WeakKeyDictionary[Codec, set[str]] = weakref.WeakKeyDictionary()


@dataclass
class SpaceEncoderConfig(ModelConfig):
    encoding: Any = None
    options: Any = None
    stands_for_an_mlp: bool = False
    """Whether format 1 had RLlib's MLP here, whose weights must then fit."""

    @property
    def output_dims(self) -> tuple[int]:
        return (self.options["hidden_sizes"][-1],)

    def build(self, framework: str = "torch") -> Encoder:
        return TorchSpaceEncoder(self)


class TorchSpaceEncoder(TorchModel, Encoder):
    def __init__(self, config: SpaceEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        self.net = SpaceEncoder(codec_for_network(config.encoding), config.encoding.encoder, **config.options)
        if config.stands_for_an_mlp:  # that one numbers its layers without linear activations
            self.net.mlp = nn.Sequential(*(layer for layer in self.net.mlp if type(layer) is not nn.Identity))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        first = state_dict.get(f"{prefix}net.mlp.0.weight")
        reads_the_vector = first is not None and first.shape[1:] == self.net.codec.flat_space.shape
        has_parts = any(name.startswith(f"{prefix}net.parts.") for name in state_dict)
        if reads_the_vector and not has_parts and list(self.net.parts.parameters()):
            raise SpaceError(
                "These weights are of RLlib's MLP, which release 0.1 also gave TQC and IQL. To load them, "
                "pass encoder=None to use_spaces, or use Algorithm.from_checkpoint."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {ENCODER_OUT: self.net(inputs[Columns.OBS])}


def encoder_config(
    encoding: Encoding, space: Space, model_config: dict[str, Any]
) -> SpaceEncoderConfig | None:
    """None where RLlib's own encoder serves."""
    codec, whole = encoding.codec, plan_of(encoding.codec)
    if encoding.encoder is None:
        return None
    rank = len(space.shape or ())
    suits_rllib = (
        isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64) and not codec.roles
    )
    has_own_cnn = rank == 3 and bool(model_config.get("conv_filters"))
    if suits_rllib and has_own_cnn:
        return None
    is_vector = suits_rllib and rank == 1 and not encoding.encoder_kwargs
    was_an_mlp = is_vector and whole.networks() <= _FOR_AN_MLP_IN_FORMAT_1
    standardised = _standardised_paths(encoding)
    remaining = (
        plan
        for plan in whole.descendants()
        if plan.network is not Network.SCALED or plan.path not in standardised
    )
    if was_an_mlp and all(plan.network in _FOR_AN_MLP for plan in remaining):
        return None
    options = encoder_options(encoding, model_config, bool(codec.roles) or has_own_cnn or was_an_mlp)
    return SpaceEncoderConfig(
        input_dims=space.shape, encoding=encoding, options=options, stands_for_an_mlp=was_an_mlp
    )


def codec_for_network(encoding: Encoding) -> Codec:
    paths = _standardised_paths(encoding)
    return with_standardised(encoding.codec, paths) if paths else encoding.codec


def encoder_options(encoding: Encoding, model_config: dict[str, Any], may_all_apply: bool) -> dict[str, Any]:
    options = {
        "hidden_sizes": list(model_config["fcnet_hiddens"]),
        "activation": activation_named(model_config["fcnet_activation"]),
        "initializer": partial(_initialise, {k: v for k, v in model_config.items() if "initializer" in k}),
        **_layer_options(encoding, model_config, may_all_apply),
        **encoding.encoder_kwargs,
    }
    if not options["hidden_sizes"]:
        raise SpaceError("fcnet_hiddens needs at least one layer: its last size is the encoder's output.")
    return options


def _layer_options(encoding: Encoding, model_config: dict[str, Any], may_all_apply: bool) -> dict[str, Any]:
    """Format 1 ignored these settings in its encoder, so they apply only to layers that it did not have."""
    networks = plan_of(encoding.codec).networks()
    applied: dict[str, Any] = {}
    ignored: dict[str, Any] = {}
    if model_config.get("fcnet_use_layernorm"):
        (applied if may_all_apply else ignored)["layer_norm"] = True
    convolutions = applied if may_all_apply or Network.IMAGE not in networks else ignored
    if model_config.get("conv_filters"):
        convolutions["conv_filters"] = model_config["conv_filters"]
    if model_config.get("conv_activation", "relu") != "relu":
        convolutions["conv_activation"] = activation_named(model_config["conv_activation"])
    if (idle := sorted(applied.keys() - {"layer_norm"})) and not networks & {Network.IMAGE, Network.GRID}:
        _warn(
            encoding.codec, f"{idle} can have no effect, as no part is an image. Give one the role Image()."
        )
    if missing := {key: value for key, value in ignored.items() if key not in encoding.encoder_kwargs}:
        names = ["fcnet_use_layernorm" if key == "layer_norm" else key for key in missing]
        _warn(
            encoding.codec,
            f"The encoder for this space does not apply {names} of the model config. "
            f"Pass use_spaces(config, encoder_kwargs={missing}).",
        )
    return applied


def _standardised_paths(encoding: Encoding) -> set[str]:
    return (
        {measurement.path for measurement in measurements_of(encoding.codec)} if encoding.normalize else set()
    )


def activation_named(name: Any) -> Any:
    return get_activation_fn(name, "torch") or nn.Identity


def _initialise(model_config: dict[str, Any], layer: Any) -> None:
    kind = "fcnet" if isinstance(layer, nn.Linear) else "conv"
    for name, tensor in (("kernel", layer.weight), ("bias", layer.bias)):
        initializer = get_initializer_fn(model_config.get(f"{kind}_{name}_initializer"), "torch")
        if initializer and tensor is not None:
            initializer(tensor, **model_config.get(f"{kind}_{name}_initializer_kwargs") or {})


def _warn(codec: Codec, message: str) -> None:
    """Once, although runners and learners each build a module."""
    if message not in _warned_of.setdefault(codec, set()):
        _warned_of[codec].add(message)
        warnings.warn(message, stacklevel=2)
