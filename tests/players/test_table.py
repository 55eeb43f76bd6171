"""The core alone: EnvPool's traps, opponents, openings, groups and subprocesses."""

import os
from collections import Counter
from contextlib import closing
from functools import partial

import envpool
import numpy as np
import psutil
import pytest
from pettingzoo.classic import tictactoe_v3

from rl_bridges import Snapshots, SpaceError, validate
from rl_bridges.players.setup import Setup
from rl_bridges.pool.recipe import has_many_players
from tests.players.games import AtOnce, InTurns, Signal

TASKS = [task for task in envpool.list_all_envs() if has_many_players(task) and not task.islower()]


def played(setup, count, steps, seed=0):
    """Yields the table and each of its turns, with random moves for the learner."""
    with closing(setup.table(count)) as table:
        turns = table.reset(list(range(seed, seed + count)))
        for _ in range(steps):
            yield table, turns
            turns = table.step(table.random_actions())


def transcript(setup, count, steps):
    return repr([turns for _, turns in played(setup, count, steps)])


def lowest_legal(obs, info):
    return int(np.argmax(info["legal_action_mask"]))


def test_there_are_twenty_tasks():
    assert len(TASKS) == 20


@pytest.mark.parametrize("task", TASKS)
def test_each_task_plays_legally_on_two_threads_and_shows_only_its_mask(task):
    for table, turns in played(Setup(task, options={"num_threads": 2}), 4, 12):
        for turn in turns.values():
            validate(table.games.rules.observation_spaces[0], turn.observations[0])
            assert turn.infos.keys() <= {"legal_action_mask"}


@pytest.mark.parametrize("count", [64, 1100])
def test_threads_and_shards_change_nothing(count):
    def turns(threads, count):
        return [
            t["player"]
            for _, t in played(Setup("ConnectFour-v1", "random", options={"num_threads": threads}), count, 30)
        ]

    for one, many in zip(turns(1, count), turns(4, count), strict=True):
        assert np.array_equal(one.lanes, many.lanes) and np.array_equal(one.observations, many.observations)
        assert (
            np.array_equal(many.observations[:, 0].sum(-1) == 0, many.infos["legal_action_mask"])
            or many.has_ended.any()
        )


def test_an_illegal_move_is_refused_and_the_games_go_on():
    with closing(Setup("TicTacToe-v1").table(2)) as table:
        table.reset([0, 1])
        table.step({"player": np.array([4, 4])})
        with pytest.raises(SpaceError, match="action 4 is illegal in game 1"):
            table.step({"player": np.array([0, 4])})
        assert table.step({"player": np.array([0, 1])})["player"].observations.sum() == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"env": "CartPole-v1"}, "has one player"),
        ({"env": "TicTacTo-v1"}, "Did you mean TicTacToe-v1"),
        ({"options": {"max_episode_steps": 3}}, "cannot take max_episode_steps"),
        ({"options": {"max_num_players": 1}}, "cannot take max_num_players"),
        ({"options": {"batch_size": 1}}, "cannot take batch_size"),
        ({"processes": 2}, "num_threads"),
        ({"openings": -1}, "openings: expected an int"),
        ({"critic_state": "false"}, "True or False"),
        ({"opponents": "policy/"}, "ExportedPolicy"),
        ({"opponents": []}, "opponents: expected"),
        ({"opponents": {"north": "random"}}, "no seat 'north'"),
        ({"opponents": {"player": "random"}}, "every seat"),
        ({"groups": {"a": [0], "b": [0, 1]}}, "only one group"),
        ({"env": InTurns()}, "a function that makes"),
        ({"env": tictactoe_v3}, "found module"),
        ({"env": dict}, "must make a PettingZoo env"),
        ({"env": InTurns, "options": {"mixed": True}}, "functools.partial"),
        ({"env": lambda env=InTurns(): env}, "same object twice"),  # noqa: B008
        ({"env": partial(InTurns, mixed=True), "groups": {"all": [0, 1, 2]}}, "cannot share a policy"),
        ({"env": partial(InTurns, mixed=True), "opponents": {"child": Snapshots()}}, "no snapshots"),
    ],
)
def test_a_mistake_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Setup(**{"env": "TicTacToe-v1"} | keywords).table(2)


