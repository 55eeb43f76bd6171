"""Finds Tune's search spaces among the keywords of `use_spaces`."""

from collections.abc import Callable, Mapping
from typing import Any

from ray.tune.search.sample import Domain

from rllib_ext.settings import Settings


def settings_from(keywords: Mapping[str, Any]) -> Settings:
    searched = {name: value for name, value in keywords.items() if _holds_a_search(value)}
    for name, search in searched.items():
        for value in search["grid_search"] if is_grid(search) else ():
            if not _holds_a_search(value):
                Settings(**{name: value})  # a typo should not wait for its trial
    fixed = {name: value for name, value in keywords.items() if name not in searched}
    return Settings(**fixed, searched=searched or None)


def is_grid(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"grid_search"}


def for_each_choice(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to a setting, or to each value of a grid search over it."""
    return {"grid_search": list(map(function, value["grid_search"]))} if is_grid(value) else function(value)


def _holds_a_search(value: Any) -> bool:
    if isinstance(value, Domain) or is_grid(value):
        return True
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(map(_holds_a_search, parts))
