"""`orch ls`, `orch tag` and `orch note`."""

import csv
import io
import json
import math
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml
from in_process import files_under, orch
from made_up import CONFIG, MARKUP, losses
from markdown_it import MarkdownIt

import orchestrator
from orchestrator.config.overrides import to_overrides
from orchestrator.experiment.files import INPUTS
from orchestrator.experiment.inputs import Inputs
from orchestrator.experiment.journal import Journal
from orchestrator.experiment.steps import StepWriter
from orchestrator.reports.query import catalog
from orchestrator.reports.query.query import Query
from orchestrator.util import records

LOWEST = {"metric": "valid.loss", "mode": "min"}


@pytest.fixture
def sweep(shelf):
    """Each XP's signature, by a short name."""
    xps = {
        "slow": shelf.add("optim.lr=1e-4", history=losses(5, 4, 3), grid="g", step=30, best=LOWEST),
        "overfit": shelf.add(
            "optim.lr=5e-4", "model=big", history=losses(3, 1, 4), grid="g", step=30, best=LOWEST
        ),
        "good": shelf.add(
            "optim.lr=1e-2", "seed=1", history=losses(4, 3, 2), grid="g", step=30, best=LOWEST
        ),
        "nan": shelf.add(
            "optim.lr=1.0", history=losses(6, math.nan), state="failed", step=20, best=LOWEST
        ),
        "young": shelf.add("optim.lr=2e-4", "label=Café", "device=cuda", state="running"),
    }
    for xp in xps.values():  # Without this record, each command would compose today's defaults.
        records.write(xp.folder / INPUTS, Inputs())
    return {name: xp.sig for name, xp in xps.items()}


def names(sweep, *arguments):
    by_sig = {sig: name for name, sig in sweep.items()}
    return " ".join(
        by_sig[record["sig"]] for record in json.loads(orch("ls", "--json", *arguments).stdout)
    )


def table(*arguments):
    return list(
        csv.DictReader(io.StringIO(orch("ls", "--csv", *arguments).stdout.removeprefix("\ufeff")))
    )


def test_conditions(sweep):
    expected = {
        "optim.lr<1e-3 and state==completed": "slow overfit",
        "1e-4 < optim.lr <= 0.01": "overfit good young",
        "optim.lr=1": "nan",
        "model==big || seed!=0": "overfit good",
        "model.width>=128": "overfit",
        "valid.loss<3.5": "slow good",
        "not valid.loss<3.5": "overfit",
        "not (valid.loss<3.5 and seed==0)": "overfit good",
        "valid.loss==nan": "nan",
        "valid.loss==null": "young",
        "min.valid.loss<=2": "overfit good",
        "best.train.loss==0.5 and best_epoch==2": "overfit",
        "max.valid.loss==6": "nan",
        "valid.loss>min.valid.loss": "overfit",
        "state in [failed, running]": "nan young",
        "state not in (failed, 'running') and seed==0": "slow overfit",
        "seed==1 or seed==0 and model==big": "overfit good",
        "label=='Café'": "young",
        "label~CAF": "young",
        "name~'*lr=1.*'": "nan",
        "label": "young",
        "device==cuda": "young",
        "optim.betas==[0.9,0.95] and epoch<3": "nan young",
        "grid==g and step==30 and created>2001-01-01": "slow overfit good",
        "g not in grid": "nan young",
        f"sig=={sweep['good'][:6]}": "good",
        "reason==exception": "nan",
        "drift": "",
    }
    assert {where: names(sweep, "--where", where) for where in expected} == expected
    assert names(sweep, "g", "-w", "seed==1 or model==big", "-w", "optim.lr<1e-3") == "overfit"


MISTAKES = [
    (["-w", "__import__('os').system('touch ran')"], "can't be read"),
    (["-w", "optim.lr<"], "at its end"),
    (["-w", "optim.lr<1e-3x"], "optim.lr is a number"),
    (["-w", "(seed==1"], "a ) is missing"),
    (["-w", "seed==1 & seed==2"], "write `and`"),
    (["-w", "label=='a"], "never closed"),
    (["-w", "label==a b"], "needs quotes"),
    (["-w", "1==1"], "the name of a setting"),
    (["-w", "state==complete"], "Did you mean 'completed'?"),
    (["-w", "optim.rl<1"], "Did you mean 'optim.lr'?"),
    (["-w", "lr<1"], "Did you mean 'optim.lr'?"),
    (["-w", "(" * 5000], "nests more than"),
    (["-w", "seed==" + "[" * 5000], "nests more than"),
    (["-w", "seed==1 or " * 5000], "may have 10,000"),
    (["--sort", "loss"], "Did you mean 'valid.loss'?"),
    (["--columns", "\x1b[2J"], "\\x1b[2J"),
    (["--mean-over", "valid.loss"], "not a setting"),
    (["--mean-over", "seed", "--sort", "state"], "belongs to single XPs"),
    (["--json", "--csv"], "Use one of them"),
    (["gird"], "There is no grid 'gird'"),
]


