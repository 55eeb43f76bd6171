"""The releases of Ray that the tests have passed on."""

from importlib.metadata import version

# On a later release, the batched loop runs only after it has matched the stock loop in a rehearsal.
NEWEST_TESTED_RAY = (2, 61)


def ray_advice() -> str:
    newest = ".".join(map(str, NEWEST_TESTED_RAY))
    return (
        f"rl-bridges is tested on Ray 2.54 to {newest}, and this is {version('ray')}. "
        f'Upgrade rl-bridges, or run: pip install "ray[rllib]=={newest}.*"'
    )
