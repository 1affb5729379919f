"""Queries from Python: frames, and what a notebook displays."""

import math
import sys
from html.parser import HTMLParser

import pytest
from made_up import MARKUP, losses

import orchestrator
from orchestrator.config.overrides import to_overrides
from orchestrator.experiment.steps import StepWriter


@pytest.fixture
def sigs(shelf):
    first = shelf.add("seed=1", history=losses(3, 2), grid="g")
    writer = StepWriter(first.latest().folder, 0)
    for step in (1, 2, 3):
        writer.write(step, {"loss": 1 / step} | ({"rare": 7} if step == 2 else {}))
    writer.close()
    label = to_overrides({"label": f"{MARKUP}$x$"}, ())
    second = shelf.add(
        *label, history=[*losses(math.nan), {MARKUP: {"a": 1}}], state="failed", grid="g"
    )
    return first.sig, second.sig, shelf.add("seed=2", state="running", grid="g").sig


def test_a_listing_gives_frames_and_statuses(sigs):
    found = orchestrator.ls("g", sort="-seed")
    table = found.to_frame()
    assert (
        list(table.index)
        == found.sigs
        == [status.sig for status in found]
        == [sigs[2], sigs[0], sigs[1]]
    )
    assert table["valid.loss"].dtype == float
    assert table["valid.loss"].idxmin() == found[1].sig
    assert found[-1].state == "failed"
    with pytest.raises(IndexError, match="found 0 XPs"):
        orchestrator.ls(where="seed==9")[0]
    assert orchestrator.ls(where="seed==9").to_frame().empty
    assert list(orchestrator.ls(mean_over="seed", sort="count").to_frame()["valid.loss.count"]) == [
        1,
        1,
    ]
    assert orchestrator.status("g").to_frame().loc[sigs[0], ["seed", "valid.loss"]].tolist() == [
        1,
        2,
    ]


def test_histories(sigs):
    by_xp = orchestrator.history("g")["valid.loss"].unstack("sig")
    assert by_xp[sigs[0]].to_dict() == {1: 3, 2: 2}
    assert set(by_xp) == set(sigs[:2])
    status = orchestrator.info(sigs[0])
    assert (
        orchestrator.history(orchestrator.ls(where="seed==1"))
        .loc[sigs[0]]
        .equals(status.to_frame())
    )
    steps = orchestrator.history(status, steps=True).loc[sigs[0]]
    assert steps["step.loss"].to_dict() == {1: 1, 2: 1 / 2, 3: 1 / 3}
    assert steps["step.rare"].dropna().to_dict() == {2: 7}
    assert orchestrator.history(sigs[2]).empty
    assert orchestrator.info(sigs[2]).to_frame(steps=True).empty
    assert orchestrator.history().equals(orchestrator.history(*sorted(sigs)))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_xps_and_grids_display_as_tables_of_text(sigs):
    for shown in (orchestrator.ls("g"), orchestrator.status("g"), orchestrator.info(sigs[1])):
        page = Page(shown._repr_html_())
        assert (
            {"table", "td"}
            <= page.tags
            <= {"table", "thead", "tbody", "tr", "th", "td", "p", "pre", "span"}
        )
        assert sigs[1] in page.texts
        assert "nan" in page.texts
        assert "<img src=x onerror=alert(1)>" in "".join(page.texts)
        assert all(text == "$" for text in page.texts if "$" in text)
    assert "ValueError: bad" in "".join(page.texts)
    assert repr(orchestrator.ls("g")).endswith("\n3 XPs")


def test_without_pandas(sigs, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(orchestrator.OrchError, match=r'needs pandas.*pip install "\.\[notebook\]"'):
        orchestrator.ls().to_frame()


def test_every_function_takes_what_a_query_gives(sigs):
    listing = orchestrator.ls(sort="sig", limit=2)
    first, second = listing
    for target in (listing, listing.to_frame(), [first, second.sig]):
        assert (
            orchestrator.ls(target).sigs == list(orchestrator.tag(target, "kept")) == listing.sigs
        )
        assert orchestrator.history(target).equals(orchestrator.history(*listing.sigs))
    assert orchestrator.diff(first, second).record() == orchestrator.diff(*listing.sigs).record()
    assert [note.text for note in orchestrator.note(first, "Seen.")] == ["Seen."]
    with pytest.raises(orchestrator.OrchError, match="has no XP"):
        orchestrator.tag([], "kept")
