"""Lists the releases of Ray that the tests have passed on."""

import re
from importlib import import_module
from importlib.metadata import version

# On a later release, the batched loop runs only after it has matched the stock loop in a rehearsal.
NEWEST_TESTED_RAY = (2, 61)


def untested_ray() -> str | None:
    """Says so if this Ray is newer than any that the tests have passed on."""
    found = import_module("ray").__version__
    is_tested = tuple(map(int, re.findall(r"\d+", found)[:2])) <= NEWEST_TESTED_RAY
    return None if is_tested else f"this release of rl-bridges is not tested on Ray {found}"


def ray_advice() -> str:
    newest = ".".join(map(str, NEWEST_TESTED_RAY))
    return (
        f"rl-bridges is tested on Ray 2.54 to {newest}, and this is {version('ray')}. "
        f'Upgrade rl-bridges, or run: pip install "ray[rllib]=={newest}.*"'
    )
