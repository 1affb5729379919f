"""A listing's rows as text, CSV, Markdown and HTML. In each, users' text stays plain text."""

import csv
import html
import io
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...experiment.history import is_number
from ...text import printable, shorten
from ...util.tables import align, column_widths, columns_that_fit
from ..summary import STATE_STYLES

STATISTICS = ("mean", "std", "count")
"""The columns that each metric has in a table of means."""
MAX_CELL = 60
MAX_DISPLAYED = 100
"""Rows, in a notebook."""
_FORMULA = re.compile(r"(^|;)(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
"""Where commas mark decimals, a spreadsheet starts a new cell at a semicolon."""
_ALTERED_NUMBER = re.compile(r"0[0-9]+|[0-9]+[eE][0-9]+|[0-9]{12,}")
"""Text, such as one signature in sixty, that a spreadsheet would turn into another number."""
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")

Rows = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Heading:
    """A column of a listing."""

    name: str
    kind: str
    """"fact", "config" or "metric"."""
    is_asked_for: bool = False
    """The query names it, so it is neither shortened nor dropped."""


def _spelled(value: Any, heading: Heading) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and heading.kind == "fact":
        return ("; " if heading.name == "notes" else ",").join(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return str(value)


def cell(value: Any, heading: Heading) -> str:
    """Return a value as text. Only metrics are rounded: settings that differ must look so."""
    if heading.kind == "metric" and isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
    return printable(_spelled(value, heading))


def with_joined_means(
    headings: Sequence[Heading], rows: Rows
) -> tuple[list[Heading], list[dict[str, Any]]]:
    """Join each metric's statistics into one column, as in `2.1 ± 0.03 (of 4)`."""
    joined = [
        replace(heading, name=heading.name.removesuffix(".mean"))
        for heading in headings
        if heading.kind == "metric" and heading.name.endswith(".mean")
    ]
    others = [heading for heading in headings if heading.kind != "metric"]
    rows = [row | {heading.name: _mean_cell(row, heading) for heading in joined} for row in rows]
    return [*others, *joined], rows


def _mean_cell(row: dict[str, Any], heading: Heading) -> str:
    mean, deviation, number = (row[f"{heading.name}.{part}"] for part in STATISTICS)
    text = cell(mean, heading)
    if deviation is not None and math.isfinite(mean):
        text += f" ± {deviation:.2g}"
    if 0 < number < row["count"]:  # Some of the group's XPs lack the metric.
        text += f" (of {number})"
    return text


def _expendable(headings: Sequence[Heading]) -> list[int]:
    """Return the columns to drop, in order: minor metrics, facts, then settings from the right."""
    main_metric = min(
        (heading for heading in headings if heading.kind == "metric"),
        key=lambda heading: (not heading.is_asked_for, "valid" not in heading.name),
        default=None,
    )

    def worth(index: int) -> tuple[bool, int, bool, int]:
        heading = headings[index]
        is_essential = heading is main_metric or heading.name == "state"
        rank = 0 if is_essential else ("metric", "fact", "config").index(heading.kind)
        return is_essential, rank, not heading.name.startswith("train."), -index

    unasked = [index for index, heading in enumerate(headings) if not heading.is_asked_for]
    return sorted(unasked, key=worth)


def shared_start(texts: Sequence[str]) -> int:
    """Return how many characters the texts all begin with."""
    first, last = min(texts, default=""), max(texts, default="")
    for index, (character, other) in enumerate(zip(first, last, strict=False)):
        if character != other:
            return index
    return len(first)


def _shortened(cells: list[str]) -> list[str]:
    """Cut long cells at their ends, or else their starts, unless that makes two look alike."""
    long = [text for text in cells if len(text) > MAX_CELL]
    start = max(0, shared_start(long) - MAX_CELL // 3)
    heads = [shorten(text, MAX_CELL) for text in cells]
    tails = [
        shorten(f"...{text[start:]}", MAX_CELL) if len(text) > MAX_CELL else text for text in cells
    ]
    return next((cut for cut in (heads, tails) if len(set(cut)) == len(set(cells))), cells)


def as_text(
    headings: Sequence[Heading], rows: Rows, width: int | None = None, colour: bool = False
) -> str:
    """Return a table for a terminal. Columns that were not asked for give way to the `width`."""
    columns = []
    for heading in headings:
        title, cells = [printable(heading.name)], [cell(row[heading.name], heading) for row in rows]
        if not heading.is_asked_for:
            title, cells = _shortened(title), _shortened(cells)
        columns.append(title + cells)
    table = list(zip(*columns, strict=True))
    kept = list(range(len(headings)))
    if width:
        kept = columns_that_fit(column_widths(table), width, _expendable(headings))

    def style(row: int, column: int) -> str:
        if row == 0:
            return "bold"
        return STATE_STYLES.get(table[row][column], "") if headings[column].name == "state" else ""

    lines = align(table, columns=kept, style=style if colour else None)
    if hidden := [columns[index][0] for index in range(len(headings)) if index not in kept]:
        lines.append(
            f"Too narrow to show: {shorten(', '.join(hidden), 300)}. Choose with --columns."
        )
    return "\n".join(lines)


def _for_a_spreadsheet(value: Any, heading: Heading) -> str:
    """Return a CSV field that a spreadsheet neither runs as a formula nor alters."""
    if is_number(value) and value != -math.inf:
        return repr(value)
    text = printable(_spelled(value, heading))
    return f"'{text}" if _ALTERED_NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def as_csv(headings: Sequence[Heading], rows: Rows) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_for_a_spreadsheet(heading.name, heading) for heading in headings)
    writer.writerows(
        [_for_a_spreadsheet(row[heading.name], heading) for heading in headings] for row in rows
    )
    text = output.getvalue()
    # Without the byte order mark, Excel reads UTF-8 as Latin-1.
    return text if text.isascii() else f"\ufeff{text}"


def as_markdown(headings: Sequence[Heading], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False) for text in cells)
        return f"| {' | '.join(escaped)} |"

    rule = line(["---:" if heading.kind == "metric" else "---" for heading in headings])
    body = (line([cell(row[heading.name], heading) for heading in headings]) for row in rows)
    return "\n".join([line([printable(heading.name) for heading in headings]), rule, *body])


def escaped(text: str) -> str:
    """Escape text for a notebook, which would also typeset what stands between dollar signs."""
    return re.sub(r"\$|\\", r"<span>\g<0></span>", html.escape(printable(text, keep="\n\t")))


def html_table(
    titles: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Collection[int] = (),
    notes: Sequence[str] = (),
) -> str:
    """Return a table for a notebook. The `numeric` columns are aligned to the right."""

    def line(tag: str, cells: Sequence[str]) -> str:
        parts = []
        for index, text in enumerate(cells):
            side = "right" if index in numeric else "left"
            parts.append(f'<{tag} style="text-align:{side}">{escaped(text)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    below = "".join(f"<p>{escaped(note)}</p>" for note in notes)
    return f"<table><thead>{line('th', titles)}</thead><tbody>{body}</tbody></table>{below}"


def as_html(headings: Sequence[Heading], rows: Rows, notes: Sequence[str] = ()) -> str:
    cells = [[cell(row[heading.name], heading) for heading in headings] for row in rows]
    metrics = {index for index, heading in enumerate(headings) if heading.kind == "metric"}
    return html_table([heading.name for heading in headings], cells, metrics, notes)
