"""orch beside Dora, as whole commands: expanding and submitting a grid, starting up, and the status of many XPs.

It starts a Slurm cluster of its own with scripts/slurm-sandbox, which needs root, and never uses another. Without
one, the sections that submit jobs are left out. File-system calls are counted if strace is installed.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from bench_commands import DORA, ORCH, Run, Shell, bytes_under, in_turns
from bench_projects import EPOCHS, PARKED, Original, dora_project, fill, orch_project

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))
from clusters import Cluster

FEW = 4
"""A grid with one XP for each choice of groups. Its time is a command's fixed cost."""
TRACED = 100
WARM_UPS = 2
LOOP = """\
import json, os
for sig in os.listdir("outputs/xps"):
    with open(f"outputs/xps/{sig}/xp.json") as file:
        json.load(file)
"""

Line = tuple[str, str, str, str, str, str]
TITLES: Line = ("Work", "Peer", "orch", "Result", "Target", "Met")


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g} ms"
        if seconds < 0.1
        else f"{seconds:,.{2 if seconds < 100 else 0}f} s"
    )


def faster(work: str, dora: float, orch: float, target: int) -> Line:
    if orch <= 0:
        return work, duration(dora), "lost in the noise", "", f"{target} times faster", ""
    result, met = f"{dora / orch:,.1f} times faster", "yes" if dora / orch >= target else "NO"
    return work, duration(dora), duration(orch), result, f"{target} times faster", met


def bounded(
    work: str, value: float, most: float, unit: str, peer: str = "", orch: str = ""
) -> Line:
    result = f"{round(value, 1):g} {unit}"
    return work, peer, orch, result, f"at most {most:g} {unit}", "yes" if value <= most else "NO"


def noted(work: str, value: object, peer: object = "") -> Line:
    return work, str(peer), str(value or "needs strace"), "", "", ""


