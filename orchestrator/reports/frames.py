"""Tables and histories as pandas frames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import RecordError
from ..experiment.history import flatten
from ..experiment.steps import read_steps
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.project import Project
from ..states.lookup import ProjectLike
from ..states.state_counts import count_states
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
    """Return a row for each epoch, from 1, and a column for each metric."""
    pandas = _pandas()
    epochs = pandas.RangeIndex(1, len(history) + 1, name="epoch")
    return pandas.DataFrame(map(flatten, history), index=epochs)


def step_frame(xp: XP) -> "pandas.DataFrame":
    """Return a row for each step, and a column for each step metric."""
    pandas = _pandas()
    columns = {
        f"step.{key}": pandas.Series(series.values, series.steps)
        for key, series in read_steps(xp.folder).items()
    }
    return pandas.DataFrame(columns).sort_index().rename_axis("step")


def _warn_of_stale(xps: Sequence[XP], project: Project) -> None:
    """Say which of the XPs are stale. Those of another project can't be judged by this one."""
    judged = [(xp.sig, None) for xp in xps if Store.of(xp).folder == project.store.folder]
    for note in stale_notes(count_states(project, judged).briefs):
        say(note)


def history(
    *targets: Target, steps: bool = False, project: ProjectLike = None
) -> "pandas.DataFrame":
    """Return XPs' metrics over time as a pandas DataFrame, with a column for each metric.

    `history("my_grid")["valid.loss"].unstack("sig")` has a column for each XP.

    Args:
        *targets: Signatures, grids, statuses or a listing. Without any, all the project's XPs.
        steps: Whether to give the metrics of each logged step, in place of each epoch's.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        A frame indexed by `sig`, and `epoch` or `step`. A damaged XP is left out, with a warning.

    Raises:
        UsageError: If a target names no XP, or pandas is not installed.
    """
    pandas, levels = _pandas(), ["sig", "step" if steps else "epoch"]
    xps = xps_of(targets, project)
    _warn_of_stale(xps, find_project(project))
    frames = {}
    for xp in xps:
        try:
            metrics = step_frame(xp) if steps else epoch_frame(xp.history())
        except RecordError as error:
            say(f"warning: XP {xp.sig} is left out. {error}")
            continue
        if len(metrics):
            frames[xp.sig] = metrics
    if not frames:
        return pandas.DataFrame(index=pandas.MultiIndex.from_tuples([], names=levels))
    return pandas.concat(frames, names=levels)
