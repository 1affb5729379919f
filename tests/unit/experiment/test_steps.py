"""The files of step metrics and media: what is superseded, damaged or cut short."""

import json
import math
import shutil

import pytest
from allocations import allocations
from made_up import MARKUP

from orchestrator.errors import NewerFormat, RecordError
from orchestrator.experiment import journal
from orchestrator.experiment.media import MediaWriter, list_media
from orchestrator.experiment.steps import (
    StepReader,
    StepWriter,
    epoch_ends,
    read_steps,
    recent_steps,
)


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
    attempt(folder := tmp_path / "xp", 1, 0, range(1, 30_001))
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert allocations(read_steps, folder, copy).peak < 2 * 24 * 30_000
    assert list(read_steps(folder)["loss"].steps) == list(range(1, 30_001))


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
