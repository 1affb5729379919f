"""A site with several users, who try to read what orch has stored."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import unavailable

LAB, TEAM = 61100, 61101

READERS = {"stranger": (61001, []), "colleague": (61002, [LAB]), "teammate": (61003, [LAB, TEAM])}

TYPED = "hf_" + "madeUpTypedToken0123456789abcdefgh"


def open_site(monkeypatch):
    """Yield a folder that everyone can enter, with an XP folder that a lab writes to."""
    if os.getuid():
        unavailable("needs root, to read as other users")
    top, umask = Path(tempfile.mkdtemp()), os.umask(0o002)
    top.chmod(0o755)
    (top / "xps").mkdir()
    give(top / "xps", 0o2775, LAB)
    monkeypatch.setenv("ORCH_DIR", str(top / "xps"))
    yield top
    os.umask(umask)
    shutil.rmtree(top, ignore_errors=True)


def give(path, mode, group=-1):
    os.chown(path, -1, group)
    path.chmod(mode)
    return path


def readers(text, folder=None):
    """Who finds the text in the folder, by default the XP folder, given each file's name."""
    files = [path for path in Path(folder or os.environ["ORCH_DIR"]).rglob("*") if path.is_file()]
    found = []
    for name, (uid, groups) in READERS.items():
        done = subprocess.run(
            ["grep", "-qsF", text, os.devnull, *files], user=uid, group=uid, extra_groups=groups
        )
        found += [name] * (done.returncode == 0)
    return found
