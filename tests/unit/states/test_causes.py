"""Telling why a job failed, from an exception or from what was printed as it ended."""

from pathlib import Path

import pytest

from orchestrator.backends.log_causes import cause_in_text
from orchestrator.worker.failures import failure
from orchestrator.worker.ranks import _ending_from_torchrun


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("CUDA error: out of memory"), "GPU out of memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "GPU out of memory",
        ),
        (RuntimeError("wandb: Connection reset by peer"), "exception"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), "killed"),
        (MemoryError(), "host out of memory"),
        (ValueError("CUDA out of memory is what I fear"), "exception"),
    ],
)
def test_errors_of_memory_and_lost_ranks_are_told_from_the_users(error, reason):
    assert failure(error, 0).reason == reason


@pytest.mark.parametrize(
    ("note", "statuses", "message"),
    [
        ("", [-9, -6], "Rank 0 was killed by SIGKILL."),
        ("", [-6, 1], "Rank 0 was killed by SIGABRT."),
        (
            "Unable to shutdown process 7 via 15, forcefully exiting via 9",
            [-6, -9],
            "Rank 0 was killed by SIGABRT.",
        ),
    ],
)
def test_the_rank_that_died_first_is_told_from_those_that_followed(note, statuses, message):
    report = note + "".join(
        f"\n  rank      : {rank}\n  exitcode  : {status}" for rank, status in enumerate(statuses)
    )
    assert _ending_from_torchrun(report, Path("log"), False).message == message


@pytest.mark.parametrize("words", ["Invalid job id specified", "Job is pending execution"])
def test_a_job_that_the_controller_forgot_as_it_began_was_killed(words):
    cause = cause_in_text(f"srun: error: Unable to confirm allocation for job 7: {words}\n")
    assert (cause.reason, cause.message.endswith(words)) == ("killed", True)
