"""Variable-length actions."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Text
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.spaces.repeated import Repeated

from rl_bridges import Codec, contains
from rl_bridges.nests import map_arrays
from rl_bridges.spaces.actions import ActionDecoder
from rllib_ext import BatchedEnvRunner, use_batching, use_spaces
from rllib_ext.module.action_distribution import PaddedActionDistribution, distribution_class
from tests.rllib_ext.spaces.support import KeyedEnv, built, small
from tests.spaces.catalogue import MAX_LEN
from tests.spaces.envs import Sampled

ORDERS = Dict(
    moves=Repeated(
        Dict(to=Box(3, 5, (2,)), gear=MultiDiscrete([2, 3], start=[1, 5]), lights=MultiBinary(2)), 3
    ),
    say=Text(3, min_length=2, charset="ab"),
    then=OneOf([Discrete(2, start=4), Sequence(Box(-1, 1, ()))]),
)


def distributions(space, rows):
    codec = Codec(space, 2)
    cls = distribution_class(ActionDecoder(codec))
    logits = torch.randn(2, 1, cls.required_input_dim(None), generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    return codec, logits, *(cls.from_logits(one.expand(rows, -1)) for one in logits)


def lists_of(items):
    return [list(combination) for n in range(3) for combination in itertools.product(items, repeat=n)]


def test_probabilities_entropy_and_kl_equal_those_found_by_enumeration():
    space = Sequence(OneOf([MultiDiscrete([2, 3], start=[1, 1]), Sequence(MultiBinary(1))]))
    items = [(0, pair) for pair in itertools.product([1, 2], [1, 2, 3])] + [
        (1, v) for v in lists_of([[0], [1]])
    ]
    actions = lists_of(items)
    codec, _, own, other = distributions(space, len(actions))
    padded = map_arrays(torch.as_tensor, codec.pad_batch(actions))
    logp, other_logp = own.logp(padded), other.logp(padded)
    torch.testing.assert_close(logp.exp().sum(), torch.tensor(1.0))
    torch.testing.assert_close(own.entropy()[0], -(logp.exp() * logp).sum())
    torch.testing.assert_close(own.kl(other)[0], (logp.exp() * (logp - other_logp)).sum())


def test_samples_follow_the_probabilities():
    torch.manual_seed(0)
    _, _, dist, _ = distributions(ORDERS, 20_000)
    assert -dist.logp(dist.sample()).mean().item() == pytest.approx(dist.entropy()[0].item(), abs=0.15)


def test_unused_slots_add_nothing():
    codec, logits, dist, _ = distributions(Sequence(Box(-1, 1, ())), 1)
    action = map_arrays(torch.as_tensor, codec.pad_batch([[0.5]]))
    logp = dist.logp(action)
    action["values"][0, 1] = torch.nan
    assert dist.logp(action) == logp
    dist.logp(action).backward()
    assert (logits.grad[0, 0] != 0).tolist() == [True] * 5 + [False] * 2
    never_longer = torch.tensor([[0, -1e4, -1e4, 0, 1, 2, 3]])
    assert type(dist).from_logits(never_longer).entropy() == 0


@pytest.mark.parametrize("runner_class", [SingleAgentEnvRunner, BatchedEnvRunner])
@pytest.mark.parametrize("explore", [True, False])
def test_the_env_gets_the_real_lists_that_the_episode_holds(explore, runner_class):
    runner = runner_class(config=use_spaces(small(actions=ORDERS), max_len=MAX_LEN, action_max_len=2))
    episodes = runner.sample(num_episodes=3, explore=explore)
    stored = [episode.get_actions(t) for episode in episodes for t in range(len(episode))]
    for action, padded in zip(runner.env.unwrapped.envs[0].unwrapped.received, stored, strict=True):
        assert contains(ORDERS, action)
        count = padded["moves"]["mask"].sum()
        assert [list(move["gear"]) for move in action["moves"]] == padded["moves"]["values"]["gear"][
            :count
        ].tolist()


class PairOfTwos(KeyedEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action == (2, 2)), *rest


def test_ppo_learns_a_length_and_its_items(local_ray):
    config = small(env=PairOfTwos, body=Discrete(2), actions=Sequence(Discrete(3)))
    config.training(train_batch_size_per_learner=192, minibatch_size=96, num_epochs=4, lr=0.02, gamma=0.0)
    config.env_runners(num_envs_per_env_runner=8)
    with built(use_spaces(config, action_max_len=3, normalize=True)) as algorithm:
        for _ in range(6):
            algorithm.train()
        assert algorithm.env_runner.sample(num_episodes=1, explore=False)[0].get_return() == 6


def test_dqn_refuses_them():
    with pytest.raises(ValueError, match="Use PPO"):
        config = small(DQNConfig(), actions=Sequence(Discrete(2)))
        SingleAgentEnvRunner(config=use_spaces(config, max_len=2, action_max_len=2))


def test_rllib_draws_many_components_at_once_and_inside_the_space():
    actions = MultiDiscrete([2] * 20 + [400], start=[-1] * 21)
    config = PPOConfig().environment(
        Sampled, env_config={"observations": Box(0, 1, (2,)), "actions": actions}
    )
    use_batching(use_spaces(config.env_runners(num_env_runners=0)))
    runner = config.env_runner_cls(config=config)
    assert issubclass(runner.module.get_exploration_action_dist_cls(), PaddedActionDistribution)
    drawn = np.concatenate([one.get_actions() for one in runner.sample(num_timesteps=50)])
    assert set(drawn[:, :20].ravel()) == {0, 1} and 200 < drawn[:, 20].max() < 400
