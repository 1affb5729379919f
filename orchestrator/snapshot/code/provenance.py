"""Where an attempt's code came from: the commit, the diff and the package versions, stored once per content."""

import dataclasses
import functools
import hashlib
import json
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import OrchError, RecordError
from ...experiment.attempt import Attempt
from ...experiment.store import Provenance, Store
from ...project.project import Project
from ...secrets.audience import Audience, audience_for
from ...text import say
from ...util import records
from . import drafts

RECORD, PATCH, PACKAGES = Provenance.FILE, "diff.patch", "packages.json"


@dataclass
class Packages:
    versions: dict[str, str]


def _stated_version(metadata: Path) -> str | None:
    with suppress(OSError):
        if match := re.search(rb"(?m)^Version: *(\S+)", metadata.read_bytes()):
            return match[1].decode(errors="replace")
    return None


def installed_versions() -> dict[str, str]:
    """Python's version and each package's. Installers put both name and version in a folder's name, so few are read."""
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


def _is_whole(folder: Path, provenance: Provenance, packages: Packages, patch: bytes) -> bool:
    try:
        stored = (
            records.read(folder / RECORD, Provenance),
            records.read(folder / PACKAGES, Packages),
        )
        return stored == (provenance, packages) and (
            not patch or (folder / PATCH).read_bytes() == patch
        )
    except (RecordError, OSError):
        return False


def _store(
    folder: Path,
    provenance: Provenance,
    packages: Packages,
    patch: bytes,
    of_root: Audience,
    of_patch: Audience,
) -> None:
    drafts.mark_used(folder)
    if _is_whole(folder, provenance, packages, patch):
        return
    with drafts.draft_in(folder.parent) as draft:
        of_root.limit_for_good(draft)
        if patch:
            of_patch.create(draft / PATCH)
            (draft / PATCH).write_bytes(patch)
        records.write(draft / PACKAGES, packages)
        records.write(draft / RECORD, provenance)
        if not drafts.publish(draft, folder) and not _is_whole(folder, provenance, packages, patch):
            for name in os.listdir(draft):
                os.replace(draft / name, folder / name)


def record_provenance(project: Project) -> str:
    """Store what is known of the project's code and environment, and return its id. It never raises for either."""
    from .changes import Changes, find_changes

    try:
        changes = find_changes(project)
    except OrchError as error:
        say(f"warning: The commit and the diff are not recorded. {error}")
        changes = Changes()
    provenance = Provenance(
        changes.commit, changes.branch, changes.folder, changes.dirty, changes.omitted
    )
    packages = Packages(installed_versions())
    of_root = audience_for(project.store.provenance("new"), [project.root])
    of_patch = of_root & changes.audience
    text = json.dumps([records.FORMAT, dataclasses.asdict(provenance), packages.versions])
    text += of_root.label + of_patch.label  # What is stored for other readers can't serve.
    folder = project.store.provenance(
        hashlib.sha256(text.encode() + changes.patch).hexdigest()[: drafts.ID_DIGITS]
    )
    try:
        _store(folder, provenance, packages, changes.patch, of_root, of_patch)
    except OSError as error:
        say(
            f"warning: The commit, the diff and the package versions can't be written to {folder}: {error.strerror}."
        )
    return folder.name


@functools.lru_cache(maxsize=4096)
def _described(store: Store, snapshot: str | None, provenance: str | None) -> dict[str, Any]:
    described: dict[str, Any] = dict.fromkeys(("snapshot", "commit", "dirty", "diff", "packages"))
    if snapshot:
        described["snapshot"] = str(store.snapshot(snapshot))
    if provenance:
        folder = store.provenance(provenance)
        with suppress(RecordError):
            if stored := records.read(folder / RECORD, Provenance):
                described["commit"] = stored.commit if isinstance(stored.commit, str) else None
                described["dirty"] = stored.dirty if isinstance(stored.dirty, bool) else None
        for key, name in (("diff", PATCH), ("packages", PACKAGES)):
            described[key] = str(folder / name) if os.path.isfile(folder / name) else None
    return described


def _id(value: object) -> str | None:
    return value if isinstance(value, str) and value.isalnum() else None


def record_image_packages(attempt: Attempt) -> None:
    """In a container, where the launcher's packages say nothing of the job's."""
    with suppress(OSError):
        records.write(attempt.folder / PACKAGES, Packages(installed_versions()))


def describe_code(store: Store, attempt: Attempt, image: str | None = None) -> dict[str, Any]:
    """An attempt's `snapshot`, `commit`, `dirty`, `diff` and `packages`, as JSON values. None for what isn't known."""
    spec = attempt.spec
    described = dict(_described(store, _id(spec.snapshot), _id(spec.provenance)))
    if image:  # It ran in this container, which has packages of its own.
        own = attempt.folder / PACKAGES
        described["packages"] = str(own) if os.path.isfile(own) else None
    return described


def package_versions(store: Store, attempt: Attempt, image: str | None = None) -> dict[str, str]:
    """The versions of "python" and of each package that the attempt had. Empty if they aren't known."""
    with suppress(RecordError):
        path = describe_code(store, attempt, image)["packages"]
        packages = records.read(path, Packages) if path else None
        if packages and isinstance(packages.versions, dict):
            return {name: str(version) for name, version in packages.versions.items()}
    return {}
