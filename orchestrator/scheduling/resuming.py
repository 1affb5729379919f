"""How an attempt goes on from an XP's saved work: with the code that made it, unless the user asks for today's."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, AttemptSpec
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.project import Project
from ..snapshot.code.provenance import record_provenance
from ..snapshot.code.snapshots import take_snapshot
from ..snapshot.inputs import CODE, DATA, DEFAULT, VARIABLE, Change, Inputs
from ..states.staleness import Today, request_with_code
from ..states.status import Status
from .plan import Rules

MAX_COPY_MB = 10
"""`orch run` keeps a copy after each edit, which data in the project would make dear."""


@dataclass(frozen=True)
class Code:
    """What an attempt runs."""

    snapshot: str | None
    provenance: str | None
    main: str | None
    imports: list[str]
    code_copy: str | None = None

    @classmethod
    def of(cls, spec: AttemptSpec) -> "Code":
        return cls(spec.code, spec.provenance, spec.main, spec.imports)

    @classmethod
    def today(cls, project: Project, snapshot: bool, keep_copy: bool = False) -> "Code":
        """`keep_copy` keeps the code of an attempt that runs the project as it is, to resume and evaluate it with."""
        taken = take_snapshot(project) if snapshot else None
        kept = _copy_of(project) if keep_copy and not taken else None
        return cls(taken, record_provenance(project), project.main, project.imports, kept)


def _copy_of(project: Project) -> str | None:
    """Of a large project, only the Python files. The run doesn't need it, so it goes on without one."""
    small = copy.copy(project)
    small.snapshot = replace(project.snapshot, max_mb=min(MAX_COPY_MB, project.snapshot.max_mb))
    with suppress(OrchError):
        with suppress(UsageError):  # It is over a limit.
            if whole := take_snapshot(small):
                return whole
        return take_snapshot(project, only_modules=True)
    return None


@dataclass
class Resumption:
    code: Code | None
    """The XP's own code, if it is to run from its snapshot."""
    earlier: Inputs | None = None
    """What made the saved work. None if there is none."""
    may_change: Sequence[str] = ()
    """The kinds of input that the user has asked for anew. They mark the XP as mixed if they differ."""
    obstacles: Sequence[Change] = ()
    """Changes that nobody has asked for, and that can't be undone."""
    code_changes: Sequence[Change] = ()
    """How today's code differs from its own."""
    accepts_drift: bool = False

    @property
    def keeps_defaults(self) -> bool:
        """Even keys that were added since are left out."""
        return DEFAULT not in self.may_change


def _asked_for(project: Project, status: Status, rules: Rules) -> set[str]:
    """The kinds of input that this command takes from today, drift aside."""
    if rules.code == "own" or (
        status.state == State.COMPLETED and project.entry.runs_solver
    ):  # A solver has nothing to train.
        return set()
    is_mended = rules.retry and status.state == State.FAILED and status.policy.needs_other_code
    asked = (
        {CODE, DEFAULT}
        if rules.code == "today" or is_mended or not project.snapshot.enabled
        else set()
    )
    with suppress(RecordError):
        if (
            status.attempt and not status.attempt.heartbeat()
        ):  # It never ran, so what was asked for it holds for the next.
            asked.update(status.attempt.spec.may_change)
    return asked


def plan_resumption(
    project: Project, today: Today, status: Status, rules: Rules, drifted: bool
) -> Resumption | None:
    """None if the attempt starts anew, with today's code and defaults. `drifted` is of its defaults."""
    if status.kind != TRAIN or not project.entry.saved_work(status.xp):
        return None
    if (earlier := today.inputs(status.xp)) is None:
        return None
    spec = request_with_code(project, status.xp, earlier, rules.code == "own")
    code, asked = Code.of(spec) if spec else None, _asked_for(project, status, rules)
    beyond_recall = {DATA, VARIABLE} if code else {DATA, VARIABLE, CODE}
    obstacles = [
        change for change in status.finding.changes if change.kind in beyond_recall - asked
    ]
    if rules.code == "own" and not (code or earlier.code):
        obstacles.append(Change(CODE, "", "", "the code that it had is not on record"))
    accepts = rules.on_drift == "accept" and bool(
        drifted or obstacles or status.reason is Reason.DRIFT
    )
    if accepts:
        asked |= beyond_recall | ({DEFAULT} if rules.code == "own" else {DEFAULT, CODE})
    if CODE in asked:
        code = None
    code_changes = [change for change in status.finding.changes if change.kind == CODE]
    return Resumption(
        code, earlier, sorted(asked), [] if accepts else obstacles, code_changes, accepts
    )
