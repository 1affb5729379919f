"""The dashboard in Chromium. A console error, a dialog or a request elsewhere fails any test."""

import math
import re
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest
from dashboards import clone, log_steps
from made_up import MARKUP, losses
from playwright.sync_api import expect, sync_playwright
from support import FIXTURES, shell, unavailable

import orchestrator
from orchestrator.dashboard import defaults
from orchestrator.experiment.media import MediaWriter
from orchestrator.states import pace

PATIENCE_MS = 180_000
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
NO_WEBGL = ["--disable-gpu", "--disable-3d-apis", "--disable-software-rasterizer"]
TAG = "<img src=x onerror=alert(1)>"
"""The start of MARKUP."""
PLOTLYS = "<b>bold</b>&amp;%{x}<a href='http://127.0.0.1:1/'>link</a>"
"""What Plotly would act on."""


@pytest.fixture(scope="module")
def shared_page():
    """One for all the tests, since a new window costs more than a test. Each has its own origin."""
    if not (chromium := shutil.which("chromium")):
        unavailable("needs Chromium on the path: apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, *NO_WEBGL])
        (page := browser.new_page(viewport={"width": 1280, "height": 720})).set_default_timeout(
            PATIENCE_MS
        )
        yield page
        browser.close()


class Tab:
    """A page on the dashboard of the project in the current folder."""

    def __init__(self, page, dashboard):
        self.page, self.dashboard, self.faults = page, dashboard, []
        self.may_be_refused = False
        self.origin, _, self.token = dashboard.url.partition("/?")
        self.listeners = {
            "console": lambda message: message.type == "error" and self.faults.append(message.text),
            "pageerror": lambda error: self.faults.append(error.stack),
            "dialog": lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()),
            "request": lambda request: self.is_own(request.url) or self.faults.append(request.url),
        }

    def is_own(self, url):
        return url.startswith((f"{self.origin}/", "data:"))

    def open(self, target):
        self.page.goto(f"{self.origin}{target}{'&' if '?' in target else '?'}{self.token}")
        return self.page

    def click(self, role, name):
        self.page.get_by_role(role, name=name, exact=True).click()

    def click_at_once(self, *locators):
        """As on a slow connection: no answer comes between the clicks."""
        elements = [locator.element_handle() for locator in locators]
        self.page.evaluate("elements => elements.forEach(element => element.click())", elements)

    def params(self, name):
        return parse_qs(urlsplit(self.page.evaluate("location.href")).query).get(name, [])

    def wait_for_chart(self, metric, condition):
        """`condition` is JavaScript about `plot`, which has Plotly's `data` and `layout`."""
        self.page.wait_for_function(
            f"""name => {{
                const plot = document.querySelector(`[data-metric="${{CSS.escape(name)}}"] .plot`);
                return plot?.data && plot.querySelector(".nsewdrag") && ({condition});
            }}""",
            arg=metric,
            polling=100,
        )

    def drag(self, locator, start, end):
        """Between two points, each given as shares of the element's width and height."""
        box, mouse = _box(locator), self.page.mouse
        mouse.move(*_point(box, start))
        mouse.down()
        mouse.move(*_point(box, end), steps=3)
        mouse.up()


def _box(locator):
    expect(locator).to_be_visible()
    return locator.evaluate("element => element.getBoundingClientRect().toJSON()")


def _point(box, shares):
    return box["x"] + shares[0] * box["width"], box["y"] + shares[1] * box["height"]


@pytest.fixture
def tab(shared_page):
    """Name it after the project."""
    with orchestrator.serve_dashboard(0) as dashboard:
        opened = Tab(shared_page, dashboard)
        for event, listener in opened.listeners.items():
            shared_page.on(event, listener)
        yield opened
        markup = shared_page.locator("img[src=x], main b, svg a").count()
        shared_page.goto("about:blank")
        for event, listener in opened.listeners.items():
            shared_page.remove_listener(event, listener)
    assert markup == 0
    assert [
        fault for fault in opened.faults if not (opened.may_be_refused and "net::ERR_" in fault)
    ] == []


