"""Saves an algorithm into one file, from which it can be served or trained on."""

import copy
import io
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from rl_bridges.export.disk import replacing_file
from rl_bridges.spaces.formats import FORMAT, require_format
from tianshou_ext.learner.training_state import set_state_outside_the_dict, state_outside_the_dict
from tianshou_ext.serving.bridges import source_for
from tianshou_ext.serving.decisions import serving_parts
from tianshou_ext.serving.policy import NetworksPolicy

_FILE, _POLICIES, _STATE, _BUFFER = "checkpoint.zip", "policies.pt", "state.pt", "buffer.pkl"


def save_checkpoint(
    algorithm: Any, folder: str | os.PathLike[str], *, buffer: Any = None, envs: Any = None
) -> Path:
    """Saves all that an algorithm has learnt, and returns the folder.

    Args:
        algorithm: One of Tianshou's.
        folder: Where checkpoint.zip goes. It replaces an earlier one in one step.
        buffer: A replay buffer to save too.
        envs: The training envs, if those are not in `use_spaces`.
    """
    if not hasattr(algorithm, "policy"):
        raise TypeError(f"expected an algorithm of Tianshou's, found {type(algorithm).__name__}")
    policies = {
        name: {"source": source_for(own.policy, envs if name is None else None), "parts": serving_parts(own)}
        for name, own in _by_group(algorithm).items()
    }
    file = Path(folder).expanduser() / _FILE
    if os.path.lexists(file) and not _is_ours(file):
        raise FileExistsError(
            f"{file} is no checkpoint, and saving would overwrite it. Choose another folder."
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(file) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in (
            (_POLICIES, {"format": FORMAT, "policies": policies, "progress": _progress(algorithm)}),
            (_STATE, algorithm.state_dict()),
        ):
            torch.save(content, data := io.BytesIO(), pickle_module=cloudpickle)
            archive.writestr(name, data.getvalue())
        if buffer is not None:
            with archive.open(_BUFFER, "w", force_zip64=True) as member:
                pickle.dump(buffer, member)
    return file.parent


def load_checkpoint(algorithm: Any, folder: str | os.PathLike[str]) -> Any:
    """Restores an algorithm with its optimisers and statistics, and returns the saved buffer or None.

    Args:
        algorithm: One that was built like the saved one.
        folder: What `save_checkpoint` wrote. Opening it runs the code in its pickles.
    """
    with _opened(folder) as archive:
        progress = _read(archive, _POLICIES).get("progress", {})
        buffer = pickle.loads(archive.read(_BUFFER)) if _BUFFER in archive.namelist() else None
        state = _read(archive, _STATE)
    before = copy.deepcopy((algorithm.state_dict(), _progress(algorithm)))
    try:
        _restore(algorithm, state, progress)
    except BaseException:
        _restore(algorithm, *before)
        raise
    return buffer


def load_policy(
    folder: str | os.PathLike[str],
    group: str | None = None,
    *,
    explore: bool = False,
    seed: int | None = None,
) -> NetworksPolicy:
    """Gives a function from a raw observation to the env's action. It needs no env.

    Args:
        folder: What `save_checkpoint` wrote. Opening it runs the code in its pickles.
        group: Whose policy, if a game has several.
        explore: Act as training did when it was saved, and not greedily.
        seed: That of the samples. With None, they come from torch's own generator.
    """
    with _opened(folder) as archive:
        policies = _read(archive, _POLICIES)["policies"]
    if None not in policies and group not in policies:
        raise ValueError(f"Pass group, one of {list(policies)}")
    if None in policies and group is not None:
        raise ValueError("This checkpoint has one policy. Leave out group.")
    return NetworksPolicy(**policies[group], explore=explore, seed=seed)


def _by_group(algorithm: Any) -> dict[str | None, Any]:
    return getattr(algorithm, "groups", {None: algorithm})


def _progress(algorithm: Any) -> dict[str | None, Any]:
    return {name: state_outside_the_dict(own) for name, own in _by_group(algorithm).items()}


def _restore(algorithm: Any, state: Any, progress: dict[str | None, Any]) -> None:
    algorithm.load_state_dict(state)
    for name, saved in progress.items():
        set_state_outside_the_dict(_by_group(algorithm)[name], saved)


@contextmanager
def _opened(folder: str | os.PathLike[str]) -> Iterator[zipfile.ZipFile]:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"expected the folder that save_checkpoint wrote, found {type(folder).__name__}")
    if not (file := Path(folder).expanduser() / _FILE).is_file():
        raise FileNotFoundError(f"{folder} is no folder from save_checkpoint: it has no {_FILE}.")
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except zipfile.BadZipFile as error:
        raise ValueError(f"{file} is damaged: {error}. Copy it again.") from None


def _read(archive: zipfile.ZipFile, name: str) -> Any:
    content = torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=False)
    if name == _POLICIES:
        require_format(content, "checkpoint")
    return content


def _is_ours(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return _POLICIES in archive.namelist()
