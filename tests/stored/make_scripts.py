"""Adds what `scripts.py` saves to a release's folder. Run it in the root of that release's source:

    PYTHONPATH=. python -m examples.local_ray tests.stored.make_scripts FOLDER

The files repeat each other so much that they go into one archive. It has a folder for each case, whose
`expected.pkl` holds only plain values and arrays.
"""

import pickle
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np
import ray
import torch

import rl_bridges
from rllib_ext import load_policy
from tests.stored.archives import pack
from tests.stored.moments import triples_of

release = Path(sys.argv[1]).resolve()
(folder := release / "scripts").mkdir()
unpacked = tempfile.TemporaryDirectory()
assert Path(rl_bridges.__file__).resolve().is_relative_to(Path.cwd())


def scripts_as(name):
    """Pickled code holds the name of its file, so that is relative."""
    module = ModuleType(name)
    module.__file__ = "tests/stored/scripts.py"
    exec(compile(Path(module.__file__).read_text(), module.__file__, "exec"), vars(module))
    return module


@contextmanager
def case(name):
    """Gives a folder to save into, and a dict for what is expected of it."""
    torch.manual_seed(0)
    np.random.seed(0)
    (files := Path(unpacked.name, name)).mkdir()
    yield files, (expected := {})
    (files / "expected.pkl").write_bytes(pickle.dumps(expected))


def trained(optimisers):
    triples = triples_of(optimisers)
    assert all(any(triple[moment].any() for triple in triples) for moment in (1, 2))
    return triples


scripts = sys.modules["tests.stored.scripts"] = scripts_as("tests.stored.scripts")
in_main = scripts_as("__main__")

if (release / "networks").exists():
    with case("networks") as (_, expected):
        stored = torch.load(release / "networks" / "networks.pt", weights_only=False)["pickled"]
        expected["triples"] = {name: trained([optimiser]) for name, (_, optimiser) in stored.items()}

for space in scripts.KINDS:
    with case(f"encoder_{space}") as (files, expected):
        (encoder, optimiser), inputs = scripts.encoder_with_adam(space), scripts.flat_observations(space)
        scripts.fit(encoder, optimiser, inputs, 2)
        torch.save((encoder.state_dict(), optimiser.state_dict()), files / "state.pt")
        torch.save((encoder, optimiser), files / "whole.pt")
        expected.update(
            inputs=inputs, outputs=scripts.as_arrays(encoder(inputs)), triples=trained([optimiser])
        )
        scripts.fit(encoder, optimiser, inputs, 3)
        expected["later outputs"] = scripts.as_arrays(encoder(inputs))

for name, (build, cls, space, *others) in scripts.tianshou_runs_of(release.name).items():
    with case(name) as (files, expected):
        (algorithm, envs), inputs = build(cls, space, *others), scripts.flat_observations(space)
        for _ in range(2):
            scripts.update(algorithm, envs)
        torch.save(algorithm.state_dict(), files / "state.pt")
        torch.save(algorithm, files / "whole.pt")
        expected.update(inputs=inputs, outputs=scripts.tianshou_outputs(algorithm, inputs))
        expected["triples"] = trained(scripts.tianshou_optimisers(algorithm))

envs = {"lambda": scripts.Sampled({"space": "lists"}), "main": scripts.Arena(), "registered": scripts.Panel()}
envs |= {"pointer": scripts.Tour(), "multi_agent": scripts.Hunt(), "registered_in_main": scripts.Panel()}
ray.init(address="local", num_cpus=1, include_dashboard=False)
for name in scripts.runs_of(release.name):
    with case(name) as (files, expected):
        config = (in_main if name in scripts.RUNS_IN_MAIN else scripts).RUNS[name]()
        algorithm = config.build_algo()
        algorithm.train()
        checkpoint = algorithm.save_to_path(str(files / "checkpoint"))
        expected.update(python=sys.version_info[:2], modules={})
        expected["triples"] = trained(scripts.rllib_optimisers(algorithm))
        raw = scripts.raw_observations(envs.get(name) or scripts.Sampled(config.env_config))
        for module_id, module in scripts.learner_of(algorithm).module.items():
            observations = [one[module_id] for one in raw] if config.is_multi_agent else raw
            found = scripts.served(load_policy(checkpoint, module_id), observations)
            values = scripts.rllib_values(module, found["inputs"])
            expected["modules"][module_id] = {"observations": observations, "values": values, **found}
        algorithm.stop()

# An editable install of another release may supply a module that this one lacks.
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("rl_bridges", "rllib_ext", "tianshou_ext") and "__file__" in vars(module):
        assert Path(module.__file__).resolve().is_relative_to(Path.cwd()), name

with unpacked:
    pack(Path(unpacked.name), folder / "cases.tar.xz")
