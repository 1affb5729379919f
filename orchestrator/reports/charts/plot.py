"""A finished plot, and the forms that it takes."""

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
    if (kind := Path(path).suffix.lower().removeprefix(".")) not in image.FORMATS:
        raise UsageError(
            f"A plot can't be saved as {shorten(str(path), 200)!r}. End the name with .png or .svg."
        )
    return kind


@dataclass(repr=False)
class Plot:
    """A notebook shows it as an image, or without matplotlib as text. `print` shows it as text."""

    panels: list[Panel]
    shared_name: str
    """What the names of all its XPs have in common."""
    notes: list[str]
    """What was left out, and why."""

    def _heading(self) -> list[str]:
        several = len({line.sig for panel in self.panels for line in panel.lines}) > 1
        return (
            [f"{'All with' if several else 'With'}: {shorten(self.shared_name, 300)}"]
            if self.shared_name
            else []
        )

    def text(self, width: int | None = None, *, colour: bool = False, unicode: bool = True) -> str:
        """The charts and their legends, without the notes. By default they fit the terminal."""
        columns, rows = shutil.get_terminal_size((100, 40))
        spare = rows - 3 - len(self.notes) - sum(len(panel.lines) + 3 for panel in self.panels)
        height = max(MIN_HEIGHT, min(spare // max(len(self.panels), 1), MAX_HEIGHT))
        width = width or min(columns, MAX_WIDTH)
        drawn = [
            "\n".join(terminal.draw(panel, width, height, colour, unicode)) for panel in self.panels
        ]
        heading = [terminal.fitted(line, width, unicode) for line in self._heading()]
        return "\n".join([*heading, "\n\n".join(drawn)]) if drawn else ""

    def print(self) -> None:
        """In colour and with Unicode, as far as the standard output takes them."""
        if text := self.text(
            colour=takes_colour(sys.stdout), unicode=terminal.takes_unicode(sys.stdout)
        ):
            print(text, flush=True)

    def figure(self) -> Any:
        """A new `matplotlib.figure.Figure`, which pyplot knows nothing of."""
        if not self.panels:
            raise UsageError(f"There is nothing to draw. {' '.join(self.notes)}")
        return image.build_figure(self.panels, [*self._heading(), *self.notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """As PNG or SVG, by the name's ending."""
        kind = image_format(path)
        Path(path).expanduser().write_bytes(image.render(self.figure(), kind))

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        curves = [
            {
                "metric": panel.metric,
                "sig": line.sig,
                "name": line.name,
                "state": line.state,
                **asdict(line.curve),
            }
            for panel in self.panels
            for line in panel.lines
        ]
        return records.strict(
            {"shared_name": self.shared_name, "curves": curves, "notes": self.notes}
        )

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.text(), *map(printable, self.notes)]))

    __repr__ = __str__

    def _repr_png_(self) -> str | None:
        if not self.panels or not find_spec("matplotlib"):
            return None
        return base64.b64encode(image.render(self.figure(), "png")).decode()
