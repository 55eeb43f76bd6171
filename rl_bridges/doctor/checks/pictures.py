"""Draws image faults without an imaging library."""

import struct
import zlib
from typing import Any

import numpy as np

from rl_bridges.doctor.sandbox.snapshots import unequal

_SMALLEST_SIDE = 5
_MOST_CHANNELS = 4
_SHOWN_HEIGHT = 192
_GAP = 4


def side_by_side(expected: Any, found: Any) -> bytes | None:
    """Returns a PNG of both frames, or None if the values are not images."""
    if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
        return None
    if expected.shape != found.shape or expected.dtype.kind not in "biuf" or found.dtype.kind not in "biuf":
        return None
    frames = _first_differing_frames(expected, found)
    if frames is None:
        return None
    zoom = max(1, _SHOWN_HEIGHT // max(frames.shape[1:3]))
    left, right = _as_bytes(frames).repeat(zoom, axis=1).repeat(zoom, axis=2)
    gap = np.full((len(left), _GAP, 3), 255, np.uint8)
    return _png(np.concatenate([left, gap, right], axis=1))


def _first_differing_frames(expected: np.ndarray, found: np.ndarray) -> np.ndarray | None:
    """Takes both frames out of any batch or stack, as one array of shape (2, height, width, 3)."""
    if expected.ndim < 2 or not expected.size:
        return None
    pair = np.stack([expected, found])
    if pair.ndim == 3:
        pair = pair[..., None]
    elif pair.shape[-1] > _MOST_CHANNELS:
        pair = np.moveaxis(pair, -3, -1)
    height, width, channels = pair.shape[-3:]
    # A table of floats is not a picture unless it is large.
    if min(height, width) < (_SMALLEST_SIDE if pair.dtype == np.uint8 else 16):
        return None
    pair = pair.reshape(2, -1, height, width, channels)
    differs = unequal(pair[0], pair[1])
    index = int(differs.any(axis=(1, 2, 3)).argmax())
    if channels == 3:
        return pair[:, index]
    channel = int(differs[index].any(axis=(0, 1)).argmax())
    return pair[:, index, :, :, channel, None].repeat(3, axis=-1)


def _as_bytes(frames: np.ndarray) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    values = np.nan_to_num(frames.astype(np.float64), posinf=0, neginf=0)
    return ((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)


def _png(picture: np.ndarray) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = picture.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    rows = b"".join(b"\0" + row.tobytes() for row in picture)  # each row names its filter: none
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
