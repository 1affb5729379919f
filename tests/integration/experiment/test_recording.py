"""Step metrics and media: the files, and logging from a project's own `main`. A solver's are in test_solver.py."""

import io
import json
import math
import os
import resource
import shutil
import signal
import tracemalloc
import wave

import numpy as np
import pytest
from made_up import MARKUP
from PIL import Image
from support import wait_for

import orchestrator
from orchestrator.errors import NewerFormat, RecordError, UsageError
from orchestrator.experiment import journal
from orchestrator.experiment.media import MediaWriter, list_media
from orchestrator.experiment.steps import (
    StepReader,
    StepWriter,
    epoch_ends,
    read_steps,
    recent_steps,
)
from orchestrator.worker.context import Run, entered
from orchestrator.worker.encoding import png, wav
from orchestrator.worker.recorder import Recorder


def attempt(xp, number, first_step, steps=()):
    """A writer that has logged its own number as the loss of these steps."""
    (folder := xp / "attempts" / str(number)).mkdir(parents=True, exist_ok=True)
    writer = StepWriter(folder, first_step)
    for step in steps:
        writer.write(step, {"loss": number})
    writer.flush()
    return writer


def points(series):
    return list(zip(series.steps, series.values, strict=True))


def append(writer, data):
    with open(writer.path, "ab") as file:
        file.write(data)


@pytest.fixture
def job(shelf):
    """This process as rank 0 of a running attempt."""
    xp = shelf.add(state="running")
    run = Run(xp, shelf.root, attempt=xp.latest(), recorder=Recorder(xp.latest()))
    with entered(run):
        yield run
    run.recorder.close()


def test_a_later_attempt_supersedes_what_it_redoes_and_a_dead_writer_adds_nothing(tmp_path):
    reader, first = StepReader(tmp_path), attempt(tmp_path, 1, 0, range(1, 7))
    first.write(6, {"late": 1})
    first.end_epoch(1, 3)
    first.end_epoch(2, 6)
    first.flush()
    assert reader.refresh()
    assert (reader.generation, reader.epoch_ends) == (0, {1: 3, 2: 6})

    attempt(tmp_path, 2, 4, [5, 6, 7])
    assert reader.refresh()
    assert points(reader.series["loss"]) == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2), (7, 2)]
    assert (list(reader.series), reader.generation) == (["loss"], 1)
    for step in (2, 4, 5, 8):
        first.write(step, {"loss": -1, "ghost": 1})
    first.end_epoch(9, 1)
    first.close()
    assert not reader.refresh()
    assert (read_steps(tmp_path), epoch_ends(tmp_path)) == (reader.series, {1: 3})

    attempt(tmp_path, 10, 2, [3])  # It fell back to an older checkpoint.
    attempt(tmp_path, 11, 3, [4])
    assert reader.refresh()
    assert points(reader.series["loss"]) == [(1, 1), (2, 1), (3, 10), (4, 11)]
    assert (read_steps(tmp_path), reader.epoch_ends) == (reader.series, {})


def test_a_reader_takes_only_what_is_new_and_notices_a_cleared_xp(tmp_path, monkeypatch):
    reader, writer = StepReader(tmp_path), attempt(tmp_path, 1, 0, range(1, 1001))
    reader.refresh()
    writer.write(1001, {"loss": 5})
    writer.flush()
    parsed, parse = [], journal.parse
    monkeypatch.setattr(journal, "parse", lambda block: parsed.append(len(block)) or parse(block))
    assert (reader.refresh(), reader.refresh(), reader.generation) == (True, False, 0)
    assert (len(reader.series["loss"]), recent_steps(writer.path.parent, 2)[0]["step"]) == (
        1001,
        1000,
    )
    assert sum(parsed) < 2000

    shutil.rmtree(tmp_path / "attempts")
    attempt(tmp_path, 1, 0, range(5, 3000))
    assert (reader.refresh(), reader.generation, reader.series["loss"].steps[0]) == (True, 1, 5)
    shutil.rmtree(tmp_path / "attempts")
    assert (reader.refresh(), reader.generation, reader.series) == (True, 2, {})


