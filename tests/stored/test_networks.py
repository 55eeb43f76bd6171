"""The weights and optimisers of `make_networks.py` give the same outputs, and train on."""

import copy
import io

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rl_bridges import SpaceError
from rl_bridges.nn import stepping
from rllib_ext import load_policy, use_batching
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built
from tests.stored import networks
from tests.stored.test_stored import RELEASES, folder, of_format_1  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:With empty hidden_sizes", "ignore:The encoder for this space")


@pytest.fixture
def stored(folder):  # noqa: F811
    return torch.load(folder / "networks" / "networks.pt", weights_only=False)


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=tolerance)


def saved_again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", networks.ENCODERS)
@pytest.mark.parametrize("how", ["pickle", "states", "states saved again"])
@pytest.mark.parametrize("step", ["torch's", "ours"])
def test_an_encoder_and_its_optimiser(name, how, step, stored):
    encoder, optimiser = stored["pickled"][name]
    states = stored["states"][name]
    for _ in range({"pickle": 0, "states": 1, "states saved again": 2}[how]):
        encoder = networks.encoder(name)
        optimiser = torch.optim.Adam(encoder.parameters())
        optimiser.load_state_dict(copy.deepcopy(states[1]))
        encoder.load_state_dict(states[0])
        states = saved_again((encoder.state_dict(), optimiser.state_dict()))
    inputs = networks.observations(networks.ENCODERS[name][0])
    assert_close(encoder(inputs), stored["outputs"][name])
    assert_close(saved_again(encoder)(inputs), stored["outputs"][name])

    moments = [float(optimiser.state[parameter]["exp_avg"].sum()) for parameter in encoder.parameters()]
    (0 * encoder(inputs)).sum().backward()
    optimiser.step() if step == "torch's" else stepping.step(optimiser)
    kept = [float(optimiser.state[parameter]["exp_avg"].sum()) for parameter in encoder.parameters()]
    assert kept == pytest.approx([0.9 * moment for moment in moments], rel=1e-3, abs=1e-4)
    assert not torch.equal(encoder(inputs), stored["outputs"][name])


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


@of_format_1
def test_an_encoder_moves_between_one_hots_and_embeddings(stored):
    encoder, inputs = networks.encoder("large discrete"), networks.observations("large discrete")
    own, expected = copy.deepcopy(encoder.state_dict()), encoder(inputs)
    with pytest.raises(RuntimeError, match="size mismatch"):
        encoder.load_state_dict(own | {"mlp.0.weight": torch.zeros(2, 7)})
    assert_close(encoder(inputs), expected)
    encoder.load_state_dict(stored["states"]["large discrete"][0])
    encoder.load_state_dict(own)
    assert_close(encoder(inputs), expected)


def test_a_tianshou_algorithm_loads_with_its_optimiser_and_target(stored):
    algorithm, inputs = networks.tianshou_dqn(), networks.observations("grids")
    algorithm.load_state_dict(stored["states"]["tianshou"])
    assert_close(algorithm.policy.model(inputs)[0], stored["outputs"]["tianshou"])
    networks.update(algorithm)
    assert not torch.equal(algorithm.policy.model(inputs)[0], stored["outputs"]["tianshou"])
    assert_close(algorithm.model_old(inputs)[0], stored["outputs"]["tianshou"])


def logits(module, name):
    inputs = torch.as_tensor(networks.observations(networks.RUNS[name]().env_config["space"]))
    return module.forward_inference({"obs": inputs})["action_dist_inputs"]


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("folder", "name"),
    [(r, n) for r in RELEASES for n in networks.RUNS if r == "0.1.0" or n not in networks.RUNS_OF_FORMAT_1],
    indirect=["folder"],
)
@pytest.mark.parametrize("how", ["from_checkpoint", "the same script", "with use_batching"])
def test_a_checkpoint_restores_and_trains_on(name, how, stored, folder, tmp_path):  # noqa: F811
    path = str(folder / "networks" / name)
    if how == "from_checkpoint":
        algorithm = Algorithm.from_checkpoint(path)
    else:
        config = networks.tqc(encoder=None) if name == "tqc" else networks.RUNS[name]()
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
def test_the_mlp_of_tqc_names_its_keyword(folder):  # noqa: F811
    with built(networks.tqc()) as algorithm, pytest.raises(SpaceError, match="encoder=None"):
        algorithm.restore_from_path(str(folder / "networks" / "tqc"))
