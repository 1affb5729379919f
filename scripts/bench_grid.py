"""Time orch against Dora, as whole commands: a grid's dry run and submission, start-up and status.

It starts a Slurm cluster of its own with scripts/slurm-sandbox, which needs root, and never uses
another. Without one, the sections that submit jobs are left out. File-system calls are counted if
strace is installed.
"""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from bench_commands import DORA, ORCH, Run, Shell, bytes_under, in_turns
from bench_projects import (
    EPOCHS,
    PARKED,
    Original,
    dora_project,
    fill,
    orch_project,
    repeated_project,
)

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))
from clusters import Cluster

FEW = 4
"""A grid with one XP for each choice of groups. Its time is a command's fixed cost."""
REPEATED = (FEW, 20)
TRACED = 100
WARM_UPS = 2
MAX_ARRAY_SIZE = 1001
LOOP = """\
import json, os
for sig in os.listdir("outputs/xps"):
    with open(f"outputs/xps/{sig}/xp.json") as file:
        json.load(file)
"""

Line = tuple[str, str, str, str, str, str]
TITLES: Line = ("Work", "Peer", "orch", "Result", "Target", "Met")


def duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:,.0f} s"


def faster(work: str, dora: float, orch: float, target: int) -> Line:
    """Return the line for a time that should be `target` times below Dora's."""
    if orch <= 0:
        return work, duration(dora), "lost in the noise", "", f"{target} times faster", ""
    result, met = f"{dora / orch:,.1f} times faster", "yes" if dora / orch >= target else "NO"
    return work, duration(dora), duration(orch), result, f"{target} times faster", met


def bounded(
    work: str, value: float, most: float, unit: str, peer: str = "", orch: str = ""
) -> Line:
    """Return the line for a value that should be at most `most`."""
    result = f"{round(value, 1):g} {unit}"
    return work, peer, orch, result, f"at most {most:g} {unit}", "yes" if value <= most else "NO"


def noted(work: str, value: object, peer: object = "") -> Line:
    """Return the line for a figure that has no target."""
    return work, str(peer), str(value or "needs strace"), "", "", ""


