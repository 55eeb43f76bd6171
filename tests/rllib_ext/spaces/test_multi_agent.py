import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text
from pettingzoo.classic import tictactoe_v3
from ray import tune
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

from rl_bridges import Codec, SpaceError
from rllib_ext import FlattenObservations, ValidateObservations, get_codec, load_policy, use_spaces
from tests.rllib_ext.spaces.support import LISTS, WITH_IMAGE, built, keyed, keys_of, observation_for, small
from tests.spaces.catalogue import MAX_LEN

pytestmark = pytest.mark.usefixtures("local_ray")


class Team(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.observation_spaces = {agent: keyed(body) for agent, body in config["bodies"].items()}
        self.agents = self.possible_agents = list(self.observation_spaces)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(2)) | config.get("actions", {})
        self.turn_based, self.received = config.get("turn_based"), []

    def observe(self, agents):
        return {agent: observation_for(self.observation_spaces[agent], self.key) for agent in agents}

    def due(self):
        return [self.agents[self.key % len(self.agents)]] if self.turn_based else self.agents

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key = 100 * int(self.np_random.integers(1, 2**16))
        return self.observe(self.due()), {}

    def step(self, actions):
        self.received.append(actions)
        self.key += 1
        # The agents that are not due get no last observation.
        return self.observe(self.due()), dict.fromkeys(actions, 1.0), {"__all__": self.key % 100 == 7}, {}, {}


def team(bodies, modules=None, **env_config):
    modules = modules or {agent: agent for agent in bodies}
    config = small(env=Team, bodies=bodies, **env_config).env_runners(num_envs_per_env_runner=2)
    return config.multi_agent(
        policies=set(modules.values()), policy_mapping_fn=lambda agent, *_, **__: modules[agent]
    )


def check_agents(episodes, bodies):
    for agent, body in bodies.items():
        own = [episode.agent_episodes[agent] for episode in episodes if agent in episode.agent_episodes]
        keys_of([e.get_observations(t) for e in own for t in range(len(e) + 1)], Codec(keyed(body), MAX_LEN))


@pytest.mark.parametrize("turn_based", [False, True])
def test_agents_with_different_spaces(turn_based, spy, tmp_path):
    bodies = {"scout": LISTS, "pilot": WITH_IMAGE}
    config = team(bodies, turn_based=turn_based, actions={"scout": Sequence(Discrete(3))})
    with built(
        use_spaces(config, max_len={"body.ids": MAX_LEN, "body.others": 3}, action_max_len=2)
    ) as algorithm:
        algorithm.train()
        check_agents(algorithm.env_runner.sample(num_timesteps=30), bodies)
        codecs = {agent: get_codec(algorithm, agent) for agent in bodies}
        received = algorithm.env_runner.env.envs[0].unwrapped.received
        algorithm.save_to_path(str(tmp_path))
    keys_of([row for row in spy.learning if isinstance(row, np.ndarray)], codecs["scout"])
    keys_of([row for row in spy.learning if isinstance(row, dict)], codecs["pilot"])
    assert {len(actions["scout"]) for actions in received if "scout" in actions} == {0, 1, 2}
    assert isinstance(load_policy(tmp_path, "scout")(observation_for(keyed(LISTS), 1)), tuple)
    with pytest.raises(ValueError, match=r"module_id, one of \['pilot', 'scout'\]"):
        get_codec(tmp_path)


def test_agents_share_a_module_on_remote_runners(spy):
    config = team({"a": LISTS, "b": LISTS}, {"a": "both", "b": "both"}).env_runners(num_env_runners=1)
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"both": RLModuleSpec()}))
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        algorithm.train()
        keys_of(spy.learning, get_codec(algorithm))


@pytest.mark.parametrize("spelt_out", [False, True])
def test_spaces_of_one_flat_size_keep_their_own_encoders(spelt_out):
    bodies = {"a": Sequence(Discrete(3)), "b": Box(0, 1, (16,))}
    config = team(bodies, {"a": "first", "b": "second"})
    specs = {"first": RLModuleSpec(observation_space=keyed(bodies["a"]))} if spelt_out else {}
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    module = MultiAgentEnvRunner(config=use_spaces(config, max_len=MAX_LEN)).module
    assert ["SetEncoder" in repr(module[name]) for name in ("first", "second")] == [True, False]


