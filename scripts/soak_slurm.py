"""Make seeded faults on a Slurm cluster, and check that no XP runs twice, is lost or ends untruly.

python scripts/soak_slurm.py [--faults 1000] [--seed 0]

It starts its own cluster with scripts/slurm-sandbox, which needs root, and never uses another.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from soak_oracle import RETRIED_UNASKED, Hit, Job, Oracle, x_of

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))

from clusters import Cluster
from support import FIXTURES, Sandbox, shell

import orchestrator
from orchestrator.project.discovery import find_project
from orchestrator.states.status import Status, observe

FORK = multiprocessing.get_context("fork")
PARTITIONS = {"scavenge": None, "abrupt": "PreemptMode=REQUEUE", "harsh": "PreemptMode=CANCEL"}
"""The sandbox's own has a grace time. The others have none."""
CORES_A_NODE, CORES_A_JOB = 8, 2
IN_FLIGHT = 28
"""More XPs than the cluster has room for, since a requeued job waits for 20 seconds."""
MOST_COMMANDS = 6
AUDIT_SECONDS, LAUNCH_SECONDS, REPAIR_SECONDS, WATCH_SECONDS, SETTLE_SECONDS = 3, 8, 25, 40, 900
CHANGES = ("os.mkdir", "os.link", "os.rename", "os.remove", "subprocess.Popen")
REFUSED, IDLE = 3, 4
"""Exit statuses of a command: orch raised one of its errors, or had nothing to do."""


def slurm(*command: str) -> bool:
    """Run a Slurm command, and return whether it worked. It fails on a job that has just ended."""
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode == 0 and "error" not in done.stderr


def descendants(parents: list[psutil.Process]) -> list[psutil.Process]:
    processes = []
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            processes += parent.children(recursive=True)
    return processes


@dataclass
class Command:
    """A launcher or canceller at work. It counts as `fault` if its exit status is `counts_on`."""

    process: multiprocessing.process.BaseProcess
    fault: str | None
    counts_on: int
    hit: Hit | None
    started: float = field(default_factory=time.monotonic)


