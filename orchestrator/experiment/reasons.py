"""Why an XP is in its state, and what orch does about it.

To add a failure reason, add one member to `Reason`. Its `Policy` says how the failure is
recognised, whether it is retried, and what `orch info` advises:

    ECC_ERROR = (
        "ECC error",
        Policy(
            exceptions={"RuntimeError": "uncorrectable ECC error"},
            is_retried=True,
            blames_node=True,
            advice="Tell the admins of the node.",
        ),
    )
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

MAX_AUTOMATIC_RETRIES = 3
"""How often an XP is retried without `--retry`, while it saves no new step."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a reason is recognised, and all that follows from it."""

    exceptions: Mapping[str, str] = field(default_factory=dict)
    """Exceptions that mean it: the name of a class or base class, and a regular expression to
    find in the message. An empty expression fits any message."""
    log_pattern: str | None = None
    """A regular expression to find in the scheduler's error lines, in the output of a job that
    left no exit record. Its first group, if it has one, is the node that failed."""

    is_retried: bool = False
    """A failed XP is submitted again without `--retry`."""
    blames_node: bool = False
    """The retry keeps off the nodes that the job had."""
    needs_other_code: bool = False
    """The XP's own code would only fail again, so `--retry` takes today's."""
    job_is_lost: bool = False
    """The worker can't requeue its job. Only what outlives it can, such as Ray's driver."""
    is_final: bool = False
    """The job stays ended, even if the scheduler starts it again by itself."""

    is_hold: bool = False
    """The attempt only records the wish to run the XP. It has no job, and isn't listed."""
    is_waiting: bool = False
    """A launcher meant to submit the XP, and a monitor does so when it can."""
    is_blocked_by_failure: bool = False
    """The XP waits for a parent that won't get ready until the user does something."""
    keeps_code: bool = False
    """The job couldn't start, and the one that takes its place runs the same code."""
    is_resubmitted: bool = False
    """orch cancelled the job for its own ends, so the next launcher that wants it submits it."""

    advice: str = (
        "Mend it, then add --retry to the grid, or debug it here with `orch run -f {sig}`."
    )
    """The next step after a failure. `{sig}` stands for the XP's signature."""
    mode_advice: str = "Mend it, then run it again."
    """The same for `orch eval`, `predict` and `export`."""
    heading: str | None = None
    """What a summary counts it under, if its own text differs from XP to XP."""


_DEFAULT = Policy()
_UNREADABLE = Policy(heading="a file can't be read")
_WAITING = Policy(is_hold=True, is_waiting=True, heading="for a parent or a decision")
_BLOCKED = Policy(is_hold=True, is_blocked_by_failure=True, heading="for a parent that has stopped")
_FORGONE = Policy(is_hold=True, heading="for a parent that was pruned")
_RETRIED = (
    "orch tries again by itself, on other nodes, "
    f"up to {MAX_AUTOMATIC_RETRIES} times without progress."
)


