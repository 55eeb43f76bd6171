"""Turns the env's actions into those that a network would have chosen."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from rl_bridges.bridge.acting.action_map import ActionMap, ChoicesFit, Function, by_box, by_leaf, unscaling
from rl_bridges.bridge.acting.ragged_actions import ItemActions, RaggedActionMap
from rl_bridges.nests import map_arrays, part_at, with_part
from rl_bridges.spaces.codec import Codec, all_bounds
from rl_bridges.spaces.errors import error_listing
from rl_bridges.spaces.ragged import Ragged
from rl_bridges.spaces.tree import compile_space

_LEAST_DEVIATION = 0.01


class NetworkActions:
    """Holds a batch of actions in the network's space. With `is_scaled`, a Box ranges over [-1, 1] there."""

    def __init__(self, actions: ActionMap, given: Sequence[Any], is_scaled: bool) -> None:
        self._count, self._rest, self._is_scaled = len(given), actions, is_scaled
        self._items: list[tuple[ItemActions, Any, np.ndarray]] = []
        if isinstance(actions, RaggedActionMap):
            self._rest = actions.rest
            for part in actions.per_item:
                self._items.append((part, *_of_items(part, [part_at(one, part.route) for one in given])))
                given = [with_part(one, part.route, np.zeros(1, np.float32)) for one in given]
        codec = self._rest.decoder.codec if self._rest.decoder else Codec(self._rest.env_space)
        values = _unfitted(self._rest, codec.pad_batch(given))
        self._values = _applied(unscaling(self._rest.space) if is_scaled else None, values)

    def batch(self, rng: np.random.Generator | None = None, noise: float = 0.0) -> Any:
        """With `rng`, floats get noise: that share of half their range, or else of their deviation."""

        def blurring(is_scaled: bool, box: Any) -> tuple[Space, Function | None]:
            def blur(array: np.ndarray) -> np.ndarray:
                size = array.std(0) + _LEAST_DEVIATION
                if box.is_bounded():
                    size = 1 if is_scaled else (box.high - box.low) / 2
                return (array + noise * size * rng.standard_normal(array.shape)).astype(np.float32)  # type: ignore[union-attr]

            return box, blur if rng and box.dtype.kind == "f" else None

        values = _applied(by_box(self._rest.space, partial(blurring, self._is_scaled)), self._values)
        for part, own, lengths in self._items:
            items = Ragged(_applied(by_box(part.space, partial(blurring, True)), own), lengths)
            values = with_part(values, part.route, part.write(items, (self._count,)))
        return values


def require_members(actions: ActionMap, given: Sequence[Any]) -> None:
    """Lets a number of another dtype pass, as an env would."""
    root = compile_space(actions.env_space)
    for row, action in enumerate(given):
        if mismatches := [one for one in root.faults(action, "", "holds") if one.what != "dtype"]:
            raise error_listing(mismatches, f"actions[{row}]")


def _of_items(part: ItemActions, given: list[Any]) -> tuple[Any, np.ndarray]:
    """Gives the actions of all items, each as that for a list of one, and the number of each row's items."""
    if not part.is_list:
        lengths = np.array(list(map(len, given)))
        values = _unfitted(part.map, np.concatenate(given)[:, None])
    else:
        assert part.map.decoder
        space, lengths = part.map.env_space, np.array([len(part.node.items_of(one)) for one in given])
        bounds = all_bounds(space, part.map.decoder.codec.max_len) | {"": max(int(lengths.max()), 1)}
        padded = Codec(space, bounds).pad_batch(given)
        values = _unfitted(part.map, map_arrays(lambda array: array[padded["mask"] != 0][:, None], padded))[
            "values"
        ]
    return _applied(unscaling(part.space), values), lengths


def _unfitted(actions: ActionMap, padded: Any) -> Any:
    def leaf(space: Any) -> tuple[Space, Function | None]:
        offered, fit = actions.leaf(space)

        def unfit(values: np.ndarray) -> np.ndarray:
            if isinstance(fit, ChoicesFit):  # the filler of an unused slot may lie outside
                values = (values.astype(np.int64) - fit.start).clip(0, fit.counts - 1)
            return values.reshape(len(values), *offered.shape).astype(offered.dtype)  # type: ignore[misc]

        return offered, unfit if fit else None

    return _applied(by_leaf(actions.decoder.space if actions.decoder else actions.env_space, leaf)[1], padded)


def _applied(function: Function | None, values: Any) -> Any:
    return function(values) if function else values
