"""A colleague's real job. The colleague has this process's rights, so only orch stops them."""

import os
import pwd
from unittest import mock

import pytest
from in_process import orch
from support import live_jobs, wait_for

import orchestrator

ME = f"user {pwd.getpwuid(os.getuid()).pw_name}"


@pytest.mark.parametrize("backend", ["local", "slurm"], indirect=True)
def test_no_command_stops_a_colleagues_job(backend, plain):
    plain.grid("g", "launcher(gate='never')")
    [job] = orchestrator.run_grid("g", monitor=False)
    wait_for(lambda: plain.states() == ["running"])
    with mock.patch.object(os, "getuid", lambda: 61002):
        for command, status in {
            "cancel g": 1,
            f"cancel {job.sig}": 1,
            "grid g --cancel": 1,
            "grid g --replace --no-monitoring": 2,
            "grid g --clear --yes --no-monitoring": 2,
            "launch gate=never --clear --yes": 2,
            "run gate=never --clear --yes": 2,
        }.items():
            assert f"{job.sig} ({ME})" in orch(*command.split(), status=status).stderr, command
        orch("grid", "g", "--no-monitoring")
        plain.grid("g", "pass")
        orch("grid", "g", "--yes", "--no-monitoring")
    [now] = plain.statuses()
    assert (now.state, len(now.attempts), now.attempt.is_cancelled()) == ("running", 1, False)
    assert live_jobs(plain, backend) == {job.sig: 1}
