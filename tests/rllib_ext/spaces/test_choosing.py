"""Masks and action roles."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from rl_bridges import SpaceError, contains
from rl_bridges.nests import map_arrays
from rl_bridges.nn import SpaceEncoder
from rl_bridges.pool import make_vec
from rl_bridges.roles import IndexOf
from rllib_ext import BatchedEnvRunner, get_codec, load_policy, use_envpool, use_spaces
from tests.auction import Auction
from tests.masked import (
    CASES,
    LONE_CHOICES,
    SLOTS,
    SOURCES,
    StrictTaxi,
    is_allowed,
    keywords_for,
    situations,
    strict_env,
)
from tests.rllib_ext.spaces.support import KeyedEnv, built, small

pytestmark = pytest.mark.usefixtures("local_ray")

CONFIGS = {"PPO": PPOConfig, "APPO": APPOConfig, "IMPALA": IMPALAConfig, "DQN": DQNConfig, "SAC": SACConfig}


def tiny(algorithm, env, model=None, **env_config):
    config = CONFIGS[algorithm]().training(train_batch_size_per_learner=24).learners(num_learners=0)
    if algorithm in ("DQN", "SAC"):
        config.training(num_steps_sampled_before_learning_starts=12)
    else:
        config.training(minibatch_size=24, num_epochs=2 if algorithm == "PPO" else 1, entropy_coeff=0.01)
    small(config, env=env, **env_config).env_runners(num_envs_per_env_runner=2, rollout_fragment_length=12)
    return config.rl_module(model_config={"fcnet_hiddens": [8], **(model or {})})


def strict(algorithm, name, source="obs", is_found=False, model=None, **keywords):
    config = tiny(algorithm, StrictEnv, model, case=name, source=source)
    return use_spaces(config, encoder_kwargs={"width": 8}, **keywords_for(name, source, is_found) | keywords)


class StrictEnv(gym.Env):
    def __new__(cls, config):
        return strict_env(config)


def weights_of(algorithm):
    return algorithm.learner_group.get_weights()


def train(algorithm):
    """RLlib hides a NaN gradient by zeroing it, so they are watched as they arise."""
    gradients = []

    def watch(learner):
        for parameter in (one for module in learner.module.values() for one in module.parameters()):
            if parameter.requires_grad:
                parameter.register_hook(gradients.append)

    algorithm.learner_group.foreach_learner(watch)
    for _ in range(200):
        algorithm.train()
        if len(gradients) > 60:
            break
    assert all(one.isfinite().all() for one in gradients) and any(one.any() for one in gradients)


def play_in_every_way(runner):
    for arguments in ({"random_actions": True}, {"explore": True}, {"explore": False}):
        assert len(runner.sample(num_episodes=4, **arguments)) >= 4


def check_serving(checkpoint, name, source, **arguments):
    observations, infos, legal = situations(name, 24, source)
    for explore in (False, True):
        policy = load_policy(checkpoint, explore=explore, **arguments)
        actions = policy.batch(observations, infos)
        policy.reset()
        for action, own in zip(
            [*actions, policy(observations[0], infos[0])], [*legal, legal[0]], strict=True
        ):
            assert contains(CASES[name].actions, action) and is_allowed(CASES[name], action, own)


@pytest.mark.parametrize("name", CASES)
def test_ppo_never_acts_illegally(name, tmp_path):
    number = list(CASES).index(name)
    source, layout = list(SOURCES)[number % 3], ["flat", "padded"][number % 2]
    config = strict("PPO", name, source, number % 4 < 2, layout=layout, normalize=True)
    config.env_runners(env_runner_cls=BatchedEnvRunner if number // 2 % 2 else None)
    with built(config) as algorithm:
        train(algorithm)
        play_in_every_way(algorithm.env_runner)
        assert getattr(algorithm.env_runner, "stock_loop_reason", None) is None
        check_serving(algorithm.save_to_path(str(tmp_path)), name, source)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", CASES)
def test_each_mask_in_each_place(name, source):
    play_in_every_way(BatchedEnvRunner(config=strict("PPO", name, source)))


@pytest.mark.parametrize(
    ("algorithm_name", "name", "model"),
    [
        *((algorithm, name, None) for algorithm in ("DQN", "SAC") for name in LONE_CHOICES[::2]),
        *((algorithm, name, None) for algorithm in ("APPO", "IMPALA") for name in ("joint", "per item")),
        *(
            (algorithm, "two pointers", {"use_lstm": True, "max_seq_len": 3})
            for algorithm in ("PPO", "APPO", "IMPALA")
        ),
        ("PPO", "per item, continuous", {"use_lstm": True, "max_seq_len": 3}),
        (
            "PPO",
            "rows",
            {"use_lstm": True, "max_seq_len": 3, "vf_share_layers": True, "head_fcnet_hiddens": [4]},
        ),
    ],
    ids=lambda value: "lstm" if isinstance(value, dict) else value,
)
def test_the_other_algorithms_and_lstms_never_do(algorithm_name, name, model, tmp_path):
    with built(strict(algorithm_name, name, "info", model=model)) as algorithm:
        train(algorithm)
        check_serving(algorithm.save_to_path(str(tmp_path)), name, "info")
        play_in_every_way(algorithm.env_runner)


def test_a_method_that_needs_an_argument_is_no_source():
    with built(use_spaces(tiny("PPO", StrictTaxi), action_mask=True)) as algorithm:
        train(algorithm)
        play_in_every_way(algorithm.env_runner)


def test_async_sub_envs():
    config = strict("PPO", "joint", "env").env_runners(gym_env_vectorize_mode="async")
    play_in_every_way(runner := SingleAgentEnvRunner(config=config))
    runner.stop()


def learner_and_steps(algorithm):
    """The learner's module, and transitions with each step's and each next step's raw mask."""
    episodes = algorithm.env_runner.sample(num_episodes=40, random_actions=True)
    steps = [(episode, t) for episode in episodes for t in range(len(episode))]
    batch = {
        key: torch.tensor(np.array([episode.get_observations(t + ahead) for episode, t in steps]))
        for key, ahead in (("obs", 0), ("new_obs", 1))
    }
    masks = (
        torch.tensor(np.array([e.get_infos(t + ahead)["legal_action_mask"] for e, t in steps])) > 0
        for ahead in (0, 1)
    )
    (module,) = algorithm.learner_group.foreach_learner(lambda learner: learner.module["default_policy"])
    return module.get(), batch, *masks


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize("double_q", [True, False])
def test_q_values_follow_each_steps_own_mask(dueling, double_q):
    with built(strict("DQN", "floats", "info").training(dueling=dueling, double_q=double_q)) as algorithm:
        train(algorithm)
        module, batch, masks, next_masks = learner_and_steps(algorithm)
    outputs = module.forward_train(batch)
    for key, own in [
        ("qf_preds", masks),
        ("qf_target_next_preds", next_masks),
        *[("qf_next_preds", next_masks)] * double_q,
    ]:
        is_stuck = ~own.any(1)
        assert is_stuck.any() and torch.equal(outputs[key].isfinite()[~is_stuck], own[~is_stuck])
        assert outputs[key][is_stuck].amax(1).abs().max() < 1e-20
    module.zero_grad()
    outputs["qf_preds"][~masks.any(1)].amax(1).sum().backward()
    assert not any(p.grad.any() for p in module.parameters() if p.grad is not None)


