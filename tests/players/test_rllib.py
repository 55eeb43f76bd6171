"""Games in RLlib, through `use_players`."""

import ast
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

from rl_bridges import ExportedPolicy, Snapshots, SpaceError, play_match
from rl_bridges.bridge.acting.action_map import scaling
from rl_bridges.bridge.spec import spec_of
from rllib_ext import export_policy, load_policy, use_envpool, use_players, use_spaces
from tests.players.cases import CASES, recorded
from tests.players.games import LAST_STEP, MAX_LEN, AtOnce, InTurns, Signal
from tests.players.oracle import ZooRecorder, fingerprint, raw_observation
from tests.rllib_ext.spaces.support import built

pytestmark = pytest.mark.usefixtures("local_ray")


def small(env, cls=PPOConfig, spaces=None, num_envs=3, **players):
    config = (
        cls().env_runners(num_env_runners=0).debugging(seed=0).rl_module(model_config={"fcnet_hiddens": [16]})
    )
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.training(train_batch_size_per_learner=96)
    if cls is PPOConfig:
        config.training(minibatch_size=48, num_epochs=1)
    use_players(config, env, num_envs=num_envs, **players)
    return use_spaces(config, encoder_kwargs={"width": 8}, **{"max_len": MAX_LEN} | (spaces or {}))


def runner_of(config):
    return config.env_runner_cls(config=config)


def finished_episodes(runner, samples):
    """Joins the chunks of each seat."""
    chunks, env = defaultdict(list), runner.env.unwrapped
    for episode in (episode for sample in samples for episode in sample):
        for agent, chunk in getattr(episode, "agent_episodes", {None: episode}).items():
            chunks[episode.id_, agent] += [chunk] * bool(len(chunk))
    for (_, agent), own in chunks.items():
        if own and own[-1].is_done:
            spec = spec_of(
                env.single_observation_space
                if agent is None
                else env.envs[0].unwrapped.observation_spaces[agent]
            )
            to_bounds = scaling(spec.actions.space, True, False) or (lambda action: action)
            steps = [(chunk, t) for chunk in own for t in range(len(chunk))]
            assert [chunk.t_started + t for chunk, t in steps] == list(range(len(steps)))
            seen = [raw_observation(spec, chunk.get_observations(t)) for chunk, t in [*steps, (own[-1], -1)]]
            actions = [spec.actions(to_bounds(chunk.get_actions(t))) for chunk, t in steps]
            rewards = [chunk.get_rewards(t) for chunk, t in steps]
            ends = own[-1].is_terminated, own[-1].is_truncated
            yield fingerprint(spec.raw_codec.space, seen, actions, rewards, *ends), sum(rewards)


@pytest.mark.parametrize("name", CASES)
def test_each_seats_steps_are_those_of_a_replay_across_samples(name, monkeypatch):
    env, options, recorder = recorded(name, monkeypatch)
    runner = runner_of(small(env, **options).reporting(metrics_num_episodes_for_smoothing=1000))
    recorder.forget_finished()
    episodes = list(
        finished_episodes(runner, [runner.sample(num_timesteps=1 + number % 20) for number in range(40)])
    )
    assert Counter(episode for episode, _ in episodes) == recorder.episodes() and len(episodes) > 5
    if not runner.config.is_multi_agent:
        assert runner.get_metrics()["episode_return_mean"].peek() == pytest.approx(
            np.mean([r for _, r in episodes])
        )
    runner.stop()


def test_each_move_of_a_lost_game_has_the_target_minus_one():
    with built(small(tictactoe_v3.env).training(gamma=1.0, lambda_=1.0)) as algorithm:
        episodes, learner = algorithm.env_runner.sample(num_episodes=20), algorithm.learner_group._learner
        batch = learner.batch_of(episodes, learner._learner_connector.connectors)["default_policy"]
    expected = np.repeat([one.get_return() for one in episodes], list(map(len, episodes)))
    assert np.asarray(batch["value_targets"][batch["loss_mask"]]) == pytest.approx(expected, abs=1e-5)
    assert len(episodes) == 40 and -1 in expected


def test_dqn_explores_and_sees_its_losses():
    config = DQNConfig().env_runners(num_env_runners=0).training(epsilon=1.0, n_step=1).debugging(seed=0)
    config.training(num_steps_sampled_before_learning_starts=500).reporting(
        min_sample_timesteps_per_iteration=600
    )
    use_spaces(use_envpool(config, "TicTacToe-v1", num_envs=16), encoder=None)
    with built(config) as algorithm:
        algorithm.train()
        rows = algorithm.local_replay_buffer.train_batch(4000, 1, 1.0)
    is_opening = rows["obs"][:, :9].all(1)
    assert len(set(rows["actions"][is_opening])) == 9
    assert (
        set(rows["rewards"][rows["terminateds"]]) == {-1, 0, 1}
        and not rows["rewards"][~rows["terminateds"]].any()
    )


