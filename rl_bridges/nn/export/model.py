"""Joins the whole way from raw arrays to the env's action into one module, and exports it."""

import contextlib
import logging
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_bridges._extras import require_extra
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.bridge.observing.finite import float_arrays
from rl_bridges.export import folder as policy_folder
from rl_bridges.export.folder import Interface
from rl_bridges.export.ports import arrays_for, assembled
from rl_bridges.nests import map_arrays
from rl_bridges.nn.export import stages
from rl_bridges.nn.export.self_check import require_the_same_outputs
from rl_bridges.nn.policy.encoder import LegalActions
from rl_bridges.nn.weights import require_finite_weights
from rl_bridges.spaces.codec import Codec, plan_of, root_of
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.plan import Network

State = dict[str, Tensor]
Choose = Callable[[Any, Tensor | None, State], tuple[Any, State]]
"""It maps a network's input, the legal choices and a state to the greedy action and the next state."""

OPSET = 20
TESTED_TORCH = "2.13"
_TRACED_ROWS = 3
# The batch sizes and the lists' fill with which a new model is tried.
_TRIALS = (1, 0.0), (1, 1.0), (2, 0.1), (32, 0.5)


class WholePolicy(nn.Module):
    def __init__(self, bridge: Bridge, interface: Interface, network: nn.Module, choose: Choose) -> None:
        super().__init__()
        self.bridge, self.interface, self.network, self.choose = bridge, interface, network, choose
        self.legal = bridge.spec.plan and LegalActions(bridge.spec.plan)

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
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
        legal = self.legal(padded).expand(count, -1) if self.legal else None
        padded = stages.shifted(spec.codec, padded)
        if bridge.normalizer:
            padded = stages.normalised(bridge.normalizer, padded, spec.flat, len(spec.normalised))
        if spec.flat:
            encoded = stages.flattened(root_of(spec.codec), padded, (count,))
            if spec.state:  # a framework's module may run its critic too, whose result is dropped
                encoded = nn.functional.pad(encoded, (0, sum(root_of(part).size for part in spec.state)))
        else:
            encoded = map_arrays(lambda array: array.float() if array.is_floating_point() else array, padded)

        chosen, state = self.choose(encoded, legal, dict(zip(interface.state, inputs, strict=True)))
        chosen = stages.scaled(bridge.actions.space, chosen, spec.scale_actions, spec.clip_actions)
        ports = interface.action_ports
        actions = zip(ports, arrays_for(ports, stages.fitted(bridge.actions, chosen)), strict=True)
        outputs = [array.reshape(count, *p.shape).to(getattr(torch, p.dtype.name)) for p, array in actions]
        return *outputs, *(state[name] for name in interface.state)


def export(
    bridge: Bridge,
    network: nn.Module,
    choose: Choose,
    first_state: dict[str, np.ndarray],
    folder: str | os.PathLike[str],
) -> None:
    """`network` has all the weights that `choose` uses, on the CPU. A failure writes nothing."""
    require_extra("onnx", "onnxruntime", "onnxscript")
    destination, interface = policy_folder.check_destination(folder), interface_of(bridge, first_state)
    policy_folder.description_of(interface)  # a space that cannot be stored shows before the slow part
    require_finite_weights(network)
    whole, rng = WholePolicy(bridge, interface, network, choose).eval(), np.random.default_rng(0)
    with torch.no_grad(), _without_argument_checks():
        example = random_inputs(interface, _TRACED_ROWS, rng, 0.7)
        whole(*example)  # so that a fault of the network's own shows as itself
        model = _as_onnx(whole, example)
        trials = (random_inputs(interface, count, rng, fill) for count, fill in _TRIALS)
        require_the_same_outputs(whole, model, interface.input_names, trials)
    policy_folder.write(destination, interface, model)


def interface_of(bridge: Bridge, first_state: dict[str, np.ndarray]) -> Interface:
    spec = bridge.spec
    outside, interface = spec.outside, Interface.of(spec, first_state)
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


def random_inputs(
    interface: Interface, count: int, rng: np.random.Generator, fill: float
) -> tuple[Tensor, ...]:
    arrays = []
    for codec, ports in [
        (interface.observations, interface.observation_ports),
        (interface.masks, interface.mask_ports),
    ]:
        padded = codec and stages.random_padded(root_of(codec), (count,), rng, fill)
        for port, array in zip(ports, arrays_for(ports, padded), strict=True):
            is_flags = interface.checks.get(port.name) == "flags"
            arrays.append(np.asarray(rng.random(array.shape) < 0.7 if is_flags else array, port.dtype))
    arrays += [
        first + rng.normal(0, 0.1, (count, *first.shape)).astype(first.dtype)
        for first in interface.state.values()
    ]
    return tuple(map(torch.tensor, arrays))


def _as_onnx(whole: WholePolicy, example: tuple[Tensor, ...]) -> bytes:
    interface = whole.interface
    try:
        batch = torch.export.Dim.DYNAMIC
        with _quietly():
            program = torch.export.export(
                whole, example, dynamic_shapes=(tuple({0: batch} for _ in example),), strict=False
            )
            names: Any = {"input_names": interface.input_names, "output_names": interface.output_names}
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
    for port in [*model.graph.input, *model.graph.output]:
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    for part in [
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.initializer,
    ]:
        del part.metadata_props[:]  # torch's notes hold this machine's paths
    del model.graph.value_info[:]
    return model.SerializeToString()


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
