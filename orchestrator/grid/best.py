"""`launcher.best`: choosing one of some XPs by a metric, once and on record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.config import ABSENT
from ..experiment.history import as_float, best_place, is_finite
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..reports.query.rows import Row
from ..snapshot.fingerprints import digest
from ..snapshot.parents import of_result
from ..states.state_counts import BriefStatus
from ..states.status import Status
from ..states.waiting import Wait, is_retry_due, state_as_parent, wait_to_complete
from ..text import shorten, some
from ..util import records
from .deciding import Decider, Progress
from .handles import Handle

if TYPE_CHECKING:
    from .unfolding import Context

MODES, SCOPES = ("min", "max"), ("best", "last")


@dataclass
class Choice:
    """The record of a decision. Its file is named after the question and the results."""

    metric: str
    mode: str
    scope: str
    winner: str
    scores: dict[str, float | None]
    """Each candidate's value. None for one that has lost without a finite value."""


def check_goal(metric: object, mode: object, scope: object = "best") -> None:
    """Raise unless these say what makes an XP better than another."""
    if isinstance(metric, Handle):
        raise UsageError("A handle is given as the metric. Put the candidates in one list.")
    if not isinstance(metric, str) or not metric:
        raise UsageError(
            f"The metric is {shorten(repr(metric))}, but must be a name such as 'valid.loss'."
        )
    if mode not in MODES:
        raise UsageError(
            f"mode is {shorten(repr(mode))}, but must be 'min' if a lower {metric} is better, "
            "or else 'max'."
        )
    if scope not in SCOPES:
        raise UsageError(
            f"scope is {shorten(repr(scope))}, but must be 'best', for each XP's best value, "
            "or 'last'."
        )


def _row_of(status: Status) -> Row:
    attempt = (status.attempt.number, status.attempt.spec.token) if status.attempt else None
    return Row(status.xp, BriefStatus(status.sig, status.kind, attempt=attempt))


def score_of(status: Status, metric: str, mode: str, scope: str = "best") -> float | None:
    """Return an XP's value: NaN if its last one isn't finite, and None if it has recorded none.

    Raises:
        RecordError: If its metrics can't be read.
    """
    row = _row_of(status)
    last = row.newest(metric)
    value = row.extreme(metric, mode) if scope == "best" else last
    if row.damage:
        raise RecordError(row.damage)
    if value is ABSENT:
        return None
    has_diverged = last is not ABSENT and not is_finite(last)
    return math.nan if has_diverged else as_float(value)


def missing_metric(status: Status, metric: str) -> str:
    """Return the error for an XP that has completed without a metric."""
    row = _row_of(status)
    names = [name for name in (*row.metrics, *row.last_step) if name != "step.step"]
    hint = did_you_mean(metric, names) or (f" It has {some(names)}." if names else "")
    return (
        f"XP {status.sig} has completed without recording {shorten(metric)!r}.{hint} "
        "Correct the metric, or have the XP record it."
    )


def _scores(
    statuses: Sequence[Status], metric: str, mode: str, scope: str
) -> dict[str, float | None]:
    """Return each XP's value if it has completed with a finite one.

    Raises:
        UsageError: If one has completed without any. To pass it over might pass over the best.
    """
    scores: dict[str, float | None] = {}
    for status in statuses:
        score: float | None = math.nan
        if state_as_parent(status) is State.COMPLETED:
            score = score_of(status, metric, mode, scope)
        if score is None:
            raise UsageError(missing_metric(status, metric))
        scores[status.sig] = score if is_finite(score) else None
    return scores


def choose_best(
    context: "Context", statuses: Sequence[Status], metric: str, mode: str, scope: str = "best"
) -> Progress:
    """Return the winner among XPs that have ended. Of equals, it is the first.

    The choice stands for as long as all their results do. With any other, it is a new question.
    """
    among = [status.sig for status in statuses]
    results = sorted((status.key, status.state, of_result(status.xp)) for status in statuses)
    path = context.folder / f"{digest(ascii((metric, mode, scope, results)))}.json"
    try:
        choice = records.read(path, Choice)
        if choice is None:
            scores = _scores(statuses, metric, mode, scope)
            place = best_place(list(scores.values()), mode)
            if place is None:
                text = f"none of {some(among, 4)} has completed with a finite {metric}"
                return Progress(text=text, is_blocked=True, among=among)
            choice = Choice(metric, mode, scope, list(scores)[place], scores)
            if context.decides:
                records.create(path, choice)
                choice = records.read(path, Choice) or choice  # Another caller may have been first.
            elif not context.foresees:
                return Progress(text="it is about to be decided", among=among)
    except (UsageError, RecordError) as error:
        return Progress(problem=str(error), among=among)
    return Progress(choice.winner, f"{metric}={choice.scores[choice.winner]:.4g}", among=among)


@dataclass(kw_only=True)
class Best(Decider):
    """Chooses among its inputs once all have ended. `Launcher.best` describes the fields."""

    metric: str
    mode: str
    scope: str
    skip_failed: bool

    def step(self, context: "Context") -> Progress:
        statuses = context.observe([context.keys[handle] for handle in self.inputs])
        waits = [wait for status in statuses if (wait := self._wait_for(status, context))]
        if not waits:
            return choose_best(context, statuses, self.metric, self.mode, self.scope)
        awaited = [wait.sig for wait in waits]
        completed = [status for status in statuses if status.state is State.COMPLETED]
        try:  # A mistyped metric shows in the first result, which may be days before the last.
            _scores(completed[:1], self.metric, self.mode, self.scope)
        except (UsageError, RecordError) as error:
            return Progress(problem=str(error), among=awaited)
        if obstacle := next((wait.obstacle for wait in waits if wait.obstacle), None):
            return Progress(text=obstacle, is_blocked=True, among=awaited)
        return Progress(text=f"it needs {some(awaited, 4)}", among=awaited)

    def _wait_for(self, candidate: Status, context: "Context") -> Wait | None:
        """Return what the decision needs of a candidate, or None if that has its result."""
        if candidate.state is State.PRUNED:
            has_lost = candidate.sig in context.stays_pruned - context.may_resume
            return None if has_lost else Wait(candidate.sig)
        wait = wait_to_complete(candidate)
        if wait is None or wait.obstacle is None:
            return wait
        if context.foresees and candidate.state is State.NEW:
            return Wait(candidate.sig)
        if not wait.is_failure:  # Its parent was pruned.
            may_start = not context.may_resume.isdisjoint(candidate.waits_for)
            return Wait(candidate.sig) if may_start else None
        if candidate.reason is Reason.DIVERGED:
            return None
        has_failed = candidate.state in (State.FAILED, State.CANCELLED)
        will_run = is_retry_due(candidate) or candidate.policy.is_resubmitted
        return None if self.skip_failed and has_failed and not will_run else wait
