"""Heads and distributions, against enumeration of every action."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence

from rl_bridges import contains
from rl_bridges.bridge.acting.action_map import scaling
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.growth import grown
from rl_bridges.bridge.settings import Settings
from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import map_arrays
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead, q_values, with_one_legal
from rl_bridges.roles import IndexOf, PerItem
from tests.masked import CASES, SLOTS, Strict, is_allowed, keywords_for, situations

DISCRETE = [name for name in CASES if name not in ("in a Dict", "per item, continuous", "per item, in a Box")]


def plan_for(space, action_space, max_len=None, roles=None, action_roles=None, action_mask=None):
    settings = Settings(
        max_len, roles=roles, action_roles=action_roles, action_mask=action_mask, is_strict=False
    )
    return spec_for(settings, Agent(space, action_space)).plan


def plan_of_case(name):
    env = Strict({"case": name})
    return plan_for(env.observation_space, env.action_space, **keywords_for(name))


class Network(torch.nn.Module):
    def __init__(self, plan, seed=0, kind="set"):
        super().__init__()
        torch.manual_seed(seed)
        self.plan, self.encoder = plan, PolicyEncoder(plan.codec, plan, kind, hidden_sizes=[8], width=8)
        self.head = ActionHead(plan, 8, 8)

    def forward(self, observations, flat=True):
        codec = self.plan.codec
        logits = self.head(self.encoder((codec.flatten_batch if flat else codec.pad_batch)(observations)))
        return logits

    def distribution(self, observations):
        return ActionDistribution(self.plan.actions.space, self.plan.pieces, self(observations))

    def sharpened(self):
        for name, parameter in self.head.named_parameters():
            parameter.data *= 15 if ".last." in name else 1
        return self


def every_member(space):
    if isinstance(space, Dict):
        return [
            dict(zip(space, parts, strict=True))
            for parts in itertools.product(*map(every_member, space.values()))
        ]
    if not space.shape and hasattr(space, "spaces"):
        return list(itertools.product(*map(every_member, space)))
    if isinstance(space, Discrete):
        return list(range(space.start, space.start + space.n))
    counts, start = (2, 0) if isinstance(space, MultiBinary) else (space.nvec, space.start)
    choices = itertools.product(*map(range, np.broadcast_to(counts, space.shape).ravel()))
    return [np.reshape(one, space.shape) + start for one in choices]


@pytest.mark.parametrize("name", DISCRETE)
def test_probabilities_entropy_and_kl_equal_those_found_by_enumeration(name):
    plan, case = plan_of_case(name), CASES[name]
    own, other = Network(plan, 0).sharpened(), Network(plan, 1).sharpened()
    members = every_member(plan.actions.space)
    for observation, _, legal in zip(*situations(name, 6), strict=True):
        # One action for each combination of the choices that have a legal value.
        allowed, refused = {}, []
        for member in members:
            action = plan.actions(map_arrays(np.array, member))
            if "mask" in getattr(member, "keys", list)() and list(member["mask"]) != used_in(observation):
                continue
            if is_allowed(case, action, legal):
                allowed.setdefault(
                    str([v for v, one in zip(case.values(action), legal, strict=True) if one]), member
                )
            else:
                refused.append(member)
        assert len(allowed) == np.prod([len(one) or 1 for one in legal])
        actions = map_arrays(lambda *each: torch.as_tensor(np.array(each)), *allowed.values(), *refused)
        first, second = (
            network.distribution([observation] * (len(allowed) + len(refused))) for network in (own, other)
        )
        assert not first.logp(actions)[len(allowed) :].exp().any()
        logp, other_logp = (one.logp(actions)[: len(allowed)] for one in (first, second))
        torch.testing.assert_close(logp.exp().sum(), torch.tensor(1.0))
        torch.testing.assert_close(first.entropy()[0], -(logp.exp() * logp).sum())
        torch.testing.assert_close(first.kl(second)[0], (logp.exp() * (logp - other_logp)).sum())


def used_in(observation):
    return list(observation.get("stocked", np.arange(SLOTS) < len(observation["things"])))


@pytest.mark.parametrize("name", CASES)
def test_draws_are_legal_and_follow_the_probabilities(name):
    plan, (observations, _, legal) = plan_of_case(name), situations(name, 20)
    network, to_bounds = Network(plan), scaling(plan.actions.space, True, False) or (lambda same: same)
    torch.testing.assert_close(network(observations, flat=False), network(observations))
    for greedy in (True, False):
        drawn = to_bounds(
            map_arrays(np.asarray, map_arrays(torch.detach, network.distribution(observations).draw(greedy)))
        )
        for action, own in zip(plan.actions.each(drawn, 20), legal, strict=True):
            assert contains(CASES[name].actions, action) and is_allowed(CASES[name], action, own)
    many = network.sharpened().distribution(observations * 200)
    assert -many.logp(many.draw()).mean().item() == pytest.approx(many.entropy().mean().item(), abs=0.15)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_row_without_a_legal_action_gives_no_nan_and_no_gradient(name):
    observations, _, legal = situations(name, 300)
    stuck = [observation for observation, own in zip(observations, legal, strict=True) if not any(own)]
    if name in ("bits", "pointers in a Dict"):  # these always leave a choice
        assert not stuck
        return
    if not stuck:
        stuck = [observations[0] | {"action_mask": 0 * observations[0]["action_mask"]}]
    network, other = Network(plan := plan_of_case(name)), Network(plan, 1)
    own = network.distribution(stuck)
    terms = torch.stack([own.logp(own.draw()), own.entropy(), other.distribution(stuck).kl(own)])
    assert not terms.any()
    terms.sum().backward()
    assert all(not p.grad.any() for p in network.parameters() if p.grad is not None)


def test_one_choice_without_a_legal_value_is_certain_and_worth_nothing():
    network = Network(plan_for(Dict(x=Discrete(2), m=MultiBinary(3)), Discrete(3), action_mask="obs.m"))
    logits = network([{"x": 0, "m": [0, 0, 0]}, {"x": 0, "m": [0, 1, 1]}])
    assert with_one_legal(logits).softmax(1)[0].tolist() == [1, 0, 0]
    assert torch.equal(with_one_legal(logits)[1], logits[1])
    assert q_values(logits).tolist() == [[0, 0, 0], [0, *logits[1, 1:].tolist()]]


@pytest.mark.parametrize("mask", ["obs.action_mask", "obs.lots.*.open"])
def test_permuting_the_items_permutes_the_probabilities(mask):
    lot, own = {"price": Box(0, 1, ())}, {"action_mask": MultiBinary(6)} if "*" not in mask else {}
    space = Dict(lots=Sequence(Dict(lot if own else lot | {"open": Discrete(2)})), **own)
    network = Network(plan_for(space, Discrete(6), 5, None, IndexOf("lots", start=1), mask)).sharpened()

    def observation(order):
        prices, flags = np.array([0.1, 0.9, 0.5, 0.3])[order], np.array([1, 0, 1, 1])[order]
        lots = [{"price": p} | ({} if own else {"open": f}) for p, f in zip(prices, flags, strict=True)]
        return {"lots": lots} | ({"action_mask": [1, *flags, 1]} if own else {})

    first, second = network([observation([0, 1, 2, 3]), observation([2, 0, 3, 1])]).softmax(1)
    assert (first > 0).tolist() == [True, True, False, True, True, False]
    assert len(set(first.tolist())) == 5
    torch.testing.assert_close(second, first[[0, 3, 1, 4, 2, 5]])


def test_an_item_sees_its_own_mask_bit():
    space = Dict(lots=Sequence(Discrete(1)), action_mask=MultiBinary(3))
    plan = plan_for(space, Discrete(3), 3, None, IndexOf("lots"), "obs.action_mask")
    batch = plan.codec.flatten_batch([{"lots": [0, 0, 0], "action_mask": [1, 0, 1]}])
    first, second, third = Network(plan).encoder(batch)["items"]["lots"][0]
    assert torch.equal(first, third) and not torch.equal(first, second)


def test_where_no_item_is_legal_an_unused_slot_is_still_not_chosen():
    plan = plan_of_case("pointer to Rows")
    observation = next(iter(situations("pointer to Rows", 1)))[0]
    observation |= {"stocked": [0, 0, 1, 0], "action_mask": [0] * 5}
    assert set(Network(plan).distribution([observation] * 100).draw().tolist()) == {0, 3}


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.roles and case.items != "rows"])
@pytest.mark.parametrize("kind", ["set", "attention"])
def test_weights_fit_longer_lists(name, kind):
    plan = plan_of_case(name)
    longer = grown(Spec(plan.codec, True, plan.actions, action_roles=plan.roles, masks=plan.mask_paths), 7)
    network, larger = Network(plan, 0, kind).sharpened(), Network(longer.plan, 1, kind)
    larger.load_state_dict(network.state_dict())
    assert [items.slots for items in longer.plan.items] == [7]
    observation = next(
        one
        for one in next(iter(situations(name, 20)))
        if len(getattr(one["things"], "nodes", one["things"])) == 3
    )
    pair = []
    for own in (network, larger):
        mask = own.plan.codec.space.get("action_mask")
        if isinstance(mask, Sequence):
            observation = observation | {"action_mask": list(np.ones_like(observation["action_mask"]))}
        elif mask is not None:
            observation = observation | {"action_mask": map_arrays(np.ones_like, mask.sample())}
        pair.append(own.distribution([observation]).entropy())
    assert pair[0] != 0
    torch.testing.assert_close(*pair)


def test_each_item_is_a_factor_of_its_own():
    space = Dict(units=Sequence(Discrete(2)))
    actions = Dict(go=Discrete(2), orders=Sequence(Dict(a=Discrete(3), b=Box(0, 1, ()))))
    network = Network(plan_for(space, actions, 3, None, {"orders": PerItem("units")}))
    own = network.distribution([{"units": [0, 1]}])
    logps = own.factor_logps(drawn := own.draw())
    assert own.factors_in_use().tolist() == (logps != 0).tolist() == [[True, True, True, False]]
    drawn["orders"]["values"]["b"][0, 2] = torch.nan
    torch.testing.assert_close(own.logp(drawn), logps.sum(1))


def test_all_follows_the_model_to_its_device_and_dtype():
    plan, (observations, _, _) = plan_of_case("joint with a pointer"), situations("joint with a pointer", 8)
    observations = [one for one in observations if one["things"]]
    network = Network(plan)
    expected = network(observations).softmax(1)
    torch.testing.assert_close(
        network.double()(observations).softmax(1), expected.double(), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(network.half()(observations).softmax(1), expected, atol=1e-2, rtol=0)
