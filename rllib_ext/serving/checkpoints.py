"""Opens a checkpoint of any release."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_bridges.upgrade.checkpoints import in_current_format
from rllib_ext._upstream.checkpoint import SavedAlgorithm


@contextmanager
def opened(checkpoint: Any) -> Iterator[SavedAlgorithm]:
    with in_current_format(_folder_of(checkpoint), only_for_serving=True) as folder:
        yield SavedAlgorithm(folder)


def _folder_of(checkpoint: Any) -> Path:
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)  # what `algorithm.save()` returns
    if hasattr(checkpoint, "to_directory"):
        checkpoint = checkpoint.path if os.path.isdir(checkpoint.path) else checkpoint.to_directory()
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"expected a checkpoint or its path, found {type(checkpoint).__name__}")
    return Path(checkpoint).resolve()
