"""Makes `SpaceEncoder` an encoder of RLlib's, with the settings of its model config."""

import warnings
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import CNNEncoderConfig, ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.models.torch.encoder import TorchCNNEncoder
from ray.rllib.models.utils import get_activation_fn, get_initializer_fn
from torch import nn

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.spec import Spec
from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.weights import require_current_weights
from rl_bridges.spaces.codec import plan_of, root_of, standardised_paths
from rl_bridges.spaces.packed_batches import without_state
from rl_bridges.spaces.plan import Network
from rllib_ext.settings import HEAD_LAYER_NORM

_FOR_AN_MLP = {Network.NUMBERS, Network.ONE_HOT, Network.FIELDS}
_warned_of: weakref.WeakKeyDictionary[Codec, set[str]] = weakref.WeakKeyDictionary()


@dataclass
class SpaceEncoderConfig(ModelConfig):
    spec: Any = None
    options: Any = None
    gives_head_input: bool = False
    """It tells whether the output is a HeadInput even without masks or roles."""

    @property
    def output_dims(self) -> tuple[int]:
        return (self.options["hidden_sizes"][-1],)

    def build(self, framework: str = "torch") -> Encoder:
        return TorchSpaceEncoder(self)


class TorchSpaceEncoder(TorchModel, Encoder):
    """Under masks or roles its output is a whole HeadInput, which RLlib's modules only pass on to a head."""

    _flat_size: int | None = None
    """It is the observation's, if a critic's state follows that."""

    def __init__(self, config: SpaceEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        spec, options = config.spec, config.options
        self._takes_frames = has_image_frames(spec)
        self._flat_size = root_of(spec.codec).size if spec.state else None
        self.net: Any = (
            PolicyEncoder(spec.codec, spec.any_plan, spec.encoder, **options)
            if spec.plan or config.gives_head_input
            else SpaceEncoder(spec.codec, spec.encoder, **options)
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # RLlib loads with strict=False, which would skip some weights without a word.
        given = {name for name in state_dict if name.startswith(prefix)}
        if given and (different := given ^ self.state_dict(prefix=prefix).keys()):
            for name, module in self.named_modules(prefix=prefix[:-1]):
                if isinstance(module, SpaceEncoder):
                    require_current_weights(state_dict, f"{name}.")
            raise SpaceError(
                f"These weights are of another encoder: only one of the two has {min(different)}. Give "
                "use_spaces the encoder and action_mask of their run, or use Algorithm.from_checkpoint."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observations = _as_floats(inputs[Columns.OBS]) if self._takes_frames else inputs[Columns.OBS]
        return {
            ENCODER_OUT: self.net(
                without_state(observations, self._flat_size) if self._flat_size else observations
            )
        }


@dataclass
class FramesEncoderConfig(CNNEncoderConfig):
    def build(self, framework: str = "torch") -> Encoder:
        return FramesEncoder(self)


class FramesEncoder(TorchCNNEncoder):
    """Is RLlib's CNN, for frames that may still be bytes."""

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return super()._forward({**inputs, Columns.OBS: _as_floats(inputs[Columns.OBS])}, **kwargs)


def _as_floats(frames: torch.Tensor) -> torch.Tensor:
    return frames / 255 if frames.dtype is torch.uint8 else frames


def has_image_frames(spec: Spec) -> bool:
    return bool(spec.frames and spec.frames.is_image)


def suits_rllib(spec: Spec, space: Space, model_config: dict[str, Any]) -> bool:
    """Tells whether RLlib's own encoder sees all that ours would."""
    is_floats = space.dtype in (np.float32, np.float64) or has_image_frames(spec)
    if spec.plan or spec.state or spec.packed or spec.encoder is None:
        return not (spec.plan or spec.state or spec.packed)
    if not (isinstance(space, spaces.Box) and is_floats) or spec.codec.roles:
        return False
    if len(space.shape) == 3:
        return bool(model_config.get("conv_filters"))
    standardised = standardised_paths(spec.codec)
    raw = (
        p
        for p in plan_of(spec.codec).descendants()
        if p.network is Network.GRID or p.path not in standardised
    )
    return len(space.shape) == 1 and not spec.encoder_kwargs and all(p.network in _FOR_AN_MLP for p in raw)


def encoder_config(spec: Spec, space: Space, model_config: dict[str, Any]) -> SpaceEncoderConfig:
    options = {
        "hidden_sizes": list(model_config["fcnet_hiddens"]),
        "activation": activation_named(model_config["fcnet_activation"]),
        "layer_norm": bool(model_config.get("fcnet_use_layernorm")),
        "initializer": partial(_initialise, {k: v for k, v in model_config.items() if "initializer" in k}),
        **_convolution_options(spec, model_config),
        **{name: value for name, value in spec.encoder_kwargs.items() if name != HEAD_LAYER_NORM},
    }
    if not options["hidden_sizes"]:
        raise SpaceError("fcnet_hiddens needs at least one layer: its last size is the encoder's output.")
    return SpaceEncoderConfig(
        input_dims=space.shape, spec=spec, options=options, gives_head_input=bool(spec.state)
    )


def _convolution_options(spec: Spec, model_config: dict[str, Any]) -> dict[str, Any]:
    options = {}
    if model_config.get("conv_filters"):
        options["conv_filters"] = model_config["conv_filters"]
    if model_config.get("conv_activation", "relu") != "relu":
        options["conv_activation"] = activation_named(model_config["conv_activation"])
    if options and not plan_of(spec.codec).networks() & {Network.IMAGE, Network.GRID}:
        _warn(
            spec.codec,
            f"{sorted(options)} can have no effect, as no part is an image. Give one the role Image().",
        )
        return {}
    return options


def activation_named(name: Any) -> Any:
    return get_activation_fn(name, "torch") or nn.Identity


def _initialise(model_config: dict[str, Any], layer: Any) -> None:
    kind = "fcnet" if isinstance(layer, nn.Linear) else "conv"
    for name, tensor in (("kernel", layer.weight), ("bias", layer.bias)):
        initializer = get_initializer_fn(model_config.get(f"{kind}_{name}_initializer"), "torch")
        if initializer and tensor is not None:
            initializer(tensor, **model_config.get(f"{kind}_{name}_initializer_kwargs") or {})


def _warn(codec: Codec, message: str) -> None:
    """Warns once, although runners and learners each build a module."""
    if message not in _warned_of.setdefault(codec, set()):
        _warned_of[codec].add(message)
        warnings.warn(message, stacklevel=2)
