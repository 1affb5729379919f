"""The dashboard's server: who may ask, which files it serves, and how much it sends."""

import gzip
import http.client
import json
import math
import os
import re
import signal
import socket
import sys
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest
from dashboards import clone, log_steps
from in_process import files_under, orch
from made_up import losses
from support import wait_for

import orchestrator
from orchestrator.backends.foreground import Foreground
from orchestrator.dashboard import logs, memo, overlays, pages, parallel, server
from orchestrator.experiment.media import MediaWriter
from orchestrator.experiment.store import Provenance
from orchestrator.util import records

SECRET = "secret-of-another-folder"


class Client:
    def __init__(self, url):
        port, self.token = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=(\w{48})", url).groups()
        self.port = int(port)

    def send(self, target, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(
                method, target, headers={k.replace("_", "-"): value for k, value in headers.items()}
            )
            response = connection.getresponse()
            return SimpleNamespace(
                status=response.status, headers=response.headers, body=response.read()
            )
        finally:
            connection.close()

    def get(self, path, **values):
        return self.send(f"/api/{path}?{urlencode({**values, 'token': self.token}, doseq=True)}")

    def json(self, path, **values):
        response = self.get(path, **values)
        assert response.status == 200, response.body
        return json.loads(response.body, parse_constant=pytest.fail)


@pytest.fixture
def client(shelf, monkeypatch):
    monkeypatch.setattr(
        overlays, "PATIENCE_SECONDS", math.inf
    )  # Or a slow machine gets only some of the curves.
    with orchestrator.serve_dashboard(0) as dashboard:
        yield Client(dashboard.url)


def test_the_command_prints_its_url_listens_on_loopback_and_ends_quietly(shelf):
    process = shelf.start("ui", "--port", 0)
    try:
        client = Client(
            wait_for(lambda: re.search(r"(http://\S+)\n", process.output.read_text()))[1]
        )
        assert client.json("grids")["total"] == 0
        printed = process.output.read_text()
        assert f"ssh -N -L {client.port}:127.0.0.1:{client.port} " in printed
        sockets = psutil.Process(process.pid).net_connections()
        assert [held.laddr.ip for held in sockets if held.status == psutil.CONN_LISTEN] == [
            "127.0.0.1"
        ]
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
        assert process.output.read_text() == printed
    finally:
        process.kill()


def test_a_taken_port_is_an_error_unless_it_is_the_default(shelf, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken" in orch("ui", "--port", port, status=2).stderr
        monkeypatch.setattr(server, "FIRST_PORT", port)
        with orchestrator.serve_dashboard() as dashboard:
            assert dashboard.port > port
            assert dashboard.url in repr(dashboard) and dashboard.url in dashboard._repr_html_()
    assert "70000 is not a port" in orch("ui", "--port", 70000, status=2).stderr
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert '".[ui]"' in orch("ui", status=2).stderr


def test_data_needs_the_token_or_both_the_cookie_and_the_key(client):
    for target in (
        "/",
        "/api/grids",
        "/static/main.js",
        "/plotly.js",
        "/nothing",
        "/?token=",
        "/?token=%C3%A9",
    ):
        assert client.send(target).status == 401
    first = client.send(f"/?token={client.token}")
    cookie, *flags = first.headers["set-cookie"].split("; ")
    key = re.search(r'"orch-key" content="(\w+)"', first.body.decode())[1]
    assert cookie.startswith(f"orch-{client.port}=") and {"HttpOnly", "SameSite=Lax"} <= set(flags)
    assert client.send("/api/grids", cookie=cookie, x_orch_key=key).status == 200
    assert client.send("/api/grids", x_orch_key=key).status == 401

    # All that a neighbour's server on another port can learn is the cookie.
    value, page = cookie.partition("=")[2], client.send("/", cookie=cookie)
    assert page.status == 200 and key.encode() not in page.body
    for target in (
        "/api/grids",
        "/%61pi/grids",
        f"/api/grids?key={value}",
        f"/api/grids?token={value}",
    ):
        assert client.send(target, cookie=cookie).status == 401


def test_only_reading_and_only_at_a_name_of_loopback(client):
    target = f"/?token={client.token}"
    for host in ("example.org", "127.0.0.1.example.org", "localhost:80@example.org", ""):
        refused = client.send(target, host=host)
        assert refused.status == 403 and "set-cookie" not in refused.headers
    assert (
        client.send(target, host="localhost:9000").headers["set-cookie"].startswith("orch-9000=")
    )  # A tunnel.
    assert [client.send(target, method).status for method in ("HEAD", "POST", "PUT", "DELETE")] == [
        200,
        405,
        405,
        405,
    ]
    for response in (client.send(target), client.send("/"), client.get("grids")):
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )


def test_answers_are_compressed_and_not_sent_twice(client):
    script = client.send(f"/plotly.js?token={client.token}", accept_encoding="gzip")
    assert (
        b"plotly.js v" in gzip.decompress(script.body)[:100]
        and "immutable" in script.headers["cache-control"]
    )
    again = client.send(
        f"/api/grids?token={client.token}", if_none_match=client.get("grids").headers["etag"]
    )
    assert (again.status, again.body) == (304, b"")


def _everything(client, xp, other):
    """Every answer about an XP, joined."""
    answers = [
        client.get(path, sig=xp.sig) for path in ("overview", "config", "changes", "log", "media")
    ]
    answers += [client.get(path) for path in ("grids", "table", "curves", "parallel")]
    answers += [
        client.get("compare", a=xp.sig, b=other.sig),
        client.get("log", sig=xp.sig, rank="job"),
    ]
    answers += [client.get("medium", sig=xp.sig, file="attempts/1/media/000001-k.txt")]
    assert {answer.status for answer in answers} == {200}
    return b"\n".join(answer.body for answer in answers).decode()


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "history.json",
        "attempts/1/rank0.log",
        "attempts/1/media/000001-k.txt",
        "attempts/1/media",
    ],
)
def test_a_link_that_leads_out_is_not_followed(shelf, client, tmp_path, name):
    other, xp = (
        shelf.add(history=losses(1.0)),
        shelf.add("seed=1", history=losses(2.0), state="failed"),
    )
    attempt = xp.folder / "attempts/1"
    (attempt / "ending.json").write_text(
        '{"format": 1, "state": "failed"}'
    )  # So the log is quoted as the cause.
    (attempt / "rank0.log").write_text(SECRET)
    MediaWriter(attempt).write("text", "generate", "k", SECRET.encode(), 1, 1)
    (xp.folder / "config.yaml").write_text(f"seed: {SECRET}\n")
    (xp.folder / "history.json").write_text(json.dumps([{"valid": {"loss": SECRET}}]))
    for path in xp.folder.rglob("*"):
        if path.is_file() and not path.is_relative_to(xp.folder / name):
            path.write_text(path.read_text().replace(SECRET, "harmless"))
    (xp.folder / name).rename(tmp_path / "outside")
    (xp.folder / name).symlink_to(tmp_path / "outside")
    seen = _everything(client, xp, other)
    assert SECRET not in seen and "leads out of" in seen
    assert [line["sig"] for line in client.json("curves", xp=other.sig)["charts"][0]["lines"]] == [
        other.sig
    ]


