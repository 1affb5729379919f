"""Processes that start with torch imported, which saves each several seconds.

They are forked from multiprocessing's fork server, and get the test's environment and folder. They
share one hash seed, and variables that torch reads as it is imported have no effect in them.
"""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

import orchestrator

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",  # Each child imports the main script again.
        "orchestrator.cli.app",
        "orchestrator.grid.foreground",
        "orchestrator.training.solver",
        "orchestrator.training.parallel.strategy",
    ]
)


def _enter(folder, environment, output, function, arguments):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # The default, as in a new process.
    gc.freeze()  # Or each collection would go over all of torch.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


class Fork:
    """Calls a function in a new process group, with the methods of a `subprocess.Popen`."""

    def __init__(self, function, arguments, folder, output, variables=None):
        self.output = Path(output)
        self.output.touch()
        environment = os.environ | (variables or {})
        self._process = _context.Process(
            target=_enter, args=(folder, environment, output, function, arguments)
        )
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        if self._process.exitcode:
            print(self.output.read_text())  # For the report of a test that fails.
        return self._process.exitcode


def command(*arguments):
    """Run the `orch` command."""
    from orchestrator.cli import main

    sys.argv = ["orch", *map(str, arguments)]
    main()


def _note_control_groups():
    """Return a list that gets each `ControlGroup` from now on."""
    from orchestrator.training.control_group import ControlGroup

    groups, start = [], ControlGroup.__init__

    def start_and_note(group, *arguments, **options):
        start(group, *arguments, **options)
        groups.append(group)

    ControlGroup.__init__ = start_and_note
    return groups


def rank(runs, meeting):
    """Be one of several ranks that run these lists of overrides in turn, until one fails."""
    import torch.distributed as dist

    from orchestrator.project.discovery import find_project
    from orchestrator.worker.watchdog import Watchdog

    Watchdog.renew_sentinel = lambda self, grace_seconds: None  # As in conftest.py.
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", init_method=f"file://{meeting}", **place)
    project, groups = find_project(), _note_control_groups()
    for overrides in runs:
        dist.barrier()
        while groups:  # Each of the last run's has a thread that polls.
            group = groups.pop()
            if group.process_group:
                dist.destroy_process_group(group.process_group)
                group.process_group = None
        status = orchestrator.run(overrides, project=project)
        if status and status.state == "failed":
            sys.exit(status.exit_record.traceback or status.exit_record.message)
