"""Made `0.2.0/unmeasured`, with that release: `python -m tests.stored.make_unmeasured FOLDER`."""

import pickle
import sys
from pathlib import Path

import ray
import torch

import rllib_ext
from tests.rllib_ext.spaces.support import built, small
from tests.stored import scripts, unmeasured

(folder := Path(sys.argv[1]).resolve() / "unmeasured").mkdir()
torch.manual_seed(0)

ray.init(address="local", include_dashboard=False)
with built(rllib_ext.use_spaces(small(env=unmeasured.Market), **unmeasured.KEYWORDS)) as algorithm:
    algorithm.train()
    policy = rllib_ext.load_policy(algorithm.save_to_path(str(folder / "rllib")))
(folder / "expected.pkl").write_bytes(pickle.dumps(scripts.served(policy, unmeasured.starts())))
