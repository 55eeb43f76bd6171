"""What self-play and teams learn, and how fast, beside a plain loop."""

import numpy as np
from pettingzoo.classic import connect_four_v3

from benchmarks.harness import Table, rates, thousands, two_at_a_time
from benchmarks.players_runs import PlainLoop, PoolBoards, RLlib, Teams, Tianshou, ZooBoards
from benchmarks.players_tasks import GAMES, Search, WinOrBlock, losing_lines
from rl_bridges import play_match

FRAMEWORKS = RLlib, Tianshou


def trained(framework, name: str, seed: int, quick: bool, **players):
    game = GAMES[name]._replace(players=GAMES[name].players | players)
    run, steps = framework(game, seed), 0
    while steps + game.batch <= (game.batch if quick else game.steps):
        steps += run()
    return run.policy()


def tic_tac_toe(framework, seed: int, quick: bool) -> str:
    return str(losing_lines(trained(framework, "TicTacToe", seed, quick)))


def connect_four(framework, seed: int, quick: bool) -> str:
    policy, games = trained(framework, "ConnectFour", seed, quick), 4 if quick else 400
    matches = (
        play_match("ConnectFour-v1", [policy, other], games) for other in ("random", WinOrBlock(), Search(4))
    )
    return " / ".join(f"{match.wins / games:.0%}" for match in matches)


def spread(framework, seed: int, quick: bool) -> str:
    policy = trained(framework, "simple_spread", seed, quick)
    return (
        f"{play_match(GAMES['simple_spread'].env, [policy], 4 if quick else 400, seed=10**6).mean_return:.1f}"
    )


def weather(framework, seed: int, quick: bool, critic_state: bool = False) -> str:
    policy = trained(framework, "Weather", seed, quick, critic_state=critic_state)
    return str(np.equal(policy.batch(range(4)), range(4)).sum())


def weather_with_state(framework, seed: int, quick: bool) -> str:
    return weather(framework, seed, quick, True)


SCORES = {
    tic_tac_toe: ("TicTacToe", "losing lines", 3),
    connect_four: ("ConnectFour", "wins against random / win-or-block / depth 4", 1),
    spread: ("simple_spread", "return of an agent", 1),
    weather: ("Weather", "cues named, of 4", 3),
    weather_with_state: ("Weather", "the same, with `critic_state`", 3),
}


def learning(quick: bool) -> Table:
    table = Table(
        "Greedy play after self-play (one figure per seed)", ["Game", "Score", "Moves", "RLlib", "Tianshou"]
    )
    with two_at_a_time() as workers:
        jobs = {
            (score, framework): [
                workers.submit(score, framework, seed, quick) for seed in range(1 if quick else seeds)
            ]
            for score, (_, _, seeds) in SCORES.items()
            for framework in FRAMEWORKS
        }
    for score, (name, unit, _) in SCORES.items():
        cells = [", ".join(job.result() for job in jobs[score, framework]) for framework in FRAMEWORKS]
        table.rows.append([name, unit, f"{GAMES[name].steps:,}", *cells])
    return table


def speed(quick: bool) -> Table:
    table = Table("PPO on games (moves/s)", ["Game", "Games", "Plain loop", "RLlib", "Tianshou"])
    board = GAMES["ConnectFour"]._replace(players={})
    for name, game, games in [
        ("EnvPool's ConnectFour", board._replace(players={"num_threads": 1}), PoolBoards),
        (
            "PettingZoo's Connect Four",
            board._replace(env=connect_four_v3.env, num_envs=128, batch=4096),
            ZooBoards,
        ),
        ("simple_spread", GAMES["simple_spread"], Teams),
    ]:
        game = game._replace(num_envs=8, batch=game.minibatch) if quick else game
        contestants = {"plain": PlainLoop(game, games(game), Tianshou(game, 0))}
        contestants |= {framework.__name__: framework(game, 0) for framework in FRAMEWORKS}
        plain, *others = rates(contestants, 1 if quick else 9).values()
        cells = [f"{thousands(rate)} ({rate / plain:.2f})" for rate in others]
        table.rows.append([name, str(game.num_envs), thousands(plain), *cells])
    return table


CASES = {"speed": speed, "learning": learning}
