import re
import subprocess
import sys
from pathlib import Path


def test_the_rllib_example_beats_a_random_policy_and_saves_its_curve(tmp_path):
    command = [
        sys.executable,
        "-m",
        "examples.rllib_ppo",
        "--iterations",
        "6",
        "--out",
        tmp_path / "curve.png",
    ]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1], timeout=280)
    trained, random = map(float, re.search(r"Return (\S+), against (\S+) ", printed).groups())
    assert trained > 2 * random > 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
