"""A finished plot, and the forms that it takes: text, an image, a figure and JSON."""

import base64
import os
import shutil
import sys
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...text import printable, shorten
from ...util import records
from ...util.tables import takes_colour
from . import image, terminal
from .panel import Panel

MIN_HEIGHT, MAX_HEIGHT = 11, 21
MAX_WIDTH = 160


def image_format(path: str | os.PathLike[str]) -> str:
    """Return the format that a file's name asks for, or raise UsageError."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in image.FORMATS:
        raise UsageError(
            f"A plot can't be saved as {shorten(str(path), 200)!r}. End the name with .png or .svg."
        )
    return kind


@dataclass(repr=False)
class Plot:
    """What `plot` returns. It prints as text, and with matplotlib a notebook shows an image."""

    panels: list[Panel]
    shared_name: str
    """What the names of all its XPs have in common."""
    notes: list[str]
    """What was left out, and why."""

    def _heading(self) -> list[str]:
        if not self.shared_name:
            return []
        sigs = {line.sig for panel in self.panels for line in panel.lines}
        return [f"{'All with' if len(sigs) > 1 else 'With'}: {shorten(self.shared_name, 300)}"]

    def text(self, width: int | None = None, *, colour: bool = False, unicode: bool = True) -> str:
        """Return the charts and their legends, without the notes.

        Args:
            width: In characters. By default, the terminal's.
            colour: Whether to use ANSI colours.
            unicode: Whether to use characters beyond ASCII.
        """
        if not self.panels:
            return ""
        columns, rows = shutil.get_terminal_size((100, 40))
        spare_rows = rows - 3 - len(self.notes) - sum(len(panel.lines) + 3 for panel in self.panels)
        height = max(MIN_HEIGHT, min(spare_rows // len(self.panels), MAX_HEIGHT))
        width = width or min(columns, MAX_WIDTH)
        charts = [terminal.draw(panel, width, height, colour, unicode) for panel in self.panels]
        heading = [terminal.fitted(line, width, unicode) for line in self._heading()]
        return "\n".join([*heading, "\n\n".join(map("\n".join, charts))])

    def print(self) -> None:
        """Print the charts, in colour and with Unicode as far as the standard output takes them."""
        if self.panels:
            colour, unicode = takes_colour(sys.stdout), terminal.takes_unicode(sys.stdout)
            print(self.text(colour=colour, unicode=unicode), flush=True)

    def figure(self) -> Any:
        """Return a new `matplotlib.figure.Figure`, which pyplot knows nothing of.

        Raises:
            UsageError: If there is nothing to draw, or matplotlib is not installed.
        """
        if not self.panels:
            raise UsageError(f"There is nothing to draw. {' '.join(self.notes)}")
        return image.build_figure(self.panels, [*self._heading(), *self.notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plot as an image.

        Args:
            path: A file whose name ends in .png or .svg.
        """
        kind = image_format(path)
        Path(path).expanduser().write_bytes(image.render(self.figure(), kind))

    def record(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        curves = [
            {"metric": panel.metric, "sig": line.sig, "name": line.name, "state": line.state}
            | asdict(line.curve)
            for panel in self.panels
            for line in panel.lines
        ]
        record = {"shared_name": self.shared_name, "curves": curves, "notes": self.notes}
        return records.strict(record)

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.text(), *map(printable, self.notes)]))

    def _repr_png_(self) -> str | None:
        if not self.panels or not find_spec("matplotlib"):
            return None
        return base64.b64encode(image.render(self.figure(), "png")).decode()