class Bench:
    def __init__(self, folder: Path, shell: Shell, options: argparse.Namespace) -> None:
        self.folder, self.shell, self.options = folder, shell, options
        sizes = [FEW, TRACED, options.dora_xps, options.xps]
        self.dora, self.native = (
            dora_project(folder / "dora", sizes),
            orch_project(folder / "native", sizes),
        )
        self.projects = {"Dora project": self.dora, "[tool.orch] project": self.native}
        for (
            project
        ) in self.projects.values():  # Python compiles its modules, and the disk's cache fills.
            if project is self.native or not options.native_only:
                self.grid(ORCH, project, FEW, "--dry_run")
        if options.native_only:
            del self.projects["Dora project"]
        shell.run(self.dora, DORA, "--help")

    def grid(self, tool: str, project: Path, size: int, *flags: str) -> Run:
        """On an empty XP folder, so with nothing that an earlier command could have kept.

        That also spares Dora its look for orphaned jobs, where `os.getlogin()` fails without a terminal.
        """
        self.empty(project)
        return self.shell.run(project, tool, "grid", f"of_{size}", "--no_monitoring", *flags)

    def empty(self, project: Path) -> None:
        """Deleting waits until the end: for a while after it, ext4 is slow to make new files."""
        with suppress(FileNotFoundError):
            (project / "outputs").rename(tempfile.mkdtemp(dir=self.folder))

    def scaled_dora(self, *flags: str) -> tuple[float, float, Run]:
        """Its cost for each added XP, its time for the whole grid with the fixed cost counted once, and the run."""
        few, many = (
            self.grid(DORA, self.dora, size, *flags) for size in (FEW, self.options.dora_xps)
        )
        each = (many.seconds - few.seconds) / (self.options.dora_xps - FEW)
        return each, many.seconds + each * (self.options.xps - self.options.dora_xps), many

    def dry_run(self) -> Iterator[Line]:
        size = self.options.xps
        dora_each, dora_whole, _ = self.scaled_dora("--dry_run")
        for title, project in self.projects.items():
            runs = [partial(self.grid, ORCH, project, one, "--dry_run") for one in (FEW, size)]
            few, many = in_turns(self.options.rounds, *runs)
            yield faster(
                f"Dry run, each added XP, {title}",
                dora_each,
                (many.seconds - few.seconds) / (size - FEW),
                200,
            )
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
        _, dora_whole, _ = self.scaled_dora()
        dora_space = bytes_under(self.dora / "outputs")[1] / self.options.dora_xps / 1000
        for title, project in self.projects.items():
            [run] = in_turns(self.options.rounds, partial(self.submitted, project))
            yield faster(f"Submitting {size:,} XPs, {title}", dora_whole, run.seconds, 30)
            yield bounded(
                f"Submitting, sbatch calls, {title}",
                run.slurm_calls["sbatch"],
                -(-size // 1001),
                "call",
            )
            files, space = (total / size / 1000 for total in bytes_under(project / "outputs"))
            yield bounded(
                f"Submitting, disk an XP, {title}",
                space,
                50,
                "KB",
                f"{dora_space:.0f} KB",
                f"{files:.0f} KB in files",
            )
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
            yield faster(
                name,
                runs["dora --help" if "help" in name else "dora info"].seconds,
                runs[name].seconds,
                10,
            )

    def originals(self) -> dict[str, Original]:
        """Real jobs on the cluster: one that completes, one that raises and one that waits."""

        def launch(label: str, *flags: str, status: int = 0) -> Path:
            self.shell.run(self.native, ORCH, "launch", f"label={label}", *flags, status=status)
            found = self.shell.run(self.native, ORCH, "info", f"label={label}", "--json").output
            return Path(json.loads(found)["folder"])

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
        size, xps, originals = (
            self.options.status_xps,
            self.native / "outputs" / "xps",
            self.originals(),
        )
        run = partial(self.shell.run, self.native)
        status, loop = partial(run, ORCH, "status"), partial(run, sys.executable, "-c", LOOP)
        fill(xps, originals, size)
        os.sync()  # Or the commands would compete with the writing of those copies.
        base, small = in_turns(self.options.rounds + 2, loop, status)
        if f"{size * 9 // 10 - 2:,} completed" not in small.output:
            raise SystemExit(f"The states are not those of the copies:\n{small.output}")
        work = f"Status of {size:,} XPs"
        yield bounded(
            work,
            small.seconds / base.seconds,
            5,
            "times",
            duration(base.seconds),
            duration(small.seconds),
        )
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
            in_turns(
                WARM_UPS, status
            )  # Making so many takes minutes, and a system may drop the first from its cache.
            [large], work = in_turns(self.options.rounds, status), f"Status of {10 * size:,} XPs"
            times = duration(small.seconds), duration(large.seconds)
            yield bounded(
                f"{work}, against {size:,}", large.seconds / small.seconds, 12, "times", *times
            )
            memories = (f"{one.megabytes:.0f} MB" for one in (small, large))
            yield bounded(
                f"{work}, memory", large.megabytes / small.megabytes, 12, "times", *memories
            )
        self.cancel_all()


SECTIONS = ("dry-run", "submit", "start", "status", "scale")
NEED_SLURM = {"submit", "status", "scale"}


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
    options.sections = {*options.sections, *["status"] * ("scale" in options.sections)}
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
    options, started, lines = parse_options(), time.monotonic(), [TITLES]
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(143)
    )  # So that the cluster and the folder go too.
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="orch-bench-"))
        ).resolve()
        slurm_conf = start_cluster(stack) if options.sections != {"start"} else None
        bench = Bench(folder, Shell(folder, slurm_conf, options.cpu_time), options)
        for section in (name for name in SECTIONS[:-1] if name in options.sections):
            is_possible = slurm_conf or section not in NEED_SLURM
            print(
                f"[{time.monotonic() - started:3.0f} s] {section}{'' if is_possible else ': left out'}",
                file=sys.stderr,
            )
            for line in getattr(bench, section.replace("-", "_"))() if is_possible else ():
                print("   ", " | ".join(filter(None, line)), file=sys.stderr)
                lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in (TITLES, ["-" * width for width in widths], *lines[1:]):
        print(
            "|",
            " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)),
            "|",
        )
    print(
        f"\nThe peer is Dora, or for a status a loop that reads a small JSON file an XP. Dora's grids were timed "
        f"on {FEW} and {options.dora_xps} XPs and scaled to {options.xps:,}, with the fixed cost counted once. "
        f"Times are {'CPU' if options.cpu_time else 'elapsed'} times. This took {time.monotonic() - started:.0f} s."
    )


if __name__ == "__main__":
    main()
