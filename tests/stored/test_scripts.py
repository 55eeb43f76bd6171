"""The files of `make_scripts.py` give the same outputs, keep both of Adam's moments, and train on."""

import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.algorithm import Algorithm

from rl_bridges import SpaceError
from rl_bridges.upgrade import load_state
from rllib_ext import load_policy
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.stored import networks, scripts
from tests.stored.archives import unpack
from tests.stored.moments import assert_moments_kept, triples_of
from tests.stored.opening import OLD_RELEASES, RELEASES, torch_load, upgraded, with_the_old_encoder
from tests.stored.test_networks import encoder_for

STORED = Path(__file__).parent
# Format 1 divided the length of a list or a text by its bound. These bounds are no powers of two.
FACTORS = {"0.1.0": (1 / 3, 1 / 5)}


def restored(path, config=None):
    """Restores from the upgraded checkpoint alone, or from the old one into the algorithm of `config`."""
    if config is None:
        return Algorithm.from_checkpoint(str(upgraded(path)))
    algorithm = with_the_old_encoder(config, path.parent.name).build_algo()
    algorithm.restore_from_path(str(path))
    return algorithm


def load_into(live, state):
    load_state(live, state)
    return live


@pytest.fixture(autouse=True)
def no_registrations():
    """A checkpoint must bring its own."""
    with mock.patch.dict("rl_bridges.spaces.registry._registered", clear=True):
        yield


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    for release in RELEASES:
        unpack(STORED / release / "scripts" / "cases.tar.xz", folder / release)
    return folder


@pytest.fixture
def files(release, name, unpacked, tmp_path):
    return shutil.copytree(unpacked / release / name, tmp_path / release)


@pytest.fixture
def expected(name, files):
    found = pickle.loads((files / "expected.pkl").read_bytes())
    if name in ("lambda", *scripts.RUNS_IN_MAIN) and found["python"] != sys.version_info[:2]:
        pytest.skip("This checkpoint holds the bytecode of another Python.")
    return found


def cases(names_of, releases=RELEASES):
    return pytest.mark.parametrize(("release", "name"), [(r, n) for r in releases for n in names_of(r)])


def assert_close(found, expected):
    tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), found, expected)


def assert_kept(old, optimisers, release):
    assert_moments_kept(old, triples_of(optimisers), FACTORS.get(release, ()))


def assert_moved(before, optimisers):
    weights = [weight for weight, *_ in triples_of(optimisers)]
    assert all(np.isfinite(weight).all() for weight in weights)
    assert any((weight != old).any() for weight, (old, *_) in zip(weights, before, strict=True))


def assert_serves(open_policy, path, expected, keys=("inputs", "logits", "actions")):
    for module_id, stored in expected["modules"].items():
        found = scripts.served(open_policy(path, module_id), stored["observations"])
        assert_close([found[key] for key in keys], [stored[key] for key in keys])


@cases(scripts.runs_of)
def test_a_checkpoint_serves_the_same_inputs_logits_and_actions(expected, files):
    assert_serves(load_policy, files / "checkpoint", expected)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("how", ["from_checkpoint", "the same script"])
@cases(scripts.runs_of)
def test_a_checkpoint_restores_with_its_moments_and_trains_on(release, name, how, expected, files):
    algorithm = restored(files / "checkpoint", scripts.RUNS[name]() if how == "the same script" else None)
    try:
        # A new script stores a far Box otherwise.
        is_shifted = (release, name, how) == ("0.2.0", "ranges", "the same script")
        for module_id, stored in () if is_shifted else expected["modules"].items():
            module = scripts.learner_of(algorithm).module[module_id]
            assert_close(scripts.rllib_values(module, stored["inputs"]), stored["values"])
        again = algorithm.save_to_path(str(files / "again"))
        assert_serves(load_policy, again, expected, ("inputs", "logits", "actions")[is_shifted:])
        assert_kept(expected["triples"], optimisers := scripts.rllib_optimisers(algorithm), release)
        before = triples_of(optimisers)
        assert algorithm.train()["training_iteration"] == 2
        if name == "sac":  # its replay buffer fills again first
            algorithm.train()
        assert_moved(before, optimisers)
    finally:
        algorithm.stop()


