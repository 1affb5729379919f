"""Two users share an XP folder. Both have this process's rights, so only orch stops them."""

import dataclasses
import os
import pwd
from contextlib import contextmanager
from unittest import mock

from in_process import files_under, orch
from made_up import Shelf
from support import unavailable

import orchestrator
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.owners import is_callers
from orchestrator.util import records

ME = f"user {pwd.getpwuid(os.getuid()).pw_name}"
COLLEAGUE = 61002


@contextmanager
def as_colleague():
    with mock.patch.object(os, "getuid", lambda: COLLEAGUE):
        yield


def edit_request(attempt, **changes):
    records.write(attempt.folder / "attempt.json", dataclasses.replace(attempt.spec, **changes))


def give_away(path):
    if os.getuid():
        unavailable("needs root, to give files to another user")
    for each in (path, *path.rglob("*")):
        os.utime(each, (0, 0))
        os.chown(each, COLLEAGUE, -1)


def test_a_colleagues_version_of_a_grid_does_not_displace_mine(fake_backend, plain):
    def run(body):
        plain.grid("g", body)
        return [status.sig for status in orchestrator.run_grid("g", monitor=False)]

    def listed(grid):
        return [status.sig for status in plain.statuses(grid)]

    mine = run("launcher(gate='never')")
    with as_colleague():
        assert listed("g") == mine
        assert run("pass") == listed("g") == []
    assert listed("g") == mine and listed(f"g@{COLLEAGUE}") == []
    assert [status.sig for status in orchestrator.cancel("g")] == mine


def test_an_older_folder_of_two_projects_lets_neither_delete_the_others_xps(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "common"))
    first, second = (Shelf(tmp_path / name) for name in ("first", "second"))
    assert first.project.store == second.project.store
    theirs, mine = first.add("seed=1"), second.add("seed=2")
    monkeypatch.chdir(second.root)
    assert [status.stale for status in orchestrator.status()] == [
        [f"the project {first.root} trained it"],
        [],
    ]
    assert (
        f"the project {first.root}" in orch("launch", "seed=1", "--clear", "--yes", status=2).stderr
    )
    orch("gc", theirs.sig, mine.sig, "--yes")
    assert second.project.store.sigs() == [theirs.sig]


def test_cancelling_a_shared_grid_stops_the_callers_part(fake_backend, plain):
    plain.grid("g", "launcher(gate='never', x=1)\nlauncher(gate='never', x=2)")
    mine, theirs = orchestrator.run_grid("g", monitor=False)
    for job in fake_backend.live:
        job.start()
    edit_request(theirs.attempt, uid=COLLEAGUE)
    try:
        said = orch("cancel", "g", status=1).stderr
        assert f"Cancelled {mine.sig}." in said and f"{theirs.sig} (user {COLLEAGUE})" in said
        assert plain.states("g") == ["cancelled", "running"]
    finally:
        edit_request(theirs.attempt)


def test_a_colleagues_finished_xp_is_neither_cleared_nor_collected(shelf):
    xp = shelf.add("seed=1")
    before = files_under(xp.folder)
    with as_colleague():
        assert ME in orch("launch", "seed=1", "--clear", "--yes", status=2).stderr
        for arguments in (["--xps"], [xp.sig], ["--where", "seed==1"]):
            assert f"it belongs to {ME}" in orch("gc", *arguments, "--yes").stdout
    assert files_under(xp.folder) == before


def test_gc_leaves_a_colleagues_other_files(shelf):
    store = shelf.project.store
    (store.folder / "replaced").mkdir(parents=True)
    old = shelf.add("seed=1")
    edit_request(old.latest(), uid=COLLEAGUE)
    old.folder.rename(store.folder / "replaced" / f"{old.sig}-1")
    shelf.add("seed=2", grid="theirs")
    for name in (
        "snapshots/s",
        "provenance/p",
        "submissions/0123456789ab",
        "xps/.12345678.0a0b0c0d.trash",
    ):
        give_away(shelf.write(f"outputs/{name}/file", "x").parent)
    give_away(store.folder / "grids/theirs.json")
    before = files_under(store.folder)
    assert orchestrator.gc(yes=True).items == []
    assert f"user {COLLEAGUE}" in orch("gc", "--forget", "theirs", "--yes", status=2).stderr
    assert files_under(store.folder) == before


def test_a_colleagues_closed_xp_holds_back_only_snapshots(shelf, monkeypatch):
    closed, mine = shelf.add("seed=1"), shelf.add("seed=2")
    (closed.latest().folder / "attempt.json").write_text("{")  # No mode keeps root from reading it.
    give_away(closed.folder)
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != closed.folder and access(path, mode)
    )
    os.utime(snapshot := shelf.write("outputs/snapshots/s/file", "x").parent, (0, 0))
    orchestrator.gc(["xps", "snapshots"], xps=mine.sig, yes=True)
    assert shelf.project.store.sigs() == [closed.sig] and snapshot.exists()


def test_whose_an_xp_is(shelf):
    evaluated, resumed, copied, damaged = (shelf.add(f"seed={seed}") for seed in range(4))
    request = dataclasses.replace(evaluated.latest().spec, kind="eval.1", uid=COLLEAGUE)
    evaluated.claim(request, None).end(ExitRecord("completed"))
    edit_request(resumed.latest(), uid=COLLEAGUE)
    shelf.add("seed=1")
    edit_request(
        copied.latest(), uid=COLLEAGUE, launcher={"host": "a cluster", "pid": 1, "started": 0}
    )
    (damaged.latest().folder / "attempt.json").write_text("{")
    assert [is_callers(xp) for xp in (evaluated, resumed, copied, damaged)] == [
        True,
        False,
        True,
        True,
    ]
    give_away(copied.folder), give_away(damaged.folder)
    assert not is_callers(copied) and not is_callers(damaged)
