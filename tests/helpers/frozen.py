"""The projects that scripts/freeze_release.py has archived, unpacked as if made here."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from support import FIXTURES

ARCHIVES = FIXTURES / "release"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz"))
# What an archive says in place of the machine that made it.
ROOT, PYTHON, HOST = Path("/tmp/orch-release"), "/opt/orch/.venv/bin/python", "frozen-host"
_CHECKSUMMED = {"checkpoints", "snapshots", "cache", ".git", "tiny"}


def rewrite(root, change):
    """Apply `change` to the names, the links and the text files under `root`."""
    for path in sorted(root.rglob("*"), reverse=True):  # A folder's files come before it.
        if _CHECKSUMMED & set(path.relative_to(root).parts):
            continue
        if path.is_symlink():
            target = change(os.readlink(path))
            path.unlink()
            path.symlink_to(target)
        elif path.is_file() and b"\0" not in (content := path.read_bytes()):
            text = content.decode()
            if change(text) != text:
                path.write_text(change(text))
        path.rename(path.with_name(change(path.name)))


def unpack(release, name, parent):
    """Unpack a project in `parent`. Returns its folder and the release's `orch status --json`."""
    subprocess.run(
        ["tar", "xJf", ARCHIVES / f"{release}.tar.xz", "--no-same-owner", "-C", parent, name],
        check=True,
    )
    root = parent / name
    replacements = {str(ROOT): str(parent), PYTHON: sys.executable, HOST: socket.gethostname()}
    if name.endswith(
        "_queue"
    ):  # Queues know a job by its token, and remember those of earlier tests.
        for submission in root.glob("outputs/submissions/*"):
            token = secrets.token_hex(6)
            replacements |= {submission.name: token, f'"{submission.name[:6]}_': f'"{token[:6]}_'}

    def change(text):
        for old, new in replacements.items():
            text = text.replace(old, new)
        return re.sub(r'"uid": \d+', f'"uid": {os.getuid()}', text)

    rewrite(root, change)
    return root, json.loads((root / "status.json").read_text())
