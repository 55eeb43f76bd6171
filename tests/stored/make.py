"""Writes what users store into a new folder, named for the release: `python -m tests.stored.make FOLDER`."""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import ray
import torch
from tianshou.data import Batch

from rl_bridges import Codec, register_space
from rllib_ext import load_policy, use_spaces
from tests.rllib_ext.spaces.support import built, small
from tests.stored.contents import MAX_LEN, SIZES, Lamp, World, decode_lamp, encode_lamp, lamp_space
from tianshou_ext import PrioritizedVectorReplayBuffer, SpaceNet, VectorReplayBuffer

folder = Path(sys.argv[1]).resolve()
folder.mkdir()
register_space(Lamp, space=lamp_space, encode=encode_lamp, decode=decode_lamp)
observations = [World().reset(seed=seed)[0] for seed in range(5)]

codec = Codec(World().observation_space, MAX_LEN)
(folder / "codec.pkl").write_bytes(pickle.dumps(codec))

net = SpaceNet(codec, "attention", hidden_sizes=[4], **SIZES)
torch.save(net.state_dict(), folder / "weights.pt")
torch.save(net, folder / "net.pt")

buffers = {
    "buffer": VectorReplayBuffer(16, 2),
    "prioritized": PrioritizedVectorReplayBuffer(16, 2, alpha=1, beta=1),
}
for name, buffer in buffers.items():
    for step, observation in enumerate(observations):
        padded, flags = codec.pad_batch([observation]), {"terminated": [step == 2], "truncated": [False]}
        buffer.add(Batch(obs=padded, obs_next=padded, act=[step], rew=[step / 2], **flags), buffer_ids=[1])
    (folder / f"{name}.pkl").write_bytes(pickle.dumps(buffer))
buffers["buffer"].save_hdf5(str(folder / "buffer.h5"))

ray.init(address="local", include_dashboard=False)
config = use_spaces(small(env=World), max_len=MAX_LEN, action_max_len=2, normalize=True, encoder_kwargs=SIZES)
for seed in itertools.count():
    with built(config.training(lr=0.01).debugging(seed=seed)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(folder / "checkpoint"))
    policy = load_policy(folder / "checkpoint")
    if any(len(policy(observation)) for observation in observations):  # empty lists would prove little
        break

expected = {
    "observations": observations,
    "flat": codec.flatten_batch(observations),
    "features": net(codec.pad_batch(observations))[0].detach().numpy(),
    "actions": [np.array(policy(observation)) for observation in observations],
}
(folder / "expected.pkl").write_bytes(pickle.dumps(expected))
