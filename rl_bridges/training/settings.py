"""Chooses the settings of a run from its spaces, and checks the user's own."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.spaces.errors import brief

ALGORITHMS = ("ppo", "dqn", "sac")
_BUFFER_BYTES = 2**30


class Traits(NamedTuple):
    """Holds all that the choice of settings depends on."""

    is_pool: bool
    is_vector: bool
    is_game: bool
    has_mask: bool
    has_items: bool
    """It tells whether the action names items, or acts for each."""
    has_image: bool
    """It tells whether there is one with thousands of numbers."""
    has_measurements: bool
    is_continuous: bool
    ends_soon: bool
    """It tells whether random play always reaches a true end within a few hundred steps."""
    observation_bytes: int


def chosen_settings(algorithm: str, traits: Traits) -> dict[str, Any]:
    is_board_game = traits.is_game and traits.has_mask
    settings: dict[str, Any] = {
        "num_envs": 64 if traits.is_pool else 32,
        "hidden_sizes": [64, 64],
        "normalize": traits.has_measurements and not is_board_game,
        "learning_rate": 1e-3,
        "gamma": 1.0 if traits.ends_soon and (traits.has_items or is_board_game) else 0.98,
    }
    settings |= _on_policy(traits) if algorithm == "ppo" else _off_policy(algorithm, traits)
    if is_board_game:
        settings |= {"hidden_sizes": [128, 128], "num_envs": 256 if algorithm == "ppo" else 32}
    if traits.has_image:
        settings |= {"num_envs": 16, "hidden_sizes": [256], "learning_rate": 2.5e-4, "gamma": 0.99}
    if traits.is_vector:  # each env is a whole vector env
        settings["num_envs"] = 4
    if traits.is_game:
        settings["openings"] = 4 if is_board_game else 0
    return settings


def _on_policy(traits: Traits) -> dict[str, Any]:
    settings = {
        "batch_size": 2048,
        "minibatch_size": 256,
        "epochs": 4,
        "gae_lambda": 0.9,
        "clip": 0.2,
        "entropy": 0.0 if traits.is_continuous else 0.01,
        "grad_clip": 0.5,
        "learning_rate": 2e-3,
    }
    if traits.has_items:  # the network costs far more than the env, so new steps beat old ones
        settings |= {
            "batch_size": 4096,
            "epochs": 2,
            "gae_lambda": 0.98,
            "entropy": 0.03,
            "learning_rate": 1.5e-3,
        }
    if traits.is_game and traits.has_mask:
        settings |= {
            "batch_size": 4096,
            "minibatch_size": 512,
            "epochs": 2,
            "gae_lambda": 0.8,
            "entropy": 0.2,
            "learning_rate": 2e-3,
        }
    return settings


def _off_policy(algorithm: str, traits: Traits) -> dict[str, Any]:
    settings = {
        "num_envs": 16,
        "batch_size": 512,
        "minibatch_size": 64 if traits.has_image or traits.has_items else 256,
        "steps_per_update": 4 if traits.is_continuous else 16,
        "buffer_size": int(np.clip(_BUFFER_BYTES // (2 * traits.observation_bytes), 1000, 200_000)),
        "warmup_steps": 1024,
        "n_step": 1 if traits.is_continuous or traits.is_game else 3,
        "gamma": 0.98,
    }
    if algorithm == "dqn":
        return settings | {"epsilon": 0.05, "exploration_steps": 20_000, "target_update_steps": 512}
    return settings | {"tau": 0.01, "entropy": 0.2 if traits.is_continuous else 0.05}


class _Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


COUNT = _Rule("a whole number of 1 or more", _is_count)
COUNT_OR_ZERO = _Rule("a whole number of 0 or more", lambda value: _is_number(value) and _is_count(value + 1))
POSITIVE = _Rule("a number above 0", lambda value: _is_number(value) and value > 0)
_SHARE = _Rule("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
_RULES = {
    **dict.fromkeys(("openings", "warmup_steps"), COUNT_OR_ZERO),
    **dict.fromkeys(("learning_rate", "clip", "grad_clip", "interval"), POSITIVE),
    **dict.fromkeys(("gamma", "gae_lambda", "epsilon", "tau"), _SHARE),
    "entropy": _Rule("a number of 0 or more", lambda value: _is_number(value) and value >= 0),
    "normalize": _Rule("true or false", lambda value: isinstance(value, bool)),
    "hidden_sizes": _Rule(
        "a list of sizes, such as [64, 64]",
        lambda value: isinstance(value, Sequence) and bool(value) and all(map(_is_count, value)),
    ),
}


def checked(name: str, value: Any, rule: _Rule | None = None) -> Any:
    """Gives a whole number as an int, so that 1e5 will do."""
    rule = rule or _RULES.get(name, COUNT)
    if not rule.holds(value):
        raise ValueError(f"{name}: expected {rule.expected}, found {brief(value)}")
    if name == "hidden_sizes":
        return list(map(int, value))
    return int(value) if rule in (COUNT, COUNT_OR_ZERO) else value


def overridden(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    for name in own.keys() - settings.keys():
        near = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name, list(settings), 1))
        raise ValueError(f"This run has no setting {name!r}.{near} It has {', '.join(settings)}.")
    return {**settings, **{name: checked(name, value) for name, value in own.items()}}


def require_consistent(settings: Mapping[str, Any], algorithm: str) -> None:
    def require_at_most(small: str, large: str) -> None:
        if settings[small] > settings[large]:
            raise ValueError(f"{small} ({settings[small]}) must not exceed {large} ({settings[large]}).")

    if settings["batch_size"] % settings["num_envs"]:
        raise ValueError(
            f"batch_size ({settings['batch_size']}) must be a multiple of num_envs ({settings['num_envs']})."
        )
    if algorithm == "ppo":
        require_at_most("minibatch_size", "batch_size")
        return
    require_at_most("warmup_steps", "buffer_size")
    fewer, more = sorted((settings["num_envs"], settings["steps_per_update"]))
    if more % fewer:
        raise ValueError(
            f"Of num_envs and steps_per_update, one must divide the other, found {fewer} and {more}."
        )
    if algorithm == "sac" and not settings["entropy"]:
        raise ValueError("entropy: SAC needs a number above 0, found 0")
