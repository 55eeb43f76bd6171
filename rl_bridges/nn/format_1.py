"""Brings weights, pickles and optimiser states of release 0.1 into today's encoder, with the same outputs.

Without roles, the encoder has that release's parameter tensors in the same order. Some have more columns, and
some columns get their input on another scale. So stored columns are rescaled, and the others start at zero.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rl_bridges.nn.parts.attention import AttentionBlock
from rl_bridges.nn.parts.build import Options
from rl_bridges.nn.parts.containers import Choice, Fields
from rl_bridges.nn.parts.graph import GraphEncoder
from rl_bridges.nn.parts.image import GridEncoder, ImageEncoder
from rl_bridges.nn.parts.lists import AttentionEncoder, ListEncoder
from rl_bridges.nn.parts.numbers import Numbers
from rl_bridges.nn.parts.tokens import Embeddings, TextEncoder
from rl_bridges.nn.reading.packing import COUNT_UNIT

Factors = np.ndarray
"""For each column: what its input must be multiplied by to equal that of format 1, or 0 if it is new."""

_STORED_PLACE = "format_1_place"


def factors_of(part: Any) -> Factors:
    """Of a part's features."""
    if isinstance(part, Numbers):
        is_scaled = part.is_scaled and not part.exponents.is_meta
        exponents = part.exponents.cpu().double().round().numpy() if is_scaled else np.zeros(part.size)
        return _then_new(2**exponents, part.dim)
    if isinstance(part, GridEncoder):
        return _then_new(factors_of(part.numbers), part.dim)
    if isinstance(part, Fields | Choice):
        flags = np.ones(len(part.parts) if isinstance(part, Choice) else 0)
        return np.concatenate([flags, *map(factors_of, part.parts)])
    if isinstance(part, ListEncoder | TextEncoder):
        max_len = part.spec.max_len if isinstance(part, ListEncoder) else part.max_len
        return np.append(np.ones(part.dim - 2), [COUNT_UNIT / max_len, 0])
    if isinstance(part, ImageEncoder | Embeddings):
        return np.full(part.dim, float(isinstance(part, ImageEncoder)))
    raise TypeError(f"Format 1 has nothing like {type(part).__name__}")


def features(part: Any, present: Tensor) -> Tensor:
    """A part's features as format 1 gave them. Without an MLP behind it, users' own layers expect those."""
    factors = factors_of(part)
    return (present * present.new_tensor(factors))[:, np.flatnonzero(factors)]


def dim_of(part: Any) -> int:
    return int(np.count_nonzero(factors_of(part)))


def migrate(encoder: Any, state: dict[str, Tensor], prefix: str) -> None:
    """Rewrite the entries of `state` that are of format 1."""
    is_stored = False
    for name, weight, factors, stored in _stored_weights(encoder, state, prefix):
        is_stored = True
        widened = weight.detach().clone()
        widened[: len(stored)] = 0  # any further rows hold the weights of new networks
        columns = np.flatnonzero(factors)
        widened[: len(stored), columns] = (stored.cpu().double() * torch.from_numpy(factors[columns])).to(
            widened
        )
        state[name] = widened
    for path, module in encoder.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(module, ImageEncoder) and module.exponent is not None:
            first, exponent = f"{path}.net.0.weight", f"{path}.exponent"
            if first in state and exponent not in state:
                is_stored = True
                state[first] = state[first] * 2 ** round(float(module.exponent))
    if is_stored or not len(encoder.mlp):
        for name, value in encoder.state_dict(prefix=prefix).items():
            if name.endswith((".exponent", ".exponents", ".centring")):
                state.setdefault(name, value)
    expect_stored_optimisers(encoder)


def fits(encoder: Any, state: Mapping[str, Tensor], prefix: str) -> bool:
    """Whether the columns in `state` are as many as the encoder has, or had in format 1."""
    stored = {name for name, *_ in _stored_weights(encoder, state, prefix)}
    weights = (
        (name, weight) for name, weight in encoder.named_parameters(prefix.removesuffix(".")) if name in state
    )
    return all(name in stored or state[name].shape[1:] == weight.shape[1:] for name, weight in weights)