class Reason(StrEnum):
    """A reason, equal to the text that records store and tables show.

    `Reason(text)` takes any text. One that is not listed here, such as Slurm's reason for a
    pending job or a later release's failure, has the default policy. Where several reasons
    recognise one failure, the first in this list wins.
    """

    policy: Policy

    def __new__(cls, text: str, policy: Policy = _DEFAULT) -> "Reason":
        reason = str.__new__(cls, text)
        reason._value_ = text
        reason.policy = policy
        return reason

    # Failures.
    EXCEPTION = "exception", Policy(needs_other_code=True)
    EXIT_STATUS = "non-zero exit", Policy(needs_other_code=True)
    BAD_CONFIG = "bad config", Policy(needs_other_code=True)
    GPU_OUT_OF_MEMORY = (
        "GPU out of memory",
        Policy(
            exceptions={
                "OutOfMemoryError": "",
                "RuntimeError": (
                    r"(CUDA|HIP)( error:)? out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED"
                ),
            },
            needs_other_code=True,
            advice="Raise optim.grad_accumulation, ask for more GPUs, set fsdp.use=true, "
            "or see `orch plan`.",
            mode_advice="Lower the batch size, then run the command again.",
        ),
    )
    HOST_OUT_OF_MEMORY = (
        "host out of memory",
        Policy(
            exceptions={"MemoryError": "", "BaseException": "DefaultCPUAllocator: can't allocate"},
            log_pattern=r"oom[-_]kill event|Out Of Memory|Exceeded job memory limit",
            advice="Raise slurm.mem_per_gpu, or lower dataset.num_workers.",
            mode_advice="Add slurm.mem_per_gpu=GB to the command.",
        ),
    )
    NODE_FAILURE = (
        "node failure",
        Policy(
            log_pattern=r"Node failure on (\S+)|DUE TO NODE FAILURE",
            is_retried=True,
            blames_node=True,
            job_is_lost=True,
            advice=f"{_RETRIED} Past that, add --retry, "
            "and keep off a bad node with slurm.exclude.",
        ),
    )
    TIME_LIMIT = (
        "time limit",
        Policy(
            log_pattern="DUE TO TIME LIMIT",
            advice="Raise slurm.time, then add --retry.",
            mode_advice="Add slurm.time=MINUTES to the command: it starts over each time.",
        ),
    )
    PREEMPTED = (
        "preempted",
        Policy(
            log_pattern="DUE TO PREEMPTION",
            is_retried=True,
            advice="Running the grid again goes on from the last checkpoint.",
        ),
    )
    KILLED = (
        "killed",
        Policy(
            is_retried=True,
            job_is_lost=True,
            advice="Running the grid or `orch run -f {sig}` again "
            "goes on from the last checkpoint.",
        ),
    )
    HANG = (
        "hang",
        Policy(
            is_retried=True,
            blames_node=True,
            advice=f"{_RETRIED} If it hangs at the same place on each, see the stacks, "
            "mend it, and add --retry --code today.",
        ),
    )
    CRASHED = (
        "crashed",
        Policy(
            advice="That is a fault in compiled code, or in what it was given. "
            "Mend it, then add --retry."
        ),
    )
    DIVERGED = (
        "diverged",
        Policy(
            needs_other_code=True,
            advice="Lower optim.lr, set optim.max_norm, or look for NaN in the data.",
        ),
    )
    DRIFT = (
        "drift",
        Policy(
            advice="Put that back and add --retry, or add --on-drift accept to go on "
            "as a mixed XP, or use --clear."
        ),
    )
    NO_PROGRESS = "no progress", Policy(is_final=True)
    TOO_MANY_REQUEUES = (
        "too many requeues",
        Policy(is_final=True, advice="Raise slurm.max_num_timeout, then add --retry."),
    )
    SETUP_FAILED = (
        "setup failed",
        Policy(advice="Mend that line, in slurm.setup or the cluster profile, then add --retry."),
    )
    NEVER_STARTED = (
        "never started",
        Policy(
            advice="Mend what the job's output shows, then add --retry. "
            "`orch doctor --job` tries the set-up."
        ),
    )
    FOLDER_NOT_SHARED = (
        "XP folder not shared",
        Policy(
            advice="Mend that, and check it with `orch doctor --job`. "
            "In the same folder, add --retry."
        ),
    )
    SNAPSHOT_MISSING = "snapshot missing", Policy(needs_other_code=True)
    SNAPSHOT_DAMAGED = "snapshot damaged", Policy(needs_other_code=True)
    CHECKPOINT_FAILED = "checkpoint failed"
    DAMAGED_CHECKPOINTS = "damaged checkpoints"
    MIRROR_UNREACHABLE = "mirror unreachable"

    # Cancellations.
    BY_REQUEST = "by request"
    INTERRUPTED = "interrupted"
    STOPPED_THROUGH_RAY = "stopped through Ray"
    CLEARED = "cleared"
    COPIED = "copied"
    PRUNED = "pruned", Policy(is_final=True)
    REPLACED = "replaced", Policy(is_resubmitted=True)
    DROPPED = "dropped from its grid", Policy(is_resubmitted=True)

    # Why an XP that has an attempt is still new.
    SUBMIT_LIMIT = "held back by the site's submit limit", Policy(is_hold=True, is_waiting=True)
    WAITING_FOR_PARENT = (
        "waiting for its parent, after which `orch grid` or `orch launch` submits it",
        Policy(is_hold=True, is_waiting=True),
    )
    WAITING_FOR_PLACE = "waiting for a place in its search", Policy(is_hold=True, is_waiting=True)
    PARENTS_READY = "its parents are ready", Policy(is_hold=True, is_waiting=True)
    PARENT_STOPPED = (  # Only earlier releases store it.
        "its parent is unfinished and has no job: run that, or name one of its checkpoints",
        Policy(is_hold=True),
    )
    ABANDONED = "its launcher stopped before submitting it", Policy(is_waiting=True)
    TURN_NOT_REACHED = "its job ended before its turn", Policy(is_waiting=True, keeps_code=True)
    REFUSED = "the back end refused it"
    REFUSED_IN_JOB = (
        "a job tried to submit it, and was refused",
        Policy(is_hold=True, is_waiting=True),
    )
    NO_RESULT = "left no result"
    """It ran with excluded keys, such as `show=true`, and trained nothing. A job is `completed`."""
    STRANDED = "its job could no longer start as submitted", Policy(keeps_code=True)
    PROJECT_MOVED = "its project moved before it started", Policy(keeps_code=True)

    # Of jobs that are live, or whose end is unknown.
    BEING_SUBMITTED = "being submitted"
    WAITING_FOR_TURN = "waiting for its turn in the job"
    COMPLETING = "completing"
    REQUEUED_BY_SCHEDULER = "the scheduler requeued it"
    """An interruption whose cause isn't known yet. The job's next start finds it out."""
    DORA_LEFT_NO_RECORD = (
        "Dora's job left no record of how it ended, and Slurm has forgotten it; --retry resumes it"
    )

    @property
    def is_retryable(self) -> bool:
        """Whether an XP that failed for this reason is submitted again without `--retry`."""
        return self.policy.is_retried

    @classmethod
    def of_exception(cls, error: BaseException) -> "Reason":
        """Return the first reason that recognises this exception, or else `EXCEPTION`."""
        class_names = {base.__name__ for base in type(error).__mro__}
        for reason in cls:
            for class_name, pattern in reason.policy.exceptions.items():
                if class_name in class_names and re.search(pattern, str(error)):
                    return reason
        return cls.EXCEPTION

    @classmethod
    def requeued(cls, cause: "Reason | None") -> "Reason":
        """Return the reason of an XP that is pending because its job was requeued."""
        return cls(f"requeued: {cause}")

    @classmethod
    def unreadable(cls, error: Exception | str) -> "Reason":
        """Return the reason of an XP with a damaged file, in the words of the error."""
        return cls._unlisted(str(error), _UNREADABLE)

    @classmethod
    def waiting(cls, text: str) -> "Reason":
        """Return the reason of a waiting XP that is going to start by itself."""
        return cls._unlisted(text, _WAITING)

    @classmethod
    def blocked(cls, text: str, is_failure: bool = True) -> "Reason":
        """Return the reason of a waiting XP whose parent has failed, or else was pruned."""
        return cls._unlisted(text, _BLOCKED if is_failure else _FORGONE)

    @classmethod
    def _missing_(cls, value: object) -> "Reason | None":
        """Make `Reason(text)` pass on a text that is not listed."""
        return cls._unlisted(value, _DEFAULT) if isinstance(value, str) else None

    @classmethod
    def _unlisted(cls, text: str, policy: Policy) -> "Reason":
        reason = str.__new__(cls, text)
        reason._name_ = reason._value_ = text
        reason.policy = policy
        return reason

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[str]]:
        return Reason, (self.value,)  # Some Pythons pickle a member's name, which needs a listing.


def policy_of(reason: Reason | None) -> Policy:
    """Return the reason's policy, or the default one where there is no reason."""
    return reason.policy if reason else _DEFAULT
