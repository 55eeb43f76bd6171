"""The users' scripts behind the files in `scripts/`. Later releases run them unchanged, and then load.

The stored files name things in this module, so none may be renamed or removed.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

import rl_bridges
import tianshou_ext
from rl_bridges import BoundedSequence, Codec, SpaceError, contains, register_space, validate
from rl_bridges.nn import SpaceEncoder
from rl_bridges.wrappers import FlattenObservation
from rllib_ext import FlattenObservations, ValidateObservations, use_spaces
from tests.spaces.catalogue import sample
from tianshou_ext import SpaceNet

MAX_LEN = 5  # no power of two, so that a wrong scale of a list's length shows
SIZES = {"width": 4, "attention_heads": 2, "image_channels": 2, "image_features": 4}
PLACE, CHOICES, FORCES = Box(-90, 90, (2,)), Discrete(3), Box(-1, 1, (2,))
SPACES = {
    "lists": Dict(fuel=Box(900, 1100, (1,)), crates=Sequence(Dict(kind=Discrete(2), at=PLACE))),
    "grid": Dict(board=Box(0, 30, (5, 6, 2)), foes=Sequence(PLACE), seen=Sequence(Box(-1, 1, (5, 5, 2)))),
    "cross_attention": Dict(
        foes=Sequence(Dict(at=PLACE, kind=Discrete(3))), food=Sequence(Box(0, 1, (3,))), me=PLACE
    ),
    "ranges": Dict(
        distance=Box(0, np.inf, (2,)),
        time=Box(1.7e9, 1.7e9 + 1, (1,), np.float64),
        stones=Box(0, 1, (19, 19, 2), np.uint8),
    ),
    "embedding": Dict(word=Discrete(4100), me=PLACE),
}
KINDS = {"grid": "set", "cross_attention": "attention"}


class Sampled(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = SPACES[config["space"]], config.get("actions", CHOICES)

    def observe(self):
        return sample(self.observation_space, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(np.sum(action)) / 4, self.np_random.random() < 0.2, False, {}


class Arena(Sampled):
    """Its code names a module, classes and functions of rl_bridges, which its pickle then names too."""

    def __init__(self, config=None):
        self.observation_space = Dict(me=PLACE, foes=BoundedSequence(PLACE, 6))
        self.action_space, self.codec = CHOICES, Codec(self.observation_space)

    def observe(self):
        observation = super().observe()
        validate(self.observation_space, observation)
        if not contains(self.codec.space, observation) or rl_bridges.diff(PLACE, self.codec.space["me"]):
            raise SpaceError("The arena has left its space.")
        return observation


class Dial(gym.Space):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def contains(self, x):
        return x in self.names


def decode_dial(space, index):
    return space.names[index]


class Panel(Sampled):
    def __init__(self, config=None):
        self.dial = Dial(("low", "mid", "high"))
        self.observation_space = Dict(main=self.dial, others=Sequence(self.dial), me=PLACE)
        self.action_space = CHOICES

    def observe(self):
        main, *others = (self.dial.names[i] for i in self.np_random.integers(3, size=5))
        others = tuple(others[: self.np_random.integers(5)])
        return {"main": main, "others": others, "me": sample(PLACE, self.np_random)}


class Tour(Sampled):
    def __init__(self, config=None):
        self.observation_space = Dict(places=Box(0, 50, (5, 2)), open=MultiBinary(5), me=PLACE)
        self.action_space = Discrete(5)

    def observe(self):
        observation = super().observe()
        observation["open"][self.np_random.integers(5)] = 1
        self.open = observation["open"].copy()
        return observation

    def step(self, action):
        assert self.open[action]
        return super().step(action)


class Hunt(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.agents, self.possible_agents = ["fox", "hen"], ["fox", "hen"]
        self.observation_spaces = {"fox": SPACES["cross_attention"], "hen": SPACES["lists"]}
        self.action_spaces = {"fox": CHOICES, "hen": FORCES}

    def observe(self):
        return {agent: sample(space, self.np_random) for agent, space in self.observation_spaces.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, actions):
        rewards = {agent: float(np.sum(action)) / 4 for agent, action in actions.items()}
        return self.observe(), rewards, {"__all__": self.np_random.random() < 0.2}, {"__all__": False}, {}


def small(env=Sampled, config=None, model=None, **env_config):
    config = config or PPOConfig().training(train_batch_size_per_learner=48, minibatch_size=24, num_epochs=1)
    config.environment(env, env_config=env_config).env_runners(num_env_runners=0).debugging(seed=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    return config.rl_module(model_config={"fcnet_hiddens": [4], **(model or {})})


def with_lambdas():
    config = small(lambda context: Sampled({"space": "lists"}))
    config.env_runners(
        env_to_module_connector=lambda env, spaces, device: [
            ValidateObservations(),
            FlattenObservations(max_len=MAX_LEN),
        ]
    )
    return use_spaces(config, normalize=True, encoder_kwargs=SIZES)


def main():
    return use_spaces(small(Arena), encoder_kwargs=SIZES)


def grid():
    return use_spaces(small(space="grid"), max_len=MAX_LEN, encoder_kwargs=SIZES)


def cross_attention():
    config = small(space="cross_attention")
    return use_spaces(config, max_len=MAX_LEN, encoder="attention", encoder_kwargs=SIZES)


def with_registration(dial, panel):
    register_space(
        dial,
        space=lambda space: Discrete(len(space.names)),
        encode=lambda space, name: space.names.index(name),
        decode=decode_dial,
    )
    return use_spaces(small(panel), max_len=MAX_LEN, encoder_kwargs=SIZES)


def registered():
    """The space and the env come from a module, also when this file is `__main__`."""
    from tests.stored import scripts

    return with_registration(scripts.Dial, scripts.Panel)


def registered_in_main():
    return with_registration(Dial, Panel)


def sac():
    config = SACConfig().training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=4)
    model = {"head_fcnet_hiddens": [4], "fusionnet_hiddens": [4]}
    config = small(config=config, model=model, space="grid", actions=FORCES)
    return use_spaces(config.env_runners(rollout_fragment_length=16), max_len=MAX_LEN, encoder_kwargs=SIZES)


def pointer():
    from rl_bridges.roles import IndexOf, Rows

    return use_spaces(
        small(Tour),
        roles={"stops": Rows("places")},
        action_roles=IndexOf("stops"),
        action_mask="obs.open",
        encoder_kwargs=SIZES,
    )


def ranges():
    return use_spaces(small(space="ranges"), encoder_kwargs=SIZES)


def embedding_lstm():
    config = small(space="embedding", model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4})
    return use_spaces(config, encoder_kwargs={"width": 2})


def own_module(agent, episode, **keywords):
    return agent


def multi_agent():
    config = small(Hunt).multi_agent(policies={"fox", "hen"}, policy_mapping_fn=own_module)
    return use_spaces(config, max_len=MAX_LEN, normalize=True, encoder_kwargs=SIZES)


RUNS_SINCE_FORMAT_2 = {run.__name__: run for run in (sac, pointer, ranges, embedding_lstm, multi_agent)}
RUNS = {**RUNS_SINCE_FORMAT_2, "lambda": with_lambdas}
# Registrations come last, so that they reach no other checkpoint.
RUNS |= {run.__name__: run for run in (main, grid, cross_attention, registered, registered_in_main)}
# These were made with this file as `__main__`, so they hold its classes and functions by value.
RUNS_IN_MAIN = ("main", "registered", "registered_in_main")


def runs_of(release):
    return [name for name in RUNS if release != "0.1.0" or name not in RUNS_SINCE_FORMAT_2]


def raw_observations(env):
    return [env.reset(seed=seed)[0] for seed in range(6)]


def flat_observations(space):
    return Codec(SPACES[space], MAX_LEN).flatten_batch(raw_observations(Sampled({"space": space})))


def tianshou_envs(cls, space, wrap=lambda env: env):
    config = {"space": space, "actions": FORCES if cls is SAC else CHOICES}
    envs = DummyVectorEnv([lambda: wrap(Sampled(config))] * 2)
    envs.seed(0)
    return envs


def made(cls, space):
    """An algorithm and its envs, as scripts have them since 0.2."""
    envs = tianshou_ext.use_spaces(tianshou_envs(cls, space), max_len=MAX_LEN)
    sizes = {"hidden_sizes": [4], "activation": torch.nn.Tanh, **SIZES}
    return tianshou_ext.make_algorithm(cls, envs, encoder=KINDS[space], encoder_kwargs=sizes), envs


def hand_built(cls, space, hidden_sizes=(4,)):
    """An algorithm and its envs, from Tianshou's own actors and critics."""

    def net(**keywords):
        sizes = {"hidden_sizes": hidden_sizes, "activation": torch.nn.Tanh, **SIZES}
        return SpaceNet(Codec(SPACES[space], MAX_LEN), KINDS[space], **sizes, **keywords)

    adam = AdamOptimizerFactory(lr=1e-3)
    envs = tianshou_envs(cls, space, lambda env: FlattenObservation(env, MAX_LEN))
    if cls is SAC:
        actor = ContinuousActorProbabilistic(
            preprocess_net=net(), action_shape=2, unbounded=True, conditioned_sigma=True
        )
        critics = {key: ContinuousCritic(preprocess_net=net(action_shape=2)) for key in ("critic", "critic2")}
        policy = SACPolicy(actor=actor, action_space=FORCES)
        return SAC(policy=policy, policy_optim=adam, critic_optim=adam, **critics), envs
    actor = DiscreteActor(preprocess_net=net(), action_shape=3, softmax_output=False)
    if cls is PPO:
        policy = DiscreteActorPolicy(actor=actor, action_space=CHOICES)
        return PPO(policy=policy, critic=DiscreteCritic(preprocess_net=net()), optim=adam), envs
    policy = DiscreteQLearningPolicy(model=actor, action_space=CHOICES, eps_training=0.5)
    return DQN(policy=policy, optim=adam, target_update_freq=100), envs