def options_of(pickled: nn.Module) -> Options:
    """Read off the layers of an encoder that format 1 has pickled."""
    found: dict[str, Any] = {"kind": "set", "width": 64, "attention_heads": 1, "attention_layers": 1}
    found |= {"graph_rounds": 1, "image_channels": 16, "image_features": 256}
    module: Any
    for module in pickled.modules():
        if isinstance(module, ListEncoder | TextEncoder):
            found["width"] = module.dim // 2
        if isinstance(module, AttentionEncoder):
            heads = module.blocks[0].self_attn.num_heads
            found |= {"kind": "attention", "attention_heads": heads, "attention_layers": len(module.blocks)}
        elif isinstance(module, GraphEncoder):
            found["graph_rounds"] = len(module.messages)
        elif isinstance(module, ImageEncoder):
            found |= {"image_channels": module.net[0].out_channels, "image_features": module.dim}
    return Options(**found, embeddings=False)


def expect_stored_optimisers(encoder: Any) -> None:
    """An optimiser's state may be loaded before or after the weights, so it is widened at its next step.

    Weights of any format call for this: they may have been saved again before that step.
    """
    for weight, rows, factors in _widened_weights(encoder):
        setattr(weight, _STORED_PLACE, (rows, torch.from_numpy(np.flatnonzero(factors))))
        _watch_optimisers()


@cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(_widen_state)


def _widen_state(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    for weight, state in optimiser.state.items():
        if (place := getattr(weight, _STORED_PLACE, None)) is None:
            continue
        rows, columns = place
        for name, stored in state.items():
            if isinstance(stored, Tensor) and stored.shape == (rows, len(columns)):
                # From a second moment of zero, a new column's first steps would be far too long.
                is_squared = "sq" in name or name in ("sum", "exp_inf")
                state[name] = stored.new_full(weight.shape, float(stored.mean()) if is_squared else 0.0)
                state[name][:rows, columns] = stored


def _stored_weights(
    encoder: Any, state: Mapping[str, Tensor], prefix: str
) -> Iterator[tuple[str, Tensor, Factors, Tensor]]:
    names = {weight: prefix + name for name, weight in encoder.named_parameters()}
    for weight, rows, factors in _widened_weights(encoder):
        stored = state.get(names[weight])
        if stored is not None and stored.shape == (rows, np.count_nonzero(factors)):
            yield names[weight], weight, factors, stored


def _widened_weights(encoder: Any) -> Iterator[tuple[Any, int, Factors]]:
    """Each with its number of rows in format 1."""
    if encoder.codec.roles or encoder._options.item_flags:
        return
    if len(encoder.mlp) and not (factors := factors_of(encoder.parts)).all():
        yield encoder.mlp[0].weight, encoder.mlp[0].out_features, factors
    layers: list[tuple[Any, Factors]] = []
    module: Any
    for module in encoder.parts.modules():
        if isinstance(module, ListEncoder):
            fields = np.append(factors_of(module.item_part), 1)
            layers.append((module.embed[0].weight, _then_new(fields, sum(module.input_sizes))))
        if isinstance(module, GraphEncoder):
            factors = np.append(np.ones(2 * module.spec.width), factors_of(module.edge))
            layers += [(message[0].weight, factors) for message in module.messages]
        if isinstance(module, AttentionBlock):
            attention = module.self_attn
            own = _then_new(np.ones(attention.embed_dim), attention.in_proj_weight.shape[1])
            layers += [(attention.in_proj_weight, own), (attention.out_proj.weight, own)]
    yield from ((weight, len(weight), factors) for weight, factors in layers if not factors.all())


def _then_new(factors: Factors, columns: int) -> Factors:
    return np.pad(factors, (0, columns - len(factors)))
