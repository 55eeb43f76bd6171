"""Joins the command line with what an earlier run has saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_bridges.spaces.errors import brief
from rl_bridges.tasks.named import from_anywhere, keywords_named
from rl_bridges.training.plan import Plan, plan_for
from rl_bridges.training.settings import COUNT_OR_ZERO, POSITIVE, checked, overridden
from rl_bridges.training.trainer import installed_framework

DEFAULT_MINUTES = 2
_IDENTITY = ("target", "framework", "algorithm", "spaces", "seed")
_BUDGET = ("steps", "minutes")
# Weights, stored steps and earlier scores depend on these.
_FIXED = (*_IDENTITY, "hidden_sizes", "normalize", "buffer_size", "eval_episodes", "eval_max_steps")


@dataclass(frozen=True)
class Request:
    plan: Plan
    values: Mapping[str, Any]
    """These are the content of settings.json."""

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in _IDENTITY + _BUDGET}

    def require_fitting(self, saved: Mapping[str, Any]) -> None:
        """Takes the values with which the checkpoint was saved."""
        for name in _FIXED + ("num_envs",) * ("buffer_size" in saved):
            if self.values.get(name) != saved.get(name):
                raise _changed(name, saved.get(name), self.values.get(name))


def request_from(options: Mapping[str, Any], own: Mapping[str, Any], earlier: Mapping[str, Any]) -> Request:
    """`options` has None for what the command line leaves out, and `own` has the user's settings."""
    given = {name: options[name] for name in _IDENTITY + _BUDGET if options[name] is not None}
    given |= {name: from_anywhere(given[name]) for name in ("target", "spaces") if name in given}
    for name in _IDENTITY:
        if earlier and name in given and given[name] != earlier.get(name):
            raise _changed(name, earlier.get(name), given[name])
    values: dict[str, Any] = dict.fromkeys(_IDENTITY) | {"algorithm": "ppo", "seed": 0}
    values |= {name: one[name] for one in (earlier, given) for name in _IDENTITY if name in one}
    for name in "target", "framework", "algorithm", "spaces":
        if not isinstance(values[name], str | None):
            raise ValueError(f"{name}: expected a string, found {brief(values[name])}")
    values["seed"] = checked("seed", values["seed"], COUNT_OR_ZERO)
    values |= _budget(given if given.keys() & _BUDGET else earlier)
    values["framework"] = values["framework"] or installed_framework()

    plan = plan_for(
        values["target"], values["algorithm"], values["spaces"] and keywords_named(values["spaces"])
    )
    of_the_run = {
        "eval_episodes": 8 if plan.traits.has_image else 256 if plan.task.is_pool else 64,
        **({} if plan.task.is_game else {"eval_max_steps": 10_000}),
        "interval": 60,
        "threads": 4 if plan.traits.has_image else 1,
    }
    own = {name: value for name, value in earlier.items() if name not in _IDENTITY + _BUDGET} | dict(own)
    settings = overridden({**plan.settings, **of_the_run}, own)
    plan = plan.with_settings({name: settings[name] for name in own if name not in of_the_run})
    return Request(plan, values | settings | dict(plan.settings))


def _budget(values: Mapping[str, Any]) -> dict[str, Any]:
    steps, minutes = values.get("steps"), values.get("minutes")
    if steps is not None and minutes is not None:
        raise ValueError("Give either steps or minutes, and not both.")
    if steps is not None:
        return {"steps": checked("steps", steps), "minutes": None}
    return {
        "steps": None,
        "minutes": checked("minutes", DEFAULT_MINUTES if minutes is None else minutes, POSITIVE),
    }


def _changed(name: str, old: Any, new: Any) -> ValueError:
    return ValueError(f"This run has {name}={old!r}, so it cannot go on with {new!r}. Begin a new one.")
