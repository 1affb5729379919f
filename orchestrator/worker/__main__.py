"""python -m orchestrator.worker SUBMISSION INDEX"""

import signal
import sys
from pathlib import Path

from .signals import STOP_SIGNALS, StopFlag
from .switch import switch


def main() -> int:
    signal.pthread_sigmask(
        signal.SIG_BLOCK, STOP_SIGNALS
    )  # A blocked signal waits, even if the process starts afresh.
    switch(sys.argv[1], int(sys.argv[2]))
    stop = StopFlag()
    with (
        stop.listening()
    ):  # Before the other imports, which take long enough for a signal to arrive.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        from .job import run_job

        return run_job(Path(sys.argv[1]), int(sys.argv[2]), stop)


if __name__ == "__main__":
    sys.exit(main())
