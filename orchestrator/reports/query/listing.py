"""The answer to a query."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...errors import UsageError
from ...experiment.store import Store
from ...experiment.xp import XP
from ...states.state_counts import BriefStatus, StateCounts
from ...states.status import Status
from ...text import count
from ...util import records
from . import formats
from .formats import Heading

if TYPE_CHECKING:
    import pandas


@dataclass(repr=False)
class Listing:
    """A table of XPs, or of means over some, as `ls` returns it.

    Going through it, or taking `listing[0]`, gives the XPs' statuses.
    """

    headings: list[Heading]
    rows: list[dict[str, Any]]
    """By the headings' names. An XP's also has `sig`, `name` and `state`, and a mean's `sigs`."""
    total: int
    """How many rows there were before the limit."""
    notes: list[str]
    store: Store
    members: list[list[BriefStatus]] = field(default_factory=list)
    """The XPs of each row."""
    is_means: bool = False

    @property
    def sigs(self) -> list[str]:
        return [brief.sig for briefs in self.members for brief in briefs if brief.sig]

    def xps(self) -> list[XP]:
        """Return the XPs of all rows, without reading their statuses."""
        return [self.store.xp(sig) for sig in self.sigs]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Status]:
        return iter(StateCounts(self.store, [brief for briefs in self.members for brief in briefs]))

    def __getitem__(self, row: int) -> Status:
        if self.is_means:
            raise UsageError(
                "A row of means is not one XP. "
                "listing.rows[0]['sigs'] has the signatures of the first."
            )
        if not isinstance(row, int):
            raise UsageError(
                f"A listing takes a row's number, not {row!r}. "
                "Its to_frame() has columns and slices."
            )
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no row {row}: the query found {count(len(self), 'XP')}.")
        return next(iter(StateCounts(self.store, self.members[row])))

    @property
    def summary(self) -> str:
        """How many rows it has, as in "20 of 150 XPs"."""
        size = count(self.total, "group" if self.is_means else "XP")
        return size if len(self) == self.total else f"{len(self):,} of {size}"

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield what `--json` prints: XPs' records with their columns as `values`, or means."""
        if self.is_means:
            yield from map(records.strict, self.rows)
            return
        for row, status in zip(self.rows, self, strict=True):
            values = {heading.name: row[heading.name] for heading in self.headings}
            yield status.record() | {"values": records.strict(values)}

    def to_csv(self) -> str:
        """Return the table as CSV, with numbers unrounded."""
        return formats.as_csv(self.headings, self.rows)

    def to_markdown(self) -> str:
        """Return the table as Markdown."""
        return formats.as_markdown(*self._readable())

    def to_text(self, width: int | None = None, colour: bool = False) -> str:
        """Return the table as `orch ls` prints it.

        Args:
            width: The terminal's width. Columns that weren't asked for and don't fit are left out.
            colour: Whether to colour the titles and the states.
        """
        return formats.as_text(*self._readable(), width, colour)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table as a pandas frame. XPs are indexed by signature."""
        from ..frames import frame

        table = frame(self.rows, [heading.name for heading in self.headings])
        return table if self.is_means else table.set_index("sig")

    def _readable(self) -> tuple[list[Heading], list[dict[str, Any]]]:
        if self.is_means:
            return formats.with_joined_means(self.headings, self.rows)
        return self.headings, self.rows

    def __repr__(self) -> str:
        headings, rows = self._readable()
        shown = formats.as_text(headings, rows[: formats.MAX_DISPLAYED])
        return "\n".join([shown, *self.notes, self._displayed()])

    def _repr_html_(self) -> str:
        headings, rows = self._readable()
        return formats.as_html(
            headings, rows[: formats.MAX_DISPLAYED], [*self.notes, self._displayed()]
        )

    def _displayed(self) -> str:
        if len(self) <= formats.MAX_DISPLAYED:
            return self.summary
        return f"{self.summary}. The first {formats.MAX_DISPLAYED} are shown; to_frame() has all."
