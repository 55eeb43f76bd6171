"""The flat layout and equality, written the slow and obvious way and sharing no code with the package."""

import numpy as np
from gymnasium.spaces import Dict, Discrete, Graph, MultiDiscrete, Sequence, Text, Tuple

from tests.spaces.catalogue import MAX_LEN, OneOf, sample


def reference_flatten(space, value):
    if isinstance(space, Discrete | MultiDiscrete):
        counts = space.n if isinstance(space, Discrete) else space.nvec
        triples = zip(*map(np.ravel, (value, counts, space.start)), strict=True)
        return [float(v == start + i) for v, n, start in triples for i in range(n)]
    if isinstance(space, Dict):
        return [x for key in sorted(space) for x in reference_flatten(space[key], value[key])]
    if isinstance(space, Tuple):
        return [x for part, v in zip(space, value, strict=True) for x in reference_flatten(part, v)]
    if isinstance(space, Text):
        characters = sorted(space.character_set)
        return slots([[float(c == k) for k in characters] for c in value], space.max_length, len(characters))
    if hasattr(space, "child_space"):
        return listed(space.child_space, value, space.max_len)
    if isinstance(space, Sequence):
        items = unstack(space.feature_space, value) if space.stack else value
        return listed(space.feature_space, items, getattr(space, "max_len", MAX_LEN))
    if isinstance(space, Graph):
        nodes = listed(space.node_space, unstack(space.node_space, value.nodes), MAX_LEN)
        if space.edge_space is None:
            return nodes
        pairs = (
            []
            if value.edges is None
            else zip(unstack(space.edge_space, value.edges), value.edge_links, strict=True)
        )
        rows = [[*reference_flatten(space.edge_space, edge), *link] for edge, link in pairs]
        return slots(rows, MAX_LEN, width(space.edge_space) + 2) + nodes
    if OneOf and isinstance(space, OneOf):
        flat = [float(i == value[0]) for i in range(len(space.spaces))]
        for i, option in enumerate(space.spaces):
            flat += reference_flatten(option, value[1]) if i == value[0] else [0.0] * width(option)
        return flat
    return np.ravel(value).astype(np.float32).tolist()


def width(space):
    return len(reference_flatten(space, sample(space, np.random.default_rng(0))))


def listed(item_space, items, max_len):
    return slots([reference_flatten(item_space, item) for item in items], max_len, width(item_space))


def slots(rows, max_len, row_width):
    unused = max_len - len(rows)
    return (
        [1.0] * len(rows) + [0.0] * unused + [x for row in rows for x in row] + [0.0] * (unused * row_width)
    )


def unstack(space, stacked):
    if isinstance(space, Dict):
        columns = [unstack(part, stacked[key]) for key, part in space.items()]
        return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*(unstack(part, s) for part, s in zip(space, stacked, strict=True)), strict=True))
    return list(stacked)


def assert_same(found, expected, rounded=False):
    """Same containers, shapes, dtypes and bits; if `rounded`, the same after rounding to float32."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key], rounded)
    elif isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b, rounded)
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        expected = np.asarray(expected)
        if rounded:
            expected = expected.astype(np.float32).astype(expected.dtype)
        np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def leaves(tree):
    if isinstance(tree, dict | tuple):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]
    return [tree]
