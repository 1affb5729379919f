"""Tables of many XPs: what a summary shows, and which files it reads."""

import dataclasses
import io
import json
import os
import re
import shutil
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
from in_process import files_under, orch

import orchestrator
from orchestrator.backends.base import Job
from orchestrator.backends.slurm.backend import SlurmBackend
from orchestrator.experiment.attempt import Attempt, AttemptSpec, ExitRecord, Heartbeat
from orchestrator.experiment.inputs import Inputs
from orchestrator.experiment.state import State
from orchestrator.experiment.store import Membership, Store
from orchestrator.experiment.xp import Identity
from orchestrator.grid import monitor
from orchestrator.project.discovery import find_project
from orchestrator.reports.summary import MAX_ROWS, SUMMARY_ROWS
from orchestrator.reports.table import Column, build_table
from orchestrator.states import lookup
from orchestrator.util import progress, records

SIZE = 150
ODD = {
    3: "exception",
    40: "diverged",
    41: "exception",
    70: "running",
    71: "pending",
    72: "pending",
    90: "cancelled",
}
_listeners = []


def _audit(event, arguments):
    if _listeners and event in ("open", "os.listdir", "os.scandir"):
        _listeners[-1].append(str(arguments[0]))


sys.addaudithook(_audit)


@contextmanager
def reads():
    """How many files and folders of each XP are opened."""
    counts = Counter()
    _listeners.append(paths := [])
    try:
        yield counts
    finally:
        _listeners.pop()
    counts.update(found[1] for path in paths if (found := re.search(r"/xps/([0-9a-f]{8})", path)))


def sig(number):
    return f"{0xFFFFFFFF - number:08x}"  # In the opposite order to their age.


