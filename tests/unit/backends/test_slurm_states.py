"""From what `squeue` and `sacct` print to each attempt's job."""

import os
from pathlib import Path

import pytest

from orchestrator.backends.slurm import queue
from orchestrator.backends.slurm.backend import SlurmBackend
from orchestrator.backends.slurm.queue import cancel_ids, parse_listing
from orchestrator.experiment.attempt import TRAIN, Attempt, AttemptSpec
from orchestrator.experiment.store import Store
from orchestrator.util import processes

TOKEN = "0123456789ab"
NAME = f"grid:{TOKEN}"


@pytest.fixture
def calls(monkeypatch):
    """Slurm's commands as they are called. Each answers with `calls.answers[command]`."""

    class Calls(list):
        answers: dict[str, str]

    def slurm(*command):
        made.append(command)
        return made.answers.get(command[0], "")

    made = Calls()
    made.answers = {}
    monkeypatch.setattr(queue, "slurm", slurm)
    return made


def attempt(index, job_id):
    spec = AttemptSpec(
        TRAIN, "slurm", "lab", TOKEN, index, "{}", [], "/", processes.identify(), os.getuid()
    )
    spec.job_id = job_id
    return Attempt(Path.cwd() / "xps" / f"{index:08}" / "attempts" / "1", 1, spec)


@pytest.mark.parametrize(
    ("squeue", "sacct", "expected"),
    [
        (f"7_[0-3]|PENDING|Priority||{NAME}", "", ("pending", "Priority")),
        (f"7_1|COMPLETING|None|n1|renamed|/xps/{TOKEN}/job.sbatch", "", ("running", "completing")),
        (f"7_1|FAILED|None|n1|{NAME}\n8_1|PENDING|None||{NAME}", "", ("pending", None)),
        ("7_1|RUNNING|None|n1|grid:ba9876543210", "", None),  # The id has come round again.
        (f"7_0|PENDING|None||{NAME}", "", ("cancelled", None)),  # The rest of its array waits on.
        ("", f"7_1|PREEMPTED|None|n1|{NAME}\n7_1|TIMEOUT|None|n1|{NAME}", ("failed", "time limit")),
        ("", f"7_1|CANCELLED by 1000|None|n1|{NAME}", ("cancelled", None)),
        ("", f"7_1|RUNNING|None|n1|{NAME}", None),  # Accounting lags.
        (f"7_0|PENDING|None||{NAME}", f"7_1|RUNNING|None|n1|{NAME}", None),
        ("", "", None),
    ],
)
def test_the_job_of_a_member_of_an_array(calls, squeue, sacct, expected):
    calls.answers = {"squeue": squeue, "sacct": sacct}
    [job] = SlurmBackend(Store(Path.cwd())).states([attempt(1, "7_1")])
    assert (job and (job.state, job.reason)) == expected


def test_many_jobs_take_one_call_of_each_command(calls):
    SlurmBackend(Store(Path.cwd())).states([attempt(n, f"7_{n}") for n in range(20)])
    assert [command[0] for command in calls] == ["squeue", "sacct"]


def test_dependents_are_cancelled_first_and_an_array_at_once(calls):
    cancel_ids(["7_0", "7_2", "8", "9"])
    assert calls == [("scancel", "--quiet", "9", "8", "7_[0,2]")]


@pytest.mark.parametrize(
    ("word", "state", "is_live"),
    [
        ("EXPEDITING", "pending", True),
        ("SUSPENDED", "running", True),
        ("REVOKED", "unknown", True),
        ("NEW_ONE", "unknown", True),
    ],
)
def test_rare_states_are_read_right_or_are_unknown(word, state, is_live):
    rows = list(parse_listing(f"7_[1,4-10:3%2]|{word}|None||name"))
    assert [(row.member, row.job.state, row.job.is_live) for row in rows] == [
        (n, state, is_live) for n in (1, 4, 7, 10)
    ]
