"""Made `0.2.0/pairs`, with that release: `python -m tests.stored.make_pairs FOLDER`."""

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
from tests.rllib_ext.spaces.support import built, small
from tests.stored import pairs

(folder := Path(sys.argv[1]).resolve() / "pairs").mkdir()
torch.manual_seed(0)

ray.init(address="local", include_dashboard=False)
with built(
    rllib_ext.use_spaces(small(env=pairs.Shop), **pairs.KEYWORDS, encoder_kwargs=pairs.SIZES)
) as algorithm:
    algorithm.train()
    expected = {
        "rllib": rllib_ext.load_policy(algorithm.save_to_path(str(folder / "rllib"))).batch(pairs.starts())
    }

with built(
    rllib_ext.use_spaces(small(env=pairs.Lots), **pairs.OF_LOTS, encoder_kwargs=pairs.SIZES)
) as algorithm:
    algorithm.train()
    policy = rllib_ext.load_policy(algorithm.save_to_path(str(folder / "lots")))
    (folder / "expected_lots.pkl").write_bytes(pickle.dumps(policy.batch(pairs.starts(pairs.Lots))))

envs = tianshou_ext.use_spaces(DummyVectorEnv([pairs.Shop] * 2), **pairs.KEYWORDS)
algorithm = shaken(tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=pairs.SIZES), 1)
torch.save(algorithm.state_dict(), folder / "state.pt")
torch.save(algorithm, folder / "algorithm.pt")
expected["tianshou"] = tianshou_actions(algorithm.policy, envs.bridge, pairs.starts())
(folder / "expected.pkl").write_bytes(pickle.dumps(expected))
