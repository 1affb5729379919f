"""Giving made-up XPs the records that real runs would have left."""

import dataclasses
import json
import subprocess

from orchestrator.snapshot.provenance import record_provenance
from orchestrator.snapshot.snapshots import take_snapshot
from orchestrator.util import records


def git(folder, *arguments):
    command = [
        "git",
        "-c",
        "user.name=Ada",
        "-c",
        "user.email=ada@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    return subprocess.run(
        [*command, *arguments], cwd=folder, capture_output=True, text=True, check=True
    ).stdout.strip()


def commit(folder):
    """Commit everything, in a new repository if need be."""
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet")
        (folder / ".gitignore").write_text("outputs\nruns\n__pycache__\n")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=work")
    return git(folder, "rev-parse", "HEAD")


def amend(xp, **fields):
    """Change the request of the XP's newest attempt."""
    attempt = xp.latest()
    records.write(attempt.folder / "attempt.json", dataclasses.replace(attempt.spec, **fields))
    return xp


def with_code(shelf, xp, snapshot=False):
    """Record the project as it is now as the code of the XP's newest attempt."""
    project = shelf.project
    return amend(
        xp,
        snapshot=take_snapshot(project) if snapshot else None,
        provenance=record_provenance(project),
    )


def doras(shelf, sig, argv, history=None):
    """A folder as Dora leaves it."""
    shelf.write(f"outputs/xps/{sig}/.argv.json", json.dumps(argv))
    if history:
        shelf.write(f"outputs/xps/{sig}/history.json", json.dumps(history))
    return shelf.project.store.xp(sig)
