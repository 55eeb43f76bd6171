"""Collects findings and verdicts, so that no check can pass by being forgotten."""

import os
import re
import tempfile
from pathlib import Path

from rl_bridges.doctor.checks import fixes
from rl_bridges.doctor.checks.inspection import Fault
from rl_bridges.doctor.checks.pictures import side_by_side
from rl_bridges.doctor.report import CHECKS, Finding, Report


class Results:
    def __init__(self, image_dir: str | os.PathLike[str] | None) -> None:
        self.packages: frozenset[str] = frozenset()
        self._image_dir = image_dir
        self._findings: list[Finding] = []
        self._verdicts: dict[str, str | None] = {}
        self._skipped: set[str] = set()

    def failed(self, check: str) -> bool:
        return any(finding.check == check for finding in self._findings)

    def add(self, *faults: Fault) -> None:
        for fault in faults:
            fix = fixes.for_package(self.packages, fault.check, fault.fix)
            self._findings.append(
                Finding(fault.check, fault.path, fault.message, fix, self._save_picture(fault))
            )

    def close(self, check: str, obstacle: str | None = None) -> None:
        """Passes the check, unless it has a finding or `obstacle` says why it could not be made."""
        self._verdicts[check] = obstacle

    def skip(self, check: str, reason: str) -> None:
        """Leaves out a check that does not apply or was not asked for. The report can be ok without it."""
        self._verdicts[check] = reason
        self._skipped.add(check)

    def report(self, obstacle: str) -> Report:
        """`obstacle` is the reason for the checks that were never closed."""
        verdicts = {check: self._verdicts.get(check, obstacle) for check in CHECKS if not self.failed(check)}
        return Report(
            findings=sorted(self._findings, key=lambda finding: list(CHECKS).index(finding.check)),
            passed=[check for check, reason in verdicts.items() if reason is None],
            not_run={check: reason for check, reason in verdicts.items() if reason is not None},
            unexamined=[check for check, reason in verdicts.items() if reason and check not in self._skipped],
        )

    def _save_picture(self, fault: Fault) -> str | None:
        png = fault.difference and side_by_side(fault.difference.expected, fault.difference.found)
        if not png:
            return None
        self._image_dir = self._image_dir or tempfile.mkdtemp(prefix="rl-bridges-frames-")
        name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{len(self._findings) + 1} {fault.check} {fault.path}").strip(
            "-"
        )
        file = Path(self._image_dir) / f"{name[:120]}.png"
        file.write_bytes(png)
        return str(file)
