"""What `evaluate`, `predict` and `export` return."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import OrchError, UsageError
from ..experiment.attempt import Attempt
from ..experiment.files import RESULT
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.task import TaskRecord
from ..reports.info import failure_text
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status
from ..text import say
from ..util import records
from .request import ModeRequest


@dataclass
class ModeResult:
    """What a mode gave. Until a job has completed, only `sig`, `state` and `job_id` are set."""

    sig: str | None
    """None for a checkpoint from elsewhere that needed no attempt."""
    state: str
    job_id: str | None = None
    weights: str | None = None
    checkpoint: str | None = None
    step: int | None = None
    best_epoch: int | None = None
    code: str | None = None
    name: str | None = None
    data: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    output: str | None = None
    predictions: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Each with its `input` and `output`, if they went to no file."""
    done: TaskRecord | None = field(default=None, repr=False)
    """The record that the other fields come from."""

    @classmethod
    def completed(cls, sig: str | None, job_id: str | None, done: TaskRecord) -> "ModeResult":
        shared = {key: value for key, value in asdict(done).items() if key in cls.__annotations__}
        return cls(sig, str(State.COMPLETED), job_id, **shared, done=done)

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        hidden = ("predictions", "done")
        shown = {key: value for key, value in vars(self).items() if key not in hidden}
        return records.strict(shown)


def _read_record(request: ModeRequest, attempt: Attempt, what: str) -> TaskRecord:
    record = records.read(attempt.folder / RESULT, TaskRecord)
    if record is None:
        raise OrchError(f"{what} ended without a result, as after sys.exit(). See {attempt.log()}.")
    if request.own_code:
        for cause in StalenessChecker(request.project).of_evaluation(request.subject.xp, record):
            say(
                f"It ran the XP's own code, and is stale: {cause}. --code today runs the project's."
            )
    return record


def result_of(request: ModeRequest, status: Status) -> ModeResult:
    """The result of a request's attempt. Raises if it has failed, or was awaited in vain."""
    what = f"The {request.task.noun} of {request.subject.label}"
    if status.state == State.COMPLETED and status.attempt:
        record = _read_record(request, status.attempt, what)
        return ModeResult.completed(status.sig, status.job_id, record)
    if status.state == State.FAILED:
        message = status.exit_record and status.exit_record.message
        if status.reason is Reason.BAD_CONFIG and message:
            raise UsageError(message)
        raise OrchError(f"{what} failed ({status.reason}).\n{failure_text(status)}")
    was_interrupted = status.state == State.CANCELLED and status.reason is Reason.INTERRUPTED
    if was_interrupted and not request.is_job:
        raise KeyboardInterrupt
    if request.options.wait:
        reason = f" ({status.reason})" if status.reason else ""
        raise OrchError(f"{what} is {status.state}{reason}, and has no result. Run it again.")
    return ModeResult(status.sig, str(status.state), status.job_id)
