"""Ragged logits give the padded layout's distribution, and the referee holds them to the same rules."""

import numpy as np
import pytest
import torch

from rl_bridges import SpaceError
from rl_bridges.bridge.masking.referee import stacked_samples
from rl_bridges.nests import map_arrays
from rl_bridges.nn.policy.ragged_distribution import distribution_of
from rl_bridges.nn.policy.ragged_logits import RaggedLogits
from rl_bridges.spaces.ragged import is_packed
from tests.export.support import shaken
from tests.packed import cases
from tests.packed.cases import ALL, drawn, name_of, padded_keywords
from tests.packed.support import algorithm_for, envs_of
from tianshou_ext.module.actors import LogitsActor


def as_arrays(action):
    return map_arrays(np.asarray, action)


def measures(make, keywords):
    """Gives the env's greedy actions, what losses ask of the distribution, and the gradient of all that."""
    bridge = (envs := envs_of(make, **keywords)).bridge
    actor = algorithm_for(envs).policy.actor
    observations, infos = drawn(make(6), 24)
    inputs, plan = bridge.observe(observations, True, infos=infos), bridge.spec.any_plan

    def distribution():
        return distribution_of(plan.actions.space, plan.pieces, LogitsActor.forward(actor, inputs)[0])

    with torch.no_grad():
        old = distribution()
    shaken(actor)
    new, greedy = distribution(), old.draw(greedy=True)
    if isinstance(getattr(old, "logits", None), RaggedLogits):
        old = new.with_stored(np.asarray(old.logits))
    values = torch.stack([new.logp(greedy), new.entropy(), old.kl(new), new.factor_logps(greedy).sum(1)])
    values.sum().backward()
    gradient = torch.cat([weight.grad.ravel() for weight in actor.parameters() if weight.grad is not None])
    return bridge, as_arrays(greedy), values.detach(), gradient


@pytest.mark.parametrize("make", ALL, ids=name_of)
def test_the_distribution_and_its_gradient_equal_the_padded_ones(make):
    _, _, *expected = measures(make, padded_keywords(make, 6) | {"normalize": True})
    _, _, *found = measures(make, make(6).keywords | {"layout": "packed", "normalize": True})
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    assert found[0][1].max() > 0.1


@pytest.mark.parametrize("make", ALL, ids=name_of)
def test_random_actions_are_legal_and_varied(make):
    bridge, case, rng = (
        envs_of(make, **make(6).keywords, layout="packed").bridge,
        make(6),
        np.random.default_rng(0),
    )
    observations, infos = drawn(case, 40)
    (referee := bridge.referee(40, "")).note(bridge.encode_raw(observations, infos=infos))
    actions = referee.made_legal(stacked_samples(bridge.actions.space, 40, rng), rng)
    referee.check(actions)
    chosen = bridge.actions.each(actions, 40)
    assert all(map(case.is_legal, observations, infos, chosen))
    assert len(set(map(repr, chosen))) >= 3


@pytest.mark.parametrize("make", ALL, ids=name_of)
def test_the_referee_refuses_exactly_what_the_env_would(make):
    """Each action is legal for one observation, and is tried on another."""
    bridge, case, rng = (
        envs_of(make, **make(6).keywords, layout="packed").bridge,
        make(6),
        np.random.default_rng(0),
    )
    observations, infos = drawn(case, 60)
    encoded = bridge.encode_raw(observations, infos=infos)
    (referee := bridge.referee(60, "")).note(encoded)
    actions = referee.made_legal(stacked_samples(bridge.actions.space, 60, rng), rng)
    verdicts = []
    for row, action in enumerate(bridge.actions.each(actions, 60)):
        try:
            is_legal = bool(case.is_legal(observations[row - 1], infos[row - 1], action))
        except (IndexError, ValueError):
            is_legal = False
        try:
            referee.check(map_arrays(lambda array, row=row: array[[row]], actions), [row - 1])
            verdicts.append((is_legal, True))
        except SpaceError:
            verdicts.append((is_legal, False))
    has_no_choice = [
        not observations[row - 1].get("jobs", [0]) and make is cases.pointer for row in range(60)
    ]
    assert all(a == b or free for (a, b), free in zip(verdicts, has_no_choice, strict=True))
    assert (False, False) in verdicts


