"""Slurm's commands for a rank in a container, which has none: the job's script runs them outside.

A call is a file with a shell command, whose name goes through a pipe. The answer comes in files
beside it. Run as a file, with nothing but the standard library, this module makes one call and ends
as the command did.
"""

import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

VARIABLE = "ORCH_JOB_RELAY"
"""The folder of the pipe, on the job's first node. Only the job's user can enter it."""

OUTLIVE_SIGTERM = '[ -n "$(trap -p TERM)" ] || trap : TERM'
"""Slurm kills all that a script has started once that has ended."""
SERVE = [
    f'{VARIABLE}=$(mktemp -d /tmp/orch-relay-XXXXXXXX) && mkfifo "${VARIABLE}/calls" '
    f"&& export {VARIABLE} || exit",
    "(trap '' TERM; while read -r call; do",
    '    { bash "$call" >"$call.out" 2>"$call.err" && echo 0 || echo $?; } '
    '>"$call.status" </dev/null &',
    f'done <>"${VARIABLE}/calls") &',
    "relay=$! status=0",
    OUTLIVE_SIGTERM,  # A stopped rank has yet to ask why.
]
"""The script's lines before srun."""
CLOSE = [
    "{ kill -KILL $relay; wait $relay; } 2>/dev/null || true",
    f'rm -rf "${VARIABLE}"',
    "exit $status",
]
"""And those after it."""


def _call(folder: str, command: list[str]) -> int:
    """Have the script run the command, pass on its output, and return its exit status."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as call_folder:
        call = Path(call_folder, "call")
        call.write_bytes(os.fsencode(shlex.join(command)))
        # With O_NONBLOCK, this fails if nobody listens.
        pipe = os.open(os.path.join(folder, "calls"), os.O_WRONLY | os.O_NONBLOCK)
        os.write(pipe, f"{call}\n".encode())
        status = call.with_suffix(".status")
        while not (status.exists() and status.read_text()):
            time.sleep(0.02)
        sys.stdout.buffer.write(call.with_suffix(".out").read_bytes())
        sys.stderr.buffer.write(call.with_suffix(".err").read_bytes())
        return int(status.read_text())


if __name__ == "__main__":
    try:
        sys.exit(_call(sys.argv[1], sys.argv[2:]))
    except OSError as error:
        sys.exit(
            f"error: The job's script can't be reached from the container: {error}. "
            "Rank 0 must be on its node."
        )
