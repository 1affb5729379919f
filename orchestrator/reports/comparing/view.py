"""A difference of two XPs for people: as text for a terminal, and as HTML for a notebook."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...states.status import Status
from ...text import count, printable, shorten
from ..query.formats import MAX_CELL, escaped, shared_start
from .code import CodeDifference
from .config import KeyChange, written
from .metrics import MetricChange, Pair

if TYPE_CHECKING:
    from .difference import Difference

ABSENT = "(none)"
MAX_FILES_LISTED = 40
_TERMINAL = {"a": "31", "b": "32", "title": "1", "hunk": "36", "note": "33"}
_PAGE = {
    "a": "color:#d1453b",
    "b": "color:#2a9d4b",
    "title": "font-weight:bold",
    "hunk": "color:#3b8eea",
}


@dataclass
class _Section:
    title: str
    summary: str = ""
    headings: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patch: str = ""
    is_coloured: bool = False
    """Its columns A and B are what went and what came."""


def _around_the_change(a: str, b: str) -> list[str]:
    """Long values are cut so that where they first differ shows."""
    shared = shared_start([a, b])
    start = (
        max(0, shared - MAX_CELL // 3)
        if max(len(a), len(b)) > MAX_CELL and shared > MAX_CELL // 2
        else 0
    )
    return [shorten("..." * bool(start) + text[start:], MAX_CELL) for text in (a, b)]


def _config_row(change: KeyChange) -> list[str]:
    show = str if change.is_group else written
    cells = [show(change.sides[side]) if side in change.sides else ABSENT for side in "ab"]
    is_marked = not change.is_group or change.key.endswith(" (group)")
    return [change.key if is_marked else f"{change.key} (group)", *_around_the_change(*cells)]


def _config(difference: "Difference") -> list[_Section]:
    signed, excluded = (
        [_config_row(c) for c in difference.config if c.excluded == is_out]
        for is_out in (False, True)
    )
    notes = difference.notes["config"]
    first = _Section(
        "Config",
        "" if signed else "no difference" + " found" * bool(notes),
        ["key", "A", "B"],
        signed,
    )
    first.notes, first.is_coloured = notes, True
    second = _Section(
        "Config outside the signature", "", ["key", "A", "B"], excluded, is_coloured=True
    )
    return [first, second] if excluded else [first]


def _number(value: Any, form: str = ".5g") -> str:
    return format(value, form) if isinstance(value, float) else shorten(str(value), 30)


def _metric_row(name: str, which: str, pair: Pair, unit: str | None = None) -> list[str]:
    cells = [
        _number(pair.values[side]) + (f" ({unit} {pair.at[side]})" if unit else "")
        if side in pair.values
        else ABSENT
        for side in "ab"
    ]
    change = pair.difference
    return [
        name,
        which,
        *cells,
        "" if change is None else format(change, "+.4g") if change else "0",
    ]


def _metric_rows(metric: MetricChange) -> list[list[str]]:
    is_uneven = len(set(metric.last.at.values())) > 1
    rows = [_metric_row(metric.name, "last", metric.last, metric.unit if is_uneven else None)]
    if metric.level:
        rows.append(_metric_row("", f"{metric.unit} {metric.level.at['a']}", metric.level))
    if metric.best and metric.best.at != metric.last.at:
        rows.append(_metric_row("", f"best ({metric.mode})", metric.best, metric.unit))
    elif metric.best:
        rows[0][1] = "last, best"
    return rows


def _origin(side: dict[str, Any]) -> str:
    parts = [f"attempt {side['attempt']}"] if side["attempt"] is not None else ["no attempt"]
    if side["commit"]:
        branch = f" on {side['branch']}" if side["branch"] else ""
        parts.append(
            f"commit {side['commit'][:10]}{branch}" + " with changes" * bool(side["dirty"])
        )
    if side["snapshot"]:
        parts.append(f"snapshot {side['snapshot'].rpartition('/')[2]}")
    return ", ".join(parts)


def _code(code: CodeDifference) -> _Section:
    source = {"snapshots": "by their snapshots", "git": "by their commits and diffs"}.get(
        code.source or ""
    )
    if code.files:
        added, removed = (
            sum(f.added or 0 for f in code.files),
            sum(f.removed or 0 for f in code.files),
        )
        summary = f"{count(len(code.files), 'file')} changed, +{added:,} -{removed:,}, {source}"
    elif code.same is None:
        summary = "no difference in what is recorded, which is not all" if source else "not known"
    else:
        summary = f"the same, {source}" if code.same else "different, in ways that can't be shown"
    listed = code.files[:MAX_FILES_LISTED] if code.is_cut else code.files
    rows = [[f"A  {_origin(code.a)}"], [f"B  {_origin(code.b)}"]]
    rows += [[f.change, f.name, f.why_not_shown or f"+{f.added} -{f.removed}"] for f in listed]
    if more := len(code.files) - len(listed):
        rows.append([f"... and {more:,} more"])
    cut = ["Not all of the patch is shown. --full shows it, as does full=True."] * code.is_cut
    return _Section("Code", summary, [], rows, [*code.notes, *cut], code.patch or "")


def _xp_row(side: str, status: Status) -> list[str]:
    return [
        side,
        status.sig,
        str(status.state),
        count(status.epoch, "epoch"),
        (shorten(status.name, 100) + status.marks).strip(),
    ]


def _sections(difference: "Difference") -> list[_Section]:
    notes = difference.notes
    versions = [
        [name, *(sides.get(side, ABSENT) for side in "ab")]
        for name, sides in difference.packages.items()
    ]
    summary = "" if versions else "not known" if notes["packages"] else "the same"
    metrics = [row for metric in difference.metrics for row in _metric_rows(metric)]
    return [
        _Section("", rows=[_xp_row("A", difference.a), _xp_row("B", difference.b)]),
        *_config(difference),
        _Section("Metrics", "", ["metric", "", "A", "B", "B - A"], metrics, notes["metrics"]),
        _Section(
            "Packages",
            summary,
            ["package", "A", "B"],
            versions,
            notes["packages"],
            is_coloured=True,
        ),
        _code(difference.code),
    ]


def _patch_lines(patch: str) -> list[tuple[str, str]]:
    """Each line with its style."""
    lines, in_header = [], False
    for line in patch.split("\n")[:-1]:
        in_header = line.startswith("diff ") or (in_header and not line.startswith("@@"))
        style = "title" if in_header else {"-": "a", "+": "b", "@": "hunk"}.get(line[:1], "")
        lines.append((printable(line, keep="\t"), style))
    return lines


def _styles(section: _Section, row: list[str]) -> list[str]:
    return ["", "a", "b"] if section.is_coloured else [""] * len(row)


def as_text(difference: "Difference", colour: bool) -> str:
    def paint(text: str, style: str) -> str:
        return f"\x1b[{_TERMINAL[style]}m{text}\x1b[0m" if colour and style and text else text

    blocks = []
    for section in _sections(difference):
        lines = [
            paint(section.title, "title") + f": {section.summary}" * bool(section.summary)
        ] * bool(section.title)
        headings = [section.headings] if section.headings and section.rows else []
        table = [[printable(cell) for cell in row] for row in (*headings, *section.rows)]
        widths = [
            max(map(len, column))
            for column in zip(*(row for row in table if len(row) > 1), strict=True)
        ]
        for row in table:
            cells = zip(row, _styles(section, row), widths or [0], strict=False)
            line = "  ".join(
                paint(cell, style) + " " * (width - len(cell)) for cell, style, width in cells
            )
            lines.append(("  " * bool(section.title) + line).rstrip())
        lines += [f"  {paint(printable(note), 'note')}" for note in section.notes]
        lines += [""] * bool(section.patch) + [paint(*line) for line in _patch_lines(section.patch)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _tag(name: str, text: str, style: str = "", more: str = "") -> str:
    return f'<{name} style="text-align:left;{_PAGE.get(style, "")}"{more}>{escaped(text)}</{name}>'


def as_html(difference: "Difference") -> str:
    parts = []
    for section in _sections(difference):
        if section.title:
            parts.append(_tag("h4", section.title + f": {section.summary}" * bool(section.summary)))
        if section.rows:
            rows = ["".join(_tag("th", heading) for heading in section.headings)] * bool(
                section.headings
            )
            for row in section.rows:
                span = ' colspan="3"' * (len(row) == 1)
                rows.append(
                    "".join(
                        _tag("td", *cell, span)
                        for cell in zip(row, _styles(section, row), strict=True)
                    )
                )
            parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
        parts += [_tag("p", note) for note in section.notes]
        if section.patch:
            parts.append(
                "<pre>"
                + "\n".join(_tag("span", *line) for line in _patch_lines(section.patch))
                + "</pre>"
            )
    return f"<div>{''.join(parts)}</div>"
