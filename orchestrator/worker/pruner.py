"""Pruning in the job: comparing the XP with its rivals as it reports, and stopping a poor one.

The stop is a cancellation that the job requests of itself, so all ranks and back ends know it.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from ..errors import RecordError
from ..experiment import files
from ..experiment.attempt import Attempt, has_completed
from ..experiment.history import Epoch
from ..experiment.pruning import (
    EPOCH,
    STEP,
    Curve,
    Group,
    PruningNote,
    groups_in_other_grids,
    read_pruning,
)
from ..experiment.steps import StepReader, newest_steps
from ..util import records
from .signals import Stopped

if TYPE_CHECKING:
    from .context import Run

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 10.0
"""How often a job looks whether its grid's rule has come or changed. A young one does sooner."""
SAVE_SECONDS = 30.0
"""How long a stop waits for code that is writing a checkpoint."""
_SET_ASIDE = "files"


class Pruner:
    """Judges a grid's training attempt, on rank 0. An unreadable record prunes nothing."""

    def __init__(self, run: "Run", attempt: Attempt, grid: str, ranks: int) -> None:
        self._run, self._attempt, self._grid, self._ranks = run, attempt, grid, ranks
        self._lock = threading.RLock()
        self._groups: list[Group] = []
        self._started = self._next_refresh = time.monotonic()
        self._steps = StepReader(attempt.xp_folder)
        self._rivals: dict[tuple[str, ...], Curve] = {}
        self._sizes: list[int] = []
        self._judged = {EPOCH: 0, STEP: 0}
        """How far the XP may go for sure. What an earlier attempt has reached was judged then."""
        self._put_off_at: int | None = None
        self._why: str | None = None
        self._stop_by = math.inf
        with suppress(RecordError, OSError):
            if attempt.number > 1:
                self._judged[EPOCH] = len(run.xp.history())
                self._judged[STEP] = newest_steps(attempt.xp_folder, attempt.number).get("step", 0)
            self._refresh()

    @property
    def is_on(self) -> bool:
        """Whether the XP is in a group that is pruned."""
        return bool(self._groups)

    @property
    def _has_solver(self) -> bool:
        """Whether a solver is training, which a `main` may have built too."""
        return self._run.conclude is not None

    def after_solver_epoch(self, history: list[Epoch]) -> None:
        """Request a stop if the solver's newest epoch is poor. It saves, and stops by itself."""
        if self._is_poor(history):
            self._request_stop()

    def after_step(self, step: int, metrics: Collection[str]) -> None:
        """Like `after_epoch`, for a step of the user's own loop."""
        for group in self._groups:
            is_watched = group.unit == STEP and group.metric.partition(".")[2] in metrics
            if is_watched and group.rung_at(step) > self._judged[STEP]:
                self.after_epoch()
                return

    def after_epoch(self) -> None:
        """Stop the code that has just logged, if the XP is poor.

        Raises:
            Stopped: If the code doesn't watch for a stop. It can't be in the middle of a save here.
        """
        run = self._run
        if not self._is_poor():
            return
        is_watching = run.stops_itself or (run.stopper is not None and run.stopper.is_held)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_watching or not is_main_thread:
            self._request_stop()
        elif self._record():
            if self._ranks == 1:
                raise Stopped
            # Leaving could take the process group down, and another rank would record a failure.
            run.stop.requested = True
            threading.Event().wait()  # The monitor ends the process.

    def poll(self) -> None:
        """Judge what has arrived through files, and stop a poor XP between two of its saves."""
        paths = (self._run.xp.history_path, self._attempt.folder / files.STEPS)
        sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]
        has_news, self._sizes = sizes != self._sizes, sizes
        if self._run.stop.requested or not (self._why or (has_news and self._is_poor())):
            return
        self._stop_by = min(self._stop_by, time.monotonic() + SAVE_SECONDS)
        if self._has_solver or time.monotonic() > self._stop_by or not self._is_saving():
            self._request_stop()

    def _refresh(self) -> None:
        now = time.monotonic()
        self._next_refresh = now + min(REFRESH_SECONDS, (now - self._started) / 10)
        pruning = read_pruning(self._run.store, self._grid)
        self._groups = pruning.groups_of(self._run.xp.sig) if pruning else []

    def _is_poor(self, history: list[Epoch] | None = None) -> bool:
        with self._lock, suppress(RecordError, OSError):
            if self._why is None:
                self._why = self._judge(history)
        return self._why is not None

    def _own_curve(self, group: Group, history: list[Epoch] | None) -> Curve:
        if group.unit == STEP:
            self._steps.refresh()
            return group.curve_of_steps(self._steps.series)
        return group.curve_of_epochs(self._run.xp.history() if history is None else history)

    def _rival_curves(self, group: Group, position: int) -> list[Curve]:
        """Read the curves of the rivals, but for those that are known to get past a position."""
        curves = []
        for sig in group.rivals_of(self._run.xp.sig):
            key = sig, group.metric, group.mode
            if self._rivals.get(key, Curve()).end <= position:
                self._rivals[key] = group.read_curve(self._run.store.xp(sig).folder)
            curves.append(self._rivals[key])
        return curves

    def _judge(self, history: list[Epoch] | None) -> str | None:
        """Return why the XP is to stop, if it has reached a new rung and every group says so."""
        if time.monotonic() >= self._next_refresh:
            self._refresh()
        if not self._groups:
            return None
        group = self._groups[0]
        if group.unit == EPOCH and self._has_solver and history is None:
            return None  # A solver's file lags behind the solver.
        curve = self._own_curve(group, history)
        if group.rung_at(curve.end) <= self._judged[group.unit]:
            return None
        self._refresh()  # It may have got rivals.
        if not self._groups or self._groups[0].unit != group.unit:
            return None
        group, *others = self._groups
        rivals = self._rival_curves(group, curve.end)
        why = group.why_poor(curve, rivals)
        if why and self._may_be_at_end(group, curve, rivals):
            return None
        self._judged[group.unit], self._put_off_at = curve.end, None
        return why if why and self._do_others_agree(others, history) else None

    def _may_be_at_end(self, group: Group, curve: Curve, rivals: list[Curve]) -> bool:
        """Whether the training may be over, so that a stop would only cost the XP its completion.

        If nothing tells, the XP's next report does.
        """
        total = self._run.report.get("epochs" if group.unit == EPOCH else "total_steps")
        if total:
            return curve.end >= total
        if curve.end == group.length:
            return True
        if any(rival.end > curve.end for rival in rivals):
            return False
        self._put_off_at = self._put_off_at or curve.end
        return curve.end == self._put_off_at

    def _do_others_agree(self, own_groups: list[Group], history: list[Epoch] | None) -> bool:
        """Whether all the other searches and grids that have this XP can do without it."""
        sig = self._run.xp.sig
        elsewhere = groups_in_other_grids(self._run.store, self._grid, [sig])[sig]
        if elsewhere is None:
            return False
        for group in [*own_groups, *elsewhere]:
            curve = self._own_curve(group, history)
            if not group.why_poor(curve, self._rival_curves(group, curve.end)):
                return False
        return True

    def _is_saving(self) -> bool:
        """Whether one of the job's processes has a file open to write that may be a checkpoint."""
        saved = set(map(os.path.realpath, self._attempt.spec.entry.saved_work(self._run.xp)))
        worker = psutil.Process()
        for process in [worker, *worker.children(recursive=True)]:
            with suppress(psutil.Error):
                for file in process.open_files():
                    if file.path in saved and getattr(file, "mode", "w") != "r":
                        return True
        return False

    def _request_stop(self) -> None:
        if self._record():
            self._run.stop.requested = True

    def _record(self) -> bool:
        """Put on record that the attempt is pruned. False if that can't be, and it goes on."""
        attempt, recorder = self._attempt, self._run.recorder
        assert self._why and recorder
        with self._lock, suppress(OSError, RecordError):
            if attempt.is_superseded():
                return False
            note = PruningNote(self._why, recorder.has_unnumbered_epochs)
            if records.create(attempt.folder / files.PRUNED, note):
                logger.info("This XP is pruned. %s", self._why)
            attempt.request_pruning()
            return True
        return False


def start_over_if_needed(attempt: Attempt, rank: int) -> None:
    """Move a pruned XP's files into that attempt's folder, if it couldn't tell where it resumes.

    Its code then starts over, so that no epoch is missing from its history or is there twice.
    """
    for number in range(attempt.number - 1, 0, -1):
        folder = attempt.folder.with_name(str(number))
        with suppress(RecordError):
            note = files.read(folder, files.PRUNED, PruningNote)
            if note and note.starts_over and not has_completed(folder):
                break
    else:
        return
    target, draft = folder / _SET_ASIDE, folder / f"{_SET_ASIDE}.partial"
    while rank and not records.exists(target):
        time.sleep(0.1)
    if records.exists(target):
        return
    draft.mkdir(exist_ok=True)
    for name in set(records.names_in(attempt.xp_folder)) - files.BOOKKEEPING - {files.EVALUATIONS}:
        (attempt.xp_folder / name).rename(draft / name)
    draft.rename(target)
    logger.warning(
        "This XP starts over, since its epochs have no numbers. Its earlier files are in %s. "
        "To let it resume, call orchestrator.log_epoch(metrics, epoch=NUMBER).",
        target,
    )
