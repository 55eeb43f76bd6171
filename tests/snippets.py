"""Runs the Python blocks of a Markdown page, top to bottom: `python -m tests.snippets PAGE [NAME]`.

A block below the line `<!-- runs in: NAME -->` runs only for that environment, and the others only for none.
"""

import re
import sys
from pathlib import Path


def code_of(page, environment=""):
    blocks = re.findall(
        r"(?:<!-- runs in: (\w+) -->\s*)?```python\n(.*?)```", Path(page).read_text(), re.DOTALL
    )
    return "\n".join(code for marked, code in blocks if marked == environment)


if __name__ == "__main__":
    code = code_of(*sys.argv[1:])
    assert code, f"no Python block for {sys.argv[1:]}"
    exec(compile(code, sys.argv[1], "exec"), {"__name__": "__main__"})
