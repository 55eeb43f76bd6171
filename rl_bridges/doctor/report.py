"""Holds what the doctor found, what passed, and what it could not try."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

CHECKS = {
    "factory": "the factory can be sent to a worker",
    "crash": "the env runs without an exception or a crash",
    "hang": "every call returns within the time limit",
    "basics": "spaces, metadata and results have Gymnasium's types and shapes",
    "values": "observations lie in their space, and masks fit the actions",
    "reused-buffer": "a result stays as it was after later calls",
    "final-observation": "an episode's last observation survives the reset",
    "global-generator": "the env leaves the global random generators alone",
    "target-space": "the observation space is the one that the consumer expects",
    "autoreset": "a vector env resets in the mode that it declares",
    "shared-env": "each call of the factory builds a new env",
    "seeding": "a seed reproduces its episodes",
    "hash-seed": "spaces and episodes are the same under any hash seed",
    "isolation": "an env gives the same results beside another as it does alone",
}


@dataclass(frozen=True)
class Finding:
    """Describes one fault. `path` is a Python expression such as `obs['camera']`, or "" for the whole env."""

    check: str
    path: str
    message: str
    fix: str
    image: str | None = None
    """It names the PNG file of an image fault: the expected frame on the left, the found one on the right."""

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.message}" if self.path else self.message]
        if self.image:
            lines.append(f"expected | found: {self.image}")
        return "\n".join([*lines, f"fix: {self.fix}"])


@dataclass
class Report:
    """Each check is in exactly one place: it has `findings`, it is in `passed`, or it is in `not_run`."""

    findings: list[Finding] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """It maps each check that could not be made to the reason."""
    unexamined: list[str] = field(default_factory=list)
    """It lists the checks in `not_run` that apply to the env and were asked for."""

    @property
    def ok(self) -> bool:
        """Tells whether every check that applies and was asked for has passed."""
        return not (self.findings or self.unexamined)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data, ready for `json.dumps`."""
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        lines = []
        width = max(map(len, CHECKS))
        for check, rule in CHECKS.items():
            if check in self.passed:
                lines.append(f"passed   {check:{width}}  {rule}")
            elif check in self.not_run:
                lines.append(f"not run  {check:{width}}  {self.not_run[check]}")
        for finding in self.findings:
            lines += ["", f"FAILED   {finding.check}", textwrap.indent(str(finding), "    ")]
        count = len(self.findings)
        summary = (
            f"{count} finding{'s' * (count != 1)}, {len(self.passed)} passed, {len(self.not_run)} not run"
        )
        if self.unexamined and not self.findings:
            summary += f"\nINCOMPLETE: could not examine {', '.join(self.unexamined)}"
        return "\n".join([*lines, "", summary])