def test_a_file_cut_anywhere_gives_its_whole_lines(tmp_path):
    writer, reader = attempt(tmp_path, 1, 0, [1, 2, 3]), StepReader(tmp_path)
    whole = writer.path.read_bytes()
    for size in range(len(whole) + 1):
        writer.path.write_bytes(whole[:size])
        reader.refresh()
        expected = list(range(1, whole[:size].count(b"\n")))
        assert [step for series in reader.series.values() for step in series.steps] == expected
        assert [row["step"] for row in recent_steps(writer.path.parent)] == expected
    assert reader.generation == 0
    append(writer, b'{"step":4,"ti')
    attempt(tmp_path, 1, 0, [5])
    assert list(read_steps(tmp_path)["loss"].steps) == [1, 2, 3, 5]


def test_damaged_lines_are_skipped_and_a_hole_is_read_once_it_is_filled(tmp_path):
    writer, reader = attempt(tmp_path, 1, 0, [1]), StepReader(tmp_path)
    hole, lost = writer.path.stat().st_size, b'{"step":2,"time":1,"loss":2}\n'
    junk = [
        b"\xff\xfe",
        b"",
        b"[1]",
        b"1,2",
        b"[" * 5000,
        b'{"step":"x","time":1}',
        b'{"step":9,"loss":1}',
    ]
    junk += [
        b'{"step":1e99,"time":1,"loss":1}',
        b'{"step":9,"time":NaN,"loss":1}',
        b"x" * (3 << 20),
    ]
    append(
        writer,
        b"\0" * len(lost)
        + b'{"step":3,"time":1,"loss":3,"note":"text"}\n'
        + b"\n".join(junk)
        + b"\n",
    )
    append(writer, b'{"step":4,"time":1,"loss":null}\n{"step":5,"time":1,"loss":5}\n')
    reader.refresh()
    assert {name: points(series) for name, series in reader.series.items()} == {
        "loss": [(1, 1), (3, 3), (5, 5)]
    }
    assert [row.get("loss") for row in recent_steps(writer.path.parent)] == [1, 3, None, 5]
    with open(writer.path, "r+b") as file:
        file.seek(hole)
        file.write(lost)
    assert reader.refresh()
    assert list(reader.series["loss"].steps) == [1, 2, 3, 5]

    second = attempt(tmp_path, 2, 2, [3])
    second.path.write_bytes(b"\0" * 20 + second.path.read_bytes()[20:])
    assert points(read_steps(tmp_path)["loss"]) == [(1, 1), (2, 2), (3, 2)]
    second.path.write_text('{"format":2}\n')
    for read in (lambda: read_steps(tmp_path), lambda: recent_steps(second.path.parent)):
        with pytest.raises(NewerFormat, match="Upgrade orch"):
            read()
    second.path.unlink()
    second.path.mkdir()
    with pytest.raises(RecordError, match="can't be read"):
        read_steps(tmp_path)


