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
from rl_bridges.bridge.encoding import Encoding
from rl_bridges.bridge.measurements import measurements_of
from rl_bridges.nn import SpaceEncoder
from rl_bridges.spaces.codec import plan_of, with_standardised
from rl_bridges.spaces.plan import Network

_FOR_AN_MLP = {Network.NUMBERS, Network.ONE_HOT, Network.FIELDS}
_FOR_AN_MLP_IN_FORMAT_1 = {*_FOR_AN_MLP, Network.SCALED, Network.GRID, Network.EMBEDDING}

_warned_of: weakref.WeakSet[Codec] = weakref.WeakSet()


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
        codec = config.encoding.codec
        if paths := _standardised_paths(config.encoding):
            codec = with_standardised(codec, paths)
        self.net = SpaceEncoder(codec, config.encoding.encoder, **config.options)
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
    codec, plans = encoding.codec, list(plan_of(encoding.codec).descendants())
    if encoding.encoder is None:
        if codec.roles and not encoding.normalize:
            _warn(codec, "With encoder=None and without normalize=True, nothing reads the roles.")
        return None
    is_box = isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64)
    rank = len(space.shape or ())
    has_own_cnn = rank == 3 and bool(model_config.get("conv_filters"))
    if is_box and has_own_cnn and not codec.roles:
        return None
    networks = {plan.network for plan in plans}
    was_an_mlp = (
        is_box
        and rank == 1
        and not (encoding.encoder_kwargs or codec.roles)
        and networks <= _FOR_AN_MLP_IN_FORMAT_1
    )
    standardised = _standardised_paths(encoding)
    if was_an_mlp and all(
        p.network in _FOR_AN_MLP or (p.network is Network.SCALED and p.path in standardised) for p in plans
    ):
        return None

    options = {
        "hidden_sizes": list(model_config["fcnet_hiddens"]),
        "activation": _activation(model_config["fcnet_activation"]),
        "initializer": partial(_initialise, {k: v for k, v in model_config.items() if "initializer" in k}),
    }
    # Format 1 ignored these settings, so stored weights allow them only where there can be none.
    is_new = bool(codec.roles) or has_own_cnn
    ignored: dict[str, Any] = {}
    if model_config.get("fcnet_use_layernorm"):
        (options if is_new or was_an_mlp else ignored)["layer_norm"] = True
    convolutions = options if is_new or Network.IMAGE not in networks else ignored
    if model_config.get("conv_filters"):
        convolutions["conv_filters"] = model_config["conv_filters"]
    if model_config.get("conv_activation", "relu") != "relu":
        convolutions["conv_activation"] = _activation(model_config["conv_activation"])
    if "conv_filters" in options and not networks & {Network.IMAGE, Network.GRID}:
        _warn(codec, "conv_filters has no effect, as no part is an image. Give one the role Image().")
    if unapplied := {key: value for key, value in ignored.items() if key not in encoding.encoder_kwargs}:
        names = ["fcnet_use_layernorm" if key == "layer_norm" else key for key in unapplied]
        _warn(
            codec,
            f"The encoder for this space does not apply {names} of the model config. "
            f"Pass use_spaces(config, encoder_kwargs={unapplied}).",
        )
    options |= encoding.encoder_kwargs
    if not options["hidden_sizes"]:
        raise SpaceError("fcnet_hiddens needs at least one layer: its last size is the encoder's output.")
    return SpaceEncoderConfig(
        input_dims=space.shape, encoding=encoding, options=options, stands_for_an_mlp=was_an_mlp
    )


def _standardised_paths(encoding: Encoding) -> set[str]:
    return (
        {measurement.path for measurement in measurements_of(encoding.codec)} if encoding.normalize else set()
    )


def _activation(name: Any) -> Any:
    return get_activation_fn(name, "torch") or nn.Identity


def _initialise(model_config: dict[str, Any], layer: Any) -> None:
    kind = "fcnet" if isinstance(layer, nn.Linear) else "conv"
    for name, tensor in (("kernel", layer.weight), ("bias", layer.bias)):
        initializer = get_initializer_fn(model_config.get(f"{kind}_{name}_initializer"), "torch")
        if initializer and tensor is not None:
            initializer(tensor, **model_config.get(f"{kind}_{name}_initializer_kwargs") or {})


def _warn(codec: Codec, message: str) -> None:
    """Once, although runners and learners each build a module."""
    if codec not in _warned_of:
        _warned_of.add(codec)
        warnings.warn(message, stacklevel=2)