def test_sacs_soft_values_sum_over_the_legal_actions():
    with built(strict("SAC", "floats", "info")) as algorithm:
        train(algorithm)
        module, batch, masks, next_masks = learner_and_steps(algorithm)
    with torch.no_grad():
        outputs = module.forward_train(batch)
    for suffix, own in (("", masks), ("_next", next_masks)):
        probabilities, logs = outputs[f"action_probs{suffix}"], outputs[f"action_log_probs{suffix}"]
        assert logs.isfinite().all()
        assert torch.equal((probabilities > 1e-25)[own.any(1)], own[own.any(1)])
    values = (probabilities * (outputs["q_target_next"] - logs)).sum(1)
    expected = [
        (p[m] * (q[m] - p[m].log())).sum()
        for p, q, m in zip(probabilities, outputs["q_target_next"], own, strict=True)
    ]
    torch.testing.assert_close(values, torch.stack(expected))
    assert not own.any(1).all()


def test_ppo_clips_each_items_ratio():
    config = strict("PPO", "per item").training(
        use_kl_loss=False, use_critic=False, entropy_coeff=0.0, clip_param=0.2
    )
    with built(config) as algorithm:
        (learner,) = algorithm.learner_group.foreach_learner(lambda learner: learner)
        learner = learner.get()
        module = learner.module["default_policy"]
        observations = get_codec(algorithm).flatten_batch(next(iter(situations("per item", 64))))
        batch = {"obs": torch.tensor(observations), "advantages": torch.linspace(-1, 1, 64)}
        old = module.forward_train(batch)["action_dist_inputs"].detach()
        actions = module.get_train_action_dist_cls().from_logits(old).sample()
        for name, parameter in module.pi.named_parameters():
            parameter.data *= 30 if ".last." in name else 1
        outputs = module.forward_train(batch)
        batch |= {"action_dist_inputs": old, "actions": actions, "value_targets": torch.zeros(64)}
        loss = learner.compute_loss_for_module(
            module_id="default_policy", config=config, batch=batch, fwd_out=outputs
        )
    then, now = (
        one.view(64, SLOTS, 4)[..., 1:].softmax(2).gather(2, actions["values"][..., None] - 2)[..., 0]
        for one in (old, outputs["action_dist_inputs"])
    )
    counts = (old.view(64, SLOTS, 4)[..., 1:].amax(2) > -1e8) | (actions["mask"] == 1)
    ratios, advantages = now / then, batch["advantages"][:, None]
    assert ratios.max() > 1.2
    gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    torch.testing.assert_close(loss, -(gains * counts).sum() / 64)