def test_mistakes_are_explained(shelf, sweep):
    before = files_under(shelf.root)
    for arguments, explanation in MISTAKES:
        done = orch("ls", *arguments, status=2)
        assert (explanation in done.stderr, done.stdout) == (True, ""), done.stderr
    assert files_under(shelf.root) == before


def test_sorting_puts_what_is_missing_last(sweep):
    assert names(sweep, "--sort", "valid.loss") == "good slow overfit nan young"
    assert names(sweep, "--sort", "-valid.loss") == "overfit slow good nan young"
    assert names(sweep, "--sort", "valid.loss", "--best") == "overfit good slow nan young"
    assert (
        names(sweep, "--sort", "-seed,model", "--sort", "-optim.lr", "--limit", "3")
        == "good overfit nan"
    )
    assert names(sweep, sweep["nan"][:5], "g", "--limit", "2") == "nan slow"


def test_the_usual_columns_are_those_that_vary(shelf, sweep):
    before = files_under(shelf.root)
    done = orch("ls", "g", "--sort", "valid.loss", "--limit", "1")
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["sig", "state", "model", "seed", "optim.lr", "epoch", "train.loss", "valid.loss"],
        [sweep["good"], "completed", "small", "1", "0.01", "3", "1", "2"],
    ]
    assert done.stderr == "1 of 3 XPs\n"
    assert table("g", "-c", "device,valid.loss", "--best")[1] == {
        "sig": sweep["overfit"],
        "device": "cpu",
        "valid.loss": "1",
    }
    assert list(table("g", "-c", "+model.width")[0])[-2:] == ["valid.loss", "model.width"]
    assert table(sweep["slow"])[0]["name"] == "opt.lr=0.0001"
    assert files_under(shelf.root) == before


def test_json_is_the_record_of_status_with_the_columns(sweep):
    [record] = json.loads(orch("ls", "--json", sweep["nan"], "-c", "optim.lr,valid.loss").stdout)
    assert record.pop("values") == {"sig": sweep["nan"], "optim.lr": 1.0, "valid.loss": None}
    assert record in json.loads(orch("status", "--json").stdout)


def test_changed_defaults_show_and_added_ones_dont(shelf):
    shelf.add("seed=1")
    shelf.write("config/config.yaml", CONFIG.replace("epochs: 3", "epochs: 4") + "later: 1\n")
    shelf.write("config/model/big.yaml", "width: 256")
    shelf.add("seed=1", "+extra={a:1}", "model=big")
    shelf.add("seed=1", "model=big", "model.width=7")
    assert list(table()[0]) == [
        "sig",
        "state",
        "model",
        "optim.epochs",
        "model.width",
        "extra.a",
        "epoch",
        "stale",
    ]


