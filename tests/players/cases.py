"""The games on which each framework's episodes are compared with the oracle's."""

from functools import partial

from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.butterfly import knights_archers_zombies_v11
from pettingzoo.classic import tictactoe_v3

from tests.players.games import AtOnce, InTurns
from tests.players.oracle import PoolRecorder, ZooRecorder

CASES = {
    "in turns": InTurns,
    "at once": AtOnce,
    "groups in turns": partial(InTurns, mixed=True),
    "groups at once": partial(AtOnce, mixed=True),
    "tic-tac-toe": tictactoe_v3.env,
    "spread": partial(simple_spread_v4.parallel_env, max_cycles=5),
    "speaker and listener": partial(simple_speaker_listener_v4.env, max_cycles=4, continuous_actions=True),
    "zombies": partial(knights_archers_zombies_v11.parallel_env, max_cycles=6),
    "pool": "LeducHoldem-v1",
    "pool of three": "SparrowMahjong-v1",
    "pool at once": "IntersectionMultiAgent-v1",
}


def recorded(name, monkeypatch):
    """Gives the env to pass on, its options, and the recorder."""
    if isinstance(env := CASES[name], str):
        return env, {"num_threads": 2}, PoolRecorder(env, monkeypatch)
    return (recorder := ZooRecorder(env)), {}, recorder