def test_no_request_and_no_record_can_name_a_path(shelf, client, tmp_path):
    other, xp = shelf.add(), shelf.add("seed=1")
    attempt = xp.folder / "attempts/1"
    for name in ("out.txt", "0.log"):
        (tmp_path / name).write_text(SECRET)
    paths = [str(tmp_path / "out.txt"), os.path.relpath(tmp_path / "out.txt", attempt / "media")]
    MediaWriter(attempt).write("image", "generate", "k", b"<svg onload=alert(1)>", 1, 1)
    with open(attempt / "media.jsonl", "a") as index:
        for path in paths:
            row = {
                "kind": "text",
                "stage": "s",
                "key": path,
                "epoch": 1,
                "step": 1,
                "time": 1.0,
                "file": path,
            }
            index.write(json.dumps(row) + "\n")
    _change(attempt / "attempt.json", token=str(tmp_path))
    os.mkfifo(attempt / "rank1.log")

    assert SECRET not in _everything(client, xp, other)
    for path in [*paths, "xp.json", f"attempts/1/media/{paths[1]}"]:
        assert "has logged no" in client.json("medium", sig=xp.sig, file=path)["error"]
        assert "is not a rank" in client.json("log", sig=xp.sig, rank=path)["error"]
        assert "has no attempt" in client.json("log", sig=xp.sig, attempt=path)["error"]
        assert "No XP has the signature" in client.json("config", sig=path)["error"]
        assert "No grid" in client.json("table", grid=path)["error"]
    (tmp_path / "out.yaml").write_text(f"seed: {SECRET}")
    _change(other.folder / "xp.json", config_file=str(tmp_path / "out.yaml"))
    assert SECRET not in _everything(client, other, xp)
    assert "not a regular file" in client.json("log", sig=xp.sig, rank=1)["error"]
    for target in ("/static/../guard.py", "/static/..%2Fguard.py", "/static/index.html"):
        assert client.send(f"{target}?token={client.token}").status == 404
    image = client.get("medium", sig=xp.sig, file="attempts/1/media/000001-k.png")
    assert (
        image.headers["content-type"] == "image/png"
        and "sandbox" in image.headers["content-security-policy"]
    )


