"""Rows for a terminal, a spreadsheet, a Markdown page and a notebook. In each, users' text stays text."""

import csv
import html
import io
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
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
    name: str
    kind: str
    """"fact", "config" or "metric"."""
    is_asked_for: bool = False


def _spelled(value: Any, heading: Heading) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and heading.kind == "fact":
        return ("; " if heading.name == "notes" else ",").join(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return str(value)


def cell(value: Any, heading: Heading) -> str:
    """A metric is rounded. A setting never is, since two that differ would look alike."""
    is_rounded = heading.kind == "metric" and isinstance(value, float)
    return printable(
        (f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}")
        if is_rounded
        else _spelled(value, heading)
    )


def with_joined_means(
    headings: Sequence[Heading], rows: Rows
) -> tuple[list[Heading], list[dict[str, Any]]]:
    """One column for each metric: `2.1 ± 0.03`, with the count if some of the group's XPs lack the metric."""
    means = [one for one in headings if one.kind == "metric" and one.name.endswith(".mean")]
    joined = [Heading(one.name.removesuffix(".mean"), one.kind, one.is_asked_for) for one in means]

    def text(row: dict[str, Any], heading: Heading) -> str:
        mean, deviation, number = (
            row[f"{heading.name}.{part}"] for part in ("mean", "std", "count")
        )
        spread = f" ± {deviation:.2g}" if deviation is not None and math.isfinite(mean) else ""
        return cell(mean, heading) + spread + f" (of {number})" * (0 < number < row["count"])

    others = [one for one in headings if one.kind != "metric"]
    return [*others, *joined], [row | {one.name: text(row, one) for one in joined} for row in rows]


def _expendable(headings: Sequence[Heading]) -> list[int]:
    """Of the columns that weren't asked for, further metrics go first, then facts, then settings from the right."""
    metrics = [index for index, one in enumerate(headings) if one.kind == "metric"]
    main = min(
        metrics,
        key=lambda i: (not headings[i].is_asked_for, "valid" not in headings[i].name),
        default=None,
    )

    def worth(index: int) -> tuple[int, bool, int]:
        one = headings[index]
        rank = (
            3
            if index == main or one.name == "state"
            else ("metric", "fact", "config").index(one.kind)
        )
        return rank, not one.name.startswith("train."), -index

    unasked = [index for index, heading in enumerate(headings) if not heading.is_asked_for]
    return sorted(unasked, key=worth)


def shared_start(texts: Sequence[str]) -> int:
    """How many characters they all begin with."""
    first, last = min(texts, default=""), max(texts, default="")
    return next(
        (at for at, (x, y) in enumerate(zip(first, last, strict=False)) if x != y), len(first)
    )


def _shortened(cells: list[str]) -> list[str]:
    """Values that differ never look alike. Paths often differ only at their ends."""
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
    columns = []
    for one in headings:
        cells = [printable(one.name), *(cell(row[one.name], one) for row in rows)]
        columns.append(
            cells if one.is_asked_for else [*_shortened(cells[:1]), *_shortened(cells[1:])]
        )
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
    if is_number(value) and value != -math.inf:
        return repr(value)
    text = printable(_spelled(value, heading))
    return f"'{text}" if _ALTERED_NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def as_csv(headings: Sequence[Heading], rows: Rows) -> str:
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(_for_a_spreadsheet(one.name, one) for one in headings)
    writer.writerows([_for_a_spreadsheet(row[one.name], one) for one in headings] for row in rows)
    text = output.getvalue()
    return (
        text if text.isascii() else f"\ufeff{text}"
    )  # Without the mark, Excel reads UTF-8 as Latin-1.


def as_markdown(headings: Sequence[Heading], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False) for text in cells)
        return f"| {' | '.join(escaped)} |"

    rule = line(["---:" if one.kind == "metric" else "---" for one in headings])
    body = (line([cell(row[one.name], one) for one in headings]) for row in rows)
    return "\n".join([line([printable(one.name) for one in headings]), rule, *body])


def escaped(text: str) -> str:
    """For a notebook, which also typesets whatever stands between dollar signs, unless an element divides them."""
    return re.sub(r"\$|\\", r"<span>\g<0></span>", html.escape(printable(text, keep="\n\t")))


def html_table(
    titles: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Collection[int] = (),
    notes: Sequence[str] = (),
) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        parts = (
            f'<{tag} style="text-align:{"right" if index in numeric else "left"}">{escaped(text)}</{tag}>'
            for index, text in enumerate(cells)
        )
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    below = "".join(f"<p>{escaped(note)}</p>" for note in notes)
    return f"<table><thead>{line('th', titles)}</thead><tbody>{body}</tbody></table>{below}"


def as_html(headings: Sequence[Heading], rows: Rows, notes: Sequence[str] = ()) -> str:
    cells = [[cell(row[one.name], one) for one in headings] for row in rows]
    metrics = {index for index, one in enumerate(headings) if one.kind == "metric"}
    return html_table([one.name for one in headings], cells, metrics, notes)
