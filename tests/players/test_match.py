"""`play_match`, and the doctor on games."""

import json
from functools import partial

import imageio.v3 as imageio
import numpy as np
import pytest
from pettingzoo.classic import tictactoe_v3

from rl_bridges import diagnose, play_match
from rl_bridges.cli.main import main
from rl_bridges.players.match import Match
from tests.players.games import AtOnce, InTurns, Signal

QUICK = {"checks": ["seeding", "shared-env"]}


def first_free(obs, info):
    return int(obs["action_mask"].argmax())


def right(obs, info):
    return obs


def wrong(obs, info):
    return (obs + 1) % 2


def test_seats_are_swapped_unless_they_are_named():
    # Whoever begins fills the diagonal 2, 4, 6.
    swapped = play_match(tictactoe_v3.env, [first_free, first_free], 41)
    assert (swapped.wins, swapped.draws, swapped.losses) == (21, 0, 20)
    assert swapped.returns[:3].tolist() == [[1, -1], [-1, 1], [1, -1]]
    assert play_match(tictactoe_v3.env, {"player_2": first_free, "player_1": first_free}, 5).losses == 5


def test_random_play_has_its_known_odds():
    match = play_match(tictactoe_v3.env, {0: "random", 1: "random"}, 600)
    assert match.interval[0] < 0.585 + 0.127 / 2 < match.interval[1]
    assert np.array_equal(
        match.returns, play_match(tictactoe_v3.env, {0: "random", 1: "random"}, 600).returns
    )
    assert play_match("TicTacToe-v1", ["random"] * 2, 1000).draws == pytest.approx(127, abs=30)


def test_the_intervals_are_the_textbooks():
    match = Match(81, 0, 182, np.array([[1.0, 0]] * 81 + [[-1.0, 0]] * 182))
    assert match.interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert str(match) == "81 wins, 0 draws, 182 losses: score 0.31 (0.26 to 0.37)"
    assert match.return_interval == pytest.approx((-0.4964, -0.2717), abs=1e-4)


def test_a_team_is_one_player():
    assert str(play_match(Signal, [right], 10)) == "mean return 1 (1 to 1)"
    assert play_match(Signal, [wrong, right], 10).losses == 10


@pytest.mark.parametrize(
    ("players", "message"),
    [([], "1 to 2"), ("random", "1 to 2"), ([right, 3], "found 3"), ({"left": right}, "'right'")],
)
def test_a_mistake_in_the_players_is_named(players, message):
    with pytest.raises((TypeError, ValueError), match=message):
        play_match(Signal, players)


def test_a_match_is_recorded(tmp_path):
    play_match(partial(AtOnce, render_mode="rgb_array"), ["random"], 1, video=tmp_path / "village.gif")
    shades = imageio.imread(tmp_path / "village.gif", index=None)[:, 0, 0, 0].tolist()
    assert len(shades) > 2 and shades == list(range(0, 20 * len(shades), 20))
    play_match("TicTacToe-v1", ["random"] * 2, 2, video=tmp_path / "board.mp4")
    assert (tmp_path / "board.mp4").stat().st_size > 1000
    with pytest.raises(ValueError, match="rgb_array"):
        play_match(AtOnce, ["random"], 1, video=tmp_path / "none.gif")


@pytest.mark.parametrize("env", [partial(InTurns, mixed=True), AtOnce, tictactoe_v3.env])
def test_the_doctor_passes_a_healthy_game(env):
    report = diagnose(env, **QUICK)
    assert report.ok, report


def test_the_doctor_names_the_seat_that_leaves_its_space():
    class Loud(AtOnce):
        def observe(self, agent):
            return super().observe(agent) | ({"coins": (7,)} if agent == "child" else {})

    (finding,) = diagnose(Loud, **QUICK).findings
    assert (finding.check, finding.path) == ("values", "obs['child'][0]['coins'][0]")


def test_check_and_show_take_games(capsys):
    assert main(["check", "envpool:KuhnPoker-v1"]) == 0
    capsys.readouterr()
    assert main(["show", "pettingzoo.classic.tictactoe_v3:env", "--json"]) == 0
    assert [part["path"] for part in json.loads(capsys.readouterr().out)] == [
        "",
        "['action_mask']",
        "['observation']",
    ]
