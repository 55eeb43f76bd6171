"""The network for a whole observation."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rl_bridges.nn import format_1
from rl_bridges.nn.encoded import Encoded, ItemEmbeddings
from rl_bridges.nn.hosting import HostLinear
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.nn.layers import mlp
from rl_bridges.nn.parts.base import PartEncoder, PassState
from rl_bridges.nn.parts.build import Builder, Options
from rl_bridges.nn.parts.image import Filters
from rl_bridges.nn.reading.values import values_of
from rl_bridges.nn.statistics import carry_statistics
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import Codec, plan_of, root_of
from rl_bridges.spaces.errors import SpaceError, brief_space
from rl_bridges.spaces.plan import Network

WIDTH = 64

# Pickles of format 1 name these classes. They only hold attributes until the encoder is rebuilt.
_Plain = _Fields = _Choice = PartEncoder


class SpaceEncoder(nn.Module):
    """Maps a batch of flat or padded observations (arrays or tensors) to `(..., output_dim)` features.

    Each item of a list sees the rest of the observation. The items are then pooled (`kind="set"`), or first
    attend to each other (`"attention"`). Text gets embeddings, graphs message passing, and images a CNN.
    One MLP joins all of these with the rest.

    Args:
        codec: That of the observations, such as `envs.codec` or `get_codec(observation_space)`.
        kind: "set" or "attention".
        hidden_sizes: The layers of the joining MLP. The last is `output_dim`.
        activation: That MLP's activation class.
        layer_norm: Whether that MLP normalises each layer.
        width: The size of an item's embedding, and of a character's.
        attention_heads: Of each attention layer. They must divide `width`.
        attention_layers: How many each list gets.
        graph_rounds: How often messages pass along a graph's edges.
        image_channels: Those of a CNN's first layer. Later ones have twice as many.
        image_features: The size of a CNN's output.
        conv_filters: A CNN's layers, in RLlib's form. By default they follow the image's size.
        conv_activation: A CNN's activation class.
        initializer: It is called with each new linear layer and convolution.
        item_flags: By name of a list, how many more inputs each item gets from the caller of `encode`.

    >>> from gymnasium.spaces import Box, Sequence
    >>> codec = Codec(Sequence(Box(0, 1, (2,))), max_len=8)
    >>> SpaceEncoder(codec, hidden_sizes=[32])(codec.flatten_batch([[], [[0.5, 1]]])).shape
    torch.Size([2, 32])
    """

    def __init__(
        self,
        codec: Codec,
        kind: str = "set",
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        width: int = WIDTH,
        attention_heads: int = 4,
        attention_layers: int = 1,
        graph_rounds: int = 3,
        image_channels: int = 16,
        image_features: int = 256,
        conv_filters: Filters | None = None,
        conv_activation: Callable[[], nn.Module] = nn.ReLU,
        initializer: Callable[[nn.Module], object] | None = None,
        item_flags: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        layers = {"hidden_sizes": hidden_sizes, "activation": activation, "layer_norm": layer_norm}
        convolutions = {"conv_filters": conv_filters, "conv_activation": conv_activation}
        check_encoder_kwargs({**layers, **convolutions, "initializer": initializer})
        sizes = width, attention_heads, attention_layers, graph_rounds, image_channels, image_features
        options = Options(kind, *sizes, conv_filters, conv_activation, item_flags=_checked(item_flags, codec))
        if not root_of(codec).size:
            raise SpaceError(f"{brief_space(codec.space)} holds no numbers, so there is nothing to encode")
        hidden_sizes = list(map(int, hidden_sizes))
        if not hidden_sizes and not codec.roles:
            options = dataclasses.replace(options, grids=False, embeddings=False)
            _warn_of_raw_numbers(codec)
        self._build(
            codec, options, lambda dim: mlp([dim, *hidden_sizes], activation, layer_norm), initializer
        )
        carry_statistics(self, codec)

    @property
    def width(self) -> int:
        """Of an item's embedding."""
        return self._options.width

    def forward(self, observations: Any) -> Tensor:
        return self._encode(observations, None)[0]

    def encode(self, observations: Any, item_flags: Mapping[str, Tensor] | None = None) -> Encoded:
        """The features, and the item embeddings of each list, Rows and Graph's nodes.

        Each of `item_flags` has shape `(batch, max_len, count)`.

        >>> from gymnasium.spaces import Dict, Discrete, Sequence
        >>> codec = Codec(Dict(hand=Sequence(Discrete(13))), max_len=5)
        >>> features, items = SpaceEncoder(codec, width=16).encode(codec.pad_batch([{"hand": [3, 7]}]))
        >>> items["hand"].shape, items.mask("hand").tolist()
        (torch.Size([1, 5, 16]), [[True, True, False, False, False]])
        """
        features, state = self._encode(observations, item_flags)
        return Encoded(features, ItemEmbeddings(state.items, features.shape[:-1]))

    def _encode(self, observations: Any, item_flags: Any) -> tuple[Tensor, PassState]:
        for name, _ in self._options.item_flags:
            if name not in (item_flags or ()):
                raise SpaceError(f"This encoder needs encode(observations, item_flags={{{name!r}: ...}}).")
        values, batch_shape = values_of(root_of(self.codec), observations, self._like)
        state = PassState(whole=values, item_flags=item_flags)
        parts, layers = self.parts, self.mlp
        with layers[0].lending() if self._has_host else nullcontext():
            features = parts.forward(parts.read(values, state), (), state)
        if self._is_as_format_1:
            features = format_1.features(parts, features)
        features = layers(features)
        return features if len(batch_shape) == 1 else features.reshape(*batch_shape, self.output_dim), state

    def _build(
        self,
        codec: Codec,
        options: Options,
        make_mlp: Callable[[int], nn.Sequential],
        initializer: Callable[[nn.Module], object] | None = None,
    ) -> None:
        self.codec, self._options, builder = codec, options, Builder(codec, options)
        self.parts = builder.whole()
        if not self.parts.dim:
            raise SpaceError(f"The roles {codec.roles} leave nothing to encode")
        self.mlp: Any = make_mlp(self.parts.dim)
        layers = [layer for layer in self.mlp if isinstance(layer, nn.Linear)]
        if layers:
            self.output_dim = layers[-1].out_features
        else:
            self.output_dim = self.parts.dim if codec.roles else format_1.dim_of(self.parts)
        for layer in self.modules():
            if initializer and isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                with torch.no_grad():
                    initializer(layer)
        self._is_as_format_1 = not (layers or codec.roles)
        self._has_host = bool(builder.unasked) and not codec.roles
        if self._has_host:
            self.mlp[0] = HostLinear(layers[0], builder.unasked)
        # Follows `.to(...)`, so that inputs can be brought to the model's device and dtype.
        self._like: Tensor
        self.register_buffer("_like", torch.zeros(()), persistent=False)

    def _rebuilt(self, options: Options) -> "SpaceEncoder":
        """A new encoder with this one's MLP behind the first layer. It leaves the random state alone."""

        def make_mlp(dim: int) -> nn.Sequential:
            first = [nn.Linear(dim, layer.out_features) for layer in self.mlp[:1]]
            return nn.Sequential(*first, *self.mlp[1:])

        new = SpaceEncoder.__new__(SpaceEncoder)
        nn.Module.__init__(new)
        with torch.random.fork_rng(devices=[]):
            new._build(self.codec, options, make_mlp)
        return new

    def _become(self, new: "SpaceEncoder") -> None:
        """Take its layers, but keep the parameter objects, which optimisers hold."""
        for name, parameter in list(new.to(self._like).train(self.training).named_parameters()):
            own = self.get_parameter(name)
            own.data, own.grad = parameter.data, None
            owner, _, attribute = name.rpartition(".")
            setattr(new.get_submodule(owner), attribute, own)
        self.parts, self.mlp, self._options = new.parts, new.mlp, new._options
        self._has_host, self._is_as_format_1 = new._has_host, new._is_as_format_1

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self.codec.roles and len(self.mlp) and Network.EMBEDDING in plan_of(self.codec).networks():
            # Embeddings cannot stand for the one-hot weights of format 1, so those bring their network.
            other = dataclasses.replace(self._options, embeddings=not self._options.embeddings)
            if not format_1.fits(self, state_dict, prefix):
                with torch.device("meta"):
                    outline = self._rebuilt(other)
                if format_1.fits(outline, state_dict, prefix):
                    self._become(self._rebuilt(other))
        format_1.migrate(self, state_dict, prefix)
        _fit_positions(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_options" not in state:
            new = self._rebuilt(format_1.options_of(self)).to(self._like)
            new.load_state_dict({name: parameter.data for name, parameter in self.named_parameters()})
            self._become(new)
        format_1.expect_stored_optimisers(self)


def _checked(item_flags: Mapping[str, int] | None, codec: Codec) -> tuple[tuple[str, int], ...]:
    for name in item_flags or ():
        if getattr(plan_of(codec).target_of(name), "path", None) != name:
            raise SpaceError(f"item_flags: {name!r} is no list, Rows or Graph's nodes outside any list.")
    return tuple((name, checked_length(count, "item_flags")) for name, count in (item_flags or {}).items())


def _fit_positions(encoder: SpaceEncoder, state: dict[str, Any], prefix: str) -> None:
    """Weights from under another bound have other numbers of positions. Untrained ones stay as they began."""
    for name, own in encoder.named_parameters(prefix.removesuffix(".")):
        if name.endswith(".positions") and name in state and state[name].shape[1:] == own.shape[1:]:
            state[name] = torch.cat(
                [state[name][: len(own)], own.detach()[len(state[name]) :].to(state[name])]
            )


def _warn_of_raw_numbers(codec: Codec) -> None:
    if {Network.SCALED, Network.GRID, Network.EMBEDDING} & plan_of(codec).networks():
        warnings.warn(
            "With empty hidden_sizes, wide numbers, grids and large discrete values reach your own layers as "
            "they are. Give hidden_sizes a layer.",
            stacklevel=3,
        )
