"""Pads observations of any size for a model that has free axes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.export.folder import Interface
from rl_bridges.export.ports import arrays_for
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.packed.packer import as_padded
from rl_bridges.spaces.ragged import Packed


class AnySizeInputs:
    """Makes the checks of live serving. The model does the rest, and takes off a far Box's origin too."""

    def __init__(self, interface: Interface) -> None:
        assert interface.spec is not None
        self._interface, bridge = interface, Bridge(replace(interface.spec, shift=False))
        self._bridge: Any = bridge.any_size or bridge

    def batches(self, observations: Any, infos: Any) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Gives the numbers of some rows, and their inputs. Rows of different sizes need a run each."""
        bridge = self._bridge
        values = bridge.with_masks(observations, infos)
        packed = bridge.packing.columns(values)
        sizes = np.transpose([np.zeros(len(values), int), *bridge.packing.sizes_of_arrays(packed)])
        if (sizes == sizes[0]).all():
            yield np.arange(len(values)), self._inputs(packed)
            return
        values, groups = list(values), np.unique(sizes, axis=0, return_inverse=True)[1].ravel()
        for rows in (np.flatnonzero(groups == group) for group in range(groups.max() + 1)):
            yield rows, self._inputs(bridge.packing.columns([values[row] for row in rows]))

    def _inputs(self, packed: Packed) -> list[np.ndarray]:
        interface, bridge = self._interface, self._bridge
        padded = as_padded(root_of(bridge.spec.codec), packed.values, packed.count, bridge.packing.free)
        if not interface.masks:
            return arrays_for(interface.observation_ports, padded)
        own = arrays_for(interface.observation_ports, padded[OBSERVATIONS])
        return own + arrays_for(interface.mask_ports, padded[MASKS])
