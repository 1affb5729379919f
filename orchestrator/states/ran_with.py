"""Which of an XP's attempts made its results, and whether they ran the same config and code."""

from ..config.drift import describe
from ..experiment.attempt import Attempt
from ..experiment.inputs import made_nothing
from ..snapshot.provenance import RecordedCode
from ..text import some
from .status import Status


def _has_run(attempt: Attempt) -> bool:
    return attempt.number == 0 or (attempt.has_heartbeat() and not made_nothing(attempt))


def _attempts_that_ran(status: Status) -> list[Attempt]:
    return list(filter(_has_run, status.attempts_of_kind))


def telling_attempt(status: Status) -> Attempt | None:
    """Return the last attempt that had a part in the results, or the newest if none has."""
    return next(reversed(_attempts_that_ran(status)), status.attempt)


def changes_of_config(status: Status) -> list[str]:
    """Return a sentence for each `--on-drift accept` that went on from an older config's work."""
    return [
        f"{status.sig} trained with older defaults until attempt {attempt.number}: "
        f"{describe(attempt.spec.accepted_drift)}."
        for attempt in _attempts_that_ran(status)[1:]
        if attempt.spec.accepted_drift
    ]


def changes_of_code(status: Status) -> str | None:
    """Return a sentence if the XP's results don't all come from the code of its last attempt."""
    attempts = _attempts_that_ran(status)
    if len(attempts) < 2:
        return None
    last = RecordedCode.of(attempts[-1])
    earlier = {str(attempt.number): RecordedCode.of(attempt) for attempt in attempts[:-1]}
    differing = {number: code for number, code in earlier.items() if code.differs_from(last)}
    sentences = []
    if differing:
        noun = "Attempts" if len(differing) > 1 else "Attempt"
        # Committing the changes gives another commit with the same files.
        has_snapshots = all(code.snapshot for code in (last, *differing.values()))
        what = "other code" if has_snapshots else "another commit or diff"
        sentences.append(
            f"{noun} {some(differing)} of {status.sig} ran {what} "
            f"than attempt {attempts[-1].number}, which is shown."
        )
    if attempts[0].number == 0 and not earlier["0"].commit:
        sentences.append(f"Dora ran {status.sig} first, with code that is not recorded.")
    return " ".join(sentences) or None
