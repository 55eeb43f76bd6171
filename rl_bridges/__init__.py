"""Checks and encodes the values of any Gymnasium space. Importing this loads only NumPy and Gymnasium."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rl_bridges import roles as roles
from rl_bridges import stored as stored
from rl_bridges.bridge.masking.sources import LegalList
from rl_bridges.players.opponents import Snapshots
from rl_bridges.spaces.bounded_sequence import BoundedSequence
from rl_bridges.spaces.check import contains, validate
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.compare import diff
from rl_bridges.spaces.errors import Mismatch, SpaceError
from rl_bridges.spaces.formats import publish
from rl_bridges.spaces.registry import register_space
from rl_bridges.upgrade.old_names import refuse_old_names

if TYPE_CHECKING:
    from rl_bridges.doctor import Report, diagnose
    from rl_bridges.exported_policy import ExportedPolicy
    from rl_bridges.players.match import play_match
    from rl_bridges.serving.evaluation import evaluate

__all__ = [
    "BoundedSequence",
    "Codec",
    "ExportedPolicy",
    "LegalList",
    "Mismatch",
    "Report",
    "Snapshots",
    "SpaceError",
    "contains",
    "diagnose",
    "diff",
    "evaluate",
    "play_match",
    "register_space",
    "validate",
]
publish(__name__, BoundedSequence, Codec, LegalList, Snapshots)
refuse_old_names(__name__)


def __getattr__(name: str) -> Any:
    if name in ("Report", "diagnose"):
        return getattr(import_module("rl_bridges.doctor"), name)
    if name == "ExportedPolicy":
        return import_module("rl_bridges.exported_policy").ExportedPolicy
    if name == "evaluate":
        return import_module("rl_bridges.serving.evaluation").evaluate
    if name == "play_match":
        return import_module("rl_bridges.players.match").play_match
    if name in ("compat", "nn", "pool", "upgrade", "wrappers"):
        return import_module(f"rl_bridges.{name}")
    raise AttributeError(f"module 'rl_bridges' has no attribute {name!r}")
