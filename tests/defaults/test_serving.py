"""Every way of serving gives a legal, finite action or an error."""

import itertools
import pickle

import numpy as np
import pytest
import tianshou.env
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.data import Batch, Collector

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, SpaceError
from rl_bridges.roles import Ignore, Rows
from tests.defaults.support import SMALL, Scripted, received_in, scripted_envs
from tests.export.support import shaken, tianshou_actions
from tests.rllib_ext.spaces.support import built, small
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, make_algorithm


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
def test_a_dict_of_a_box_and_a_choice_plays_greedily(collector_class):
    envs = scripted_envs({"actions": Dict(push=Box(3, 5, (2,)), gear=Discrete(3))})
    policy = make_algorithm(PPO, envs, policy_kwargs={"deterministic_eval": True}, **SMALL).policy
    collector_class(policy, envs).collect(n_step=8, reset_before_collect=True)
    result = policy(Batch(obs=envs.bridge.observe([[0, 0]]), info={}))
    (served,) = envs.bridge.act(policy.map_action(result.act))
    np.testing.assert_equal(received_in(envs), [served] * 8)


@pytest.mark.parametrize("wrapper", [tianshou.env.VectorEnvNormObs, tianshou_ext.VectorEnvNormObs])
def test_statistics_beneath_use_spaces_are_never_left_behind(wrapper, tmp_path):
    def pool(**options):
        return EnvPoolVectorEnv.make("CartPole-v1", 1, seed=0, **options)

    envs = tianshou_ext.use_spaces(wrapper(pool()))
    policy, bridge = pickle.loads(pickle.dumps((make_algorithm(PPO, envs, **SMALL).policy, envs.bridge)))
    BatchedCollector(policy, tianshou_ext.use_spaces(wrapper(pool()), like=bridge)).collect(
        n_step=4, reset_before_collect=True
    )
    for serve in (
        lambda: tianshou_ext.export_policy(policy, tmp_path / "policy"),
        lambda: tianshou_ext.export_policy(policy, tmp_path / "policy", envs=bridge),
        lambda: tianshou_ext.record_video(policy, tmp_path / "play.gif", pool(render_mode="rgb_array")),
        lambda: bridge.observe([[0, 0, 0, 0]]),
    ):
        with pytest.raises(ValueError, match="VectorEnvNormObs"):
            serve()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seen_by", ["make_algorithm", "the collector"])
def test_nor_are_those_around_it(seen_by, tmp_path):
    outer = tianshou.env.VectorEnvNormObs(envs := scripted_envs({}))
    ppo = make_algorithm(PPO, outer if seen_by == "make_algorithm" else envs, **SMALL)
    (BatchedCollector if seen_by == "the collector" else Collector)(ppo, outer)
    with pytest.raises(ValueError, match="VectorEnvNormObs"):
        tianshou_ext.export_policy(ppo, tmp_path)


OPEN = Box(-np.inf, np.inf, (2,))
FIELDS = Dict(
    x=OPEN,
    log=OPEN,
    rows=OPEN,
    used=MultiBinary(2),
    count=Box(0, 2**64 - 1, (), np.uint64),
    action_mask=MultiBinary(4),
)
ROLES = {"log": Ignore(), "items": Rows("rows", used="used")}
USUAL = {"x": [0, 1], "log": [0, 0], "rows": [1, 2], "used": [1, 0], "count": 3, "action_mask": [0, 1, 1, 1]}