def test_seats_with_equal_spaces_share_a_policy_unless_told_otherwise():
    mixed = partial(AtOnce, mixed=True)
    assert Setup(AtOnce).probe().learning == {"adult": [0, 1, 2]}
    assert Setup(mixed).probe().learning == {"adult": [0, 1], "child": [2]}
    assert Setup(AtOnce, groups={"boss": ["adult_1"]}).probe().learning == {"boss": [1], "adult": [0, 2]}
    assert Setup(mixed, {"child": "random", 0: "random"}).probe().learning == {"adult": [1]}


def test_openings_are_played_at_random_and_never_shown():
    stones, last = Counter(), {}
    for _, turns in played(Setup("TicTacToe-v1", openings=4), 64, 200):
        turn = turns["player"]
        stones.update(turn.observations[turn.is_first].sum((1, 2, 3)).tolist())
        for lane, board, is_first, has_ended in zip(
            turn.lanes, turn.observations, turn.is_first, turn.has_ended, strict=True
        ):
            assert is_first or has_ended or board.sum() == last[lane] + 2
            last[lane] = board.sum()
    assert sorted(stones) == [0, 1, 2, 3, 4, 5]


def test_outcomes_are_those_of_the_learners_seat():
    outcomes, rewards, seats = Counter(), Counter(), set()
    for table, turns in played(Setup("TicTacToe-v1", ["random", lowest_legal, "self"]), 16, 300):
        against = {game: outcome for game in table.finished.tolist() if (outcome := table.outcome(game))}
        outcomes.update(against.values())
        for lane, reward in (
            zip(
                *(
                    part[turns["player"].has_ended]
                    for part in (turns["player"].lanes, turns["player"].rewards)
                ),
                strict=True,
            )
            if turns
            else ()
        ):
            if lane // 2 in against:
                rewards[against[lane // 2][0], {1: "wins", 0: "draws", -1: "losses"}[reward]] += 1
                seats.add(lane % 2)
    assert outcomes == rewards and seats == {0, 1}
    assert {name for name, _ in outcomes} == {"random", "lowest_legal"}


@pytest.mark.parametrize(
    ("action", "message"), [(4, "illegal.*<?cheat"), (9, r"Discrete\(9\)"), (None, "found None")]
)
def test_an_opponents_bad_move_names_it(action, message):
    def cheat(obs, info):
        return action

    with pytest.raises(SpaceError, match=message):
        list(played(Setup(tictactoe_v3.env, cheat), 1, 9))


def test_an_opponent_with_memory_follows_each_seat_alone():
    class Counting:
        def reset(self):
            self.moves = 0

        def __call__(self, obs, info):
            assert obs[..., 0].sum() == self.moves
            self.moves += 1
            return lowest_legal(obs, info)

    assert sum(len(table.finished) for table, _ in played(Setup("TicTacToe-v1", Counting()), 4, 40)) > 10


@pytest.mark.parametrize("env", [InTurns, AtOnce])
def test_subprocesses_give_the_same_and_end_with_the_games(env):
    before = set(psutil.Process().children())
    assert transcript(Setup(env, "random", True, processes=2), 3, 30) == transcript(
        Setup(env, "random", True), 3, 30
    )
    assert set(psutil.Process().children()) <= before


def test_a_subprocess_that_fails_or_dies_is_an_error():
    class Failing(Signal):
        def step(self, actions):
            raise KeyError("no such lever")

    class Dying(Signal):
        def step(self, actions):
            os._exit(1)

    for env, error in (Failing, "no such lever"), (Dying, "terminated abruptly"):
        with pytest.raises(Exception, match=error):
            list(played(Setup(env, processes=1), 1, 3))


def test_a_masks_method_is_followed():
    class Masked(Signal):
        def action_masks(self, agent):
            return np.arange(2) == self.cues[agent]

    turns = [turns["left"] for _, turns in played(Setup(Masked), 4, 10)]
    assert {reward for turn in turns for reward in turn.rewards[turn.has_ended]} == {1}
