"""The difference of two XPs in sections, as text for a terminal and as HTML for a notebook."""

from dataclasses import dataclass, field
from typing import Any

from ...states.status import Status
from ...text import count, printable, shorten
from ...util.tables import align, paint
from ..query.formats import MAX_CELL, escaped, shared_start
from .code import CodeDifference
from .config import KeyChange, written
from .metrics import MetricChange, Pair

ABSENT = "(none)"
MAX_FILES_LISTED = 40
_CSS = {
    "red": "color:#d1453b",
    "green": "color:#2a9d4b",
    "bold": "font-weight:bold",
    "cyan": "color:#3b8eea",
}
"""What each of the terminal's styles is on a page."""
_PATCH_STYLES = {"-": "red", "+": "green", "@": "cyan"}
_SOURCES = {"snapshots": "by their snapshots", "git": "by their commits and diffs"}


@dataclass
class DiffSection:
    """One part of the view. Its fields are in the order in which they are shown."""

    title: str = ""
    summary: str = ""
    intro: list[str] = field(default_factory=list)
    headings: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patch: str = ""
    styles: dict[int, str] = field(default_factory=dict)
    """By column."""


def _sides_section(title: str, heading: str, rows: list[list[str]]) -> DiffSection:
    """A table of a name, the value that went and the value that came."""
    return DiffSection(
        title, headings=[heading, "A", "B"], rows=rows, styles={1: "red", 2: "green"}
    )


def _around_the_change(a: str, b: str) -> list[str]:
    """Cut two long values so that the place where they first differ shows."""
    shared = shared_start([a, b])
    if max(len(a), len(b)) > MAX_CELL and shared > MAX_CELL // 2:
        start = shared - MAX_CELL // 3
        a, b = f"...{a[start:]}", f"...{b[start:]}"
    return [shorten(a, MAX_CELL), shorten(b, MAX_CELL)]


def _config_row(change: KeyChange) -> list[str]:
    show = str if change.is_group else written
    cells = [show(change.sides[side]) if side in change.sides else ABSENT for side in "ab"]
    key = change.key
    if change.is_group and not key.endswith(" (group)"):
        key += " (group)"
    return [key, *_around_the_change(*cells)]


def config_sections(changes: list[KeyChange], notes: list[str]) -> list[DiffSection]:
    """Return the keys in the signature, and if any differ, those outside it."""
    signed = [_config_row(change) for change in changes if not change.excluded]
    excluded = [_config_row(change) for change in changes if change.excluded]
    section = _sides_section("Config", "key", signed)
    section.notes = notes
    if not signed:
        section.summary = "no difference found" if section.notes else "no difference"
    if not excluded:
        return [section]
    return [section, _sides_section("Config outside the signature", "key", excluded)]


def _metric_cell(pair: Pair, side: str, unit: str | None) -> str:
    if side not in pair.values:
        return ABSENT
    value = pair.values[side]
    text = f"{value:.5g}" if isinstance(value, float) else shorten(str(value), 30)
    return f"{text} ({unit} {pair.at[side]})" if unit else text


def _metric_row(name: str, which: str, pair: Pair, unit: str | None = None) -> list[str]:
    """With a unit, each value is followed by the epoch or step that it is from."""
    change = ""
    if pair.difference is not None:
        change = f"{pair.difference:+.4g}" if pair.difference else "0"
    return [name, which, _metric_cell(pair, "a", unit), _metric_cell(pair, "b", unit), change]


def _metric_rows(metric: MetricChange) -> list[list[str]]:
    is_uneven = len(set(metric.last.at.values())) > 1
    last_is_best = metric.best is not None and metric.best.at == metric.last.at
    which = "last, best" if last_is_best else "last" if metric.last.at else ""
    rows = [_metric_row(metric.name, which, metric.last, metric.unit if is_uneven else None)]
    if metric.level:
        rows.append(_metric_row("", f"{metric.unit} {metric.level.at['a']}", metric.level))
    if metric.best and not last_is_best:
        rows.append(_metric_row("", f"best ({metric.mode})", metric.best, metric.unit))
    return rows


def metrics_section(metrics: list[MetricChange], notes: list[str]) -> DiffSection:
    return DiffSection(
        "Metrics",
        headings=["metric", "", "A", "B", "B - A"],
        rows=[row for metric in metrics for row in _metric_rows(metric)],
        notes=notes,
    )


def packages_section(packages: dict[str, dict[str, str]], notes: list[str]) -> DiffSection:
    rows = [
        [name, versions.get("a", ABSENT), versions.get("b", ABSENT)]
        for name, versions in packages.items()
    ]
    section = _sides_section("Packages", "package", rows)
    section.notes = notes
    if not rows:
        section.summary = "not known" if section.notes else "the same"
    return section


