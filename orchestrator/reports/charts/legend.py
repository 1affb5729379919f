"""A panel's legend as lines of aligned text."""

from collections.abc import Callable

from rich.cells import cell_len, set_cell_size

from ...text import printable
from .panel import Panel

MIN_NAME_WIDTH = 12
_NAME, _STATE = 1, 2


def cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(width - 3, 0)) + "..."


def legend_lines(panel: Panel, width: int, as_text: Callable[[str], str] = printable) -> list[str]:
    """Where it is narrow, names are cut and then columns dropped. A number is never cut."""
    rows = [list(map(as_text, row)) for row in panel.legend()]
    widths = {
        index: max(map(cell_len, cells)) for index, cells in enumerate(zip(*rows, strict=True))
    }
    name_width = widths.pop(_NAME)
    is_named = any(row[_NAME] for row in rows[1:])

    def room() -> int:
        return width - sum(widths.values()) - 2 * len(widths)

    if is_named and room() < min(name_width, 2 * MIN_NAME_WIDTH):
        del widths[_STATE]
    for index in (_STATE, *(index for index, title in enumerate(rows[0]) if title == "at")):
        if room() < (min(name_width, MIN_NAME_WIDTH) if is_named else -2):
            widths.pop(index, None)
    if is_named and room() >= min(name_width, MIN_NAME_WIDTH):
        widths[_NAME] = min(name_width, room())

    def cell(row: list[str], index: int) -> str:
        if index > _STATE:
            return row[index].rjust(widths[index])
        return set_cell_size(cut(row[index], widths[index]), widths[index])

    return ["  ".join(cell(row, index) for index in sorted(widths)) for row in rows]
