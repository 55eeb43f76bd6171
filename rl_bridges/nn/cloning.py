"""Teaches a network to choose the actions of a demonstration."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.bridge.acting.inverse import NetworkActions, require_members
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.nests import map_arrays
from rl_bridges.nn.stepping import require_finite_loss, step
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.codec import as_column
from rl_bridges.spaces.errors import SpaceError

_MINIBATCH, _LEARNING_RATE, _LARGEST_GRADIENT = 128, 5e-3, 1.0
_NOISE = 0.1
"""A heuristic's floats have no spread. Blurred by so much, they leave the policy some to explore with."""


def clone(
    bridge: Bridge,
    network: nn.Module,
    log_likelihood: Callable[[Any, Any], Tensor],
    demonstration: tuple[Any, Any, Any],
    is_scaled: bool,
    updates: int,
) -> list[float]:
    """Takes raw observations, the env's actions and infos, and returns each update's loss.

    The observations join the bridge's statistics. After a failure those and the weights are as they were.
    """
    updates, normalizer = checked_length(updates, "updates"), bridge.normalizer
    weights, statistics = copy.deepcopy(network.state_dict()), normalizer and list(normalizer.own)
    try:
        inputs, actions, count = _prepared(bridge, *demonstration, is_scaled)
        if normalizer and statistics:  # a demonstration has no state for a critic
            normalizer.own[len(bridge.spec.normalised) :] = statistics[len(bridge.spec.normalised) :]
        with torch.enable_grad():
            return _fitted(network, log_likelihood, inputs, actions, count, updates)
    except BaseException:
        if normalizer and statistics:
            normalizer.own = statistics
        network.load_state_dict(weights)
        raise


def _prepared(
    bridge: Bridge, observations: Any, actions: Any, infos: Any, is_scaled: bool
) -> tuple[Any, NetworkActions, int]:
    if bridge.spec.previous:
        raise SpaceError("pretrain takes single steps, so it cannot teach a policy with previous=True.")
    observations, actions = as_column(observations), list(actions)
    count = len(observations)
    for name, own in ("actions", actions), ("infos", infos):
        if own is not None and not isinstance(own, Mapping) and (len(own) != count or not count):
            raise ValueError(f"{name}: expected one for each of the {count} observations, found {len(own)}")
    require_members(bridge.actions, actions)
    chosen = NetworkActions(bridge.actions, actions, is_scaled)
    referee = bridge.referee(count, "Clone only legal actions.") if bridge.spec.plan else None
    if referee:
        referee.row_name = "step"
    inputs = Bridge.observe(bridge, observations, True, infos=infos, legal=referee.note if referee else None)
    if referee:
        referee.check(chosen.batch())
    return inputs, chosen, count


def _fitted(
    network: nn.Module,
    log_likelihood: Callable[[Any, Any], Tensor],
    inputs: Any,
    actions: NetworkActions,
    count: int,
    updates: int,
) -> list[float]:
    rng, losses = np.random.default_rng(int(torch.randint(2**31, ()))), list[float]()
    weights = [one for one in network.parameters() if one.requires_grad]
    optimizer = torch.optim.Adam(weights, _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    while len(losses) < updates:
        targets = actions.batch(rng, _NOISE)
        for rows in np.array_split(rng.permutation(count), max(count // _MINIBATCH, 1))[
            : updates - len(losses)
        ]:
            loss = -log_likelihood(
                *map_arrays(lambda array, rows=rows: array[rows], (inputs, targets))
            ).mean()
            require_finite_loss(loss)
            loss.backward()
            nn.utils.clip_grad_norm_(weights, _LARGEST_GRADIENT)
            step(optimizer)
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
    return losses