@pytest.fixture(scope="module", params=[(False, "flat"), (True, "padded")], ids=["raw", "normalised"])
def ways_of_serving(request, local_ray, tmp_path_factory):
    """By framework, the live policy and its export; and whether they normalise."""
    folder, (normalize, layout) = tmp_path_factory.mktemp("served"), request.param
    keywords = {"roles": ROLES, "normalize": normalize, "layout": layout}
    config = {"observations": FIELDS, "actions": Discrete(4), "observe": lambda step: USUAL | {"count": step}}
    with built(rllib_ext.use_spaces(small(env=Scripted, **config), **keywords)) as algorithm:
        algorithm.train()
        checkpoint = algorithm.save_to_path(str(folder / "checkpoint"))
    rllib_ext.export_policy(checkpoint, folder / "rllib")
    (envs := scripted_envs(config, **keywords)).reset()
    policy = shaken(make_algorithm(PPO, envs, **SMALL).policy)
    tianshou_ext.export_policy(policy, folder / "tianshou")
    pairs = [
        (rllib_ext.load_policy(checkpoint), ExportedPolicy(folder / "rllib")),
        (lambda obs: tianshou_actions(policy, envs.bridge, [obs])[0], ExportedPolicy(folder / "tianshou")),
    ]
    return pairs, normalize


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        ({"x": [0, np.nan]}, "always"),
        ({"rows": [np.nan, 0]}, "always"),
        ({"x": [np.inf, 0]}, "raw"),
        ({"rows": [-np.inf, 0]}, "raw"),
        ({"log": [np.nan, np.inf]}, "never"),
        ({"rows": [1, np.nan]}, "never"),
        ({"x": [1e11, -1e11]}, "never"),
        ({"x": [-1e11, 1e11], "action_mask": [0, 0, 0, 1]}, "never"),
        *(({"count": np.uint64(count)}, "never") for count in (2**63 - 1, 2**63, 2**64 - 1)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which the flat layout rounds")
def test_every_way_of_serving_answers_alike(ways_of_serving, change, is_refused):
    (pairs, is_normalised), obs = ways_of_serving, USUAL | change
    for live, exported in pairs:
        if is_refused == "always" or (is_refused == "raw" and not is_normalised):
            for policy in (live, exported):
                with pytest.raises(
                    SpaceError, match=f"{next(iter(change))}.*expected a finite float32 number"
                ):
                    policy(obs)
        else:
            assert obs["action_mask"][action := live(obs)] and exported(obs) == action


def test_an_input_that_overflows_the_network_gets_no_illegal_or_infinite_action(tmp_path):
    config = {"observations": Dict(x=Box(-1, 1, (2,)), action_mask=MultiBinary(3))}  # so x enters as it is
    config["actions"] = Tuple([Discrete(3), OPEN])
    config["observe"] = lambda _: {"x": [0, 0], "action_mask": [1, 1, 1]}
    for actions in (config["actions"], Discrete(3)):
        envs = scripted_envs(config | {"actions": actions})
        policy = shaken(make_algorithm(PPO, envs, **SMALL).policy, 1e3)
        tianshou_ext.export_policy(policy, tmp_path)
        obs = {"x": [3e38, -3e38], "action_mask": [0, 0, 1]}
        if isinstance(actions, Discrete):
            assert ExportedPolicy(tmp_path)(obs) == 2
        else:
            with pytest.raises(SpaceError, match="action: expected a finite"):
                ExportedPolicy(tmp_path)(obs)


@pytest.mark.usefixtures("local_ray")
def test_weights_that_hold_a_nan_are_neither_served_nor_exported(tmp_path):
    with built(rllib_ext.use_spaces(small(env=Scripted))) as algorithm:
        next(algorithm.learner_group._learner.module["default_policy"].pi.parameters()).data[0] = np.nan
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    policy = make_algorithm(DQN, scripted_envs({}), **SMALL).policy
    next(policy.parameters()).data[0] = np.inf
    for serve in (
        lambda: rllib_ext.load_policy(checkpoint),
        lambda: rllib_ext.export_policy(checkpoint, tmp_path / "policy"),
        lambda: tianshou_ext.export_policy(policy, tmp_path / "policy"),
    ):
        with pytest.raises(ValueError, match=r"weight \S+ holds NaN or infinity"):
            serve()
    assert not (tmp_path / "policy").exists()


class Moody(torch.nn.Module):
    """Prefers action 0 by `gap`, except that `lift()` goes to action 1 for a fifth of the observations."""

    def __init__(self, gap, lift):
        super().__init__()
        self.layer, self.lift = torch.nn.Linear(2, 2), lift
        self.layer.weight.data.zero_(), self.layer.bias.data.copy_(torch.tensor([1, 1 - gap]))

    def forward(self, obs, state=None, info=None):
        return self.layer(obs) + (obs[:, :1] > 0.8) * torch.tensor([0.0, 1.0]) * self.lift(), state


def test_only_near_ties_may_differ_in_an_export(tmp_path):
    def export(gap, lift):
        policy = DiscreteActorPolicy(actor=Moody(gap, lift), action_space=scripted_envs({}).action_space[0])
        tianshou_ext.export_policy(policy, tmp_path)

    with pytest.raises(
        RuntimeError, match=r"for \d+ of 37 random observations, where no near tie explains it"
    ):
        export(0.01, lambda: 0.02 * torch.compiler.is_compiling())
    signs = itertools.cycle([1.0, -1.0])
    with pytest.raises(RuntimeError, match="draws random numbers"):
        export(0.01, lambda: next(signs))
    assert not list(tmp_path.iterdir())
    export(5e-7, lambda: 1e-6 * torch.compiler.is_compiling())
    assert ExportedPolicy(tmp_path).batch([[0, 0], [1, 0]]) == [0, 1]
