"""A NaN or an infinity gets an error with its path, before any weight changes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, OneOf, Sequence
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from tianshou.algorithm import DQN, PPO
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.spec import Spec
from rl_bridges.roles import Ignore, Rows
from rllib_ext import BatchedEnvRunner, use_batching
from tests.defaults.support import SMALL, Scripted, received_by, scripted_envs
from tests.defaults.test_replay import multi_agent, off_policy
from tests.rllib_ext.spaces.support import built, small
from tianshou_ext import BatchedCollector, VectorReplayBuffer, make_algorithm

pytestmark = pytest.mark.usefixtures("local_ray")
OPEN = Box(-np.inf, np.inf, (2,))
WIDE = Box(-np.inf, np.inf, (), np.float64)


def bridge_for(space, flat, normalize=False, roles=None):
    codec = Codec(space, 3, roles=roles)
    return Bridge(Spec(codec, flat, normalize=normalize))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("space", "value", "path"),
    [
        (OPEN, lambda x: [0, x], r"obs: .* at index \[1\]"),
        (Dict(a=Sequence(Dict(b=WIDE))), lambda x: {"a": [{"b": 0}, {"b": x}]}, r"obs\['a'\]\[1\]\['b'\]: "),
        (Dict(c=OneOf([Discrete(2), WIDE])), lambda x: {"c": (1, x)}, r"obs\['c'\]\[1\]: "),
        (
            Graph(OPEN, None),
            lambda x: GraphInstance(np.float32([[0, 0], [x, 0]]), None, None),
            r"obs\['nodes'\]\[1\]: ",
        ),
    ],
)
def test_the_error_has_the_path(space, value, path, bad, flat):
    with pytest.raises(SpaceError, match=path) as caught:
        bridge_for(space, flat).observe([value(1.0), value(bad)])
    assert f"found {bad}" in str(caught.value)


@pytest.mark.parametrize("flat", [False, True])
def test_a_normalised_infinity_is_ten_and_a_refused_batch_leaves_the_statistics(flat):
    bridge = bridge_for(OPEN, flat, normalize=True)
    assert bridge.observe([[np.inf, -np.inf], [0, 0]], True)[0].tolist() == [10, -10]
    before = copy.deepcopy(bridge.normalizer.get_state())
    with pytest.raises(SpaceError, match="found nan"):
        bridge.observe([[5, np.nan]], True)
    np.testing.assert_equal(bridge.normalizer.get_state(), before)


def test_a_number_that_float32_cannot_hold_is_refused():
    with pytest.raises(SpaceError, match=r"found 1e\+300"):
        bridge_for(WIDE, False, normalize=True).observe([1e300])


@pytest.mark.parametrize("flat", [False, True])
def test_what_no_network_reads_may_hold_anything(flat):
    space = Dict(log=OPEN, rows=OPEN, used=MultiBinary(2))
    bridge = bridge_for(space, flat, roles={"log": Ignore(), "items": Rows("rows", used="used")})
    value = {"log": [np.nan, 3], "rows": [4, np.inf], "used": [1, 0]}
    found = bridge.observe([value])
    assert (found if flat else np.concatenate(list(found.values()), 1)).tolist() == [[0, 3, 4, 0, 1, 0]]
    np.testing.assert_equal(bridge.decode(bridge.encode_one(value))["rows"], [4, 0])
    with pytest.raises(SpaceError, match=r"obs\['rows'\]: .* inf at index \[1\]"):
        bridge.observe([value | {"used": [1, 1]}])


def faulty(kind, value, step=30):
    left = [value]

    def once(now):
        return left.pop() if now == step and left else 1.0

    return {"pay": once} if kind == "reward" else {"observe": lambda now: np.float32([0, once(now)])}


FAULTS = [("obs", np.inf), ("obs", np.nan), ("reward", np.inf), ("reward", np.nan)]
RLLIB = {
    "DQN": lambda fault: use_batching(off_policy(**fault)),
    "DQN, use_spaces": lambda fault: rllib_ext.use_spaces(off_policy(**fault)),
    "PPO, remote": lambda fault: use_batching(small(env=Scripted, **fault).env_runners(num_env_runners=1)),
    "PPO, filtered": lambda fault: use_batching(
        small(env=Scripted, **fault).env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    ),
    "multi-agent": lambda fault: rllib_ext.use_spaces(multi_agent(off_policy(**fault))),
}


def weights_of(algorithm):
    return copy.deepcopy(algorithm.learner_group.get_weights())


@pytest.mark.parametrize(
    ("name", "kind", "value"),
    [(name, *fault) for name in RLLIB for fault in (FAULTS[1:2] if "remote" in name else FAULTS)],
)
def test_rllib_stops_before_the_update_and_can_go_on(name, kind, value):
    with built(RLLIB[name](faulty(kind, value))) as algorithm:
        with pytest.raises(SpaceError, match=f"{kind}.*expected a finite float32 number, found {value}"):
            for _ in range(5):
                before = weights_of(algorithm)
                algorithm.train()
        np.testing.assert_equal(weights_of(algorithm), before)
        for _ in range(4):
            algorithm.train()
        after = next(iter(weights_of(algorithm).values()))
    assert all(np.isfinite(weight).all() for weight in after.values())
    assert any((after[key] != weight).any() for key, weight in next(iter(before.values())).items())


def test_rllib_takes_an_infinity_that_is_normalised():
    config = rllib_ext.use_spaces(small(env=Scripted, **faulty("obs", np.inf, 2)), normalize=True)
    assert BatchedEnvRunner(config=config).sample(num_timesteps=3)[0].get_observations(2)[1] == 10


class Cleans(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.set_observations(
                at_indices=-1, new_data=np.nan_to_num(episode.get_observations(-1), posinf=np.inf)
            )
        return batch


def test_a_connector_of_ones_own_may_clean_the_observations():
    def sample(value):
        config = small(DQNConfig(), Scripted, **faulty("obs", value, 2))
        config.env_runners(env_to_module_connector=lambda *_: Cleans())
        return BatchedEnvRunner(config=config).sample(num_timesteps=3, random_actions=True)

    assert sample(np.nan)[0].get_observations(2).tolist() == [0, 0]
    with pytest.raises(SpaceError, match="found inf"):
        sample(np.inf)


@pytest.mark.parametrize("use", [use_batching, rllib_ext.use_spaces])
def test_the_largest_float_as_a_bound_sends_the_env_numbers(use):
    top = np.finfo(np.float32).max
    with built(use(small(env=Scripted, actions=Box(-top, top, (2,))))) as algorithm:
        algorithm.train()
        assert 0 < np.abs(received_by(algorithm)).max() < 10


def test_a_choice_outside_a_space_with_a_start_never_reaches_the_env():
    with pytest.raises(SpaceError, match=r"action: expected bounds \[5, 6\].*use_spaces"):
        BatchedEnvRunner(config=small(env=Scripted, actions=Discrete(2, start=5))).sample(num_timesteps=1)


def test_a_loss_that_overflows_changes_no_weight():
    with built(use_batching(off_policy(pay=lambda _: 3e38).training(td_error_loss_fn="mse"))) as algorithm:
        before = weights_of(algorithm)
        with pytest.raises(FloatingPointError, match="loss is inf"):
            for _ in range(4):
                algorithm.train()
        np.testing.assert_equal(weights_of(algorithm), before)
    envs = scripted_envs({"pay": lambda _: 1e30})
    dqn = make_algorithm(DQN, envs, **SMALL)
    collector, before = BatchedCollector(dqn, envs), copy.deepcopy(list(dqn.parameters()))
    collector.collect(n_step=8, reset_before_collect=True)
    with policy_within_training_step(dqn.policy), pytest.raises(FloatingPointError, match="loss is inf"):
        dqn.update(collector.buffer, 8)
    assert all(map(torch.equal, before, dqn.parameters()))


@pytest.mark.parametrize(("kind", "value"), FAULTS)
@pytest.mark.parametrize("cls", [DQN, PPO])
@pytest.mark.parametrize("way", ["Collector", "BatchedCollector", "without use_spaces"])
def test_tianshou_stores_none_of_it_and_can_go_on(way, cls, kind, value):
    envs = scripted_envs(faulty(kind, value, 3))
    algorithm = make_algorithm(cls, envs, **SMALL)
    if way == "without use_spaces":
        envs = DummyVectorEnv([partial(Scripted, faulty(kind, value, 3))] * 2)
    collector = (Collector if way == "Collector" else BatchedCollector)(
        algorithm, envs, VectorReplayBuffer(40, 2)
    )
    with pytest.raises(SpaceError, match=f"{kind}: expected a finite float32 number, found {value}"):
        collector.collect(n_step=20, reset_before_collect=True)
    assert len(collector.buffer) == 4
    collector.collect(n_step=10, reset_before_collect=way == "Collector")
    assert not collector.buffer.hasnull()


@pytest.mark.parametrize(("field", "counts"), [("obs", True), ("rew", True), ("info", False)])
def test_hasnull_finds_an_infinity_in_what_is_learnt_from(field, counts):
    step = Batch(obs=[[0.0]], obs_next=[[0.0]], act=[0], rew=[0.0], terminated=[False], truncated=[False])
    step.info = Batch(best=[0.0])
    buffer = VectorReplayBuffer(64, 1)
    buffer.add(step)
    assert not buffer.hasnull()
    (step.info.best if field == "info" else step[field])[0] = np.inf
    buffer.add(step)
    assert buffer.hasnull() == counts
