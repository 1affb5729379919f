"""Preempting a job of fixtures/late_saver.py on two nodes."""

import shutil

from support import FIXTURES, endings, launch, preempt_all, wait_for, wait_until_ended


def assert_saves_and_goes_on(sandbox, *overrides, **slurm):
    """Launch the job, preempt it, and check that both of its attempts got to save."""
    shutil.copy(FIXTURES / "late_saver.py", sandbox.root / "plain.py")
    status = launch(*overrides, nodes=2, **slurm)
    wait_for(lambda: len(list(status.folder.glob("ready*"))) == 2)
    preempt_all()
    assert endings(wait_until_ended(status)) == [("requeued", "preempted"), ("completed", None)]
    assert (status.folder / "checkpoint.th").read_text() == "attempt 1\nattempt 2\n"
