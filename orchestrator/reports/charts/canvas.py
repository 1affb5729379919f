"""A grid of characters to draw lines on. Terminal plotting libraries take too long to import."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from ...util.tables import paint
from .panel import Point

BRAILLE = "⠀"
"""As a mark, this empty character stands for dots, of which a character has two by four."""
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def _between(start: tuple[int, int], end: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Yield the dots of a straight line."""
    across, down = end[0] - start[0], end[1] - start[1]
    steps = max(abs(across), abs(down), 1)
    for step in range(steps + 1):
        yield start[0] + round(across * step / steps), start[1] + round(down * step / steps)


class Canvas:
    """Its points go from 0 to 1, rightwards and upwards. What lies outside is cut off."""

    def __init__(self, columns: int, rows: int) -> None:
        self.columns, self.rows = columns, rows
        self._cells = [[(" ", "")] * columns for _ in range(rows)]
        """Each character with its style."""

    def _dot_of(self, point: Point) -> tuple[int, int]:
        x, y = point
        return round(x * (2 * self.columns - 1)), round((1 - y) * (4 * self.rows - 1))

    def cell_of(self, point: Point) -> tuple[int, int]:
        """Return a point's column, and its row from the top."""
        across, down = self._dot_of(point)
        return across // 2, down // 4

    def _set(self, across: int, down: int, mark: str, style: str) -> None:
        column, row = across // 2, down // 4
        if not (0 <= column < self.columns and 0 <= row < self.rows):
            return
        if mark == BRAILLE:
            character, its_style = self._cells[row][column]
            dots = ord(character if its_style == style else BRAILLE)
            mark = chr(dots | _DOT_BITS[down % 4][across % 2])
        self._cells[row][column] = mark, style

    def draw(self, points: Sequence[Point], mark: str, style: str) -> None:
        """Join points with a line of one character, over what is there."""
        dots = [dot for dot, _ in groupby(map(self._dot_of, points))]
        for start, end in pairwise([dots[0], *dots]):
            for across, down in _between(start, end):
                self._set(across, down, mark, style)

    def lines(self) -> Iterator[str]:
        for cells in self._cells:
            runs = groupby(cells, key=lambda cell: cell[1])
            yield "".join(paint("".join(cell[0] for cell in run), style) for style, run in runs)
