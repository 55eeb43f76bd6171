"""Writes the frames of some episodes as a video."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges._extras import require_extra
from rl_bridges.export.disk import require_writable, write_durably
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief

_SUFFIXES = (".mp4", ".gif")
_USUAL_FPS = 30


def check_request(file: str | os.PathLike[str], episodes: int, max_steps: int, fps: float | None) -> Path:
    if (path := Path(file).expanduser()).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"file: expected a name that ends in {' or '.join(_SUFFIXES)}, found {str(path)!r}")
    checked_length(episodes, "episodes")
    checked_length(max_steps, "max_steps")
    if fps is not None and not fps > 0:
        raise ValueError(f"fps: expected a positive number, found {fps!r}")
    require_extra("video", "imageio", "imageio_ffmpeg")
    if path.is_dir():
        raise IsADirectoryError(f"file: expected a name for the video, found the folder {path}")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"file: {path} is read-only. Pass another name.")
    require_writable(path.parent)
    return path.absolute()


def require_frames(render_mode: Any) -> None:
    if render_mode != "rgb_array":
        raise ValueError(f'To record an env, make it with render_mode="rgb_array". It has {render_mode!r}.')


def write_video(path: Path, frames: Iterable[Any], fps: float | None, metadata: Any) -> None:
    """An earlier file stays until the new one is whole."""
    fps = fps or (metadata or {}).get("render_fps") or _USUAL_FPS
    checked = map(_checked, frames)
    first = next(checked)  # so that an env that cannot render leaves no folder behind
    path.parent.mkdir(parents=True, exist_ok=True)
    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    with tempfile.TemporaryDirectory(prefix=".video-", dir=path.parent) as scratch:
        draft = Path(scratch, f"draft{path.suffix.lower()}")
        try:
            write(draft, chain([first], checked), fps)
        except OSError as error:
            error.add_note(f"The video was not saved, and {path} is as it was.")
            raise
        draft.replace(path)


def _write_gif(file: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    import imageio.v3 as imageio

    content = imageio.imwrite("<bytes>", list(frames), extension=".gif", duration=1000 / fps, loop=0)
    write_durably(file, content)


def _write_mp4(file: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    import imageio.v2 as imageio
    import imageio_ffmpeg

    count = found = 0
    with imageio.get_writer(file, fps=fps, macro_block_size=1) as writer:
        for frame in frames:
            # Players take only MP4s with even sides.
            writer.append_data(np.pad(frame, ((0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)), "edge"))
            count += 1
    # The writer does not tell whether ffmpeg failed, so the file is read back.
    with suppress(RuntimeError):
        found = imageio_ffmpeg.count_frames_and_secs(str(file))[0]
    if found != count or not _has_whole_boxes(file):
        raise OSError(f"ffmpeg left an incomplete video, with {found} of {count} frames. Is the disk full?")
    with file.open("r+b") as written:
        os.fsync(written.fileno())


def _has_whole_boxes(file: Path) -> bool:
    """An MP4 is a row of boxes that each begin with their size. ffmpeg reads on if the last one is cut."""
    end = 0
    with file.open("rb") as video:
        while len(head := video.read(16)) >= 8 and (size := int.from_bytes(head[:4])):
            end = video.seek(end + max(int.from_bytes(head[8:]) if size == 1 else size, 8))
    return end == file.stat().st_size


def _checked(frame: Any) -> np.ndarray:
    array = np.array(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else brief(frame)
        raise ValueError(f"render(): expected uint8 of shape (height, width, 3), found {found}")
    return array[..., :3]
