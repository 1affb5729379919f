"""What differs between two XPs: config, code, package versions and metrics."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ...backends.registry import container_of
from ...experiment.store import Store
from ...project.discovery import find_project
from ...snapshot.code.provenance import package_versions
from ...states.lookup import ProjectLike, observe_xps
from ...states.ran_with import telling_attempt
from ...states.status import Status
from ...text import some
from ...util import records
from ..targets import one_xp
from .code import CodeDifference, compare_code
from .config import KeyChange, compare_configs, written
from .metrics import MetricChange, compare_metrics


def _plain(value: Any) -> Any:
    """YAML has dates, bytes and keys that aren't text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _metric_record(metric: MetricChange) -> dict[str, Any]:
    best = metric.best and metric.best.record() | {"mode": metric.mode}
    return metric.last.record() | {
        "unit": metric.unit,
        "best": best,
        "level": metric.level and metric.level.record(),
    }


@dataclass(repr=False)
class Difference:
    """It prints as `orch diff` does, displays in a notebook, and `record()` is what `--json` prints."""

    a: Status
    b: Status
    config: list[KeyChange]
    code: CodeDifference
    packages: dict[str, dict[str, str]]
    metrics: list[MetricChange]
    notes: dict[str, list[str]]
    """What the config, the packages and the metrics above don't tell."""

    def record(self) -> dict[str, Any]:
        code = dataclasses.asdict(self.code)
        unshown = [
            f"{file.name} ({file.why_not_shown})" for file in self.code.files if file.why_not_shown
        ]
        notes = code.pop("notes") + [f"The patch leaves out {some(unshown)}."] * bool(unshown)
        notes += [
            f"The patch is cut short: `orch diff {self.a.sig} {self.b.sig} --full` has it all."
        ] * code["is_cut"]
        code["note"] = " ".join(notes) or None
        return records.strict(
            {
                "a": self.a.sig,
                "b": self.b.sig,
                "config": {change.key: _plain(change.sides) for change in self.config},
                "written": {
                    one.key: {side: written(one.sides[side]) for side in one.sides}
                    for one in self.config
                },
                "excluded": [change.key for change in self.config if change.excluded],
                "groups": [change.key for change in self.config if change.is_group],
                "code": code,
                "packages": self.packages,
                "metrics": {metric.name: _metric_record(metric) for metric in self.metrics},
                "notes": self.notes,
            }
        )

    def __getitem__(self, key: str) -> Any:
        return self.record()[key]

    def text(self, colour: bool = False) -> str:
        from .view import as_text

        return as_text(self, colour)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from .view import as_html

        return as_html(self)


def _versions(status: Status) -> dict[str, str]:
    attempt = telling_attempt(status)
    if attempt is None:
        return {}
    return package_versions(Store.of(status.xp), attempt, container_of(attempt.spec))


def _compare_packages(a: Status, b: Status) -> tuple[dict[str, dict[str, str]], list[str]]:
    first, second = _versions(a), _versions(b)
    if unknown := dict.fromkeys(
        status.sig for status, versions in ((a, first), (b, second)) if not versions
    ):
        return {}, [f"No versions are recorded for {' or '.join(unknown)}."]
    names = sorted({name for name, _ in first.items() ^ second.items()})
    return {
        name: {side: one[name] for side, one in (("a", first), ("b", second)) if name in one}
        for name in names
    }, []


def diff(
    a: str | Status, b: str | Status, *, full: bool = False, project: ProjectLike = None
) -> Difference:
    """Compare two XPs, each given by its status, its signature, a unique start of that, or a job id.

    The patch of their code is cut to a readable length unless `full` is set.
    """
    project = find_project(project)
    first, second = observe_xps(project, [one_xp(a, project), one_xp(b, project)])
    notes = {}
    config, notes["config"] = compare_configs(first, second)
    packages, notes["packages"] = _compare_packages(first, second)
    metrics, notes["metrics"] = compare_metrics(first, second)
    return Difference(
        first,
        second,
        config,
        compare_code(first, second, project.root, full),
        packages,
        metrics,
        notes,
    )
