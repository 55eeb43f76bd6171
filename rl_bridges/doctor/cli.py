"""The `rl-bridges` command."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from rl_bridges.doctor import layout
from rl_bridges.doctor.examination import diagnose
from rl_bridges.doctor.process import Runner
from rl_bridges.doctor.report import CHECKS
from rl_bridges.doctor.targets import Target, TargetError
from rl_bridges.export import folder as policy_folder
from rl_bridges.export.registered import how_to_register

HEALTHY, FINDINGS, COULD_NOT_RUN, INCOMPLETE = 0, 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.command(options)
    except (TargetError, OSError) as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        print(f"rl-bridges: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return COULD_NOT_RUN
    except Exception:  # Python's own exit code would read as "findings"
        traceback.print_exc()
        return COULD_NOT_RUN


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
    common.add_argument("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser(
        prog="rl-bridges", description="Examine a Gymnasium env, or upgrade an exported policy."
    )
    commands = parser.add_subparsers(required=True, metavar="{check,show,upgrade}")
    check = commands.add_parser(
        "check",
        parents=[common],
        help="find the faults that show when the env is vectorised",
        epilog="Exits with 0 if all is well, 1 for findings, 2 if it could not run, "
        "and 3 if it found nothing but could not make every check.",
    )
    check.add_argument(
        "--target-space",
        metavar="TARGET",
        help="the space that the consumer expects: module:space, or an env",
    )
    check.add_argument(
        "--only",
        action="append",
        choices=CHECKS,
        metavar="CHECK",
        help="of the slow checks, make only this one",
    )
    check.add_argument(
        "--images", metavar="FOLDER", help="where pictures of image faults go (a temporary folder)"
    )
    check.set_defaults(command=_check)
    show = commands.add_parser(
        "show", parents=[common], help="print the observation space with its flat layout and its networks"
    )
    show.add_argument(
        "--max-len",
        action="append",
        type=_bound,
        default=[],
        metavar="[PATH=]N",
        help="the bound of all unbounded parts, or of the one at a dotted path",
    )
    show.set_defaults(command=_show)
    upgrade = commands.add_parser(
        "upgrade",
        help="write an exported policy again in today's format",
        description="Write an exported policy again in today's format. Caution: if OLD holds a pickle, "
        "this runs the code in it. Upgrade only folders that you trust.",
    )
    upgrade.add_argument("old", metavar="OLD", help="a folder from export_policy, which stays as it is")
    upgrade.add_argument("new", metavar="NEW", help="a new or empty folder")
    upgrade.set_defaults(command=_upgrade, json=False)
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


def _check(options: argparse.Namespace) -> int:
    target_space = None
    if options.target_space:
        pickled = _ask(Target(options.target_space, may_be_space=True), options.timeout, layout.send_space)
        target_space = cloudpickle.loads(pickled)
    report = diagnose(
        Target(options.target),
        target_space=target_space,
        timeout=options.timeout,
        checks=options.only,
        image_dir=options.images,
        progress=lambda line: print(f"running: {line}", file=sys.stderr, flush=True),
    )
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return HEALTHY if report.ok else FINDINGS if report.findings else INCOMPLETE


def _show(options: argparse.Namespace) -> int:
    bounds = dict(options.max_len)
    if None in bounds and len(bounds) > 1:
        raise TargetError("Give --max-len either one number, or PATH=N for each unbounded part")
    max_len = bounds.get(None, bounds or None)
    parts, note = _ask(Target(options.target, may_be_space=True), options.timeout, layout.send_parts, max_len)
    print(json.dumps(parts, indent=2) if options.json else layout.as_tree(parts))
    if note:
        print(f"No flat layout. {note}", file=sys.stderr)
    elif not options.json:
        print(f"\n{layout.as_networks(parts)}")
    return HEALTHY


def _upgrade(options: argparse.Namespace) -> int:
    sys.path.append(os.getcwd())  # an old pickle may name the user's modules
    try:
        classes = policy_folder.upgrade(options.old, options.new)
    except ValueError as error:
        print(f"rl-bridges: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    print(f"Wrote {options.new}.", *map(how_to_register, classes), sep="\n")
    return HEALTHY


def _ask(target: Target, timeout: float, probe: Callable[..., None], *arguments: Any) -> Any:
    with Runner(cloudpickle.dumps(target), timeout) as runner:
        outcome = runner.run(probe, *arguments)
    if outcome.failure:
        raise TargetError.from_failure(outcome.failure)
    return outcome.messages["answer"][0]