def test_references_are_followed_and_the_environment_is_not(shelf, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    shelf.write(
        "config/config.yaml",
        CONFIG + "data: {seed: '${seed}', again: '${.seed}', key: '${oc.env:TOKEN}'}\n",
    )
    shelf.add("seed=1")
    second = shelf.add("seed=2")
    assert table("-w", "data.again==2", "-c", "data.seed,data.key") == [
        {"sig": second.sig, "data.seed": "2", "data.key": "${oc.env:TOKEN}"}
    ]
    done = orch("ls", "-w", "data.key!=hunter2")
    assert not done.stdout
    assert "only their job resolves that" in done.stderr


def test_a_name_that_is_both_a_setting_and_a_metric(shelf):
    shelf.add("+train.loss=l1", "+name=x")
    shelf.add("+train.loss=l2", "+name=y", history=losses(4))
    assert "config.train.loss gives the setting" in orch("ls", "--sort", "train.loss").stderr
    [_, row] = table()
    assert (row["config.train.loss"], row["config.name"], row["train.loss"]) == ("l2", "y", "2.0")


def test_best_values_without_a_goal_follow_the_sorting(shelf):
    scores = [
        {"valid": {"loss": loss, "accuracy": accuracy}}
        for loss, accuracy in [(1, 0.5), (2, 0.9), (3, 0.7)]
    ]
    shelf.add(history=scores)
    assert table("--best")[0]["valid.accuracy"] == "0.5"
    assert table("--best", "--sort", "-valid.accuracy")[0]["valid.loss"] == "2"
    assert "the highest valid.accuracy" in orch("ls", "--best", "--sort", "-valid.accuracy").stderr


def test_stages_that_run_seldom_and_metrics_of_steps(shelf):
    shelf.add("seed=1", history=[*losses(3), {"train": {"loss": 1}}])
    assert (
        table("-c", "valid.loss,train.loss,epoch")[0].items()
        > {"valid.loss": "3", "epoch": "2"}.items()
    )
    xp = shelf.add("seed=2", state="running")
    assert "No XP has metrics yet" in orch("ls", xp.sig, "--sort", "valid.loss").stderr
    writer = StepWriter(xp.latest().folder, 0)
    for step, loss in enumerate([5.0, 1.0, 2.0], 1):
        writer.write(step, {"loss": loss})
    writer.close()
    assert table(xp.sig)[0]["step.loss"] == "2.0"
    assert table("-w", "min.step.loss==1", "-c", "step") == [{"sig": xp.sig, "step": "3"}]


def test_means_over_seeds(shelf):
    results = {("small", 0.1): [1, 2, 6], ("big", 0.1): [2, math.nan], ("big", 0.2): [0.5, None]}
    for (model, lr), values in results.items():
        for seed, value in enumerate(values):
            history, state = (losses(9, value), "completed") if value else ([], "running")
            shelf.add(
                f"model={model}", f"optim.lr={lr}", f"seed={seed}", history=history, state=state
            )
    arguments = ["--mean-over", "seed", "--sort", "valid.loss"]
    rows = json.loads(orch("ls", "--json", *arguments).stdout)
    parts = ("model", "optim.lr", "count", "valid.loss.mean", "valid.loss.std", "valid.loss.count")
    assert [[row[part] for part in parts] for row in rows] == [
        ["big", 0.2, 2, 0.5, None, 1],
        ["small", 0.1, 3, 3, statistics.stdev([1, 2, 6]), 3],
        ["big", 0.1, 2, None, None, 2],
    ]
    assert [len(row["sigs"]) for row in rows] == [2, 3, 2]
    done = orch("ls", *arguments)
    assert [line.split("  ")[-1].strip() for line in done.stdout.splitlines()[1:]] == [
        "0.5 (of 1)",
        "3 ± 2.6",
        "nan",
    ]
    assert "1 XP that didn't complete" in done.stderr
    assert [
        (row["optim.lr"], row["count"])
        for row in table("--mean-over", "seed,model", "--sort", "-count", "--columns", "+count")
    ] == [
        ("0.1", "5"),
        ("0.2", "2"),
    ]


def test_the_best_epoch_is_never_the_worst(shelf):
    scores = [(2, 0.5, 1), (1, 0.9, 2), (3, 0.7, 9)]
    xp = shelf.add(
        history=[{"valid": {"ce": ce, "accuracy": acc, "gain": gain}} for ce, acc, gain in scores]
    )
    with closing(StepWriter(xp.latest().folder, 0)) as writer:
        writer.write(1, {"loss": 7.0})
    for order in ("sig", "-valid.ce", "valid.accuracy", "step.loss"):
        [row] = table("--best", "--sort", order, "-c", "best_epoch,step.loss")
        assert (row["best_epoch"], row["step.loss"]) == ("2", "7.0")
    means = orchestrator.ls(best=True, mean_over="seed", sort="-valid.gain.mean")
    assert means.rows[0]["valid.gain.mean"] == 9 and "the highest valid.gain" in means.notes[0]
    assert "the lowest valid.ce" in orch("ls", "-c", "best.valid.gain").stderr
    with pytest.raises(orchestrator.OrchError, match=r"Use min\.step\.loss"):
        orchestrator.ls(sort="best.step.loss")


def test_a_step_metric_that_is_seldom_logged_in_a_file_without_newest_rows(shelf):
    with closing(Journal(shelf.add().latest().folder / "steps.jsonl", first_step=0)) as writer:
        for step in range(1, 3000):
            writer.add({"step": step, "time": 0, "loss": 1} | ({"probe": step} if step < 4 else {}))
    assert orchestrator.ls(columns="step.probe,min.step.probe").to_csv().endswith(",3.0,1.0\n")


def test_dates_and_names_after_an_equals_sign(sweep):
    created = orchestrator.ls(columns="created").rows[0]["created"]
    for condition in (
        f"created=={created[:10]}",
        f"created<={created[:10]}",
        f"created=='{created}'",
    ):
        assert names(sweep, "-w", condition).startswith("slow")
    assert "slow" not in names(sweep, "-w", f"created>{created[:10]}")
    with pytest.raises(orchestrator.OrchError, match="a date such as"):
        orchestrator.ls(where="created>2026-3-1")
    assert names(sweep, "-w", "epoch==optim.epochs") == "slow overfit good"
    assert names(sweep, "-w", "valid.loss==min.valid.loss") == "slow good"
    assert names(sweep, "-w", "valid.loss==`min.valid.loss`") == "slow good"
    assert names(sweep, "-w", "seed==auto") == ""
    with pytest.raises(orchestrator.OrchError, match="must be text"):
        orchestrator.ls(where=5)


def test_means_keep_their_settings_whatever_things_are_called(shelf):
    for size, seed, reward in [(7, 0, 1.7e308), (7, 1, -1.7e308), (8, 0, 10**400), (8, 1, 1)]:
        shelf.add(
            f"+count={size}", f"seed={seed}", history=[{"train": {"reward": {"mean": reward}}}]
        )
    name = "train.reward.mean"
    rows = table("--mean-over", "seed", "-c", name, "--sort", f"-{name}")
    assert [(row["config.count"], row["count"], row[f"{name}.mean"]) for row in rows] == [
        ("8", "2", "inf"),
        ("7", "2", "0.0"),
    ]
    assert orchestrator.ls(sort=f"max.{name}", mean_over="seed").notes == []


def test_a_mean_says_if_its_xps_differ_in_what_it_cant_see(shelf, monkeypatch):
    for folder in ("a", "b"):
        monkeypatch.setenv("DATA", folder)
        shelf.add("label=${oc.env:DATA}", history=losses(1))
    assert "XPs have the same seed" in orch("ls", "--mean-over", "seed").stderr


def test_long_values_that_differ_never_look_alike(shelf):
    for end in ("a", "b"):
        shelf.add(f"label=/{'data/' * 20}{end}")
    labels = [line.split()[2] for line in orch("ls").stdout.splitlines()[1:]]
    assert labels == [f"...{'data/' * 4}{end}" for end in "ab"]


def test_text_stays_text(shelf):
    labels = [
        MARKUP,
        "=cmd|' /C calc'!A0",
        " @SUM(1)",
        "a;-2+3",
        "two\nlines",
        "1234e567",
        "_a_ $b$ &amp;",
    ]
    for label in labels:
        shelf.add(
            *to_overrides({"label": label}, ()),
            "optim.lr=-1",
            history=[{MARKUP: {"=x": -math.inf}}],
        )
    rows = table("-c", "+optim.lr")
    spelled = [label.replace("\x1b", "\\x1b").replace("\n", "\\n") for label in labels]
    assert [row["label"].replace("'", "") for row in rows] == [
        label.replace("'", "") for label in spelled
    ]
    cells = {part for row in rows for cell in (*row, *row.values()) for part in cell.split(";")}
    assert {cell for cell in cells if re.match(r"\s*[=+\-@]|\d+e\d+$", cell)} == {"-1"}
    assert orch("ls", "--csv").stdout.startswith("\ufeff")
    assert not re.search("[\x00-\x09\x0b-\x1f]", orch("ls").stdout)
    tokens = (
        MarkdownIt("commonmark")
        .enable("table")
        .parse(orch("ls", "--markdown", "-c", "label").stdout)
    )
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert [children[0].content for children in inline[3::2]] == [
        label.strip() for label in spelled
    ]


def test_a_narrow_terminal_keeps_what_was_asked_for(sweep):
    *lines, note = orchestrator.ls(sort="optim.lr").to_text(width=45).splitlines()
    assert lines[0].split() == ["sig", "state", "optim.lr", "valid.loss"]
    assert note.startswith("Too narrow to show: model, seed, label, epoch, train.loss.")


@pytest.mark.parametrize("name", ["history.json", "config.yaml", "xp.json", "annotations/1.json"])
def test_a_damaged_file_marks_its_own_xp(shelf, sweep, name):
    orchestrator.tag(sweep["slow"], "a")
    (shelf.project.store.xp(sweep["slow"]).folder / name).write_text('[{"a": {\n')
    done = orch("ls", "--sort", "valid.loss")
    assert len(done.stdout.splitlines()) == 6
    assert sweep["good"] in done.stdout.splitlines()[1]
    assert f"{name} can't be read" in done.stderr


def test_an_empty_project(shelf):
    assert "No XPs yet" in orch("ls", "--sort", "valid.loss", "--mean-over", "seed").stderr
    assert orch("ls", "--json", "-w", "seed==1").stdout == "[]\n"


def test_xps_that_dora_made(shelf):
    for number, lr in enumerate([0.1, 0.2]):
        folder = f"outputs/xps/{number}abcdef0"
        shelf.write(f"{folder}/.argv.json", json.dumps([f"--lr={lr}", "--fast"]))
        shelf.write(f"{folder}/history.json", json.dumps(losses(3, 1 / lr), indent=2))
    assert [
        (row["lr"], row["epoch"], row["valid.loss"]) for row in table("--sort", "valid.loss")
    ] == [
        ("0.2", "2", "5.0"),
        ("0.1", "2", "10.0"),
    ]


def test_what_dora_stores_of_settings(shelf):
    shelf.write("outputs/xps/0abcdef0/.argv.json", '["--batch-size=8"]')
    shelf.write("outputs/xps/1abcdef0/.argv.json", "[]")
    shelf.add("+batch_size=8")
    assert [row["batch_size"] for row in table()] == ["8", "", "8"] and "batch-size" not in table()[
        0
    ]
    assert "at its default counts as null" in orch("ls", "-w", "batch_size==4").stderr
    for sig, seed in [("2abcdef0", 1), ("3abcdef0", 2)]:
        config = {
            "seed": seed,
            "workers": seed,
            "slurm": {"time": seed},
            "dora": {"exclude": ["workers"]},
        }
        shelf.write(
            f"outputs/xps/{sig}/.argv.json", json.dumps([f"seed={seed}", f"workers={seed}"])
        )
        shelf.write(f"outputs/xps/{sig}/.hydra/config.yaml", yaml.dump(config))
    assert table("2abc", "3abc", "--mean-over", "seed") == [{"count": "2"}]


def test_the_catalog_keeps_up(shelf, sweep, monkeypatch):
    monkeypatch.setattr(catalog, "FRESH_SECONDS", 0)
    monkeypatch.setattr(catalog, "IDLE_SHARE", 0)
    kept, query = (
        catalog.Catalog(shelf.project),
        Query(sort="valid.loss", columns="valid.loss,tags", limit=2, offset=1),
    )
    assert kept.query(query).sigs == [sweep["slow"], sweep["overfit"]]
    shelf.write(f"outputs/xps/{sweep['young']}/history.json", json.dumps(losses(0.1)))
    shelf.add("optim.lr=1e-4", history=losses(0.2))
    orchestrator.tag(sweep["good"], "seen")
    assert [(row["valid.loss"], row["tags"]) for row in kept.query(query).rows] == [
        (0.2, []),
        (2, ["seen"]),
    ]
    assert [(grid["name"], grid["states"]) for grid in kept.grids()] == [("g", {"completed": 3})]
    shelf.write(
        f"outputs/xps/{sweep['good']}/history.json", json.dumps(losses(4, 3, 2, 1.5))
    )  # As `dora run` does.
    assert kept.query(query).rows[1]["valid.loss"] == 1.5


def test_tags_and_notes(shelf, sweep, monkeypatch):
    assert orch("tag", sweep["slow"][:5], "paper", "été").stdout == f"{sweep['slow']}  paper été\n"
    orch("tag", "g", "paper", "--where", "valid.loss==2")
    assert names(sweep, "-w", "tags==paper") == "slow good"
    assert names(sweep, "-w", "paper in tags and tags!=été") == "good"
    orch("tag", "g", "paper", "--remove")
    assert [row["tags"] for row in table("g")] == ["été", "", ""]
    assert "can't be a tag" in orch("tag", "g", "ok", "a,b", status=2).stderr
    assert "no XP that meets" in orch("tag", "g", "ok", "-w", "seed==9", status=2).stderr

    orch("note", sweep["nan"], "Too", "hot.")
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\ufeff{MARKUP}\r\nsecond line\r\n".encode()))
    )
    assert "\\x1b[31m\n   second line\n" in orch("note", sweep["nan"], "-").stdout
    assert names(sweep, "-w", "notes~HOT") == "nan"
    [left] = json.loads(orch("note", sweep["nan"], "--remove", "1", "--json").stdout)
    assert (left["number"], left["text"]) == (2, f"{MARKUP}\nsecond line")
    assert "Its notes are: 2." in orch("note", sweep["nan"], "--remove", "1", status=2).stderr
    assert "10,000 characters" in orch("note", sweep["nan"], "x" * 10_001, status=2).stderr
    assert shelf.add("optim.lr=1e-4").sig == sweep["slow"]


def test_tags_given_at_once_are_all_kept(shelf):
    sig, tags = shelf.add().sig, [f"t{number:02}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tag: orchestrator.tag(sig, tag, project=shelf.project), tags))
    assert orchestrator.tag(sig) == {sig: tags}