@pytest.mark.parametrize("how", ["pickle", "state"])
@cases(scripts.tianshou_runs_of)
def test_a_tianshou_algorithm_keeps_its_outputs_and_moments(release, name, how, expected, files):
    build, *arguments = scripts.tianshou_runs_of(release)[name]
    algorithm, envs = build(*arguments)
    if how == "pickle":
        algorithm = torch_load(files / "whole.pt")
    elif name == "tianshou_no_mlp":
        with pytest.raises(SpaceError, match=r"hidden_sizes=\[\d+\], activation=torch.nn.Identity"):
            load_state(algorithm, torch_load(files / "state.pt"))
        return
    else:
        algorithm = load_into(algorithm, torch_load(files / "state.pt"))
    assert_close(scripts.tianshou_outputs(algorithm, expected["inputs"]), expected["outputs"])
    assert_kept(expected["triples"], optimisers := scripts.tianshou_optimisers(algorithm), release)
    before = triples_of(optimisers)
    scripts.update(algorithm, envs)
    assert_moved(before, optimisers)


@pytest.mark.parametrize("how", ["pickle", "state"])
@cases(lambda _: [f"encoder_{space}" for space in scripts.KINDS])
def test_an_encoder_takes_the_steps_that_it_would_have_taken(release, name, how, expected, files):
    if how == "pickle":
        encoder, optimiser = torch_load(files / "whole.pt")
    else:
        live = scripts.encoder_with_adam(name.removeprefix("encoder_"))
        encoder, optimiser = load_into(live, torch_load(files / "state.pt"))
    inputs, outputs, later = expected["inputs"], expected["outputs"], expected["later outputs"]
    assert_close(scripts.as_arrays(encoder(inputs)), outputs)
    assert_kept(expected["triples"], [optimiser], release)
    scripts.fit(encoder, optimiser, inputs, 3)
    if release == "0.1.0":  # its new columns learn too, and its rescaled ones move at another pace
        assert scripts.loss_of(encoder(inputs)) < scripts.loss_of(torch.as_tensor(outputs))
    else:
        assert_close(scripts.as_arrays(encoder(inputs)), later)


@pytest.mark.parametrize("how", ["pickle", "state"])
@pytest.mark.parametrize("key", networks.ENCODERS)
@cases(lambda _: ["networks"], OLD_RELEASES)
def test_the_encoders_of_make_networks_keep_their_moments(release, key, how, expected):
    stored = torch_load(STORED / release / "networks" / "networks.pt")
    if how == "pickle":
        _, optimiser = stored["pickled"][key]
    else:
        encoder = encoder_for(key, release)
        _, optimiser = load_into((encoder, torch.optim.Adam(encoder.parameters())), stored["states"][key])
    assert_kept(expected["triples"][key], [optimiser], release)


@pytest.fixture
def triple():
    weight, first, second = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))
    return weight, first, second.square()


def test_the_comparison_takes_any_order_split_and_width(triple):
    halves = [tuple(one[:, columns].T for one in triple) for columns in ([5, 3, 4], [2, 0, 1])]
    assert_moments_kept([triple, (torch.zeros(3),) * 3], [(torch.ones(2),) * 3, *halves])


@pytest.mark.parametrize(("scale", "factors"), [(2**-30, ()), (64, ()), (0.2, [0.2]), (8 / 3, [0.2, 1 / 3])])
def test_the_comparison_takes_moments_unscaled_or_scaled_as_a_gradient(triple, scale, factors):
    weight, first, second = triple
    weight[0, 0] = 0
    assert_moments_kept([triple], [(weight * scale, first, second)], factors)
    assert_moments_kept([triple], [(weight * scale, first / scale, second / scale**2)], factors)


@pytest.mark.parametrize("moments", [[1], [2], [1, 2]])
def test_the_comparison_fails_if_two_entries_swap_their_moments(triple, moments):
    swapped = [one.clone() for one in triple]
    for moment in moments:
        swapped[moment][0, [0, 1]] = swapped[moment][0, [1, 0]]
    with pytest.raises(AssertionError, match="2 of 24 old entries are lost"):
        assert_moments_kept([triple], [swapped])


@pytest.mark.parametrize(
    "scales",
    [(3, 1, 1), (-1, 1, 1), (0, 1, 1), (1, 0, 0), (2, 2, 4), (2, 0.5, 1), (2, 0.5, 0.5), (1, 0.5, 0.25)],
)
def test_the_comparison_fails_for_any_other_scale(triple, scales):
    with pytest.raises(AssertionError, match="24 of 24 old entries are lost"):
        assert_moments_kept([triple], [[one * scale for one, scale in zip(triple, scales, strict=True)]])


def test_the_comparison_counts_equal_entries(triple):
    with pytest.raises(AssertionError, match="24 of 48 old entries are lost"):
        assert_moments_kept([triple, triple], [triple])