@pytest.mark.parametrize(
    ("name", "actions", "gives_raw_spaces"),
    [("pointer among other choices", SLOTS + 2, True), ("rows", 18, False)],
)
def test_bc_learns_from_a_recording(name, actions, gives_raw_spaces, tmp_path):
    source = "info"
    recording = strict("PPO", name, source).env_runners(batch_mode="complete_episodes")
    recording.offline_data(
        output=str(tmp_path / "data"), output_write_episodes=False, output_max_rows_per_file=40
    )
    with built(recording) as algorithm:
        algorithm.env_runner.sample(num_episodes=16)
        env = (
            strict_env({"case": name, "source": source}) if gives_raw_spaces else algorithm.env_runner.module
        )
    config = BCConfig().environment(observation_space=env.observation_space, action_space=env.action_space)
    config.offline_data(input_=str(tmp_path / "data"), dataset_num_iters_per_learner=8)
    config.training(train_batch_size_per_learner=32).rl_module(model_config={"fcnet_hiddens": [8]})
    with built(use_spaces(config, **keywords_for(name, source))) as algorithm:
        assert 0 < algorithm.train()["learners"]["default_policy"]["policy_loss"] < np.log(actions)
        check_serving(algorithm.save_to_path(str(tmp_path / "saved")), name, source)


class Team(MultiAgentEnv):
    """The scout has neither a mask nor discrete actions."""

    def __init__(self, config):
        super().__init__()
        self.members = {
            agent: strict_env({"case": case, "source": config["source"]})
            for agent, case in config["cases"].items()
        }
        self.agents = self.possible_agents = list(self.members)
        self.observation_spaces = {agent: env.observation_space for agent, env in self.members.items()}
        self.action_spaces = {agent: env.action_space for agent, env in self.members.items()}

    def reset(self, *, seed=None, options=None):
        results = {agent: env.reset(seed=seed) for agent, env in self.members.items()}
        return tuple({agent: result[i] for agent, result in results.items()} for i in range(2))

    def step(self, actions):
        results = {agent: self.members[agent].step(action) for agent, action in actions.items()}
        observations, rewards, ends, cuts, infos = (
            {a: one[i] for a, one in results.items()} for i in range(5)
        )
        ends = dict.fromkeys([*ends, "__all__"], any(ends.values()) or any(cuts.values()))
        return observations, rewards, ends, {}, infos


