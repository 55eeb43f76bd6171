"""The spaces that parametrise the tests, and a generator of random ones. Needs no Ray."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from rl_bridges import BoundedSequence

OneOf = getattr(gym.spaces, "OneOf", None)  # Gymnasium 1.0
HAS_WIDE_GRAPHS = tuple(map(int, gym.__version__.split(".")[:2])) >= (1, 4)
MAX_LEN = 4

ENTITY = Dict(pos=Box(-1, 1, (2,)), hp=Box(0, 1, ()), kind=Discrete(4))

FIXED = {
    "box": Box(-2, 3, (2, 3)),
    "scalar box": Box(1, 2, ()),
    "float64 box": Box(-1, 1, (2,), np.float64),
    "int box": Box(-5, 9, (3,), np.int16),
    "bool box": Box(0, 1, (2,), bool),
    "image": Box(0, 255, (5, 6, 3), np.uint8),
    "discrete": Discrete(4),
    "discrete from -2": Discrete(5, start=-2),
    "multi discrete": MultiDiscrete([2, 5, 3]),
    "2-d multi discrete from start": MultiDiscrete([[2, 3], [4, 1]], start=[[5, -1], [0, 7]]),
    "multi binary": MultiBinary(3),
    "2-d multi binary": MultiBinary([2, 2]),
    "unsorted dict": Dict([("b", Discrete(2)), ("a", Dict(x=Box(0, 1, ()), y=MultiBinary(2)))]),
    "tuple": Tuple([Box(0, 1, (2,)), Tuple([Discrete(3), Box(0, 1, (1,))])]),
}
RAGGED = {
    "sequence": Sequence(Discrete(5, start=3)),
    "stacked boxes": Sequence(Box(1, 2, (2,)), stack=True),
    "stacked dicts": Sequence(ENTITY, stack=True),
    "stacked tuples": BoundedSequence(Tuple([Discrete(3), Discrete(4)]), 2, stack=True),
    "entities": Dict(me=Box(-1, 1, (3,)), others=BoundedSequence(ENTITY, 6)),
    "lists in lists": Sequence(Dict(members=Sequence(Sequence(Box(-3, -1, ()))), score=Discrete(3))),
    "list in tuple": Tuple([Discrete(2), Sequence(MultiDiscrete([2, 3], start=[1, 1]))]),
    "images in list": Sequence(Box(0, 255, (3, 4, 5), np.uint8)),
    "text": Text(6, min_length=0, charset="zab é"),
    "texts in list": Sequence(Text(3)),
    "graph": Graph(Box(0, 1, (2,)), Discrete(3)),
    "graph without edges": Graph(Discrete(3), None),
    "graphs in list": Sequence(Graph(Discrete(3), Box(0, 1, (1,)))),
}
if OneOf:
    RAGGED["one of"] = OneOf([Discrete(3, start=1), Box(1, 2, (2,)), Sequence(Discrete(2))])
    RAGGED["one of in list"] = Sequence(OneOf([Box(1, 2, ()), Text(2)]))
if HAS_WIDE_GRAPHS:
    RAGGED["wide graph"] = Graph(ENTITY, Tuple([MultiBinary(2), Sequence(Discrete(2))]))
SPACES = FIXED | RAGGED


def random_space(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        leaves = [*FIXED.values(), RAGGED["text"], RAGGED["graph"], RAGGED["graph without edges"]]
        return leaves[rng.integers(len(leaves))]
    parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    kinds = [
        lambda: Dict(list(zip(rng.permutation(list("abc")).tolist(), parts, strict=False))),
        lambda: Tuple(parts),
        lambda: Sequence(parts[0]),
        lambda: Sequence(parts[0], stack=True),
        lambda: BoundedSequence(parts[0], int(rng.integers(1, 4))),
        lambda: OneOf(parts) if OneOf else Tuple(parts),
    ]
    return kinds[rng.integers(len(kinds))]()


def sample(space, rng):
    """A value within MAX_LEN, with empty lists as likely as any others."""
    if isinstance(space, Dict):
        return {key: sample(part, rng) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng) for part in space)
    if OneOf and isinstance(space, OneOf):
        index = rng.integers(len(space.spaces))
        return index, sample(space.spaces[index], rng)
    if isinstance(space, Graph):
        count, edge_count = rng.integers(MAX_LEN + 1, size=2)
        nodes = stack(space.node_space, [sample(space.node_space, rng) for _ in range(count)])
        if space.edge_space is None or not count or not edge_count:
            return gym.spaces.GraphInstance(nodes, None, None)
        edges = stack(space.edge_space, [sample(space.edge_space, rng) for _ in range(edge_count)])
        return gym.spaces.GraphInstance(
            nodes, edges, rng.integers(count, size=(edge_count, 2), dtype=np.int32)
        )
    if hasattr(space, "child_space"):
        return [sample(space.child_space, rng) for _ in range(rng.integers(space.max_len + 1))]
    if isinstance(space, Sequence):
        count = rng.integers(getattr(space, "max_len", MAX_LEN) + 1)
        items = tuple(sample(space.feature_space, rng) for _ in range(count))
        return stack(space.feature_space, items) if space.stack else items
    if isinstance(space, Text):
        length = rng.integers(space.min_length, space.max_length + 1)
        return "".join(rng.choice(sorted(space.character_set), length))
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def stack(space, items):
    if isinstance(space, Dict):
        return {key: stack(part, [item[key] for item in items]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(stack(part, [item[i] for item in items]) for i, part in enumerate(space))
    if space.shape is None:
        return tuple(items)
    return np.array(items, space.dtype).reshape(len(items), *space.shape)
