"""Does the work of `rl-bridges upgrade`."""

import pickle
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path

from rl_bridges._extras import require_extra
from rl_bridges.export.disk import require_writable, write_durably
from rl_bridges.export.files import DESCRIPTION
from rl_bridges.upgrade.exports import upgrade_export
from rl_bridges.upgrade.pickles import Upgrade


def upgrade(old: str | Path, new: str | Path) -> list[str]:
    """Writes `old` in today's format to `new`, whole or not at all, and returns advice for the user."""
    old, new = Path(old).expanduser(), Path(new).expanduser()
    if not old.exists():
        raise FileNotFoundError(f"OLD: {old} does not exist")
    is_empty = old.is_dir() and new.is_dir() and not any(new.iterdir())
    if new.resolve().is_relative_to(old.resolve()) or (new.exists() and not is_empty):
        expected = f"a new or empty folder outside {old}" if old.is_dir() else "a new file"
        raise FileExistsError(f"NEW: expected {expected}, found {new}")
    require_writable(new.parent)
    with tempfile.TemporaryDirectory(
        dir=next(one for one in new.absolute().parents if one.exists())
    ) as scratch:
        try:
            advice = _write(old, draft := Path(scratch) / "draft")
        except ImportError as error:
            raise ValueError(
                f"{old} needs code that is not here: {error}. Upgrade it where that can be imported."
            ) from error
        new.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(new)
    return advice


def _write(old: Path, new: Path) -> list[str]:
    if (old / DESCRIPTION).is_file():
        return upgrade_export(old, new)
    if (old / "class_and_ctor_args.pkl").is_file():
        require_extra("rllib", "ray", "torch")
        return import_module("rl_bridges.upgrade.checkpoints").upgrade_checkpoint(old, new)
    if _is_from_torch(old):
        require_extra("torch", "torch")
        return import_module("rl_bridges.upgrade.torch_files").upgrade_torch_file(old, new)
    if old.is_dir() or not (data := old.read_bytes()).startswith(pickle.PROTO):
        raise ValueError(f"{old} is no checkpoint, export, pickle or torch.save file of release 0.1 or 0.2.")
    reader = Upgrade(keeps_missing=True)
    try:
        write_durably(new, reader.dumps(reader.loads(data)))
    except (EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{old} is damaged, or was cut short: {error}") from error
    return []


def _is_from_torch(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())
