"""The decorator of a grid function, and the columns of its table."""

from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

from ..project.project import Project
from ..reports.table import Column, last_metrics
from ..scheduling.wanted import WantedXP
from ..states.status import History, Status
from ..util.extensions import EXPLORER_ADAPTERS
from .launcher import Launcher


class Explorer:
    """Decorates a grid file's `explorer` function. Subclass it to choose the table's columns.

    Args:
        explore: The function that declares the grid's XPs, by calling the launcher that it gets.
    """

    def __init__(self, explore: Callable[[Launcher], None]) -> None:
        self.explore = explore

    def __call__(self, launcher: Launcher) -> None:
        self.explore(launcher)

    def get_grid_metrics(self) -> Sequence[Any]:
        """Return the metrics that the table shows, or nothing for the default ones.

        Each is a `Column`, a dotted key, or a group or leaf of treetable.
        """
        return []

    def process_history(self, history: History) -> dict[str, Any]:
        """Return the values that the columns pick from.

        By default those are `epoch` and each stage's newest metrics.

        Args:
            history: An entry for each epoch, with each stage's metrics. `--trim` shortens it.
        """
        return last_metrics(history)

    def process_xp(self, xp: Status, history: History) -> dict[str, Any]:
        """Like `process_history`, with the XP's status at hand.

        Args:
            xp: The XP's status.
            history: As for `process_history`.
        """
        return self.process_history(history)

    def note_xps(self, project: Project, wanted: Sequence[WantedXP]) -> None:
        """Receive the grid's XPs before its table is drawn. Only adapters need this."""


class Recollection:
    """What a command tells an explorer that answers from memory, without running the grid's file.

    Any other explorer gets an instance of this class, which does nothing.
    """

    def run_for_real(self) -> None:
        """Run the grid's code, if that has been put off."""

    def require_current(self) -> None:
        """Raise unless the grid's code really gives the remembered XPs. A job must be sure."""

    def note_table(self, statuses: Sequence[Status]) -> None:
        """Receive the XPs of a table that is about to be made."""

    def keep(self) -> None:
        """Store what has been learnt, for the next command."""


def as_explorer(given: Any) -> Explorer:
    """Return an `Explorer` for a plain function, or for the explorer of another tool."""
    if isinstance(given, Explorer):
        return given
    for method, adapter in EXPLORER_ADAPTERS.items():
        if hasattr(given, method):
            return resolve_name(adapter)(given)
    return Explorer(given)


def _columns(node: Any, keys: list[str], titles: list[str]) -> Iterator[Column]:
    """Yield the columns of a metric, or of a treetable node under these keys and titles."""
    if isinstance(node, Column):
        yield node
    elif isinstance(node, str):
        yield Column(node)
    elif node.groups is None:
        key, title = ".".join([*keys, node.key]), ".".join([*titles, node.display])
        yield Column(key, node.format or "", title)
    else:
        for child in node.groups:
            yield from _columns(child, [*keys, node.key], [*titles, node.display])


def columns_of(explorer: Explorer) -> list[Column]:
    """Return the columns that the explorer asks for."""
    return [column for node in explorer.get_grid_metrics() for column in _columns(node, [], [])]
