"""Writes the frames of some episodes as a video."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges._extras import require_extra
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief

_SUFFIXES = (".mp4", ".gif")
_USUAL_FPS = 30


def check_request(file: str | os.PathLike[str], episodes: int, max_steps: int, fps: float | None) -> Path:
    if (path := Path(file)).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"file: expected a name that ends in {' or '.join(_SUFFIXES)}, found {str(path)!r}")
    checked_length(episodes, "episodes")
    checked_length(max_steps, "max_steps")
    if fps is not None and not fps > 0:
        raise ValueError(f"fps: expected a positive number, found {fps!r}")
    require_extra("video", "imageio", "imageio_ffmpeg")
    return path


def require_frames(render_mode: Any) -> None:
    if render_mode != "rgb_array":
        raise ValueError(f'To record an env, make it with render_mode="rgb_array". It has {render_mode!r}.')


def write_video(path: Path, frames: Iterable[Any], fps: float | None, metadata: Any) -> None:
    """An earlier file stays until the new one is whole."""
    import imageio.v2 as imageio

    fps = fps or (metadata or {}).get("render_fps") or _USUAL_FPS
    checked = map(_checked, frames)
    first = next(checked)  # so that an env that cannot render leaves no folder behind
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.stem}.new{path.suffix.lower()}")
    is_gif = draft.suffix == ".gif"
    options: Any = {"duration": 1000 / fps, "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 1}
    try:
        with imageio.get_writer(draft, **options) as writer:
            for frame in chain([first], checked):
                # Players take only MP4s with even sides.
                margins = (0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)
                writer.append_data(frame if is_gif else np.pad(frame, margins, "edge"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checked(frame: Any) -> np.ndarray:
    array = np.array(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else brief(frame)
        raise ValueError(f"render(): expected uint8 of shape (height, width, 3), found {found}")
    return array[..., :3]
