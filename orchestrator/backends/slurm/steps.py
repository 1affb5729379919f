"""python -m orchestrator.backends.slurm.steps SUBMISSION PACK SLOTS srun ...

A pack's batch script runs this in the place of `srun`. It starts a job step for each slot, and
requeues the job if members are left once those have ended. It exits with 0 only if all the members
have completed.
"""

import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...config.resources import Resources
from ...errors import BackendError, RecordError
from ...experiment.reasons import Reason
from ...text import say
from ...util.processes import be_killed_with_parent
from ..job_spec import Packing
from ..packs import Pack
from ..running import SUBMISSION, requeue
from ..tails import MemberTails
from .inside import SlurmJob

POLL_SECONDS = 0.2
LAST_SECONDS = 2
"""So long before its time limit, the job is requeued even if a member hasn't stopped."""


def _per_node(variable: str) -> list[int]:
    """A number for each node, from a variable such as `4(x2),1`."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, ""))
    return [int(number) for number, nodes in entries for _ in range(int(nodes or 1))]


def share_of_allocation() -> list[str]:
    """Options that give a step its part of the job's cores and memory, which a site may have set.

    Without them, the first step on a node would hold all its memory, and the others would wait.
    """
    slots, cpus = _per_node("SLURM_TASKS_PER_NODE"), _per_node("SLURM_JOB_CPUS_PER_NODE")
    options = []
    if slots and len(cpus) == len(slots):
        cpus_each = min(on_node // sharers for on_node, sharers in zip(cpus, slots, strict=True))
        options.append(f"--cpus-per-task={max(1, cpus_each)}")
    if slots and (megabytes := _per_node("SLURM_MEM_PER_NODE")):
        options.append(f"--mem={megabytes[0] // max(slots)}M")
    return options


class Steps:
    """The job steps of one start of a pack's job.

    Args:
        srun: The command of a step, which takes the slot's number as one more argument.
    """

    def __init__(self, pack: Pack, job: SlurmJob, srun: list[str]) -> None:
        self._pack, self._job, self._srun = pack, job, srun
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._tails = MemberTails(pack)
        self._has_failure = False
        self._deadline = 0.0

    def run(self, slots: int) -> int:
        """Run the members, and return the job's exit status."""
        self._pack.restart()
        for slot in range(min(slots, len(self._pack.waiting()))):
            self._start(slot)
        while self._running and not self._is_at_limit():
            time.sleep(POLL_SECONDS)
            self._collect()
            if self._running:  # The script's own tail is for the last.
                with suppress(OSError, RecordError):
                    self._tails.poll()
        is_done = not self._pack.look().members
        try:
            if is_done:
                self._job.conclude()
            elif self._goes_on():
                requeue(self._job)
        except BackendError as error:
            say(f"error: {error}")
        for step in self._running.values():
            step.wait()
        self._tails.wait()
        return 0 if is_done and not self._has_failure else 1

    def _start(self, slot: int) -> None:
        # If this process is killed, the job's tail must find the members dead, to retry them.
        self._running[slot] = subprocess.Popen(
            [*self._srun, str(slot)], stdin=subprocess.DEVNULL, preexec_fn=be_killed_with_parent
        )

    def _collect(self) -> None:
        """Note the steps that have ended, and replace one that has died while the job goes on."""
        for slot, step in list(self._running.items()):
            if step.poll() is None:
                continue
            del self._running[slot]
            self._has_failure |= step.returncode != 0
            with suppress(BackendError):
                if step.returncode and self._pack.held_by(slot) and self._job.has_lost_a_rank():
                    self._pack.settle(slot)
                    self._start(slot)

    def _is_at_limit(self) -> bool:
        if time.time() >= self._deadline:
            self._deadline = math.inf
            with suppress(BackendError):  # The limit may have been extended.
                self._deadline = time.time() + self._job.seconds_left() - LAST_SECONDS
        return time.time() >= self._deadline

    def _goes_on(self) -> bool:
        """Whether to start again. A job that took no member would only do the same once more."""
        cause = self._job.interruption()
        if cause is None or cause.policy.job_is_lost:
            return False
        if self._pack.look().has_begun:
            return True
        return cause is Reason.PREEMPTED and not self._job.has_lost_a_rank()


def main(submission: str, number: str, slots: str, srun: str, *arguments: str) -> int:
    # Slurm ends a job with SIGTERM. The members get that too, and the requeue is still to come.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.environ[SUBMISSION] = submission
    pack, packing = Pack(Path(submission), int(number)), Packing.read(Path(submission))
    if packing is None:
        say(f"error: This node doesn't see {submission}. All nodes must see the same XP folder.")
        return 1
    members = packing.members(pack.number)
    attempt = next(filter(None, map(pack.attempt, members)), None)
    job = SlurmJob(Resources(**attempt.spec.resources) if attempt else Resources())
    share = share_of_allocation() if int(slots) > 1 else []
    return Steps(pack, job, [srun, *share, *arguments, str(members[0])]).run(int(slots))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
