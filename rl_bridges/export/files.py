"""Writes and reads an export's files, so that a folder always holds one whole export.

All are first written as drafts. Renaming the description is the one step that replaces the earlier
export: until a model is renamed too, a reader finds it in its draft.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_bridges.export.disk import require_writable, write_durably
from rl_bridges.export.value_json import LARGEST_EXACT, Json

FORMAT, VERSION = "rl-bridges policy", 2
DESCRIPTION, MODEL, SCORING_MODEL = "policy.json", "policy.onnx", "scores.onnx"
_MODELS = MODEL, SCORING_MODEL
_CHECKSUM = "checksum"


def check_destination(folder: str | os.PathLike[str]) -> Path:
    """Refuses a folder that cannot be written, or in which an export would replace the user's own file."""
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. A policy is exported into a folder.")
    earlier = _earlier_files(path)
    is_ours = {DESCRIPTION: bool(earlier)} | {
        name: _model_in(path, name, earlier) is not None for name in _MODELS
    }
    for name in (name for name, ours in is_ours.items() if not ours and os.path.lexists(path / name)):
        raise FileExistsError(
            f"{path / name} is not part of an earlier export, and exporting would overwrite it. "
            "Move it, or export into another folder."
        )
    require_writable(path)
    return path


def store(folder: Path, description: Json, models: dict[str, bytes]) -> None:
    folder = check_destination(folder)
    digests = {name: digest_of(model) for name, model in models.items()}
    whole = {"format": FORMAT, "version": VERSION, **description, "sha256": digests}
    text = f"{_readable(whole | {_CHECKSUM: _checksum(whole)})}\n".encode(errors="backslashreplace")
    folder.mkdir(parents=True, exist_ok=True)
    _settle(folder)
    earlier = _earlier_files(folder)
    outdated = [
        path
        for path in (*folder.glob("*.pkl"), folder / SCORING_MODEL)
        if path.name not in models
        and path.is_file()
        and digest_of(path.read_bytes()) == earlier.get(path.name)
    ]
    try:
        for name, content in {**models, DESCRIPTION: text}.items():
            write_durably(_draft(folder, name), content)
        _draft(folder, DESCRIPTION).replace(folder / DESCRIPTION)
    finally:
        _settle(folder)
    for path in outdated:
        path.unlink(missing_ok=True)


def load(
    folder: Path, verify_older: Callable[[bytes], Json | None] = lambda content: None
) -> tuple[Json, dict[str, bytes]]:
    """Returns the description and the models. `verify_older` gives an earlier version's, if it is whole.

    Whoever ships only greedy play may leave the second model behind.
    """
    if not (folder / DESCRIPTION).is_file():
        raise FileNotFoundError(f"{folder} is no folder from export_policy: it has no {DESCRIPTION}.")
    content = (folder / DESCRIPTION).read_bytes()
    description = _verified(folder, content, verify_older)
    found = {name: _model_in(folder, name, description["sha256"]) for name in _MODELS}
    if (folder / DESCRIPTION).read_bytes() != content:  # it was exported again meanwhile
        return load(folder, verify_older)
    if found[MODEL] is None:
        fault = f"is not the file that {DESCRIPTION} describes" if (folder / MODEL).exists() else "is missing"
        raise _damaged(folder, f"{MODEL} {fault}")
    return description, {name: model for name, model in found.items() if model is not None}


def _draft(folder: Path, name: str) -> Path:
    return folder / f".{name}.new"


def _settle(folder: Path) -> None:
    """Completes an export that has replaced the description, and drops the drafts of any other."""
    for name in _MODELS:
        draft = _draft(folder, name)
        if draft.exists() and digest_of(draft.read_bytes()) == _earlier_files(folder).get(name):
            draft.replace(folder / name)
    for name in (*_MODELS, DESCRIPTION):
        _draft(folder, name).unlink(missing_ok=True)


def _earlier_files(folder: Path) -> Json:
    """Returns the digest of each file that the folder's description names, if that is one of ours."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        description = _parsed((folder / DESCRIPTION).read_bytes())
        if _is_ours(description) and isinstance(description.get("sha256"), dict):
            return description["sha256"]
    return {}


def _model_in(folder: Path, name: str, digests: Json) -> bytes | None:
    # The draft comes first, so that a rename between the two attempts cannot hide the model.
    for path in (_draft(folder, name), folder / name) if name in digests else ():
        with suppress(FileNotFoundError, IsADirectoryError):
            if digest_of(model := path.read_bytes()) == digests[name]:
                return model
    return None


def _verified(folder: Path, content: bytes, verify_older: Callable[[bytes], Json | None]) -> Json:
    try:
        description = _parsed(content)
    except ValueError as error:
        raise _damaged(folder, f"{DESCRIPTION} is not JSON ({error})") from None
    if not _is_ours(description):
        raise _damaged(folder, f"{DESCRIPTION} does not name its format and version")
    if description["version"] > VERSION:
        raise ValueError(
            f"The policy in {folder} has format version {description['version']}, from a newer rl-bridges. "
            "Upgrade it."
        )
    if description["version"] < VERSION:
        if original := verify_older(content):
            return original
    elif description.pop(_CHECKSUM, None) == _checksum(description):
        return description
    raise _damaged(folder, f"{DESCRIPTION} has been changed since the export")


def _parsed(content: bytes) -> Any:
    """Reads `1.0` as 1, since another tool may have saved either as the other."""

    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() and abs(value) < LARGEST_EXACT else value

    return json.loads(content, parse_float=number)


def _is_ours(description: Any) -> bool:
    is_named = isinstance(description, dict) and description.get("format") == FORMAT
    return is_named and isinstance(description.get("version"), int)


def _damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(
        f"The policy in {folder} is damaged: {reason}. Copy it again, or export into a new folder."
    )


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(description: Json) -> str:
    """Covers the content alone, and neither the layout nor how numbers and strings are spelled."""

    def number(text: str) -> float:
        return float(text) + 0.0  # which makes 0.0 of -0.0

    content = json.loads(json.dumps(description), parse_int=number, parse_float=number)
    return digest_of(json.dumps(content, sort_keys=True).encode())


def _readable(value: Any, indent: str = "") -> str:
    """Writes JSON in which whatever fits a line, and any list of numbers, takes one."""
    line, inner = json.dumps(value, ensure_ascii=False, allow_nan=False), f"{indent}  "
    if len(line) <= 100 or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        entries = (f"{inner}{json.dumps(key)}: {_readable(part, inner)}" for key, part in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if not any(isinstance(part, dict) for part in value):
        return line
    return "[\n" + ",\n".join(inner + _readable(part, inner) for part in value) + f"\n{indent}]"
