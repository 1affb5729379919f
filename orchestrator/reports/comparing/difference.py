"""`orch diff`: what differs between two XPs in config, code, package versions and metrics."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ...backends.registry import container_of
from ...experiment.store import Store
from ...project.discovery import find_project
from ...snapshot.provenance import package_versions
from ...states.lookup import ProjectLike, observe_xps
from ...states.ran_with import telling_attempt
from ...states.status import Status
from ...text import some
from ...util import records
from ..targets import one_xp
from . import view
from .code import CodeDifference, compare_code
from .config import KeyChange, compare_configs, written
from .metrics import MetricChange, compare_metrics


@dataclass(repr=False)
class Difference:
    """What `diff` returns. It prints as `orch diff` does, and a notebook shows it as tables."""

    a: Status
    b: Status
    config: list[KeyChange]
    code: CodeDifference
    packages: dict[str, dict[str, str]]
    """The version on the sides "a" and "b" of each package that differs."""
    metrics: list[MetricChange]
    notes: dict[str, list[str]]
    """What the config, the packages and the metrics above don't tell."""

    def record(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        record = {
            "a": self.a.sig,
            "b": self.b.sig,
            "config": {change.key: _as_json(change.sides) for change in self.config},
            "written": {
                change.key: {side: written(value) for side, value in change.sides.items()}
                for change in self.config
            },
            "excluded": [change.key for change in self.config if change.excluded],
            "groups": [change.key for change in self.config if change.is_group],
            "code": self._code_record(),
            "packages": self.packages,
            "metrics": {metric.name: metric.record() for metric in self.metrics},
            "notes": self.notes,
        }
        return records.strict(record)

    def _code_record(self) -> dict[str, Any]:
        record = dataclasses.asdict(self.code)
        notes = record.pop("notes")
        if left_out := [file for file in self.code.files if file.why_not_shown]:
            files = some(f"{file.name} ({file.why_not_shown})" for file in left_out)
            notes.append(f"The patch leaves out {files}.")
        if self.code.is_cut:
            command = f"orch diff {self.a.sig} {self.b.sig} --full"
            notes.append(f"The patch is cut short: `{command}` has it all.")
        return record | {"note": " ".join(notes) or None}

    def __getitem__(self, key: str) -> Any:
        return self.record()[key]

    def _sections(self) -> list[view.DiffSection]:
        return [
            view.xps_section(self.a, self.b),
            *view.config_sections(self.config, self.notes["config"]),
            view.metrics_section(self.metrics, self.notes["metrics"]),
            view.packages_section(self.packages, self.notes["packages"]),
            view.code_section(self.code),
        ]

    def text(self, colour: bool = False) -> str:
        """Return what `orch diff` prints.

        Args:
            colour: Whether to use ANSI colours.
        """
        return view.as_text(self._sections(), colour)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return view.as_html(self._sections())


def diff(
    a: str | Status, b: str | Status, *, full: bool = False, project: ProjectLike = None
) -> Difference:
    """Compare two XPs: their config, metrics, package versions and code.

    Args:
        a: An XP, by its status, its signature, a unique start of that, or a job id.
        b: The XP to compare it with.
        full: Whether to keep the whole patch of their code. Otherwise it is cut to a readable size.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        The difference, which prints as text, and whose `record()` is what `--json` prints.

    Raises:
        UsageError: If `a` or `b` names no XP.
    """
    project = find_project(project)
    first, second = observe_xps(project, [one_xp(a, project), one_xp(b, project)])
    notes = {}
    config, notes["config"] = compare_configs(first, second)
    packages, notes["packages"] = _compare_packages(first, second)
    metrics, notes["metrics"] = compare_metrics(first, second)
    code = compare_code(first, second, project.root, full)
    return Difference(first, second, config, code, packages, metrics, notes)


def _as_json(value: Any) -> Any:
    """Turn what only YAML can hold into text: dates, bytes, and keys that aren't text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _versions(status: Status) -> dict[str, str]:
    attempt = telling_attempt(status)
    if attempt is None:
        return {}
    return package_versions(Store.of(status.xp), attempt, container_of(attempt.spec))


def _compare_packages(a: Status, b: Status) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return the packages whose versions differ, or else a note that they aren't known."""
    versions = {a.sig: _versions(a), b.sig: _versions(b)}
    if unknown := [sig for sig in versions if not versions[sig]]:
        return {}, [f"No versions are recorded for {' or '.join(unknown)}."]
    sides = {"a": versions[a.sig], "b": versions[b.sig]}
    names = sorted({name for name, _ in sides["a"].items() ^ sides["b"].items()})
    packages = {
        name: {side: sides[side][name] for side in sides if name in sides[side]} for name in names
    }
    return packages, []