@pytest.fixture
def paced(plain):
    shutil.copy(FIXTURES / "paced.py", plain.root)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "paced:main"\n')
    plain.write("config/config.yaml", "label: null\ngates: null\nfail: false\nslurm: {gpus: 0}\n")
    plain.grid(
        "live",
        f"launcher(label={MARKUP!r}, gates={str(plain.root)!r})\n"
        f"launcher(label={TAG!r}, fail=True)",
    )
    git = ["git", "-C", plain.root, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        shell(*git, *command)
    with open(plain.root / "paced.py", "a") as file:
        file.write(f"# {TAG}\n")
    return plain


def test_a_live_grid(paced, tab, monkeypatch):
    monkeypatch.setattr(defaults, "TIMEOUT_SECONDS", 600)
    page = tab.open("/")
    expect(page.get_by_text("No XPs yet")).to_be_visible()
    assert tab.params("token") == []
    paced.orch("grid", "live", "--no-monitoring", status=None)
    running, failed = (status.sig for status in paced.statuses("live"))
    expect(page.locator(".grid", has_text="live").locator(".state")).to_have_text(
        ["1 running", "1 failed"]
    )

    expect(page.locator(".newest a.sig")).to_have_text([running, failed])
    tab.click("link", "live")
    tab.click("link", "Curves")
    own = f"plot.data.find(trace => trace.meta === '{running}')"
    tab.wait_for_chart("step.loss", f"plot.data.length === 2 && {own}.x.length === 50")
    tab.wait_for_chart("valid.loss", "plot.data.length === 2")
    (paced.root / "2").touch()
    tab.wait_for_chart("valid.loss", f"{own}.y.join() === '1,0.5'")
    tab.wait_for_chart("step.loss", f"{own}.x.at(-1) === 100")

    tab.click("link", failed)
    expect(page.locator(".failure")).to_contain_text(f"ValueError: asked to fail by {TAG}")
    expect(page.locator(".failure")).to_contain_text(
        re.compile(r"paced\.py.*Next: Mend it", re.DOTALL)
    )
    expect(page.locator(".card", has_text="Reproduce")).to_contain_text(
        re.compile("orch .*fail=true", re.IGNORECASE)
    )
    page.go_back()
    tab.click("link", running)
    tab.click("link", "Diff")
    expect(page.locator(".patch .added")).to_have_text(f"+# {TAG}")
    expect(page.locator("tr", has_text="label").locator("td")).to_contain_text(
        ["label", TAG, "null"]
    )
    tab.click("link", "Media")
    expect(page.locator("figure pre")).to_contain_text(f"sample 2 {TAG}")
    expect(page.locator("figure", has_text=f"generate.{TAG}").locator("img")).to_have_js_property(
        "naturalWidth", 16
    )
    expect(page.locator("audio")).to_have_js_property("duration", 1)
    page.get_by_label("Epoch", exact=True).select_option("1")
    page.reload()
    expect(page.locator("figure pre")).to_contain_text("sample 1")
    expect(page.locator("figure img")).to_have_js_property("naturalWidth", 8)

    tab.click("link", "Logs")
    expect(page.locator(".log")).to_contain_text(f"epoch 2 of {TAG}")
    expect(page.locator(".title .state")).to_have_text("running")
    (paced.root / "end").touch()
    expect(page.locator(".log")).to_contain_text("the last line")
    expect(page.locator(".title .state")).to_have_text("completed")
    assert page.locator(".log").text_content().count("epoch 1 of") == 1


def _sweep(shelf):
    """By their last loss: 1, 2, NaN and none. The second's best is the lowest."""
    return [
        shelf.add("optim.lr=0.0001", history=losses(3.0, 1.0), grid="sweep"),
        shelf.add("optim.lr=0.01", "model=big", history=losses(0.5, 2.0), grid="sweep"),
        shelf.add(
            "optim.lr=1.0", f'label="{PLOTLYS}"', history=losses(4.0, math.nan), grid="sweep"
        ),
        shelf.add("optim.lr=0.1", f"label='{MARKUP}'", state="running", grid="sweep"),
    ]


def test_a_pipeline_shows_what_waits(fake_backend, plain, tab):
    grid = "a = launcher(x=1)\nlauncher.after(a)(x=2)\nlauncher(x=launcher.best([a], 'm', 'min'))"
    plain.grid("g", grid)
    parent, child, _ = orchestrator.run_grid("g", monitor=False, silent=True)
    page = tab.open("/table?grid=g")
    expect(page.locator("tbody .state")).to_have_text(["pending", "waiting", "waiting"])
    expect(page.locator("tbody tr").last).to_contain_text("for best(m)")
    page.get_by_label("Select this page").click()
    assert tab.params("xp") == [parent.sig, child.sig]
    tab.click("link", child.sig)
    expect(page.locator(".title")).to_contain_text(f"for {parent.sig}")


def test_the_table_and_a_comparison(shelf, tab):
    low, high, nan, new = (xp.sig for xp in _sweep(shelf))
    page = tab.open("/table?grid=sweep")
    sigs, box = page.locator("tbody a.sig"), page.get_by_label("Filter")
    expect(page.locator("tr", has_text=nan).locator(".bad")).to_have_text(["NaN", "NaN"])
    expect(page.locator("tr", has_text=new)).to_contain_text(TAG)
    tab.click("button", "valid.loss")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("valid.loss")
    tab.click("button", "valid.loss")
    expect(sigs).to_have_text([high, low, nan, new])
    page.go_back()
    expect(sigs).to_have_text([low, high, nan, new])
    tab.click("link", "Best")
    expect(sigs).to_have_text([high, low, nan, new])

    page.keyboard.press("/")
    page.keyboard.type("optim.lrr<0.1\n")
    expect(page.locator(".problem")).to_contain_text("Did you mean 'optim.lr'?")
    box.fill("optim.lr<0.1 and state==completed")
    box.press("Enter")
    expect(sigs).to_have_text([high, low])
    page.get_by_text("Columns").click()
    page.get_by_label("Find in Columns").fill("optim.")
    tab.click_at_once(page.get_by_label("optim.betas"), page.get_by_label("optim.epochs"))
    expect(page.locator("th").last).to_have_text("optim.epochs")
    assert tab.params("column")[-2:] == ["optim.betas", "optim.epochs"]
    expect(page.locator(".menu label:visible")).to_have_text(
        ["optim.lr", "optim.betas", "optim.epochs"]
    )
    page.reload()
    expect(page.locator("th").last).to_have_text("optim.epochs")
    expect(box).to_have_value("optim.lr<0.1 and state==completed")

    heading, last = (
        page.get_by_role("button", name="optim.lr"),
        page.get_by_role("link", name="Last"),
    )
    tab.click_at_once(heading, heading, last)
    assert (tab.params("sort"), tab.params("best")) == (["-optim.lr"], [])
    expect(page.locator("[aria-sort=descending]")).to_have_text("optim.lr")

    page.keyboard.type("jxjx")
    tab.click("link", "Compare")
    expect(page.locator("tr", has_text="optim.lr").locator("td")).to_have_text(
        ["optim.lr", "0.01", "0.0001"]
    )
    expect(page.locator("tr", has_text="valid.loss").locator("td")).to_contain_text(
        ["valid.loss", "2", "1", "50.0%"]
    )
    tab.wait_for_chart("valid.loss", "plot.data.length === 2")


def test_curves_zoom_and_stay_zoomed_while_they_grow(shelf, tab):
    *_, nan, running = _sweep(shelf)
    log_steps(running, (9.0 if step == 6000 else 1.0 for step in range(1, 12_001)), PLOTLYS)
    page, metric = tab.open("/curves?grid=sweep"), f"step.{PLOTLYS}"
    expect(page.locator("figure", has_text="valid.loss")).to_contain_text("NaN or infinite in 1 XP")
    tab.wait_for_chart(metric, "plot.data[0].x.length <= 1500 && plot.data[0].y.includes(9)")
    figure = page.locator("figure", has_text=metric)
    tab.drag(figure.locator(".nsewdrag"), (0.47, 0.5), (0.53, 0.5))
    xs = "plot.data[0].x"
    is_fine = f"{xs}.length > 500 && {xs}.at(-1) - {xs}[0] === {xs}.length - 1"
    tab.wait_for_chart(metric, is_fine)
    figure.dispatch_event(
        "pointerdown", {"button": 2}
    )  # Neither this nor a scroll by touch ends in a release.
    figure.dispatch_event("pointerdown")
    figure.dispatch_event("pointercancel")
    with open(running.folder / "attempts/1/steps.jsonl", "a") as file:
        file.write(f'{{"step":20000,"time":20000.0,"{PLOTLYS}":2.0}}\n')
    (running.folder / "history.json").write_text('[{"valid": {"loss": 7}}]')
    tab.wait_for_chart("valid.loss", "plot.data.length === 4")
    tab.wait_for_chart(metric, f"{is_fine} && plot.layout.xaxis.range[1] < 7000")
    tab.click("button", "Reset zoom")
    tab.wait_for_chart(metric, "plot.layout.xaxis.range[1] >= 20000")

    page.get_by_label("Smoothing").fill("0.9")
    tab.click_at_once(page.get_by_label("Log scale"), page.get_by_role("link", name="Time"))
    tab.click("button", "Dark")
    smoothed = "plot.data.length === 2 && Math.max(...plot.data[1].y) < 2"
    smoothed += " && plot.layout.yaxis.type === 'log'"
    tab.wait_for_chart(metric, f"{smoothed} && plot.layout.xaxis.title.text === 'hours'")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")

    page.evaluate(
        "link => history.pushState(null, '', link)",
        f"/curves?xp={nan.sig}&xp={running.sig}&metric=valid.loss",
    )
    page.reload()
    tab.wait_for_chart(
        "valid.loss", "plot.data.length === 2 && document.querySelectorAll('figure').length === 1"
    )
    page.mouse.move(*_point(_box(page.locator(".point").first), (0.5, 0.5)))
    expect(page.locator(".hovertext")).to_contain_text(PLOTLYS[:25])


def test_parallel_coordinates_without_webgl(shelf, tab):
    low, high, nan, new = (xp.sig for xp in _sweep(shelf))
    page = tab.open("/parallel?grid=sweep")
    assert page.evaluate("document.createElement('canvas').getContext('webgl')") is None
    sigs, layer = page.locator("tbody a.sig"), page.locator(".layer")
    expect(page.locator(".axis strong")).to_have_text(["model", "label", "optim.lr", "valid.loss"])
    expect(page.locator(".axis button")).to_have_text(["log", "linear"])
    expect(page.locator(".js-line")).to_have_count(4 + 4)  # The XPs and the axes.
    for tick in ("big", PLOTLYS[:17], TAG[:17], "NaN, none"):
        expect(page.locator(".textpoint", has_text=tick)).to_have_count(1)

    tab.drag(layer, (2.35 / 3.7, 0.02), (2.35 / 3.7, 0.55))
    expect(sigs).to_have_text([high, nan, new])
    tab.drag(layer, (0.35 / 3.7, 0.7), (0.35 / 3.7, 0.95))
    expect(sigs).to_have_text([high])
    page.go_back()
    expect(sigs).to_have_count(3)
    tab.click("button", "Clear brushes")
    expect(sigs).to_have_text([low, high, nan, new])
    page.mouse.click(
        *_point(_box(layer), (2.85 / 3.7, 1.04 / 1.17))
    )  # The lowest rate has the lowest loss.
    expect(page.locator("h1")).to_have_text(low)


def test_the_page_of_an_xp(shelf, tab, monkeypatch):
    monkeypatch.setattr(pace, "SILENT_AFTER_SECONDS", math.inf)  # Nothing renews its pulse.
    parent = shelf.add()
    overrides = [f"label='{MARKUP}'", f"continue_from='{parent.sig}'"]
    shelf.add(*overrides, state="failed")
    halfway = {"first_step": 0, "step": 50, "total_steps": 100, "epochs": 2}
    xp = shelf.add(*overrides, state="running", history=[{"train": {"duration": 600}}], **halfway)
    orchestrator.tag(xp.sig, "<b>tag</b>")
    orchestrator.note(xp.sig, MARKUP)
    MediaWriter(xp.folder / "attempts/2").write("text", MARKUP, MARKUP, MARKUP.encode(), None, None)
    (xp.folder / "attempts/1/rank0.log").write_text("the first attempt\n")
    (xp.folder / "attempts/2/rank0.log").write_text(
        "".join(f"line {n:<90}.\n" for n in range(1000))
    )
    (xp.folder / "attempts/2/rank1.log").write_text(f"10%\r100%\n{MARKUP}\n")

    page = tab.open(f"/xp/{xp.sig}")
    expect(page.locator(".tag")).to_have_text("<b>tag</b>")
    expect(page.locator(".figures")).to_contain_text(re.compile("Step50 of 100.*Time left10 min"))
    expect(page.locator(".card", has_text="Notes")).to_contain_text(TAG)
    expect(page.locator(".card", has_text="Lineage").get_by_role("link")).to_have_text(parent.sig)
    expect(page.locator(".card", has_text="Attempts").locator(".state")).to_have_text(
        ["running", "failed"]
    )
    page.keyboard.press("3")
    expect(page.locator("td mark")).to_contain_text(["label", TAG, "continue_from", parent.sig])
    expect(page.locator("td mark")).to_have_count(4)
    tab.click("link", "Media")
    expect(page.locator("figure pre")).to_contain_text(TAG)

    tab.click("link", "Logs")
    log = page.locator(".log")
    expect(log).to_contain_text("line 999")
    assert "line 0 " not in log.text_content()
    tab.click("button", "Load earlier")
    expect(log).to_have_text((xp.folder / "attempts/2/rank0.log").read_text())
    page.get_by_label("Rank").select_option("1")
    expect(log).to_have_text(f"100% {MARKUP[:-5]}")
    page.get_by_label("Attempt").select_option("1")
    expect(log).to_have_text("the first attempt")
    page.get_by_label("Compare with").fill(parent.sig[:6])
    page.keyboard.press("Enter")
    expect(page.locator("tr", has_text="label")).to_contain_text(TAG)
    tab.click("link", "Swap")
    expect(page.locator(".pair a")).to_have_text([parent.sig, xp.sig])
    page.locator(".pair").get_by_role("link", name=parent.sig).click()
    tab.click("link", "Curves")
    expect(page.get_by_text("No metrics yet")).to_be_visible()


def test_paging_a_hidden_tab_and_a_server_that_is_gone(shelf, tab):
    clone(shelf.add(), 59)
    page = tab.open("/table")
    tab.click("button", "Next")
    expect(page.locator(".range")).to_have_text(re.compile("51.60 of 60"))
    expect(page.locator("tbody tr")).to_have_count(10)

    hide = """hidden => {
        const get = () => (window.looks++, hidden);
        Object.defineProperty(document, "hidden", {get, configurable: true});
        const real = (window.realFetch ??= fetch);
        window.asked = window.looks = 0;
        window.fetch = (...all) => (window.asked++, real(...all));
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(hide, True)
    page.wait_for_function(
        "() => looks >= 2", polling=100
    )  # At the event, and when the next poll was due.
    assert page.evaluate("asked") == 0
    page.evaluate(hide, False)
    assert page.evaluate("asked") > 0

    assert tab.faults == []
    tab.may_be_refused = True
    tab.dashboard.close()
    expect(page.locator("#banner")).to_contain_text("The server doesn't answer")
    expect(page.locator("tbody tr")).to_have_count(10)


def test_a_stale_result_is_marked_with_its_cause(counting, tab):
    old = orchestrator.run(["seed=1"])
    counting.write("data.txt", "2")
    orchestrator.run(["seed=2"])
    page = tab.open("/table")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("tbody tr", has=page.locator(".mark"))).to_contain_text(old.sig)
    expect(page.locator(".note").first).to_contain_text("the data in data.txt has changed")
    expect(tab.open("/curves").get_by_text("seed=1 (stale)").first).to_be_visible()
    page = tab.open(f"/xp/{old.sig}")
    expect(page.locator(".title .mark")).to_have_text("stale")
    expect(page.get_by_text("the data in data.txt has changed", exact=True)).to_be_visible()
