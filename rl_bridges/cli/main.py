"""Parses the command line, runs the command, and chooses the exit code."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from rl_bridges.cli import check, show, train, upgrade
from rl_bridges.doctor.report import CHECKS
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.tasks.named import UsageError

HEALTHY, FINDINGS, COULD_NOT_RUN, INCOMPLETE = 0, 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        report = options.command(options)
    except options.user_errors as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        print(f"rl-bridges: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return COULD_NOT_RUN
    except Exception:  # Python's own exit code would read as "findings"
        traceback.print_exc()
        return COULD_NOT_RUN
    return HEALTHY if report is None or report.ok else FINDINGS if report.findings else INCOMPLETE


def _parser() -> argparse.ArgumentParser:
    target = argparse.ArgumentParser(add_help=False)
    target.add_argument(
        "target", metavar="TARGET", help="a Gymnasium id, an EnvPool task, module:factory or file.py:factory"
    )
    target.add_argument("--spaces", metavar="FILE.py:NAME", help="a dict of the keywords of use_spaces")
    common = argparse.ArgumentParser(add_help=False, parents=[target])
    common.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="limit for any one call to the env (60)",
    )
    common.add_argument("--json", action="store_true", help="print JSON")
    common.set_defaults(user_errors=(UsageError, OSError))

    parser = argparse.ArgumentParser(
        prog="rl-bridges", description="Train on an env, examine it, or upgrade a file of an earlier release."
    )
    commands = parser.add_subparsers(required=True, metavar="{train,check,show,upgrade}")
    _add_train(commands.add_parser("train", parents=[target], help="train a policy, and export it"))
    check_parser = commands.add_parser(
        "check",
        parents=[common],
        help="find the faults that show when the env is vectorised",
        epilog="Exits with 0 if all is well, 1 for findings, 2 if it could not run, "
        "and 3 if it found nothing but could not make every check.",
    )
    check_parser.add_argument(
        "--target-space",
        metavar="TARGET",
        help="the space that the consumer expects: module:space, or an env",
    )
    check_parser.add_argument(
        "--only",
        action="append",
        choices=CHECKS,
        metavar="CHECK",
        help="of the slow checks, make only this one",
    )
    check_parser.add_argument(
        "--images", metavar="FOLDER", help="where pictures of image faults go (a temporary folder)"
    )
    check_parser.set_defaults(command=check.run)
    show_parser = commands.add_parser(
        "show", parents=[common], help="print the observation space with its networks and any flat layout"
    )
    show_parser.add_argument(
        "--max-len",
        action="append",
        type=_bound,
        default=[],
        metavar="[PATH=]N",
        help="show the flat layout for this bound of all lists, or of the one at a dotted path",
    )
    show_parser.set_defaults(command=show.run)
    upgrade_parser = commands.add_parser(
        "upgrade",
        help="write a file or folder of an earlier release again in today's format",
        description="Write a file or folder of an earlier release again in today's format. "
        "Caution: upgrading runs the code in old pickles, so upgrade only files that you trust.",
    )
    upgrade_parser.add_argument(
        "old",
        metavar="OLD",
        help="a checkpoint, an export, a pickle or a torch.save file of an earlier release, "
        "which stays as it is",
    )
    upgrade_parser.add_argument("new", metavar="NEW", help="a new file, or a new or empty folder")
    upgrade_parser.set_defaults(command=upgrade.run, json=False, user_errors=(ValueError, OSError))
    return parser


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="a new or empty folder for the run")
    add("--framework", help="tianshou or rllib (the first that is installed)")
    add("--algorithm", type=str.lower, help="ppo, dqn or sac (ppo)")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=float, metavar="N", help="env steps of the whole run")
    budget.add_argument("--minutes", type=float, metavar="M", help="its time (2)")
    add("--seed", type=int, metavar="S", help="that of the run (0)")
    add(
        "--set",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="change a printed setting",
    )
    add("--resume", action="store_true", help="go on with the run in DIR")
    add("--device", default="cpu", help="cpu or cuda, where the networks learn (cpu)")
    add("--runners", type=int, default=0, metavar="N", help="RLlib's remote env runners (0)")
    add("--address", help="that of a running Ray cluster for them, or auto")
    parser.set_defaults(command=train.run, json=False, user_errors=(UsageError, SpaceError, OSError))


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), json.loads(value.lower())
    except ValueError:
        example = "such as learning_rate=3e-4, normalize=false or hidden_sizes=[64,64]"
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, {example}, found {text}") from None


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, found {text}")
    return float(text)


def _bound(text: str) -> tuple[str | None, int]:
    path, equals, number = text.rpartition("=")
    if not number.isdecimal():
        raise argparse.ArgumentTypeError(f"expected N or PATH=N, found {text}")
    return path if equals else None, int(number)
