"""In training, testing, after a restore and when served, the network gets the reference's input."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import tianshou.data
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple
from tianshou.algorithm import DQN, PPO, DiscreteSAC
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSACPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvWrapper
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

import tianshou_ext
from rl_bridges import ExportedPolicy
from rl_bridges.nn.policy.encoder import PolicyEncoder
from tests.export.support import tianshou_actions
from tests.life_cycle import CLOCK, SHELVES, all_pairs, assert_among, flat_rows, name_of
from tests.life_cycle_roles import (
    CHOICES,
    can_choose,
    info_of,
    is_legal,
    keywords_of,
    layout_keywords,
    network_space,
    reference_for,
    unpacked,
)
from tests.spaces.catalogue import sample
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, SpaceNet, VectorReplayBuffer, use_spaces
from tianshou_ext._columns import from_batch

CASES = all_pairs(
    {
        "algorithm": ["PPO", "DQN", "SAC"],
        "source": ["dummy", "subproc", "pool", "async pool"],
        "collector": ["stock", "batched"],
        "buffer": ["stock buffer", "our buffer"],
        "layout": ["flat", "padded", "packed"],
        "normalize": ["normalised", "raw"],
        "roles": ["roles", "no roles"],
        "choice": CHOICES,
        "shipped": ["served", "exported"],
    },
    possible=lambda source, collector, roles, choice, **_: (
        (source, collector) != ("async pool", "stock") and can_choose(source, roles, choice)
    ),
)


class Depot(gym.Env):
    """Has each thing that Tianshou cannot store."""

    observation_space = Dict(
        clock=CLOCK,
        items=Sequence(Tuple([Discrete(3), Box(40, 60, (2,))])),
        mask=Box(900, 1100, ()),
        obs=Discrete(2, start=4),
        **SHELVES,
    )
    action_space = Discrete(3, start=-1)

    def __init__(self, is_free):
        self.is_free = is_free

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.latest = 0, sample(self.observation_space, self.np_random)
        return self.latest, info_of(self.latest)

    def step(self, action):
        assert action in self.action_space
        assert self.is_free or is_legal(self.latest, action)
        self.steps, self.latest = self.steps + 1, sample(self.observation_space, self.np_random)
        return self.latest, 1.0, self.steps == 5, False, info_of(self.latest)


class Logged(VectorEnvWrapper):
    def __init__(self, venv, log):
        super().__init__(venv)
        self.log = log

    def reset(self, env_id=None, **kwargs):
        self.log.append((result := super().reset(env_id, **kwargs))[0])
        return result

    def step(self, action, id=None):
        self.log.append((result := super().step(action, id))[0])
        return result


def logged_envs(case, seed):
    """Envs, their raw spaces, and a list that gets each batch of their raw observations."""
    log, source = [], case["source"]
    if "pool" not in source:
        envs = (DummyVectorEnv if source == "dummy" else SubprocVectorEnv)(
            [partial(Depot, case["choice"] == "free")] * 2
        )
        envs.seed(seed)
        return Logged(envs, log), (Depot.observation_space, Depot.action_space), log
    envs = EnvPoolVectorEnv.make("Knapsack-v1", 2, seed, batch_size=1 if "async" in source else 2)
    read = envs.pool._layout.read_obs

    def logging(state):
        columns = read(state)
        log.append([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
        return columns

    envs.pool._layout.read_obs = logging
    return envs, (envs.observation_space[0], envs.action_space[0]), log


def built_for_us(name, envs):
    cls = {"PPO": PPO, "DQN": DQN, "SAC": DiscreteSAC}[name]
    return tianshou_ext.make_algorithm(cls, envs, encoder_kwargs={"width": 4, "hidden_sizes": [8]})


def built_by_hand(name, envs):
    space, optim = envs.action_space[0], AdamOptimizerFactory(lr=1e-3)

    def net():
        return SpaceNet(envs.codec, width=4, hidden_sizes=[8])

    actor = DiscreteActor(preprocess_net=net(), action_shape=space.n, softmax_output=False)
    if name == "PPO":
        policy = DiscreteActorPolicy(actor=actor, action_space=space, deterministic_eval=True)
        return PPO(policy=policy, critic=DiscreteCritic(preprocess_net=net()), optim=optim)
    if name == "DQN":
        return DQN(
            policy=DiscreteQLearningPolicy(model=actor, action_space=space, eps_training=0.5), optim=optim
        )
    critic = DiscreteCritic(preprocess_net=net(), last_size=space.n)
    policy = DiscreteSACPolicy(actor=actor, action_space=space)
    return DiscreteSAC(policy=policy, policy_optim=optim, critic=critic, critic_optim=optim)


def inputs_during(policy, space, run):
    found = []
    net = next(module for module in policy.modules() if isinstance(module, SpaceNet | PolicyEncoder))
    with net.register_forward_pre_hook(
        lambda _, given: found.extend(flat_rows(space, unpacked(from_batch(given[0]), net)))
    ):
        result = run()
    return found, result


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_life_cycle(case, tmp_path):
    normalize = case["normalize"] == "normalised"
    collector_class = Collector if case["collector"] == "stock" else BatchedCollector
    buffer_class = VectorReplayBuffer if "our" in case["buffer"] else tianshou.data.VectorReplayBuffer
    raw, (space, actions), log = logged_envs(case, 0)
    envs = use_spaces(raw, **layout_keywords(case["layout"]), normalize=normalize, **keywords_of(case))
    is_free, inputs = case["choice"] == "free", network_space(case, space)
    raw_test, _, test_log = logged_envs(case, 10)
    algorithm = (built_by_hand if is_free else built_for_us)(case["algorithm"], envs)
    collector = collector_class(algorithm, envs, buffer_class(64, 2))
    tester = collector_class(algorithm, use_spaces(raw_test, like=envs))

    def reference_after(batches):
        reference = reference_for(case, space)
        reference.show(one for batch in batches for one in batch)
        return reference

    def check_sampling(collector, history, log):
        reference, start = reference_after(history), len(log)
        found, _ = inputs_during(
            collector.policy, inputs, lambda: collector.collect(n_step=12, reset_before_collect=True)
        )
        assert_among(found, reference.running_inputs(log[start:]), at_least=12)

    settings = {"training_collector": collector, "test_collector": tester, "test_step_num_episodes": 2}
    settings |= {"max_epochs": 1, "epoch_num_steps": 32, "collection_step_num_env_steps": 16, "batch_size": 8}
    params = OnPolicyTrainerParams if case["algorithm"] == "PPO" else OffPolicyTrainerParams
    algorithm.run_training(params(**settings, verbose=False, show_progress=False))
    history, trained = list(log), reference_after(log)
    torch.save((algorithm.policy, envs.bridge), file := io.BytesIO())

    test_log.clear()
    found, _ = inputs_during(
        algorithm.policy, inputs, lambda: tester.collect(n_episode=4, reset_before_collect=True)
    )
    seen = [one for batch in test_log for one in batch]
    assert_among(found, trained.inputs(seen), at_least=4)
    check_sampling(collector, history, log)

    policy, bridge = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    batch = Batch(obs=bridge.observe(seen, infos=list(map(info_of, seen))), info={})
    found, result = inputs_during(policy, inputs, lambda: policy(batch))
    np.testing.assert_allclose(found, trained.inputs(seen), atol=1e-4)
    served = bridge.act(policy.map_action(result.act))
    assert all(map(actions.contains, served))
    assert is_free or all(map(is_legal, seen, served))
    if case["shipped"] == "exported":
        tianshou_ext.export_policy(policy, tmp_path)
        infos = list(map(info_of, seen))
        assert ExportedPolicy(tmp_path).batch(seen, infos) == tianshou_actions(policy, bridge, seen, infos)

    fresh = use_spaces(
        logged_envs(case, 30)[0],
        **layout_keywords(case["layout"]),
        normalize=normalize,
        **keywords_of(case),
    )
    loaded = (built_by_hand if is_free else built_for_us)(case["algorithm"], fresh).policy
    loaded.load_state_dict(policy.state_dict())
    batch = Batch(obs=fresh.bridge.observe(seen, infos=list(map(info_of, seen))), info={})
    np.testing.assert_allclose(
        inputs_during(loaded, inputs, lambda: loaded(batch))[0], trained.inputs(seen), atol=1e-4
    )

    raw, _, log = logged_envs(case, 20)
    restored = use_spaces(raw, like=bridge)
    restored.update_obs_rms = True
    check_sampling(collector_class(policy, restored, buffer_class(64, 2)), history, log)
    for one in (envs, tester.env, fresh, restored):
        one.close()
