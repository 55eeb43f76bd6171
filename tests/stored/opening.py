"""Takes the upgrade steps that the changelog gives for old files."""

import functools
import pickle
import tempfile
from pathlib import Path

import torch

from rl_bridges.upgrade.command import upgrade
from rllib_ext import use_spaces
from rllib_ext.env.vector import hook_of

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
OLD_RELEASES = RELEASES[:2]
"""Those of an older format than today's."""
_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def upgraded(path):
    """The name of a folder above it tells the release."""
    if set(Path(path).parts) & set(RELEASES) - set(OLD_RELEASES):
        return path
    new = Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / Path(path).name
    upgrade(path, new)
    return new


def load(path):
    return pickle.loads(upgraded(path).read_bytes())


def torch_load(path):
    return torch.load(upgraded(path), weights_only=False)


def with_the_old_encoder(config, release=OLD_RELEASES[-1], **keywords):
    hook = hook_of(config) if release in OLD_RELEASES else None
    if hook and not hook.requested.is_implied and hook.requested.encoder == "ordered":
        keywords = {"encoder": "set"} | keywords
    return use_spaces(config, **keywords) if keywords else config
