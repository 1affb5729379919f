"""python -m orchestrator.worker.prelude PROJECT COMMAND...

Runs an sbatch script with the project's `.env`, and masks what its set-up lines print. It stands in
for the script's shell: it passes on signals, and ends when and as that does.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..secrets import envfile, mask_pattern, masks
from .log_filter import PipeFilter
from .signals import STOP_SIGNALS


def main(project: str, *command: str) -> int:
    envfile.load_for_job(Path(project))
    source, pipe = os.pipe()
    shell = subprocess.Popen(command, stdout=pipe, stderr=pipe)
    os.close(pipe)
    for number in (*STOP_SIGNALS, signal.SIGUSR1):
        signal.signal(number, lambda number, _: shell.send_signal(number))
    output = PipeFilter(source, masks(), mask_pattern())
    # Not until the pipe closes: a set-up line may have left a daemon behind.
    while shell.poll() is None:
        if select.select([source], [], [], 0.2)[0] and not output.copy_chunk():
            shell.wait()
    output.drain()
    if not os.fork():  # A cancelled job's srun outlives the shell, and still has things to say.
        while output.copy_chunk():
            pass
        os._exit(0)
    if shell.returncode < 0:
        with suppress(OSError):
            signal.signal(-shell.returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -shell.returncode)
    return shell.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