class TeamWithMethod(Team):
    def action_masks(self, agent):
        return self.members[agent].mask


@pytest.mark.parametrize(
    ("algorithm_name", "source"), [("PPO", "obs"), ("APPO", "env"), ("DQN", "info"), ("SAC", "env")]
)
def test_agents_with_different_spaces(algorithm_name, source, tmp_path):
    cases = {"one": "one choice", "two": "floats"} | (
        {"scout": "per item, in a Box"} if "PPO" in algorithm_name else {}
    )
    config = tiny(algorithm_name, TeamWithMethod if source == "env" else Team, cases=cases, source=source)
    config.multi_agent(policies=set(cases), policy_mapping_fn=lambda agent, *_, **__: agent)
    config.env_runners(num_envs_per_env_runner=1, rollout_fragment_length=24)
    if algorithm_name in ("DQN", "SAC"):
        config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer", "capacity": 1000})
    with built(
        use_spaces(config, max_len=SLOTS, action_mask=SOURCES[source], action_roles={}, normalize=True)
    ) as algorithm:
        train(algorithm)
        algorithm.save_to_path(str(tmp_path))
        play_in_every_way(algorithm.env_runner)
    for agent in ("one", "two"):
        check_serving(tmp_path, cases[agent], source, module_id=agent)


class AuctionHouse(PettingZooEnv):
    def __init__(self, config):
        super().__init__(Auction(**config))


@pytest.mark.parametrize("in_info", [False, True])
def test_petting_zoo_in_turns(in_info):
    config = tiny("PPO", AuctionHouse, in_info=in_info).env_runners(
        num_envs_per_env_runner=1, rollout_fragment_length=24
    )
    config.multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
    lots = IndexOf("lots" if in_info else "observation.lots")
    with built(use_spaces(config, max_len=6, action_mask=True, action_roles=lots)) as algorithm:
        train(algorithm)
        play_in_every_way(algorithm.env_runner)


@pytest.mark.parametrize(
    ("task", "key"), [("Minesweeper-v0", "action_mask"), ("Play2048-v1", "legal_action_mask")]
)
def test_pools(task, key, tmp_path):
    config = use_envpool(tiny("PPO", KeyedEnv), task, num_envs=2, max_episode_steps=12)
    with built(use_spaces(config, action_mask=True, layout="padded")) as algorithm:
        train(algorithm)
        for arguments in ({"random_actions": True}, {"explore": True}):
            for episode in algorithm.env_runner.sample(num_episodes=4, **arguments):
                for t in range(len(episode)):
                    mask = (episode.get_observations(t) | episode.get_infos(t))[key]
                    assert mask[*np.ravel(episode.get_actions(t))]
        policy = load_policy(algorithm.save_to_path(str(tmp_path)))
    pool = make_vec(task, 8, seed=0)
    observations, infos = pool.reset()
    masks = (observations if key == "action_mask" else infos)[key]
    if isinstance(observations, dict):
        observations = [{name: column[row] for name, column in observations.items()} for row in range(8)]
    assert all(
        mask[*np.ravel(action)] for mask, action in zip(masks, policy.batch(observations, infos), strict=True)
    )


def test_a_restored_run_goes_on(tmp_path):
    config = strict("PPO", "per item", "info").env_runners(num_env_runners=1)
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(tmp_path))
        saved = weights_of(algorithm)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    map_arrays(np.testing.assert_array_equal, saved, weights_of(restored))
    train(restored)
    assert type(restored.config.build_learner(spaces=restored.spaces)).__name__ == "PerItemPPOLearner"
    restored.stop()


