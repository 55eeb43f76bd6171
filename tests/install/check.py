"""Checks an installation in which exactly the named optional packages exist: `python check.py [NAME ...]`."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import rl_bridges
from tests.export.actions import assert_same_actions


def make_pool():
    importlib.import_module("rl_bridges.pool").make_vec("CartPole-v1", 1).close()


def serve_stored_exports():
    exports = Path(__file__).parents[1] / "stored/0.2.0/exports"
    rl_bridges.ExportedPolicy(exports / "dqn")
    own = importlib.import_module("tests.stored.contents")
    rl_bridges.register_space(own.Lamp, space=own.lamp_space, encode=own.encode_lamp, decode=own.decode_lamp)
    observations, infos, actions = pickle.loads((exports / "expected.pkl").read_bytes())["world"]
    with tempfile.TemporaryDirectory() as new:
        subprocess.run(
            ["rl-bridges", "upgrade", exports / "world", new], check=True, stdout=subprocess.DEVNULL
        )
        assert_same_actions(rl_bridges.ExportedPolicy(new).batch(observations, infos), actions)


USES = {
    "ray": ("rllib", lambda: importlib.import_module("rllib_ext")),
    "tianshou": ("tianshou", lambda: importlib.import_module("tianshou_ext")),
    "torch": ("torch", lambda: importlib.import_module("rl_bridges.nn")),
    "envpool": ("envpool", make_pool),
    "onnxruntime": ("onnx", serve_stored_exports),
}

assert {name for name in USES if find_spec(name)} == set(sys.argv[1:])
installed = Path(rl_bridges.__file__).parents[1]
assert installed.name == "site-packages"
assert all((installed / name / "py.typed").exists() for name in ("rl_bridges", "rllib_ext", "tianshou_ext"))
for name, (extra, use) in USES.items():
    try:
        use()
    except ImportError as error:
        assert name not in sys.argv and f'pip install "rl-bridges[{extra}]"' in str(error), error
    else:
        assert name in sys.argv
