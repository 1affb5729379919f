"""A project of XPs that do as `does` says, and grids of them in packs."""

import json

from support import wait_for

import orchestrator

MAIN = """
import ctypes, json, os, resource, signal, time
from pathlib import Path

import orchestrator
from orchestrator.worker.context import current_run


def main(cfg):
    folder, rank = current_run().xp.folder, os.environ["RANK"]
    print(f"this is x={cfg.x}")
    seen = {"pid": os.getpid(), "slot": os.getppid(), **os.environ}
    with open(folder / f"starts{rank}.jsonl", "a") as file:
        print(json.dumps(seen), file=file)
    is_first_start = current_run().attempt.number == 1
    if cfg.does == "raise":
        raise ValueError("asked to")
    if cfg.does == "crash" and rank == str(int(os.environ["WORLD_SIZE"]) - 1):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if cfg.does == "kill its group" or (cfg.does == "die once" and is_first_start):
        os.killpg(0, signal.SIGKILL)
    if cfg.does == "vanish":
        os._exit(0)
    while cfg.does in ("wait", "crash") or (cfg.does == "wait once" and is_first_start):
        if Path(f"go-{cfg.x}").exists():
            break
        time.sleep(0.05)
    return {"y": cfg.x}
"""


def write_project(sandbox):
    sandbox.write("packed_main.py", MAIN)
    sandbox.write("pyproject.toml", '[tool.orch]\nmain = "packed_main:main"\n')
    sandbox.write("config/config.yaml", "x: 0\ndoes: null\nslurm: {gpus: 0}\n")
    sandbox.write(".gitignore", "go-*\n")
    return sandbox


def submit(sandbox, doings, options=None, **slurm):
    """Launch the grid `g`, with an XP for each of `doings`, and return their statuses."""
    lines = [f"launcher.slurm_(**{slurm!r})"]
    lines += [f"launcher(x={x}, does={does!r})" for x, does in enumerate(doings)]
    sandbox.grid("g", "\n".join(lines))
    orchestrator.run_grid("g", monitor=False, **options or {})
    return sandbox.statuses("g")


def starts(status, rank=0):
    """What each start of an XP has seen: its variables, its `pid` and that of its `slot`."""
    path = status.folder / f"starts{rank}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))


def await_states(sandbox, *states):
    def reached():
        statuses = sandbox.statuses("g")
        have_settled = all(
            status.live == (status.state in ("pending", "running")) for status in statuses
        )
        return have_settled and tuple(status.state for status in statuses) == states and statuses

    return wait_for(reached)
