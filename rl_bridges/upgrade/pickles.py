"""Reads a pickle of any release into today's objects, and writes those again."""

import io
import pickle
import pickletools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar

import cloudpickle

from rl_bridges.spaces.codec import Codec
from rl_bridges.upgrade import objects
from rl_bridges.upgrade.missing import Missing, MissingModule, importable, missing_class
from rl_bridges.upgrade.old_names import MOVED, RENAMED

_PACKAGES = "rl_bridges", "rllib_ext", "tianshou_ext"
_ONLY_READ = "Lane Progress PoolSource VectorEnvSource GameScores Referee _LegalSampler Options ListSpec"


class Upgrade:
    """Holds what the pickles of one file or checkpoint share. It runs the code in them."""

    def __init__(self, choices: objects.Choices | None = None, keeps_missing: bool = False) -> None:
        """With `keeps_missing`, a class or function that cannot be imported here stays as its name."""
        self.choices, self.keeps_missing = choices or objects.Choices(), keeps_missing
        self.missing: dict[tuple[str, str], type] = {}

    def loads(self, data: bytes) -> Any:
        return _Reader(self, io.BytesIO(data)).load()

    def dumps(self, value: Any) -> bytes:
        with importable(self.missing.values()):
            _Writer(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def as_pickle_module(self) -> Any:
        """Gives what `torch.load` and `torch.save` take as `pickle_module`."""
        init = lambda reader, file, **options: _Reader.__init__(reader, self, file)  # noqa: E731
        reader = type("Unpickler", (_Reader,), {"__init__": init})
        return SimpleNamespace(__name__=__name__, Unpickler=reader, Pickler=_Writer, load=pickle.load)


def loads(data: bytes) -> Any:
    return Upgrade().loads(data)


def is_old(data: bytes) -> bool:
    """Tells whether a pickle names a module that has moved, without running it."""
    texts = (text for _, text, _ in pickletools.genops(data) if isinstance(text, str))
    return any(text.partition(" ")[0] in MOVED for text in texts)


class _Writer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_missing = isinstance(value, type) and issubclass(value, Missing) and Missing in value.__bases__
        return NotImplemented if is_missing else super().reducer_override(value)


class _Reader(pickle._Unpickler):
    """Python's own version of the unpickler lets each object's state be changed before the object gets it."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, upgrade: Upgrade, file: Any) -> None:
        super().__init__(file)
        self._upgrade = upgrade
        self._networks: Any = None

    def load(self) -> Any:
        value = super().load()
        if self._networks:
            self._networks.finish(self.memo.values())  # type: ignore[attr-defined]
        return value

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _PACKAGES:
            return self._ours(module, name)
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError):
            if not self._upgrade.keeps_missing:
                raise
            return self._upgrade.missing.setdefault((module, name), missing_class(module, name))
        is_import = "cloudpickle" in module and name == "subimport" and self._upgrade.keeps_missing
        return partial(_imported, found) if is_import else found

    def _ours(self, module: str, name: str) -> Any:
        package, now = module.partition(".")[0], MOVED[module][0] if module in MOVED else module
        import_module(package)
        if name in _ONLY_READ.split():
            return objects.OldObject
        if name in objects.FUNCTIONS and module in MOVED:
            return objects.FUNCTIONS[name]
        if module.startswith("rl_bridges.nn.") or name.endswith("SituationEncoder"):
            self._networks = self._networks or import_module("rl_bridges.upgrade.networks").OldNetworks()
            if module in MOVED and (not now or (now == "rl_bridges.nn" and name != "SpaceEncoder")):
                return self._networks.part_class(name)
        places = [now, f"{package}.stored", package] + ["rllib_ext.module.encoder"] * (package == "rllib_ext")
        for place in places:
            if found := vars(import_module(place)).get(
                RENAMED.get(name, name) if module in MOVED or name[0] == "_" else name
            ):
                return found
        return super().find_class(module, name)

    def _build(self) -> None:
        instance, state = self.stack[-2:]
        if isinstance(instance, Codec):  # its space lies in a pickle of its own, which may hold old notes
            state = state | {"recipe": cloudpickle.dumps(loads(state["recipe"]))}
        elif isinstance(state, dict):
            state = objects.converted(instance, state, self._upgrade.choices)
            if self._networks and self._networks.convert(instance, state):
                del self.stack[-1]
                return
        self.stack[-1] = state
        pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]

    dispatch[pickle.BUILD[0]] = _build


def _imported(import_function: Callable[[str], Any], name: str) -> Any:
    with suppress(ImportError):
        return import_function(name)
    return MissingModule(import_function, name)
