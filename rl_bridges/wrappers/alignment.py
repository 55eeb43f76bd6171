"""Works out, once, how values of one space become values of another with the same content."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.spaces.compare import diff
from rl_bridges.spaces.errors import Mismatch, SpaceError, brief, brief_list, error_listing, wrong_type
from rl_bridges.spaces.nodes.record import key_mismatch

Axes = Sequence[int] | Mapping[str, Sequence[int]] | None
Shape = tuple[int, ...]


class Alignment(Protocol):
    def __call__(self, value: Any, batch_shape: Shape, /) -> Any:
        """Converts one value, or a batch whose arrays have `batch_shape` in front, into fresh arrays."""


def compile_alignment(source: Space, target: Space, axes: Axes = None) -> Alignment:
    """Raises a SpaceError that lists every part which cannot be aligned exactly."""
    for name, space in (("The env's observation space", source), ("target_space", target)):
        if not isinstance(space, Space):
            raise TypeError(f"{name} must be a gymnasium.Space, not {type(space).__name__}")
    compiler = _Compiler(axes)
    alignment = compiler.compile(source, target, "", "")
    if compiler.faults:
        raise error_listing(compiler.faults)
    if unused := sorted(set(compiler.axes) - set(compiler.box_paths)):
        raise SpaceError(
            f"axes names no Box at {brief_list(unused)}. The paths are {brief_list(compiler.box_paths)}."
        )
    return alignment


class _Compiler:
    def __init__(self, axes: Axes) -> None:
        self.axes = {} if axes is None else axes if isinstance(axes, Mapping) else {"": axes}
        self.faults: list[Mismatch] = []
        self.box_paths: list[str] = []

    def compile(self, source: Any, target: Any, path: str, dotted: str) -> Alignment:
        def part(key: Any) -> Alignment:
            return self.compile(source[key], target[key], f"{path}[{key!r}]", f"{dotted}.{key}".lstrip("."))

        if isinstance(source, spaces.Dict) and isinstance(target, spaces.Dict):
            if mismatch := key_mismatch(target.spaces, source.spaces, path):
                self.faults.append(mismatch)
            return _Dict({key: part(key) for key in target.spaces if key in source.spaces}, path)
        if (
            isinstance(source, spaces.Tuple)
            and isinstance(target, spaces.Tuple)
            and len(source) == len(target)
        ):
            return _Tuple([part(index) for index in range(len(target))], path)
        if isinstance(source, spaces.Box) and isinstance(target, spaces.Box):
            self.box_paths.append(dotted)
            return self._compile_box(source, target, path, dotted)
        differences = diff(target, source)
        needs_cast = any(m.what == "dtype" and not m.path for m in differences)
        self.faults += [
            Mismatch(path + m.path, m.expected, m.found, m.what, m.explanation)
            for m in differences
            if m.what != "dtype" or m.path
        ]
        return _Array(source.shape, None, target, path) if needs_cast else _unchanged

    def _compile_box(self, source: spaces.Box, target: spaces.Box, path: str, dotted: str) -> Alignment:
        given = self.axes.get(dotted)
        order = tuple(given) if given is not None else _axis_order(source.shape, target.shape)
        if sorted(source.shape) != sorted(target.shape):
            problem = "no order of the axes makes one of the other"
        elif order is None:
            example = _order_keeping_ties(source.shape, target.shape)
            problem = (
                "ambiguous, since more than one order of the axes fits. Say which, as for np.transpose: "
                f"axes={ ({dotted: example} if path else example) }, for example"
            )
        elif (
            sorted(order) != list(range(len(source.shape)))
            or source.low.transpose(order).shape != target.shape
        ):
            problem = f"axes {order} does not make one of the other"
        else:
            return self._compile_bounds(source, target, order, path)
        explanation = f"expected shape {target.shape}, found {source.shape}: {problem}"
        self.faults.append(Mismatch(path, str(target.shape), str(source.shape), "shape", explanation))
        return _unchanged

    def _compile_bounds(self, source: spaces.Box, target: spaces.Box, order: Shape, path: str) -> Alignment:
        low, high = source.low.transpose(order), source.high.transpose(order)
        if target.low.dtype.kind == "f":  # bounds round as the values do
            with np.errstate(over="ignore"):
                low, high = low.astype(target.dtype), high.astype(target.dtype)
        too_low, too_high = low < target.low, high > target.high
        if (too_low & np.isfinite(low)).any() or (too_high & np.isfinite(high)).any():
            expected, found = (f"[{box.low.min()}, {box.high.max()}]" for box in (target, source))
            explanation = (
                f"expected bounds within {expected}, found {found}. Rescale or clip the values first."
            )
            self.faults.append(Mismatch(path, expected, found, "bounds", explanation))
        # An infinite bound says nothing about the scale, so the values have to.
        return _Array(source.shape, order, target, path, check_bounds=bool(too_low.any() or too_high.any()))


def _axis_order(source: Shape, target: Shape) -> Shape | None:
    """Returns the one order of axes that turns `source` into `target`, or None.

    Axes of equal size could swap unseen. That is settled only for a square image: two neighbours in both
    shapes are its height and width, and keep their order.
    """
    if sorted(source) != sorted(target):
        return None
    order = _order_keeping_ties(source, target)
    tied = [size for size, count in Counter(source).items() if count > 1 and size > 1]
    if source == target or not tied:
        return order
    if len(tied) > 1 or source.count(tied[0]) > 2:
        return None
    neighbours = all(shape[shape.index(tied[0]) + 1] == tied[0] for shape in (source, target))
    return order if neighbours else None


def _order_keeping_ties(source: Shape, target: Shape) -> Shape:
    order: list[int] = []
    for size in target:
        order.append(next(axis for axis, found in enumerate(source) if found == size and axis not in order))
    return tuple(order)


def _unchanged(value: Any, batch_shape: Shape) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


class _Dict:
    def __init__(self, parts: dict[Any, Alignment], path: str) -> None:
        self.parts, self.path = parts, path

    def __call__(self, value: Any, batch_shape: Shape) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise error_listing([wrong_type(self.path, "dict", value)])
        if mismatch := key_mismatch(self.parts, value, self.path):
            raise error_listing([mismatch])
        return {key: align(value[key], batch_shape) for key, align in self.parts.items()}


class _Tuple:
    def __init__(self, parts: list[Alignment], path: str) -> None:
        self.parts, self.path = parts, path

    def __call__(self, value: Any, batch_shape: Shape) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list | np.ndarray):
            raise error_listing([wrong_type(self.path, "tuple", value)])
        if len(value) != len(self.parts):
            raise error_listing([Mismatch(self.path, str(len(self.parts)), str(len(value)), "length")])
        return tuple(align(item, batch_shape) for align, item in zip(self.parts, value, strict=True))


class _Array:
    def __init__(
        self, shape: Shape, order: Shape | None, target: Any, path: str, check_bounds: bool = False
    ) -> None:
        self.shape, self.order, self.target, self.path = shape, order, target, path
        self.check_bounds = check_bounds

    def __call__(self, value: Any, batch_shape: Shape) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise error_listing([Mismatch(self.path, "numbers", brief(value))])
        if array.shape != batch_shape + self.shape:
            raise error_listing(
                [Mismatch(self.path, str(batch_shape + self.shape), str(array.shape), "shape")]
            )
        if self.order:
            lead = len(batch_shape)
            array = array.transpose(*range(lead), *(lead + axis for axis in self.order))
        result = self._cast(array)
        if self.check_bounds:
            outside = (result < self.target.low) | (result > self.target.high)
            if outside.any():
                bounds = f"[{self.target.low.min()}, {self.target.high.max()}]"
                raise error_listing([Mismatch(self.path, bounds, brief(result[outside][0]), "bounds")])
        return result[()] if isinstance(self.target, spaces.Discrete) else result

    def _cast(self, array: np.ndarray) -> np.ndarray:
        dtype = self.target.dtype
        if array.dtype == dtype:
            return np.array(array, order="C")
        with np.errstate(all="ignore"):
            result = array.astype(dtype, order="C")
            if array.dtype.kind == dtype.kind == "f":  # floats may round, but not overflow
                changed = np.isfinite(array) & ~np.isfinite(result)
            else:
                changed = (result != array) | (result.astype(array.dtype) != array)
        if changed.any():
            raise error_listing(
                [Mismatch(self.path, f"a value that {dtype} holds", brief(array[changed][0]))]
            )
        return result
