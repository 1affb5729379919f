"""Provenance: an attempt's commit, diff and package versions, stored once per content."""

import dataclasses
import functools
import hashlib
import json
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import OrchError, RecordError
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DoraAttempt
from ..experiment.store import Provenance, Store
from ..experiment.xp import XP
from ..project.project import Project
from ..secrets.audience import Audience, audience_for
from ..text import say
from ..util import records
from . import drafts

PATCH, PACKAGES = "diff.patch", "packages.json"
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass
class Packages:
    """The record of the version of "python" and of each installed package."""

    versions: dict[str, str]


def _stated_version(metadata: Path) -> str | None:
    with suppress(OSError):
        if match := re.search(rb"(?m)^Version: *(\S+)", metadata.read_bytes()):
            return match[1].decode(errors="replace")
    return None


def installed_versions() -> dict[str, str]:
    """Return Python's version and each package's.

    They are taken from the folders' names, since `importlib.metadata` would read hundreds of files.
    """
    versions = {"python": platform.python_version()}
    for folder in sys.path:
        try:
            names = sorted(os.listdir(folder or "."))
        except OSError:
            continue
        for name in names:
            if match := re.fullmatch(r"(\w[^-]*)(?:-([^-]+).*)?\.(?:dist|egg)-info", name):
                version = match[2] or _stated_version(Path(folder, name, "PKG-INFO"))
                if version:  # The first on the path is the one that is imported.
                    versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), version)
    return dict(sorted(versions.items()))


@dataclass
class _ProvenanceFolder:
    """What one folder of provenance holds, and who may read it."""

    provenance: Provenance
    packages: Packages
    patch: bytes
    readers: Audience
    patch_readers: Audience

    @property
    def id(self) -> str:
        fields = [records.FORMAT, dataclasses.asdict(self.provenance), self.packages.versions]
        # What is stored for other readers can't serve.
        text = json.dumps(fields) + self.readers.label + self.patch_readers.label
        return hashlib.sha256(text.encode() + self.patch).hexdigest()[: drafts.ID_DIGITS]

    def _is_stored_in(self, folder: Path) -> bool:
        with suppress(RecordError, OSError):
            return (
                records.read(folder / Provenance.FILE, Provenance) == self.provenance
                and records.read(folder / PACKAGES, Packages) == self.packages
                and (not self.patch or (folder / PATCH).read_bytes() == self.patch)
            )
        return False

    def store(self, folder: Path) -> None:
        drafts.mark_used(folder)
        if self._is_stored_in(folder):
            return
        with drafts.draft_in(folder.parent) as draft:
            self.readers.limit_for_good(draft)
            if self.patch:
                self.patch_readers.create(draft / PATCH)
                (draft / PATCH).write_bytes(self.patch)
            records.write(draft / PACKAGES, self.packages)
            records.write(draft / Provenance.FILE, self.provenance)
            if not drafts.publish(draft, folder) and not self._is_stored_in(folder):
                for name in os.listdir(draft):
                    os.replace(draft / name, folder / name)


def record_provenance(project: Project) -> str:
    """Store what is known of the project's code and packages, and return its id.

    A failure gives a warning, and never stops a submission.
    """
    from .git_state import GitState, read_git_state  # Commands that only read need no pathspec.

    try:
        state = read_git_state(project)
    except OrchError as error:
        say(f"warning: The commit and the diff are not recorded. {error}")
        state = GitState()
    readers = audience_for(project.store.provenance("new"), [project.root])
    packages = Packages(installed_versions())
    content = _ProvenanceFolder(
        state.provenance, packages, state.patch, readers, readers & state.audience
    )
    folder = project.store.provenance(content.id)
    try:
        content.store(folder)
    except OSError as error:
        say(
            "warning: The commit, the diff and the package versions can't be written to "
            f"{folder}: {error.strerror}."
        )
    return folder.name


def record_image_packages(attempt: Attempt) -> None:
    """Store the versions inside a container, where the launcher's say nothing of the job's."""
    with suppress(OSError):
        records.write(attempt.folder / PACKAGES, Packages(installed_versions()))


def _existing(path: Path) -> Path | None:
    return path if os.path.isfile(path) else None


