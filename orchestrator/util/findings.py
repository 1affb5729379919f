"""What `orch doctor` finds. Its own checks and those of back ends report to a `Section`."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import OrchError
from ..text import count, printable, shorten

OK, WARNING, PROBLEM = "ok", "warning", "problem"


@dataclass
class Finding:
    """The result of one check."""

    section: str
    check: str
    level: str
    message: str
    next: str | None = None
    """What to do about a warning or a problem."""
    exit_status: int = 0

    def record(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("section", "check", "level", "message", "next")}


class DoctorReport:
    """All that `orch doctor` found. `record()` gives it as `--json` does, `text()` as a table."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.ranks: list[dict[str, Any]] = []
        """What each rank of the test job said."""
        self.interrupted = False

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == PROBLEM]

    @property
    def exit_status(self) -> int:
        """2 if the project or the profile is wrong, else 1 if anything else is."""
        return max((finding.exit_status for finding in self.findings), default=0)

    def record(self) -> dict[str, Any]:
        return {
            "ok": not (self.problems or self.interrupted),
            "findings": [finding.record() for finding in self.findings],
            "ranks": self.ranks,
        }

    def text(self) -> str:
        lines, section = [], None
        for finding in self.findings:
            if finding.section != section:
                section = finding.section
                lines.append(section)
            body = finding.message + (f"\nNext: {finding.next}" if finding.next else "")
            body = textwrap.indent(printable(body, keep="\n"), " " * 25).lstrip()
            lines.append(f"  {finding.level:<8} {finding.check:<13} {body}")
        warnings = sum(finding.level == WARNING for finding in self.findings)
        summary = f"{count(len(self.problems), 'problem')}, {count(warnings, 'warning')}"
        if self.interrupted:
            summary += " before the interruption"
        return "\n".join([*lines, f"{summary}."])


@dataclass
class Section:
    """A part of the report. `check` is a short name, and `advice` says what to do next."""

    report: DoctorReport
    name: str

    def ok(self, check: str, message: str) -> None:
        self.report.findings.append(Finding(self.name, check, OK, message))

    def warning(self, check: str, message: str, advice: str) -> None:
        self.report.findings.append(Finding(self.name, check, WARNING, message, advice))

    def problem(self, check: str, message: str, advice: str, exit_status: int = 1) -> None:
        self.report.findings.append(
            Finding(self.name, check, PROBLEM, message, advice, exit_status)
        )

    @contextmanager
    def checking(self, check: str, advice: str) -> Iterator[None]:
        """Report whatever the block raises as a problem, even a user's `sys.exit`, and go on."""
        try:
            yield
        except OrchError as error:
            self.problem(check, str(error), advice, error.exit_status)
        except (Exception, SystemExit) as error:
            self.problem(check, shorten(f"{type(error).__name__}: {error}", 2000), advice)
