"""Joins the whole way from raw arrays to the env's action into one module, and exports it."""

import contextlib
import logging
import operator
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_bridges._extras import require_extra
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.bridge.observing.finite import float_arrays
from rl_bridges.export import folder as policy_folder
from rl_bridges.export.files import MODEL, SCORING_MODEL
from rl_bridges.export.folder import NOISE, Interface, Scoring
from rl_bridges.export.ports import arrays_for, assembled
from rl_bridges.nests import Keys, map_arrays, part_at, with_part
from rl_bridges.nn.export import any_size, stages
from rl_bridges.nn.export.noise import DrawsFromNoise
from rl_bridges.nn.export.self_check import require_the_same_outputs
from rl_bridges.nn.export.trials import random_inputs
from rl_bridges.nn.policy.decision import Decide, Decision
from rl_bridges.nn.policy.encoder import LegalActions, legal_in
from rl_bridges.nn.weights import require_finite_weights
from rl_bridges.spaces.codec import Codec, plan_of, root_of, stored_parts_of
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.plan import Network

OPSET = 20
TESTED_TORCH = "2.13"
_TRACED_ROWS = 3
# The batch sizes, the lists' fill and the sizes of free axes with which a new model is tried.
_TRIALS = (1, 0.0, 1), (1, 1.0, 1), (1, 1.0, 13), (2, 0.1, 2), (32, 0.5, 6)


class WholePolicy(nn.Module):
    """Gives the outputs that its interface names. `first_state` is nested as the networks take it."""

    def __init__(self, bridge: Bridge, network: nn.Module, decide: Decide, first_state: Any) -> None:
        super().__init__()
        self._state_keys = {".".join(map(str, keys)): keys for keys in _keys_in(first_state)}
        self._first_state = first_state
        interface = interface_of(
            bridge, {n: part_at(first_state, keys) for n, keys in self._state_keys.items()}
        )
        self.bridge, self.interface, self.network, self.decide = bridge, interface, network, decide
        self.legal = None if bridge.packing else bridge.spec.plan and LegalActions(bridge.spec.plan)

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        interface, count = self.interface, arrays[0].shape[0]
        decision = self.decision(*arrays[: len(interface.input_names)])
        chosen, state = decision.action(False)
        outputs = [*self._env_actions(chosen, count), *(part_at(state, k) for k in self._state_keys.values())]
        if scoring := interface.scoring:
            with DrawsFromNoise(arrays[-1]) as noise:
                chosen = decision.action(True)[0]
            outputs += [*self._env_actions(chosen, count), torch.full((count,), noise.used)]
            outputs += [one.float() for one in decision.probabilities().values()]
            outputs += [decision.value().float()] if scoring.has_value else []  # type: ignore[union-attr]
        return tuple(outputs)

    def decision(self, *arrays: Tensor) -> Decision:
        bridge, interface, count = self.bridge, self.interface, arrays[0].shape[0]
        spec = bridge.spec
        inputs = iter(array.float() if array.dtype is torch.uint8 else array for array in arrays)

        def padded_from(codec: Codec, ports: list[Any]) -> Any:
            own = [next(inputs) for _ in ports]
            return assembled(codec, ports, own, lambda none: torch.zeros(count, *none.shape[1:]))

        padded = padded_from(interface.observations, interface.observation_ports)
        if spec.frames:
            padded = stages.converted(spec.frames, padded)
        if interface.masks:
            padded = {MASKS: padded_from(interface.masks, interface.mask_ports), OBSERVATIONS: padded}
        encoded, legal = (self._packed if bridge.packing else self._in_slots)(padded, count)
        state = self._first_state if interface.state else None
        for keys, tensor in zip(self._state_keys.values(), inputs, strict=True):
            state = with_part(state, keys, tensor)
        return self.decide(bridge.as_stored(encoded, legal), state)

    def _env_actions(self, chosen: Any, count: Any) -> list[Tensor]:
        bridge, spec, ports = self.bridge, self.bridge.spec, self.interface.action_ports
        chosen = stages.scaled(bridge.actions.space, chosen, spec.scale_actions, spec.clip_actions)
        if isinstance(bridge.actions, RaggedActionMap):
            chosen = any_size.fitted(bridge.actions, chosen, count)
        else:
            chosen = stages.fitted(bridge.actions, chosen)
        return [
            (array if port.axes else array.reshape(count, *port.shape)).to(getattr(torch, port.dtype.name))
            for port, array in zip(ports, arrays_for(ports, chosen), strict=True)
        ]

    def _in_slots(self, padded: Any, count: Any) -> tuple[Any, Tensor | None]:
        normalizer, spec = self.bridge.normalizer, self.bridge.spec
        legal = self.legal(padded).expand(count, -1) if self.legal else None
        padded = stages.shifted(spec.codec, padded)
        if normalizer:
            padded = stages.normalised(normalizer, padded, spec.flat, len(spec.normalised))
        if not spec.flat:
            return map_arrays(
                lambda array: array.float() if array.is_floating_point() else array, padded
            ), legal
        encoded = stages.flattened(root_of(spec.codec), padded, (count,))
        if spec.state:  # a framework's module may run its critic too, whose result is dropped
            encoded = nn.functional.pad(encoded, (0, sum(root_of(part).size for part in spec.state)))
        return encoded, legal

    def _packed(self, padded: Any, count: Any) -> tuple[Any, Tensor | None]:
        normalizer, spec = self.bridge.normalizer, self.bridge.spec
        axes = stored_parts_of(spec.codec).axes
        packed = any_size.packed_batch(root_of(spec.codec), stages.shifted(spec.codec, padded), count, axes)
        if normalizer:
            any_size.normalise(normalizer, packed, len(spec.normalised))
        is_tabled = spec.plan and not spec.packed_plan.is_ragged
        legal = legal_in(packed, spec.any_plan, torch.device("cpu"))[0] if is_tabled else None
        return any_size.with_blank_state(packed, spec.state) if spec.state else packed, legal


