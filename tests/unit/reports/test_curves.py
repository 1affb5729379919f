"""Curves: thinning, smoothing, axes, and following an XP as it trains."""

import json
import math
import random
from array import array
from itertools import pairwise

import pytest
from in_process import files_under
from made_up import losses, record

from orchestrator.errors import UsageError
from orchestrator.reports.curves import Curves
from orchestrator.reports.samples import MIN_POINTS, Samples

NAN, INF = math.nan, math.inf


def as_tensorboard_smooths(values, weight):
    last, seen = 0.0, 0
    for value in values:
        if math.isfinite(value):
            last, seen = last * weight + (1 - weight) * value, seen + 1
        yield last / (1 - weight**seen) if math.isfinite(value) else value


@pytest.mark.parametrize("seed", range(8))
def test_thinning_is_bounded_and_keeps_extremes_and_gaps_however_the_values_arrive(seed):
    rng, values = random.Random(seed), array("d")
    samples = Samples(values)
    for _ in range(25):
        values.extend(
            rng.gauss(0, 1) * rng.choice([1] * 99 + [1e6]) for _ in range(rng.randint(1, 300))
        )
        values.extend([rng.choice([NAN, INF, -INF])] * rng.choice([0, 0, 0, 1, 150]))
        start = rng.choice([0, rng.randrange(len(values))])
        stop = rng.choice([len(values), rng.randint(start + 1, len(values))])
        most, weight = rng.choice([MIN_POINTS, 9, 30, 200]), rng.choice([0.3, 0.9, 0.999])
        kept = samples.thinned(start, stop, most)
        assert kept == sorted(set(kept)) == Samples(list(values)).thinned(start, stop, most)
        assert (kept[0], kept[-1]) == (start, stop - 1) and len(kept) <= most
        # Whatever was left out has a point as high, one as low, or a gap, within a bucket's width.
        reach = max(8 * (stop - start) / most, 1)
        assert all(after - before <= 2 * reach for before, after in pairwise(kept))
        for index in rng.choices(range(start, stop), k=30):
            near = [values[other] for other in kept if abs(other - index) <= reach]
            finite = list(filter(math.isfinite, near))
            assert (
                min(finite) <= values[index] <= max(finite)
                if math.isfinite(values[index])
                else finite != near
            )
        for extreme in (min, max):
            everything, thinned = (
                filter(math.isfinite, some)
                for some in (values[start:stop], [values[i] for i in kept])
            )
            assert extreme(everything, default=0) == extreme(thinned, default=0)
        expected = list(as_tensorboard_smooths(values, weight))
        assert samples.smoothed(weight, kept) == pytest.approx(
            [expected[i] for i in kept], nan_ok=True, abs=1e-6
        )


def test_asking_again_reads_only_the_new_values():
    class Watched(list):
        read = 0

        def __getitem__(self, part):
            self.read += len(found := super().__getitem__(part))
            return found

    samples = Samples(values := Watched(math.sin(step) for step in range(100_000)))
    samples.smoothed(0.9, samples.thinned(0, len(values), 2000))
    values.extend([0.0, 50.0, 0.0])
    values.read = 0
    samples.smoothed(0.9, kept := samples.thinned(0, len(values), 2000))
    assert 100_001 in kept and len(kept) > 1000 and values.read < 200


def test_smoothing_keeps_constants_and_survives_the_largest_floats():
    assert Samples([0.1] * 50).smoothed(0.9, range(50)) == [0.1] * 50
    extreme = Samples([1.7e308, 1.7e308, -1.7e308] * 10)
    assert all(map(math.isfinite, extreme.smoothed(0.1, extreme.thinned(0, 30, 8))))


