"""Launchers and jobs on real Slurm, each of which sees the XP folder through its own cache."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from cached_mounts import LOGIN_NODES, NODES, Hosts
from in_process import files_under
from support import FIXTURES, live_jobs, shell, slurm_state, steps_taken, wait_for

from orchestrator.backends.base import scheduler_log
from orchestrator.backends.log_causes import cause_in_log, death_line
from orchestrator.experiment.attempt import Attempt, AttemptSpec, ExitRecord, Heartbeat, Start
from orchestrator.experiment.checkpoints import list_checkpoints
from orchestrator.experiment.retries import has_saved_since
from orchestrator.experiment.xp import XP
from orchestrator.util import records

HELD = {"additional_parameters": {"hold": True}}


class Site:
    """A project whose XP folder each login node and each node sees through its own cache."""

    def __init__(self, sandbox, hosts):
        self.sandbox, self.hosts = sandbox, hosts
        self.python = shlex.join(hosts.python())

    def grid(self, *xps):
        """Each XP is its overrides and its `slurm.*` settings."""
        lines = [
            f"launcher.slurm(python={self.python!r}, **{slurm!r})({overrides!r})"
            for overrides, slurm in xps
        ]
        self.sandbox.grid("g", "\n".join(lines))

    def start(self, host, *arguments):
        command = [*self.hosts.python(host), "-P", "-m", "orchestrator", *arguments, "--json"]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        self.sandbox.started.append(process)
        return process

    def orch(self, host, *arguments):
        """The XPs that the command prints."""
        return json.loads(self.start(host, *arguments).communicate()[0])

    def submit(self, host, *flags):
        return self.orch(host, "grid", "g", "--no-monitoring", *flags)

    def statuses(self):
        """As they really are."""
        return self.sandbox.statuses("g")

    def wait_until_ended(self):
        wait_for(lambda: not live_jobs(self.sandbox, "slurm"), 300)


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "work").mkdir(exist_ok=True)
    made = Hosts(tmp_path / "work" / "outputs", tmp_path / "mounts")
    yield made
    made.close()


@pytest.fixture
def site(slurm, hosts, plain):
    hosts.mount(*LOGIN_NODES, *NODES)
    return Site(plain, hosts)


@pytest.fixture
def resuming(site):
    """The site, with fixtures/resuming.py for its entry point."""
    shutil.copy(FIXTURES / "resuming.py", site.sandbox.root / "plain.py")
    config = (
        "{x: 0, steps: 100000, seconds: 0.3, stops_itself: true, raises: false, slurm: {gpus: 0}}"
    )
    site.sandbox.write("config/config.yaml", config)
    site.sandbox.write(".gitignore", "journal/")
    (site.sandbox.root / "journal").mkdir()
    return site


def journal(site, event):
    path = site.sandbox.root / "journal" / "0"
    lines = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else []
    return [line for line in lines if line["event"] == event]


def shown(xps):
    return [(xp["state"], xp["reason"]) for xp in xps]


def requeue_onto(node, job_id):
    shell("scancel", "--signal=USR2", job_id)
    wait_for(lambda: slurm_state(job_id) == "PENDING")
    shell("scontrol", "update", f"JobId={job_id}", f"ReqNodeList={node}", "StartTime=now")


def test_two_launchers_give_one_job(site):
    site.grid(*(({"x": x}, HELD) for x in range(1, 7)))
    for host in LOGIN_NODES:
        assert shown(site.submit(host, "--dry-run")) == [("new", None)] * 6
    for flags in ([], ["--replace"]):
        launchers = [
            site.start(host, "grid", "g", "--no-monitoring", *flags) for host in LOGIN_NODES
        ]
        outputs = [json.loads(launcher.communicate()[0]) for launcher in launchers]
        assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
        jobs = [(status.state, status.job_id) for status in site.statuses()]
        assert {state for state, _ in jobs} == {"pending"}
        for host in LOGIN_NODES:
            assert [(xp["state"], xp["job_id"]) for xp in site.submit(host)] == jobs
        assert list(live_jobs(site.sandbox, "slurm").values()) == [1] * 6


def test_a_host_that_has_missed_an_xp_cancels_its_job(site):
    site.grid(({"x": 1}, HELD), ({"x": 2}, HELD))
    sigs = [xp["sig"] for xp in site.submit("login2", "--dry-run")]
    site.submit("login1")
    assert shown(site.orch("login2", "cancel", sigs[0])) == [("cancelled", "by request")]
    assert shown(site.orch("login2", "cancel", "g")) == [("cancelled", "by request")]
    assert not live_jobs(site.sandbox, "slurm")


@pytest.mark.usefixtures("attended")
def test_a_host_that_watched_the_jobs_shows_how_they_really_ended(site, monkeypatch):
    """One host asks while Slurm knows the jobs, and another once Slurm has forgotten them."""
    site.hosts.mount("login3")
    gated = [{"x": 1}, {"fail": True}, {"x": 3}, {"x": 4}]
    site.grid(
        *(({"gate": "go", **overrides}, HELD) for overrides in gated),
        ({"gate": "go", "x": 5}, {"nodes": 2, **HELD}),
    )
    site.submit("login1")
    for host in ("login2", "login3"):
        assert {xp["state"] for xp in site.orch(host, "status", "g")} == {"pending"}
    statuses = site.statuses()
    shell("scontrol", "release", ",".join(status.job_id for status in statuses))
    wait_for(lambda: all((status.folder / "environment0.json").exists() for status in statuses))
    killed, cancelled = statuses[2:4]
    os.kill(wait_for(killed.attempt.heartbeat).process["pid"], signal.SIGKILL)
    shell("scancel", cancelled.job_id)
    wait_for(cancelled.attempt.exit_record)
    site.sandbox.write("go", "")
    site.wait_until_ended()
    (statuses[4].folder / "inputs.json").write_text("{")

    known = site.orch("login2", "status", "g")
    killed.attempt.beat(dataclasses.replace(killed.attempt.heartbeat(), heartbeat=1.0))
    with monkeypatch.context() as patch:
        for command in ("squeue", "sacct"):
            site.sandbox.wrap(patch, command, "true")
        forgotten = site.orch("login3", "status", "g")
    for xps in (known, forgotten):
        assert shown(xps) == [
            ("completed", None),
            ("failed", "exception"),
            ("failed", "killed"),
            ("cancelled", "interrupted"),
            ("completed", None),
        ]
        assert xps[0]["metrics"] == {"valid": {"loss": 1}}
        assert xps[0]["stale"] == []
        assert "inputs.json" in xps[4]["stale"][0]
        assert xps[2]["attempts"][0]["message"] == "Rank 0 was killed by SIGKILL."
    assert [len(xp["attempts"]) for xp in site.submit("login1")] == [1, 1, 2, 1, 1]


def test_a_superseded_worker_stops_without_writing(resuming, monkeypatch):
    site = resuming
    site.grid(({}, {"nodelist": "node1"}))
    site.submit("login1")
    [old] = site.statuses()
    worker = psutil.Process(wait_for(lambda: journal(site, "saved"))[0]["pid"])
    worker.suspend()
    try:
        site.hosts.miss("node1", old.attempt.folder.with_name("2"))
        old.attempt.beat(dataclasses.replace(old.attempt.heartbeat(), heartbeat=1.0))
        # Slurm has lost the job, and its worker has long been silent.
        with monkeypatch.context() as patch:
            site.sandbox.wrap(patch, "squeue", f'$REAL "$@" | sed "/^{old.job_id}|/d"')
            site.grid(({}, HELD))
            assert len(site.submit("login2")[0]["attempts"]) == 2
        saved = len(journal(site, "saved"))
    finally:
        worker.resume()
    # It may have been stopped in a save. Only a successor that has started removes that draft.
    wait_for(lambda: slurm_state(old.job_id) == "FAILED" or len(journal(site, "saved")) > saved + 1)
    assert len(journal(site, "saved")) <= saved + 1
    assert "stops without writing" in old.attempt.log().read_text()
    assert old.attempt.exit_record() is None
    assert shown(site.orch("login1", "status", "g")) == [("pending", "JobHeldUser")]


def test_a_requeued_main_finds_its_checkpoint_on_a_node_that_had_missed_it(resuming):
    site = resuming
    site.grid(({}, {"nodelist": "node1", **HELD}))
    site.submit("login1")
    [status] = site.statuses()
    site.hosts.miss("node2", status.folder / "checkpoint.th", status.attempt.folder.with_name("2"))
    shell("scontrol", "release", status.job_id)
    wait_for(lambda: journal(site, "saved"))
    requeue_onto("node2", status.job_id)
    _, second = wait_for(lambda: len(starts := journal(site, "resumed")) == 2 and starts)
    assert second["step"] == max(
        line["step"] for line in journal(site, "saved") if line["pid"] != second["pid"]
    )
    assert site.statuses()[0].attempt.heartbeat().hosts == ["node2"]


def test_a_requeued_solver_resumes_from_its_newest_checkpoint(slurm, hosts, project):
    hosts.mount("login1", "node1", "node2")
    site = Site(project, hosts)
    project.write(
        "slow.py",
        """
        from probe import *

        class Slow(Probe):
            def step(self, batch):
                time.sleep(0.5 * (self._run.attempt.number == 1))
                return super().step(batch)
        """,
    )
    overrides = {"solver._target_": "slow.Slow", "optim.epochs": 2, "optim.updates_per_epoch": 30}
    site.grid((overrides, {"nodelist": "node1", **HELD}))
    site.submit("login1")
    [status] = site.statuses()
    hosts.miss(
        "node2", *(status.folder / name for name in ("checkpoints", "history.json", "inputs.json"))
    )
    shell("scontrol", "release", status.job_id)
    wait_for(lambda: len(steps_taken(status)) >= 3, 300)
    requeue_onto("node2", status.job_id)
    site.wait_until_ended()
    assert steps_taken(status) == list(range(1, 61))
    [xp] = site.orch("login1", "status", "g")
    assert (xp["state"], xp["step"]) == ("completed", 60)
    assert [attempt["hosts"] for attempt in xp["attempts"]] == [["node1"], ["node2"]]


def test_a_cancellation_arrives_without_a_signal(resuming, monkeypatch):
    site = resuming
    site.grid(({}, {}))
    site.submit("login2")
    wait_for(lambda: journal(site, "saved"))
    with monkeypatch.context() as patch:
        site.sandbox.wrap(patch, "scancel", "true")
        canceller = site.start("login1", "cancel", "g")
    ending = wait_for(site.statuses()[0].attempt.exit_record)
    assert (ending.state, ending.reason) == ("cancelled", "by request")
    assert shown(json.loads(canceller.communicate()[0])) == [("cancelled", "by request")]
    assert shown(site.submit("login2")) == [("cancelled", "by request")]


def save_checkpoint(attempt):
    (attempt.xp_folder / "checkpoints" / "001-00001-step1").mkdir(parents=True)


def log_a_death(attempt):
    with scheduler_log(attempt).open("a") as log:
        log.write(death_line(0, signal.SIGSEGV))


PROCESS = {"host": "far", "pid": 1, "started": 0}
CHANGES = {
    "ending": (lambda attempt: attempt.end(ExitRecord("completed")), Attempt.exit_record),
    "start": (lambda attempt: attempt.begin(Start("1", 0)), Attempt.start),
    "pulse": (
        lambda attempt: attempt.beat(Heartbeat(PROCESS, "1", [], 1, 0, 0)),
        Attempt.heartbeat,
    ),
    "cancellation": (lambda attempt: attempt.request_cancel("by request"), Attempt.cancellation),
    "cancel file": (lambda attempt: attempt.request_cancel("by request"), Attempt.is_cancelled),
    "sticky bit": (Attempt.mark_cancelled, Attempt.is_cancelled),
    "claim": (
        lambda attempt: XP(attempt.xp_folder).claim(attempt.spec, attempt),
        Attempt.is_superseded,
    ),
    "job id": (
        lambda attempt: attempt.record_job("1" * 99),
        lambda seen: Attempt.read(seen.folder).spec.job_id,
    ),
    "hang": (lambda attempt: attempt.stacks.write_text("Rank 0"), Attempt.has_hung),
    "last words": (log_a_death, cause_in_log),
    "checkpoint": (save_checkpoint, lambda seen: list_checkpoints(seen.xp_folder)),
    "flashy's checkpoint": (
        lambda attempt: (attempt.xp_folder / "checkpoint.th").touch(),
        has_saved_since,
    ),
    "history": (
        lambda attempt: (attempt.xp_folder / "history.json").write_text("[{}]"),
        lambda seen: XP(seen.xp_folder).history(),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_another_host_writes_is_seen_at_once(hosts, name):
    change, look = CHANGES[name]
    hosts.mount("login1")
    (xp := XP(hosts.folder / "xps" / "0123abcd")).folder.mkdir(parents=True)
    attempt = xp.claim(
        AttemptSpec(
            "train", "slurm", "lab", "t", 0, "{}", [], "/", PROCESS, 0, created=time.time() - 9
        ),
        None,
    )
    scheduler_log(attempt).parent.mkdir(parents=True)
    for empty in (attempt.stacks, scheduler_log(attempt)):
        empty.touch()
    seen = Attempt.read(hosts.seen_from("login1", attempt.folder))
    assert not look(seen)
    (seen.folder / "attempt.json").stat()
    change(attempt)
    assert look(seen)


def test_the_mount_hides_a_new_file_until_orch_looks_again_and_that_changes_nothing(hosts):
    hosts.mount("login1")
    path = hosts.folder / "submissions" / "token" / "manifest.json"
    seen = hosts.seen_from("login1", path)
    hosts.miss("login1", path)
    assert records.read_json(seen) is None
    path.parent.mkdir(parents=True)
    path.write_text("[1]")
    before = files_under(hosts.folder)
    assert not seen.exists()
    assert records.read_json(seen, trust_cache=True) is None
    assert records.read_json(seen) == [1]
    assert records.read_json(seen.with_name("other.json")) is None
    assert files_under(hosts.folder) == before


def test_looking_again_in_a_folder_that_is_a_symbolic_link_creates_nothing(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to(folder)
    assert not records.exists(tmp_path / "link" / "history.json")
    assert os.listdir(folder) == []
