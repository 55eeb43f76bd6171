"""Our connectors by hand, beside the user's, and with or without use_spaces."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module import FlattenObservations as StockFlatten
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_bridges import Codec, SpaceError
from rllib_ext import (
    BatchedEnvRunner,
    FlattenObservations,
    PadObservations,
    ValidateObservations,
    get_codec,
    use_spaces,
)
from tests.rllib_ext.spaces.support import (
    LISTS,
    WITH_IMAGE,
    KeyedEnv,
    built,
    keyed,
    keys_of,
    observation_for,
    small,
)
from tests.rllib_ext.spaces.test_sampling import sample_and_check
from tests.spaces.catalogue import FIXED, MAX_LEN


def placed(config, *connectors):
    return config.env_runners(
        num_envs_per_env_runner=2,
        env_to_module_connector=lambda env, spaces, device: [c() for c in connectors],
    )


@pytest.mark.parametrize("runner_class", [SingleAgentEnvRunner, BatchedEnvRunner])
@pytest.mark.parametrize("middle", [[], [PadObservations]])
def test_they_work_alone_on_fixed_shapes(middle, runner_class):
    body = Dict({name: space for name, space in FIXED.items() if "bool" not in name})
    config = placed(small(body=body), ValidateObservations, *middle, FlattenObservations)
    sample_and_check(config, body, runner_class)


def test_fixed_shapes_flatten_as_in_rllib_so_its_weights_fit():
    body = Dict(z=MultiDiscrete([2, 3]), a=Tuple([Discrete(3), Box(0, 1, (2, 2))]), m=MultiBinary(2))
    stock = SingleAgentEnvRunner(config=placed(small(body=body), StockFlatten))
    ours = SingleAgentEnvRunner(config=use_spaces(placed(small(body=body)), encoder=None))
    ours.module.load_state_dict(stock.module.state_dict())
    for a, b in zip(*(runner.sample(num_episodes=2, explore=False) for runner in (stock, ours)), strict=True):
        np.testing.assert_array_equal(a.get_observations(), b.get_observations())
        np.testing.assert_array_equal(a.get_actions(), b.get_actions())


@pytest.mark.parametrize("connector", [ValidateObservations, PadObservations, FlattenObservations])
def test_alone_on_ragged_values_they_name_use_spaces(connector, caplog):
    first = connector if connector is ValidateObservations else lambda: connector(max_len=MAX_LEN)
    config = placed(small(body=Sequence(Discrete(2))), first, lambda: FlattenObservations(max_len=MAX_LEN))
    config.env_runners(num_envs_per_env_runner=1)
    runner = SingleAgentEnvRunner(config=config)
    assert sum("use_spaces(config)" in line for line in caplog.messages) == 1 + (first is connector)
    for attempt in (lambda: runner.sample(num_timesteps=1), lambda: BatchedEnvRunner(config=config)):
        with pytest.raises(SpaceError, match=r"use_spaces\(config\)"):
            attempt()


@pytest.mark.parametrize(
    ("connectors", "body", "flat"),
    [
        ([lambda: PadObservations(max_len=MAX_LEN)], LISTS, False),
        ([ValidateObservations, lambda: PadObservations(max_len=MAX_LEN), FlattenObservations], LISTS, True),
        ([lambda: FlattenObservations(max_len=MAX_LEN), StockFlatten], WITH_IMAGE, True),
    ],
)
def test_beside_use_spaces_they_are_obeyed_and_encode_nothing_twice(connectors, body, flat):
    runner, episodes = sample_and_check(use_spaces(placed(small(body=body), *connectors)), body)
    assert isinstance(episodes[0].get_observations(0), np.ndarray) == flat
    assert "SetEncoder" in repr(runner.module)


def test_a_stock_flatten_that_needs_the_env_flattens_the_padded_layout():
    config = small(body=WITH_IMAGE).env_runners(
        env_to_module_connector=lambda env, spaces, device: StockFlatten(env.single_observation_space)
    )
    _, episodes = sample_and_check(use_spaces(config, max_len=MAX_LEN), WITH_IMAGE)
    assert episodes[0].get_observations().ndim == 2


def test_a_connector_of_the_user_gets_encoded_observations(caplog, local_ray, spy):
    config = placed(small(), lambda: PrevActionsPrevRewards(n_prev_rewards=1, n_prev_actions=1), StockFlatten)
    with built(use_spaces(config, max_len=MAX_LEN)) as algorithm:
        algorithm.train()
        codec = get_codec(algorithm)
    keys_of([row[: codec.flat_space.shape[0]] for row in spy.learning], codec)
    assert any("PrevActionsPrevRewards changes the observation space" in line for line in caplog.messages)


def test_a_saved_pipeline_serves_raw_observations(tmp_path):
    space = keyed(LISTS)
    pieces = [ValidateObservations(), FlattenObservations(max_len=MAX_LEN)]
    EnvToModulePipeline(space, Discrete(2), connectors=pieces).save_to_path(str(tmp_path))
    pipeline = EnvToModulePipeline.from_checkpoint(str(tmp_path))
    episodes = [SingleAgentEpisode(observations=[observation_for(space, key)]) for key in (5, 6)]
    pipeline(rl_module=None, batch={}, explore=False, episodes=episodes)
    assert list(keys_of([e.get_observations(-1) for e in episodes], Codec(space, MAX_LEN))) == [5, 6]
    with pytest.raises(SpaceError, match=r"obs\['key'\]"):
        bad = SingleAgentEpisode(observations=[observation_for(space, 5) | {"key": -3}])
        pipeline(rl_module=None, batch={}, explore=False, episodes=[bad])


def test_our_connectors_do_not_disturb_the_merging_of_later_ones():
    space = Box(0, 9, (1,))
    pipeline = EnvToModulePipeline(space, Discrete(2), connectors=[FlattenObservations(), MeanStdFilter()])
    pipeline(
        rl_module=None, batch={}, explore=False, episodes=[SingleAgentEpisode(observations=[np.float32([4])])]
    )
    assert pipeline.merge_states([pipeline.get_state()])["MeanStdFilter"]


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_normalisation_leaves_masks_one_hots_and_padding_alone(layout):
    def observations(normalize, runner_class):
        config = use_spaces(placed(small()), max_len=MAX_LEN, layout=layout, normalize=normalize)
        episodes = runner_class(config=config).sample(num_timesteps=200, explore=False)
        return [episode.get_observations(t) for episode in episodes for t in range(len(episode) + 1)]

    codec = Codec(keyed(LISTS), MAX_LEN)
    decode, encode = (codec.unflatten, codec.flatten) if layout == "flat" else (codec.unpad, codec.pad)
    normalised = observations(True, SingleAgentEnvRunner)
    np.testing.assert_equal(observations(True, BatchedEnvRunner), normalised)
    for raw, found in zip(observations(False, SingleAgentEnvRunner), normalised, strict=True):
        before, after = decode(raw)["body"], decode(found)["body"]
        assert after["ids"] == before["ids"]
        assert [item["kind"] for item in after["others"]] == [item["kind"] for item in before["others"]]
        np.testing.assert_equal(encode(decode(found)), found)
    hit_points = [item["hp"] for found in normalised for item in decode(found)["body"]["others"]]
    assert (np.mean(hit_points), np.std(hit_points)) == pytest.approx((0, 1), abs=0.2)


def test_statistics_of_remote_runners_are_merged_once(local_ray):
    config = small(env=KeyedEnv).env_runners(num_env_runners=2)
    with built(use_spaces(config, max_len=MAX_LEN, normalize=True)) as algorithm:
        for _ in range(3):
            algorithm.train()
        states = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.get_state()["env_to_module_connector"], local_env_runner=False
        )
    key_counts = {state["NormalizeObservations"]["agents"][0][1]["shared"][-1][0] for state in states}
    # 144 steps in 24 episodes, each with one observation more than it has steps.
    assert key_counts == {144 + 24}
