"""python -m orchestrator.worker SUBMISSION INDEX"""

import sys
from pathlib import Path

from .signals import StopFlag


def main() -> int:
    stop = StopFlag()
    with stop.listening():  # Before the other imports, which take long enough for a signal to arrive.
        from .job import run_job

        return run_job(Path(sys.argv[1]), int(sys.argv[2]), stop)


if __name__ == "__main__":
    sys.exit(main())
