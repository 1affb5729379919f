"""Time what the check for stale results adds to `orch status` and to a dry run, on finished XPs.

The peer is the same command with that check taken out.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import bench_tree
from bench_commands import ORCH, Shell, in_turns
from bench_projects import orch_project

from orchestrator.experiment.attempt import stamp_of

TARGET = 1.2
WITH_CHECK = "from orchestrator.cli import main; main()"
WITHOUT_CHECK = f"""\
from orchestrator.states.staleness import checker
checker.StalenessChecker.check = lambda *_: checker.CURRENT
{WITH_CHECK}"""
MODULES = 40
DATA_FILES = 200


def with_inputs(root: Path) -> None:
    """Give the project modules that its `main` imports, and a folder of data."""
    (root / "corpus").mkdir()
    for number in range(DATA_FILES):
        (root / "corpus" / f"{number}.bin").write_bytes(os.urandom(100_000))
    for number in range(MODULES):
        (root / f"module{number}.py").write_text(
            "".join(f"def f{line}(x):\n    return x + {line}\n" for line in range(100))
        )
    append(root / "train.py", "".join(f"import module{number}\n" for number in range(MODULES)))
    append(root / "config/config.yaml", "datasource: {train: corpus}\n")
    append(root / ".gitignore", "/corpus/\n")


def append(path: Path, text: str) -> None:
    with open(path, "a") as file:
        file.write(text)


def finish_all(shell: Shell, root: Path, size: int) -> None:
    """Run one XP for each choice of groups, and copy its results to the others."""
    kinds = len(bench_tree.CHOICES)
    for number in range(kinds):
        shell.run(root, ORCH, "run", *bench_tree.overrides(number))
    shell.run(root, ORCH, "grid", f"of_{size}", "--dry-run", "--init")
    identities = {
        path.parent: json.loads(path.read_text()) for path in root.glob("outputs/xps/*/xp.json")
    }
    by_seed = {
        dict(record["delta"]).get("seed", 0): folder for folder, record in identities.items()
    }
    for seed in range(kinds, size):
        source, folder = by_seed[seed % kinds], by_seed[seed]
        (folder / "attempts/1").mkdir()
        for name in (
            "history.json",
            "inputs.json",
            "attempts/1/pulse.json",
            "attempts/1/ending.json",
        ):
            (folder / name).write_bytes((source / name).read_bytes())
        spec = json.loads((source / "attempts/1/attempt.json").read_text())
        spec["overrides"] = identities[folder]["overrides"]
        (folder / "attempts/1/attempt.json").write_text(json.dumps(spec))
    # An XP that has just ended would be read in full.
    for path in root.glob("outputs/xps/*/attempts/1/ending.json"):
        exit_record = json.loads(path.read_text())
        exit_record |= {"time": exit_record["time"] - 3600, "spec": stamp_of(path.parent)}
        path.write_text(json.dumps(exit_record))
    os.sync()


def compare(
    shell: Shell, root: Path, command: list[str], results: str, options: argparse.Namespace
) -> None:
    """Print a row for a command, on XPs whose `results` are all "current" or all "stale"."""
    run = partial(shell.run, root, sys.executable, "-c")
    runs = [partial(run, code, *command) for code in (WITHOUT_CHECK, WITH_CHECK)]
    without, checked = in_turns(options.rounds, *runs)
    summary = f"{options.xps:,} completed"
    if results == "stale":
        summary += f"; {options.xps:,} stale"
    if f"{summary}\n" not in checked.output or "stale" in without.output:
        raise SystemExit(f"The results are not all {results}:\n{checked.output}")
    ratio = checked.seconds / without.seconds
    times = f"{without.seconds:.2f} s | {checked.seconds:.2f} s"
    met = "yes" if ratio <= TARGET else "NO"
    print(f"| {command[0]} | {results} | {times} | {ratio:.2f} | {met} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--cpu-time", action="store_true", help="In place of elapsed time, for a busy machine."
    )
    parser.add_argument("--only", choices=["status", "grid"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as name:
        folder = Path(name).resolve()
        shell = Shell(folder, None, options.cpu_time)
        root = orch_project(folder / "project", [options.xps])
        shell.environment["XDG_CACHE_HOME"] = str(folder / "cache")
        with_inputs(root)
        finish_all(shell, root, options.xps)
        print(
            "| Command | Results | Without the check | With it | Ratio | Met "
            "|\n|---|---|---|---|---|---|"
        )
        for results in ("current", "stale"):
            if results == "stale":
                append(root / "module0.py", "CHANGED = True\n")
                append(root / "config/config.yaml", "added: 1\n")
            for command in (["status"], ["grid", f"of_{options.xps}", "--dry-run"]):
                if options.only in (None, command[0]):
                    compare(shell, root, command, results, options)


if __name__ == "__main__":
    main()
