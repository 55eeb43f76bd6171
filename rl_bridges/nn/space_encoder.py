"""Defines the network for a whole observation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_bridges.keywords import DEFAULT_ENCODER
from rl_bridges.nn.encoded import Encoded, ItemEmbeddings
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.nn.layers import apply_initializer, mlp
from rl_bridges.nn.parts.base import PassState
from rl_bridges.nn.parts.build import Builder, Options
from rl_bridges.nn.parts.image import Filters
from rl_bridges.nn.parts.lists import ListEncoder
from rl_bridges.nn.reading.packed_values import packed_values
from rl_bridges.nn.reading.values import values_of
from rl_bridges.nn.statistics import carry_statistics
from rl_bridges.nn.storing import StoredByName, without_functions
from rl_bridges.nn.weights import require_current_weights
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import Codec, plan_of, require_bounds, root_of
from rl_bridges.spaces.errors import SpaceError, brief_space
from rl_bridges.spaces.formats import FORMAT
from rl_bridges.spaces.packed_batches import read_packed
from rl_bridges.spaces.ragged import is_packed

_NO_OPTIONS = "self", "codec", "kind", "__class__"


class SpaceEncoder(StoredByName):
    """Maps a batch of observations in any layout (arrays or tensors) to `(..., output_dim)` features.

    Each item of a list sees the rest of the observation. The items are then pooled. Text gets
    embeddings, graphs message passing, and images a CNN. One MLP joins all of these with the rest.

    Args:
        codec: That of the observations, such as `envs.codec` or `get_codec(observation_space)`.
        kind: With "ordered", each item knows its place in its list. "set" is blind to order. With
            "attention", the items attend to each other.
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
        grids: Whether a small array of rank 3 gets a CNN beside its numbers.
        embeddings: Whether a large discrete part gets embeddings, and not one-hots.
        direct_lists: Up to so many lists side by side see each other directly. More share one summary.
        initializer: It is called with each new linear layer and convolution.
        item_flags: By name of a list, how many more inputs each item gets from the caller of `encode`.

    >>> from gymnasium.spaces import Box, Sequence
    >>> codec = Codec(Sequence(Box(0, 1, (2,))), max_len=8)
    >>> SpaceEncoder(codec, hidden_sizes=[32])(codec.flatten_batch([[], [[0.5, 1]]])).shape
    torch.Size([2, 32])
    """

    format: Tensor

    def __init__(
        self,
        codec: Codec,
        kind: str = DEFAULT_ENCODER,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        width: int = 64,
        attention_heads: int = 4,
        attention_layers: int = 1,
        graph_rounds: int = 3,
        image_channels: int = 16,
        image_features: int = 256,
        conv_filters: Filters | None = None,
        conv_activation: Callable[[], nn.Module] = nn.ReLU,
        grids: bool = True,
        embeddings: bool = True,
        direct_lists: int = 8,
        initializer: Callable[[nn.Module], object] | None = None,
        item_flags: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        keywords = {name: value for name, value in locals().items() if name not in _NO_OPTIONS}
        check_encoder_kwargs(keywords)
        keywords |= {"hidden_sizes": list(map(int, hidden_sizes)), "item_flags": _checked(item_flags, codec)}
        self._recipe = {"codec": codec, "kind": kind, **without_functions(keywords)}
        self._build(codec=codec, kind=kind, **keywords)
        carry_statistics(self, codec)

    def _build(self, **recipe: Any) -> None:
        self.codec, self.width, self._item_flags = recipe.pop("codec"), recipe["width"], recipe["item_flags"]
        sizes, layer_norm = recipe.pop("hidden_sizes"), recipe.pop("layer_norm")
        activation, initializer = recipe.pop("activation", nn.ReLU), recipe.pop("initializer", None)
        options = Options(**recipe)
        if not root_of(self.codec).size:
            raise SpaceError(
                f"{brief_space(self.codec.space)} holds no numbers, so there is nothing to encode"
            )
        self.parts = Builder(self.codec, options).whole()
        if not self.parts.dim:
            raise SpaceError(f"The roles {self.codec.roles} leave nothing to encode")
        self.mlp: Any = mlp([self.parts.dim, *sizes], activation, layer_norm)
        self.output_dim: int = [self.parts.dim, *sizes][-1]
        apply_initializer(self, initializer)
        for part in self.parts.modules():
            if isinstance(part, ListEncoder) and part.order:
                # It starts at zero, so that order costs nothing until the task rewards it.
                nn.init.zeros_(part.order.weight)
        # It also follows `.to(...)`, so that inputs can be brought to the model's device and dtype.
        self.register_buffer("format", torch.tensor([float(FORMAT)]))

    def forward(self, observations: Any) -> Tensor:
        return self._encode(observations, None)[0]

    def encode(self, observations: Any, item_flags: Mapping[str, Tensor] | None = None) -> Encoded:
        """Gives the features, and the item embeddings of each list, Rows and Graph's nodes.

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
        for name in self._item_flags:
            if name not in (item_flags or ()):
                raise SpaceError(f"This encoder needs encode(observations, item_flags={{{name!r}: ...}}).")
        if is_packed(observations):
            packed = read_packed(self.codec, observations)
            values, batch_shape = packed_values(root_of(self.codec), packed, self.format), packed.lead
        else:
            require_bounds(self.codec, "Observations that use_spaces has not packed need")
            values, batch_shape = values_of(root_of(self.codec), observations, self.format)
        state = PassState(whole=values, item_flags=item_flags)
        features = self.mlp(self.parts.forward(self.parts.read(values, state), (), state))
        return features if len(batch_shape) == 1 else features.reshape(*batch_shape, self.output_dim), state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        require_current_weights(state_dict, prefix)
        _fit_positions(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _checked(item_flags: Mapping[str, int] | None, codec: Codec) -> dict[str, int]:
    for name in item_flags or ():
        if getattr(plan_of(codec).target_of(name), "path", None) != name:
            raise SpaceError(f"item_flags: {name!r} is no list, Rows or Graph's nodes outside any list.")
    return {name: checked_length(count, "item_flags") for name, count in (item_flags or {}).items()}


def _fit_positions(encoder: SpaceEncoder, state: dict[str, Any], prefix: str) -> None:
    """Weights from under another bound have other numbers of positions. Untrained ones stay as they began."""
    for name, own in encoder.named_parameters(prefix.removesuffix(".")):
        if name.endswith(".positions") and name in state and state[name].shape[1:] == own.shape[1:]:
            state[name] = torch.cat(
                [state[name][: len(own)], own.detach()[len(state[name]) :].to(state[name])]
            )
