"""Examines an env and prints the doctor's report."""

import argparse
import json
import sys

import cloudpickle

from rl_bridges.cli.target import ask_child, named_keywords, send_space
from rl_bridges.doctor import Report, diagnose
from rl_bridges.doctor.sandbox.named_env import NamedEnv


def run(options: argparse.Namespace) -> Report:
    target_space = None
    if options.target_space:
        target_space = cloudpickle.loads(ask_child(options.target_space, options.timeout, send_space))
    report = diagnose(
        NamedEnv(options.target),
        spaces=named_keywords(options),
        target_space=target_space,
        timeout=options.timeout,
        checks=options.only,
        image_dir=options.images,
        progress=lambda line: print(f"running: {line}", file=sys.stderr, flush=True),
    )
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return report