@pytest.mark.parametrize("name", ["pointer among other choices", "per item"])
@pytest.mark.parametrize("source", ["obs", "info"])
def test_serving_longer_lists(name, source, tmp_path):
    with built(strict("PPO", name, source, normalize=True)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(tmp_path))
    things, wanted = tuple(np.full((30, 2), 50, np.float32)), np.arange(30) % 3
    mask, expected = (
        (np.arange(32) == 21, 20)
        if "pointer" in name
        else (list(np.eye(3, dtype=int)[wanted]), tuple(wanted + 2))
    )
    observation = {"level": 150.0, "things": things} | ({"action_mask": mask} if source == "obs" else {})
    assert load_policy(tmp_path, max_len=30)(observation, {"legal_action_mask": mask}) == expected
    with pytest.raises(SpaceError, match="max_len is 4"):
        load_policy(tmp_path)(observation, {"legal_action_mask": mask[:4]})
    with pytest.raises(SpaceError, match="raises none"):
        load_policy(tmp_path, max_len=2)


def test_serving_says_what_is_missing(tmp_path):
    with built(strict("PPO", "floats", "env")) as algorithm:
        policy = load_policy(algorithm.save_to_path(str(tmp_path)))
    (observation,), _, _ = situations("floats", 1, "env")
    with pytest.raises(SpaceError, match=r"pass its result as info=\{'action_masks'"):
        policy(observation)
    with pytest.raises(SpaceError, match=r"expected shape \(3,\), found \(2,\)"):
        policy(observation, {"action_masks": [1, 1]})
    assert policy(observation, {"action_mask": [0, 0, 1]}) == 2