@pytest.mark.parametrize("cls", [PPOConfig, DQNConfig])
def test_each_group_learns_its_own_task(cls, tmp_path):
    env = partial(Signal, mixed=True)
    config = small(env, cls, critic_state=cls is PPOConfig).training(lr=0.02)
    if cls is DQNConfig:
        config.training(num_steps_sampled_before_learning_starts=96, epsilon=0.5)
    with built(config) as algorithm:
        for _ in range(8 if cls is PPOConfig else 70):
            algorithm.train()
        algorithm.save_to_path(tmp_path)
    players = {name: load_policy(tmp_path, name) for name in ("left", "right")}
    assert play_match(env, players, 30).returns.min() == 1


@pytest.mark.parametrize("mixed", [False, True])
def test_a_snapshot_keeps_its_weights_and_statistics(mixed):
    env, probe = partial(InTurns, mixed=mixed), InTurns()
    probe.reset(0)
    with built(
        small(env, spaces={"normalize": True}, opponents=Snapshots(40, 2)).training(lr=0.01)
    ) as algorithm:
        algorithm.train()
        games = algorithm.env_runner.env.unwrapped
        (pool,) = (games.envs[-1].unwrapped.env if mixed else games).table.seating.pools.values()
        first = pool.players[-1].policy["adult"]

        def logits(policy):
            obs = policy.bridge.observe([probe.observe("child")], infos=[probe.info("child")])
            return policy.module.forward_inference({"obs": torch.tensor(obs)})["action_dist_inputs"]

        before, results = logits(first), [algorithm.train() for _ in range(3)]
    assert torch.equal(before, logits(first)) and not torch.equal(
        before, logits(pool.players[-1].policy["adult"])
    )
    assert len(pool.players) == 2 and first.bridge.normalizer.shared[0].mean[1] > 50
    assert sum(results[-1]["env_runners"]["versus"]["snapshots"].values()) > 3


def test_evaluation_counts_the_first_games_against_its_own_opponents():
    config = small("TicTacToe-v1", num_envs=16, openings=4, eval_opponents="random")
    with built(config.evaluation(evaluation_interval=1, evaluation_duration=25)) as algorithm:
        for _ in range(2):
            result = algorithm.train()
            own = result["evaluation"]["env_runners"]
            counts = own["versus"]["random"]
            assert sum(counts.values()) == 25 and "versus" not in result["env_runners"]
            assert own["episode_return_mean"] == pytest.approx((counts["wins"] - counts["losses"]) / 25)


def test_an_lstm_keeps_a_state_for_each_seat():
    config = small(InTurns).rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4})
    with built(config) as algorithm:
        algorithm.train()
        runner = algorithm.env_runner
        chunks = [
            chunk for number in range(6) for chunk in runner.sample(num_timesteps=7, force_reset=not number)
        ]
    assert any(chunk.t_started for chunk in chunks)
    for chunk in chunks:
        state = (
            chunk.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
            if chunk.t_started
            else runner.module.get_initial_state()
        )
        state = {
            part: {key: torch.as_tensor(one)[None] for key, one in own.items()} for part, own in state.items()
        }
        batch = {"obs": torch.tensor(chunk.get_observations(slice(0, len(chunk))))[None], "state_in": state}
        logits = runner.module.forward_inference(batch)["action_dist_inputs"][0].detach().numpy()
        assert logits == pytest.approx(chunk.get_extra_model_outputs("action_dist_inputs"), abs=1e-5)


def test_only_the_critic_reads_the_state():
    with built(small("KuhnPoker-v1", critic_state=True)) as algorithm:
        obs = torch.tensor(np.concatenate([one.get_observations() for one in algorithm.env_runner.sample()]))
        module = algorithm.learner_group._learner.module["default_policy"]
    blind = obs.clone()
    blind[:, spec_of(module.observation_space).codec.flat_space.shape[0] :] = 0
    assert torch.equal(
        *(module.forward_inference({"obs": one})["action_dist_inputs"] for one in (obs, blind))
    )
    assert (module.compute_values({"obs": obs}) != module.compute_values({"obs": blind})).all()
    with pytest.raises(SpaceError, match="needs a critic"):
        runner_of(small("KuhnPoker-v1", DQNConfig, critic_state=True))