class Lab:
    """XPs that are written as records, whose jobs are on a Slurm that answers from `jobs`."""

    def __init__(self, root):
        self.store, self.jobs, self.questions = Store(root / "outputs"), {}, 0

    def xp(self, number):
        return self.store.xp(sig(number))

    def add(self, number, fate="completed", attempt=1):
        folder = self.xp(number).folder / "attempts" / str(attempt)
        folder.mkdir(parents=True)
        records.write(
            folder.parent.parent / "xp.json",
            Identity(sig(number) * 5, [f"x={number}"], [["x", number]]),
        )
        launcher, token = {"host": "far", "pid": 1, "started": 0}, f"{attempt}{number:011x}"
        request = AttemptSpec(
            "train", "slurm", "lab", token, 0, "{}", [f"x={number}"], "/", launcher, 0
        )
        request.created, request.job_id = 1000.0 * attempt + number, f"{attempt}_{number}"
        records.write(folder / "attempt.json", request)
        history = [{"valid": {"loss": number + 1 / epoch}} for epoch in (1, 2)]
        (folder.parent.parent / "history.json").write_text(json.dumps(history))
        records.write(folder.parent.parent / "inputs.json", Inputs())
        if fate != "pending":
            Attempt(folder, attempt, request).beat(
                Heartbeat(launcher, request.job_id, ["far"], 1, started=0, heartbeat=1)
            )
        if fate in ("running", "pending"):
            self.jobs[token] = Job(State(fate), "Priority", request.job_id)
        else:
            state, reason = (fate, None) if fate in ("completed", "cancelled") else ("failed", fate)
            Attempt(folder, attempt, request).end(
                ExitRecord(state, reason, reason and f"Trouble in {number}", time=1, inputs="same")
            )

    def states(self, attempts):
        self.questions += 1
        return [self.jobs.get(attempt.spec.token) for attempt in attempts]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.orch]\n")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("x: 0\n")
    lab = Lab(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(SlurmBackend, "place", lambda self: "lab")
    monkeypatch.setattr(SlurmBackend, "states", lab.states)
    for number in range(SIZE):
        lab.add(number, ODD.get(number, "completed"))
    return lab


def rows(text):
    """Each row's number, state and signature."""
    found = re.findall(r"^(\d+) .*? (\w+) +([0-9a-f]{8})\b", text, re.MULTILINE)
    return [(int(number), state, signature) for number, state, signature in found]


def test_a_summary_has_failures_first_with_their_row_numbers_and_counts(lab):
    text = orch("status").stdout
    shown = rows(text)
    assert [number for number, _, _ in shown[:7]] == list(ODD) and len(shown) == SUMMARY_ROWS
    assert shown[-1] == (SIZE - 1, "completed", sig(SIZE - 1))
    assert set(shown) < set(everything := rows(orch("status", "--all").stdout))
    assert [(number, signature) for number, _, signature in everything] == [
        (n, sig(n)) for n in range(SIZE)
    ]
    assert f"{sig(40)} failed (diverged): Trouble in 40" in text
    assert text.splitlines()[-5:] == [
        "2 failed: exception",
        "1 failed: diverged",
        "2 pending: Priority",
        "Showing 20 of 150 XPs. --all prints every row, and --json every record.",
        "3 failed, 1 running, 2 pending, 1 cancelled, 143 completed",
    ]


def test_a_summary_opens_three_things_an_xp_asks_once_and_writes_nothing(lab):
    before = files_under(lab.store.folder)
    with reads() as counts:
        shown = {signature for _, _, signature in rows(orch("status").stdout)}
    assert {counts[sig(number)] for number in range(SIZE) if sig(number) not in shown} == {3}
    assert max(counts.values()) <= 12 and lab.questions == 1
    assert files_under(lab.store.folder) == before


def test_many_failures_hide_neither_a_rare_one_nor_drift(lab):
    for number in range(SIZE, SIZE + 60):
        lab.add(number, "exception")
    lab.xp(10).record_drift({"lr": {"old": 1, "new": 2}})
    text = orch("status").stdout
    assert {10, 40, 70, 71, 90} < {number for number, _, _ in rows(text)}
    assert (
        "62 failed: exception" in text
        and "1 XP has drifted" in text
        and f"{sig(10)} has drifted" in text
    )


@pytest.mark.parametrize("name", ["attempts/1/attempt.json", "attempts/1/ending.json", "xp.json"])
def test_a_damaged_record_comes_to_the_top(lab, name):
    number = SIZE - 1 if name == "xp.json" else 20  # The name of an XP is read only if it is shown.
    (lab.xp(number).folder / name).write_text('{"format": 1, "sta')
    text = orch("status").stdout
    assert rows(text)[3][1:] == ("unknown", sig(number))
    assert f"{name} can't be read" in text and "1 unknown, " in text and "142 completed" in text


def test_a_record_that_was_reformatted_reads_the_same(lab):
    before = orch("status").stdout
    for number, layout in ((20, {}), (21, {"indent": 2}), (22, {"indent": 1, "sort_keys": True})):
        path = lab.xp(number).folder / "attempts/1/attempt.json"
        path.write_text(json.dumps(json.loads(path.read_text()), **layout))
    assert orch("status").stdout == before
    assert [brief.sig for brief in lookup.state_counts().briefs] == [
        sig(number) for number in range(SIZE)
    ]


def test_json_is_what_the_python_function_gives(lab):
    lab.add(3, "completed", attempt=2)
    lab.add(5, "running", attempt=2)
    (lab.xp(6).folder / "attempts/2").mkdir()  # A claim that is half made.
    shutil.rmtree(lab.xp(7).folder / "attempts")
    (lab.xp(8).folder / "history.json").write_text("[{")
    (lab.xp(9).folder / "history.json").write_text('[{"valid": {"loss": NaN}}]')
    (lab.xp(11).folder / "attempts/1/ending.json").unlink()
    stage = Attempt.read(lab.xp(12).folder / "attempts/1")
    records.write(stage.folder / "attempt.json", dataclasses.replace(stage.spec, kind="evaluate"))
    stage.folder.rename(stage.folder.with_name("evaluate-1"))
    lab.store.record_membership(
        "g", Membership([sig(n) for n in range(SIZE + 5)], ["train"] * (SIZE + 5))
    )
    for grid in ([], ["g"]):
        lab.questions = 0
        printed = json.loads(orch("status", *grid, "--json").stdout)
        assert lab.questions == 1
        statuses = orchestrator.status(*grid)
        assert printed == [status.record() for status in statuses]
        assert (
            orch("status", *grid, "--all").stdout
            == build_table(statuses, all_rows=True).plain() + "\n"
        )


def test_an_xp_that_is_retried_while_the_table_is_made_shows_its_new_attempt(lab):
    counts = lookup.state_counts()
    lab.add(3, "pending", attempt=2)
    [status] = counts.read([3])
    assert (status.state, status.job_id, counts.briefs[3].state) == ("pending", "2_3", "pending")


def test_statuses_keep_the_values_of_the_moment_they_were_read(lab):
    statuses = orchestrator.status()
    shutil.rmtree(lab.store.folder)
    status = statuses[5]
    assert (status.name, status.epoch, status.metrics) == ("x=5", 2, {"valid": {"loss": 5.5}})
    assert status.history == [{"valid": {"loss": 6}}, {"valid": {"loss": 5.5}}]
    status.history.append({})
    assert status.epoch == 3


def test_an_explorer_sees_only_the_rows_shown_and_none_is_marked_best(lab):
    statuses, seen = orchestrator.status(), []

    def process(status, history):
        seen.append(status.sig)
        return history[-1]

    columns = [Column("valid.loss", best="min")]
    assert "*" not in build_table(statuses, columns, process).plain() and len(seen) == SUMMARY_ROWS
    assert "0.5 *" in build_table(statuses, columns, process, all_rows=True).plain()
    assert len(build_table(statuses[:MAX_ROWS]).rows) == MAX_ROWS


def test_a_monitor_touches_only_unfinished_xps(lab):
    statuses = orchestrator.status()

    def refresh(numbers):
        lab.jobs.popitem()
        return lookup.observe_xps(find_project(), [statuses[number].xp for number in numbers])

    with reads() as counts, monitor.display(build_table, to_stdout=False) as show:
        monitor.watch(
            refresh, statuses, lambda now: (show(now), build_table(now)), interval_minutes=0
        )
    assert set(counts) == {sig(70), sig(71), sig(72)}
    assert counts[sig(70)] > counts[sig(71)] > counts[sig(72)]


def test_a_log_gets_counts_when_many_xps_change_at_once(lab, capsys):
    for number in range(SIZE, 2 * SIZE):
        lab.add(number, "pending")
    with monitor.display(build_table, to_stdout=False) as show:
        show(orchestrator.status())
        show(orchestrator.status())
    assert (
        capsys.readouterr().err == "3 failed, 1 running, 152 pending, 1 cancelled, 143 completed\n"
    )


def test_a_job_id_is_found_in_one_pass(lab):
    with reads() as counts:
        assert lookup.find_xp(lab.store, "1_40").sig == sig(40)
        with pytest.raises(orchestrator.OrchError, match="No XP has the signature or job id"):
            lookup.find_xp(lab.store, "123")
    assert set(counts.values()) == {4}


def test_reading_many_xps_shows_a_bar_on_a_terminal(lab, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    orchestrator.status()
    assert "Reading XPs" in terminal.getvalue() and f"1/{SIZE}" in terminal.getvalue()
