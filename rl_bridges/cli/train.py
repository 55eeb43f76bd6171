"""Trains on an env, from the choice of settings to an exported policy."""

import argparse
import shlex
import sys

from rl_bridges._extras import require_extra
from rl_bridges.tasks.named import as_usage_errors


def run(options: argparse.Namespace) -> None:
    with as_usage_errors():
        require_extra("train", "filelock", "matplotlib", "tensorboardX", "tqdm", "onnxruntime", "onnxscript")
    from rl_bridges.training.interrupts import stop_requests
    from rl_bridges.training.opening import opened_run

    with opened_run(options) as training, stop_requests() as stop:
        training.train(stop)
        if stop.signal:
            command = shlex.join(["rl-bridges", "train", options.target, "--out", options.out, "--resume"])
            print(f"Saved at step {training.progress.steps:,}. To go on: {command}", flush=True)
        training.finish()
    if stop.signal:
        sys.exit(128 + stop.signal)
