from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import tree

from rllib_ext.runner.nests import map_nest

State = namedtuple("State", "h c")
H, C = np.array([1.0]), np.array([5.0])


@pytest.mark.parametrize(
    "nest", [H, {}, {"h": H, "c": C}, {"actor": State(H, C), "critic": [C, OrderedDict(h=H, c=3.0)]}]
)
def test_it_maps_as_tree_does(nest):
    other = tree.map_structure(lambda leaf: 10 * leaf, nest)
    assert repr(map_nest(np.subtract, nest, other)) == repr(tree.map_structure(np.subtract, nest, other))


def test_nests_that_differ_are_refused():
    with pytest.raises(ValueError, match="same nested structure"):
        map_nest(np.add, {"h": H}, {"h": H, "c": C})
