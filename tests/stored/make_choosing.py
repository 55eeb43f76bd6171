"""Adds masks, replay and exports to a release's folder: `python -m tests.stored.make_choosing FOLDER`."""

import pickle
import sys
from pathlib import Path

import ray
import torch

import rllib_ext
import tianshou_ext
from tests.export.support import shaken, tianshou_actions
from tests.masked import situations
from tests.rllib_ext.spaces.support import built
from tests.stored import choosing
from tests.stored.test_choosing import replayed, update

release = Path(sys.argv[1]).resolve()
(folder := release / "choosing").mkdir()
(exports := release / "exports").mkdir()
torch.manual_seed(0)
expected = {}

ray.init(address="local", include_dashboard=False)
for name, (case, source) in choosing.RLLIB.items():
    with built(choosing.rllib_config(name)) as algorithm:
        algorithm.train()
        checkpoint = algorithm.save_to_path(str(folder / name))
        if buffer := getattr(algorithm, "local_replay_buffer", None):
            (folder / "replay.pkl").write_bytes(pickle.dumps((buffer.get_state(), replayed(buffer))))
    observations, infos, _ = situations(case, 8, source)
    expected[name] = observations, infos, rllib_ext.load_policy(checkpoint).batch(observations, infos)
    rllib_ext.export_policy(checkpoint, exports / name)

for cls, (case, source) in choosing.TIANSHOU.items():
    name, envs = f"tianshou_{cls.__name__.lower()}", choosing.tianshou_envs(cls)
    algorithm = choosing.tianshou_algorithm(cls, envs)
    shaken(algorithm.policy)
    update(algorithm, envs)
    torch.save((algorithm, algorithm.state_dict(), envs.bridge), folder / f"{name}.pt")
    tianshou_ext.export_policy(algorithm, exports / name)
    observations, infos, _ = situations(case, 8, source)
    expected[name] = observations, infos, tianshou_actions(algorithm.policy, envs.bridge, observations, infos)

# Of `make.py`: every kind of variable-length part, and a space of the user's own class.
rllib_ext.export_policy(release / "checkpoint", exports / "world")
world = pickle.loads((release / "expected.pkl").read_bytes())["observations"]
expected["world"] = world, None, rllib_ext.load_policy(release / "checkpoint").batch(world)
(exports / "expected.pkl").write_bytes(pickle.dumps(expected))
