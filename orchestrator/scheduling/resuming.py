"""How an attempt goes on from saved work: with the code that made it, unless asked otherwise."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, AttemptSpec
from ..experiment.inputs import Inputs
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.project import Project
from ..snapshot.changes import CODE, DATA, DEFAULT, VARIABLE, InputChange
from ..snapshot.provenance import record_provenance
from ..snapshot.snapshots import take_snapshot
from ..states.staleness.checker import StalenessChecker
from ..states.staleness.own_code import spec_with_code
from ..states.status import Status
from .options import Rules

MAX_COPY_MB = 10
"""`orch run` keeps a copy after each edit, which data in the project would make expensive."""


@dataclass(frozen=True)
class CodeVersion:
    """The code that an attempt runs. The fields are those of `AttemptSpec`."""

    snapshot: str | None
    provenance: str | None
    main: str | None
    imports: list[str]
    code_copy: str | None = None
    primary_config: str | None = None

    @classmethod
    def of(cls, spec: AttemptSpec) -> "CodeVersion":
        """Return the code that an earlier attempt had."""
        return cls(
            spec.code, spec.provenance, spec.main, spec.imports, primary_config=spec.primary_config
        )

    @classmethod
    def today(cls, project: Project, snapshot: bool, keep_copy: bool = False) -> "CodeVersion":
        """Record the project's present code.

        Args:
            project: The project.
            snapshot: Take a snapshot for the attempt to run.
            keep_copy: Without a snapshot, keep a copy to resume and evaluate the XP with later.
        """
        snapshot_id = take_snapshot(project) if snapshot else None
        copy_id = _keep_copy(project) if keep_copy and not snapshot_id else None
        provenance = record_provenance(project)
        return cls(
            snapshot_id, provenance, project.main, project.imports, copy_id, project.primary_config
        )


def _keep_copy(project: Project) -> str | None:
    """Copy the project, or only the Python files of a large one. A failure doesn't stop the run."""
    limited = copy.copy(project)
    limited.snapshot = replace(project.snapshot, max_mb=min(MAX_COPY_MB, project.snapshot.max_mb))
    with suppress(OrchError):
        with suppress(UsageError):  # It is over a limit.
            if snapshot_id := take_snapshot(limited):
                return snapshot_id
        return take_snapshot(project, only_modules=True)
    return None


@dataclass
class Resumption:
    """How an XP's next attempt goes on from its saved work."""

    code: CodeVersion | None
    """The XP's own code, if it is to run from its snapshot."""
    earlier: Inputs | None = None
    """What made the saved work. None if there is none."""
    may_change: Sequence[str] = ()
    """The kinds of input that are taken from today. They mark the XP as mixed if they differ."""
    obstacles: Sequence[InputChange] = ()
    """Changes that nobody has asked for, and that can't be undone."""
    code_changes: Sequence[InputChange] = ()
    """How today's code differs from its own."""
    accepts_drift: bool = False

    @property
    def keeps_defaults(self) -> bool:
        """Whether even the keys that were added to the defaults since are left out."""
        return DEFAULT not in self.may_change


def _inputs_from_today(project: Project, status: Status, rules: Rules) -> set[str]:
    """Return the kinds of input that this command takes from today, drift aside."""
    has_nothing_to_train = status.state is State.COMPLETED and project.entry.runs_solver
    if rules.code == "own" or has_nothing_to_train:
        return set()
    kinds = set()
    is_mended = rules.retry and status.state is State.FAILED and status.policy.needs_other_code
    if rules.code == "today" or is_mended or not project.snapshot.enabled:
        kinds = {CODE, DEFAULT}
    with suppress(RecordError):
        # What was asked for an attempt that never ran holds for the next.
        if status.attempt and not status.attempt.heartbeat():
            kinds.update(status.attempt.spec.may_change)
    return kinds


def plan_resumption(
    project: Project, checker: StalenessChecker, status: Status, rules: Rules, has_drifted: bool
) -> Resumption | None:
    """Return how the XP goes on, or None if it starts anew with today's code and defaults."""
    if status.kind != TRAIN or not project.entry.saved_work(status.xp):
        return None
    earlier = checker.inputs(status.xp)
    if earlier is None:
        return None
    spec = spec_with_code(project, status.xp, earlier, rules.code == "own")
    own_code = CodeVersion.of(spec) if spec else None
    changes = status.staleness.changes

    from_today = _inputs_from_today(project, status, rules)
    irrecoverable = {DATA, VARIABLE} if own_code else {DATA, VARIABLE, CODE}
    obstacles = [change for change in changes if change.kind in irrecoverable - from_today]
    if rules.code == "own" and not (own_code or earlier.code):
        obstacles.append(InputChange(CODE, "", "", "the code that it had is not on record"))

    has_any_drift = has_drifted or bool(obstacles) or status.reason is Reason.DRIFT
    accepts_drift = rules.accepts_drift and has_any_drift
    if accepts_drift:
        obstacles = []
        from_today |= {*irrecoverable, DEFAULT}
        if rules.code != "own":
            from_today.add(CODE)
    return Resumption(
        code=None if CODE in from_today else own_code,
        earlier=earlier,
        may_change=sorted(from_today),
        obstacles=obstacles,
        code_changes=[change for change in changes if change.kind == CODE],
        accepts_drift=accepts_drift,
    )
