"""Takes raw observations to the packed layout, with every check that needs their columns."""

from typing import Any

import numpy as np

from rl_bridges.bridge.free_sizes import FreeSizes
from rl_bridges.bridge.observing.finite import float_arrays, require_finite_packed
from rl_bridges.bridge.observing.places import all_places
from rl_bridges.bridge.spec import Spec
from rl_bridges.roles import ends_of
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import plan_of, root_of, row_format_of, stored_parts_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.base import Column
from rl_bridges.spaces.nodes.views import COLUMNS, ENTRIES
from rl_bridges.spaces.packed.packer import Packer
from rl_bridges.spaces.packed.parts import all_rows, stored_at
from rl_bridges.spaces.packed.rows import as_array
from rl_bridges.spaces.plan import Network
from rl_bridges.spaces.ragged import Packed


class PackedObservations:
    def __init__(self, spec: Spec, free: FreeSizes | None = None) -> None:
        """With `free`, it takes the sizes that a trained policy can be served with."""
        self.spec, self.is_any_size, codec = spec, free is not None, spec.codec
        root, whole = root_of(codec), plan_of(codec)
        masks = [mask.place for mask in spec.plan.masks] if spec.plan else []
        self._packer = Packer(
            root, stored_parts_of(codec), [one.node for one in masks], free.nodes if free else ()
        )
        self.free = free.axes if free else {}
        self._checked = self._packer.root if free else root
        clipped = [one.keys for one in spec.normalised]
        self._floats = float_arrays(codec), clipped, [one.keys for one in masks], bool(spec.sources)
        self._keys = {place.node: place.keys for place in all_places(root)}
        self._matrices = [p for _, p in whole.fields() if p.network in (Network.EDGES, Network.MATRIX)]

    def columns(self, values: Column) -> Packed:
        if self.spec.validate:
            validate_column(self._checked, values)
        packed = self._packer(values)
        self._check_sizes(packed)
        require_finite_packed(packed, *self._floats)
        if self.spec.plan:
            packed.rest = self.spec.packed_plan.stored(packed, self.is_any_size)
        return packed

    def rows(self, values: Column) -> np.ndarray:
        return as_array([row_format_of(self.spec.codec).write(self.columns(values))], (len(values),))

    def with_states(self, rows: np.ndarray, states: Any) -> np.ndarray:
        """Appends a column for each part of a critic's state. What is None stays blank."""
        codec, columns = self.spec.for_critic.codec, np.zeros((len(rows), len(self.spec.state)), object)
        parts = root_of(codec).fields[1].fields  # type: ignore[attr-defined]
        for (number, node), column in zip(parts.items(), states or (), strict=False):
            if known := [row for row, value in enumerate(column) if value is not None]:
                packed = Packer(node, stored_parts_of(codec))([column[row] for row in known])
                require_finite_packed(packed, float_arrays(self.spec.state[number]), (), (), False)
                columns[known, number] = row_format_of(codec, node).write(packed)
        return np.concatenate([rows, columns], 1)

    def sizes_of_arrays(self, packed: Packed) -> list[np.ndarray]:
        """Gives each observation's number of rows, for every array that may have any."""
        arrays = (node for node in self.free if isinstance(node, ArrayNode))
        found = (packed.find(self._keys[node], into_rows=False).values for node in arrays)
        return [array.lengths for array in found if array is not None]

    def _check_sizes(self, packed: Packed) -> None:
        """The arrays of Rows and their adjacency matrices must agree, and a list must fit its matrices."""
        for rows in plan_of(self.spec.codec).rows if self.is_any_size else ():
            located = (*rows.node.arrays, *filter(None, [rows.node.used]))
            found = {".".join(map(str, route)): stored_at(packed.values, route) for route, _ in located}
            lengths = {path: array.lengths for path, array in found.items() if array is not None}
            first = all_rows(packed.values, rows.node).lengths
            is_empty = (first == 0) & (rows.network is not Network.LINKS)
            if (wrong := np.any([own != first for own in lengths.values()], 0) | is_empty).any():
                counts = {path: int(own[wrong.argmax()]) for path, own in lengths.items()}
                raise SpaceError(
                    f"The arrays of {rows.path!r} must have one length of at least 1, found {counts}."
                )
        for matrix in self._matrices:
            stored = packed.find(self._keys[matrix.node], into_rows=False).values
            if matrix.network is Network.EDGES:
                sides = {"rows": stored.sides}
            else:
                sides = {
                    "rows": stored[ENTRIES].lengths // stored[COLUMNS].clip(1),
                    "columns": stored[COLUMNS],
                }
            for (name,), (word, side) in zip(ends_of(matrix.role), sides.items(), strict=False):
                items: Any = plan_of(self.spec.codec).target_of(name)
                if items.role:
                    wrong = (lengths := all_rows(packed.values, items.node).lengths) != side
                else:
                    lengths = packed.find(self._keys[items.node], into_rows=False).values.lengths
                    wrong = lengths > side
                if wrong.any():
                    raise SpaceError(
                        f"{items.path!r} has {lengths[wrong][0]} items, but its adjacency matrix "
                        f"{matrix.path!r} has {side[wrong][0]} {word}."
                    )