@pytest.mark.parametrize("turn_based", [False, True])
def test_the_connectors_work_alone(turn_based):
    bodies = {"scout": LISTS, "pilot": Sequence(Discrete(2))}
    config = team(bodies, turn_based=turn_based).env_runners(
        env_to_module_connector=lambda env, spaces, device: [
            ValidateObservations(multi_agent=True),
            FlattenObservations(max_len=MAX_LEN, multi_agent=True),
        ]
    )
    runner = MultiAgentEnvRunner(config=config)
    for _ in range(3):
        check_agents(runner.sample(num_timesteps=25), bodies)


@pytest.mark.parametrize("turn_based", [False, True])
def test_each_observation_is_normalised_once(turn_based):
    bodies = {"a": Dict(x=Box(100, 101, ())), "b": Dict(x=Box(-7, -5, ()))}
    runner = MultiAgentEnvRunner(config=use_spaces(team(bodies, turn_based=turn_based), normalize=True))
    episodes = [episode for _ in range(20) for episode in runner.sample(num_timesteps=25)]
    for agent in bodies:
        own = [e.agent_episodes[agent] for e in episodes[10:] if agent in e.agent_episodes]
        numbers = np.array([e.get_observations(t)[0] for e in own for t in range(len(e) + 1)])
        assert (numbers.mean(), numbers.std()) == pytest.approx((0, 1), abs=0.2)


def test_an_entry_must_name_a_part_of_some_agent():
    with pytest.raises(SpaceError, match=r"\['body.typo'\].*body.ids"):
        MultiAgentEnvRunner(config=use_spaces(team({"a": LISTS, "b": WITH_IMAGE}), max_len={"body.typo": 2}))


def test_pettingzoo_tic_tac_toe(spy):
    tune.register_env("tictactoe", lambda _: PettingZooEnv(tictactoe_v3.env()))
    config = small(env="tictactoe").multi_agent(
        policies={"player"}, policy_mapping_fn=lambda *_, **__: "player"
    )
    with built(use_spaces(config)) as algorithm:
        algorithm.train()
        codec = get_codec(algorithm)
    boards = [codec.unflatten(row) for row in spy.learning]
    assert max(board["observation"].sum() for board in boards) >= 2
    for board in (board for board in boards if board["action_mask"].any()):
        assert list(board["action_mask"]) == list(1 - board["observation"].sum(-1).ravel())


def test_writes_to_the_unwrapped_env_reach_the_users():
    runner = MultiAgentEnvRunner(config=use_spaces(team({"a": LISTS}), max_len=MAX_LEN))
    unwrapped = runner.env.envs[0].unwrapped
    own = unwrapped.env
    assert type(own) is Team
    unwrapped.size, unwrapped.agents, unwrapped.np_random = 3, ["a"], np.random.default_rng(5)
    assert (own.size, own.agents, own.np_random.random()) == (3, ["a"], np.random.default_rng(5).random())
    own.size = 4
    assert (unwrapped.size, unwrapped.np_random) == (4, own.np_random)
    del unwrapped.size
    assert not hasattr(own, "size")
    assert list(own.observation_spaces["a"]) == ["body", "key"]


def test_agents_whose_encoded_spaces_are_equal_are_served_in_their_own(tmp_path):
    bodies = {"a": Text(2, charset="xy"), "b": Text(2, charset="pq")}
    actions = {"a": Discrete(2, start=-9), "b": Discrete(2, start=5)}
    with built(use_spaces(team(bodies, {"a": "first", "b": "second"}, actions=actions))) as algorithm:
        algorithm.save_to_path(str(tmp_path))
    with pytest.raises(ValueError, match=r"pass agent_id, one of \['a', 'b'\]"):
        load_policy(tmp_path, "second")
    for module, agent in (("first", "a"), ("second", "b")):
        policy = load_policy(tmp_path, module, agent_id=agent)
        assert policy(observation_for(keyed(bodies[agent]), 1)) in actions[agent]
