"""Works out where each weight of today's encoder lies in the tensors of formats 1 and 2.

Format 2 had no tensors beyond those of format 1. So a grid's CNN and a large part's embeddings lay in spare
rows of the MLP's first weight, and cross-attention in further columns of self-attention's. Format 1 had fewer
columns in some weights, and gave some columns their input on another scale.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.parts.attention import AttentionBlock
from rl_bridges.nn.parts.containers import Choice, Fields
from rl_bridges.nn.parts.graph import GraphEncoder
from rl_bridges.nn.parts.image import GridEncoder, ImageEncoder
from rl_bridges.nn.parts.lists import ListEncoder
from rl_bridges.nn.parts.numbers import Numbers
from rl_bridges.nn.parts.tokens import Embeddings, TextEncoder
from rl_bridges.nn.reading.packing import COUNT_UNIT
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.ranges import AS_GOOD_AS_OPEN

Cut = Callable[[Tensor], Tensor | None]
_SECOND_MOMENTS = "exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"
_ADVICE = (
    "Build it as in that run. Where the defaults have changed, these keywords bring back the old network: "
    "width=64 with action roles, direct_lists=1000 with over 8 lists, and embeddings=False for release 0.1."
)


class Origin(NamedTuple):
    """Says how one of today's tensors comes from an old weight, or from an optimiser's state for that."""

    name: str
    cut: Cut = lambda tensor: tensor
    factors: np.ndarray | None = None
    """Each column's input in format 1 was today's times its factor. A factor of 0 marks a new column."""

    def take(self, old: Tensor, shape: torch.Size, kind: str = "weight") -> Tensor | None:
        """`kind` may also be the key of an optimiser's state. It gives None if `old` lacks this tensor."""
        tensor = self.cut(old)
        if (
            tensor is None
            or self.factors is None
            or tensor.shape != (shape[0], np.count_nonzero(self.factors))
        ):
            return tensor if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
        columns = np.flatnonzero(self.factors)
        # Moments follow the gradient, which shrinks as the weight grows.
        power = 1 if kind == "weight" else -2 if kind in _SECOND_MOMENTS else -1
        scaled = (
            tensor.double() * tensor.new_tensor(self.factors[columns] ** power, dtype=torch.float64)
        ).to(tensor)
        # From a second moment of zero, a new column's first steps would be far too long.
        widened = scaled.new_full(shape, float(scaled.mean()) if power == -2 else 0.0)
        widened[:, columns] = scaled
        return widened


