"""Masks, action roles and make_algorithm."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple
from tianshou.algorithm import A2C, DDPG, DQN, PPO, SAC, TD3, TRPO, DiscreteSAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv, SubprocVectorEnv
from tianshou.utils.net.discrete import DiscreteActor
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges import SpaceError, contains
from rl_bridges.roles import IndexOf, PerItem
from tests.auction import Auction
from tests.masked import (
    CASES,
    LONE_CHOICES,
    STEPS,
    StrictTaxi,
    StrictWithMethod,
    is_allowed,
    keywords_for,
    situations,
    strict_env,
)
from tianshou_ext import (
    BatchedCollector,
    EnvPoolVectorEnv,
    PlayersVectorEnv,
    SpaceNet,
    VectorReplayBuffer,
    make_algorithm,
    use_spaces,
)

SMALL = {"encoder_kwargs": {"hidden_sizes": [8], "width": 8}}
COLLECTORS = [Collector, BatchedCollector]


def strict_envs(name, source="obs", is_found=False, cls=DummyVectorEnv, **keywords):
    raw = cls([lambda: strict_env({"case": name, "source": source})] * 3)
    raw.seed(0)
    return use_spaces(raw, **keywords_for(name, source, is_found) | keywords)


def train(algorithm, envs, collector_class=BatchedCollector, rounds=2, seats=1):
    """Warms up at random, explores, updates and plays greedily. Returns the buffer."""
    buffer = VectorReplayBuffer(600, len(envs))
    collector = collector_class(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    collector.collect(n_step=12 * len(envs), random=True)
    before = copy.deepcopy(algorithm.policy.state_dict())
    is_on_policy = isinstance(algorithm, A2C)
    with policy_within_training_step(algorithm.policy):
        for _ in range(rounds):
            if is_on_policy:
                collector.reset_buffer(keep_statistics=True)
            collector.collect(n_step=12 * len(envs))
            algorithm.update(
                buffer=buffer, **{"batch_size": 16, "repeat": 2} if is_on_policy else {"sample_size": 32}
            )
    after = algorithm.policy.state_dict()
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert any(not torch.equal(before[name], after[name]) for name in after)
    assert len(envs) <= collector.collect(n_episode=len(envs)).n_collected_episodes <= seats * len(envs)
    return buffer


@pytest.mark.parametrize("source", ["obs", "info", "env"])
@pytest.mark.parametrize("name", CASES)
def test_ppo_never_acts_illegally(name, source):
    number = list(CASES).index(name) + len(source)
    layout, collector_class = ["flat", "padded"][number % 2], COLLECTORS[number // 2 % 2]
    envs = strict_envs(name, source, number % 3 == 0, layout=layout, normalize=True)
    algorithm = make_algorithm(PPO, envs, **SMALL)
    train(algorithm, envs, collector_class)
    policy, bridge = pickle.loads(pickle.dumps((algorithm.policy, envs.bridge)))
    observations, infos, legal = situations(name, 30, source)
    result = policy(Batch(obs=bridge.observe(observations, infos=infos), info={}))
    for action, own in zip(bridge.act(policy.map_action(result.act)), legal, strict=True):
        assert contains(CASES[name].actions, action) and is_allowed(CASES[name], action, own)


@pytest.mark.parametrize("cls", [A2C, DQN, DiscreteSAC])
@pytest.mark.parametrize("name", LONE_CHOICES)
def test_the_other_algorithms_never_do(name, cls):
    number = LONE_CHOICES.index(name)
    envs = strict_envs(name, ["obs", "info", "env"][number % 3])
    algorithm = make_algorithm(
        cls, envs, policy_kwargs={"eps_training": 0.7} if cls is DQN else None, **SMALL
    )
    assert type(algorithm) is cls
    train(algorithm, envs, COLLECTORS[number % 2])


@pytest.mark.parametrize("source", ["info", "env"])
def test_in_other_processes(source):
    envs = strict_envs("joint", source, True, SubprocVectorEnv)
    train(make_algorithm(A2C, envs, **SMALL), envs)
    envs.close()


class PicklesItsArguments(StrictWithMethod, gym.utils.EzPickle):
    def __init__(self, config):
        super().__init__(config)
        gym.utils.EzPickle.__init__(self, config)


def test_a_method_of_a_copy_without_the_envs_state_is_refused():
    raw = SubprocVectorEnv([lambda: PicklesItsArguments({"case": "floats", "source": "env"})])
    with pytest.raises(SpaceError, match=r"may lack its state\. Put the mask into the info"):
        use_spaces(raw, **keywords_for("floats", "env"))
    assert len(raw.reset()[0]) == 1
    raw.close()


@pytest.mark.parametrize("cls", [DQN, DiscreteSAC])
def test_targets_use_the_next_steps_mask(cls):
    envs = strict_envs("floats", "info")
    algorithm = make_algorithm(cls, envs, gamma=0.5, **SMALL, **{"is_double": False} if cls is DQN else {})
    buffer = train(algorithm, envs)
    batch, indices = buffer.sample(0)
    masks = batch.info.legal_action_mask > 0
    assert (~masks.any(1) & ~batch.terminated).any()
    with torch.no_grad():
        if cls is DQN:
            *_, bias = algorithm.model_old.parameters()
            bias -= 5  # so that an illegal choice's zero would be the best
            values = algorithm.model_old(batch.obs_next)[0].numpy()
            worth = [own[mask].max() if mask.any() else 0 for own, mask in zip(values, masks, strict=True)]
            assert max(worth) == 0 and np.array_equal(values.max(1), worth)
        else:
            values = torch.min(algorithm.critic_old(batch.obs_next), algorithm.critic2_old(batch.obs_next))
            logits = algorithm.policy.actor(batch.obs_next)[0]
            logps = [own[mask].log_softmax(0) for own, mask in zip(logits, masks, strict=True)]
            worth = [(p.exp() * (q[m] - 0.2 * p)).sum() for p, q, m in zip(logps, values, masks, strict=True)]
    assert np.count_nonzero(worth) == masks.any(1).sum()
    expected = batch.rew + 0.5 * ~batch.terminated * np.array(worth)
    np.testing.assert_allclose(
        algorithm._preprocess_batch(batch, buffer, indices).returns.ravel(), expected, atol=1e-5
    )


def test_ppo_clips_each_items_ratio():
    envs = strict_envs("per item")
    algorithm = make_algorithm(PPO, envs, advantage_normalization=False, **SMALL)
    buffer = train(algorithm, envs)
    batch, indices = buffer.sample(0)
    batch = algorithm._preprocess_batch(batch, buffer, indices)
    for name, parameter in algorithm.policy.named_parameters():
        parameter.data *= 30 if ".last." in name else 1
    ratios = (algorithm.policy(batch).dist.log_prob(batch.act) - batch.logp_old).exp()
    assert ratios.shape == (len(batch), 4) and ratios.max() > 1.2
    assert torch.equal(ratios[batch.act.mask_ == 0].unique(), torch.ones(1))
    gains = torch.min(ratios * batch.adv[:, None], ratios.clamp(0.8, 1.2) * batch.adv[:, None])
    assert algorithm._update_with_batch(batch, None, 1).actor_loss.mean == pytest.approx(
        -gains.mean().item(), rel=1e-4
    )
    assert isinstance(pickle.loads(pickle.dumps(algorithm.policy)), type(algorithm.policy))


def test_a_method_that_needs_an_argument_is_no_source():
    envs = use_spaces(raw := DummyVectorEnv([StrictTaxi] * 3), action_mask=True)
    train(make_algorithm(DQN, envs, **SMALL), envs)
    with pytest.raises(SpaceError, match="no method 'action_mask' that needs no argument"):
        use_spaces(raw, action_mask="env.action_mask")


def test_masks_are_never_normalised():
    envs = strict_envs("floats", normalize=True, layout="padded")
    buffer = train(make_algorithm(DQN, envs, **SMALL), envs)
    obs = buffer.sample(0)[0].obs
    assert (
        np.array_equal(obs.obs.action_mask, obs.mask) and obs.mask.any() and np.abs(obs.obs.level).max() < 10
    )


def test_tianshous_own_q_policy_follows_the_mask_and_its_own_actor_is_stopped():
    envs = strict_envs("one choice", "info")
    space, actor = envs.action_space[0], DiscreteActor(preprocess_net=SpaceNet(envs.codec), action_shape=5)
    policy = DiscreteQLearningPolicy(model=actor, action_space=space, eps_inference=0.5)
    Collector(policy, envs, exploration_noise=True).collect(n_step=90, reset_before_collect=True)
    collector = BatchedCollector(DiscreteActorPolicy(actor=actor, action_space=space), envs)
    with pytest.raises(SpaceError, match=r"illegal in env \d: found \d. The policies of make_algorithm"):
        collector.collect(n_step=90, reset_before_collect=True)
    assert collector.collect(n_step=9, random=True).n_collected_steps == 9


def test_random_actions_are_uniform_among_the_legal_ones_and_follow_the_seed():
    drawn = []
    for envs in (strict_envs("joint"), strict_envs("joint")):
        envs.reset()
        drawn.append([tuple(envs.action_space[1].sample() + 1) for _ in range(1000)])
    (legal,) = envs.venv.workers[1].env.legal
    assert drawn[0] == drawn[1] and set(drawn[0]) == legal
    assert min(map(drawn[0].count, legal)) > 700 / len(legal)
    assert len({tuple(copy.deepcopy(envs.action_space[1]).sample()) for _ in range(3)}) == 1
    unbound = pickle.loads(pickle.dumps(envs.action_space[1]))
    assert len({tuple(unbound.sample()) for _ in range(300)}) == 12


@pytest.mark.parametrize("collector_class", COLLECTORS)
@pytest.mark.parametrize(
    ("task", "is_legal"),
    [
        ("Minesweeper-v0", lambda obs, act, _: obs.action_mask[*act]),
        ("Cleaner-v0", lambda obs, act, _: (obs.action_mask[range(3), act] == obs.action_mask.any(1)).all()),
        ("Play2048-v1", lambda obs, act, before: before is None or before.legal_action_mask[act]),
    ],
    ids=["joint", "per component", "in the info"],
)
def test_pools(task, is_legal, collector_class):
    lanes = {"batch_size": 2} if collector_class is BatchedCollector else {}
    raw = EnvPoolVectorEnv.make(task, 4, seed=0, max_episode_steps=9, **lanes)
    envs = use_spaces(raw, action_mask=True, layout="padded")
    for part in train(make_algorithm(PPO, envs, **SMALL), envs, collector_class).buffers:
        steps = part[np.arange(len(part))]
        for t in range(len(steps)):
            before = steps.info[t - 1] if t and not steps.done[t - 1] else None
            assert is_legal(steps.obs[t], steps.act[t], before)
    envs.close()


class Acts(gym.Env):
    observation_space = Dict(ids=Sequence(Discrete(5)), view=Box(0, 255, (6, 8, 3), np.uint8))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"ids": (1,), "view": np.zeros((6, 8, 3), np.uint8)}, {}

    def step(self, action):
        assert contains(self.action_space, action), action
        self.time += 1
        return self.reset.__func__(copy.copy(self))[0], self.time % 2, self.time == STEPS, False, {}


def acting_in(space, **keywords):
    return use_spaces(DummyVectorEnv([lambda: Acts(space)] * 2), max_len=7, action_max_len=3, **keywords)


ACTION_SPACES = [
    MultiBinary((2, 3)),
    Box(3, 5, (2, 3)),
    Box(-np.inf, 2, (2,)),
    MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]),
    Box(-2, 3, (2, 2), np.int32),
    Box(0, 1, (3,), bool),
    Box(0, 10**6, (2,), np.int64),
    Tuple([Discrete(2, start=3), Dict(values=Box(3, 5, ()), bits=MultiBinary(2))]),
    Sequence(Box(-3, -1, (2,), np.int32)),
    Dict(
        say=Text(3, min_length=2, charset="ab"), then=OneOf([Discrete(2, start=4), Sequence(Box(3, 5, ()))])
    ),
]


@pytest.mark.parametrize("collector_class", COLLECTORS)
@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_ppo_acts_in_every_space(space, collector_class):
    envs = acting_in(space)
    algorithm = make_algorithm(PPO, envs, **SMALL)
    assert type(algorithm) is PPO
    train(algorithm, envs, collector_class)


@pytest.mark.parametrize("layout", ["flat", "padded"])
@pytest.mark.parametrize("cls", [SAC, TD3, DDPG])
def test_continuous_algorithms(cls, layout):
    envs = acting_in(Box(3, 5, (2, 2)), layout=layout)
    algorithm = make_algorithm(cls, envs, tau=0.5, **SMALL)
    assert type(algorithm) is cls and algorithm.tau == 0.5
    train(algorithm, envs)


def test_sac_for_one_choice_is_the_discrete_one_and_a_subclass_stays_itself():
    class Mine(PPO):
        pass

    assert type(make_algorithm(SAC, acting_in(Discrete(3)))) is DiscreteSAC
    assert type(make_algorithm(Mine, acting_in(Discrete(3)))) is Mine
    assert isinstance(make_algorithm(Mine, strict_envs("per item")), Mine)


@pytest.mark.parametrize(
    ("cls", "envs", "message"),
    [
        (DQN, lambda: acting_in(MultiDiscrete([2, 2])), "DQN cannot choose MultiDiscrete.* one Discrete"),
        (DiscreteSAC, lambda: acting_in(Sequence(Discrete(2))), "DiscreteSAC cannot choose Sequence"),
        (TD3, lambda: acting_in(Discrete(2)), "TD3 cannot choose Discrete.* one Box"),
        (SAC, lambda: acting_in(Box(-np.inf, 1, (1,))), "SAC cannot choose Box.* finite bounds"),
        (DDPG, lambda: strict_envs("per item, in a Box"), "DDPG cannot choose one action for each item"),
        (TRPO, lambda: acting_in(Discrete(2)), "builds PPO, A2C.*found.*TRPO"),
        (PPO, lambda: acting_in(Discrete(2)).venv, "takes the envs that use_spaces returns"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cls, envs, message):
    with pytest.raises((SpaceError, TypeError), match=message):
        make_algorithm(cls, envs())


def test_a_masked_mlp_works_and_cannot_point():
    envs = strict_envs("rows")
    train(make_algorithm(PPO, envs, encoder=None), envs)
    with pytest.raises(SpaceError, match="encoder=None"):
        make_algorithm(PPO, strict_envs("pointer"), encoder=None)


def test_test_envs_get_the_masks_and_roles_too():
    envs = strict_envs("two pointers", "info", normalize=True)
    raw = DummyVectorEnv([lambda: strict_env({"case": "two pointers", "source": "info"})] * 2)
    train(make_algorithm(PPO, envs, **SMALL), use_spaces(raw, like=envs))


def test_a_role_that_seems_missing_gets_one_warning():
    with pytest.warns(UserWarning, match=r"IndexOf\('things'\)") as caught:
        strict_envs("pointer", action_roles=None)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        strict_envs("pointer", action_roles={})


@pytest.mark.parametrize("cls", [DQN, PPO])
@pytest.mark.parametrize("in_info", [False, True])
def test_a_game_with_a_pointer(in_info, cls):
    games = PlayersVectorEnv.make(lambda: Auction(in_info), 2, 0, opponents=["self", "random"], openings=1)
    envs = use_spaces(games, max_len=6, action_roles=IndexOf("lots" if in_info else "observation.lots"))
    steps = train(make_algorithm(cls, envs, **SMALL), envs, BatchedCollector, seats=2).sample(0)[0]
    assert set(steps.info.seat) == {0, 1}
    assert steps.obs.mask[np.arange(len(steps)), steps.act].all() and not steps.obs.mask.all()


def test_per_item_refuses_to_drop_items():
    with pytest.raises(SpaceError, match="truncate"):
        acting_in(Sequence(Discrete(2)), action_roles=PerItem("ids"), overflow="truncate")
