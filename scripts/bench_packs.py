"""Time many one-second XPs in one pack, beside one job each and beside HyperQueue.

Each XP sleeps, so all the CPU time is overhead. It is that of every process that takes part,
Slurm's daemons included. The script starts a Slurm cluster of its own, which needs root.
HyperQueue listens on all interfaces, so it runs in a network namespace that has only loopback.
"""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
from clusters import Cluster

ORCH = [sys.executable, "-P", "-m", "orchestrator"]
PR_SET_CHILD_SUBREAPER = 36
KINDS = ("packed", "one-each", "hyperqueue")

WORK = """\
import time
{imports}

def main(cfg):
    time.sleep(1)
"""
GRID = """\
from orchestrator import Explorer

@Explorer
def explorer(launcher):
    launcher.slurm_(**{slurm})
    for x in range({xps}):
        launcher(x=x)
"""
HYPERQUEUE = """\
import os, sys
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

with LocalCluster(os.path.abspath("server"), WorkerConfig(cores={at_once})) as cluster:
    client, job = cluster.client(), Job()
    for x in range({xps}):
        job.program([sys.executable, "-c", f"import work; work.main({{x}})"])
    client.wait_for_jobs([client.submit(job)])
"""


def cpu_seconds() -> float:
    """The CPU time of all the processes that this one has started, living or not."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:  # Orphans count once they are waited for.
            pass
    seconds = sum(os.times()[2:4])
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


@contextmanager
def measuring(name: str, xps: int) -> Iterator[None]:
    began, cpu = time.monotonic(), cpu_seconds()
    yield
    wall, cpu = time.monotonic() - began, cpu_seconds() - cpu
    print(f"{name:<20}{xps:>6}{wall:>10.1f}{wall / xps:>14.3f}{cpu / xps:>13.3f}", flush=True)


def write_project(root: Path, options: argparse.Namespace) -> None:
    (root / "config").mkdir(parents=True)
    (root / "grids").mkdir()
    (root / "pyproject.toml").write_text('[tool.orch]\nmain = "work:main"\n')
    (root / "config/config.yaml").write_text("x: 0\nslurm: {gpus: 0}\n")
    imports = "\n".join(f"import {module}" for module in options.imports)
    (root / "work.py").write_text(WORK.format(imports=imports))


def run_orch(root: Path, xps: int, slurm: dict[str, int], environment: dict[str, str]) -> None:
    """Launch the grid, and wait until Slurm has no job left. The launcher's time counts too."""
    (root / "grids/g.py").write_text(GRID.format(xps=xps, slurm=slurm))
    options = {"cwd": root, "env": environment, "check": True, "capture_output": True}
    with measuring(root.name, xps):
        subprocess.run([*ORCH, "grid", "g", "--no-monitoring"], **options)
        while subprocess.run(["squeue", "--noheader"], **options).stdout:
            time.sleep(0.5)
            cpu_seconds()
    summary = subprocess.run([*ORCH, "status"], text=True, **options).stdout.splitlines()[-1]
    assert summary == f"{xps:,} completed", summary


def run_hyperqueue(root: Path, xps: int, at_once: int, environment: dict[str, str]) -> None:
    program = HYPERQUEUE.format(xps=xps, at_once=at_once)
    on_loopback = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with measuring(root.name, xps):
        command = [*on_loopback, sys.executable, "-c", program]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xps", type=int, default=1000)
    parser.add_argument("--one-each", type=int, help="fewer XPs for one job each")
    parser.add_argument("--at-once", type=int, default=32, help="the cluster has 32 cores")
    parser.add_argument("--imports", nargs="*", default=[], help="libraries that each XP imports")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("This needs root, to start a cluster and a network namespace.")
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Daemons stay this process's descendants.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the cluster goes too.
    print(f"{'':<20}{'XPs':>6}{'wall, s':>10}{'wall each, s':>14}{'CPU each, s':>13}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orch-bench-")))
        environment = {name: os.environ[name] for name in ("PATH", "HOME")}
        for kind in options.only:
            write_project(folder / kind, options)
        if "hyperqueue" in options.only and find_spec("hyperqueue"):
            run_hyperqueue(folder / "hyperqueue", options.xps, options.at_once, environment)
        elif "hyperqueue" in options.only:
            print("HyperQueue is left out. To add it: pip install hyperqueue")
        cluster = Cluster("--no-accounting")
        stack.callback(cluster.close)
        environment["SLURM_CONF"] = str(cluster.conf)
        if "packed" in options.only:
            slurm = {"xps_per_job": options.xps, "xps_at_once": options.at_once}
            run_orch(folder / "packed", options.xps, slurm, environment)
        if "one-each" in options.only:
            slurm = {"array_parallelism": options.at_once}
            run_orch(folder / "one-each", options.one_each or options.xps, slurm, environment)


if __name__ == "__main__":
    main()