class Bench:
    """Two projects on the same config tree. Each section is a method that yields its lines."""

    def __init__(self, folder: Path, shell: Shell, options: argparse.Namespace) -> None:
        self.folder = folder
        self.shell = shell
        self.options = options
        sizes = [FEW, TRACED, options.dora_xps, options.xps]
        self.dora = dora_project(folder / "dora", sizes)
        self.native = orch_project(folder / "native", sizes)
        self.projects = {"Dora project": self.dora, "[tool.orch] project": self.native}
        if options.native_only:
            del self.projects["Dora project"]
        # Python compiles its modules, and the disk's cache fills.
        for project in self.projects.values():
            self.grid(ORCH, project, FEW, "--dry_run")
        shell.run(self.dora, DORA, "--help")

    def grid(self, tool: str, project: Path, size: int, *flags: str) -> Run:
        """Run a grid on an empty XP folder, so with nothing that an earlier command kept.

        That also spares Dora its look for orphaned jobs, which fails without a terminal.
        """
        self.empty(project)
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return self.shell.run(project, tool, "grid", f"of_{size}", "--no_monitoring", *flags)

    def empty(self, project: Path) -> None:
        """Move the XPs away. Deleting waits until the end, since it makes ext4 slow for a while."""
        with suppress(FileNotFoundError):
            (project / "outputs").rename(tempfile.mkdtemp(dir=self.folder))

    def scaled_dora(self, *flags: str) -> tuple[float, float]:
        """Return Dora's time for each added XP, and its time scaled to the whole grid."""
        few, many = (
            self.grid(DORA, self.dora, size, *flags) for size in (FEW, self.options.dora_xps)
        )
        per_xp = (many.seconds - few.seconds) / (self.options.dora_xps - FEW)
        return per_xp, many.seconds + per_xp * (self.options.xps - self.options.dora_xps)

    def dry_run(self) -> Iterator[Line]:
        size = self.options.xps
        dora_each, dora_whole = self.scaled_dora("--dry_run")
        for title, project in self.projects.items():
            runs = [partial(self.grid, ORCH, project, xps, "--dry_run") for xps in (FEW, size)]
            few, many = in_turns(self.options.rounds, *runs)
            per_xp = (many.seconds - few.seconds) / (size - FEW)
            yield faster(f"Dry run, each added XP, {title}", dora_each, per_xp, 200)
            target = 50 if project is self.dora else 150
            yield faster(f"Dry run of {size:,} XPs, {title}", dora_whole, many.seconds, target)
        calls = self.shell.file_calls(
            self.native, TRACED, ORCH, "grid", f"of_{TRACED}", "--dry-run"
        )
        yield noted("Dry run, file-system calls an XP", calls)

    def submitted(self, project: Path) -> Run:
        self.cancel_all()
        run = self.grid(ORCH, project, self.options.xps)
        queued = self.shell.run(project, "sh", "-c", "squeue --noheader --array | wc -l").output
        if int(queued) != self.options.xps:
            raise SystemExit(f"Slurm has {int(queued)} jobs, not {self.options.xps}:\n{run.output}")
        return run

    def submit(self) -> Iterator[Line]:
        size = self.options.xps
        _, dora_whole = self.scaled_dora()
        dora_space = bytes_under(self.dora / "outputs")[1] / self.options.dora_xps / 1000
        for title, project in self.projects.items():
            [run] = in_turns(self.options.rounds, partial(self.submitted, project))
            yield faster(f"Submitting {size:,} XPs, {title}", dora_whole, run.seconds, 30)
            arrays = math.ceil(size / MAX_ARRAY_SIZE)
            sbatch_calls = run.slurm_calls["sbatch"]
            yield bounded(f"Submitting, sbatch calls, {title}", sbatch_calls, arrays, "call")
            files, space = (total / size / 1000 for total in bytes_under(project / "outputs"))
            sizes = f"{dora_space:.0f} KB", f"{files:.0f} KB in files"
            yield bounded(f"Submitting, disk an XP, {title}", space, 50, "KB", *sizes)
        self.empty(self.native)
        calls = self.shell.file_calls(
            self.native, TRACED, ORCH, "grid", f"of_{TRACED}", "--no-monitoring"
        )
        yield noted("Submitting, file-system calls an XP", calls)
        self.cancel_all()

    def cancel_all(self) -> None:
        self.shell.run(self.folder, "scancel", f"--partition={PARKED}")

    def start(self) -> Iterator[Line]:
        run, sigs = self.shell.run, {}
        for project in dict.fromkeys([self.dora, *self.projects.values()]):
            self.empty(project)
            for seed in range(1, 3):
                run(project, DORA if project is self.dora else ORCH, "run", f"seed={seed}")
            sigs[project] = min(os.listdir(project / "outputs" / "xps"))
        commands = {
            "dora --help": partial(run, self.dora, DORA, "--help"),
            "dora info": partial(run, self.dora, DORA, "info", "-f", sigs[self.dora]),
            "orch --help": partial(run, self.native, ORCH, "--help"),
        }
        for title, project in self.projects.items():
            commands[f"orch status, {title}"] = partial(run, project, ORCH, "status")
            commands[f"orch info, {title}"] = partial(run, project, ORCH, "info", sigs[project])
        runs = dict(
            zip(commands, in_turns(self.options.rounds + 2, *commands.values()), strict=True)
        )
        for name in list(runs)[2:]:
            peer = runs["dora --help" if "help" in name else "dora info"]
            yield faster(name, peer.seconds, runs[name].seconds, 10)

    def repeat(self) -> Iterator[Line]:
        """Time commands that have been run before, on an unchanged project with waiting jobs."""
        for size in REPEATED:
            # A project for each tool, so that each meets its own jobs.
            projects = {
                tool: repeated_project(self.folder / f"{Path(tool).name}-{size}", size)
                for tool in (DORA, ORCH)
            }
            doras, orchs = (partial(self.shell.run, root, tool) for tool, root in projects.items())
            grid = ("grid", f"of_{size}", "--no_monitoring")
            for title, flags in (("Repeated dry run", ["--dry_run"]), ("Repeated grid", [])):
                runs = [partial(run, *grid, *flags) for run in (doras, orchs)]
                if not flags:
                    runs[0]()
                runs[1]()
                dora, orch = in_turns(self.options.rounds, *runs)
                yield faster(f"{title} of {size} XPs", dora.seconds, orch.seconds, 10)
            if size == REPEATED[0]:
                yield from self.reading(doras, orchs, projects[ORCH], f"of_{size}")
            # Later rounds would find nothing to cancel.
            dora, orch = (run(*grid, "--cancel") for run in (doras, orchs))
            yield faster(f"grid --cancel of {size} XPs", dora.seconds, orch.seconds, 10)

    def reading(
        self, doras: Callable[..., Run], orchs: Callable[..., Run], root: Path, grid: str
    ) -> Iterator[Line]:
        """Time the commands that only read or cancel, against Dora's quickest: `dora info`."""
        sigs = set(os.listdir(root / "results" / "xps"))
        orchs("run", "seed=100")
        waiting, [done] = min(sigs), set(os.listdir(root / "results" / "xps")) - sigs
        commands = [("status",), ("status", grid), ("ls", grid), ("info", waiting)]
        commands += [("logs", done), ("plot", done), ("diff", done, waiting), ("cancel", done)]
        runs = [partial(orchs, *command) for command in commands]
        dora, *timed = in_turns(self.options.rounds, partial(doras, "info", "-f", waiting), *runs)
        for (name, *arguments), run in zip(commands, timed, strict=True):
            words = f"orch {name} GRID" if arguments == [grid] else f"orch {name}"
            yield faster(f"{words}, with dora.dir set in code", dora.seconds, run.seconds, 10)

    def originals(self) -> dict[str, Original]:
        """Run real jobs on the cluster: one that completes, one that raises and one that waits."""

        def launch(label: str, *flags: str, status: int = 0) -> Path:
            self.shell.run(self.native, ORCH, "launch", f"label={label}", *flags, status=status)
            record = self.shell.run(self.native, ORCH, "info", f"label={label}", "--json").output
            return Path(json.loads(record)["folder"])

        self.empty(self.native)
        completed, failed = launch("complete"), launch("fail", status=1)
        if len(json.loads((completed / "history.json").read_text())) != EPOCHS:
            raise SystemExit(f"{completed} doesn't have {EPOCHS} epochs.")
        return {
            "completed": Original(completed),
            "failed": Original(failed),
            "killed": Original(completed, is_killed=True),
            "pending": Original(launch("wait", "--no-tail", f"--partition={PARKED}")),
        }

    def status(self) -> Iterator[Line]:
        size = self.options.status_xps
        xps = self.native / "outputs" / "xps"
        originals = self.originals()
        run = partial(self.shell.run, self.native)
        status, loop = partial(run, ORCH, "status"), partial(run, sys.executable, "-c", LOOP)
        fill(xps, originals, size)
        os.sync()  # Or the commands would compete with the writing of those copies.
        base, small = in_turns(self.options.rounds + 2, loop, status)
        if f"{size * 9 // 10 - 2:,} completed" not in small.output:
            raise SystemExit(f"The states are not those of the copies:\n{small.output}")
        work = f"Status of {size:,} XPs"
        times = duration(base.seconds), duration(small.seconds)
        yield bounded(work, small.seconds / base.seconds, 5, "times", *times)
        yield bounded(f"{work}, memory", small.megabytes, 300, "MB")
        yield bounded(f"{work}, scheduler calls", small.slurm_calls.total(), 2, "calls")
        traced = partial(self.shell.file_calls, self.native, size)
        yield noted(
            f"{work}, file-system calls an XP",
            traced(ORCH, "status"),
            traced(sys.executable, "-c", LOOP) or "",
        )
        for flag in ("--all", "--json"):
            whole = run(ORCH, "status", flag)
            yield bounded(
                f"{work}, {flag}", whole.megabytes, 300, "MB", orch=duration(whole.seconds)
            )
        if "scale" in self.options.sections:
            fill(xps, originals, 10 * size)
            os.sync()
            # Making so many takes minutes, and a system may drop the first from its cache.
            in_turns(WARM_UPS, status)
            [large] = in_turns(self.options.rounds, status)
            work = f"Status of {10 * size:,} XPs"
            times = duration(small.seconds), duration(large.seconds)
            yield bounded(
                f"{work}, against {size:,}", large.seconds / small.seconds, 12, "times", *times
            )
            memories = (f"{result.megabytes:.0f} MB" for result in (small, large))
            yield bounded(
                f"{work}, memory", large.megabytes / small.megabytes, 12, "times", *memories
            )
        self.cancel_all()


