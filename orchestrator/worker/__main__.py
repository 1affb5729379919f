"""python -m orchestrator.worker SUBMISSION INDEX [SLOT]

Every job runs this. It switches to the job's code snapshot, and then calls `job.run_job`. Until the
switch it imports only modules that use nothing but the standard library. A slot of a pack
forks first, and each fork goes on as the job of one member.
"""

import atexit
import signal
import sys
from pathlib import Path

from .signals import STOP_SIGNALS, StopFlag
from .switch import switch


def _work(submission: Path, index: int) -> int:
    stop = StopFlag()
    # Before the other imports, which take long enough for a signal to arrive.
    with stop.listening():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        from ..util.memory import importing_torch

        with importing_torch():
            from .job import run_job
        return run_job(submission, index, stop)


def _kill_children_at_exit() -> None:
    """Call it before the user's code or a library registers a handler, to run after those."""
    from ..util import processes

    atexit.register(processes.kill_children)


def _serve(submission: Path, first: int, number: int) -> int:
    """Be a slot of a pack. Only its forks return, once each has done its work."""
    from ..util.memory import importing_torch
    from .quick_exit import QuickExit

    quick_exit = QuickExit()
    _kill_children_at_exit()
    with importing_torch():
        from .slot import serve
    quick_exit.status = _work(submission, serve(submission, first, number))
    return quick_exit.status


def main() -> int:
    submission, index = sys.argv[1], int(sys.argv[2])
    # A blocked signal waits, even if the switch starts the process afresh.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    switch(submission, index)
    if len(sys.argv) > 3:
        return _serve(Path(submission), index, int(sys.argv[3]))
    _kill_children_at_exit()
    return _work(Path(submission), index)


if __name__ == "__main__":
    sys.exit(main())
