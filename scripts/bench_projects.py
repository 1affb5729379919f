"""The benchmarks' projects, on the tree of bench_tree.py, and copies of the XPs that they make."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import bench_tree

from orchestrator.experiment.attempt import stamp_of

PARKED = "parked"
"""A partition that is down, so that its jobs wait."""
EPOCHS = 100
SPEC = "attempts/1/attempt.json"
EXIT_RECORD = "attempts/1/ending.json"
RECORDS = ("xp.json", SPEC, EXIT_RECORD)
MIX = ["completed"] * 90 + ["failed"] * 4 + ["killed"] + ["pending"] * 5
"""Of every hundred XPs. A killed one left no exit record, and Slurm has forgotten its job."""

_BODY = f"""\
    from dora import get_xp

    if cfg.label == "fail":
        raise RuntimeError("The data is missing.")
    for epoch in range(1, {EPOCHS} + 1):
        metrics = {{"loss": 3 / epoch**0.5, "accuracy": 1 - 0.9 / epoch**0.3}}
        metrics["duration"] = 60 + 1 / epoch
        get_xp().link.push_metrics({{"train": metrics, "valid": metrics}})
"""
_DORA_TRAIN = f"""\
from dora import hydra_main

from . import resolvers


@hydra_main(config_name="config", config_path="../config", version_base="1.1")
def main(cfg):
{_BODY}"""
_RESOLVERS = "import bench_tree\n\nbench_tree.register_resolvers()\n"
_DORA_EXPLORER = """\
import dora
import treetable as tt


class Explorer(dora.Explorer):
    def get_grid_metrics(self):
        return [tt.group("valid", [tt.leaf("loss", ".3f")])]
"""
_OWN_TABLE = """
    def process_history(self, history):
        losses = [epoch["valid"]["loss"] for epoch in history]
        return {"valid": {"loss": min(losses, default=None)}}
"""
_OWN_FOLDER = """

import os

main.dora.dir = os.environ.get("LAB_RESULTS", "results")
"""
_GRID = """\
import bench_tree
{explorer}

@Explorer
def explorer(launcher):
    launcher.slurm_(gpus=1, cpus_per_gpu=1, mem_per_gpu=1, partition="{partition}")
    with launcher.job_array():
        for number in range({size}):
            launcher(bench_tree.overrides(number))
"""


def _write(root: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    bench_tree.write_tree(root / "config")
    shutil.copy(bench_tree.__file__, root)
    return root


def _grids(folder: str, explorer: str, sizes: list[int]) -> dict[str, str]:
    return {
        f"{folder}/of_{size}.py": _GRID.format(explorer=explorer, partition=PARKED, size=size)
        for size in sizes
    }


def dora_project(root: Path, sizes: list[int]) -> Path:
    """Write a project for Dora, with no word of orch. It has a grid `of_N` for each size."""
    files = {"lab/__init__.py": "", "lab/grids/__init__.py": "", "lab/train.py": _DORA_TRAIN}
    return _write(
        root, files | {"lab/resolvers.py": _RESOLVERS} | _grids("lab/grids", _DORA_EXPLORER, sizes)
    )


def repeated_project(root: Path, size: int) -> Path:
    """Write a Dora project whose XP folder and table only its own code can tell."""
    dora_project(root, [size])
    with open(root / "lab/train.py", "a") as train:
        train.write(_OWN_FOLDER)
    explorer = _DORA_EXPLORER + _OWN_TABLE
    (root / f"lab/grids/of_{size}.py").write_text(
        _GRID.format(explorer=explorer, partition=PARKED, size=size)
    )
    return root


def orch_project(root: Path, sizes: list[int]) -> Path:
    """Write the same project with `[tool.orch]`."""
    files = {
        "pyproject.toml": '[tool.orch]\nmain = "train:main"\nimports = ["resolvers"]\n',
        "train.py": f"def main(cfg):\n{_BODY}",
        "resolvers.py": _RESOLVERS,
    }
    return _write(root, files | _grids("grids", "from orchestrator import Explorer\n", sizes))


class Original:
    """An XP that a real job made. A copy has its own records, and hard links to the other files."""

    MAX_LINKS = 30_000

    def __init__(self, folder: Path, is_killed: bool = False) -> None:
        names = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*"))]
        self.folders = [name for name in names if (folder / name).is_dir()]
        self.linked = [name for name in names if name not in self.folders and name not in RECORDS]
        self.records = {
            name: json.loads((folder / name).read_text()) for name in RECORDS if name in names
        }
        self.source, self.links = str(folder), 0
        if is_killed:
            del self.records[EXIT_RECORD]
            self.records[SPEC] |= {"token": "0" * 12, "job_id": "999999"}
        elif EXIT_RECORD in self.records:
            # Slurm would be asked about a job that has just ended.
            self.records[EXIT_RECORD]["time"] -= 3600

    def copy(self, xps: Path, number: int) -> None:
        digest = hashlib.sha1(b"%d" % number).hexdigest()
        while os.path.exists(folder := f"{xps}/{digest[:8]}"):
            digest = hashlib.sha1(digest.encode()).hexdigest()
        for name in ("", *self.folders):
            os.mkdir(f"{folder}/{name}")
        overrides = {"overrides": [f"seed={number}"], "created": time.time()}
        changes = {
            "xp.json": {"digest": digest, "delta": [["seed", number]]} | overrides,
            SPEC: overrides,
        }
        for name, record in self.records.items():
            with open(f"{folder}/{name}", "w") as file:
                file.write(json.dumps(record | changes.get(name, {})) + "\n")
            if name == SPEC and self.records.get(EXIT_RECORD, {}).get("spec"):
                changes[EXIT_RECORD] = {"spec": stamp_of(Path(folder, name).parent)}
        self.links += 1
        starts_anew = self.links % self.MAX_LINKS == 0  # A file can have only so many.
        duplicate = shutil.copyfile if starts_anew else os.link
        for name in self.linked:
            duplicate(f"{self.source}/{name}", f"{folder}/{name}")
        self.source = folder if starts_anew else self.source


def fill(xps: Path, originals: dict[str, Original], size: int) -> None:
    """Add copies until there are `size` XPs."""
    for number in range(len(os.listdir(xps)), size):
        originals[MIX[number % len(MIX)]].copy(xps, number)