def tianshou_runs_of(release):
    """By name: a function that gives the algorithm and its envs, and its arguments."""
    build = hand_built if release == "0.1.0" else made
    runs = {
        f"tianshou_{cls.__name__.lower()}_{space}": (build, cls, space)
        for cls in (PPO, SAC, DQN)
        for space in KINDS
    }
    return runs if release != "0.2.0" else runs | {"tianshou_no_mlp": (hand_built, DQN, "grid", [])}


def update(algorithm, envs):
    collector = Collector(algorithm, envs, VectorReplayBuffer(16, 2))
    sizes = {"batch_size": 8, "repeat": 1} if isinstance(algorithm, PPO) else {"sample_size": 8}
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=16, reset_before_collect=True)
        algorithm.update(buffer=collector.buffer, **sizes)


def encoder_with_adam(space):
    codec = Codec(SPACES[space], MAX_LEN)
    encoder = SpaceEncoder(codec, KINDS[space], hidden_sizes=[4, 3], activation=torch.nn.Tanh, **SIZES)
    return encoder, torch.optim.Adam(encoder.parameters(), lr=1e-3)


def loss_of(outputs):
    return (outputs - torch.linspace(-1, 1, outputs.numel()).view_as(outputs)).square().mean()


def fit(encoder, optimiser, inputs, steps):
    for _ in range(steps):
        optimiser.zero_grad()
        loss_of(encoder(inputs)).backward()
        optimiser.step()


