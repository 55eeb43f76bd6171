import os
import subprocess
import sys
from pathlib import Path

from tests.snippets import code_of

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd=ROOT, **variables):
    """Run this environment's Python, which must succeed, and return what it printed."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def run_examples(environment, folder):
    """Run the blocks of docs/doctor.md that are marked for this environment, as one script."""
    code = code_of(ROOT / "docs" / "doctor.md", environment)
    assert code
    (folder / "example.py").write_text(code)
    return run_python("example.py", cwd=folder).stdout
