"""Looks at an env, and says how it is to be trained in either framework."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.bridge.builder import specs_for
from rl_bridges.bridge.settings import settings_of
from rl_bridges.bridge.spec import Spec
from rl_bridges.serving.evaluation import best_episodes, lanes_for
from rl_bridges.spaces.codec import plan_of, root_of
from rl_bridges.spaces.errors import brief
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.plan import Network
from rl_bridges.tasks.task import Task, task_of
from rl_bridges.training.settings import ALGORITHMS, Traits, chosen_settings, overridden, require_consistent

_PROBED_EPISODES, _PROBED_STEPS = 4, 300
_LARGE_IMAGE = 4096


@dataclass(frozen=True)
class Plan:
    task: Task
    algorithm: str
    traits: Traits
    specs: Mapping[Any, Spec]
    """It has one for each group of a game, or else one under None. They show the masks and the networks."""
    settings: Mapping[str, Any]
    spaces: Mapping[str, Any]
    """These are the user's keywords of `use_spaces`."""

    def with_settings(self, own: Mapping[str, Any]) -> "Plan":
        settings = overridden(self.settings, own)
        if "batch_size" not in own:
            settings["batch_size"] += -settings["batch_size"] % settings["num_envs"]
        if "minibatch_size" not in own and self.algorithm == "ppo":
            settings["minibatch_size"] = min(settings["minibatch_size"], settings["batch_size"])
        if "steps_per_update" in settings and "steps_per_update" not in own:
            steps, envs = settings["steps_per_update"], settings["num_envs"]
            fitting = [one for one in range(1, steps + envs) if not (one % envs and envs % one)]
            settings["steps_per_update"] = min(fitting, key=lambda one: abs(one - steps))
        require_consistent(settings, self.algorithm)
        for name, value in _settings_in(self.spaces).items():
            if settings[name] != value:
                raise ValueError(f"{name} is {settings[name]}, but the keywords of use_spaces say {value}.")
        return replace(self, settings=settings)

    @property
    def keywords(self) -> dict[str, Any]:
        """Gives all keywords of `use_spaces`."""
        return {**self.spaces, "normalize": self.settings["normalize"]}


def plan_for(env: Any, algorithm: str, own_spaces: Mapping[str, Any] | None = None) -> Plan:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm: expected one of {ALGORITHMS}, found {brief(algorithm)}")
    settings_of(keywords := {} if own_spaces is None else own_spaces)
    task = task_of(env)
    if task.has_strings:  # padding them to their bound would cost more than the rest of the observation
        keywords = {"layout": "packed", **keywords}
    # The random player that follows these has no previous step.
    specs = task.specs(partial(specs_for, settings_of({**keywords, "normalize": False, "previous": False})))
    traits = _traits_of(task, specs)
    return Plan(
        task, algorithm, traits, specs, chosen_settings(algorithm, traits) | _settings_in(keywords), keywords
    )


def _settings_in(keywords: Mapping[str, Any]) -> dict[str, Any]:
    sizes = (keywords.get("encoder_kwargs") or {}).get("hidden_sizes")
    found = {"normalize": keywords.get("normalize"), "hidden_sizes": sizes and list(sizes)}
    return {name: value for name, value in found.items() if value is not None}


def _traits_of(task: Task, specs: Mapping[Any, Spec]) -> Traits:
    each = list(specs.values())
    has_items = any(spec.plan and spec.plan.items for spec in each)
    return Traits(
        is_pool=task.is_pool,
        is_vector=task.is_vector,
        is_game=task.is_game,
        has_mask=any(spec.masks for spec in each),
        has_items=has_items,
        has_image=any(map(_has_large_image, each)),
        has_measurements=any(replace(spec, normalize=True).normalised for spec in each),
        is_continuous=all(isinstance(spec.actions.space, spaces.Box) for spec in each),
        ends_soon=task.is_game or (has_items and _ends_soon(task, each[0])),
        observation_bytes=max(map(_bytes_of, each)),
    )


def _has_large_image(spec: Spec) -> bool:
    parts = plan_of(spec.codec).descendants()
    return any(one.network is Network.IMAGE and one.node.size >= _LARGE_IMAGE for one in parts)


def _ends_soon(task: Task, spec: Spec) -> bool:
    with closing(lanes_for(task)) as lanes:
        episodes = best_episodes("random", lanes, list(range(_PROBED_EPISODES)), 1, _PROBED_STEPS, spec)
    return all(one.is_terminated for one in episodes)


def _bytes_of(spec: Spec) -> int:
    root = root_of(spec.codec)
    if spec.flat or not isinstance(root, ArrayNode):
        return 4 * max(root.size, 1)
    return max(int(np.prod(root.shape)), 1) * root.dtype.itemsize
