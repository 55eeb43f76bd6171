"""The manual's snippets run, and its links lead somewhere."""

import ast
import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import snippets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [
    path for package in ("rl_bridges", "rllib_ext", "tianshou_ext") for path in (ROOT / package).rglob("*.py")
]
WITH_EXAMPLES = sorted(path.relative_to(ROOT) for path in SOURCES if ">>> " in path.read_text())
RUNS = [(page, "") for page in PAGES if snippets.code_of(page)] + [
    (PAGES[0], "rllib"),
    (PAGES[0], "tianshou"),
    (ROOT / "docs/envpool.md", "sb3"),
]


@pytest.mark.parametrize(("page", "environment"), RUNS, ids=lambda value: getattr(value, "name", value))
def test_snippets_run_without_a_warning_of_ours(page, environment, tmp_path):
    code = snippets.code_of(page, environment)
    # RLlib would otherwise start a Ray with its dashboard, or join one that is running.
    prelude = (
        "import ray; ray.init(address='local', include_dashboard=False)\n" if "ray.rllib" in code else ""
    )
    prelude += "import logging; logging.basicConfig(format='LOGGED %(name)s %(message)s')\n"
    (tmp_path / "page.py").write_text(prelude + code)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=280
    )
    assert run.returncode == 0, run.stderr[-3000:]
    ours = "(rl_bridges|rllib_ext|tianshou_ext)"
    assert not re.findall(rf"LOGGED {ours}.*|/{ours}/\S+: \w*Warning.*", run.stderr)


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=str)
def test_docstring_examples_hold(path):
    """Doctest's own search passes over whatever pickles know under another module's name."""
    names = vars(importlib.import_module(".".join(path.with_suffix("").parts)))
    runner = doctest.DocTestRunner()
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, dict(names), str(path), None, None))
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
