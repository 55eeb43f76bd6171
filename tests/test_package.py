"""The public names, the direction of imports, and what importing does."""

import ast
import gc
import importlib
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PUBLIC = {
    "rl_bridges": "BoundedSequence Codec ExportedPolicy LegalList Mismatch Report Snapshots SpaceError "
    "contains diagnose diff evaluate play_match register_space validate",
    "rl_bridges.wrappers": "AlignObservation FlattenObservation PadAction PadObservation SortKeys",
    "rl_bridges.roles": "Adjacency Edges Given Ignore Image IndexOf PerItem Rows Tokens",
    "rl_bridges.nn": "SpaceEncoder",
    "rl_bridges.pool": "make_vec",
    "rl_bridges.upgrade": "load_state",
    "rl_bridges.compat.sb3": "EnvPoolVecEnv VecAlignObservation VecEpisodeRecorder",
    "rllib_ext": "BatchedEnvRunner FlattenObservations PadObservations ValidateObservations export_policy "
    "get_codec load_policy make_config pretrain record_video use_batching use_envpool use_players use_spaces",
    "tianshou_ext": "BatchedCollector EnvPoolEnvFactory EnvPoolFactory EnvPoolVectorEnv "
    "PlayersVectorEnv PrioritizedVectorReplayBuffer SpaceNet SpacesActorFactory SpacesCriticFactory "
    "SpacesEnvFactory SpacesModelFactory VectorEnvNormObs VectorReplayBuffer export_policy load_checkpoint "
    "load_policy make_algorithm make_trainer pretrain record_video save_checkpoint use_spaces",
}
# Who alone may import each package.
IMPORTERS = {
    "rllib_ext": ("rllib_ext/",),
    "tianshou_ext": ("tianshou_ext/",),
    "ray": ("rllib_ext/",),
    "tianshou": ("tianshou_ext/",),
    "envpool": ("rl_bridges/pool/",),
    "torch": (
        "rl_bridges/nn/",
        "rl_bridges/upgrade/",
        "rl_bridges/compat/sb3/",
        "rllib_ext/",
        "tianshou_ext/",
    ),
    "onnxruntime": ("rl_bridges/export/",),
    "robosuite": ("rl_bridges/compat/",),
    "stable_baselines3": ("rl_bridges/compat/",),
    "tests": (),
    "examples": (),
    "benchmarks": (),
}


@pytest.fixture(autouse=True, scope="module")
def no_garbage_of_other_tests():
    """Python 3.11's `ast.parse` fails if a finaliser formats a traceback meanwhile, as Ray Data's do."""
    gc.collect()


def printed_by(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).strip()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_each_is_in_the_reference(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(callable(getattr(module, public)) for public in module.__all__)
    section = (ROOT / "docs/api.md").read_text().split(f"## `{name}`\n")[1].split("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)", section, re.MULTILINE)) == PUBLIC[name].split()


def public_objects():
    for name in PUBLIC:
        section = (ROOT / "docs/api.md").read_text().split(f"## `{name}`\n")[1].split("\n## ")[0]
        for public, arguments in re.findall(r"^\| `(\w+)(\(.*?\))?` \|", section, re.MULTILINE):
            yield getattr(importlib.import_module(name), public), arguments


def bare_signature(public):
    signature = inspect.signature(public)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_the_reference_shows_the_real_signatures():
    shown = [(public, arguments) for public, arguments in public_objects() if arguments]
    assert len(shown) > 40
    real = {public: re.sub(r"<class .*?(\w+)\">", r"\1", bare_signature(public)) for public, _ in shown}
    assert [(one.__name__, real[one]) for one, arguments in shown if arguments != real[one]] == []


def test_docstrings_explain_every_argument():
    missing = []
    for public, arguments in public_objects():
        text = inspect.getdoc(public) or ""
        names = inspect.signature(public).parameters if arguments else ()
        missing += [(public.__name__, name) for name in names if not re.search(rf"`{name}\b|\b{name}:", text)]
        missing += [(public.__name__, "")] * (not text)
    assert missing == []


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


def sources():
    for package in ("rl_bridges", "rllib_ext", "tianshou_ext"):
        for path in (ROOT / package).rglob("*.py"):
            yield path.relative_to(ROOT).with_suffix("").parts, ast.parse(path.read_text())


def test_no_files_or_folders_import_each_other():
    modules, imports = {parts for parts, _ in sources()}, defaultdict(set)
    for own, tree in sources():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            for alias in node.names:
                named = (*node.module.split("."), alias.name)
                candidates = named, (*named, "__init__"), named[:-1], (*named[:-1], "__init__")
                if other := next((parts for parts in candidates if parts in modules), None):
                    # Seen from the folder that holds both, as its files and folders.
                    depth = next(i for i, (a, b) in enumerate(zip(own, other, strict=False)) if a != b) + 1
                    imports[own[:depth]].add(other[:depth])
    assert ("rllib_ext", "pool") in imports["rllib_ext", "runner"]
    TopologicalSorter(imports).prepare()


def test_private_names_of_the_frameworks_are_used_in_upstream_alone():
    """A private name that the packages do not define is someone else's."""
    defined, used = {"_asdict", "_replace"}, set()
    for parts, tree in sources():
        for node in ast.walk(tree) if "_upstream" not in parts else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined.add(node.id if isinstance(node, ast.Name) else node.attr)
            elif isinstance(node, ast.keyword):
                defined.add(node.arg)
            if not parts[0].endswith("_ext"):
                continue
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.Call | ast.Subscript):  # such as getattr(x, "_y") or vars(x)["_y"]
                used.update(
                    str(part.value) for part in ast.iter_child_nodes(node) if isinstance(part, ast.Constant)
                )
            elif isinstance(node, ast.ImportFrom) and node.module.startswith(("ray", "tianshou.")):
                used.update(node.module.split("."), (alias.name for alias in node.names))
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w+", name)}
    assert "_watch" in private
    assert private - defined == set()


def test_nothing_reads_the_stack_or_bytecode():
    names = {"_getframe", "currentframe", "walk_stack", "f_back", "f_locals", "__code__"}
    found = [
        parts
        for parts, tree in sources()
        if any(
            isinstance(node, ast.Attribute) and (node.attr in names or ast.unparse(node) == "inspect.stack")
            for node in ast.walk(tree)
        )
    ]
    assert found == []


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
