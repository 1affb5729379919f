"""`orch gc`: what it lists, what it deletes, and above all what it doesn't."""

import io
import os
import signal
import sys

import pytest
from gc_shelf import GcShelf, age, epochs_left, gc, names
from in_process import files_under, orch
from support import launch

import orchestrator
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.upkeep import disk, removal


@pytest.fixture
def shelf(plain):
    yield GcShelf(plain)
    disk.remove(plain.root / "outputs")  # Or the fixture would cancel this very process's attempts.


def test_it_lists_with_sizes_and_deletes_only_what_is_confirmed(shelf, monkeypatch):
    wanted, loose = shelf.xp("wanted", snapshot="used"), shelf.xp("loose\x1b[2J")
    shelf.grid("g", wanted)
    shelf.checkpoints(wanted, 3)
    used, unused, provenance = map(
        shelf.folder, ("snapshots/used", "snapshots/unused", "provenance/unused")
    )
    before = files_under(shelf.root)

    done = orch("gc")
    assert "2.0 KiB  2d  snapshots/unused" in done.stdout
    assert "label=loose\\x1b[2J" in done.stdout
    assert "--yes" in done.stderr
    assert gc("--yes", "--dry-run")["freed"] == 0
    assert orchestrator.gc().freed == orchestrator.gc(yes=True, dry_run=True).freed == 0
    assert files_under(shelf.root) == before

    terminal = io.StringIO("n\n\ny\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    assert gc()["freed"] == 4096
    assert not unused.exists()
    assert not provenance.exists()
    assert loose.folder.exists()
    assert epochs_left(wanted) == [1, 2, 3]

    assert names(gc("--xps", "--yes")["items"]) == [loose.sig]
    assert os.listdir(wanted.folder.parent) == [wanted.sig]
    assert used.exists()
    assert epochs_left(wanted) == [1, 2, 3]


def test_a_snapshot_goes_only_together_with_its_last_xp(shelf):
    xp, snapshot = shelf.xp("loose", snapshot="s"), shelf.folder("snapshots/s")
    shelf.checkpoints(xp, 2)
    assert gc("--snapshots")["items"] == []
    orchestrator.gc(["xps", "snapshots"], xps=xp.sig, confirm=lambda garbage: ["snapshots"])
    assert snapshot.exists()
    size, garbage = (
        disk.measure(xp.folder)[0],
        gc(xp.sig, "--xps", "--checkpoints", "--snapshots", "--yes"),
    )
    assert [item["deleted"] for item in garbage["items"]] == [True] * 3
    assert garbage["freed"] == size + 2048
    assert not snapshot.exists()


@pytest.mark.parametrize(
    "result",
    [
        None,
        "history.json",
        "checkpoints/c/state.pkl",
        "evaluations/e.json",
        "attempts/1/steps.jsonl",
        "my/model.pt",
    ],
)
def test_an_xp_with_results_goes_only_if_it_is_named_or_matched(shelf, result):
    named, matched, other = xps = [
        shelf.xp(label, state="failed" if result else "completed") for label in "abc"
    ]
    for path in (xp.folder / result for xp in xps if result):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[]")
    for flags in ([], ["--xps"], ["--older-than", "0s"]):
        assert "it has results" in orch("gc", *flags, "--yes").stdout
    assert orchestrator.gc(yes=True).items == orchestrator.gc(xps=[], yes=True).items == []
    assert "every XP" in orch("gc", "--where", " ", "--yes", status=2).stderr
    assert names(gc(named.sig[:5], "--yes")["items"]) == [named.sig]
    assert names(gc("--where", f"sig=='{matched.sig}'", "--yes")["items"]) == [matched.sig]
    assert shelf.store.sigs() == [other.sig]


def test_naming_an_xp_takes_nothing_else_and_spares_what_is_needed(shelf):
    parent, wanted, loose = (
        shelf.xp("parent", state="completed"),
        shelf.xp("wanted"),
        shelf.xp("loose"),
    )
    child = shelf.xp("child", {"continue_from": parent.sig}, state="completed")
    shelf.grid("g", wanted)
    snapshot = shelf.folder("snapshots/unused")
    reasons = {kept["reason"] for kept in gc(parent.sig, wanted.sig, "--yes")["kept"]}
    assert reasons == {f"{child.sig} continues from it", "it is in the grid g"}
    gc(parent.sig, child.sig, "--yes")
    assert set(shelf.store.sigs()) == {wanted.sig, loose.sig}
    assert snapshot.exists()


def test_forgetting_a_grid_keeps_its_results_unless_it_is_named(shelf):
    first, second = shelf.xp("first", state="completed"), shelf.xp("second", state="completed")
    shelf.grid("one", first), shelf.grid("two", second)
    gc("--forget", "one", "--yes"), gc("two", "--forget", "two", "--yes")
    assert shelf.store.sigs() == [first.sig]
    assert shelf.store.grid_names() == []


def test_the_code_of_every_attempt_stays(shelf):
    xp = shelf.xp("a", state="completed", snapshot="first")
    shelf.attempt(xp, code_copy="second").end(ExitRecord("completed"))
    for name in ("first", "second", "unused"):
        shelf.folder(f"snapshots/{name}")
    gc("--yes")
    assert sorted(os.listdir(shelf.store.folder / "snapshots")) == ["first", "second"]


def test_a_replaced_result_goes_and_its_code_only_with_it(shelf):
    old, snapshot = shelf.xp("a", state="completed", snapshot="s"), shelf.folder("snapshots/s")
    (replaced := shelf.store.folder / "replaced").mkdir()
    old.folder.rename(replaced / f"{old.sig}-1")
    new = shelf.xp("a", state="completed")
    assert gc("--snapshots", "--yes")["items"] == []
    assert f"replaced/{old.sig}-1  label=a" in orch("gc", "--yes").stdout
    assert os.listdir(replaced) == []
    assert not snapshot.exists()
    assert new.folder.exists()


def test_the_age_filter_and_bad_arguments(shelf):
    old, new = shelf.xp("old"), shelf.xp("new")
    (new.folder / "attempts/1/rank0.log").write_text("just now")
    assert names(gc("--older-than", "1d")["items"]) == [old.sig]
    assert gc("--older-than", "1w")["items"] == []
    assert "30d" in orch("gc", "--older-than", "soon", status=2).stderr
    assert "no record" in orch("gc", "--forget", "nothing", status=2).stderr
    with pytest.raises(orchestrator.OrchError, match="Did you mean 'xps'"):
        orchestrator.gc("xp")


def test_the_record_of_a_grid_without_a_file_counts_until_it_is_forgotten(shelf, plain):
    alone, shared = shelf.xp("alone"), shelf.xp("shared")
    shelf.grid("gone", alone, shared)
    shelf.grid("here", shared)
    plain.grid("here", "launcher()")
    assert "--forget 'gone'" in orch("gc", "--yes").stderr
    assert alone.folder.exists()
    assert "still has its file" in orch("gc", "--forget", "here", status=2).stderr
    gc("--forget", "gone", "--yes")
    assert shelf.store.sigs() == [shared.sig]
    assert shelf.store.grid_names() == ["here"]


def test_which_checkpoints_stay(shelf):
    xp = shelf.xp("a", {"every": 4, "checkpoint": {"save_every": "${every}"}})
    shelf.attempt(xp, {"checkpoint": {"save_every": None}}).end(ExitRecord("completed"))
    paths = shelf.checkpoints(xp, 9, best=2, suspect=[9])
    (paths[7] / "state.pkl").write_bytes(b"cut short")
    paths[0].rename(f"{paths[0]}.damaged")
    gc("--checkpoints", "--yes")
    assert epochs_left(xp) == [2, 4, 7, 8, 9]
    assert len(os.listdir(paths[0].parent)) == 5


def test_an_older_checkpoint_stays_if_the_newest_fails_its_checksum(shelf):
    xp = shelf.xp("a")
    (shelf.checkpoints(xp, 3)[2] / "state.pkl").write_bytes(b"y" * 1000)
    assert "checksum" in orch("gc", "--checkpoints", "--yes").stderr
    assert epochs_left(xp) == [2, 3]


@pytest.mark.parametrize("started", [True, False])
@pytest.mark.parametrize(
    "source",
    [
        "{sig}",
        "//sig/{sig}",
        "//sig/{sig:.5}",
        "outputs/xps/{sig}",
        "{checkpoint}",
        "link",
        "${{base}}",
        "/old/{sig}",
    ],
)
def test_what_another_xp_continues_from_stays(shelf, source, started):
    first, other = shelf.xp("first"), shelf.xp("other")
    second = shelf.xp("second", {"resume_from": first.sig})
    checkpoint = shelf.checkpoints(second, 3)[0]
    (shelf.root / "link").symlink_to(checkpoint)
    config = {
        "base": second.sig,
        "continue_from": source.format(sig=second.sig, checkpoint=checkpoint),
    }
    third = shelf.xp("third", config, started)
    shelf.grid("g", third)
    garbage = gc("--yes")
    assert names(garbage["items"]) == [other.sig]
    assert epochs_left(second) == [1, 2, 3]
    assert f"{second.sig} continues from it" in [kept["reason"] for kept in garbage["kept"]]


def test_a_source_from_a_variable_that_is_not_set_may_be_any_xp(shelf):
    loose = shelf.xp("loose")
    shelf.xp("heir", {"continue_from": "${oc.env:NOT_SET_HERE}"}, started=False)
    assert "NOT_SET_HERE" in orch("gc", "--yes").stderr
    assert loose.folder.exists()


@pytest.mark.parametrize(
    "text", ["{", "null", '{"format": 99}', '{"format": 1, "sigs": 3, "kinds": 3}']
)
@pytest.mark.parametrize(
    ("record", "goes"),
    [
        ("xps/{sig}/attempts/1/attempt.json", set()),
        ("grids/g.json", {"checkpoints", "snapshots", "leftovers"}),
        ("xps/{sig}/xp.json", {"xps", "checkpoints", "snapshots", "leftovers"}),
    ],
)
def test_an_unreadable_record_may_name_anything(shelf, record, goes, text):
    damaged = shelf.xp("damaged")
    shelf.xp("loose"), shelf.checkpoints(shelf.xp("trained"), 2)
    shelf.grid("g")
    shelf.folder("snapshots/s"), shelf.folder("submissions/0123456789ab")
    (shelf.store.folder / record.format(sig=damaged.sig)).write_text(text)
    assert {item["kind"] for item in gc("--yes")["items"]} == goes
    assert damaged.folder.exists()


def test_whatever_may_be_live_stays(shelf):
    evaluating, elsewhere, waiting = map(shelf.xp, ("evaluating", "elsewhere", "waiting"))
    shelf.attempt(evaluating, kind="evaluate")
    shelf.attempt(elsewhere, place="another-host")
    shelf.attempt(waiting, backend="local").end(ExitRecord("unsubmitted", "waiting for room"))
    for xp in (evaluating, elsewhere, waiting):
        shelf.checkpoints(xp, 2)
        shelf.folder(f"xps/{xp.sig}/checkpoints/.001-00003-step3.tmp")
    os.utime(shelf.xp("about to start", started=False).folder)
    shelf.folder("snapshots/just-taken", seconds=5)
    garbage = gc("--yes")
    assert garbage["items"] == []
    assert len(garbage["kept"]) == 8


def test_leftovers(shelf):
    xp = shelf.xp("a", token="aaaaaaaaaaaa")
    shelf.grid("g", xp)
    dead = [
        shelf.folder("xps/.12345678.0a0b0c0d.trash", seconds=0),
        shelf.folder("snapshots/.draft-0123456789ab"),
        shelf.folder("submissions/bbbbbbbbbbbb"),
        shelf.folder(f"xps/{xp.sig}/checkpoints/.001-00003-step3.tmp"),
    ]
    alive = [
        shelf.folder("snapshots/.draft-ba9876543210", seconds=3600),
        shelf.folder("snapshots/.s.0a0b0c0d.aside"),
        shelf.folder("submissions/aaaaaaaaaaaa"),
        shelf.folder("submissions/cccccccccccc", seconds=3600),
        shelf.folder(f"xps/{xp.sig}/.mine.tmp"),
    ]
    dead[1].chmod(0o555)
    gc("--yes")
    assert not any(path.exists() for path in dead)
    assert all(path.exists() for path in alive)


def test_symlinks_are_never_followed(shelf, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    moved, linking, loose = map(shelf.xp, ("moved", "linking", "loose"))
    shelf.grid("g", linking)
    shelf.checkpoints(moved, 2), shelf.checkpoints(linking, 2)
    for path in (moved.folder, linking.folder / "checkpoints", shelf.folder("provenance/p").parent):
        path.symlink_to(path.rename(outside / path.name))
    (loose.folder / "data").symlink_to(outside)
    (shelf.store.folder / "snapshots").mkdir()
    (shelf.store.folder / "snapshots/s").symlink_to(outside)
    before = files_under(age(outside))
    assert gc("--yes")["items"] == []
    [item] = gc(moved.sig, loose.sig, "--yes")["items"]
    assert item["sig"] == loose.sig
    assert item["deleted"]
    assert item["bytes"] < 2000
    assert files_under(outside) == before


CHANGES = {
    "started": lambda shelf, xp: shelf.attempt(xp),
    "run to its end": lambda shelf, xp: shelf.attempt(xp).end(ExitRecord("completed")),
    "evaluated": lambda shelf, xp: shelf.attempt(xp, kind="evaluate"),
    "put in a grid": lambda shelf, xp: shelf.grid("g", xp),
    "continued from": lambda shelf, xp: shelf.xp("heir", {"continue_from": xp.sig}, started=False),
}


@pytest.mark.parametrize("moment", ["while gc asks", "after its second look"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_xp_that_is_taken_up_meanwhile_stays(shelf, monkeypatch, change, moment):
    xp, take = shelf.xp("a"), removal._take_xp
    seen = []

    def happen():
        CHANGES[change](shelf, xp)
        seen.append(files_under(xp.folder))

    if moment != "while gc asks":
        monkeypatch.setattr(removal, "_take_xp", lambda *arguments: happen() or take(*arguments))
    [item] = orchestrator.gc(
        confirm=lambda garbage: (moment == "while gc asks" and happen()) or ["xps"]
    ).items
    assert not item.deleted
    assert item.reason
    assert [files_under(xp.folder)] == seen


def test_a_launcher_finds_the_xp_claimed_while_it_is_deleted(shelf, monkeypatch):
    xp, set_aside, claims = shelf.xp("a"), disk.set_aside, []
    latest = xp.latest()
    monkeypatch.setattr(
        disk, "set_aside", lambda p: claims.append(xp.claim(latest.spec, latest)) or set_aside(p)
    )
    gc("--yes")
    assert claims == [None]
    assert os.listdir(xp.folder.parent) == []


@pytest.mark.parametrize("how", ["touched", "named"])
def test_a_snapshot_that_is_taken_up_at_the_last_moment_is_put_back(shelf, monkeypatch, how):
    snapshot, set_aside = shelf.folder("snapshots/s"), disk.set_aside

    def just_before(path):
        os.utime(path) if how == "touched" else shelf.xp("new", snapshot="s")
        return set_aside(path)

    monkeypatch.setattr(disk, "set_aside", just_before)
    assert "Kept" in orch("gc", "--snapshots", "--yes").stderr
    assert os.listdir(snapshot.parent) == ["s"]
    assert (snapshot / "file").exists()


def test_a_failed_deletion_is_reported_and_the_rest_go(shelf, monkeypatch):
    stuck, other, set_aside = shelf.xp("stuck"), shelf.xp("other"), disk.set_aside
    before = files_under(stuck.folder)

    def refuse(path):
        if path == stuck.folder:
            raise PermissionError(13, "Permission denied", str(path))
        return set_aside(path)

    monkeypatch.setattr(disk, "set_aside", refuse)
    assert "Permission denied" in orch("gc", "--yes", status=1).stderr
    assert files_under(stuck.folder) == before
    assert not other.folder.exists()


def test_ctrl_c_puts_back_what_was_set_aside(shelf, monkeypatch):
    xp, set_aside = shelf.xp("a"), disk.set_aside
    before = files_under(xp.folder)
    monkeypatch.setattr(
        disk, "set_aside", lambda path: signal.raise_signal(signal.SIGINT) or set_aside(path)
    )
    with pytest.raises(KeyboardInterrupt):
        orchestrator.gc(yes=True)
    assert files_under(xp.folder) == before


def test_an_xp_with_a_tag_or_a_note_stays(shelf):
    tagged, noted, untagged, late = (
        shelf.xp(label) for label in ("tagged", "noted", "untagged", "late")
    )
    orchestrator.tag(tagged.sig, "paper")
    orchestrator.note(noted.sig, "Keep this.")
    orchestrator.tag(untagged.sig, "paper")
    orchestrator.tag(untagged.sig, "paper", remove=True)
    garbage = orchestrator.gc(
        ["xps"], confirm=lambda listed: orchestrator.tag(late.sig, "late") and ["xps"]
    )
    assert {kept.reason for kept in garbage.kept} == {"it has the tag paper", "it has a note"}
    assert set(shelf.store.sigs()) == {tagged.sig, noted.sig, late.sig}


def test_an_xp_stays_while_its_job_may_be_live(fake_backend, plain):
    fake_backend.declare(requeues_unasked=True)
    done, running, failed = (launch(f"x={x}") for x in range(3))
    fake_backend.job(done).finish()
    fake_backend.job(running).start()
    fake_backend.job(failed).fail()
    fake_backend.is_down = True
    kept = gc(failed.sig, "--yes")["kept"]
    assert "may still hold its job" in kept[0]["reason"]

    fake_backend.is_down = False
    garbage = gc(done.sig, running.sig, failed.sig, "--yes")
    deleted = [item for item in garbage["items"] if item["deleted"]]
    assert names(deleted) == sorted([done.sig, failed.sig])
    assert names(garbage["kept"]) == [running.sig]
    fake_backend.finish_all()
    assert plain.states() == ["completed"]