@dataclass(frozen=True)
class RecordedCode:
    """What is recorded of an attempt's code."""

    snapshot: Path | None = None
    commit: str | None = None
    branch: str | None = None
    dirty: bool | None = None
    diff: Path | None = None
    folder: str | None = None
    """Where the project is in its repository."""
    omitted: list[str] = field(default_factory=list)
    packages: Path | None = None

    @classmethod
    def of(cls, attempt: Attempt | None) -> "RecordedCode":
        if attempt is None:
            return cls()
        if isinstance(attempt, DoraAttempt):  # Dora clones only a project that has no changes.
            commit = attempt.commit() or ""
            return cls(commit=commit, dirty=False) if _COMMIT.fullmatch(commit) else cls()
        store = Store.of(XP(attempt.xp_folder))
        return _read_recorded(store, attempt.spec.snapshot, attempt.spec.provenance)

    @property
    def gap(self) -> str | None:
        """Why the commit and the diff don't give the code. None if they do, but for `omitted`."""
        if self.dirty is None and self.commit:
            return "its uncommitted changes were not recorded"
        if self.dirty is None:
            return "no commit was recorded"
        if self.dirty and not (self.diff or self.omitted):
            return "it had uncommitted changes, and there is no diff of them"
        return None

    def patch(self) -> bytes:
        return self.diff.read_bytes() if self.diff else b""

    def is_recorded_as(self, other: "RecordedCode") -> bool:
        """Whether both have the same commit and the same diff."""
        with suppress(OSError):
            has_same_commit = (self.commit, self.folder) == (other.commit, other.folder)
            return has_same_commit and self.patch() == other.patch()
        return False

    def differs_from(self, other: "RecordedCode") -> bool:
        """Whether they are known to differ: by their snapshots, or else commits and diffs."""
        if self.snapshot and other.snapshot:
            return self.snapshot != other.snapshot
        return not (self.gap or other.gap or self.is_recorded_as(other))


def _read_recorded(
    store: Store, snapshot_id: str | None, provenance_id: str | None
) -> RecordedCode:
    # The ids and the commit go into paths and commands, and the record may be another user's.
    snapshot = store.snapshot(snapshot_id) if snapshot_id and snapshot_id.isalnum() else None
    if not (provenance_id and provenance_id.isalnum()):
        return RecordedCode(snapshot)
    folder, stored = store.provenance(provenance_id), Provenance()
    with suppress(RecordError):
        stored = records.read(folder / Provenance.FILE, Provenance) or stored
    if stored.commit is not None and not _COMMIT.fullmatch(stored.commit):
        stored = Provenance()
    return RecordedCode(
        snapshot=snapshot,
        commit=stored.commit,
        branch=stored.branch,
        dirty=stored.dirty if isinstance(stored.dirty, bool) else None,
        diff=_existing(folder / PATCH),
        folder=stored.folder,
        omitted=stored.omitted,
        packages=_existing(folder / PACKAGES),
    )


_read_recorded_once = functools.lru_cache(maxsize=4096)(_read_recorded)
"""For `orch status --json`, where thousands of XPs share a few."""


def describe_code(store: Store, attempt: Attempt, image: str | None = None) -> dict[str, Any]:
    """Return an attempt's `snapshot`, `commit`, `dirty`, `diff` and `packages` as JSON values.

    Args:
        image: The container that it ran in, if any, which has packages of its own.
    """
    if isinstance(attempt, DoraAttempt):
        code = RecordedCode.of(attempt)
    else:
        code = _read_recorded_once(store, attempt.spec.snapshot, attempt.spec.provenance)
    packages = _existing(attempt.folder / PACKAGES) if image else code.packages
    return {
        "snapshot": code.snapshot and str(code.snapshot),
        "commit": code.commit,
        "dirty": code.dirty,
        "diff": code.diff and str(code.diff),
        "packages": packages and str(packages),
    }


def package_versions(store: Store, attempt: Attempt, image: str | None = None) -> dict[str, str]:
    """Return the versions of "python" and of each package that an attempt had, if known."""
    path = describe_code(store, attempt, image)["packages"]
    with suppress(RecordError):
        if packages := path and records.read(path, Packages):
            return packages.versions
    return {}