@pytest.mark.parametrize(
    ("cls", "mixed", "max_len"),
    [(PPOConfig, False, None), (PPOConfig, True, None), (APPOConfig, False, MAX_LEN)],
)
def test_the_life_cycle_of_a_game(cls, mixed, max_len, tmp_path):
    """A remote runner, normalisation, a state, openings, snapshots, a restore and an export, all together."""
    env, module = partial(AtOnce if mixed else InTurns, mixed=mixed), "adult" if mixed else None
    opponents = ["self", "snapshots", "random"]
    config = small(
        env, cls, {"normalize": True, "max_len": max_len}, opponents=opponents, critic_state=True, openings=2
    )
    with built(config.env_runners(num_env_runners=1, rollout_fragment_length=32)) as algorithm:
        while algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0) < 190:
            pass
        algorithm.save_to_path(tmp_path / "first")
    with built(config.env_runners(num_env_runners=0)) as algorithm:
        algorithm.restore_from_path(str(tmp_path / "first"))
        algorithm.train()
        algorithm.save_to_path(tmp_path / "second")
    first, served = (load_policy(tmp_path / name, module) for name in ("first", "second"))
    assert 50 < first.bridge.normalizer.shared[0].samples < served.bridge.normalizer.shared[0].samples
    export_policy(tmp_path / "second", tmp_path / "policy", module)
    exported, compared = ExportedPolicy(tmp_path / "policy"), []

    def both(obs, info):
        compared.append(served(obs, info) == exported(obs, info))
        return exported(obs, info)

    play_match(env, {"adult_0": both, "adult_1": exported, "child": "random"}, 12)
    assert len(compared) > 15 and all(compared)
    assert "rl_bridges.players" not in (tmp_path / "second" / "class_and_ctor_args.pkl").read_text("latin-1")


def test_what_needs_the_stock_loop_is_refused():
    with pytest.raises(SpaceError, match="on_episode_step"):
        runner_of(small(InTurns).callbacks(on_episode_step=lambda **_: None))
    with pytest.raises(ValueError, match="pass groups"):
        use_players(PPOConfig().multi_agent(policies={"a", "b"}), InTurns, num_envs=1)
    config = PPOConfig().environment("CartPole-v1")
    with pytest.raises(ValueError, match="no seat"):
        use_players(config, InTurns, num_envs=1, opponents={"nobody": "random"})
    assert config.env == "CartPole-v1"


def test_callbacks_get_each_seats_whole_episode():
    seats = Counter()
    config = small(AtOnce).callbacks(
        on_episode_end=lambda episode, **_: seats.update([episode.custom_data["seat"]])
    )
    episodes = runner_of(config).sample(num_episodes=5, random_actions=True)
    assert seats.total() == len(episodes) and seats["adult_0"] == seats["adult_1"] == 5
    assert all("action_mask" in one.get_infos(0) for one in episodes)


@pytest.mark.parametrize("groups", [None, {"young": ["child"]}], ids=["shared", "groups"])
def test_dqns_transitions_are_each_seats_own(groups):
    recorder = ZooRecorder(InTurns)
    config = small(recorder, DQNConfig, groups=groups)
    config.training(num_steps_sampled_before_learning_starts=200, n_step=2)
    with built(config.reporting(min_sample_timesteps_per_iteration=240)) as algorithm:
        algorithm.train()
        buffer, modules = algorithm.local_replay_buffer, algorithm.learner_group._learner.module
        buffer.set_state(buffer.get_state())
        sampled = buffer.sample(num_items=2000, n_step=2, gamma=1.0)
        spec = spec_of(next(iter(modules.values())).observation_space)
    flat, known = spec.raw_codec.flatten, set()
    for seen, actions, rewards, terminated, _ in map(ast.literal_eval, recorder.episodes()):
        for t, action in enumerate(actions):
            end = min(t + 2, len(actions))
            known.add(
                (*seen[t], action[0], sum(rewards[t:end]), *seen[end], terminated and end == len(actions))
            )
    found = set()
    for step in sampled:
        seen = [flat(raw_observation(spec, step.get_observations(t))).round(4).tolist() for t in (0, -1)]
        found.add((*seen[0], step.get_actions(0) + 1, step.get_rewards(0), *seen[1], step.is_terminated))
    # The oracle lacks only the steps of the three games that are still running.
    assert len(found - known) <= 3 * LAST_STEP and len(known - found) <= 0.1 * len(known) and len(known) > 150
