"""The weights and optimisers of `make_networks.py` give the same outputs, and train on."""

import copy
import io
from pathlib import Path

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rl_bridges import Codec, SpaceError
from rl_bridges.nn import SpaceEncoder
from rl_bridges.upgrade import load_state
from rllib_ext import load_policy, use_batching
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built
from tests.stored import networks
from tests.stored.contents import MAX_LEN, SIZES
from tests.stored.opening import OLD_RELEASES, torch_load, upgraded, with_the_old_encoder
from tests.stored.test_stored import of_format_1


@pytest.fixture(params=OLD_RELEASES)
def folder(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def stored(folder):
    return torch_load(folder / "networks" / "networks.pt")


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=tolerance)


def saved_again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def encoder_for(name, release):
    """Builds the script's encoder, with the keywords that `load_state` asks for."""
    space, kind, hidden_sizes = networks.ENCODERS[name]
    keywords = {"hidden_sizes": hidden_sizes, "activation": torch.nn.Tanh, "embeddings": release != "0.1.0"}
    if not hidden_sizes:
        keywords = {
            "hidden_sizes": [20],
            "activation": torch.nn.Identity,
            "grids": False,
            "embeddings": False,
        }
    return SpaceEncoder(Codec(networks.SPACES[space], MAX_LEN), kind, **keywords, **SIZES)


@pytest.mark.parametrize("name", networks.ENCODERS)
@pytest.mark.parametrize("how", ["pickle", "states", "states saved again"])
def test_an_encoder_and_its_optimiser(name, how, stored, folder):
    encoder, optimiser = stored["pickled"][name]
    states = stored["states"][name]
    for _ in range({"pickle": 0, "states": 1, "states saved again": 2}[how]):
        encoder = encoder_for(name, folder.name)
        optimiser = torch.optim.Adam(encoder.parameters())
        load_state((encoder, optimiser), states)
        states = saved_again((encoder.state_dict(), optimiser.state_dict()))
    inputs = networks.observations(networks.ENCODERS[name][0])
    assert_close(encoder(inputs), stored["outputs"][name])
    assert_close(saved_again(encoder)(inputs), stored["outputs"][name])
    (0 * encoder(inputs)).sum().backward()
    optimiser.step()  # the moments alone move the weights
    assert not torch.equal(encoder(inputs), stored["outputs"][name])


@pytest.mark.parametrize(
    ("name", "advice"), [("large discrete", "embeddings=False"), ("no mlp", r"hidden_sizes=\[20\]")]
)
@of_format_1
def test_weights_that_do_not_fit_name_the_keyword_and_change_nothing(name, advice, stored):
    encoder = networks.encoder(name)
    before = copy.deepcopy(encoder.state_dict())
    with pytest.raises(SpaceError, match=advice):
        load_state(encoder, stored["states"][name][0])
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


@of_format_1
def test_new_terms_start_at_zero_and_learn(stored):
    encoder, optimiser = stored["pickled"]["lists"]
    inputs = torch.as_tensor(networks.observations("lists"))
    moved = inputs.clone()
    moved[:, -2:] += 10  # `me`, which no item could see

    def items_see_me():
        return not torch.equal(*(encoder.encode(batch).items["foes"] for batch in (inputs, moved)))

    assert not items_see_me()
    encoder(inputs).sum().backward()
    optimiser.step()
    assert items_see_me()


def test_a_tianshou_algorithm_loads_with_its_optimiser_and_target(stored):
    algorithm, inputs = networks.tianshou_dqn(), networks.observations("grids")
    load_state(algorithm, stored["states"]["tianshou"])
    assert_close(algorithm.policy.model(inputs)[0], stored["outputs"]["tianshou"])
    networks.update(algorithm)
    assert not torch.equal(algorithm.policy.model(inputs)[0], stored["outputs"]["tianshou"])
    assert_close(algorithm.model_old(inputs)[0], stored["outputs"]["tianshou"])


KEYWORDS = {
    "tqc": {"encoder": None},
    "mlp_on_one_hots": {"encoder_kwargs": {"embeddings": False}},
    "ignored_layer_norm": {"encoder_kwargs": SIZES | {"layer_norm": False}},
}


def logits(module, name):
    inputs = torch.as_tensor(networks.observations(networks.RUNS[name]().env_config["space"]))
    return module.forward_inference({"obs": inputs})["action_dist_inputs"]


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("folder", "name"),
    [
        (r, n)
        for r in OLD_RELEASES
        for n in networks.RUNS
        if r == "0.1.0" or n not in networks.RUNS_OF_FORMAT_1
    ],
    indirect=["folder"],
)
@pytest.mark.parametrize("how", ["from_checkpoint", "the same script", "with use_batching"])
def test_a_checkpoint_restores_and_trains_on(name, how, stored, folder, tmp_path):
    path = str(folder / "networks" / name)
    if how == "from_checkpoint":
        algorithm = Algorithm.from_checkpoint(str(upgraded(path)))
    else:
        config = with_the_old_encoder(networks.RUNS[name](), **KEYWORDS.get(name, {}))
        algorithm = (use_batching(config) if how == "with use_batching" else config).build_algo()
        algorithm.restore_from_path(path)
    try:
        for module in (algorithm.get_module(), load_policy(path).module):
            assert_close(logits(module, name), stored["outputs"][name])
        assert algorithm.train()["training_iteration"] == 2
        algorithm.save_to_path(str(tmp_path))
        assert_close(logits(load_policy(tmp_path).module, name), logits(algorithm.get_module(), name))
    finally:
        algorithm.stop()


@pytest.mark.usefixtures("local_ray")
@of_format_1
def test_the_mlp_of_tqc_names_its_keyword(folder):
    with built(networks.tqc()) as algorithm, pytest.raises(SpaceError, match="encoder=None"):
        algorithm.restore_from_path(str(folder / "networks" / "tqc"))
