"""What speaks against the numbers of a listing: stale results, drift and damaged files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from ...experiment.evaluations import PREFIX as EVALUATED
from ...experiment.evaluations import read_evaluations
from ...project.project import Project
from ...states.staleness.checker import StalenessChecker
from ...text import count, some
from ..summary import stale_notes
from .fields import SAMPLE, Field
from .query import Selection
from .rows import Row

MAX_DAMAGED = 3
MAX_STALE_EVALUATIONS = 10


class Caveats:
    """The marks and notes of one query's answer."""

    def __init__(self, project: Project, selection: Selection) -> None:
        self._checker = StalenessChecker(project)
        self._fields, self._rows = selection.fields, selection.rows

    def marks(self, shown: Sequence[Row], columns: Sequence[Field]) -> list[Field]:
        """Return the columns `stale` and `mixed`, each if any row needs it, whatever was chosen."""

        def is_stale(row: Row) -> bool:
            return bool(row.brief.staleness.changes or self._stale_evaluations(row, columns))

        marks = (replace(self._fields["stale"], read=is_stale), self._fields["mixed"])
        return [mark for mark in marks if any(map(mark.of, shown))]

    def notes(self, shown: Sequence[Row], columns: Sequence[Field]) -> list[str]:
        """Return the lines that go below the table."""
        damaged = [row.damage for row in self._fields.rows if row.damage]
        notes = list(self._fields.notes)
        if outdated := self._outdated_evaluations(columns):
            notes.append(
                f"Training has gone on since {some(outdated, 3)}. `orch eval` renews a result."
            )
        notes += damaged[:MAX_DAMAGED]
        notes += stale_notes([row.brief for row in shown])
        stale_evaluations = (
            f"Stale: {cause} ({row.sig})"
            for row in shown
            for cause in self._stale_evaluations(row, columns)
        )
        notes += islice(stale_evaluations, MAX_STALE_EVALUATIONS)
        mixed_since = {row.sig: row.brief.staleness.mixed for row in shown}
        if mixed := [f"{sig} from {since}" for sig, since in mixed_since.items() if since]:
            notes.append(f"Mixed: {some(mixed)}.")
        if unlisted := len(damaged[MAX_DAMAGED:]):
            notes.append(f"{count(unlisted, 'more XP')} with a file that can't be read.")
        if drifted := sum(row.brief.drift for row in self._rows):
            notes.append(
                f"The defaults have changed under {count(drifted, 'XP')}. "
                "`--where drift` lists them."
            )
        return notes

    def _outdated_evaluations(self, columns: Sequence[Field]) -> list[str]:
        """Return those older than their XP's newest checkpoint, which would pass for final."""
        keys = [column.key for column in columns if self._fields.is_evaluation(column.key)]
        names = sorted({key.split(".")[1] for key in keys})
        names = [name for name in names if not re.search("(^|_)step[0-9]+$", name)]  # Those say so.
        outdated = []
        for row in islice((row for row in self._rows if row.brief.evaluated), SAMPLE):
            for name in names:
                step = row.evaluations.get(f"{EVALUATED}{name}.step")
                saved_step = row.heartbeat.saved_step if row.heartbeat else None
                if step is not None and step < (saved_step or 0):
                    outdated.append(f"{EVALUATED}{name} of {row.sig} (step {step:,})")
        return outdated

    def _stale_evaluations(self, row: Row, columns: Sequence[Field]) -> list[str]:
        """Return why an XP's results of `orch eval` in these columns are stale."""
        names = {column.key.split(".")[1] for column in columns if column.key in row.evaluations}
        evaluations = read_evaluations(row.xp.folder) if names else {}
        return [
            f"{EVALUATED}{name}: {cause}"
            for name in sorted(names & evaluations.keys())
            for cause in self._checker.of_evaluation(row.xp, evaluations[name])
        ]
