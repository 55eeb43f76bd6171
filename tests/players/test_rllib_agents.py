"""RLlib's own multi-agent configs under `use_spaces`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from pettingzoo.classic import rps_v2, tictactoe_v3
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.rllib.examples.rl_modules.classes import BeatLastHeuristicRLM
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

from rl_bridges.bridge.spec import spec_of
from rl_bridges.roles import IndexOf, Rows
from rllib_ext import get_codec, load_policy, use_spaces
from tests.rllib_ext.spaces.support import LISTS, built, keyed, observation_for
from tests.rllib_ext.spaces.test_multi_agent import team
from tests.spaces.catalogue import MAX_LEN

pytestmark = pytest.mark.usefixtures("local_ray")


def against(env, second_agent, spec):
    config = PPOConfig().environment(env).env_runners(num_env_runners=0).debugging(seed=0)
    config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)
    config.multi_agent(
        policies={"learner", "other"},
        policy_mapping_fn=lambda agent, *_, **__: "other" if agent == second_agent else "learner",
        policies_to_train=["learner"],
    )
    specs = {"learner": RLModuleSpec(model_config={"fcnet_hiddens": [8]}), "other": spec}
    return config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))


class Hands(ParallelPettingZooEnv):
    def __init__(self, config):
        super().__init__(rps_v2.parallel_env())


class Board(PettingZooEnv):
    def __init__(self, config):
        super().__init__(tictactoe_v3.env())


@pytest.mark.parametrize("remote_runners", [0, 1])
def test_a_shared_module_has_one_set_of_statistics(remote_runners, tmp_path):
    bodies = {"a": Dict(x=Box(100, 101, ())), "b": Dict(x=Box(100, 101, ()))}
    config = team(bodies, {"a": "both", "b": "both"}, turn_based=True).env_runners(
        num_env_runners=remote_runners
    )
    with built(use_spaces(config, normalize=True)) as algorithm:
        steps = [algorithm.train() for _ in range(2)][-1]["env_runners"]["num_env_steps_sampled_lifetime"]
        algorithm.save_to_path(tmp_path)
    with built(config) as algorithm:
        algorithm.restore_from_path(str(tmp_path))
        algorithm.train()
        algorithm.save_to_path(tmp_path / "later")
    raw = [observation_for(keyed(bodies["a"]), key) for key in range(20)]
    policies = [load_policy(tmp_path, **agent) for agent in ({}, {"agent_id": "a"}, {"agent_id": "b"})]
    assert len({policy.bridge.observe(raw).tobytes() for policy in policies}) == 1
    counts = [
        one.bridge.normalizer.shared[0].samples for one in (policies[0], load_policy(tmp_path / "later"))
    ]
    assert steps <= counts[0] < 1.3 * steps < counts[1]


@pytest.mark.parametrize("flattens", [False, True])
def test_rllibs_heuristic_gets_raw_observations(flattens):
    spec = RLModuleSpec(BeatLastHeuristicRLM, Discrete(4), Discrete(3))
    config = against(Hands, "player_1", spec)
    if flattens:
        piece = {"multi_agent": True, "agent_ids": {"player_0"}}
        config.env_runners(env_to_module_connector=lambda *_: FlattenObservations(**piece))
    with built(use_spaces(config, normalize=True)) as algorithm:
        algorithm.train()
        (episode,) = algorithm.env_runner.sample(num_episodes=1)
    learner, other = (episode.agent_episodes[f"player_{number}"] for number in (0, 1))
    assert list(other.get_actions())[1:] == [(action + 1) % 3 for action in learner.get_actions()][:-1]
    assert (np.shape(learner.get_observations(0)), np.shape(other.get_observations(0))) == (
        (4,),
        () if flattens else (4,),
    )


def test_a_scripted_module_gets_its_lists_as_they_were():
    seen = []

    class Noting(RLModule):
        def _forward(self, batch, **kwargs):
            seen.extend(batch["obs"])
            return {"actions": np.zeros(len(batch["obs"]), int)}

    config = team({"a": LISTS, "b": LISTS}).multi_agent(policies_to_train=["a"])
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"b": RLModuleSpec(Noting)}))
    with built(use_spaces(config, max_len=MAX_LEN, normalize=True)) as algorithm:
        algorithm.train()
    assert len(seen) > 10 and all(obs in keyed(LISTS) for obs in seen)


def test_rllibs_random_module_plays_legally():
    with built(use_spaces(against(Board, "player_2", RLModuleSpec(RandomRLModule)))) as algorithm:
        algorithm.train()
        episodes = [one.agent_episodes["player_2"] for one in algorithm.env_runner.sample(num_episodes=40)]
        codec = get_codec(algorithm, "learner")
    steps = [
        (codec.unflatten(one.get_observations(t)), one.get_actions(t))
        for one in episodes
        for t in range(len(one))
    ]
    assert all(obs["action_mask"][action] for obs, action in steps)
    assert {action for _, action in steps} == set(range(9))


def test_get_codec_takes_any_field_of_a_padded_dict():
    body = Dict(ids=Sequence(Discrete(3)), table=Box(0, 1, (4, 2)), row=Discrete(4))
    roles = {"rows": Rows("body.table"), "body.row": IndexOf("rows")}
    config = use_spaces(team({"a": body}), max_len=MAX_LEN, layout="padded", roles=roles)
    space = config.env_runner_cls(config=config).module["a"].observation_space
    assert not spec_of(space).plan
    for field, own in ((space["body"], body), *((space["body"][key], body[key]) for key in body)):
        assert get_codec(field).space == own