def test_numeric_metrics_of_epochs_come_before_those_of_steps(shelf):
    odd = {
        "valid": {"loss": NAN, "text": "a", "flag": True, "list": [1], "deep": {"er": 10**400}},
        "lr": 3,
    }
    record(xp := shelf.add(history=[{"valid": {"loss": 2}}, {}, odd]), [5.0, 4.0])
    before, curves = files_under(xp.folder), Curves(xp)
    assert curves.names() == ["valid.loss", "valid.deep.er", "lr", "step.loss"]
    curve = curves.get("valid.loss")
    assert (curve.x, str(curve.y), curve.smoothed, curve.x_name, curve.total) == (
        [1, 3],
        "[2.0, nan]",
        None,
        "epoch",
        2,
    )
    assert curves.get("valid.deep.er").y == [INF]
    assert curves.get("step.loss", smoothing=0.5).smoothed == pytest.approx([5, 13 / 3])
    assert (
        curves.get("valid.text")
        is curves.get("loss")
        is Curves(shelf.add("seed=1")).get("step.loss")
        is None
    )
    assert files_under(xp.folder) == before


def test_each_kind_of_metric_on_each_axis(shelf):
    record(xp := shelf.add(history=losses(3, 2)), [1.0] * 5, epoch_steps=2)
    curves = Curves(xp)
    assert {x: curves.get("valid.loss", x).x for x in ("epoch", "step", "time")} == {
        "epoch": [1, 2],
        "step": [2, 4],
        "time": [2, 6],
    }
    assert curves.get("step.loss", "epoch").x == [0.5, 1, 1.5, 2, 2.5]
    assert curves.get("step.loss", "time").x == [0, 2, 4, 6, 8]
    only_history = Curves(shelf.add("seed=1", history=losses(3, 2)))
    assert only_history.get("valid.loss", "step").x_name == "epoch"
    assert only_history.get("valid.loss", "time").x == [1, 2]


def test_zooming_shows_more_and_reaches_the_edges(shelf):
    record(xp := shelf.add(), [1 / step for step in range(1, 1001)])
    curves = Curves(xp)
    whole, part = (
        curves.get("step.loss", smoothing=0.9),
        curves.get("step.loss", "step", 0.9, 20, (100, 104.5)),
    )
    assert (part.x, part.total, part.smoothed) == (list(range(100, 106)), 6, whole.smoothed[99:105])
    assert curves.get("step.loss", between=(-INF, 1.5)).x == [1, 2]
    assert curves.get("step.loss", between=(7.2, 7.4)).x == [7, 8]
    assert curves.get("step.loss", smoothing=0.5, between=(2000, 3000)).x == []
    assert len(curves.get("step.loss", max_points=20).x) <= 20


def test_it_follows_appends_a_resume_and_a_clear(shelf):
    writer = record(xp := shelf.add(history=losses(3)), [9.0] * 200)
    curves = Curves(xp)
    assert curves.refresh() and not curves.refresh()
    assert curves.get("step.loss", "time", 0.5, 8).smoothed[-1] == 9
    writer.write(201, {"loss": 7.0}, when=1402)
    writer.close()
    assert (
        curves.get("step.loss").total == 200
        and curves.refresh()
        and curves.get("step.loss").y[-1] == 7
    )
    record(
        xp, [1.0, -5.0, *[1.0] * 200], attempt=2, after=20, start=990.0
    )  # On a host whose clock is behind.
    assert curves.refresh()
    resumed = curves.get("step.loss", "time", 0.5, 8)
    assert resumed == Curves(xp).get("step.loss", "time", 0.5, 8) and min(resumed.y) == -5
    assert resumed.x == sorted(resumed.x)
    (xp.folder / "history.json").write_text(json.dumps(losses(3, 2)))
    assert curves.refresh() and curves.get("valid.loss").y == [3, 2]
    xp.clear()
    assert curves.refresh() and curves.names() == []


def test_a_damaged_history_leaves_the_steps(shelf):
    record(xp := shelf.add(), [1.0])
    (xp.folder / "history.json").write_text("[{")
    curves = Curves(xp)
    assert curves.names() == ["step.loss"] and "history.json can't be read" in curves.problems[0]
    (xp.folder / "history.json").write_text(json.dumps(losses(1)))
    assert curves.refresh() and not curves.problems and "valid.loss" in curves.names()


@pytest.mark.parametrize(
    "mistake",
    [
        {"x": "steps"},
        {"smoothing": 1},
        {"smoothing": NAN},
        {"max_points": 2},
        {"between": (2, NAN)},
    ],
    ids=str,
)
def test_mistakes_are_usage_errors(shelf, mistake):
    with pytest.raises(UsageError):
        Curves(shelf.add(history=losses(1))).get("valid.loss", **mistake)