SECTIONS = ("dry-run", "submit", "repeat", "start", "status", "scale")
NEED_SLURM = {"submit", "repeat", "status", "scale"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        dest="sections",
        nargs="+",
        choices=SECTIONS,
        default=SECTIONS,
        help="scale includes status.",
    )
    add("--xps", type=int, default=1000, help="The size of the grid.")
    add(
        "--dora-xps",
        type=int,
        default=100,
        help="The size on which Dora is timed, to be scaled to --xps.",
    )
    add(
        "--status-xps",
        type=int,
        default=10_000,
        help="A multiple of 100. The section scale has ten times as many.",
    )
    add(
        "--rounds",
        type=int,
        default=3,
        help="Of orch's grids, to take the median. Short commands get two more.",
    )
    add("--native-only", action="store_true", help="Run orch on the [tool.orch] project only.")
    add(
        "--cpu-time",
        action="store_true",
        help="Measure CPU time in place of elapsed time, for a busy machine.",
    )
    options = parser.parse_args()
    if min(options.xps, options.dora_xps) <= FEW or options.rounds < 1:
        parser.error(f"--xps and --dora-xps must be above {FEW}, and --rounds at least 1")
    if options.status_xps < 100 or options.status_xps % 100:
        parser.error("--status-xps must be a multiple of 100")
    options.sections = set(options.sections)
    if "scale" in options.sections:
        options.sections.add("status")
    return options


