"""Syncing with the real libraries: TensorBoard's files, MLflow on SQLite, and W&B offline."""

import dataclasses
import json
import math
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy
import psutil
import pytest
import read_back
from dora_projects import CONFIG, HYDRA, DoraLab
from in_process import files_under, orch
from made_up import MARKUP, losses
from stepper import STEPPER, ended, flat, has_sent_steps
from support import wait_for
from wandb_server import WandbServer

import orchestrator
from orchestrator.config.settings import load_settings
from orchestrator.config.trackers import TRACKERS, check_trackers, wanted_trackers
from orchestrator.errors import UsageError
from orchestrator.experiment import annotations
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.media import MediaWriter
from orchestrator.experiment.steps import StepWriter
from orchestrator.project.discovery import find_project
from orchestrator.trackers import export, live, sync
from orchestrator.trackers.base import quiet_libraries
from orchestrator.worker import encoding

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all the tests, since MLflow takes seconds to make it."""
    yield tmp_path_factory.mktemp("mlflow") / "new folder" / "runs.db"
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch, tmp_path, database):
    for name in [
        name
        for name in os.environ
        if name.startswith(("WANDB_", "MLFLOW_")) and name != "WANDB_SERVICE"
    ]:
        monkeypatch.delenv(name)
    folders = {
        f"WANDB_{name}_DIR": str(database.parent.parent / name)
        for name in ("CONFIG", "CACHE", "DATA")
    }
    own = {"MLFLOW_TRACKING_URI": f"sqlite:///{database}", "MLFLOW_EXPERIMENT_NAME": tmp_path.name}
    patience = dict.fromkeys(
        ["ORCH_SYNC_SECONDS", "WANDB__SERVICE_WAIT", "WANDB_INIT_TIMEOUT"], "300"
    )
    for name, value in (OFFLINE | folders | own | patience).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=TRACKERS)
def tracker(request):
    return request.param


def runs(sandbox, tracker):
    default = sandbox.root / "outputs" / "trackers" / tracker
    if tracker == "mlflow":
        return read_back.mlflow_runs(
            os.environ["MLFLOW_TRACKING_URI"], os.environ["MLFLOW_EXPERIMENT_NAME"]
        )
    if tracker == "wandb":
        return read_back.wandb_runs(os.environ.get("WANDB_DIR", default))
    return read_back.tensorboard_runs(os.environ.get("ORCH_TENSORBOARD_DIR", default))


def the_run(sandbox, tracker):
    [seen] = runs(sandbox, tracker).values()
    return seen


def log(xp, steps, value=1.0, first_step=0, key="loss"):
    writer = StepWriter(xp.latest().folder, first_step)
    for step in steps:
        writer.write(step, {key: value}, when=1e9 + 1000 * xp.latest().number + step)
    writer.close()


def log_media(xp, kind, content, step):
    writer = MediaWriter(xp.latest().folder)
    writer.write(kind, "generate", "sample", content, 1, step)
    writer.close()


def results(*targets, **options):
    return [(synced.result, synced.points) for synced in orchestrator.sync(*targets, **options)]


def test_everything_arrives_and_arrives_once(shelf, tracker, monkeypatch, database):
    monkeypatch.setenv("TOKEN", "hunter2")
    typed = ["+data='ftp://me:hunter3@host/a'", "+lines=['export HF_TOKEN=hunter3 A_KEY=$B']"]
    xp = shelf.add(
        "optim.lr=0.5", "+token=${oc.env:TOKEN}", *typed, history=losses(4, 2), grid="sweep"
    )
    log(xp, range(1, 6), 0.25)
    image, sound = (
        encoding.png(numpy.ones((3, 4, 4)), "image"),
        encoding.wav(numpy.zeros(80), 8000, "sound"),
    )
    for kind, content in {"text": b"<b>bold</b>", "image": image, "audio": sound}.items():
        log_media(xp, kind, content, 5)
    annotations.change_tags(xp.folder, ["baseline"])
    annotations.add_note(xp.folder, "Worth a second look")
    before = files_under(xp.folder)

    assert (
        f"{tracker}: 1 sent (11 points, 3 media files) in "
        in orch("sync", "sweep", "--to", tracker).stdout
    )
    [again] = json.loads(orch("sync", xp.sig[:4], "--to", tracker, "--json").stdout)
    assert (again["sig"], again["result"], again["points"]) == (xp.sig, "unchanged", 0)
    assert results(to=tracker, force=True) == [("sent", 11 if tracker == "wandb" else 0)]

    seen = runs(shelf, tracker)[again["run_id"]]
    assert seen.curves == {
        "step/loss": flat(range(1, 6), 0.25),
        "train/loss": [(1, 2), (2, 1)],
        "train/duration": flat([1, 2]),
        "valid/loss": [(1, 4), (2, 2)],
    }
    assert seen.media["image/generate/sample"] == [(5, image)] and seen.media[
        "audio/generate/sample"
    ] == [(5, sound)]
    [(_, text)] = seen.media["text/generate/sample"]
    assert {"tensorboard": b"    <b>bold", "wandb": b"&lt;b&gt;bold", "mlflow": b"<b>bold"}[
        tracker
    ] in text
    assert (float(seen.config["optim.lr"]), seen.config["token"]) == (0.5, "${oc.env:TOKEN}")
    assert all(
        word in seen.about
        for word in (xp.sig, "opt.lr=0.5", "sweep", "baseline", "Worth a second look")
    )
    assert (seen.state, seen.ending) == (
        "completed",
        {"tensorboard": 1, "wandb": 0, "mlflow": "FINISHED"}[tracker],
    )
    written = [path for folder in (shelf.root, database.parent) for path in folder.rglob("*")]
    assert not [path for path in written if path.is_file() and b"hunter2" in path.read_bytes()]
    assert seen.config["data"] == "ftp://me:hidden@host/a" and "HF_TOKEN=hidden A_KEY=$B" in str(
        seen.config["lines"]
    )
    sent = [path for path in written if path.is_file() and not path.is_relative_to(xp.folder)]
    assert not [path for path in sent if b"hunter3" in path.read_bytes() or "hunter3" in str(path)]
    assert files_under(xp.folder) == before

    annotations.change_tags(xp.folder, ["baseline"], remove=True)
    annotations.change_tags(xp.folder, ["winner"])
    orchestrator.sync(to=tracker)
    later = the_run(shelf, tracker)
    assert ("winner" in later.about, "baseline" in later.about, later.curves) == (
        True,
        False,
        seen.curves,
    )


def test_a_resumed_xp_is_one_run_with_each_step_once(shelf, tracker):
    xp = shelf.add(history=losses(*range(8)), state="running")
    log(xp, range(1, 11))
    log_media(xp, "text", b"first", 8)
    orchestrator.sync(to=tracker)
    assert (
        the_run(shelf, tracker).ending
        == {"tensorboard": None, "wandb": "preempted", "mlflow": "RUNNING"}[tracker]
    )
    xp.latest().end(ExitRecord("failed", "killed"))
    orchestrator.sync(to=tracker)
    seen = the_run(shelf, tracker)
    assert (seen.state, seen.ending) == (
        "failed: killed",
        {"wandb": 1, "mlflow": "FAILED"}.get(tracker),
    )

    shelf.add("device=cuda", history=losses(*range(9)), state="cancelled")
    log(xp, range(6, 13), 2.0, first_step=5)
    log_media(xp, "text", b"second", 8)
    orchestrator.sync(to=tracker)
    seen, kept = the_run(shelf, tracker), 10 if tracker == "mlflow" else 5
    assert seen.curves["step/loss"] == flat(range(1, kept + 1)) + flat(range(kept + 1, 13), 2.0)
    assert seen.curves["valid/loss"] == [(epoch + 1, epoch) for epoch in range(9)]
    [(_, text)] = seen.media["text/generate/sample"]
    assert b"second" in text
    assert (seen.state, seen.ending) == (
        "cancelled",
        {"wandb": 255, "mlflow": "KILLED"}.get(tracker),
    )
    if tracker == "mlflow":
        assert seen.config["device"] == "cpu" and "orch.param.device=cuda" in seen.about

    xp.clear()
    shelf.add(history=losses(7))
    orchestrator.sync(to=tracker)
    assert sorted(len(seen.curves["valid/loss"]) for seen in runs(shelf, tracker).values()) == [
        1,
        9,
    ]


def test_awkward_names_and_values(shelf, tracker):
    names = ["a@b", "a#b", "../up//", "_step", "x" * 300, "*", MARKUP, "\udcff"]
    metrics = dict.fromkeys(names, 1) | {
        "text": "no number",
        "list": [1],
        "none": None,
        "huge": 10**400,
    }
    history = [
        {"valid": metrics | {"loss": value}, "flat": 3, "step": {"loss": 5}}
        for value in (math.nan, math.inf, 1)
    ]
    long, many = (
        "+long=" + "y" * 7000,
        "+many={" + ",".join(f"k{number}:1" for number in range(120)) + "}",
    )
    xp = shelf.add(
        f"label='{MARKUP}'",
        long,
        many,
        "+nan=nan",
        "+odd={a@b:1}",
        "+art='wandb-artifact://a/b:v0'",
        history=history,
    )
    log(xp, [0, 1], -math.inf)
    assert results(to=tracker) == [("sent", 3 * (len(names) + 3) + 2)]
    seen = the_run(shelf, tracker)
    (_, nan), (_, infinite), last = seen.curves["valid/loss"]
    assert math.isnan(nan) and infinite > 1e308 and last == (3, 1)
    assert [value < -1e308 for _, value in seen.curves["step/loss"]] == [True, True]
    assert sum(curve == flat([1, 2, 3]) for curve in seen.curves.values()) == len(names)
    assert (
        seen.config["label"] == MARKUP
        and seen.config["long"].startswith("y" * 5000)
        and "many.k119" in seen.config
    )
    assert "\x1b" not in seen.about


def test_a_sync_that_ends_midway_goes_on(shelf, tracker, monkeypatch):
    log(shelf.add(), range(1, 1301))
    monkeypatch.setattr(export, "BATCH_POINTS", 100)
    mark, marked = export._mark, []

    def end_before_noting(*arguments):
        marked.append(arguments)
        if len(marked) == 2:
            raise KeyboardInterrupt
        return mark(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(export, "_mark", end_before_noting)
        orchestrator.sync(to=tracker)
    assert the_run(shelf, tracker).ending not in ("FINISHED", 0, 1)
    monkeypatch.setattr(export, "BATCH_POINTS", 1100)  # More than MLflow takes at once.
    assert results(to=tracker) == [
        ("sent", {"tensorboard": 1200, "wandb": 1300, "mlflow": 1100}[tracker])
    ]
    assert the_run(shelf, tracker).curves["step/loss"] == flat(range(1, 1301))


def test_a_new_destination_gets_everything_and_a_lost_ledger_doubles_nothing(
    shelf, tracker, monkeypatch, tmp_path
):
    log(shelf.add(), range(1, 4))
    orchestrator.sync(to=tracker)
    variable = {
        "tensorboard": "ORCH_TENSORBOARD_DIR",
        "wandb": "WANDB_DIR",
        "mlflow": "MLFLOW_EXPERIMENT_NAME",
    }
    monkeypatch.setenv(variable[tracker], str(tmp_path / "other"))
    assert results(to=tracker) == [("sent", 3)]
    shutil.rmtree(shelf.root / "outputs/trackers/sent")
    orchestrator.sync(to=tracker)
    assert the_run(shelf, tracker).curves == {"step/loss": flat([1, 2, 3])}
    if tracker == "mlflow":
        client = sys.modules["mlflow"].MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        [run] = client.search_runs(
            [client.get_experiment_by_name(str(tmp_path / "other")).experiment_id]
        )
        client.delete_run(run.info.run_id)
    else:
        shutil.rmtree(tmp_path / "other")
    assert results(to=tracker, force=tracker == "mlflow") == [("sent", 3)]
    assert the_run(shelf, tracker).curves == {"step/loss": flat([1, 2, 3])}


def test_mlflow_needs_no_variable(shelf, monkeypatch, database):
    shelf.add(history=losses(1))
    orchestrator.sync(to="mlflow")
    default = shelf.root / "outputs/trackers/mlflow/mlflow.db"
    default.parent.mkdir()
    shutil.copy(database, default)  # Quicker than having it made again.
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert f"in sqlite:///{default}, experiment work" in orch("sync", "--to", "mlflow").stdout
    assert len(read_back.mlflow_runs(f"sqlite:///{default}", "work")) == 1
    assert len(list(default.parent.glob("mlartifacts/*/artifacts/config.yaml"))) == 1


def test_a_damaged_xp_or_a_server_that_is_down_stops_nothing_else(shelf, monkeypatch):
    good, damaged, empty = (
        shelf.add(history=losses(1)),
        shelf.add("seed=1"),
        shelf.add("seed=2", state="running"),
    )
    (damaged.folder / "history.json").write_text("[{")
    unstarted = shelf.add("seed=3", state="cancelled")
    (unstarted.latest().folder / "pulse.json").unlink()
    doras = shelf.write("outputs/xps/0123abcd/.argv.json", '["seed=9"]').parent
    (doras / "history.json").write_text(json.dumps(losses(3)))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        )
        done = orch("sync", "--to", "mlflow,tensorboard", "--json", status=1)
    found = {
        (synced["sig"], synced["tracker"]): synced["result"] for synced in json.loads(done.stdout)
    }
    sigs = (good.sig, empty.sig, doras.name, damaged.sig, unstarted.sig)
    assert [found[sig, "tensorboard"] for sig in sigs] == [
        "sent",
        "sent",
        "sent",
        "failed",
        "not started",
    ]
    assert [found[sig, "mlflow"] for sig in sigs] == ["failed"] * 4 + ["not started"]
    assert len(done.stderr.splitlines()) == 2 and "history.json can't be read" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr
    seen = {run_id[:8]: run for run_id, run in runs(shelf, "tensorboard").items()}
    assert seen.keys() == set(sigs[:3]) and (seen[empty.sig].curves, seen[empty.sig].state) == (
        {},
        "running",
    )
    assert (seen[doras.name].curves["valid/loss"], seen[doras.name].config) == (
        [(1, 3)],
        {"seed": 9},
    )


def test_only_one_process_sends_an_xp(shelf):
    xp = shelf.add(state="running")
    orchestrator.sync(to="tensorboard")
    log(xp, [1])
    [path] = shelf.root.glob("outputs/trackers/sent/*/*/*.json")
    entry, elsewhere = json.loads(path.read_text()), {"host": "node7", "pid": 5, "started": 0}
    path.write_text(json.dumps(entry | {"holder": elsewhere, "renewed": time.time()}))
    assert "Process 5 on node7 is sending it" in orch("sync", "--to", "tensorboard").stderr
    path.write_text(json.dumps(entry | {"format": 2}))
    assert "Upgrade orch" in orch("sync", "--to", "tensorboard", status=1).stderr
    path.write_text(json.dumps(entry | {"holder": elsewhere, "renewed": time.time() - 200}))
    assert results(to="tensorboard") == [("sent", 1)]
    log(xp, [2])
    threads = [
        threading.Thread(target=orchestrator.sync, kwargs={"to": "tensorboard"}) for _ in range(4)
    ]
    with quiet_libraries():  # Or the threads would race to change the environment.
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)
    assert the_run(shelf, "tensorboard").curves == {"step/loss": flat([1, 2])}


def test_following_ends_with_the_xps(shelf, tracker, monkeypatch):
    xp = shelf.add(state="running")
    log(xp, range(1, 5))

    def resume():
        xp.claim(dataclasses.replace(xp.latest().spec, restart=1), xp.latest())
        log(xp, range(3, 7), 2.0, first_step=2)

    events = [
        lambda: log(xp, [5]),
        lambda: None,
        resume,
        lambda: xp.latest().end(ExitRecord("completed")),
    ]
    monkeypatch.setattr(sync, "_pause", lambda: events.pop(0)())
    orch("sync", "--to", tracker, "--follow")
    seen, kept = the_run(shelf, tracker), 5 if tracker == "mlflow" else 2
    assert seen.curves["step/loss"] == flat(range(1, kept + 1)) + flat(range(kept + 1, 7), 2.0)
    assert (seen.state, events) == ("completed", [])


def test_trackers_are_by_default_those_of_each_xp(shelf):
    shelf.add(history=losses(1))
    assert "Name one: --to tensorboard|wandb|mlflow" in orch("sync", status=2).stderr
    assert "Did you mean 'mlflow'?" in orch("sync", "--to", "MLFlo", status=2).stderr
    own = shelf.add("+logging.trackers=[tensorboard]", history=losses(1))
    assert [(synced.sig, synced.tracker, synced.result) for synced in orchestrator.sync()] == [
        (own.sig, "tensorboard", "sent")
    ]


def test_trackers_leave_the_signature_alone_and_are_checked_before_a_launch(project, monkeypatch):
    composer = find_project().composer()
    with_tracker = composer.compose(["logging.trackers=[wandb]"])
    assert (with_tracker.digest, with_tracker.frozen) == (
        (bare := composer.compose([])).digest,
        bare.frozen,
    )
    monkeypatch.setitem(sys.modules, "wandb", None)
    mistakes = {
        "[tensorbord]": "Did you mean 'tensorboard'",
        "mlflow": "must be a list",
        "[wandb]": r"\.\[wandb\]",
    }
    for value, message in mistakes.items():
        with pytest.raises(UsageError, match=message):
            orchestrator.launch([f"logging.trackers={value}"])
    assert load_settings(with_tracker.cfg).logging.trackers == [
        "wandb"
    ]  # A job or a notebook needs no library.
    monkeypatch.setenv("ORCH_TRACKERS", "mlflow,comet")
    with pytest.raises(UsageError, match="ORCH_TRACKERS has 'comet'"):
        orchestrator.launch([])
    assert not (project.root / "outputs" / "xps").exists()


def test_a_main_has_a_mistyped_tracker_refused_and_may_use_the_key_for_its_own_ends(plain):
    plain.write("config/config.yaml", "logging: {trackers: []}")
    for value in ("[tensorbord]", "tensorbord"):
        assert (
            "Did you mean 'tensorboard'?"
            in orch("launch", f"logging.trackers={value}", status=2).stderr
        )
    assert not (plain.root / "outputs" / "xps").exists()
    for own in (["comet", "csv", {"name": "wandb"}], {"wandb": True}, True, "${its_own_resolver:}"):
        check_trackers({"logging": {"trackers": own}})
    assert wanted_trackers({"logging": {"trackers": ["comet", "wandb"]}})[0] == ["wandb"]


def test_a_dora_project_logs_steps_and_is_followed(builtin, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    logs = "    import orchestrator\n    orchestrator.log_step(3, {'loss': x})\n    xp = get_xp()"
    lab = DoraLab(builtin, HYDRA.replace("    xp = get_xp()", logs))
    lab.write("conf/config.yaml", CONFIG + "logging: {trackers: [tensorboard]}")
    assert "Did you mean 'wandb'?" in orch("launch", "logging.trackers=[wand]", status=2).stderr
    orch("run", "x=1")
    [seen] = read_back.tensorboard_runs(lab.root / "runs/trackers/tensorboard").values()
    assert (seen.curves, seen.state) == (
        {"step/loss": [(3, 1)], "valid/loss": [(1, 10)]},
        "completed",
    )


def test_a_connection_that_breaks_in_its_first_use_is_made_anew_at_once(shelf, monkeypatch):
    log(xp := shelf.add(state="running"), [1, 2])
    faults, write = [BrokenPipeError()], export.Export._write

    def break_once(*arguments):
        if faults:
            raise faults.pop()
        write(*arguments)

    monkeypatch.setattr(export.Export, "_write", break_once)
    live._Sender(xp.latest(), "tensorboard").send(is_over=True)
    assert (faults, the_run(shelf, "tensorboard").curves) == ([], {"step/loss": flat([1, 2])})


@pytest.fixture
def stepper(plain):
    plain.write("plain.py", STEPPER)
    return plain


def descendants(status):
    return psutil.Process(wait_for(status.attempt.heartbeat).process["pid"]).children(
        recursive=True
    )


def are_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def warnings(status):
    return [line for line in status.attempt.log().read_text().splitlines() if "WARNING" in line]


@pytest.mark.usefixtures("attended")
def test_a_job_that_is_killed_and_resumed_is_one_run_in_each_tracker(stepper, monkeypatch):
    monkeypatch.setenv("ORCH_TRACKERS", ",".join(TRACKERS))
    [status] = orchestrator.launch(["gate=never"])
    wait_for(lambda: has_sent_steps(stepper, 3))
    assert results() == [("busy", 0)] * 3
    followers = descendants(status)
    assert len(followers) > 3  # W&B has a process of its own.
    worker = psutil.Process(status.attempt.heartbeat().process["pid"])
    assert not any(
        "libtorch" in part.path for process in worker.children() for part in process.memory_maps()
    )
    worker.kill()
    wait_for(lambda: are_gone(followers))
    ended(status)

    monkeypatch.setenv("ORCH_TRACKERS", "tensorboard,wandb")
    status = ended(*orchestrator.launch(["gate=never"], retry=True))
    assert (status.state, warnings(status)) == ("completed", [])
    assert results(to=TRACKERS) == [("unchanged", 0), ("unchanged", 0), ("sent", 2)]
    for tracker, kept in zip(TRACKERS, (3, 3, 6), strict=True):
        seen = the_run(stepper, tracker)
        assert seen.curves["step/loss"] == flat(range(1, kept + 1)) + flat(range(kept + 1, 9), 2.0)
        assert seen.state == "completed"


def test_an_xp_whose_wandb_run_was_deleted_gets_another(shelf, monkeypatch, request):
    """The real client, and a stand-in for the server."""
    import wandb

    log(xp := shelf.add(), [1, 2])
    request.addfinalizer(wandb.teardown)

    def synced():
        wandb.teardown()  # As in a new process. It reads the environment only when it starts.
        assert [synced.result for synced in orchestrator.sync(to="wandb", force=True)] == ["sent"]
        return {
            run: [row["orch/step"] for row in rows if "orch/step" in row]
            for run, rows in server.rows.items()
        }

    with WandbServer() as server:
        online = {"MODE": "online", "BASE_URL": server.url, "API_KEY": "0" * 40}
        for name, value in (online | {"INIT_TIMEOUT": "15"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        [first] = synced()
        server.delete(first)
        assert synced() == {f"{first}-2": [1, 2]} and server.refusals == 0
        shutil.rmtree(shelf.root / "outputs/trackers/sent")
        log(xp, [1, 2, 3])
        assert synced() == {f"{first}-2": [1, 2, 3]} and server.refusals
        wandb.teardown()
        server.shutdown()


def test_mlflows_database_is_made_where_no_link_crosses_folders(tmp_path, monkeypatch):
    from orchestrator.trackers import to_mlflow

    def link_as_beegfs_does(source, target, link=os.link):
        if os.path.dirname(source) != os.path.dirname(target):
            raise PermissionError("Operation not permitted")
        link(source, target)

    def client_without_migrations(uri):
        Path(uri.removeprefix("sqlite:///")).write_text("tables")
        return mock.Mock()

    monkeypatch.setattr(os, "link", link_as_beegfs_does)
    monkeypatch.setattr(to_mlflow, "MlflowClient", client_without_migrations)
    to_mlflow._make_database(path := tmp_path / "new" / "mlflow.db")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "tables"


def test_wandb_goes_on_when_a_signal_ends_its_own_process(stepper, monkeypatch):
    monkeypatch.setenv("ORCH_TRACKERS", "wandb")
    [status] = orchestrator.launch(["gate=go"])
    wait_for(lambda: has_sent_steps(stepper, 1))
    followers = descendants(status)
    for process in followers:
        with suppress(psutil.NoSuchProcess):
            process.terminate()  # As Slurm does to every process of a job that it preempts.
    wait_for(lambda: are_gone(followers[1:]))
    (stepper.root / "go").touch()
    assert warnings(ended(status)) == []
    seen = the_run(stepper, "wandb")
    assert (seen.curves["step/loss"], seen.ending) == (flat(range(1, 7)), 0)


HANG = (
    "import ctypes\nopen('hung', 'w').close()\nctypes.PyDLL(None).sleep(900)"  # It keeps the GIL.
)


def break_library(sandbox, monkeypatch, name, code):
    """From now on, a new process that imports the library runs this code in its place."""
    folder = sandbox.write(f"../broken/{name}.py", code).parent
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    )


def test_trackers_that_fail_crash_or_hang_only_warn(stepper, monkeypatch):
    break_library(stepper, monkeypatch, "wandb", HANG)
    break_library(stepper, monkeypatch, "mlflow", "import os\nos.kill(os.getpid(), 9)")
    monkeypatch.setenv("ORCH_TENSORBOARD_DIR", str(stepper.root / "plain.py" / "under a file"))
    monkeypatch.setenv("ORCH_TRACKERS", ",".join(TRACKERS))
    monkeypatch.setenv("ORCH_SYNC_SECONDS", "0.5")
    [status] = orchestrator.launch(["gate=go"])
    wait_for(lambda: (stepper.root / "hung").exists() and len(warnings(status)) == 2)
    followers = descendants(status)
    (stepper.root / "go").touch()
    assert ended(status).state == "completed"
    wait_for(lambda: are_gone(followers))
    causes = {
        "tensorboard": "Not a directory",
        "mlflow": "killed by signal 9",
        "wandb": "hadn't finished 0.5 s after",
    }
    assert len(warnings(status)) == 3
    for name, cause in causes.items():
        assert any(
            f"`orch sync {status.sig} --to {name}`" in line and cause in line
            for line in warnings(status)
        )


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.usefixtures("attended")
def test_a_tracker_that_hangs_does_not_hold_up_a_job_that_is_stopped(stepper, monkeypatch, ending):
    break_library(stepper, monkeypatch, "wandb", HANG)
    monkeypatch.setenv("ORCH_TRACKERS", "wandb")
    [status] = orchestrator.launch(["gate=never"])
    wait_for((stepper.root / "hung").exists)
    followers = descendants(status)
    os.kill(status.attempt.heartbeat().process["pid"], ending)
    ended(status)
    wait_for(lambda: followers and are_gone(followers))
    assert ["hadn't finished 5 s after" in line for line in warnings(status)] == [True] * (
        ending == signal.SIGTERM
    )
