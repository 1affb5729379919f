"""The `orch` command in a fork, whose ranks are forks too, so that none of them imports torch.

orch starts, watches, signals and ends these ranks as it does any. The limits in forks.py hold.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import forks

from orchestrator.backends import ranks
from orchestrator.worker.__main__ import main as worker_main
from orchestrator.worker.signals import STOP_SIGNALS


def _be_worker(arguments, environment, errors):
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(errors, 2)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = arguments
    sys.exit(worker_main())


class _Rank:
    """What `RankProcesses` needs of a `subprocess.Popen` of `python -m orchestrator.worker`."""

    def __init__(self, command, env, stderr, **options):
        arguments = command[command.index("orchestrator.worker") :]
        self._process = multiprocessing.get_context("fork").Process(
            target=_be_worker, args=(arguments, env, stderr)
        )
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode


def command(errors, *arguments):
    """Run the `orch` command. Its stderr goes to the file `errors`, unless that is None."""
    if errors:
        with open(errors, "w") as file:
            os.dup2(file.fileno(), 2)
    ranks.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _Rank})
    forks.command(*arguments)
