"""Logging steps and media inside a job. A solver's logging is in test_solver.py."""

import io
import math
import os
import resource
import wave

import numpy as np
import pytest
from made_up import MARKUP
from PIL import Image
from support import wait_for

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.experiment.media import list_media
from orchestrator.experiment.steps import (
    StepReader,
    read_steps,
    recent_steps,
)
from orchestrator.worker.context import Run, entered
from orchestrator.worker.encoding import png, wav
from orchestrator.worker.recorder import Recorder


def points(series):
    return list(zip(series.steps, series.values, strict=True))


@pytest.fixture
def job(shelf):
    """This process as rank 0 of a running attempt."""
    xp = shelf.add(state="running")
    run = Run(xp, shelf.root, attempt=xp.latest(), recorder=Recorder(xp.latest()))
    with entered(run):
        yield run
    run.recorder.close()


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