def test_damage_marks_its_own_xp_and_reading_writes_nothing(shelf, client):
    good, damaged = (
        shelf.add(history=losses(2.0, math.nan)),
        shelf.add("seed=1", history=losses(1.0)),
    )
    (damaged.folder / "history.json").write_text("[{")
    (damaged.folder / "attempts/1/ending.json").write_text("{")
    doras = shelf.project.store.xp("d0d0d0d0")
    doras.folder.mkdir()
    (doras.folder / ".argv.json").write_text('["seed=2"]')
    (doras.folder / "history.json").write_text(
        json.dumps([{"valid": {"loss": 3, "sample": "text"}}])
    )
    before = files_under(shelf.root / "outputs")

    assert "can't be read" in _everything(client, damaged, good)
    _everything(client, doras, good)
    assert client.json("overview", sig="d0d0")["metrics"] == [
        ["valid.loss", 3],
        ["valid.sample", "text"],
    ]
    rows = client.json("table", column="valid.loss")["rows"]
    assert {row["sig"]: row["cells"][2] for row in rows} == {
        good.sig: "NaN",
        damaged.sig: None,
        doras.sig: 3,
    }
    [chart] = client.json("curves", metric="valid.loss")["charts"]
    assert {line["sig"]: line["y"] for line in chart["lines"]} == {
        good.sig: [2.0, None],
        doras.sig: [3.0],
    }
    assert files_under(shelf.root / "outputs") == before


def _change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_records_that_parse_but_make_no_sense(shelf, client):
    good, odd = shelf.add(history=losses(1.0)), shelf.add("seed=1")
    for config in ("words", "[1]", "a: ["):
        _change(odd.folder / "attempts/1/attempt.json", config=config)
        assert "can't be read" in client.json("config", sig=odd.sig)["error"]
    _change(odd.folder / "xp.json", config_file="x" * 300)
    assert {row["sig"] for row in client.json("table")["rows"]} == {good.sig, odd.sig}


def test_changes_that_the_diff_lacks_are_not_shown_as_none(shelf, client):
    gaps = []
    for seed, code in enumerate(
        [Provenance(dirty=False), Provenance(), Provenance(dirty=True, omitted=["big.py"])]
    ):
        xp, code.commit = shelf.add(f"seed={seed}"), "a" * 40
        (folder := shelf.project.store.provenance(f"p{seed}")).mkdir(parents=True)
        records.write(folder / Provenance.FILE, code)
        _change(xp.folder / "attempts/1/attempt.json", provenance=f"p{seed}")
        gaps.append(client.json("changes", sig=xp.sig)["gaps"])
    assert gaps == [
        [],
        ["Its uncommitted changes were not recorded."],
        ["The diff leaves out big.py."],
    ]


def test_only_the_newest_notes_are_sent(shelf, client, monkeypatch):
    monkeypatch.setattr(pages, "MAX_NOTES", 2)
    xp = shelf.add()
    for text in "abc":
        orchestrator.note(xp.sig, text)
    found = client.json("overview", sig=xp.sig)
    assert ([note["text"] for note in found["notes"]], found["earlier_notes"]) == (["b", "c"], 1)


@pytest.mark.parametrize(
    ("path", "values", "message"),
    [
        ("table", {"page": "-1"}, "page='-1' is not a count"),
        ("table", {"sort": "valid.los"}, "Did you mean 'valid.loss'?"),
        ("curves", {"smoothing": "nan"}, "smoothing='nan' is not a finite number"),
        ("curves", {"x": "steps"}, "Did you mean 'step'?"),
        ("curves", {"metric": [f"m{n}" for n in range(13)]}, "the limit is 12"),
    ],
)
def test_a_mistake_in_a_url_is_explained(shelf, client, path, values, message):
    shelf.add(history=losses(1.0))
    assert message in client.json(path, **values)["error"]


@pytest.fixture
def stopped_clock(monkeypatch):
    stopped = SimpleNamespace(monotonic=lambda: 1.0, thread_time=lambda: 1.0)
    monkeypatch.setattr(memo, "time", stopped)
    monkeypatch.setattr("orchestrator.reports.query.catalog.time", stopped)


def test_the_scheduler_is_not_asked_for_each_request(stopped_clock, shelf, client, monkeypatch):
    other, xp = shelf.add(), shelf.add("seed=1", state="running")
    asked, states = [], Foreground.states
    monkeypatch.setattr(
        Foreground, "states", lambda self, attempts: asked.append(1) or states(self, attempts)
    )
    _everything(client, xp, other)
    first = len(asked)
    _everything(client, xp, other)
    assert 0 < first == len(asked)