# What follows reads the results, in the same way when they are stored and when they are checked.


def as_arrays(value):
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_arrays, value))
    return value.numpy(force=True).copy()


def served(policy, observations):
    """The module's inputs and logits, and the actions, for one episode of these observations."""
    forward, inputs, logits = policy.module.forward_inference, [], []

    def recording(batch):
        outputs = forward(batch)
        inputs.append(as_arrays(batch["obs"]))
        # Releases differ in how far below this they put a masked choice.
        logits.append(as_arrays(outputs["action_dist_inputs"].clamp(min=-1e9)))
        return outputs

    policy.module.forward_inference = recording
    actions = [policy(observation) for observation in observations]
    return {"inputs": inputs, "logits": logits, "actions": actions}


def learner_of(algorithm):
    return algorithm.learner_group._learner


def rllib_optimisers(algorithm):
    """All but that of SAC's temperature, whose value RLlib does not save."""
    learner = learner_of(algorithm)
    named = (pair for key in sorted(learner.module.keys()) for pair in learner.get_optimizers_for_module(key))
    return [optimiser for name, optimiser in named if name != "alpha"]


def rllib_values(module, inputs):
    """What a learner's critic makes of each input. An LSTM starts anew for each."""
    values = []
    for one in inputs:
        batch = {"obs": convert_to_torch_tensor(one)}
        if module.is_stateful():
            batch["state_in"] = _with_a_batch_axis(module.get_initial_state())
        if hasattr(module, "compute_q_values"):
            values.append(module.compute_q_values(batch | {"actions": torch.tensor([[0.5, -0.25]])}))
        else:
            values.append(module.compute_values(batch))
    return as_arrays(torch.stack(values))


def _with_a_batch_axis(state):
    if isinstance(state, dict):
        return {key: _with_a_batch_axis(part) for key, part in state.items()}
    return torch.as_tensor(state)[None]


def tianshou_optimisers(algorithm):
    return [optimiser._optim for optimiser in algorithm._optimizers]


def tianshou_outputs(algorithm, inputs):
    """Of each network, the targets included."""
    if isinstance(algorithm, DQN):
        outputs = {"model": algorithm.policy.model(inputs)[0], "model_old": algorithm.model_old(inputs)[0]}
    elif isinstance(algorithm, PPO):
        outputs = {"actor": algorithm.policy.actor(inputs)[0], "critic": algorithm.critic(inputs)}
    else:
        actions = np.linspace(-1, 1, 2 * len(inputs), dtype=np.float32).reshape(-1, 2)
        critics = ("critic", "critic2", "critic_old", "critic2_old")
        outputs = {name: getattr(algorithm, name)(inputs, actions) for name in critics}
        outputs["actor"] = torch.cat(algorithm.policy.actor(inputs)[0], -1)
    return as_arrays(outputs)
