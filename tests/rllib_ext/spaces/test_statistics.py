"""Statistics count each observation once, whenever RLlib happens to pass states around."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rl_bridges import Codec
from rl_bridges.bridge.spec import Spec
from rllib_ext import use_spaces
from rllib_ext.connectors.normalize import NormalizeObservations
from tests.rllib_ext.spaces.support import built, small
from tests.spaces.catalogue import MAX_LEN


def connector():
    return NormalizeObservations(Spec(Codec(Box(0, 999, ())), flat=True).space(), Discrete(2))


def see(piece, *numbers):
    piece.transform_batch(np.float32(numbers)[:, None])


def count_and_mean(state):
    """Of the last Box of the only agent."""
    parts = [state["agents"][0][1][part][-1] for part in ("shared", "own")]
    count = sum(samples for samples, _, _ in parts)
    return count, pytest.approx(sum(samples * mean[0] for samples, mean, _ in parts) / max(count, 1))


def test_states_may_come_late_twice_or_never():
    driver, runners, random = connector(), [connector(), connector()], np.random.default_rng(0)
    reports, merges, numbers = [], [], []
    for _ in range(300):
        runner, event = runners[random.integers(2)], random.integers(4)
        if event == 0:
            numbers.append(int(random.integers(999)))
            see(runner, numbers[-1])
        elif event == 1:
            reports.append(runner.get_state())
        elif event == 2 and reports:
            merges.append(driver.merge_states([reports[random.integers(len(reports))]]))
        elif merges:
            runner.set_state(merges[random.integers(len(merges))])
    newest = driver.merge_states([runner.get_state() for runner in runners])
    for runner in runners:
        runner.set_state(newest)
        runner.set_state(merges[0])
    for piece in (driver, *runners):
        assert count_and_mean(piece.get_state()) == (len(numbers), np.mean(numbers))


def test_a_loaded_state_replaces_what_running_runners_have_seen_and_a_restarted_one_joins_in():
    driver, runner = connector(), connector()
    see(runner, 1, 3)
    runner.set_state(driver.merge_states([runner.get_state()]))
    saved = driver.get_state()
    see(runner, 900)
    driver.set_state(saved)
    runner.set_state(driver.merge_states([runner.get_state()]))
    assert count_and_mean(runner.get_state()) == (2, 2)
    (restarted := connector()).set_state(driver.get_state())
    see(restarted, 4)
    see(runner, 8)
    assert count_and_mean(driver.merge_states([runner.get_state(), restarted.get_state()])) == (4, 4)


def statistics_in(group):
    states = group.foreach_env_runner(lambda runner: runner.get_state(not_components=["rl_module"]))
    return [count_and_mean(state["env_to_module_connector"]["NormalizeObservations"]) for state in states]


def test_remote_evaluation_and_a_restore_need_no_local_runner(local_ray, tmp_path):
    config = small().env_runners(num_env_runners=1, create_local_env_runner=False)
    config.evaluation(evaluation_interval=1, evaluation_duration=2, evaluation_num_env_runners=1)
    with built(use_spaces(config, max_len=MAX_LEN, normalize=True)) as algorithm:
        algorithm.train()
        (trained,) = statistics_in(algorithm.env_runner_group)
        assert trained[0] > 48
        assert statistics_in(algorithm.eval_env_runner_group) == [trained]
        algorithm.save_to_path(str(tmp_path))
        algorithm.train()
        algorithm.restore_from_path(str(tmp_path))
        assert statistics_in(algorithm.env_runner_group) == [trained]


def test_evaluating_on_the_training_runner_adds_nothing(local_ray):
    with built(use_spaces(small(), max_len=MAX_LEN, normalize=True)) as algorithm:
        algorithm.train()
        (trained,) = statistics_in(algorithm.env_runner_group)
        algorithm.evaluate()
        assert statistics_in(algorithm.env_runner_group) == [trained]
        algorithm.train()
        assert statistics_in(algorithm.env_runner_group)[0][0] > trained[0] + 48


def test_runners_that_may_not_share_statistics_are_refused(local_ray):
    config = small().env_runners(num_env_runners=1, merge_env_runner_states=False)
    with pytest.raises(ValueError, match="needs merge_env_runner_states"):
        use_spaces(config, max_len=MAX_LEN, normalize=True).build_algo()
