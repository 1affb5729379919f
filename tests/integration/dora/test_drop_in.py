"""Typing `orch` for `dora`, in a project and an XP folder that real Dora has used."""

import base64
import io
import json
import os
import shutil
import sys
import time
import zlib
from argparse import Namespace
from pathlib import Path

import pytest
import yaml
from dora.share import export_action
from dora_projects import ARGPARSE, CONFIG, HYDRA, DoraLab, made_by_dora, open_lab, records
from in_process import orch
from support import REPOSITORY

from orchestrator.experiment import dora_format
from orchestrator.project.discovery import find_project

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra)")
BOTH = pytest.mark.parametrize("train", [HYDRA, ARGPARSE], ids=["hydra", "argparse"])


@pytest.fixture
def train():
    return HYDRA


@pytest.fixture
def lab(builtin, train, monkeypatch):
    yield from open_lab(builtin, train, monkeypatch)


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_only_a_real_change_of_defaults_is_drift_for_an_xp_of_doras(lab):
    lab.write("conf/config.yaml", f"{CONFIG}loaders: ${{workers}}\n")
    lab.dora("run", "x=1", "lr=0.1", "loaders=1")
    [sig] = [folder.name for folder in lab.xps.iterdir()]
    for overrides in (["x=1"], ["x=1", "loaders=1"]):
        assert [
            records("launch", "--dry_run", *overrides)[key] for key in ("sig", "drift", "epoch")
        ] == [sig, {}, 1]
    assert records("info", "x=1", "model=small")["sig"] != sig
    lab.write("conf/model/big.yaml", "width: 1\nheads: 2")
    lab.write("conf/config.yaml", f"{CONFIG}loaders: ${{workers}}\n".replace("small", "big"))
    assert records("info", "x=1")["drift"] == {"model": {"old": "small", "new": "big"}}


@pytest.mark.parametrize("train", [ARGPARSE], ids=["argparse"])
def test_with_argparse_only_the_xps_that_orch_has_run_can_drift(lab):
    """Dora keeps no record of the defaults that such an XP ran with."""
    made_by_dora(["--x=1"], "7", ("success", None))
    made_by_dora(["--x=3"], "8", ("error", "Traceback...\nKeyError: 7"))
    orch("run", "--", "--x=3")
    orch("run", "--", "--x=4")
    lab.grid("g", "for x in (1, 3, 4):", "    launcher(x=x)")
    lab.write("train.py", ARGPARSE.replace("0.1", "0.2"))
    lab.forget()
    change = {"lr": {"old": 0.1, "new": 0.2}}
    assert [record["drift"] for record in records("grid", "g", status=2)] == [{}, change, change]


def test_a_config_that_collides_with_one_of_doras_gets_its_own_folder(lab):
    lab.write("conf/config.yaml", f"{CONFIG}seed: 0\n")
    old = made_by_dora(["seed=74759"], "7", ("success", None))
    lab.grid("g", "launcher(seed=77789)", "launcher(seed=74759)")
    for _ in range(2):
        new, same = records("grid", "g", "--dry_run", "--init")
        assert (same["sig"], same["state"]) == (old.sig, "completed")
        assert (new["sig"][:8], len(new["sig"]), new["state"]) == (old.sig, 12, "new")


@BOTH
def test_signatures_are_doras(lab, train):
    bound = [{}, {"x": 1, "workers": 3}, {"lr": 1e-5, "gate": "a b"}]
    if train == HYDRA:
        bound += [
            {"model": "big", "model.width": 3},
            {"continue_from": 3},
            {"execute_only": "evaluate"},
        ]
    lab.grid("g", *(f"launcher({values!r})" for values in bound))
    main = find_project().dora_main
    sigs = [main.get_xp(main.value_to_argv(values)).sig for values in bound]
    assert [record["sig"] for record in records("grid", "g", "--dry_run", "--init")] == sigs
    assert [main.get_xp_from_sig(sig).sig for sig in sigs] == sigs
    assert [records("launch", "--dry_run", "-f", sig)["sig"] for sig in sigs] == sigs


