"""A project folder, and the `orch` command run in it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import forked_ranks
import forks
import pytest
import ray_cluster
import yaml

import orchestrator
from orchestrator.backends.base import key_of
from orchestrator.backends.registry import get_backend
from orchestrator.experiment.attempt import TRAIN
from orchestrator.experiment.config import overlay
from orchestrator.grid.launching import stop_launch
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.launches import launches_in
from orchestrator.states.status import observe

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"
ORCH = [sys.executable, "-P", "-m", "orchestrator"]


def unavailable(reason):
    """A missing service skips a test, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_for(condition, seconds=180):
    """The condition's first true value."""
    deadline, used = time.monotonic() + seconds, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        cost = time.thread_time() - used
        time.sleep(min(0.5, max(0.05, 10 * cost)))  # What is awaited needs the cores.
        used = time.thread_time()
    return value


def shell(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def slurm_state(job_id):
    return shell("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")


def preempt_all():
    """Submit an urgent job that needs every node of the cluster."""
    options = "--partition=urgent --nodes=4 --exclusive --output=/dev/null --wrap=true"
    shell("sbatch", *options.split())


def live_jobs(sandbox, backend):
    """Count each signature's pending or running jobs, by the queue and not by orch's records."""
    store = sandbox.root / "outputs"
    if backend == "local":
        entries = [path.name.partition("-")[2] for path in store.glob("queue/*/[ws]*/[0-9]*")]
        members = {tuple(name.partition("@")[0].split("_")) for name in entries}
    elif backend == "ray":
        own = [job for job in ray_cluster.ask("/api/jobs/") if str(store) in job["entrypoint"]]
        members = [
            job["submission_id"].split("_")[1:]
            for job in own
            if job["status"] in ("PENDING", "RUNNING")
        ]
    elif backend != "slurm":  # Of any other queue, only its back end can tell.
        project = find_project(sandbox.root)
        attempts = [attempt for status in sandbox.statuses() for attempt in status.attempts]
        jobs = get_backend(project, backend).states(attempts)
        pairs = zip(attempts, jobs, strict=True)
        members = {key_of(attempt) for attempt, job in pairs if job and job.is_live}
    else:
        lines = [
            line.split("|")
            for line in shell("squeue", "--noheader", "--array", "--format=%K|%o").splitlines()
        ]
        own = [
            (Path(script).parent, index)
            for index, script in lines
            if script.startswith(f"{store}/submissions")
        ]
        members = [(folder.name, index.replace("N/A", "0")) for folder, index in own]
    manifests = {token: store / "submissions" / token / "manifest.json" for token, _ in members}
    attempts = {
        token: json.loads(path.read_text())["attempts"] for token, path in manifests.items()
    }
    return Counter(Path(attempts[token][int(index)]).parent.parent.name for token, index in members)


def launch(*overrides, **slurm):
    [status] = orchestrator.launch(overrides, slurm=slurm)
    return status


def wait_until_running(status, rank=0):
    """For an XP of fixtures/plain.py."""
    wait_for(lambda: (status.folder / f"environment{rank}.json").exists())


def wait_until_ended(status, seconds=300):
    def ended():
        now = orchestrator.info(status.sig)
        return not now.live and now

    return wait_for(ended, seconds)


def endings(status):
    return [(attempt["state"], attempt["reason"]) for attempt in status["attempts"]]


def train(*overrides):
    status = orchestrator.run(overrides)
    assert status.state == "completed", status.exit_record
    return status


def failure(*overrides):
    status = orchestrator.run(overrides)
    assert status.state == "failed"
    return status.exit_record.message


def without_timings(history):
    return [
        {
            stage: {key: value for key, value in metrics.items() if key != "duration"}
            for stage, metrics in entry.items()
        }
        for entry in history
    ]


class Sandbox:
    def __init__(self, root):
        self.root = root
        self.started = []
        root.mkdir(parents=True, exist_ok=True)

    @classmethod
    def with_probe(cls, root):
        sandbox = cls(root)
        orchestrator.init_project(root)
        shutil.copy(FIXTURES / "probe.py", root)
        sandbox.write("config/solver/my_solver.yaml", "_target_: probe.Probe")
        defaults = yaml.safe_load((root / "config/config.yaml").read_text())
        changes = yaml.safe_load((FIXTURES / "probe.yaml").read_text())
        changes["dora"] = {"exclude": [*defaults["dora"]["exclude"], "fault", "fault.*"]}
        # With an EMA, clipping and a schedule, every test of training covers them.
        defaults = overlay(
            defaults, yaml.safe_load((REPOSITORY / "config/recipe_defaults.yaml").read_text())
        )
        sandbox.write(
            "config/config.yaml", yaml.safe_dump(overlay(defaults, changes), sort_keys=False)
        )
        return sandbox

    @classmethod
    def with_plain_main(cls, root):
        sandbox = cls(root)
        shutil.copy(FIXTURES / "plain.py", root)
        sandbox.write("pyproject.toml", '[tool.orch]\nmain = "plain:main"\n')
        sandbox.write("config/config.yaml", "x: 0\ngate: null\nfail: false\nslurm: {gpus: 0}\n")
        return sandbox

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def grid(self, name, body):
        """Write a grid file whose explorer function has this body."""
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        header = "from orchestrator import Explorer\n\n@Explorer\ndef explorer(launcher):\n"
        return self.write(f"grids/{name}.py", f"{header}{body}\n")

    def wrap(self, monkeypatch, command, script):
        """Put a shell script in front of a Slurm command. In it, $REAL is the command itself."""
        path = self.write(
            f"../bin/{command}",
            f"#!/bin/bash\nREAL={shutil.which(command)}\n{textwrap.dedent(script)}",
        )
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")
        return path

    def orch(self, *arguments, status=0, env=None, cwd=None):
        """Run the command, and check its exit status unless `status` is None."""
        done = subprocess.run(
            [*ORCH, *map(str, arguments)],
            cwd=cwd or self.root,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert status in (None, done.returncode), (
            f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
        )
        return done

    def json(self, *arguments, **options):
        return json.loads(self.orch(*arguments, "--json", **options).stdout)

    def start(self, *arguments, env=None):
        """Start the command in its own process group, with its output in `process.output`."""
        output = self.root / f"output-{len(self.started)}.txt"
        with open(output, "w") as file:
            process = subprocess.Popen(
                [*ORCH, *map(str, arguments)],
                cwd=self.root,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        process.output = output
        self.started.append(process)
        return process

    def _fork(self, function, arguments, variables=None):
        output = self.root / f"output-{len(self.started)}.txt"
        self.started.append(forks.Fork(function, arguments, self.root, output, variables))
        return self.started[-1]

    def fork(self, *arguments, env=None):
        """As `start`, but much faster for a command that trains. See forks.py for its limits."""
        return self._fork(forks.command, arguments, env)

    def fork_with_ranks(self, *arguments):
        """As `fork`, and the ranks of `orch run -d` are forks too."""
        return self._fork(forked_ranks.command, (None, *arguments))

    def orch_in_forks(self, *arguments, status=0, env=None):
        """As `orch`, in the processes of `fork_with_ranks`."""
        errors = self.root / f"errors-{len(self.started)}.txt"
        process = self._fork(forked_ranks.command, (errors, *arguments), env)
        code = process.wait()
        stdout, stderr = process.output.read_text(), errors.read_text()
        assert code == status, f"exit status {code}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    def start_ranks(self, ranks, runs):
        """Fork processes that train these XPs together, one after another."""
        meeting = self.root / f"meeting-{len(self.started)}"
        sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        return [
            self._fork(forks.rank, (runs, meeting), sizes | {"RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(ranks))
        ]

    def statuses(self, grid=None):
        return orchestrator.status(grid, project=self.root)

    def states(self, grid=None):
        return [status.state for status in self.statuses(grid)]

    def close(self):
        """End whatever the test left running."""
        for process in self.started:
            process.kill()
            process.wait()
        if (self.root / "outputs" / "xps").is_dir():
            try:
                project = find_project(self.root)
                for launch in launches_in(project.store):
                    stop_launch(project, launch.name)
                xps = [(project.store.xp(sig), TRAIN) for sig in project.store.sigs()]
                statuses = observe(project.store, xps, metrics=False)
            except orchestrator.OrchError:
                return  # The test broke the project on purpose.
            live = [status.sig for status in statuses if status.live and status.state != "unknown"]
            if live:
                orchestrator.cancel(*live, project=project)


def steps_taken(status):
    """The steps that fixtures/probe.py has noted, over all attempts."""
    path = status.folder / "steps.txt"
    return [int(step) for step in path.read_text().split()] if path.exists() else []
