"""Writes a file or folder of an earlier release again in today's format."""

import argparse
import os
import sys


def run(options: argparse.Namespace) -> None:
    from rl_bridges.upgrade.command import upgrade

    sys.path.append(os.getcwd())  # an old pickle may name the user's modules
    lines = upgrade(options.old, options.new)
    print(f"Wrote {options.new}.", *lines, sep="\n")