def test_reading_takes_little_more_memory_than_the_points(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BLOCK_BYTES", 1 << 14)
    attempt(tmp_path, 1, 0, range(1, 30_001))
    tracemalloc.start()
    series = read_steps(tmp_path)["loss"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(series.steps) == list(range(1, 30_001))
    assert peak < 2 * 24 * 30_000


def test_calls_for_one_step_are_merged_in_any_order(job):
    orchestrator.log_step(
        1, {"loss": 3, "skipped": None, "time": 7, "grads": {"first": np.float32(0.5)}}
    )
    orchestrator.log_step(np.int64(3), {"loss": math.nan, MARKUP: math.inf})
    reader = StepReader(job.xp.folder)
    reader.refresh()
    orchestrator.log_step(3, {"loss": np.ones(1), "done": True})
    orchestrator.log_step(2, {"loss": 2.0})
    assert (reader.refresh(), reader.generation) == (True, 1)
    assert {name: points(series) for name, series in reader.series.items()} == {
        "loss": [(1, 3), (2, 2), (3, 1)],
        "time_": [(1, 7)],
        "grads.first": [(1, 0.5)],
        MARKUP: [(3, math.inf)],
        "done": [(3, 1)],
    }
    assert recent_steps(job.attempt.folder, 1)[0].keys() == {"step", "time", "loss", MARKUP, "done"}


def test_mistakes_are_explained(job):
    mistakes = {
        "whole number from 0": lambda: orchestrator.log_step(1.5, {}),
        "Give a dict": lambda: orchestrator.log_step(1, 0.5),
        "'x' is '1', but must be one real number": lambda: orchestrator.log_step(1, {"x": "1"}),
        r"'x' has shape \(2,\)": lambda: orchestrator.log_step(1, {"x": np.ones(2)}),
        "the limit is 1,000": lambda: orchestrator.log_step(1, dict.fromkeys(range(1001), 0)),
        "1 to 200 characters": lambda: orchestrator.log_text("train", "", "x"),
        "must be a str": lambda: orchestrator.log_text("train", "k", b"x"),
        r"'k' has shape \(5, 6, 7\). Give": lambda: orchestrator.log_image(
            "train", "k", np.ones((5, 6, 7))
        ),
        "real numbers": lambda: orchestrator.log_image("train", "k", "cat.png"),
        "it is empty": lambda: orchestrator.log_image("train", "k", np.ones((0, 3))),
        "Scale it down": lambda: orchestrator.log_image(
            "train", "k", np.broadcast_to(0, (9000, 9000))
        ),
        "Did you mean 'nrow'": lambda: orchestrator.log_image(
            "train", "k", np.ones((2, 2)), nrows=2
        ),
        "each clip of a batch": lambda: orchestrator.log_audio(
            "train", "k", np.ones((2, 1, 9)), 8000
        ),
        "in Hz": lambda: orchestrator.log_audio("train", "k", np.ones(9), 0),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message):
            mistake()
    assert (read_steps(job.xp.folder), list_media(job.xp.folder)) == ({}, [])


def test_a_disk_that_refuses_is_reported_once_and_loses_nothing(job, caplog):
    orchestrator.log_step(0, {"loss": 0})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for step in range(1, 31):
            orchestrator.log_step(
                step, {f"{number:0150}": 1 for number in range(300)} | {"loss": step}
            )
        for _ in range(2):
            orchestrator.log_text("train", "long", "x" * (2 << 20))
        assert len(read_steps(job.xp.folder)["loss"]) < 31
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    wait_for(lambda: len(read_steps(job.xp.folder)["loss"]) == 31)
    warnings = [
        record.getMessage() for record in caplog.records if record.name.endswith("recorder")
    ]
    assert [warning.split(" can't")[0] for warning in warnings] == ["Step metrics", "Media"]
    assert all("File too large" in warning for warning in warnings)
    assert (list_media(job.xp.folder), os.listdir(job.attempt.folder / "media")) == ([], [])


def test_a_worker_whose_xp_was_cleared_writes_nothing_to_the_new_one(job, shelf):
    job.xp.clear()
    again = shelf.add(state="running")
    orchestrator.log_step(1, {"loss": 1})
    orchestrator.log_text("train", "note", "x")
    assert sorted(os.listdir(again.latest().folder)) == ["attempt.json", "pulse.json"]


def test_outside_a_job_nothing_is_written(tmp_path):
    orchestrator.log_step(1, {"loss": 1})
    orchestrator.log_text("train", "note", "x")
    assert not list(tmp_path.iterdir())


MAIN = """
    import os, signal, sys, time
    import orchestrator

    def main(cfg):
        rank, first = int(os.environ["RANK"]), int(os.environ["FIRST"])
        for step in range(first, first + 4):
            orchestrator.log_step(step, {"first": first, f"rank{rank}": 1})
            orchestrator.log_text("train", "../../note", f"{first} on rank {rank}")
        assert not {"torch", "numpy"} & set(sys.modules)
        if os.environ["END"]:
            os.kill(os.getpid(), getattr(signal, os.environ["END"]))
            time.sleep(600)
"""


def test_a_main_loses_no_step_to_a_kill_or_a_stop(plain):
    plain.write("plain.py", MAIN)
    plain.orch("run", env={"FIRST": "0", "END": "SIGKILL"}, status=-signal.SIGKILL)
    plain.orch("run", env={"FIRST": "4", "END": "SIGTERM"}, status=1)
    shared = {
        "FIRST": "7",
        "END": "",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "LOCAL_RANK": "0",
    }
    leader = plain.start("run", env=shared | {"RANK": "0"})
    wait_for(lambda: list(plain.root.glob("outputs/xps/*/attempts/3/pulse.json")))
    plain.orch("run", env=shared | {"RANK": "1"})
    assert leader.wait(180) == 0
    [status] = plain.statuses()
    assert status.attempt.heartbeat().ranks == 2
    expected, series = [0] * 4 + [4] * 3 + [7] * 4, read_steps(status.folder)
    assert (list(series), points(series["first"])) == (
        ["first", "rank0"],
        list(enumerate(expected)),
    )
    media = list_media(status.folder)
    assert [(one.step, one.path.read_text()) for one in media] == [
        (step, f"{first} on rank 0") for step, first in enumerate(expected)
    ]
    assert {(one.key, one.path.parent.name) for one in media} == {("../../note", "media")}


def test_media_that_were_redone_or_are_damaged_are_not_listed(tmp_path):
    writers = [
        MediaWriter(attempt(tmp_path, number, first).path.parent)
        for number, first in ((1, 0), (2, 5))
    ]
    (tmp_path / "attempts/generate-1").mkdir()
    for step in (4, 5, 6):
        writers[0].write("text", "generate", MARKUP, b"old", 1, step)
    writers[1].write("text", "generate", MARKUP, b"new", 1, 5)
    writers[1].write("text", "generate", "deleted", b"", 1, 5).unlink()
    MediaWriter(tmp_path / "attempts/generate-1").write("text", "generate", MARKUP, b"alone", 2, 9)
    index = tmp_path / "attempts/2/media.jsonl"
    row = json.loads(index.read_text().splitlines()[1])
    changes = [
        {"file": "../../1/media/000001-x.txt"},
        {"kind": "image"},
        {"step": "x"},
        {"time": math.nan},
    ]
    with open(index, "a") as file:
        print(
            *(json.dumps(row | {"key": "bad"} | change) for change in changes),
            '{"kind',
            sep="\n",
            file=file,
        )
    assert [(one.key, one.step, one.path.read_text()) for one in list_media(tmp_path)] == [
        (MARKUP, 4, "old"),
        (MARKUP, 5, "new"),
        (MARKUP, 9, "alone"),
    ]


def decoded(image, **options):
    return np.asarray(Image.open(io.BytesIO(png(image, "It", **options))))


def test_images_in_the_usual_layouts_are_what_pillow_reads():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 4), np.uint8)
    colour, grey = pixels[..., :3], pixels[..., 0]
    for given in (
        colour,
        colour.transpose(2, 0, 1),
        colour / 255,
        colour[None],
        Image.fromarray(colour),
    ):
        assert np.array_equal(decoded(given), colour)
    for given in (grey, grey[None], grey[..., None], grey.tolist()):
        assert np.array_equal(decoded(given), grey)
    assert np.array_equal(decoded(pixels), pixels)
    assert decoded([[math.nan, -1, 2, math.inf]]).tolist() == [[0, 0, 255, 255]]
    assert decoded([[math.nan, -1, 0, 3]], normalize=True).tolist() == [[0, 0, 64, 255]]
    assert decoded([[0.0]], normalize=True, value_range=(-1, 1)).tolist() == [[128]]
    grid = decoded([colour] * 3, nrow=2, padding=1, pad_value=1)
    assert (grid.shape, grid[0].min(), grid[7:, 8:].min()) == ((13, 15, 3), 255, 255)
    assert np.array_equal(grid[7:12, 1:7], colour)


def test_audio_in_the_usual_layouts_is_what_wave_reads():
    def frames(audio, **options):
        with wave.open(io.BytesIO(wav(audio, 8000, "It", **options))) as file:
            assert file.getframerate() == 8000
            return (
                np.frombuffer(file.readframes(9), f"<i{file.getsampwidth()}")
                .reshape(file.getnframes(), -1)
                .tolist()
            )

    stereo, expected = (
        np.array([[0, 0.5, 7], [-1, math.nan, -0.25]]),
        [[0, -32768], [16384, 0], [32767, -8192]],
    )
    for given in (stereo, stereo.T, stereo[None], np.array(expected, np.int16)):
        assert frames(given) == expected
    assert frames([0.5, -1], bits_per_sample=32) == [[2**30], [-(2**31)]]