class Conversion:
    """Converts the `old` state of one encoder, whose names have no prefix. It does not change the encoder."""

    def __init__(self, encoder: SpaceEncoder, old: Mapping[str, Tensor]) -> None:
        self._encoder, self._old = encoder, old
        self.state = {
            name: tensor.clone() for name, tensor in encoder.state_dict().items() if "statistics." not in name
        }
        self.origins = {name: Origin(name) for name, _ in encoder.named_parameters()}
        """It has no entry for a weight that is new."""
        self.frozen: list[str] = []
        self._convert_scales()
        self._find_mlp()
        self._find_cross_attention()
        if not encoder.codec.roles:
            self._find_guests()
            for name, factors in self._factors_by_weight():
                self.origins[name] = self.origins[name]._replace(factors=factors)
        for name, origin in list(self.origins.items()):
            self._convert_weight(name, origin)
        self.old_order = [name for name in old if name in {origin.name for origin in self.origins.values()}]
        unused = (name for name in old if name not in self.old_order and name not in self.state)
        if stray := next((name for name in unused if not name.endswith(".exponent")), None):
            raise SpaceError(f"The stored encoder has {stray}, which this one lacks. {_ADVICE}")

    def _convert_weight(self, name: str, origin: Origin) -> None:
        own = self.state[name]
        weight = origin.take(self._old[origin.name], own.shape) if origin.name in self._old else None
        if weight is None:
            del self.origins[name]
            if name.endswith(("order.weight", "across.out.weight")):  # so that the outputs stay as they were
                own.zero_()
            elif origin.name not in self._old:
                raise SpaceError(f"This encoder has {name}, which the stored one lacks. {_ADVICE}")
        elif weight.shape[name.endswith(".positions") :] != own.shape[name.endswith(".positions") :]:
            raise SpaceError(
                f"{name}: expected shape {tuple(own.shape)}, found {tuple(weight.shape)}. {_ADVICE}"
            )
        else:
            self.state[name] = weight

    def _convert_scales(self) -> None:
        """Keeps each input on the scale that its weights were trained with."""
        for path, part in self._encoder.named_modules():
            if isinstance(part, Numbers | ImageEncoder) and part.knees is not None:
                self.state[f"{path}.knees"].fill_(AS_GOOD_AS_OPEN)
            if isinstance(part, ImageEncoder) and (f"{path}.net.0.weight" in self._old or self._is_hosted):
                exponent = round(float(self._old.get(f"{path}.exponent", 0)))
                self.state[f"{path}.divisor"].fill_(255 if part.is_bytes else 2.0**exponent)
            elif isinstance(part, Numbers) and part.is_scaled and f"{path}.exponents" in self._old:
                exponents, centring = (
                    self._old[f"{path}.{name}"].cpu().double() for name in ("exponents", "centring")
                )
                if centring.shape == part.centring.shape:
                    origins = torch.from_numpy(part.exact_origins) / exponents.round().exp2()
                    centring = torch.stack([centring[0] - origins[part.offset.cpu()], centring[1]])
                self.state |= {f"{path}.exponents": exponents.float(), f"{path}.centring": centring.float()}

    @property
    def _is_hosted(self) -> bool:
        first, layers = self._old.get("mlp.0.weight"), self._encoder.mlp
        return first is not None and len(layers) > 0 and len(first) > len(self._old["mlp.0.bias"])

    def _find_mlp(self) -> None:
        """Pairs the layers in their order, since RLlib's MLP numbers its own without linear activations."""
        own, old = (
            [name for name in names if name.startswith("mlp.")] for names in (self.origins, self._old)
        )
        if old or self._encoder.codec.roles:
            if len(own) != len(old):
                raise SpaceError(f"The stored MLP has {len(old)} tensors, and this one {len(own)}. {_ADVICE}")
            self.origins |= {name: Origin(other) for name, other in zip(own, old, strict=True)}
            return
        factors, layers = self._factors(self._encoder.parts), self._encoder.mlp
        columns = np.flatnonzero(factors)
        has_old_parts = not any(
            isinstance(part, GridEncoder | Embeddings) for part in self._encoder.modules()
        )
        if has_old_parts and not own and (factors == 1).all():
            return
        if (
            not has_old_parts
            or [type(one) for one in layers] != [nn.Linear, nn.Identity]
            or len(layers[0].weight) != len(columns)
        ):
            raise SpaceError(
                "The stored encoder had no MLP, and gave other features than it would today. To get those, "
                f"build it with hidden_sizes=[{len(columns)}], activation=torch.nn.Identity, grids=False "
                "and embeddings=False."
            )
        self.frozen = own
        for name in own:
            self.state[name].zero_()
            del self.origins[name]
        weight = self.state["mlp.0.weight"]
        weight[np.arange(len(columns)), columns] = weight.new_tensor(factors[columns])

    def _find_cross_attention(self) -> None:
        for path, block in self._encoder.named_modules():
            if isinstance(block, AttentionBlock) and block.across:
                width, attention = block.self_attn.embed_dim, f"{path}.self_attn"
                inward, outward = f"{attention}.in_proj_weight", f"{attention}.out_proj.weight"
                own, across, rows = slice(width), slice(width, None), slice(None)
                self.origins |= {
                    inward: Origin(inward, _block(rows, own)),
                    outward: Origin(outward, _block(rows, own)),
                    f"{path}.across.queries.weight": Origin(inward, _block(own, across)),
                    f"{path}.across.entries.weight": Origin(inward, _block(across, across)),
                    f"{path}.across.out.weight": Origin(outward, _block(rows, across)),
                }

    def _find_guests(self) -> None:
        if "mlp.0.weight" not in self.origins:
            return
        rows, start = len(self.state["mlp.0.weight"]), 0
        for path, part in self._encoder.named_modules():
            if isinstance(part, GridEncoder | Embeddings):
                for name, weight in part.named_parameters(path):
                    self.origins[name] = Origin("mlp.0.weight", _from_spare_rows(rows, start, weight.shape))
                    start += weight.numel()
        if start and len(self._old["mlp.0.bias"]) == rows:
            self.origins["mlp.0.weight"] = Origin("mlp.0.weight", _block(slice(rows), slice(None)))

    def _factors_by_weight(self) -> Iterator[tuple[str, np.ndarray]]:
        layers = [("mlp.0", self._factors(self._encoder.parts))] if "mlp.0.weight" in self.origins else []
        for path, part in self._encoder.named_modules():
            if isinstance(part, ListEncoder):
                fields = np.append(self._factors(part.item_part), 1)
                layers.append((f"{path}.embed.0", _then_new(fields, sum(part.input_sizes))))
            if isinstance(part, GraphEncoder):
                factors = np.append(np.ones(2 * part.spec.width), self._factors(part.edge))
                layers += [(f"{path}.messages.{number}.0", factors) for number in range(len(part.messages))]
        return ((f"{path}.weight", factors) for path, factors in layers if not factors.all())

    def _factors(self, part: nn.Module) -> np.ndarray:
        paths = {module: path for path, module in self._encoder.named_modules()}
        return _factors(part, lambda numbers: self.state[f"{paths[numbers]}.exponents"])