@pytest.mark.parametrize("longest", [4, 90])
def test_samples_follow_the_probabilities(longest):
    envs = envs_of(cases.wait_first, n=100, **cases.wait_first(100).keywords)
    actor, plan = algorithm_for(envs).policy.actor, envs.bridge.spec.plan
    (obs,), _ = drawn(cases.wait_first(6), 1, seed=3)
    obs["jobs"], mask = obs["jobs"][:4], [1, 1, 0, 1, 1]
    long, infos = obs | {"jobs": obs["jobs"][:1] * longest}, [{"action_mask": mask}] * 4000
    inputs = envs.bridge.observe([obs] * 4000 + [long], infos=[*infos, {"action_mask": [1] * (longest + 1)}])
    whole = distribution_of(plan.actions.space, plan.pieces, shaken(actor, 3)(inputs)[0])
    chances = [float(whole.logp(torch.full((4001,), choice))[0].exp()) for choice in range(5)]
    assert (chances[2], sum(chances)) == (0, pytest.approx(1))
    np.testing.assert_allclose(np.bincount(whole.draw()[:-1], minlength=5) / 4000, chances, atol=0.025)


def test_logits_and_masks_cost_what_the_real_items_do():
    def stored(width):
        envs = envs_of(cases.full_mask, n=width, **cases.full_mask(width).keywords)
        (obs,), _ = drawn(cases.full_mask(6), 1)
        rows = envs.bridge.observe([obs | {"action_mask": np.ones(width, np.int8)}])
        assert is_packed(rows)
        return (
            len(obs["jobs"]),
            len(rows.item()),
            len(np.asarray(algorithm_for(envs).policy.actor(rows)[0]).item()),
        )

    count, observation, logits = stored(3000)
    assert (count, observation, logits) == stored(6)
    assert (observation, logits) == (4 + 8 + count * (1 + 1 + 8 + 1), 4 * count)


def test_rows_that_were_read_for_inference_can_be_learnt_from():
    envs = envs_of(cases.pointer, **cases.pointer(6).keywords)
    actor, rows = algorithm_for(envs).policy.actor, envs.reset()[0]
    with torch.inference_mode():
        expected = actor(rows)[0].parts[0]
    (logits,) = actor(rows)[0].parts
    logits.square().sum().backward()
    assert torch.equal(logits, expected)


def test_more_items_than_the_action_can_name_are_an_error():
    envs = envs_of(cases.pointer, **cases.pointer(6).keywords)
    envs.venv.workers[0].env.case = cases.listed(7, None, {}, None, least=7)
    with pytest.raises(SpaceError, match="'jobs' holds 7 items, but the action can name only 6"):
        envs.reset()
    envs.venv.workers[0].env.case = cases.pointer(6)
    assert len(envs.reset()[0]) == 2


@pytest.mark.parametrize(
    ("make", "mask", "message"),
    [
        (cases.wait_first, [1, 1], "expected 4 or 7 entries, found 2"),
        (cases.wait_first, [1, 1, 1, 1, 1], "expected 4 or 7 entries, found 5"),
        (cases.wait_first, [1, 2, 1, 1], "expected zeros and ones, found 2"),
        (cases.per_item, np.ones((2, 3)), "expected 3 entries, found 2"),
        (cases.per_item, [[1, 0, 1]], "expected 3 entries, found 1"),
    ],
)
def test_a_mask_that_does_not_fit_the_items_is_an_error(make, mask, message):
    bridge = envs_of(make, **make(6).keywords).bridge
    (obs,), _ = drawn(cases.listed(3, None, {}, None, least=3), 1)
    with pytest.raises(SpaceError, match=message):
        bridge.observe_own([obs], infos=[{"action_mask": mask}])


def test_the_last_step_may_lack_its_mask_for_each_item():
    bridge = envs_of(cases.per_item, **cases.per_item(6).keywords).bridge
    (obs,), _ = drawn(cases.listed(3, None, {}, None, least=3), 1)
    ended = bridge.observe_own([obs], masks=[bridge.outside.read(obs, {}, has_ended=True)])
    assert ended.item() == bridge.observe_own([obs], infos=[{"action_mask": np.ones((3, 3))}]).item()
