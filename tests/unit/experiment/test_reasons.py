"""Reasons behave as their text, survive storage, and are recognised from their one entry."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest

from orchestrator.errors import RecordError
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.reasons import Policy, Reason
from orchestrator.experiment.state import State
from orchestrator.util import records


@pytest.mark.parametrize("text", ["node failure", "Priority", "a later release's failure"])
def test_a_reason_is_its_text(text):
    reason = Reason(text)
    assert reason == text and {text: 1}[reason] == 1
    assert (str(reason), f"{reason}", repr(reason)) == (text, text, repr(text))
    assert json.dumps(reason) == json.dumps(text)
    for duplicate in (pickle.loads(pickle.dumps(reason)), copy.deepcopy(reason)):
        assert duplicate == text and duplicate.policy == reason.policy


def test_unlisted_text_has_the_default_policy_and_stays_unlisted():
    assert Reason("Priority").policy == Policy()
    assert "Priority" not in list(Reason)


def test_only_failures_that_are_not_the_users_fault_are_retried():
    retried = {reason for reason in Reason if reason.is_retryable}
    assert retried >= {"node failure", "hang", "killed", "preempted"}
    assert not retried & {"exception", "crashed", "bad config", "time limit", "by request"}


@pytest.mark.parametrize("text", ["hang", "a later release's failure"])
def test_an_exit_record_stores_plain_text_and_reads_it_as_types(tmp_path, text):
    path = tmp_path / "ending.json"
    records.write(path, ExitRecord(State.FAILED, Reason(text)))
    stored = json.loads(path.read_text())
    assert (stored["state"], stored["reason"]) == ("failed", text)
    exit_record = records.read(path, ExitRecord)
    assert exit_record.state is State.FAILED
    assert exit_record.reason.is_retryable == (text == "hang")


@pytest.mark.parametrize("fields", [{"state": "running"}, {"state": "done"}, {"reason": 5}])
def test_an_exit_record_with_a_wrong_state_or_reason_is_damaged(tmp_path, fields):
    path = tmp_path / "ending.json"
    path.write_text(json.dumps({"format": 2, "state": "failed"} | fields))
    with pytest.raises(RecordError, match="can't be read"):
        records.read(path, ExitRecord)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (type("OutOfMemoryError", (RuntimeError,), {})("tried 2 GiB"), "GPU out of memory"),
        (RuntimeError("CUDA error: out of memory"), "GPU out of memory"),
        (ValueError("CUDA out of memory"), "exception"),
        (MemoryError(), "host out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "host out of memory"),
        (KeyError("x"), "exception"),
    ],
)
def test_exceptions_are_recognised(error, reason):
    assert Reason.of_exception(error) is Reason(reason)


def test_no_source_compares_the_text_of_a_reason():
    source = Path(records.__file__).parent.parent
    comparison = re.compile(r"""\breason (==|!=|in|not in) \(?["']|["'] in [\w.]*\breason\b""")
    assert not [file for file in source.rglob("*.py") if comparison.search(file.read_text())]
