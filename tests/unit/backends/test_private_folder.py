"""The local queue's private folder."""

import os
import socket

import pytest

from orchestrator.backends.local import private
from orchestrator.errors import BackendError


@pytest.fixture
def system_folders(tmp_path, monkeypatch):
    folders = (tmp_path / "var-tmp", tmp_path / "tmp")
    monkeypatch.setattr(private, "SYSTEM_FOLDERS", folders)
    monkeypatch.delenv("XDG_STATE_HOME")
    return [folder / f"orch-{os.getuid()}" for folder in folders]


def test_every_session_has_the_same_private_folder_whatever_its_home(
    system_folders, tmp_path, monkeypatch
):
    expected = system_folders[0] / socket.gethostname() / "bookings"
    monkeypatch.setenv("HOME", "/proc/unwritable")
    assert private.private_folder("bookings") == expected
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    assert private.private_folder("bookings") == expected


def test_a_folder_that_is_not_the_users_own_is_never_the_private_one(system_folders, tmp_path):
    for folder in system_folders:
        folder.parent.mkdir()
    system_folders[0].symlink_to(tmp_path)
    assert private.private_folder("bookings").is_relative_to(system_folders[1])
    system_folders[1].rename(tmp_path / "away")
    system_folders[1].symlink_to(tmp_path)
    with pytest.raises(BackendError, match="Set XDG_STATE_HOME"):
        private.private_folder("bookings")
