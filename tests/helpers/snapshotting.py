"""Projects for the tests of code snapshots, and jobs that report which code they ran."""

import json
import sys
from contextlib import contextmanager

from in_process import orch
from support import shell, wait_for

import orchestrator
from orchestrator.project.discovery import find_project
from orchestrator.snapshot.contents import RECORD
from orchestrator.snapshot.snapshots import take_snapshot

REPORTER = """
import importlib, json, multiprocessing, os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

import plain
from orchestrator.worker.context import current_run

def values(names):
    found = {}
    for name in names:
        try:
            found[name] = importlib.import_module(name).VALUE
        except ImportError:
            found[name] = None
    return found

def in_children(names):
    found = {}
    for method in ("spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            found[method] = pool.submit(values, names).result()
    for start in (["-m", "reporter"], ["reporter.py"]):
        found[start[0]] = json.loads(subprocess.check_output([sys.executable, *start, *names]))
    return found

def main(cfg):
    run, names = current_run(), list(cfg.modules)
    if cfg.x >= 0:
        report = {"worker": values(names), "cwd": os.getcwd()}
        report |= in_children(names) if cfg.children else {}
        (run.attempt.folder / f"report{os.environ['RANK']}.json").write_text(json.dumps(report))
    plain.main(cfg)

if __name__ == "__main__":
    print(json.dumps(values(sys.argv[1:])))
"""


def git(*arguments, at="."):
    return shell(
        "git", "-C", at, "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments
    )


def commit_all(at="."):
    for command in (["init", "--initial-branch=trunk"], ["add", "."], ["commit", "--message=test"]):
        git(*command, at=at)
    return git("rev-parse", "HEAD", at=at)


def put(sandbox, *names, value="old"):
    for name in names:
        sandbox.write(name, f"VALUE = {value!r}\n")


def configure(sandbox, text):
    with open(sandbox.root / "pyproject.toml", "a") as file:
        file.write(f"{text}\n")


def snapshot():
    project = find_project()
    return project.store.snapshot(take_snapshot(project))


def held(folder):
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {str(path.relative_to(folder)) for path in paths if "__pycache__" not in path.parts} - {
        RECORD
    }


def ended(sig):
    return wait_for(lambda: not (now := orchestrator.info(sig)).live and now, 90)


def report(status, rank=0):
    assert status.state == "completed", status.exit_record
    return json.loads((status.attempt.folder / f"report{rank}.json").read_text())


def make_reporting(plain, monkeypatch):
    """A project whose jobs report the VALUE of each of `modules`, one job at a time."""
    plain.write("reporter.py", REPORTER)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "reporter:main"\n')
    plain.write(
        "config/config.yaml",
        "{x: 0, gate: null, fail: false, modules: [], children: false, slurm: {gpus: 0}}",
    )
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return plain


@contextmanager
def waiting(sandbox, *overrides, backend="local", python=None):
    """Submit an XP whose job starts only after the block, and give its signature."""
    gate = sandbox.root.parent / "start"
    gate.unlink(missing_ok=True)
    if backend == "local":
        orchestrator.launch([f"x=-{len(sandbox.statuses()) + 1}", f"gate={gate}"])
    else:
        overrides = (*overrides, "+slurm.additional_parameters={hold:true}")
    command = ["launch", *overrides, "--no-monitoring", "--json"]
    printed = (
        shell(python, "-P", "-m", "orchestrator", *command) if python else orch(*command).stdout
    )
    record = json.loads(printed)
    record = record[0] if isinstance(record, list) else record
    assert record["state"] == "pending"
    yield record["sig"]
    gate.touch()
    if backend == "slurm":
        shell("scontrol", "release", record["job_id"])
