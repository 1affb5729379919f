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


def main() -> int:
    submission, index = sys.argv[1], int(sys.argv[2])
    # A blocked signal waits, even if the switch starts the process afresh.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    switch(submission, index)
    from ..util import processes

    # Before the user's code and its libraries register their handlers, so that it runs after them.
    atexit.register(processes.kill_children)
    if len(sys.argv) > 3:
        from .slot import serve

        index = serve(Path(submission), index, int(sys.argv[3]))
    stop = StopFlag()
    # Before the other imports, which take long enough for a signal to arrive.
    with stop.listening():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        from ..util.memory import importing_torch

        with importing_torch():
            from .job import run_job
        return run_job(Path(submission), index, stop)


if __name__ == "__main__":
    sys.exit(main())
