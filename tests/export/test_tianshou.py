"""An exported policy acts as the one that it came from."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from tianshou.algorithm import DDPG, DQN, PPO, SAC
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.data import Batch
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net, Recurrent
from tianshou.utils.net.discrete import DiscreteActor

from benchmarks.choosing_tasks import TASKS
from rl_bridges import ExportedPolicy
from rl_bridges.roles import Adjacency, Ignore, Image, IndexOf, Rows, Tokens
from tests.export.actions import assert_same_actions, assert_scores_alike, assert_serves
from tests.export.support import SMALL, samples, served, shaken, tianshou_actions
from tests.masked import CASES, is_allowed, keywords_for, situations, strict_env
from tests.spaces.catalogue import FIXED, MAX_LEN, RAGGED, SPACES
from tests.spaces.envs import Sampled
from tianshou_ext import (
    BatchedCollector,
    EnvPoolVectorEnv,
    SpaceNet,
    VectorEnvNormObs,
    export_policy,
    make_algorithm,
    use_spaces,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

NUMBERS = Box(-np.inf, np.inf, (3,))


def envs_for(observations, actions, **keywords):
    envs = DummyVectorEnv([lambda: Sampled({"observations": observations, "actions": actions})] * 2)
    envs.seed(0)
    return use_spaces(envs, **{"max_len": MAX_LEN, "action_roles": {}} | keywords)


def prepared(envs, cls=PPO, encoder="ordered"):
    torch.manual_seed(0)
    algorithm = make_algorithm(cls, envs, encoder=encoder, encoder_kwargs=SMALL)
    BatchedCollector(algorithm, envs).collect(n_step=4 * len(envs), reset_before_collect=True)  # statistics
    shaken(algorithm.policy)
    return algorithm


def check(algorithm, envs, observations, folder, infos=None, with_critic=False):
    live = served(algorithm)
    if not with_critic:  # which is one more encoder of the same kind
        del live.networks.critics[:]
    export_policy(algorithm if with_critic else algorithm.policy, folder)
    expected = tianshou_actions(algorithm.policy, envs.bridge, observations, infos)
    assert len(set(map(repr, expected))) > 1
    assert_serves(ExportedPolicy(folder), observations, expected, infos)
    assert_serves(live, observations, expected, infos)
    assert_scores_alike(ExportedPolicy(folder), live, envs.bridge.actions.env_space, observations, infos)
    return expected


def test_a_torch_that_is_too_old_is_named(tmp_path, monkeypatch):
    if torch.__version__ >= "2.5":  # `make test-matrix` has the real one
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
        monkeypatch.delattr(torch.export.Dim, "DYNAMIC")
    with pytest.raises(RuntimeError, match=r"Torch 2\.4\.\S+ cannot export .* Upgrade to torch 2\.13"):
        export_policy(prepared(envs_for(NUMBERS, NUMBERS)), tmp_path / "policy")
    assert not (tmp_path / "policy").exists()


@pytest.mark.parametrize(
    ("names", "layout", "encoder"),
    [
        (list(FIXED), "flat", "ordered"),
        (list(FIXED), "padded", "set"),
        *((list(RAGGED)[i::4], "flat", "ordered") for i in range(4)),
        (list(RAGGED)[1::3], "padded", "ordered"),
        (["entities", "sequence"], "flat", "attention"),
        (["lists in lists"], "padded", "attention"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_every_kind_of_observation(names, layout, encoder, tmp_path):
    space = Dict({name: SPACES[name] for name in names})
    envs = envs_for(space, NUMBERS, layout=layout, normalize=True)
    check(prepared(envs, encoder=encoder), envs, samples(space, 12), tmp_path)


@pytest.mark.parametrize("name", ["discrete from -2", "scalar box", "image", "sequence", "tuple"])
def test_a_space_that_is_no_dict(name, tmp_path):
    envs = envs_for(SPACES[name], NUMBERS)
    check(prepared(envs), envs, samples(SPACES[name], 8), tmp_path, with_critic=True)


def test_networks_whose_weights_lie_within_another_layers(tmp_path):
    space = Dict(board=Box(0, 30, (5, 6, 2)), clock=Discrete(4100), nothing=Box(0, 1, (0,)))
    envs = envs_for(space, NUMBERS)
    check(prepared(envs), envs, samples(space, 8), tmp_path)


def test_every_role_and_wide_numbers(tmp_path):
    space = Dict(
        cities=Box(0, 1000, (4, 2)),
        open=MultiBinary(4),
        roads=Box(0, 1, (4, 4), np.int8),
        at=Discrete(5, start=-1),
        route=Box(-1, 3, (9,), np.int32),
        word=Box(0, 9, (5,), np.uint8),
        plan=Box(0, 5, (6, 6)),
        noise=NUMBERS,
        code=Discrete(5000),
        year=Box(2000, 2030, (1,)),
    )
    roles = {"towns": Rows("cities", used="open"), "roads": Adjacency("towns"), "at": IndexOf("towns")}
    roles |= {"route": IndexOf("towns"), "word": Tokens(), "plan": Image(), "noise": Ignore()}
    envs = envs_for(space, NUMBERS, roles=roles)
    check(prepared(envs), envs, samples(space, 12), tmp_path)


@pytest.mark.parametrize("catalogue", [FIXED, RAGGED], ids=["fixed", "ragged"])
def test_every_kind_of_action(catalogue, tmp_path):
    actions = Dict({name: space for name, space in catalogue.items() if "graph" not in name})
    envs = envs_for(NUMBERS, actions, **{"action_max_len": 2} if catalogue is RAGGED else {})
    algorithm, observations = prepared(envs), samples(NUMBERS, 12)
    check(algorithm, envs, observations, tmp_path)
    assert all(map(actions.contains, ExportedPolicy(tmp_path).batch(observations)))


@pytest.mark.parametrize("name", CASES)
def test_masks_pointers_and_actions_for_each_item(name, tmp_path):
    source = ["obs", "info", "env"][list(CASES).index(name) % 3]
    envs = DummyVectorEnv([lambda: strict_env({"case": name, "source": source})] * 2)
    envs.seed(0)
    envs = use_spaces(envs, normalize=True, **keywords_for(name, source))
    observations, infos, legal = situations(name, 16, source)
    chosen = check(prepared(envs), envs, observations, tmp_path, infos)
    assert all(is_allowed(CASES[name], *pair) for pair in zip(chosen, legal, strict=True))


@pytest.mark.parametrize(
    ("cls", "task", "keywords"),
    [
        (DQN, "Knapsack-v1", TASKS["Knapsack"].keywords),
        (SAC, "Snake-v1", {"action_mask": True}),
        (SAC, "Pendulum-v1", {"normalize": True}),
        (DDPG, "CheetahRun-v1", {"normalize": True}),
    ],
)
def test_other_algorithms_on_pools(cls, task, keywords, tmp_path):
    envs = use_spaces(EnvPoolVectorEnv.make(task, 2, seed=0), **keywords)
    observations = list(EnvPoolVectorEnv.make(task, 12, seed=9).reset()[0])
    check(prepared(envs, cls), envs, observations, tmp_path, with_critic=True)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_tianshous_own_nets_on_unencoded_envs(is_recurrent, tmp_path):
    envs = EnvPoolVectorEnv.make("Acrobot-v1", 2, seed=0)
    torch.manual_seed(0)
    if is_recurrent:
        net = Recurrent(layer_num=2, state_shape=(6,), action_shape=3, hidden_layer_size=8)
        policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0])
    else:
        net = Net(state_shape=6, action_shape=3, hidden_sizes=[8], softmax=True, num_atoms=5)
        policy = C51Policy(model=net, action_space=envs.action_space[0], num_atoms=5)
    export_policy(shaken(policy, 8), tmp_path, envs=envs)
    exported, state, seen = ExportedPolicy(tmp_path), None, set()
    for obs in np.random.default_rng(0).normal(0, 3, (10, 7, 6)).astype(np.float32):
        result = policy(Batch(obs=obs, info={}), state)
        assert_same_actions(exported.batch(obs), list(result.act))
        state, seen = result.state, seen | set(result.act)
    assert len(seen) > 1


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path):
    envs = envs_for(NUMBERS, Discrete(3))

    def policy(net, space=envs.action_space[0], cls=DiscreteActorPolicy):
        return cls(actor=DiscreteActor(preprocess_net=net, action_shape=3), action_space=space)

    class Branching(Net):
        def forward(self, obs, state=None, info=None):
            return super().forward(obs if obs.sum() > 0 else -obs)

    class OwnForward(DiscreteActorPolicy):
        def forward(self, batch, state=None):
            return super().forward(batch, state)

    net = SpaceNet(envs.codec, **SMALL)
    for arguments, error, message in [
        ({"algorithm": policy(net, Discrete(3))}, ValueError, "Pass envs="),
        ({"algorithm": policy(net), "envs": VectorEnvNormObs(envs.venv)}, ValueError, "normalize=True"),
        ({"algorithm": policy(net, cls=OwnForward)}, TypeError, "OwnForward"),
        ({"algorithm": policy(SpaceNet(envs.codec, stack_num=2))}, TypeError, "FrameStackObservation"),
        ({"algorithm": policy(Branching(state_shape=3, hidden_sizes=[4]))}, RuntimeError, "branch on values"),
        ({"algorithm": net}, TypeError, "SpaceNet"),
    ]:
        with pytest.raises(error, match=message):
            export_policy(folder=tmp_path / "policy", **arguments)
    assert not list(tmp_path.iterdir())
