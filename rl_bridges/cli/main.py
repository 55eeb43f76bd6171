"""Parses the command line, runs the command, and chooses the exit code."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence

from rl_bridges.cli import check, show, upgrade
from rl_bridges.doctor.report import CHECKS
from rl_bridges.doctor.sandbox.named_env import UsageError

HEALTHY, FINDINGS, COULD_NOT_RUN, INCOMPLETE = 0, 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        report = options.command(options)
    except options.user_errors as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        print(f"rl-bridges: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return COULD_NOT_RUN
    except Exception:  # Python's own exit code would read as "findings"
        traceback.print_exc()
        return COULD_NOT_RUN
    return HEALTHY if report is None or report.ok else FINDINGS if report.findings else INCOMPLETE


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "target", metavar="TARGET", help="a Gymnasium id, module:factory, file.py:factory or envpool:Task"
    )
    common.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="limit for any one call to the env (60)",
    )
    common.add_argument("--spaces", metavar="FILE.py:NAME", help="a dict of the keywords of use_spaces")
    common.add_argument("--json", action="store_true", help="print JSON")
    common.set_defaults(user_errors=(UsageError, OSError))

    parser = argparse.ArgumentParser(
        prog="rl-bridges", description="Examine a Gymnasium env, or upgrade a file of an earlier release."
    )
    commands = parser.add_subparsers(required=True, metavar="{check,show,upgrade}")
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


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, found {text}")
    return float(text)


def _bound(text: str) -> tuple[str | None, int]:
    path, equals, number = text.rpartition("=")
    if not number.isdecimal():
        raise argparse.ArgumentTypeError(f"expected N or PATH=N, found {text}")
    return path if equals else None, int(number)
