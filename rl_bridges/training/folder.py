"""Keeps a run's folder whole, wherever its process is killed."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rl_bridges.export.disk import replacing_file, require_writable
from rl_bridges.spaces.formats import FORMAT, refuse_newer

SETTINGS, PROGRESS, _LOCK = "settings.json", "progress.json", ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.checkpoint, self.best = self.path / "checkpoint", self.path / "best"
        self.policy, self.logs, self.curve = self.path / "policy", self.path / "logs", self.path / "curve.png"

    def require_unused(self) -> None:
        require_writable(self.path)
        if (self.path / SETTINGS).exists():
            raise FileExistsError(
                f"{self.path} holds another run. Go on with it with --resume, or choose another --out."
            )
        if self.path.exists() and {one.name for one in self.path.iterdir()} - {_LOCK, f".{SETTINGS}.new"}:
            raise FileExistsError(f"{self.path} is not empty. Choose a new or an empty folder for --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"Another process is training in {self.path}.") from None
        with lock:
            yield

    def read_settings(self) -> dict[str, Any]:
        if not (self.path / SETTINGS).is_file():
            raise FileNotFoundError(f"{self.path} holds no run to resume: it has no {SETTINGS}.")
        return _read(self.path / SETTINGS)

    def write_settings(self, settings: dict[str, Any]) -> None:
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in settings.items())
        with replacing_file(self.path / SETTINGS) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def progress_in(self, folder: Path) -> dict[str, Any] | None:
        """Gives that of `checkpoint` or `best`, if it has been saved."""
        _settle(folder)
        if not folder.exists():
            return None
        refuse_newer((progress := _read(folder / PROGRESS)).pop("format"), "run")
        return progress

    def write_progress(self, progress: dict[str, Any]) -> None:
        """Adds an evaluation to the checkpoint, which was saved before it."""
        with replacing_file(self.checkpoint / PROGRESS) as file:
            file.write(_as_json(progress))

    @contextmanager
    def replacing(self, folder: Path, progress: dict[str, Any]) -> Iterator[Path]:
        """Gives an empty folder, which then takes the place of `folder` together with the `progress`."""
        _settle(folder)
        (draft := _beside(folder, "new")).mkdir()
        try:
            yield draft
            (draft / PROGRESS).write_bytes(_as_json(progress))
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                folder.rename(_beside(folder, "old"))
            draft.rename(folder)
        finally:
            _settle(folder)


def _as_json(progress: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **progress}).encode()


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def _settle(folder: Path) -> None:
    """Undoes a replacement that was cut short, and removes what any has left."""
    if _beside(folder, "old").exists() and not folder.exists():
        _beside(folder, "old").rename(folder)
    for suffix in "old", "new":
        if _beside(folder, suffix).exists():
            shutil.rmtree(_beside(folder, suffix))


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: expected an object in braces, found {type(content).__name__}")
    return content
