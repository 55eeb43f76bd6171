"""A spec comes back from JSON and from a pickle, and its bridge then converts alike."""

import json
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rl_bridges import SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.masking.sources import Probe
from rl_bridges.bridge.settings import Settings
from rl_bridges.export.spec_json import spec_from_json, spec_to_json
from rl_bridges.roles import Rows
from rl_bridges.spaces.compare import diff_but_key_order
from tests.masked import CASES, Strict, keywords_for, situations
from tests.spaces.oracle import assert_same


def through_json(spec):
    return spec_from_json(json.loads(json.dumps(spec_to_json(spec))))


@pytest.mark.parametrize("copied", [through_json, lambda spec: pickle.loads(pickle.dumps(spec))])
@pytest.mark.parametrize("source", ["obs", "info"])
@pytest.mark.parametrize("case", CASES)
def test_a_copy_gives_the_same_inputs_and_legal_actions(case, source, copied):
    env, (observations, infos, _) = Strict({"case": case, "source": source}), situations(case, 6, source)
    settings = Settings(normalize=True, encoder_kwargs={"hidden_sizes": [8]}, **keywords_for(case, source))
    spec = spec_for(
        settings, Agent(env.observation_space, env.action_space, Probe(lambda: infos[0], lambda _: None))
    )
    twin = copied(spec)
    own, other = (Bridge(one).observe(observations, update=True, infos=infos) for one in (spec, twin))
    assert_same(other, own)
    assert_same(twin.plan.legal(other), spec.plan.legal(own))
    assert diff_but_key_order(twin.actions.space, spec.actions.space) == []
    assert (twin.encoder, twin.encoder_kwargs) == ("ordered", {"hidden_sizes": [8]})


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_rows_far_from_zero_are_shifted_before_they_are_normalised(layout):
    space, stamps = (
        Dict(stamps=Box(10**12, 10**12 + 9, (2, 1), np.uint64)),
        np.uint64([[10**12 + 1], [10**12 + 3]]),
    )
    settings = Settings(layout=layout, normalize=True, roles={"events": Rows("stamps")})
    bridge = Bridge(through_json(spec_for(settings, Agent(space, Discrete(2)))))
    inputs = bridge.observe([{"stamps": stamps}], update=True)
    np.testing.assert_allclose(np.ravel(inputs if layout == "flat" else inputs["stamps"]), [-1, 1], rtol=1e-6)
    with pytest.raises(SpaceError, match="stamps"):
        bridge.observe([{"stamps": stamps - 2}])