@pytest.mark.parametrize(
    "space",
    [
        MultiBinary((2, 3)),
        Box(3, 5, (2, 3)),
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]),
        Box(-2, 3, (2, 2), np.int32),
        Box(0, 10**6, (2,), np.int64),
        Tuple([Box(0, 1, (3,), bool), Dict(grid=Box(3, 5, (2, 2)), bits=MultiBinary(2))]),
        Sequence(Box(-3, -1, (2,), np.int32)),
    ],
    ids=str,
)
def test_ppo_acts_in_every_space(space, tmp_path):
    with built(
        use_spaces(tiny("PPO", KeyedEnv, body=Discrete(2), actions=space), action_max_len=3)
    ) as algorithm:
        train(algorithm)
        play_in_every_way(algorithm.env_runner)
        received = algorithm.env_runner.env.unwrapped.envs[0].unwrapped.received
        served = load_policy(algorithm.save_to_path(str(tmp_path)))({"body": 0, "key": 0.5})
    assert len(set(map(str, received))) > 5 and all(contains(space, one) for one in [*received, served])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: strict("DQN", "joint"), "DQN cannot act in Box.* one Discrete. Use PPO"),
        (lambda: strict("SAC", "bits"), "SAC cannot act in MultiBinary"),
        (lambda: strict("SAC", "per item, in a Box"), "SAC cannot choose one action for each item"),
        (lambda: strict("DQN", "floats").training(num_atoms=5), "num_atoms"),
        (lambda: strict("DQN", "floats", model={"use_lstm": True}), "DQN cannot train with use_lstm"),
        (lambda: strict("PPO", "per item, in a Box", model={"free_log_std": True}), "free_log_std"),
        (lambda: use_spaces(strict("PPO", "pointer"), encoder=None, encoder_kwargs=None), "encoder=None"),
        (lambda: strict("PPO", "pointer", action_mask=True), "found no mask"),
        (lambda: strict("PPO", "floats", action_mask="obs.typo"), "no part 'typo'"),
        (lambda: strict("PPO", "floats", action_mask="env.typo"), "no method 'typo'"),
        (lambda: strict("PPO", "floats", action_roles=IndexOf("typo")), r"has \['things'\]"),
        (
            lambda: strict("PPO", "floats").env_runners(env_to_module_connector=lambda *_: MeanStdFilter()),
            "MeanStdFilter changes the observation space",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(config, message):
    with pytest.raises(SpaceError, match=message):
        SingleAgentEnvRunner(config=config())


@pytest.mark.parametrize("runners", [0, 2])
def test_a_role_that_seems_missing_gets_one_warning(runners):
    config = strict("PPO", "pointer with a short mask", action_mask=None, action_roles=None)
    config.env_runners(num_env_runners=runners, rollout_fragment_length="auto").evaluation(
        evaluation_interval=1
    )
    with warnings.catch_warnings(record=True, action="always") as caught, built(config):
        pass
    assert sum("action_roles=IndexOf(" in str(one.message) for one in caught) == 1


@pytest.mark.parametrize("keywords", [{}, {"action_mask": True, "normalize": True}])
def test_rllibs_own_masking_module_keeps_its_dict(keywords, tmp_path):
    config = tiny("PPO", ActionMaskEnv, action_space=Discrete(60), observation_space=Box(-1.0, 1.0, (5,)))
    config.rl_module(rl_module_spec=RLModuleSpec(module_class=ActionMaskingTorchRLModule))
    with built(use_spaces(config, **keywords)) as algorithm:
        train(algorithm)
        for episode in algorithm.env_runner.sample(num_timesteps=20):
            assert set(episode.get_observations()["action_mask"].ravel()) == {0, 1}


class OwnModule(TorchRLModule, ValueFunctionAPI):
    """Reads the mask itself, and the rest with our encoder."""

    def setup(self):
        self.key = self.model_config["key"]
        space = self.observation_space[self.key] if self.key else self.observation_space
        self.encoder, self.last = SpaceEncoder(get_codec(space), hidden_sizes=[8]), torch.nn.Linear(8, 4)

    def outputs(self, batch):
        return self.last(self.encoder(batch["obs"][self.key] if self.key else batch["obs"]))

    def _forward(self, batch, **kwargs):
        logits = self.outputs(batch)[:, 1:]
        if self.model_config.get("follows", True):
            logits = logits.masked_fill(batch["obs"]["action_mask"] == 0, -1e9)
        return {"action_dist_inputs": logits}

    def compute_values(self, batch, embeddings=None):
        return self.outputs(batch)[:, 0]


def with_own_module(config, **model):
    return config.rl_module(rl_module_spec=RLModuleSpec(module_class=OwnModule, model_config=model))


@pytest.mark.parametrize(
    ("source", "key", "action_mask"),
    [("obs", None, None), ("obs", "things", True), ("info", "observations", True), ("env", None, True)],
)
def test_a_module_of_ones_own_gets_the_mask_in_a_dict(source, key, action_mask, tmp_path):
    config = use_spaces(
        tiny("PPO", StrictEnv, case="floats", source=source),
        max_len=SLOTS,
        action_mask=action_mask,
        normalize=True,
    )
    with built(with_own_module(config, key=key)) as algorithm:
        train(algorithm)
        check_serving(algorithm.save_to_path(str(tmp_path)), "floats", source)


def test_one_that_asks_for_the_flat_vector_gets_that_and_may_not_break_the_mask():
    config = use_spaces(tiny("PPO", StrictEnv, case="floats"), max_len=SLOTS, layout="flat")
    runner = BatchedEnvRunner(config=with_own_module(config, key=None, follows=False))
    assert isinstance(runner.module.observation_space, Box)
    with pytest.raises(SpaceError, match=r"illegal in env \d.*action_mask=False"):
        runner.sample(num_timesteps=100)


def test_one_that_ignores_the_mask_is_stopped_before_the_env():
    runner = BatchedEnvRunner(config=with_own_module(strict("PPO", "floats"), key=None, follows=False))
    with pytest.raises(SpaceError, match=r"illegal in env \d.*A module of your own must"):
        runner.sample(num_timesteps=100)
    assert runner.sample(num_episodes=2, random_actions=True)