def _origin(side: dict[str, Any]) -> str:
    """Say where one side's code comes from."""
    parts = ["no attempt" if side["attempt"] is None else f"attempt {side['attempt']}"]
    if side["commit"]:
        branch = f" on {side['branch']}" if side["branch"] else ""
        changes = " with changes" if side["dirty"] else ""
        parts.append(f"commit {side['commit'][:10]}{branch}{changes}")
    if side["snapshot"]:
        parts.append(f"snapshot {side['snapshot'].rpartition('/')[2]}")
    return ", ".join(parts)


def _code_summary(code: CodeDifference) -> str:
    source = _SOURCES.get(code.source or "")
    if code.files:
        added = sum(file.added or 0 for file in code.files)
        removed = sum(file.removed or 0 for file in code.files)
        return f"{count(len(code.files), 'file')} changed, +{added:,} -{removed:,}, {source}"
    if code.same is None:
        return "no difference in what is recorded, which is not all" if source else "not known"
    return f"the same, {source}" if code.same else "different, in ways that can't be shown"


def code_section(code: CodeDifference) -> DiffSection:
    listed = code.files[:MAX_FILES_LISTED] if code.is_cut else code.files
    notes = list(code.notes)
    if len(listed) < len(code.files):
        notes.insert(0, f"... and {len(code.files) - len(listed):,} more")
    if code.is_cut:
        notes.append("Not all of the patch is shown. --full shows it, as does full=True.")
    return DiffSection(
        "Code",
        _code_summary(code),
        intro=[f"A  {_origin(code.a)}", f"B  {_origin(code.b)}"],
        rows=[
            [file.change, file.name, file.why_not_shown or f"+{file.added} -{file.removed}"]
            for file in listed
        ],
        notes=notes,
        patch=code.patch or "",
    )


def _xp_row(side: str, status: Status) -> list[str]:
    name = (shorten(status.name, 100) + status.marks).strip()
    return [side, status.sig, str(status.state), count(status.epoch, "epoch"), name]


def xps_section(a: Status, b: Status) -> DiffSection:
    return DiffSection(rows=[_xp_row("A", a), _xp_row("B", b)])


def _patch_lines(patch: str) -> list[tuple[str, str]]:
    """Return each line of a patch with its style."""
    lines, in_header = [], False
    for line in patch.split("\n")[:-1]:
        in_header = line.startswith("diff ") or (in_header and not line.startswith("@@"))
        style = "bold" if in_header else _PATCH_STYLES.get(line[:1], "")
        lines.append((printable(line, keep="\t"), style))
    return lines


def _section_text(section: DiffSection, colour: bool) -> str:
    def painted(text: str, style: str) -> str:
        return paint(text, style) if colour else text

    rows = [section.headings, *section.rows] if section.headings and section.rows else section.rows
    style = (lambda _, column: section.styles.get(column, "")) if colour else None
    lines = [
        *map(printable, section.intro),
        *align(rows, style=style),
        *(painted(printable(note), "yellow") for note in section.notes),
    ]
    if section.title:
        summary = f": {section.summary}" if section.summary else ""
        lines = [painted(section.title, "bold") + summary, *(f"  {line}" for line in lines)]
    if section.patch:
        lines += ["", *(painted(*line) for line in _patch_lines(section.patch))]
    return "\n".join(lines)


def as_text(sections: list[DiffSection], colour: bool) -> str:
    """Return what `orch diff` prints."""
    return "\n\n".join(_section_text(section, colour) for section in sections)


def _element(tag: str, text: str, style: str = "") -> str:
    return f'<{tag} style="text-align:left;{_CSS.get(style, "")}">{escaped(text)}</{tag}>'


def _table_html(section: DiffSection) -> str:
    rows = [[_element("th", heading) for heading in section.headings]] if section.headings else []
    for row in section.rows:
        cells = enumerate(row)
        rows.append([_element("td", cell, section.styles.get(at, "")) for at, cell in cells])
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"


def as_html(sections: list[DiffSection]) -> str:
    """Return what a notebook shows."""
    parts = []
    for section in sections:
        if section.title:
            parts.append(_element("h4", ": ".join(filter(None, [section.title, section.summary]))))
        parts += [_element("p", line) for line in section.intro]
        if section.rows:
            parts.append(_table_html(section))
        parts += [_element("p", note) for note in section.notes]
        if section.patch:
            lines = "\n".join(_element("span", *line) for line in _patch_lines(section.patch))
            parts.append(f"<pre>{lines}</pre>")
    return f"<div>{''.join(parts)}</div>"
