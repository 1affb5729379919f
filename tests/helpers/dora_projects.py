"""Projects as a lab writes them for Dora, with nothing of orch's in them."""

import io
import itertools
import json
import os
import pickle
import runpy
import sys
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from forks import Fork, command
from in_process import orch
from support import REPOSITORY

import orchestrator
from orchestrator.dora.memory import ProjectMemory
from orchestrator.project.discovery import find_project

_numbers = itertools.count()
OLDEST_VERSION_BASE = "1.1" if version("hydra-core") < "1.4" else "1.3"

WORK = """
def work(x, gate):
    xp = get_xp()
    with open(xp.folder / "runs.txt", "a") as runs:
        print("ran", file=runs)
    (xp.folder / "config.yaml").write_text("the project's own")
    print(f"working on {x}", flush=True)
    xp.link.push_metrics({"valid": {"loss": 10 * x}})
    while gate and not os.path.exists(to_absolute_path(gate)):
        time.sleep(0.05)
    if x == 2 and not os.path.exists(to_absolute_path("mended")):
        raise ValueError("two is unlucky")
"""
IMPORTS = "import argparse, os, time\nfrom dora import *\nfrom dora.conf import SlurmConfig\n"
HYDRA = f"""{IMPORTS}{WORK}
@hydra_main(config_name="config", config_path="conf", version_base="{OLDEST_VERSION_BASE}")
def main(cfg):
    work(cfg.x, cfg.gate)

main.dora.dir = "runs"
main.dora.exclude.append("workers")
"""
ARGPARSE = f"""{IMPORTS}{WORK}
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--gate")
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--log-dir", default="logs")
slurm = SlurmConfig(gpus=0, partition="main", mem_per_gpu=1, cpus_per_gpu=1, time=7)

@argparse_main(parser, dir="runs", exclude=["workers"], slurm=slurm)
def main():
    args = parser.parse_args()
    work(args.x, args.gate)
"""
CONFIG = """
defaults: [_self_, {model: small}]
x: 0
lr: 0.1
gate: null
workers: 1
continue_from: null
execute_only: null
slurm: {gpus: 0, partition: main, mem_per_gpu: 1, cpus_per_gpu: 1, time: 7}
"""
EXPLORER = """
import treetable as tt
from dora import Explorer

class Lab(Explorer):
    def get_grid_metrics(self):
        return [tt.leaf("seen"), tt.group("valid", [tt.leaf("loss", ".2f")])]

    def process_sheep(self, sheep, history):
        seen = f"x{sheep.xp.cfg.x}:{sheep.state()}:{sheep.is_done()}"
        return {"seen": seen, **self.process_history(history)}
"""


class DoraLab:
    """Each has a package name of its own, since tests import several into one process."""

    def __init__(self, sandbox, train):
        self.sandbox, self.package = sandbox, f"lab{next(_numbers)}"
        self.root, self.xps = sandbox.root, sandbox.root / "runs" / "xps"
        files = {
            "__init__.py": "",
            "train.py": train,
            "grids/__init__.py": "",
            "grids/_base.py": EXPLORER,
        }
        files |= {
            "conf/config.yaml": CONFIG,
            "conf/model/small.yaml": "width: 1",
            "conf/model/big.yaml": "width: 2",
        }
        for name, text in files.items():
            self.write(name, text)

    def write(self, name, text):
        return self.sandbox.write(f"{self.package}/{name}", text)

    def grid(self, name, *lines):
        body = "".join(f"    {line}\n" for line in lines)
        imports = "from ._base import Lab\nfrom ..train import main\n"
        self.write(f"grids/{name}.py", f"{imports}@Lab\ndef explorer(launcher):\n{body}")

    def forget(self):
        """So that the next command imports the package anew, as a new process would."""
        for name in [name for name in sys.modules if name.partition(".")[0] == self.package]:
            del sys.modules[name]

    def dora(self, *arguments):
        """Run Dora's own command, and return all that it printed."""
        fork = Fork(_run_dora, arguments, self.root, self.root.parent / "dora-output.txt")
        assert fork.wait() == 0
        return fork.output.read_text()


def as_new_command(lab, *arguments, status=0, **variables):
    """Run orch in a fork that passes for a new `orch` process, and return all that it printed."""
    variables = {"XDG_CACHE_HOME": str(lab.root.parent / "cache"), **variables}
    fork = Fork(_run_orch, arguments, lab.root, lab.root.parent / "orch-output.txt", variables)
    assert fork.wait() == status
    return fork.output.read_text()


def pass_for_a_new_command():
    from orchestrator.dora import memory, observer

    sys.dont_write_bytecode = True
    memory.is_command = lambda: True
    observer._ORCH = f"{REPOSITORY}/"  # The tests' helpers are no code of the project's.


def _run_orch(*arguments):
    pass_for_a_new_command()
    command(*arguments)


def _run_dora(*arguments):
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.getcwd())
    sys.argv = ["dora", *arguments]
    runpy.run_module("dora", run_name="__main__")


def open_lab(sandbox, train, monkeypatch):
    """The body of a fixture: a lab with this `train.py`, whose jobs are cancelled afterwards."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lab = DoraLab(sandbox, train)
    yield lab
    if lab.xps.is_dir():
        orchestrator.cancel(*[status.sig for status in orchestrator.status() if status.live])


def records(*arguments, status=0):
    """What a command prints with --json."""
    return json.loads(orch(*arguments[:1], "--json", *arguments[1:], status=status).stdout)


def made_by_dora(argv, job=None, result=None):
    """A folder as older releases of Dora left it, years ago."""
    main = find_project().dora_main
    xp = main.init_xp(main.get_xp(argv))
    xp.link.push_metrics({"valid": {"loss": 1}})
    (xp.folder / "submitit").mkdir(exist_ok=True)
    if job:
        (xp.folder / "job.pkl").write_bytes(pickle.dumps(({"_job_id": job}, [], [])))
        (xp.folder / "submitit" / f"{job}_0_log.out").write_text("old news")
    if result:
        (xp.folder / "submitit" / f"{job}_0_result.pkl").write_bytes(pickle.dumps(result))
    return xp


def keep_each(causes):
    """In a fork: run each piece of code as a grid's, and check what is said and kept."""
    pass_for_a_new_command()
    root = Path.cwd()
    for code, cause in causes.items():
        memory, answers, said = ProjectMemory(root, "lab.train", root / "lab"), {}, io.StringIO()
        with memory.watching():
            exec(compile(code, str(root / "grid.py"), "exec"), {"answers": answers})
        with redirect_stderr(said):
            memory.keep(code, answers)
        assert (cause or "") in said.getvalue(), (code, said.getvalue())
        recalled = ProjectMemory(root, "lab.train", root / "lab").recall(code)
        assert recalled == (None if cause else answers), code