@BOTH
def test_a_sweep_has_doras_signatures(lab, train):
    dashes, main = "--" if train == ARGPARSE else "", find_project().dora_main
    expected = [main.get_xp([f"{dashes}x={x}"]).sig for x in (4, 5)]
    swept = records("sweep", f"{dashes}x=4,5", "--dry-run", "--save", "--name=saved")
    assert [record["sig"] for record in swept] == expected
    assert [record["sig"] for record in records("grid", "saved", "--dry-run")] == expected


@pytest.mark.parametrize("train", [ARGPARSE], ids=["argparse"])
def test_flags_reach_the_projects_parser(lab):
    main = find_project().dora_main
    sig = main.get_xp(["--x", "4", "--log-dir", "there"]).sig
    assert f"XP {sig}: completed" in orch("run", "--x", 4, "--", "--log-dir", "there").stderr
    assert records("info", "--", "--x", 4, "--log-dir", "there")["state"] == "completed"
    assert "Did you mean '--gate'?" in orch("launch", "--", "--gates=1", status=2).stderr
    assert "invalid int value: 'many'" in orch("run", "--", "--x=many", status=2).stderr


@BOTH
def test_xps_are_exchanged_with_dora(lab, train, monkeypatch, capsys):
    theirs = made_by_dora(["--x=7", "--gate=é"] if train == ARGPARSE else ["x=7"])
    export_action(Namespace(sigs=[theirs.sig]), find_project().dora_main)  # `dora export`
    text = capsys.readouterr().out
    assert orch("share", theirs.sig[:4]).stdout.strip() == text.strip()
    for data in (
        text.encode(),
        text.replace("\n", "\r\n  ").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        shutil.rmtree(lab.xps)
        feed(monkeypatch, data)
        assert orch("import").stdout.startswith(f"{theirs.sig}  x=7")
        assert find_project().dora_main.get_xp_from_sig(theirs.sig).cfg.x == 7
    assert f"orch share {theirs.sig}" in orch("export", theirs.sig, status=2).stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "The empty input"),
        (b"hello there", "is not what"),
        (base64.b64encode(zlib.compress(b'[["x=1"], ["x=2"]]'))[:-8], "cut short"),
        (base64.b64encode(zlib.compress(b'{"x": 1}')), "is not what"),
        (base64.b64encode(zlib.compress(b"[" * 100_000)), "is not what"),
        (base64.b64encode(zlib.compress(b" " * 20_000_000)), "more than 16 MiB"),
        (base64.b64encode(zlib.compress(b'[["x=1"], ["y=2"]]')), "no key 'y'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_text_that_cannot_be_imported_changes_nothing(plain, monkeypatch, data, words):
    feed(monkeypatch, data)
    assert words in orch("import", status=2).stderr
    assert not (plain.root / "outputs").exists()


def test_the_shared_folder_gives_others_xps_and_is_skipped_when_unreadable(
    lab, tmp_path, monkeypatch
):
    lab.write("conf/config.yaml", f"{CONFIG}dora: {{shared: {tmp_path}/shared}}\n")
    lab.grid("g", "launcher(x=4)")
    [ours] = records("grid", "g", "--dry_run", "--init")
    assert json.loads((tmp_path / "shared/xps" / ours["sig"] / ".argv.json").read_text()) == ["x=4"]
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "a colleague's"))
    assert records("launch", "--dry_run", "-f", ours["sig"])["sig"] == ours["sig"]
    assert records("info", "-f", ours["sig"])["overrides"] == ["x=4"]
    shutil.rmtree(tmp_path / "shared")
    (tmp_path / "shared").touch()
    assert "is skipped: Not a directory" in orch("launch", "-f", ours["sig"], status=2).stderr
    assert "is skipped: Not a directory" in orch("grid", "g", "--dry_run", "--init").stderr


