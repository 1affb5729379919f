"""Errors of the operating system become messages."""

import errno
import os

import pytest
from in_process import orch

from orchestrator.util.os_errors import explain


@pytest.mark.parametrize("command", ["status", "ls", "grid g", "init new", "gc"])
def test_a_deleted_current_folder(tmp_path, command):
    (tmp_path / "gone").mkdir()
    os.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "current folder has been deleted" in orch(*command.split(), status=1).stderr


def test_a_quota_is_explained():
    error = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "outputs/xps")
    assert explain(error).startswith(
        "outputs/xps: Disk quota exceeded."
    ) and "`orch gc`" in explain(error)
