"""Epochs, results, lines of JSON and event files, with this process as each attempt's rank 0."""

import json
import math
import multiprocessing
import os
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from in_process import orch
from support import wait_for
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

import orchestrator
from orchestrator import log_epoch, log_step
from orchestrator.errors import UsageError
from orchestrator.experiment import steps
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.entries import MainEntry
from orchestrator.experiment.results import returned_value
from orchestrator.experiment.retries import has_saved_since
from orchestrator.experiment.steps import StepReader, newest_steps, read_steps
from orchestrator.integrations.frameworks.metric_log import MetricLog, UserEpochs
from orchestrator.trackers.source import RunSource
from orchestrator.worker import event_files, follower, resume_watch
from orchestrator.worker.context import Run, entered
from orchestrator.worker.process_rank import process_rank
from orchestrator.worker.recorder import Recorder
from orchestrator.worker.recording import renumber_epochs


@pytest.fixture
def attempt(shelf, monkeypatch):
    """Gives a block that is the next attempt of an XP. A "killed" one does nothing at its end."""
    monkeypatch.setattr(follower, "POLL_SECONDS", 600)

    @contextmanager
    def running(*overrides, ends="requeued"):
        xp = shelf.add(*overrides, state="running")
        latest = xp.latest()
        run = Run(xp, shelf.root, attempt=latest, recorder=Recorder(latest))
        with mock.patch.dict(os.environ), entered(run), ExitStack() as stack:
            stack.callback(run.recorder.close)
            follower.export_metrics_file(latest, 0)
            run.follower = follower.Follower(run.recorder)
            run.follower.start(stack)
            yield run
            if ends == "killed":
                run.recorder.close()
        if ends != "killed":
            latest.end(ExitRecord(ends))

    return running


def valid(loss):
    return {"valid": {"loss": loss}}


def losses(xp):
    return [epoch.get("valid", {}).get("loss") for epoch in xp.history()]


def points(xp):
    series = read_steps(xp.folder).items()
    return {name: dict(zip(found.steps, found.values, strict=True)) for name, found in series}


def append(*lines):
    with open(os.environ["ORCH_METRICS"], "ab") as file:
        for line in lines:
            file.write(line if isinstance(line, bytes) else f"{json.dumps(line)}\n".encode())


