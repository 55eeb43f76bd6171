"""Lets you play Connect Four against a policy, in the terminal."""

from rl_bridges import play_match

TASK = "ConnectFour-v1"
NETWORK = {"hidden_sizes": [128, 128], "conv_filters": [[48, 4, 1, "valid"]], "image_features": 128}


def you(obs, info):
    """An observation has your stones in its first plane, and the other player's in its second."""
    rows = (" ".join("X" if own else "O" if other else "." for own, other in row) for row in obs)
    print("", *rows, "1 2 3 4 5 6 7", sep="\n")
    free = [str(column + 1) for column, is_free in enumerate(info["legal_action_mask"]) if is_free]
    while (answer := input("You are X. Column: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}, or press Ctrl-D to stop.")
    return int(answer) - 1


def play_against(policy):
    print("Against a random player:", play_match(TASK, [policy, "random"], games=200))
    try:
        while True:
            match = play_match(TASK, [you, policy], games=1, seed=None)
            print("You win." if match.wins else "You lose." if match.losses else "It is a draw.")
    except (EOFError, KeyboardInterrupt):
        print()