def export(
    bridge: Bridge,
    network: nn.Module,
    decide: Decide,
    first_state: Any,
    folder: str | os.PathLike[str],
) -> None:
    """`network` has all the weights that `decide` uses, on the CPU. A failure writes nothing.

    With a bridge's `any_size`, the model has free axes.
    """
    require_extra("onnx", "onnxruntime", "onnxscript")
    destination = policy_folder.check_destination(folder)
    whole = WholePolicy(bridge, network, decide, first_state).eval()
    interface, losses = whole.interface, list[str]()
    policy_folder.description_of(interface)  # a space that cannot be stored shows before the slow part
    require_finite_weights(network)
    with torch.no_grad(), _without_argument_checks():
        example = random_inputs(interface, _TRACED_ROWS, np.random.default_rng(0), 0.7)
        whole(*example)  # so that a fault of the network's own shows as itself
        # A critic or a distribution of the user's own must not keep the greedy policy from being shipped.
        for part, wants_value in ("no value", True), ("neither samples nor scores", False):
            try:
                decision = whole.decision(*example)
                has_value = wants_value and decision.value() is not None
                whole.interface = replace(
                    interface, scoring=Scoring(tuple(decision.probabilities()), has_value)
                )
                models = _checked_models(whole)
                break
            except Exception as error:
                cause = str(error.__cause__ or error).partition("\n")[0]
                losses.append(f"This export gives {part}, because torch cannot export that: {cause}")
        else:
            whole.interface = interface
            models = _checked_models(whole)
    policy_folder.write(destination, whole.interface, models)
    if losses:
        warnings.warn(losses[-1], stacklevel=1)


def _checked_models(whole: WholePolicy) -> dict[str, bytes]:
    """Gives the content of each file."""
    interface, rng = whole.interface, np.random.default_rng(0)
    model = _as_onnx(whole, random_inputs(interface, _TRACED_ROWS, rng, 0.7))
    trials = (random_inputs(interface, count, rng, fill, size) for count, fill, size in _TRIALS)
    content = model.SerializeToString()
    require_the_same_outputs(whole, content, interface.all_input_names, trials)
    return (
        {SCORING_MODEL: content, MODEL: _greedy_part(model, interface)}
        if interface.scoring
        else {MODEL: content}
    )


def _greedy_part(model: Any, interface: Interface) -> bytes:
    """A runtime computes every output of a model, so the greedy action gets one of its own."""
    from onnxscript.optimizer import remove_unused_nodes

    del model.graph.output[len(interface.output_names) :]
    with _quietly():
        remove_unused_nodes(model)
    del model.graph.input[len(interface.input_names) :], model.graph.value_info[:]
    return model.SerializeToString()