def write_events(path, *scalars):
    """Append (tag, step, value) with TensorBoard's own code. An array is stored as a tensor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        for tag, step, value in scalars:
            is_tensor = isinstance(value, np.ndarray)
            form = {"tensor": make_tensor_proto(value)} if is_tensor else {"simple_value": value}
            summary = Summary(value=[Summary.Value(tag=tag, **form)])
            event = Event(wall_time=1e9, step=step, summary=summary)
            RecordWriter(file).write(event.SerializeToString())


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("resumed", "expected"),
    [(3, [9, 8, 7, 1, 2]), (2, [9, 8, 1, 2]), (1, [9, 1, 2]), (0, [1, 2])],
)
def test_numbered_epochs_go_on_where_the_attempt_resumed(attempt, first, resumed, expected):
    with attempt():
        for epoch, loss in enumerate([9, 8, 7], first):
            log_epoch(valid(loss), epoch=epoch)
    with attempt() as run:
        log_epoch(valid(1), epoch=first + resumed)
        log_epoch({"epoch": first + resumed + 1} | valid(2))
    assert losses(run.xp) == expected


def test_calls_for_one_epoch_are_merged_also_across_attempts(attempt):
    with attempt():
        log_epoch({"train": {"loss": 1}})
        log_epoch(valid(2))
        log_epoch({"train": {"loss": 3}, "valid": {"old": 1}}, epoch=3)
    with attempt() as run:
        log_epoch(valid(4), epoch=3)
        log_epoch({"valid": {"late": 5}}, epoch=1)
        log_epoch(valid(6), epoch=0)
    assert run.xp.history() == [
        valid(6),
        {"train": {"loss": 1}, "valid": {"late": 5}},
        {},
        {"train": {"loss": 3}} | valid(4),
    ]


@pytest.mark.parametrize(
    ("ends", "own", "expected"),
    [
        ("requeued", [6, 5], [9, 8, 7, 6, 5]),
        ("requeued", [9.1], [9, 8, 7, 9.1]),  # It may have diverged.
        ("completed", [9.1], [9, 8, 7, 9.1]),
        ("requeued", [8, 7, 6], [9, 8, 7, 6]),
        ("completed", [9, 8], [9, 8]),
        ("requeued", [8, 5], [9, 8, 7, 8, 5]),  # The first was equal by chance.
        ("requeued", [9, 5], [9, 8, 7, 9, 5]),
    ],
)
def test_epochs_without_numbers_are_dropped_only_on_evidence(attempt, ends, own, expected):
    with attempt(ends=ends):
        for loss in (9, 8, 7):
            log_epoch({"valid": {"loss": loss, "duration": 1}})
    with attempt() as run:
        for loss in own:
            log_epoch({"valid": {"loss": loss, "duration": 2}})
    assert losses(run.xp) == expected
    if len(expected) < 3 + len(own):
        assert len(json.loads((run.attempt.folder / "history.before.json").read_text())) == 3


def in_a_spawned_process(saved):
    process = multiprocessing.get_context("spawn").Process(target=os.path.getsize, args=[saved])
    process.start()
    process.join()


@pytest.mark.parametrize(
    ("look", "expected"),
    [
        (lambda saved: saved.with_name("notes.txt").write_text("only written"), [9.1]),
        (lambda saved: Path(__file__).read_text(), [9.1]),
        (Path.read_text, [9, 8, 9.1]),
        (Path.exists, [9, 8, 9.1]),
        (lambda saved: os.listdir(saved.parent), [9, 8, 9.1]),
        (lambda saved: subprocess.run(["cat", saved], check=True), [9, 8, 9.1]),
        (in_a_spawned_process, [9, 8, 9.1]),
    ],
    ids=["write", "old file", "read", "exists", "list", "program", "process"],
)
def test_code_that_looks_at_nothing_saved_has_started_over(
    attempt, tmp_path, monkeypatch, look, expected
):
    monkeypatch.setattr(resume_watch, "_READ_UNSEEN", ())  # Other tests import them.
    saved, os_stat = tmp_path / "last.pt", os.stat
    with attempt():
        for loss in (9, 8):
            log_epoch(valid(loss))
        saved.write_text("outside the XP's folder")
        for path in (saved, tmp_path):  # A file's clock is coarser than a test is long.
            os.utime(path, (time.time() + 1,) * 2)
    with attempt() as run:
        run.recorder.watch_for_resume()
        look(saved)
        log_epoch(valid(9.1))
        assert os.stat is os_stat
    assert losses(run.xp) == expected


@pytest.mark.parametrize("first_number", [0, 1])
def test_own_epochs_go_to_the_rows_of_a_frameworks_in_each_training(attempt, first_number):
    with attempt() as run:
        log = MetricLog()
        for _training in range(2):
            own = UserEpochs(log)
            renumber_epochs(own.row_of)
            log_epoch({"own": {"row": 0}}, epoch=7)  # As on starting from another's checkpoint.
            for epoch in range(2):
                own.note_step()
                log_epoch({"own": {"row": log.epochs + 1}}, epoch=epoch + first_number)
                log.end_epoch(valid(log.epochs + 1))
    assert run.xp.history() == [{"own": {"row": row}} | valid(row) for row in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1 NNODES=2 PMI_RANK=1 PMI_SIZE=2", (3, 4)),
        ("WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1 NNODES=2 NPROC_PER_NODE=2", (3, 4)),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=-1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2)),
        ("NODE_RANK=1 NNODES=2", (1, 2)),
    ],
    ids=["alone", "torchrun", "lightning", "mpirun", "a copy for each node"],
)
def test_a_process_finds_its_rank_under_any_launcher(variables, expected):
    with mock.patch.dict(os.environ, [word.split("=") for word in variables.split()], clear=True):
        assert process_rank() == expected


def test_epochs_that_may_be_done_again_are_no_progress(attempt):
    """Or a job that starts over at each time limit would be requeued for ever."""

    def has_progressed(*own):
        with attempt() as run:
            for loss in own:
                log_epoch(valid(loss))
        return has_saved_since(run.attempt)

    assert has_progressed(9, 8)
    assert not has_progressed(9.1, 8.1)
    assert has_progressed(8.1, 7)


@pytest.mark.parametrize(("ends", "expected"), [("requeued", [9, 8]), ("completed", [8])])
def test_doras_link_starts_anew_only_after_a_completion(attempt, ends, expected):
    with attempt(ends=ends):
        log_epoch(valid(9))
    with attempt() as run:
        history = run.recorder.linked_history([valid(8)], follow_earlier=True)
    assert history == list(map(valid, expected))


@pytest.mark.parametrize(("rises", "expected"), [(True, [9, 5]), (False, [9, 8, 7, 5])])
def test_steps_tell_where_epochs_resume_if_they_count_on(attempt, rises, expected):
    for epochs in ({1: 9, 2: 8, 3: 7}, {2: 5}):
        with attempt() as run:
            for epoch, loss in epochs.items():
                log_step(10 * epoch if rises else 10, {"loss": loss})
                log_epoch(valid(loss))
    assert losses(run.xp) == expected


def test_wrong_epochs_are_explained(attempt):
    looped = {}
    looped["a"] = looped
    mistakes = {
        "whole number from 0": lambda: log_epoch(valid(1), epoch=0.5),
        "at most 100,000": lambda: log_epoch(valid(1), epoch=10**9),
        "'valid.loss' is 'low'": lambda: log_epoch(valid("low")),
        "nested 8 deep": lambda: log_epoch(looped),
    }
    with attempt() as run:
        for message, mistake in mistakes.items():
            with pytest.raises(UsageError, match=message):
                mistake()
    assert run.xp.history() == []


def test_a_superseded_attempt_writes_nothing(attempt, shelf):
    with attempt(ends="killed") as run:
        log_epoch(valid(1), epoch=1)
        shelf.add(state="running")
        before = {path: path.read_bytes() for path in run.xp.folder.rglob("*.json")}
        log_epoch(valid(2), epoch=0)
        run.recorder.write_returned(3)
        append({"step": 1, "loss": 1})
        run.follower.drain()
    assert {path: path.read_bytes() for path in run.xp.folder.rglob("*.json")} == before
    assert points(run.xp) == {}


def test_only_what_no_attempt_has_reached_is_progress(attempt):
    def has_progressed(steps, epochs):
        with attempt() as run:
            append(*({"step": step, "loss": 1} for step in range(steps)))
            append(*({"epoch": epoch, "loss": 1} for epoch in range(epochs)))
        return has_saved_since(run.attempt)

    reached = [(0, 0), (5, 2), (2, 1), (5, 2), (6, 0), (1, 3)]
    assert [has_progressed(*pair) for pair in reached] == [False, True, False, False, True, True]


@pytest.mark.parametrize(
    ("value", "metrics", "returned"),
    [
        (3, {"result": 3}, 3),
        (np.float32(0.5), {"result": 0.5}, 0.5),
        (np.ones((1, 1)), {"result": 1}, 1.0),
        ((1, np.int64(2)), {"result": {"0": 1, "1": 2}}, (1, 2)),
        (np.arange(2.0), {"result": {"0": 0, "1": 1}}, [0.0, 1.0]),
        (
            {"test": {"f1": 0.5}, 1: (2.0, None), "best": Path("a"), "model": object()},
            {"test": {"f1": 0.5}, "1": {"0": 2}},
            {"test": {"f1": 0.5}, 1: (2.0, None), "best": "a", "model": None},
        ),
        (valid(0.5), {"final": valid(0.5)}, valid(0.5)),
        ("done", {}, "done"),
        (True, {}, True),
        (np.ones((2, 2)), {}, None),
        (Decimal, {}, None),
    ],
)
def test_what_main_returns_is_kept_beside_the_history(attempt, value, metrics, returned):
    with attempt(ends="completed") as run:
        log_epoch(valid(2))
        run.recorder.write_returned(value)
    status = orchestrator.info(run.xp.sig)
    assert (status.epoch, status.metrics) == (1, valid(2) | metrics)
    assert repr(returned_value(run.xp.folder)) == repr(returned)


def test_a_result_lasts_until_training_goes_on(attempt):
    with attempt():
        append({"first": 1})
    with attempt(ends="completed") as run:
        run.recorder.write_returned({"second": 2})
    with attempt(ends="completed"):
        pass
    assert orchestrator.info(run.xp.sig).result == {"first": 1, "second": 2}
    with attempt():
        log_step(1, {"loss": 1})
    assert (orchestrator.info(run.xp.sig).result, returned_value(run.xp.folder)) == ({}, None)


def test_lines_as_people_write_them(attempt, caplog):
    with attempt() as run:
        append(
            b'\xef\xbb\xbf{"step": 1, "loss": 2.0}\r\n\r\n',
            {"step": 2.0, "epoch": 0.5, "loss": 1, "phase": "warm-up", "skipped": None},
            b'{"step": 3, "loss": .5, "low": -inf, "phase": "nan .5"}\n',
            b'{"step": 4, "lo\n{"step": 4, "lo\n[1]\n\xff\n',
            b'{"step": 5, "long": "%b"}\n' % (b"x" * 3_000_000),
            b'{"a":' * 5000 + b"\n",
            {"step": -1, "loss": 1},
            {"step": "6", "loss": 1},
            {"epoch": 0, "valid": {"loss": 3}},
            {"epoch": None, "valid": {"loss": 4}},
            {"accuracy": 0.1},
            {"accuracy": 0.9},
            b'{"step": 7, "bad": -nan}',
        )
    found = points(run.xp)
    assert math.isnan(found.pop("bad")[7])
    assert found == {"loss": {1: 2, 2: 1, 3: 0.5}, "epoch": {2: 0.5}, "low": {3: -math.inf}}
    assert (losses(run.xp), orchestrator.info(run.xp.sig).result) == ([3, 4], {"accuracy": 0.9})
    causes = {
        3: "'phase' is not a number",
        5: "not one whole object",
        7: "not an object",
        8: "not UTF-8",
        9: "longer than 1,048,576 bytes",
        10: "nested too deeply",
        11: "whole number from 0",
        12: "without quotes",
        16: "replaces a result",
    }
    for message, (number, cause) in zip(caplog.messages, causes.items(), strict=True):
        assert message.startswith(f"Line {number} of $ORCH_METRICS") and cause in message
        assert len(message) < 400


def test_files_are_read_as_they_grow(attempt, monkeypatch, caplog):
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(follower, "SEARCH_EVERY_SECONDS", 0)
    with attempt() as run:
        path = run.xp.folder / "tb/events.out.tfevents.1"
        write_events(path, ("a", 1, 1), ("a", 2, 2))
        whole = path.read_bytes()
        path.write_bytes(whole[:-5])
        append({"step": 1, "b": 1}, b'{"step": 2,')
        wait_for(lambda: points(run.xp) == {"a": {1: 1}, "b": {1: 1}})
        with open(path, "ab") as file:
            file.write(whole[-5:])
        append(b' "b": 2}\n')
        wait_for(lambda: points(run.xp) == {"a": {1: 1, 2: 2}, "b": {1: 1, 2: 2}})
        Path(os.environ["ORCH_METRICS"]).write_text('{"step": 3, "b": 3}\n' * 3)
        wait_for(lambda: points(run.xp)["b"] == {1: 1, 2: 2, 3: 3})
    assert caplog.messages == []


def test_the_lowest_rank_that_writes_counts(attempt):
    with attempt() as run:
        for rank in (10, 2):
            follower.export_metrics_file(run.attempt, rank)
            append({"step": 1, "rank": rank})
    assert points(run.xp) == {"rank": {1: 2}}


def test_what_a_killed_attempt_left_unread_is_recorded_by_the_next(attempt):
    with attempt(ends="killed") as run:
        append({"step": 1, "a": 1}, {"epoch": None, "valid": {"loss": 9}})
        run.follower.drain()
        append({"step": 2, "a": 2}, {"step": 3, "a": 0}, {"epoch": None, "valid": {"loss": 8}})
        write_events(run.xp.folder / "tb/events.out.tfevents.1", ("b", 1, 1))
    with attempt():
        append({"step": 3, "a": 3})
    with attempt():
        pass
    assert points(run.xp) == {"a": {1: 1, 2: 2, 3: 3}, "b": {1: 1}}
    assert losses(run.xp) == [9, 8]


def test_scalars_of_every_form_and_layout(attempt, caplog):
    kinds = ("float16", "float32", "float64", "int32", "int64")
    with attempt() as run:

        def write(folder, *scalars, suffix=""):
            write_events(run.xp.folder / folder / f"events.out.tfevents.1{suffix}", *scalars)

        write(".", *((kind, 0, np.array(-2, kind)) for kind in kinds), ("vector", 0, np.ones(2)))
        write("logs/train", ("epoch_loss", 1, 1), ("hp_metric", 0, -1))
        write("logs/validation", ("epoch_loss", 1, 2))
        write("logs/score_a", ("score", 1, 3))
        write("logs/score/b", ("score", 1, 4))
        write("fold0", ("f1", 1, 5))
        write("fold1", ("f1", 1, 6), ("x" * 300, 1, 1))
        write("synced", ("step/f1", 1, 7), suffix=".orch")
        write("damaged", ("before", 1, 8))
        with open(run.xp.folder / "damaged/events.out.tfevents.1", "ab") as file:
            file.write(struct.pack("<QI", 5, 0) * 2)
    assert points(run.xp) == {kind: {0: -2} for kind in kinds} | {
        "train/epoch_loss": {1: 1},
        "validation/epoch_loss": {1: 2},
        "score/a": {1: 3},
        "score/b": {1: 4},
        "f1": {1: 5},
        "fold1/f1": {1: 6},
        "before": {1: 8},
    }
    assert "is damaged at byte" in caplog.text and "200 characters" in caplog.text
    with attempt():
        write_events(run.xp.folder / "fold2/events.out.tfevents.2", ("f1", 1, 9))
    assert (points(run.xp)["f1"], points(run.xp)["fold2/f1"]) == ({1: 5}, {1: 9})


def test_each_tag_resumes_at_its_own_step(attempt):
    with attempt() as run:
        path = run.xp.folder / "version_0/events.out.tfevents.1"
        write_events(path, *(("loss", step, 1) for step in (100, 200, 300, 400)), ("acc", 1, 1))
    reader = StepReader(run.xp.folder)
    reader.refresh()
    with attempt():
        write_events(path, ("loss", 500, 0))
        write_events(run.xp.folder / "version_1/events.out.tfevents.2", ("acc", 2, 2))
        write_events(run.xp.folder / "version_1/events.out.tfevents.2", ("loss", 300, 2))
    assert points(run.xp) == {"loss": {100: 1, 200: 1, 300: 2}, "acc": {1: 1, 2: 2}}
    assert reader.refresh() and reader.series == read_steps(run.xp.folder)
    assert newest_steps(run.xp.folder, 2) == {"step": 300, "loss": 2, "acc": 2}


def test_tags_that_are_logged_in_another_way_are_not_recorded_twice(attempt):
    with attempt() as run:
        log_step(50, {"loss": 1, "lr": 2, "valid.loss": 3})
        log_epoch({"test": {"acc": 0.1}, "train": {"norm": 5}})
        copies = {"train/loss": 1, "train/learning_rate": 2, "eval_loss": 3, "test_acc": 0.1}
        scalars = [(tag, 49, value) for tag, value in (copies | {"norm": 4}).items()]
        write_events(run.xp.folder / "events.out.tfevents.1", *scalars)
    assert list(points(run.xp)) == ["loss", "lr", "valid.loss", "norm"]


def test_a_large_folder_keeps_no_other_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_ENTRIES_PER_TURN", 5)
    write_events(tmp_path / "tb/run/events.out.tfevents.1")
    (tmp_path / "samples").mkdir()
    for number in range(100):
        (tmp_path / f"samples/{number}.png").touch()
    cursor = event_files.EventCursor()
    files = event_files.EventFiles(tmp_path, cursor, pytest.fail)
    assert [files.search(-1) for _ in range(6)] == [False] * 6
    assert list(cursor.offsets) == ["tb/run/events.out.tfevents.1"]
    assert files.search(60)


def test_another_process_logs_on_rank_0_and_imports_little(attempt):
    code = """if True:
        import os, sys
        import orchestrator
        for rank, name in enumerate(["ORCH_NO_RANK", "RANK", "LOCAL_RANK"]):
            os.environ[name] = "1"
            orchestrator.log_step(1, {"rank": rank, "step": 7})
            orchestrator.log_epoch({"valid": {"loss": rank}})
            del os.environ[name]
        heavy = {"numpy", "omegaconf", "yaml", "psutil", "orchestrator.worker.context"}
        assert not heavy & set(sys.modules)
    """
    with attempt() as run:
        subprocess.run([sys.executable, "-c", code], check=True)
    assert (points(run.xp), losses(run.xp)) == ({"rank": {1: 0}, "step_": {1: 7}}, [0])


def test_tables_show_steps_and_results_from_the_end_of_a_file(attempt, monkeypatch):
    sigs = []
    for seed, (lowest, last) in enumerate([(1, 4), (2, 3)], 1):
        with attempt(f"seed={seed}") as run:
            log_step(0, {"loss": lowest, "valid": {"accuracy": seed / 10}})
        with attempt(f"seed={seed}", ends="completed") as run:
            for step in range(1, 500):
                log_step(step, {"loss": last, "lr": 0.1})
            run.recorder.write_returned(10 * seed)
        sigs.append(run.xp.sig)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "read_steps", pytest.fail)
        titles, first = (line.split() for line in orch("status").stdout.splitlines()[:2])
        assert titles[-4:] == ["step", "step.loss", "step.valid.accuracy", "result"]
        assert first[-4:] == ["499", "4", "0.1", "10"]
        assert orchestrator.ls(sort="step.loss").sigs == sigs[::-1]
        [row] = orchestrator.ls(where="result>15").rows
        assert (row["epoch"], row["step.loss"], row["result"]) == (0, 3, 20)
    best = orchestrator.ls(best=True, sort="step.loss").rows
    assert [(row["step.loss"], row["result"]) for row in best] == [(1, 10), (2, 20)]
    assert "result 10 20 +10" in " ".join(orch("diff", *sigs).stdout.split())
    assert [panel.metric for panel in orchestrator.plot().panels] == ["step.loss"]
    [line] = orchestrator.plot(limit=1).panels[0].lines
    assert line.sig == sigs[1]
    assert "result" in orch("plot", "-m", "result", "--x", "time").stdout
    assert orch("info", sigs[0]).stdout.count("loss=4") == 1


def test_trackers_get_the_result_at_the_last_epoch(attempt):
    with attempt(ends="completed") as run:
        log_epoch(valid(2), epoch=2)
        run.recorder.write_returned(0.5)
    tracks = RunSource(run.xp).tracks().values()
    assert {track.name: (track.positions, track.values) for track in tracks} == {
        "valid/loss": ((2,), (2,)),
        "result": ((2,), (0.5,)),
    }


def test_a_solver_keeps_its_history_and_says_itself_where_it_resumes(attempt, monkeypatch, caplog):
    with attempt():
        log_step(5, {"loss": 1})
    monkeypatch.setattr(MainEntry, "runs_solver", True)
    with attempt() as run:
        append({"step": 1, "temperature": 60}, {"epoch": 1, "loss": 1})
        with pytest.raises(UsageError, match="Return the metric from a stage"):
            log_epoch(valid(1))
    assert points(run.xp) == {"loss": {5: 1}, "temperature": {1: 60}}
    assert run.xp.history() == [] and "Line 2 of" in caplog.text