@pytest.mark.parametrize(
    ("old", "new", "config", "folder", "imports"),
    [
        ("", "", "", "runs", False),
        ('main.dora.dir = "runs"', "", "", "outputs", False),
        ('main.dora.dir = "runs"', "", "dora: {dir: '${oc.env:WHERE}'}", "there", False),
        ('"runs"', 'os.environ["WHERE"]', "", "there", True),
        ('main.dora.dir = "runs"', 'setattr(main.dora, "dir", "there")', "", "there", True),
        ('main.dora.dir = "runs"', 'if True:\n    main.dora.dir = "there"', "", "there", True),
    ],
)
def test_the_module_is_imported_only_if_its_folder_cannot_be_told_otherwise(
    lab, monkeypatch, old, new, config, folder, imports
):
    monkeypatch.setenv("WHERE", "there")
    lab.write("train.py", HYDRA.replace(old, new))
    lab.write("conf/config.yaml", CONFIG + config)
    orch("status")
    assert (lab.package in sys.modules) == imports
    project = find_project()
    assert project.store.folder == lab.root / folder == project._imported.dora.dir


def test_finding_the_package(lab):
    lab.grid("g", "launcher()")
    lab.sandbox.write("examples/train.py", "from dora import hydra_main")
    other = DoraLab(lab.sandbox, "")
    other.write("fit.py", ARGPARSE.replace("slurm=slurm", f"grid_package='{lab.package}.grids'"))
    assert orch("grid").stdout == orch("--main_module", "fit", "grid").stdout == "g\n"
    other.write("train.py", "from dora import hydra_main\n1 / 0")
    assert "Choose one with -P" in orch("grid", status=2).stderr
    assert (
        "train.py, line 2: ZeroDivisionError" in orch("-P", other.package, "grid", status=2).stderr
    )
    other.write("train.py", "def main(): ...")
    assert "no `main` that is decorated" in orch("-P", other.package, "grid", status=2).stderr
    assert "g declares 1 XP" in orch("-P", lab.package, "doctor").stdout


def test_an_orch_solver_runs_inside_a_dora_main(lab):
    main = (
        '@hydra_main(config_name="config", config_path="conf")\ndef main(cfg):\n    Lm(cfg).run()\n'
    )
    lab.write(
        "train.py",
        f"from dora import hydra_main\nfrom orchestrator.recipes.lm import LMSolver as Lm\n{main}",
    )
    shutil.rmtree(conf := lab.root / lab.package / "conf")
    shutil.copytree(REPOSITORY / "config", conf)
    config = yaml.safe_load((conf / "config.yaml").read_text())
    lab.write("conf/config.yaml", yaml.safe_dump(config | {"slurm": {"gpus": 0}}, sort_keys=False))
    short = ["optim.epochs=1", "optim.updates_per_epoch=2", "generate.every=0", "evaluate.every=0"]
    orch("run", *short)
    [record] = records("status")
    assert (record["state"], record["step"]) == ("completed", 2)
    [saved] = Path(record["folder"]).glob("checkpoints/*/config.yaml")
    assert saved.read_text() == Path(record["folder"], "orch.yaml").read_text()


@pytest.mark.parametrize("age", [0, 3600], ids=["time noted", "time not noted yet"])
def test_arguments_that_dora_is_rewriting_are_waited_for(lab, monkeypatch, age):
    path = made_by_dora(["x=1"]).folder / ".argv.json"
    path.write_text("")
    os.utime(path, (time.time() - age,) * 2)
    monkeypatch.setattr(dora_format, "_argv_reader", dora_format._ArgvReader())
    monkeypatch.setattr("time.sleep", lambda seconds: path.write_text('["x=1"]'))
    assert [(record["name"], record["state"]) for record in records("status")] == [("x=1", "new")]
