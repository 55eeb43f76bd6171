"""The public names, the direction of imports, and what importing does."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PUBLIC = {
    "rl_bridges": "BoundedSequence Codec Mismatch Report SpaceError "
    "contains diagnose diff register_space validate",
    "rl_bridges.wrappers": "AlignObservation FlattenObservation PadAction PadObservation SortKeys",
    "rl_bridges.nn": "SpaceEncoder",
    "rl_bridges.pool": "make_vec",
    "rl_bridges.compat.sb3": "VecAlignObservation VecEpisodeRecorder",
    "rllib_ext": "BatchedEnvRunner FlattenObservations PadObservations ValidateObservations get_codec "
    "load_policy use_envpool use_spaces",
    "tianshou_ext": "BatchedCollector EnvPoolFactory EnvPoolVectorEnv PrioritizedVectorReplayBuffer SpaceNet "
    "VectorEnvNormObs VectorReplayBuffer use_spaces",
}
# Who alone may import each package.
IMPORTERS = {
    "rllib_ext": ("rllib_ext/",),
    "tianshou_ext": ("tianshou_ext/",),
    "ray": ("rllib_ext/",),
    "tianshou": ("tianshou_ext/",),
    "envpool": ("rl_bridges/pool/",),
    "torch": ("rl_bridges/nn/", "rllib_ext/", "tianshou_ext/"),
    "robosuite": ("rl_bridges/compat/",),
    "stable_baselines3": ("rl_bridges/compat/",),
    "tests": (),
    "examples": (),
    "benchmarks": (),
}


def printed_by(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).strip()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_each_is_in_the_reference(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(callable(getattr(module, public)) for public in module.__all__)
    section = (ROOT / "docs/api.md").read_text().split(f"## `{name}`\n")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)", section, re.MULTILINE)) == PUBLIC[name].split()


def test_imports_point_one_way():
    wrong, seen = [], set()
    for path in (path for package in PUBLIC if "." not in package for path in (ROOT / package).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                modules = [name.value for name in node.args if isinstance(name, ast.Constant)]
            else:
                continue
            packages = {module.partition(".")[0] for module in modules}
            seen |= packages
            wrong += [(file, p) for p in packages if not file.startswith(IMPORTERS.get(p, ("",)))]
    assert {"ray", "tianshou", "envpool"} <= seen
    assert wrong == []


def test_the_core_loads_nothing_beyond_numpy_and_gymnasium():
    script = """
import sys, gymnasium.vector
before = set(sys.modules)
import rl_bridges, rl_bridges.wrappers
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    # cloudpickle is a dependency of Gymnasium.
    assert set(printed_by(script).split()) <= {"rl_bridges", "gymnasium", "numpy", "cloudpickle"}


def test_importing_patches_and_registers_nothing():
    script = """
import sys, gymnasium, envpool, ray.rllib.algorithms
import tianshou.data, tianshou.env, tianshou.highlevel.experiment

def snapshot():
    found = {("env", name): spec for name, spec in gymnasium.registry.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith(("gymnasium", "envpool", "ray.rllib", "tianshou.")):
            for key, value in vars(module).items():
                if callable(value):
                    found[name, key] = value
                    members = vars(value) if isinstance(value, type) else {}
                    found.update({(name, key, k): v for k, v in members.items() if callable(v)})
                    if hasattr(value, "dispatch"):
                        found[name, key, "registry"] = str(list(value.registry))
    return found

before = snapshot()
import rl_bridges.nn, rl_bridges.pool, rl_bridges.wrappers, rllib_ext, tianshou_ext
after = snapshot()
changed = [key for key, value in before.items() if after[key] is not value and after[key] != value]
print(len(before) > 1000, changed, [key for key in after if key[0] == "env" and key not in before])
"""
    assert printed_by(script) == "True [] []"