def _keys_in(nest: Any, keys: Keys = ()) -> list[Keys]:
    if not isinstance(nest, dict | tuple):
        return [keys]
    parts = sorted(nest) if isinstance(nest, dict) else range(len(nest))
    return [found for key in parts for found in _keys_in(nest[key], (*keys, key))]


def interface_of(bridge: Bridge, first_state: dict[str, np.ndarray]) -> Interface:
    spec = bridge.spec
    outside, interface = spec.outside, Interface.of(spec, first_state, bridge.packing is not None)
    masks = [flags.keys for flags in spec.plan.flags] if spec.plan else []
    symbols = [
        plan.node.space
        for plan in plan_of(spec.codec).descendants()
        if plan.network in (Network.EMBEDDING, Network.TOKENS) and isinstance(plan.node, BoxNode)
    ]
    for port in interface.observation_ports + interface.mask_ports:
        side = (OBSERVATIONS,) if port.name.startswith("obs") else (MASKS,)
        if isinstance(port.node, BoxNode) and (side * bool(outside)) + port.keys in masks:
            interface.checks[port.name] = "flags"
        elif any(port.node.space is space for space in symbols):
            interface.checks[port.name] = "bounds"
    for name, check in _checks_of_floats(bridge, interface):
        interface.checks.setdefault(name, check)
    return interface


def _checks_of_floats(bridge: Bridge, interface: Interface) -> Iterator[tuple[str, dict[str, Any]]]:
    """Describes the checks of the inputs that need not be finite everywhere."""
    spec = bridge.spec
    side = (OBSERVATIONS,) if spec.outside else ()
    names = {side + port.keys: port.name for port in interface.observation_ports}
    clipped = [one.keys for one in spec.normalised]
    for array in float_arrays(spec.codec) if not spec.frames else ():
        check: dict[str, Any] = {"may_be_infinite": True} if array.keys in clipped else {}
        if array.is_ignored:
            check["read_where"] = False
        elif array.used:
            check["read_where"] = names[array.used.keys]
        if check and array.keys in names:
            yield names[array.keys], check


def _as_onnx(whole: WholePolicy, example: tuple[Tensor, ...]) -> Any:
    interface = whole.interface
    try:
        free = [[0, *port.axes] for port in interface.observation_ports + interface.mask_ports]
        free += [[0]] * (len(example) - len(free))
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free)
        with _quietly():
            program = torch.export.export(whole, example, dynamic_shapes=(shapes,), strict=False)
            names: Any = {
                "input_names": interface.all_input_names,
                "output_names": interface.all_output_names,
            }
            names["custom_translation_table"] = {operator.le: _at_most}
            converted: Any = torch.onnx.export(
                program, opset_version=OPSET, dynamo=True, verbose=False, **names
            )
    except Exception as error:
        if torch.__version__ < TESTED_TORCH:
            raise RuntimeError(
                f"Torch {torch.__version__} cannot export this network. Upgrade to torch {TESTED_TORCH} or "
                "newer: only the process that exports needs it."
            ) from error
        raise RuntimeError(
            "Torch cannot export this network: the error above says where. A module of your own must use "
            "torch alone, must not branch on values, and must take x.shape[0] in place of len(x)."
        ) from error
    model = converted.model_proto
    axes = {
        one.name: one.axes
        for one in interface.observation_ports + interface.mask_ports + interface.action_ports
    }
    axes[NOISE] = {0: NOISE}  # type: ignore[dict-item]
    for port in [*model.graph.input, *model.graph.output]:
        for number, name in {0: "batch", **axes.get(port.name, {})}.items():
            port.type.tensor_type.shape.dim[number].dim_param = str(name)
    for part in [
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.initializer,
    ]:
        del part.metadata_props[:]  # torch's notes hold this machine's paths
    del model.graph.value_info[:]
    return model


def _at_most(size: Any, limit: Any) -> Any:
    """Torch asserts bounds on the number of items that no 64 bits hold, and then fails to write them down."""
    from onnxscript import opset20

    limit = min(limit, 2**63 - 1) if isinstance(limit, int) else limit
    return opset20.LessOrEqual(size, limit)


@contextlib.contextmanager
def _without_argument_checks() -> Iterator[None]:
    """A distribution's checks branch on values."""
    earlier = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(earlier)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter tells of much that concerns only itself."""
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))
    }
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
