import tempfile

import numpy as np
import torch
from tianshou.data import Batch

from tests.spaces.catalogue import sample
from tianshou_ext import load_policy, save_checkpoint

SMALL = {"width": 8, "hidden_sizes": [16], "image_features": 8, "graph_rounds": 1}


def samples(space, count, seed=0):
    return [sample(space, np.random.default_rng(seed + i)) for i in range(count)]


def shaken(module, scale=0.3):
    """So that every weight counts, also those that begin as zeros."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            weight += scale * torch.randn(weight.shape, generator=generator) / max(weight.shape[-1], 1) ** 0.5
    return module


def tianshou_actions(policy, bridge, observations, infos=None):
    policy.deterministic_eval = True
    with torch.no_grad():
        act = policy.eval()(Batch(obs=bridge.observe(observations, infos=infos), info={})).act
    return bridge.act(policy.map_action(act))


def served(algorithm, **keywords):
    with tempfile.TemporaryDirectory() as folder:
        return load_policy(save_checkpoint(algorithm, folder), **keywords)
