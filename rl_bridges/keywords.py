"""Checks the keywords that both frameworks take."""

from collections.abc import Mapping

import numpy as np

from rl_bridges.roles import Ignore, Role
from rl_bridges.spaces.errors import SpaceError, brief

ENCODERS = ("ordered", "set", "attention")
DEFAULT_ENCODER = "ordered"


def check_flags(**flags: object) -> None:
    """A string such as "false", from a command line or a YAML file, would count as True."""
    for name, value in flags.items():
        if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
            raise TypeError(f"{name}: expected True or False, found {brief(value)}")


def require_a_reader(roles: Mapping[str, Role], normalize: bool) -> None:
    """With `encoder=None`, an MLP reads every number, and only the normaliser follows the roles."""
    for path, role in roles.items():
        if isinstance(role, Ignore) or not normalize:
            raise SpaceError(
                f"roles[{path!r}] = {role} needs an encoder. With encoder=None, an MLP reads every number."
            )