def test_a_log_comes_in_bounded_chunks_that_join_up(shelf, client):
    xp = shelf.add()
    text = "".join(f"\x1b[32mline\x1b[0m {number} {'é漢' * 30}\n" for number in range(2000))
    (log := xp.folder / "attempts/1/rank0.log").write_text(text)
    clean = re.sub(r"\x1b\[\d+m", "", text)
    forth, back = [client.json("log", sig=xp.sig, after=0)], [client.json("log", sig=xp.sig)]
    for _ in range(6):
        forth.append(client.json("log", sig=xp.sig, after=forth[-1]["end"]))
        back.insert(0, client.json("log", sig=xp.sig, before=back[0]["start"]))
    for chunks in (forth, back):
        assert "".join(chunk["text"] for chunk in chunks) == clean
        assert max(chunk["end"] - chunk["start"] for chunk in chunks) <= logs.CHUNK_BYTES
    log.write_bytes(b"anew \xff\x1b]0;title\xc3")
    assert (
        client.json("log", sig=xp.sig, after=forth[-1]["end"])["text"] == "anew \\xff\\x1b]0;title"
    )


def test_the_logs_of_an_array_of_doras(shelf, client):
    xp, array = shelf.project.store.xp("d0d0d0d0"), shelf.root / "outputs/arrays/sweep"
    xp.folder.mkdir(parents=True)
    (xp.folder / "job.json").write_text('{"job_id": "41_3", "dependent_job_ids": []}')
    (xp.folder / "latest").symlink_to(array)
    for name in ("41_3_0", "41_3_1", "41_4_2"):
        shelf.write(array / f"{name}_log.out", name)
    found = client.json("log", sig=xp.sig, rank=1)
    assert (found["attempts"], found["ranks"], found["text"]) == (["0"], ["0", "1"], "41_3_1")


def test_many_xps_send_a_bounded_amount(shelf, client, monkeypatch):
    monkeypatch.setattr(parallel, "MAX_LINES", 100)
    monkeypatch.setattr(parallel, "EXTREMES", 10)
    copies = clone(shelf.add(), 150)
    (copies[70].folder / "history.json").write_text('[{"valid": {"loss": NaN}}]')
    assert len(client.get("grids").body) < 1000 and len(client.get("table").body) < 10_000
    last = client.json("table", sort="valid.loss", page=999)
    assert (last["page"], last["total"], len(last["rows"])) == (4, 151, 1)

    curves = client.json("curves", sort="valid.loss")
    assert [xp["sig"] for xp in curves["xps"]] == [copy.sig for copy in copies[: overlays.MAX_XPS]]
    assert "the first 20 of 151 XPs" in curves["notes"][0]

    lines = client.json("parallel")
    values = [row["cells"][-1] for row in lines["rows"]]
    assert len(values) == 100 and "100 of 151 XPs" in lines["notes"][0]
    assert values[:10] == list(range(1, 11))
    assert values[-12:] == [*range(141, 151), "NaN", None]


def test_many_points_send_a_bounded_amount_and_keep_a_spike(shelf, client):
    log_steps(xp := shelf.add(), [])
    with open(xp.folder / "attempts/1/steps.jsonl", "a") as file:
        lines = (
            f'{{"step":{n},"time":{n}.0,"loss":{9 if n == 65_432 else n % 7 / 8}}}\n'
            for n in range(1, 100_001)
        )
        file.writelines(lines)
    response = client.get("curves")
    [line] = json.loads(response.body)["charts"][0]["lines"]
    assert len(response.body) < 40_000 and line["total"] == 100_000
    assert line["x"][line["y"].index(9)] == 65_432
    [line] = client.json("curves", zoom="step.loss:65000~66000")["charts"][0]["lines"]
    assert line["x"] == list(range(65_000, 66_001))


def test_an_xp_with_only_step_metrics_has_them_in_every_answer(shelf, client):
    xp = shelf.add()
    log_steps(xp, [3.0, 2.0, 1.5], "train/loss")
    table = client.json("table", sort="step.train/loss")
    names = [heading["name"] for heading in table["headings"]]
    assert table["rows"][0]["cells"][names.index("step.train/loss")] == 1.5
    assert table["choices"]["Metrics"] == ["step.train/loss"]
    assert client.json("parallel")["metric"] == "step.train/loss"
    [chart] = client.json("curves")["charts"]
    assert (chart["name"], chart["lines"][0]["y"]) == ("step.train/loss", [3, 2, 1.5])
    overview = client.json("overview", sig=xp.sig)
    assert (overview["step"], overview["metrics"]) == (3, [["step.train/loss", 1.5]])
