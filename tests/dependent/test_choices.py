"""A later choice follows the earlier ones, and its distribution is that of an enumeration."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import A2C, DQN, PPO
from tianshou.data import Collector

import rllib_ext
import tianshou_ext
from benchmarks.dependent import RUNS, TASKS
from rl_bridges import Codec, ExportedPolicy, SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn.policy.ragged_distribution import distribution_of
from rl_bridges.roles import Given, IndexOf
from tests.defaults.support import scripted_envs
from tests.dependent import cases
from tests.dependent.cases import ALL, MACHINES, WITH_A_SPEED
from tests.export.actions import assert_scores_alike
from tests.export.support import served, shaken, tianshou_actions
from tests.packed.cases import drawn, name_of
from tests.packed.support import algorithm_for, assert_same_actions, config_for, envs_of
from tests.rllib_ext.spaces.support import built

N = 4


def envs_for(make, **keywords):
    return envs_of(make, N, **make(N).keywords | keywords)


def distributions_for(make, count=1, rows=6, **keywords):
    """Gives those of two networks. Each observation has `count` rows."""
    envs = envs_for(make, **keywords)
    observations, infos = drawn(make(N), rows)
    inputs = envs.bridge.observe(np.repeat(np.array(observations), count), infos=np.repeat(infos, count))
    actor, plan = algorithm_for(envs).policy.actor, envs.bridge.spec.plan
    with torch.no_grad():
        logits = [shaken(actor, 0.2)(inputs)[0] for _ in range(2)]
    return [distribution_of(plan.actions.space, plan.pieces, one) for one in logits], observations, infos


@pytest.mark.parametrize("make", WITH_A_SPEED, ids=name_of)
def test_probabilities_entropy_and_kl_agree_with_enumeration(make):
    speeds = torch.linspace(-6, 6, 2001).sinh()
    (own, other), _, infos = distributions_for(make, len(speeds), 3)
    total, entropy, kl = torch.zeros(3, 3, dtype=torch.float64)
    for job, machine in itertools.product(range(N), range(MACHINES)):
        choices = {
            "job": torch.full((3 * len(speeds),), job),
            "machine": torch.full((3 * len(speeds),), machine),
        }
        logp, others = (
            one.logp(choices | {"speed": speeds.repeat(3)[:, None]}).view(3, -1) for one in (own, other)
        )
        chances = logp.double().exp() * torch.gradient(speeds)[0]
        assert (chances.sum(1) > 0).tolist() == [info["truth"][f"{job} {machine}"] for info in infos]
        total, entropy = total + chances.sum(1), entropy - (chances * logp).sum(1)
        kl = kl + (chances * (logp - others)).sum(1)
    torch.testing.assert_close(total.float(), torch.ones(3), atol=1e-3, rtol=0)
    for found, expected in (own.entropy(), entropy), (own.kl(other), kl):
        torch.testing.assert_close(found[:: len(speeds)], expected.float(), atol=5e-3, rtol=1e-3)
    assert kl.min() > 1e-3


@pytest.mark.parametrize("make", ALL, ids=name_of)
def test_samples_have_the_stated_entropy_and_kl(make):
    torch.manual_seed(0)
    (own, other), _, _ = distributions_for(make, 4000, 2)
    logp = own.logp(action := own.draw())
    for samples, stated in (-logp, own.entropy()), (logp - other.logp(action), own.kl(other)):
        samples = samples.view(2, -1)
        assert ((samples.mean(1) - stated[::4000]).abs() <= 4 * samples.std(1) / 4000**0.5 + 1e-4).all()


@pytest.mark.parametrize("make", ALL, ids=name_of)
def test_every_layout_gives_the_same_distribution(make):
    bounds = {"max_len": {"jobs": N, "machines": MACHINES}} if make in WITH_A_SPEED else {"max_len": N}
    if make is cases.list_within_items:
        bounds["max_len"]["jobs.*.fits"] = MACHINES
    (expected, _), *_ = distributions_for(make, layout="packed")
    for layout in ("flat", "padded"):
        (found, _), *_ = distributions_for(make, layout=layout, **bounds)
        torch.testing.assert_close(found.entropy(), expected.entropy())


@pytest.mark.parametrize("make", ALL, ids=name_of)
@pytest.mark.parametrize("cls", [PPO, A2C])
def test_tianshou_trains_and_the_env_gets_only_legal_actions(make, cls):
    envs = envs_for(make, normalize=True)
    algorithm, buffer = algorithm_for(envs, cls), tianshou_ext.VectorReplayBuffer(40, 2)
    Collector(algorithm, envs).collect(n_step=40, random=True, reset_before_collect=True)
    tianshou_ext.BatchedCollector(algorithm, envs, buffer).collect(n_step=40, reset_before_collect=True)
    before = [weight.clone() for weight in algorithm.policy.actor.head.parameters()]
    algorithm.policy.is_within_training_step = True
    algorithm.update(buffer=buffer, batch_size=20, repeat=1)
    after = list(algorithm.policy.actor.head.parameters())
    assert (
        all(one.isfinite().all() for one in after) and sum(map(torch.equal, before, after)) < len(after) / 3
    )
    algorithm.policy.is_within_training_step = False
    policy, bridge = pickle.loads(pickle.dumps((algorithm.policy, envs.bridge)))
    observations, infos = drawn(make(N), 30)
    assert all(
        map(make(N).is_legal, observations, infos, tianshou_actions(policy, bridge, observations, infos))
    )


def test_jobs_that_hold_the_mask_are_read_though_no_choice_points_at_them():
    envs = envs_for(cases.within_items, action_roles={"machine": Given("job")})
    (obs,), _ = drawn(cases.within_items(N), 1)
    moved = obs | {"jobs": [job | {"at": 1 - job["at"]} for job in obs["jobs"]]}
    first, second = algorithm_for(envs).critic(envs.bridge.observe([obs, moved]))
    assert first != second


def test_the_referee_refuses_a_pair_that_does_not_fit():
    envs, (obs,), (info,) = envs_for(cases.within_items), *drawn(cases.within_items(N), 1, seed=1)
    (referee := envs.bridge.referee(1, "")).note(envs.bridge.observe([obs]))
    for job, machine in itertools.product(range(N), range(MACHINES)):
        action = {"job": np.array([job]), "machine": np.array([machine]), "speed": np.ones((1, 1))}
        if info["truth"][f"{job} {machine}"]:
            referee.check(action)
        else:
            with pytest.raises(
                SpaceError, match=rf"'job and machine' is illegal: found \[{job}, {machine}\]"
            ):
                referee.check(action)


@pytest.mark.parametrize("make", [cases.list_within_items, cases.in_the_info, cases.components], ids=name_of)
def test_an_export_chooses_alike(make, tmp_path):
    envs = envs_for(make)
    tianshou_ext.export_policy(policy := (ppo := shaken(algorithm_for(envs), 1)).policy, tmp_path)
    observations, infos = drawn(make(N), 30)
    expected = tianshou_actions(policy, envs.bridge, observations, infos)
    assert_same_actions(ExportedPolicy(tmp_path).batch(observations, infos), expected)
    del (live := served(ppo)).networks.critics[:]
    assert_scores_alike(ExportedPolicy(tmp_path), live, make(N).actions, observations, infos)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("make", "cls", "model"),
    [
        (cases.within_items, PPOConfig, {}),
        (cases.in_the_info, PPOConfig, {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}),
        (cases.plain_machine, APPOConfig, {}),
        (cases.no_items, IMPALAConfig, {}),
    ],
    ids=["PPO", "LSTM", "APPO", "IMPALA"],
)
def test_rllib_trains_and_serves(make, cls, model, tmp_path):
    config = config_for(cls, make, N, **model).learners(num_learners=0)
    with built(rllib_ext.use_spaces(config, **make(N).keywords, normalize=True)) as algorithm:
        results = (algorithm.train().get("learners", {}).get("default_policy", {}) for _ in range(50))
        assert np.isfinite(next(one["total_loss"] for one in results if "total_loss" in one))
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path)))
    observations, infos = drawn(make(N), 30)
    assert all(map(make(N).is_legal, observations, infos, policy.batch(observations, infos)))


@pytest.mark.usefixtures("local_ray")
def test_rllib_serves_more_jobs_under_a_higher_bound(tmp_path):
    make, bounds = cases.within_items, {"jobs": N, "machines": MACHINES}
    with built(
        rllib_ext.use_spaces(config_for(PPOConfig, make, N), **make(N).keywords, max_len=bounds)
    ) as algorithm:
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path)), max_len={"jobs": 9})
    observations, infos = drawn(make(9), 60)
    assert all(map(make(9).is_legal, observations, infos, actions := policy.batch(observations)))
    assert max(action["job"] for action in actions) >= N


@pytest.mark.parametrize(("name", "least"), [("ClosestPair", -0.4), ("JobAndSpeed", -0.12)])
def test_the_later_choice_learns_to_follow_the_earlier(name, least):
    task = TASKS[name]._replace(steps=10_240)
    *_, (_, policy) = RUNS["Tianshou"](task, 0, "PPO", "ordered")
    assert task.score(policy) > least


@pytest.mark.usefixtures("local_ray")
def test_bc_learns_from_a_recording(tmp_path):
    make = cases.components
    case, recording = make(N), config_for(PPOConfig, make, N).env_runners(batch_mode="complete_episodes")
    recording.offline_data(
        output=str(tmp_path / "data"), output_write_episodes=False, output_max_rows_per_file=40
    )
    with built(rllib_ext.use_spaces(recording, **case.keywords)) as algorithm:
        algorithm.env_runner.sample(num_episodes=16)
    config = BCConfig().environment(observation_space=case.observations, action_space=case.actions)
    config.offline_data(input_=str(tmp_path / "data"), dataset_num_iters_per_learner=8)
    config.training(train_batch_size_per_learner=32).rl_module(model_config={"fcnet_hiddens": [8]})
    with built(rllib_ext.use_spaces(config, **case.keywords)) as algorithm:
        assert 0 < algorithm.train()["learners"]["default_policy"]["policy_loss"] < np.log(MACHINES * (N + 1))
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path / "saved")))
    observations, infos = drawn(case, 30)
    assert all(map(case.is_legal, observations, infos, policy.batch(observations)))


def test_a_large_joint_mask_takes_few_weights():
    config = {
        "actions": MultiDiscrete([40] * 3),
        "observations": Dict(cue=Discrete(4), action_mask=MultiBinary([40] * 3)),
    }
    assert (
        sum(one.numel() for one in tianshou_ext.make_algorithm(PPO, scripted_envs(config)).parameters())
        < 200_000
    )


def test_weights_of_summed_scores_ask_for_their_keyword():
    summed = algorithm_for(envs_for(cases.joint, action_mask="obs.fits:table")).policy
    with pytest.raises(SpaceError, match="add :table to its place"):
        algorithm_for(envs_for(cases.joint)).policy.load_state_dict(summed.state_dict())


ACTIONS = Dict(a=Discrete(2), b=Discrete(3), push=Box(0, 1, (1,)), wide=MultiDiscrete([1000, 1000]))


@pytest.mark.parametrize(
    ("roles", "mask", "message"),
    [
        ({"a": Given("b"), "b": Given("a")}, None, r"among the parts \['a', 'b'\], a choice is given itself"),
        ({"a": Given("a")}, None, "a choice is given itself"),
        ({"a": Given("push")}, None, "'push' names no discrete choice"),
        ({"a": Given("c")}, None, "'c' names no discrete choice"),
        ({"c": Given("a")}, None, r"action_roles\['c'\] names no part"),
        ({"a": Given("wide")}, None, "2,000,005 logits.*Choices that depend on each other"),
        ({"b": Given("a")}, {"b": "obs.fits"}, r"\(2, 3\) \(for each earlier choice\), found \(3, 2\)"),
    ],
)
def test_mistakes_are_named(roles, mask, message):
    with pytest.raises(SpaceError, match=message):
        Bridge(
            spec_for(
                Settings(action_roles=roles, action_mask=mask), Agent(Dict(fits=MultiBinary((3, 2))), ACTIONS)
            )
        )


def test_it_is_for_actions_and_for_policy_gradients():
    with pytest.raises(SpaceError, match="no role for observations"):
        Codec(Dict(a=Discrete(2)), roles={"a": IndexOf("a", given="b")})
    with pytest.raises(SpaceError, match="Use PPO"):
        tianshou_ext.make_algorithm(DQN, envs_for(cases.components))
