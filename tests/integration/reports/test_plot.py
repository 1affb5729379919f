"""`orch plot` and `orchestrator.plot`."""

import base64
import json
import math
import re
import sys
import warnings
from xml.etree import ElementTree

import pytest
from in_process import files_under, orch
from made_up import MARKUP, losses, record
from rich.cells import cell_len

import orchestrator

NAN, INF = math.nan, math.inf


def drawn(*arguments):
    """The signatures in each metric's chart, and the notes."""
    result, sigs = json.loads(orch("plot", *arguments, "--json").stdout), {}
    for curve in result["curves"]:
        sigs.setdefault(curve["metric"], []).append(curve["sig"])
    return sigs, " ".join(result["notes"])


def legend_row(text, xp):
    return next(line for line in text.splitlines() if xp.sig in line).split()[2:]


def test_curves_with_their_last_and_best_values(shelf, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("LINES", "40")
    falls = shelf.add("model=big", "seed=1", history=losses(4, 3, 2, 1), grid="g", state="running")
    turns = shelf.add("model=big", "seed=2", history=losses(3, 2, 3, 4), grid="g")
    before, done = files_under(shelf.root), orch("plot", "g", "-m", "valid.loss")
    assert done.stdout.splitlines()[:2] == ["All with: model=big", "valid.loss by epoch"]
    assert legend_row(done.stdout, falls) == ["seed=1", "running", "1", "4", "1", "4"]
    assert legend_row(done.stdout, turns) == ["seed=2", "completed", "4", "4", "2", "2"]
    top, *_, bottom = [line[4:-1] for line in done.stdout.splitlines() if line.endswith(("│", "|"))]
    assert (top[0], top[-1], bottom[-1]) == ("*", "o", "*")
    assert "\x1b" not in done.stdout and not done.stderr and files_under(shelf.root) == before


def test_the_default_is_the_goal_or_the_losses_and_for_one_xp_its_steps(shelf):
    first, second = (shelf.add(f"seed={seed}", history=losses(2, 1)) for seed in (1, 2))
    record(first, [3.0, 1.0])
    assert list(drawn()[0]) == list(drawn(second.sig)[0]) == ["valid.loss", "train.loss"]
    epochs, steps = orchestrator.plot(first.sig, smooth=0.5).panels
    assert (epochs.title, steps.title) == ("valid.loss by epoch", "step.loss by step, smoothed 0.5")
    assert steps.legend()[1][3:] == ["1", "2", "1.667", "1", "2"]
    history = [{"valid": {"hits": hits, "loss": 1}} for hits in (1, 9, 5)]
    aiming = shelf.add("seed=3", history=history, best={"metric": "valid.hits", "mode": "max"})
    text = orch("plot", aiming.sig).stdout
    assert "valid.loss" not in text and legend_row(text, aiming) == [
        "completed",
        "5",
        "3",
        "9",
        "2",
    ]
    unaimed = shelf.add("seed=4", history=history)
    assert legend_row(orch("plot", unaimed.sig, "-m", "valid.hits").stdout, unaimed)[-4:] == [
        "1",
        "1",
        "9",
        "2",
    ]


def test_of_many_xps_the_best_few_or_those_of_a_query(shelf):
    empty, broken = (
        shelf.add("seed=20", grid="g"),
        shelf.add("seed=21", history=losses(NAN), grid="g"),
    )
    xps = [shelf.add(f"seed={seed}", history=losses(20 - seed, 50), grid="g") for seed in range(10)]
    sigs = [xp.sig for xp in xps]
    shown, notes = drawn("g")
    assert (
        shown["valid.loss"] == sigs[:1:-1] and "the 8 of 12 XPs with the best valid.loss" in notes
    )
    assert drawn("g", "-n", 11)[0]["valid.loss"][-1] == broken.sig
    assert drawn(*sigs)[0]["valid.loss"] == sigs
    shown, notes = drawn("g", "-w", "seed>2", "-w", "seed<9", "--sort", "seed", "--limit", 2)
    assert shown["valid.loss"] == sigs[3:5] and "the first 2 of 6 XPs" in notes
    assert drawn("--where", "seed>99") == ({}, "No XP matches 'seed>99'.")
    record(empty, [1.0])
    assert drawn("g", "-m", "step.loss", "-n", 1)[0] == {"step.loss": [empty.sig]}
    listing = orchestrator.ls("g", where="seed<10", sort="seed")
    for target, expected in [
        (listing, sigs[:3]),
        (listing.rows[1:3], sigs[1:3]),
        (orchestrator.status("g"), sigs[:6:-1]),
        ([sigs[4][:6], orchestrator.info(sigs[2])], [sigs[4], sigs[2]]),
    ]:
        assert [line.sig for line in orchestrator.plot(target, limit=3).panels[0].lines] == expected
    with pytest.raises(orchestrator.OrchError, match="3 names no XP"):
        orchestrator.plot(3)


def test_what_the_picture_leaves_out_is_said(shelf):
    histories = [(2, 1.5, 1), (2, NAN, 1), (NAN, INF), (2, 1e9), (1, 0, -1), ()]
    fine, gappy, lost, blown, negative, empty = (
        shelf.add(f"seed={seed}", history=losses(*values)) for seed, values in enumerate(histories)
    )
    (damaged := shelf.add("seed=9")).folder.joinpath("history.json").write_text("[{")
    done = orch("plot", "-m", "valid.loss")
    lacking = ", ".join(f"{sig} (completed)" for sig in sorted([empty.sig, damaged.sig]))
    assert set(done.stderr.splitlines()) > {
        f"No valid.loss in {lacking}.",
        f"valid.loss has gaps where it is NaN or infinite in {gappy.sig}.",
        f"valid.loss is NaN or infinite throughout in {lost.sig}.",
        f"valid.loss runs off the scale in {blown.sig}. A log scale shows more.",
    }
    assert f"{damaged.sig}/history.json can't be read" in done.stderr
    assert legend_row(done.stdout, lost)[-4:] == ["inf", "2", "-", "-"]
    [panel] = orchestrator.plot(gappy.sig, blown.sig, fine.sig, metric="valid.loss").panels
    assert panel.strokes(panel.lines[0]) == [[(1, 2)], [(3, 1)]] and panel.y_range == (1, 2)
    notes = drawn("--log")[1]
    assert f"log scale leaves out, in {negative.sig}" in notes and "off the scale" not in notes
    assert "so it is drawn by epoch" in drawn(fine.sig, "--x", "step")[1]
    record(fine, [1.0] * 3, epoch_steps=1)
    shown, notes = drawn(fine.sig, gappy.sig, "--x", "step")
    assert (
        shown["valid.loss"] == [fine.sig]
        and f"not on record in {gappy.sig}, so it is left out" in notes
    )
    done = orch("plot", empty.sig)
    assert (done.stdout, done.stderr) == ("", f"No metrics yet in {empty.sig} (completed).\n")
    assert "nothing to draw" in orch("plot", empty.sig, "-o", "a.png", status=2).stderr


@pytest.mark.parametrize("log", [False, True])
def test_extreme_curves_are_drawn(shelf, log):
    cases = [
        (1,),
        (0, 0),
        (7, 7),
        (1, 1 + 1e-8),
        (1.7e308, -1.7e308, 1),
        (1e308, 1e308),
        (5e-324, 1e-320),
        (NAN,),
    ]
    history = [
        {"valid": {f"m{n}": one[i] for n, one in enumerate(cases) if one[i:]}} for i in range(3)
    ]
    shelf.add(history=history)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = orchestrator.plot(metric=[f"valid.m{n}" for n in range(len(cases))], log=log)
        charts = result.text(60, unicode=False).split("\n\n")
        del result.panels[:4], result.panels[1:]
        assert all(map(math.isfinite, result.figure().axes[0].get_ylim()))
    assert len(charts) == len(cases)
    for name, chart in enumerate(charts):
        is_visible = any("*" in line for line in chart.splitlines() if line.endswith("|"))
        assert is_visible or re.search(
            rf"m{name} (is NaN|runs off|has values of zero)", " ".join(result.notes)
        ), chart


@pytest.mark.parametrize("width", [30, 47, 80])
def test_text_fits_and_labels_stay_text(shelf, width, monkeypatch):
    for label in (MARKUP, "日本語" * 30):
        shelf.add(f"label='{label}'", history=losses(2.125, 1.0625))
    result = orchestrator.plot(metric="valid.loss")
    coloured = result.text(width, colour=True)
    assert "\x1b[38;5;" in coloured and "\x1b[31m" not in coloured
    assert max(map(cell_len, re.sub(r"\x1b\[[\d;]*m", "", coloured).splitlines())) == width
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("locale.getencoding", lambda: "ANSI_X3.4-1968")
    plain = orch("plot", "-m", "valid.loss").stdout
    assert (
        plain.isascii() and max(map(len, plain.splitlines())) == width and plain.count("1.062") == 4
    )


def test_images_show_labels_as_text_and_leave_matplotlib_alone(shelf):
    import matplotlib

    shelf.add(f"label='{MARKUP}'", history=losses(2, 1))
    shelf.add(r"label='$\frac$ 日本語'", history=losses(3, NAN, 1))
    settings = dict(dict.items(matplotlib.rcParams))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        done = orch("plot", "-m", "valid.loss", "--log", "--smooth", 0.5, "-o", "curves.SVG")
        png = orchestrator.plot(metric="valid.loss")._repr_png_()
    assert not done.stdout and done.stderr.endswith("Wrote curves.SVG\n")
    assert (
        base64.b64decode(png).startswith(b"\x89PNG")
        and dict(dict.items(matplotlib.rcParams)) == settings
    )
    svg = ElementTree.parse("curves.SVG").getroot()
    texts = "\n".join(one.text or "" for one in svg.findall(".//{*}text"))
    assert (
        "<img src=x onerror=alert(1)>" in texts
        and r"$\frac$ 日本語" in texts
        and "has gaps" in texts
    )
    assert not svg.findall(".//{*}img")


def test_without_matplotlib_a_notebook_gets_text(shelf, monkeypatch):
    xp = shelf.add(history=losses(2, 1))
    for module in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, None)
    result = orchestrator.plot(xp.sig)
    assert result._repr_png_() is None and xp.sig in repr(result)
    assert '".[plot]"' in orch("plot", "-o", "a.png", status=2).stderr


def test_mistakes(shelf):
    assert "No XPs yet" in orch("plot").stderr
    record(shelf.add(history=losses(1)), [1.0])
    for arguments, message in {
        "-m loss": "Near it: train.loss, valid.loss, step.loss",
        "-m zzz": "They have: train.loss, train.duration",
        "--smooth 1": "less than 1",
        "--x steps": "Did you mean 'step'?",
        "--limit 31": "1 to 30",
        "-o a.pdf": ".png or .svg",
        "no_such_grid": "no grid 'no_such_grid'",
    }.items():
        assert message in orch("plot", *arguments.split(), status=2).stderr
