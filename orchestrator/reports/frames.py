"""Tables and histories as pandas frames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import RecordError
from ..experiment.history import flatten
from ..experiment.steps import read_steps
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..states.lookup import ProjectLike
from ..states.state_counts import BriefStatus, count_states
from ..text import say
from ..util.extras import need
from .summary import stale_notes
from .targets import Target, xps_of

if TYPE_CHECKING:
    import pandas


def _pandas() -> Any:
    return need("pandas", "notebook", "A frame")


def frame(
    rows: Sequence[dict[str, Any]], columns: Sequence[str] | None = None
) -> "pandas.DataFrame":
    return _pandas().DataFrame(rows, columns=columns)


def epoch_frame(history: Sequence[dict[str, Any]]) -> "pandas.DataFrame":
    """A row for each epoch, from 1, and a column for each metric."""
    pandas = _pandas()
    return pandas.DataFrame(
        map(flatten, history), index=pandas.RangeIndex(1, len(history) + 1, name="epoch")
    )


def step_frame(xp: XP) -> "pandas.DataFrame":
    """A row for each step, and a column for each step metric."""
    pandas = _pandas()
    columns = {
        f"step.{key}": pandas.Series(one.values, one.steps)
        for key, one in read_steps(xp.folder).items()
    }
    return pandas.DataFrame(columns).sort_index().rename_axis("step")


def _judged(xps: Sequence[XP], where: ProjectLike) -> list[BriefStatus]:
    """Those that are the project's."""
    project = find_project(where)
    own = [(xp.sig, None) for xp in xps if Store.of(xp).folder == project.store.folder]
    return count_states(project, own).briefs


def history(
    *targets: Target, steps: bool = False, project: ProjectLike = None
) -> "pandas.DataFrame":
    """The metrics of each epoch, or each step, of all XPs, or of grids, signatures, statuses or what `ls` gives.

    The rows are indexed by signature and epoch, so `history("my_grid")["valid.loss"].unstack("sig")` has a column for
    each XP.
    """
    pandas, frames, names = _pandas(), {}, ["sig", "step" if steps else "epoch"]
    xps = xps_of(targets, project)
    for note in stale_notes(_judged(xps, project)):
        say(note)
    for xp in xps:
        try:
            frames[xp.sig] = step_frame(xp) if steps else epoch_frame(xp.history())
        except RecordError as error:
            say(f"warning: XP {xp.sig} is left out. {error}")
    if filled := {sig: one for sig, one in frames.items() if len(one)}:
        return pandas.concat(filled, names=names)
    return pandas.DataFrame(index=pandas.MultiIndex.from_tuples([], names=names))
