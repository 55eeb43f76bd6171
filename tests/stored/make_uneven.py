"""Made `0.2.0/uneven`, with that release: `python -m tests.stored.make_uneven FOLDER`."""

import pickle
import sys
from pathlib import Path

import ray
import torch
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from tests.export.support import shaken, tianshou_actions
from tests.rllib_ext.spaces.support import built
from tests.stored import uneven

(folder := Path(sys.argv[1]).resolve() / "uneven").mkdir()
torch.manual_seed(0)

ray.init(address="local", include_dashboard=False)
with built(uneven.rllib_config()) as algorithm:
    algorithm.train()
    checkpoint = algorithm.save_to_path(str(folder / "rllib"))
    (optimiser,) = algorithm.learner_group._learner._named_optimizers.values()
    moments = [state["exp_avg"].numpy() for state in optimiser.state.values() if len(state["exp_avg"]) == 800]
expected = {"rllib": (rllib_ext.load_policy(checkpoint).batch(uneven.starts()), moments)}

envs = tianshou_ext.use_spaces(DummyVectorEnv([uneven.Dials] * 2), action_mask=True)
algorithm = shaken(tianshou_ext.make_algorithm(PPO, envs, encoder=None, encoder_kwargs={"hidden_sizes": [4]}))
collector = tianshou_ext.BatchedCollector(algorithm, envs, tianshou_ext.VectorReplayBuffer(16, 2))
with policy_within_training_step(algorithm.policy):
    collector.collect(n_step=16, reset_before_collect=True)
    algorithm.update(collector.buffer, 16, 1)
torch.save(algorithm.state_dict(), folder / "state.pt")
torch.save(algorithm, folder / "algorithm.pt")
states = algorithm.optim._optim.state.values()
moments = [state["exp_avg"].numpy() for state in states if len(state["exp_avg"]) == 800]
expected["tianshou"] = tianshou_actions(algorithm.policy, envs.bridge, uneven.starts()), moments
(folder / "expected.pkl").write_bytes(pickle.dumps(expected))
