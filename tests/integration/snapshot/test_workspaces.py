"""A job that finds its root from `__file__` has the submitted code, and the project's data."""

import json
import sys
from pathlib import Path

from in_process import orch
from snapshotting import ended, held, put, snapshot, waiting

import orchestrator
from orchestrator.worker.own_code import importing_from

APP = """
import json, os, shutil, subprocess, sys
import rootutils
ROOT = rootutils.setup_root(__file__, indicator=".git", pythonpath=True)
import plain
from pack import part
NEVER_CLOSED = open(ROOT / "table.txt", "a")

def main(cfg):
    if cfg.x < 0:
        return plain.main(cfg)
    child = subprocess.check_output([sys.executable, ROOT / "tool.py"], text=True)
    seen = [part.VALUE, (ROOT / "prompt.txt").read_text(), open(cfg.corpus).read(), child.strip()]
    if os.environ["RANK"] == "0":
        shutil.rmtree(ROOT / "cache")
        (ROOT / "cache").mkdir()
        (ROOT / "cache/new").touch()
        NEVER_CLOSED.write("line")
    (ROOT / "logs").mkdir(exist_ok=True)
    (ROOT / f"logs/{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""
TOOL = "import pathlib, pack.part\nprint(pack.part.VALUE, pathlib.Path(__file__).parent.name)"


def test_ranks_and_children_reach_data_and_write_to_the_project(plain, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    plain.write("pyproject.toml", '[tool.orch]\nmain = "app:main"\ninputs = ["corpus"]\n')
    plain.write(
        "config/config.yaml",
        "{x: 0, gate: null, fail: false, slurm: {gpus: 0}, "
        "corpus: '${oc.env:PROJECT_ROOT}/data/a.txt'}",
    )
    plain.write(".gitignore", "/data/\n/cache/\n/outputs/\n")
    plain.write("cache/old", "")
    Path(".git").mkdir()
    for name, text in {"app.py": APP, "tool.py": TOOL, "prompt.txt": "old"}.items():
        plain.write(name, text)
    plain.write("data/a.txt", "data")
    plain.write("table.txt", "head\n")
    put(plain, "pack/__init__.py", "pack/part.py")
    shared = snapshot()
    before = held(shared)
    with waiting(plain, "x=1", "slurm.gpus=2") as sig:
        put(plain, "pack/part.py", value="later")
        plain.write("prompt.txt", "later")
    status = ended(sig)
    assert status.state == "completed", status.exit_record
    seen = [json.loads(Path(f"logs/{rank}.json").read_text()) for rank in (0, 1)]
    assert seen == [["old", "old", "data", f"old {plain.root.name}"]] * 2
    assert held(shared) == before
    assert [path.name for path in Path("cache").iterdir()] == ["new"]
    assert Path("table.txt").read_text() == "head\nline"
    plain.write("data/a.txt", "other data")
    assert orchestrator.info(sig).staleness.causes == [
        "pack/part.py has changed",
        "the data in data/a.txt has changed",
    ]
    orch("gc", sig, "--xps", "--yes")
    assert not status.folder.exists() and Path("logs/0.json").exists()


def test_a_notebook_that_imports_an_xps_code_reaches_the_data(plain, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(plain.root), *sys.path])
    plain.write(".gitignore", "/data/\n")
    plain.write("data/a.txt", "data")
    plain.write("rooted.py", "import os\nVALUE = open(f'{os.path.dirname(__file__)}/data/a.txt')")
    shared = snapshot()
    put(plain, "rooted.py", value="later")
    with importing_from(shared, plain.root), __import__("rooted").VALUE as file:
        assert file.read() == "data"
