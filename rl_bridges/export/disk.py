"""Checks a destination before slow work, and writes files that survive a power cut."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def require_writable(folder: Path) -> None:
    """Raises an OSError unless `folder` takes files, or can be made. Nothing is left behind."""
    nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.lexists(one))
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot write into {folder}: expected a folder at {nearest}, found a file.")
    try:
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(b"0")
    except OSError as error:
        raise OSError(error.errno, f"Cannot write into {folder}: {error.strerror}") from None


def write_durably(path: Path, content: bytes) -> None:
    """Returns once the disk has the content. Some file systems report that they are full only then."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """Gives a draft, which takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