class Soak:
    """Keeps XPs in flight, makes faults, and has the oracle judge what orch shows."""

    def __init__(self, cluster: Cluster, root: Path, seed: int) -> None:
        self.cluster, self.root, self.seed = cluster, root, seed
        self.random = random.Random(seed)
        self.oracle, self.project = Oracle(root), find_project(root)
        self.counts: Counter[str] = Counter()
        self.commands: list[Command] = []
        self.monitor: multiprocessing.process.BaseProcess | None = None
        self.serial = itertools.count()
        self.made = 0
        self.repaired = time.monotonic()
        self.unfinished: set[int] = set()
        self.statuses: dict[int, Status] = {}
        self.jobs: list[Job] = []
        self.to_retry: set[int] = set()
        self.preemptors: set[str] = set()
        self.log = (cluster.folder / "log/slurmctld").open()

    # Launchers

    def declare(self, launcher: orchestrator.Launcher, x: int) -> None:
        generator = random.Random(f"{self.seed} {x}")
        nodes = 2 if generator.random() < 0.12 else 1
        resources = launcher.slurm(
            partition=generator.choice(list(PARTITIONS)), nodes=nodes, cpus_per_task=CORES_A_JOB
        )
        stops_itself = nodes == 1 and generator.random() < 0.5
        resources(
            x=x,
            steps=generator.randint(5, 30),
            stops_itself=stops_itself,
            raises=generator.random() < 0.1,
        )

    def start(
        self,
        work: Callable[[], Any],
        fault: str | None = None,
        counts_on: int = 0,
        hit: Hit | None = None,
    ):
        """Run a command in a forked process, which spares the machine thousands of imports."""

        def run() -> None:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with open(self.root / "commands.log", "a") as log:
                os.dup2(log.fileno(), 2)
            try:
                sys.exit(0 if work() else IDLE)
            except orchestrator.OrchError as error:
                print(time.strftime("%T"), error, file=sys.stderr)
                sys.exit(REFUSED)

        process = FORK.Process(target=run)
        process.start()
        self.commands.append(Command(process, fault, counts_on, hit))

    def launcher(self, xs: set[int], **options: Any) -> Callable[[], Any]:
        """Return `orch grid` on these XPs, under a new name, so that it drops no other's XPs."""

        def explorer(launcher: orchestrator.Launcher) -> None:
            for x in sorted(xs):
                self.declare(launcher, x)

        name, options = f"g{next(self.serial)}", {"monitor": False, "silent": True, **options}
        return lambda: (
            orchestrator.run_grid(explorer, name, project=self.project, **options).requests
        )

    def reap(self) -> None:
        for command in [command for command in self.commands if not command.process.is_alive()]:
            self.commands.remove(command)
            status = command.process.exitcode
            if command.hit:
                command.hit.until = time.time()
            if command.fault and status == command.counts_on:
                self.counts[command.fault] += 1
            if status not in (0, IDLE, REFUSED, command.counts_on):
                self.oracle.violated(-1, f"a command ended with status {status}: see commands.log")

    def top_up(self) -> None:
        while len(self.unfinished) < IN_FLIGHT:
            self.made += 1
            self.unfinished.add(self.made)

    # Faults. Each counts only on evidence that it has hit.

    def pick(self, *states: str) -> Job | None:
        self.jobs = self.oracle.queue()
        jobs = [job for job in self.jobs if job.state in states]
        return self.random.choice(jobs) if jobs else None

    def supervisors_on(self, node: str) -> list[psutil.Process]:
        """Return a node's slurmstepd processes, known by the log that they keep open."""
        log, supervisors = str(self.cluster.folder / "log" / f"slurmd-{node}"), []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                if process.info["name"] == "slurmstepd" and any(
                    file.path == log for file in process.open_files()
                ):
                    supervisors.append(process)
        return supervisors

    def kill_jobs_on(self, node: str) -> None:
        supervisors = self.supervisors_on(node)
        for process in (*supervisors, *descendants(supervisors)):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def kill_worker(self) -> None:
        """Kill a worker at any moment of its life, also as it starts or stops."""
        job = self.pick("RUNNING")
        if job is None:
            return
        submission = self.project.store.submission(job.submission)
        arguments = ["orchestrator.worker", str(submission), str(job.index)]
        for process in descendants(self.supervisors_on(self.random.choice(job.nodes))):
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("python") and process.cmdline()[-3:] == arguments:
                    process.kill()
                    self.oracle.hit(job.x, "worker killed", 0)
                    self.counts["worker killed"] += 1
                    return

    def cancel(self) -> None:
        if (job := self.pick("RUNNING", "PENDING")) and job.x in self.statuses:
            sig = self.statuses[job.x].sig

            def work() -> bool:
                return any(
                    status.state == "cancelled"
                    for status in orchestrator.cancel(sig, project=self.project)
                )

            self.start(work, "orch cancel", hit=self.oracle.hit(job.x, "orch cancel"))

    def replace(self) -> None:
        if job := self.pick("RUNNING", "PENDING"):
            self.start(
                self.launcher({job.x}, replace=True),
                "replacement",
                hit=self.oracle.hit(job.x, "replacement"),
            )

    def scancel(self) -> None:
        if job := self.pick("RUNNING", "PENDING"):
            self.counts["scancel"] += slurm("scancel", "--verbose", job.id)
            self.oracle.hit(job.x, "scancel", 0)

    def requeue(self) -> None:
        if (job := self.pick("RUNNING")) and slurm("scontrol", "requeue", job.id):
            self.oracle.hit(job.x, "requeue", 0)
            self.counts["requeue"] += 1

    def preempt(self) -> None:
        """Submit an urgent job that needs one core more than a node has free."""
        if job := self.pick("RUNNING"):
            neighbours = [other for other in self.jobs if job.nodes[0] in other.nodes]
            cores = max(1, CORES_A_NODE - CORES_A_JOB * len(neighbours) + 1)
            options = [
                "--partition=urgent",
                f"--nodelist={job.nodes[0]}",
                f"--cpus-per-task={cores}",
            ]
            slurm(
                "sbatch",
                *options,
                "--deadline=now+90",
                "--time=1",
                "--output=/dev/null",
                "--wrap=true",
            )

    def fail_node(self) -> None:
        """Kill a node's daemon and jobs, mark it down as a health check would, and reboot it."""
        job = self.pick("RUNNING")
        if job is None:
            return
        node = job.nodes[0]
        daemon = psutil.Process(int((self.cluster.folder / "pid" / f"slurmd-{node}").read_text()))
        daemon.kill()
        self.kill_jobs_on(node)
        victims = [job for job in self.oracle.queue() if node in job.nodes]
        slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=soak")
        for victim in victims:
            self.oracle.hit(victim.x, "node failure", 0)
        self.counts["node failure"] += bool(victims)
        self.cluster.run("slurmd", "-N", node)
        slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")

    def restart_controller(self) -> None:
        """Stop or kill slurmctld, at times for longer than a client waits."""
        if not self.pick("RUNNING"):
            return
        fault = self.random.choice(["controller killed", "controller stopped"])
        hits = [self.oracle.hit(x, fault) for x in range(1, self.made + 1)]
        if fault == "controller killed":
            os.kill(int((self.cluster.folder / "pid/slurmctld").read_text()), signal.SIGKILL)
        else:
            self.cluster.kill("slurmctld")
        time.sleep(self.random.choice([0.2, 0.2, 2, 12]))
        self.cluster.start_controller()
        for hit in hits:
            hit.until = time.time()
        self.counts[fault] += 1

    def kill_launcher(self) -> None:
        """Kill a launcher just before one of its changes to files, or of its commands."""
        launch = self.launcher(self.unfinished)
        last = self.random.randrange(6, 45)
        steps = itertools.count()

        def hook(event: str, arguments: Any) -> None:
            if event in CHANGES and next(steps) == last:
                os.kill(os.getpid(), signal.SIGKILL)

        self.start(lambda: (sys.addaudithook(hook), launch()), "launcher killed", -signal.SIGKILL)

    def race_launchers(self) -> None:
        """Start three launchers at once. It counts if two of them set out to submit."""
        barrier, submitters = FORK.Barrier(3), FORK.Value("i", 0)

        def race(launch: Callable[[], Any]) -> bool:
            barrier.wait()
            if not launch():
                return False
            with submitters.get_lock():
                submitters.value += 1
                return submitters.value == 2

        for launch in [self.launcher(self.unfinished) for _ in range(3)]:
            self.start(lambda launch=launch: race(launch), "launchers racing")

    def note_preemptions(self) -> None:
        """Read in the controller's log whom each urgent job has displaced."""
        for victim, urgent in re.findall(
            r"JobId=([\d_]+).* to reclaim resources for JobId=(\d+)", self.log.read()
        ):
            if victim in self.oracle.x_of_job:
                self.oracle.hit(self.oracle.x_of_job[victim], "preemption", 0)
                self.preemptors.add(urgent)
        self.counts["preemption"] = len(self.preemptors)

    # The whole

    def repair_cluster(self) -> None:
        """Resume nodes and release jobs, since a killed controller leaves Slurm in disorder."""
        if time.monotonic() - self.repaired < REPAIR_SECONDS:
            return
        self.repaired = time.monotonic()
        for node in shell(
            "sinfo", "--noheader", "--partition=main", "--Node", "--states=drain,down", "-o%N"
        ).split():
            slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")
        for line in shell("squeue", "--noheader", "--array", "--format=%i %r").splitlines():
            if "held" in line:
                slurm("scontrol", "release", line.split()[0])
        # The nodes then report their jobs, and Slurm finds those that are gone.
        slurm("scontrol", "reconfigure")

    def audit(self) -> None:
        """Judge what orch shows, and note what a user would have to retry by hand."""
        self.repair_cluster()
        self.jobs = self.oracle.queue()
        self.oracle.check_queue(self.jobs)
        self.unfinished |= {job.x for job in self.jobs}  # Slurm can revive a job that had ended.
        known = {status.sig for x, status in self.statuses.items() if x not in self.unfinished}
        xps = [
            (self.project.store.xp(sig), "train")
            for sig in self.project.store.sigs()
            if sig not in known
        ]
        statuses = [status for status in observe(self.project.store, xps) if status.attempt]
        self.note_preemptions()
        self.to_retry = set()
        for status in statuses:
            x = x_of(status)
            self.statuses[x] = status
            if status.live or status.state not in ("completed", "failed", "cancelled"):
                continue
            self.oracle.check_final_state(status)
            if status.state == "completed" or status.reason == "exception":
                self.unfinished.discard(x)
                self.oracle.check_journal(x)
            elif status.reason not in RETRIED_UNASKED or self.oracle.has_used_its_retries(x):
                self.to_retry.add(x)

    def launch(self) -> None:
        self.start(self.launcher(self.unfinished))
        if self.to_retry:
            self.start(self.launcher(self.to_retry, retry=True))

    def watch(self) -> None:
        """Keep one launcher watching, as a user's terminal does. It retries what loses its node."""
        if not (self.monitor and self.monitor.is_alive()):
            launch = self.launcher(self.unfinished, monitor=True, interval=0.05)
            self.start(lambda: (signal.alarm(WATCH_SECONDS), launch()), counts_on=-signal.SIGALRM)
            self.monitor = self.commands[-1].process

    def make_faults(self, wanted: int) -> None:
        weights = {
            self.kill_worker: 20,
            self.preempt: 20,
            self.kill_launcher: 10,
            self.cancel: 10,
            self.race_launchers: 8,
            self.scancel: 8,
            self.requeue: 6,
            self.replace: 6,
            self.fail_node: 3,
            self.restart_controller: 3,
        }
        order = random.Random(self.seed)
        audited = launched = 0.0
        reported = 0
        while self.counts.total() < wanted:
            self.reap()
            if time.monotonic() - audited > AUDIT_SECONDS:
                self.audit()
                self.top_up()
                audited = time.monotonic()
            if time.monotonic() - launched > LAUNCH_SECONDS:
                self.launch()
                self.watch()
                launched = time.monotonic()
            # Older commands only wait.
            busy = sum(time.monotonic() - command.started < 10 for command in self.commands)
            if busy < MOST_COMMANDS:
                order.choices(list(weights), list(weights.values()))[0]()
            time.sleep(order.uniform(0, 0.6))
            if self.counts.total() >= reported + 50:
                reported = self.counts.total()
                print(
                    f"{time.strftime('%T')} {reported} faults, {self.made} XPs: "
                    f"{dict(self.counts)}",
                    flush=True,
                )

    def settle(self) -> None:
        """Wait, with no more faults, until every XP has come to its end."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while (self.unfinished or self.commands) and time.monotonic() < deadline:
            self.reap()
            self.audit()
            if self.unfinished and not self.commands:
                self.launch()
            time.sleep(AUDIT_SECONDS)
        for x in self.unfinished:
            status = self.statuses.get(x)
            self.oracle.violated(
                x, f"is lost: it stays {status and (status.sig, status.state, status.reason)}"
            )
        for status in orchestrator.status(project=self.project):
            x = x_of(status)
            before = self.statuses.get(x)
            if x not in self.unfinished and status.state != before.state:
                self.oracle.violated(x, f"had ended as {before.state}, and is now {status.state}")
        for x in range(1, self.made + 1):
            self.oracle.check_journal(x)

    def report(self) -> None:
        journals = [self.oracle.journal(x) for x in range(1, self.made + 1)]
        events = Counter(line["event"] for journal in journals for line in journal)
        print(f"{self.counts.total()} faults: {dict(self.counts.most_common())}")
        print(f"{self.made} XPs, started {events['resumed']} times, saved {events['saved']} steps")
        print(
            f"{self.oracle.final_states.total()} final states: "
            f"{dict(self.oracle.final_states.most_common())}"
        )
        print(f"{len(self.oracle.violations)} violations", *self.oracle.violations, sep="\n  ")

    def close(self) -> None:
        for command in self.commands:
            command.process.kill()
        # Slurm can't end the jobs that it has forgotten.
        for log in self.cluster.folder.glob("log/slurmd-*"):
            self.kill_jobs_on(log.name.removeprefix("slurmd-"))


def make_project(root: Path) -> None:
    project = Sandbox(root)
    shutil.copy(FIXTURES / "resuming.py", root)
    project.write("pyproject.toml", '[tool.orch]\nmain = "resuming:main"\n')
    project.write(".gitignore", "journal/\n*.log\n")
    # Under its node's host name, a worker's process is as hidden from orch as on a real cluster.
    python = [
        "unshare",
        "--uts",
        "sh",
        "-c",
        'hostname $SLURMD_NODENAME && exec "$@"',
        "sh",
        sys.executable,
    ]
    config = {"x": 0, "steps": 0, "seconds": 1.5, "stops_itself": False, "raises": False}
    project.write(
        "config/config.yaml",
        json.dumps(config | {"slurm": {"gpus": 0, "python": shlex.join(python)}}),
    )
    (root / "journal").mkdir()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="how many must have hit")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("ORCH_", "SBATCH_", "SLURM_"))]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the cluster goes too.
    started, root = time.monotonic(), Path(tempfile.mkdtemp(prefix="orch-soak-")).resolve()
    print(
        f"The project is {root}. It stays there, with Slurm's logs, unless all is well.", flush=True
    )
    make_project(root)
    with ExitStack() as stack:
        partitions = [
            f"PartitionName={name} Nodes=ALL {mode}" for name, mode in PARTITIONS.items() if mode
        ]
        # Below `debug`, the log leaves out preemptions with a grace time.
        cluster = Cluster(*partitions, "SlurmctldDebug=debug")
        stack.callback(cluster.close)
        stack.callback(shutil.copytree, cluster.folder / "log", root / "slurm-logs")
        os.environ.update(
            SLURM_CONF=str(cluster.conf), ORCH_BACKEND="slurm", XDG_CONFIG_HOME=str(root / "user")
        )
        soak = Soak(cluster, root, args.seed)
        stack.callback(soak.close)
        stack.callback(soak.report)
        soak.launcher({0}, dry_run=True)()  # Each fork then has what a launcher imports.
        soak.make_faults(args.faults)
        soak.settle()
    print(f"{(time.monotonic() - started) / 60:.0f} minutes")
    if not soak.oracle.violations:
        shutil.rmtree(root)
    return bool(soak.oracle.violations)


if __name__ == "__main__":
    sys.exit(main())