def old_feature_count(encoder: SpaceEncoder) -> int | None:
    """Tells how many features this encoder gave without an MLP, unless it still gives the same."""
    factors = _factors(encoder.parts, lambda part: part.exponents)
    return None if (factors == 1).all() else int(np.count_nonzero(factors))


def moved_state(origin: Origin, old: Mapping[str, Any], shape: torch.Size) -> dict[str, Any]:
    """Converts an optimiser's state for one weight. It is empty if the weight is new."""
    moved = {}
    for kind, value in old.items():
        is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0 and kind != "step"
        moved[kind] = origin.take(torch.as_tensor(value), shape, kind) if is_array else copy.deepcopy(value)
        if is_array and moved[kind] is None:
            return {}
    return moved


def _block(rows: slice, columns: slice) -> Cut:
    return lambda tensor: block if (block := tensor[rows, columns]).numel() else None


def _from_spare_rows(rows: int, start: int, shape: torch.Size) -> Cut:
    def cut(tensor: Tensor) -> Tensor | None:
        numbers = tensor[rows:].flatten()[start : start + shape.numel()]
        if len(tensor) > rows and len(numbers) < shape.numel():
            raise SpaceError(f"The stored encoder has smaller CNNs or embeddings than this one. {_ADVICE}")
        return numbers.view(shape) if len(numbers) else None

    return cut


def _then_new(factors: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(factors, (0, columns - len(factors)))


def _factors(part: Any, exponents_of: Callable[[Numbers], Tensor]) -> np.ndarray:
    if isinstance(part, Numbers):
        exponents = exponents_of(part) if part.is_scaled else torch.zeros(part.size)
        return _then_new(2 ** exponents.cpu().double().round().numpy(), part.dim)
    if isinstance(part, GridEncoder):
        return _then_new(_factors(part.numbers, exponents_of), part.dim)
    if isinstance(part, Fields | Choice):
        flags = np.ones(len(part.parts) if isinstance(part, Choice) else 0)
        return np.concatenate([flags, *(_factors(one, exponents_of) for one in part.parts)])
    if isinstance(part, ListEncoder | TextEncoder):
        max_len = part.spec.max_len if isinstance(part, ListEncoder) else part.max_len
        return np.append(np.ones(part.dim - 2), [COUNT_UNIT / max_len, 0])
    return np.full(part.dim, float(isinstance(part, ImageEncoder)))