def start_cluster(stack: ExitStack) -> Path | None:
    if os.geteuid() or not shutil.which("slurmctld"):
        print(
            "No cluster can be started: that takes root, and `scripts/slurm-sandbox up` once.",
            file=sys.stderr,
        )
        return None
    cluster = Cluster(f"PartitionName={PARKED} Nodes=ALL State=DOWN")
    stack.callback(cluster.close)
    return cluster.conf


def main() -> None:
    options = parse_options()
    started = time.monotonic()
    lines = [TITLES]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the cluster goes too.
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="orch-bench-"))
        ).resolve()
        slurm_conf = start_cluster(stack) if options.sections != {"start"} else None
        bench = Bench(folder, Shell(folder, slurm_conf, options.cpu_time), options)
        for section in (name for name in SECTIONS[:-1] if name in options.sections):
            is_possible = slurm_conf or section not in NEED_SLURM
            title = section if is_possible else f"{section}: left out"
            print(f"[{time.monotonic() - started:3.0f} s] {title}", file=sys.stderr)
            for line in getattr(bench, section.replace("-", "_"))() if is_possible else ():
                print("   ", " | ".join(filter(None, line)), file=sys.stderr)
                lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in (TITLES, ["-" * width for width in widths], *lines[1:]):
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        print("|", " | ".join(cells), "|")
    print(
        "\nThe peer is Dora, or for a status a loop that reads a small JSON file an XP. Dora's "
        f"grids were timed on {FEW} and {options.dora_xps} XPs and scaled to {options.xps:,}, with "
        f"the fixed cost counted once. Times are {'CPU' if options.cpu_time else 'elapsed'} times. "
        f"This took {time.monotonic() - started:.0f} s."
    )


if __name__ == "__main__":
    main()
