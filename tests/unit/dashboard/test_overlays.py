"""What the dashboard keeps in memory of curves."""

import math

import pytest
from dashboards import log_steps

from orchestrator.dashboard import overlays
from orchestrator.experiment.steps import StepReader


def test_curves_hold_a_bounded_amount_and_do_not_read_a_finished_xp_again(shelf, monkeypatch):
    xps = [shelf.add(f"seed={seed}") for seed in range(4)]
    for xp in xps:
        log_steps(xp, [1.0] * 1000)
    monkeypatch.setattr(
        overlays,
        "MAX_FILE_BYTES_HELD",
        2.5 * (xps[0].folder / "attempts/1/steps.jsonl").stat().st_size,
    )
    monkeypatch.setattr(overlays, "PATIENCE_SECONDS", -1)
    charts = overlays.Overlays()
    answers = [charts.draw(xps, overlays.View()) for _ in xps]
    assert [answer["more"] for answer in answers] == [3, 2, 1, 0] and len(charts._held) == 2
    monkeypatch.setattr(StepReader, "refresh", lambda self: pytest.fail("It was read again."))
    assert charts.draw(xps, overlays.View()) == answers[-1]
    monkeypatch.setattr(overlays, "IDLE_SHARE", math.inf)
    log_steps(xps[0], [2.0])
    assert "update only now and then" in charts.draw(xps, overlays.View())["notes"][0]
