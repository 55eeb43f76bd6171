"""Adds weights with their optimisers to a release's folder: `python -m tests.stored.make_networks FOLDER`."""

import sys
from pathlib import Path

import ray
import torch

from tests.rllib_ext.spaces.support import built
from tests.stored import networks

folder = Path(sys.argv[1]).resolve() / "networks"
folder.mkdir()
torch.manual_seed(0)

pickled, states, outputs = {}, {}, {}
for name, (space, _, _) in networks.ENCODERS.items():
    encoder, inputs = networks.encoder(name), networks.observations(space)
    # Small enough that raw numbers saturate nothing, which would hide a wrong scale.
    for parameter in encoder.parameters():
        if parameter.ndim > 1:
            parameter.data *= 0.002 if space == "numbers" else 0.2
    optimiser = torch.optim.Adam(encoder.parameters(), lr=1e-5)
    encoder(inputs).sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    pickled[name], states[name] = (encoder, optimiser), (encoder.state_dict(), optimiser.state_dict())
    outputs[name] = encoder(inputs).detach()

algorithm = networks.tianshou_dqn()
for parameter in algorithm.policy.parameters():
    parameter.data *= 0.1
networks.update(algorithm)
states["tianshou"] = algorithm.state_dict()
outputs["tianshou"] = algorithm.policy.model(networks.observations("grids"))[0].detach()

ray.init(address="local", include_dashboard=False)
for name in (name for name in networks.RUNS if name not in networks.RUNS_OF_FORMAT_1):
    with built(config := networks.RUNS[name]()) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(folder / name))
        inputs = torch.as_tensor(networks.observations(config.env_config["space"]))
        outputs[name] = (
            algorithm.get_module().forward_inference({"obs": inputs})["action_dist_inputs"].detach()
        )

torch.save({"pickled": pickled, "states": states, "outputs": outputs}, folder / "networks.pt")
