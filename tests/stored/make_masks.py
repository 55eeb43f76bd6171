"""Made `0.2.0/masks`, with that release: `python -m tests.stored.make_masks FOLDER`."""

import pickle
import sys
from pathlib import Path

import ray
import torch
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from tests.export.support import shaken, tianshou_actions
from tests.rllib_ext.spaces.support import built
from tests.stored import choosing, masks

(folder := Path(sys.argv[1]).resolve() / "masks").mkdir()
torch.manual_seed(0)
expected = {}

ray.init(address="local", include_dashboard=False)
for name in masks.RUNS:
    with built(masks.rllib_config(name)) as algorithm:
        algorithm.train()
        checkpoint = algorithm.save_to_path(str(folder / name))
    expected[name] = rllib_ext.load_policy(checkpoint).batch(*masks.starts(name))

envs = tianshou_ext.use_spaces(DummyVectorEnv([masks.Grid] * 2), action_mask=True)
algorithm = choosing.tianshou_algorithm(PPO, envs)
shaken(algorithm.policy)
torch.save((algorithm.state_dict(), envs.bridge), folder / "tianshou.pt")
expected["tianshou"] = tianshou_actions(algorithm.policy, envs.bridge, *masks.starts("joint"))
(folder / "expected.pkl").write_bytes(pickle.dumps(expected))
