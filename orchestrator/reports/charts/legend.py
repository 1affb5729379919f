"""A panel's legend as lines of aligned text."""

from collections.abc import Callable

from ...util.tables import GAP, align, column_widths, crop, table_width
from .panel import Panel

MIN_NAME_WIDTH = 12
_NAME, _STATE = 1, 2


def legend_lines(panel: Panel, width: int, as_text: Callable[[str], str]) -> list[str]:
    """Return the titles and a line for each curve, with every cell passed through `as_text`.

    Where it is narrow, the state goes first, then the `at` columns, and last the names. Names are
    cut to the room that is left, and numbers never.
    """
    rows = [[as_text(cell) for cell in row] for row in panel.legend()]
    widths = dict(enumerate(column_widths(rows)))
    numbers = range(_STATE + 1, len(widths))
    name_width = widths.pop(_NAME)
    has_names = any(row[_NAME] for row in rows[1:])

    def has_room_for(name_columns: int) -> bool:
        needed = min(name_width, name_columns) + GAP if has_names else 0
        return table_width(widths.values()) + needed <= width

    if not has_room_for(2 * MIN_NAME_WIDTH):
        del widths[_STATE]
    for column in numbers:
        if rows[0][column] == "at" and not has_room_for(MIN_NAME_WIDTH):
            del widths[column]
    if has_names and has_room_for(MIN_NAME_WIDTH):
        widths[_NAME] = width - table_width(widths.values()) - GAP
        for row in rows:
            row[_NAME] = crop(row[_NAME], widths[_NAME])
    return align(rows, columns=sorted(widths), right=numbers)
