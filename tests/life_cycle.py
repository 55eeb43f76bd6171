"""For both frameworks' life-cycle tests: the cases, and what a network must get. Uses none of the product."""

from collections import defaultdict
from functools import partial
from itertools import combinations, product

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Sequence, Tuple

from tests.spaces.oracle import reference_flatten

# Parts of each env's observations that take roles.
SHELVES = {"shelves": Box(200, 300, (3, 2)), "stocked": MultiBinary(3), "picked": Box(-1, 2, (), np.int32)}
CLOCK = Box(1.7e9, 1.7e9 + 9, (), np.float64)  # float32 cannot tell its values apart


def pairs_in(case):
    return set(combinations(case.items(), 2))


def all_pairs(factors, possible):
    """A few cases that between them have each possible pair of two factors' values."""
    candidates = [dict(zip(factors, values, strict=True)) for values in product(*factors.values())]
    candidates = [case for case in candidates if possible(**case)]
    missing, cases = set().union(*map(pairs_in, candidates)), []
    while missing:
        cases.append(max(candidates, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(cases[-1])
    return cases


def name_of(case):
    return "-".join(map(str, case.values()))


def with_boxes(function, space, value, path=()):
    """`value` with `function(path, numbers)` for each Box. A list's items share one path."""
    if isinstance(space, Dict):
        return {key: with_boxes(function, part, value[key], (*path, key)) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(with_boxes(function, part, value[i], (*path, i)) for i, part in enumerate(space))
    if isinstance(space, Sequence):
        return [with_boxes(function, space.feature_space, item, path) for item in value]
    return function(path, np.asarray(value, np.float64)) if isinstance(space, Box) else value


class Reference:
    """Keeps every number that it was shown, and standardises with NumPy's mean and variance of them all."""

    def __init__(self, space, normalize, roles=None, leading_flags=None):
        self.space, self.normalize, self.shown = space, normalize, defaultdict(list)
        self.leading_flags = leading_flags
        roles = roles or {}
        self.exact = [(key,) for key, role in roles.items() if not hasattr(role, "paths")]
        self.flags_by_rows = {
            (path,): role.used for role in roles.values() for path in getattr(role, "paths", ())
        }

    def show(self, observations):
        def note(observation, path, numbers):
            rows = numbers[self._real_rows(observation, path)] if path in self.flags_by_rows else [numbers]
            self.shown[path].extend(rows)

        for observation in observations:
            with_boxes(partial(note, observation), self.space, observation)

    def inputs(self, observations):
        def standardised(observation, path, numbers):
            if path in self.exact:
                return numbers
            shown = np.array(self.shown[path] or [numbers])
            result = np.clip((numbers - shown.mean(0)) / np.sqrt(shown.var(0) + 1e-8), -10, 10)
            if path in self.flags_by_rows:
                result[~self._real_rows(observation, path)] = 0
            return result

        def shifted(observation, path, numbers):
            return numbers - CLOCK.low if path[-1] == "clock" else numbers

        convert = standardised if self.normalize else shifted
        observations = [with_boxes(partial(convert, one), self.space, one) for one in observations]
        leads = (one[self.leading_flags] if self.leading_flags else () for one in observations)
        return [
            [*lead, *reference_flatten(self.space, one)]
            for lead, one in zip(leads, observations, strict=True)
        ]

    def _real_rows(self, observation, path):
        flags = self.flags_by_rows[path]
        return (
            np.ones(len(observation[path[0]]), bool) if flags is None else np.array(observation[flags], bool)
        )

    def running_inputs(self, batches):
        """As in training, where each batch first joins the statistics."""
        inputs = []
        for batch in batches:
            self.show(batch)
            inputs += self.inputs(batch)
        return inputs


def flat_rows(space, batch):
    """A batch that a network got, in either layout, as flat rows."""
    if not isinstance(batch, dict):
        return list(np.asarray(batch))
    first = batch
    while isinstance(first, dict | tuple):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    return [reference_flatten(space, _unpadded(space, batch, (row,))) for row in range(len(first))]


def _unpadded(space, padded, index):
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        parts = {key: _unpadded(space[key], _field(padded, key), index) for key in keys}
        return parts if isinstance(space, Dict) else tuple(parts.values())
    if isinstance(space, Sequence):
        mask = np.asarray(_field(padded, "mask"))[index]
        assert list(mask) == [1] * mask.sum() + [0] * (len(mask) - mask.sum())
        return [
            _unpadded(space.feature_space, _field(padded, "values"), (*index, i)) for i in range(mask.sum())
        ]
    return np.asarray(padded)[index]


def _field(padded, key):
    """Tianshou's side has some keys under other names."""
    if isinstance(padded, tuple):
        return padded[key]
    return next(padded[name] for name in (key, str(key), f"{key}_") if name in padded)


def assert_among(found, expected, at_least):
    found, expected = np.array(found, np.float64), np.array(expected, np.float64)
    assert len(found) >= at_least
    distances = np.abs(found[:, None] - expected[None]).max(2).min(1)
    assert distances.max() < 1e-4
