"""Which XP folder is a project's own, where several projects are given the same one."""

import dataclasses
import hashlib
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from ..errors import NewerFormat, OrchError, RecordError, UsageError
from ..experiment.attempt import AttemptSpec
from ..experiment.files import CONFIG_BESIDE_DORA
from ..experiment.project_record import CONFIRMATION, RECORD, Match, ProjectIdentity
from ..experiment.store import Provenance, Store
from ..experiment.xp import XP
from ..text import say
from ..util import records
from . import git
from .pyproject import table_above

OTHERS = "projects"
"""The folder, within the first project's XP folder, of those of later projects."""


def checkout_at(root: Path) -> dict[str, int]:
    try:
        return {str(root): root.stat().st_ino}
    except OSError:
        return {str(root): 0}


def _git(root: Path, *arguments: str) -> str | None:
    """None if git fails, or has no repository there."""
    with suppress(git.GitError):
        if git.may_have_repository(root):
            return git.git(root, *arguments).strip()
    return None


def _without_access(url: str) -> str:
    """A repository's URL without its protocol, user and credential, in which two clones may differ."""
    return (
        re.sub(r"^(\w+://)?([^/]*@)?", "", url).replace(":", "/").rstrip("/").removesuffix(".git")
    )


def _with_git(identity: ProjectIdentity) -> ProjectIdentity:
    root = Path(identity.root)
    place = (
        None
        if identity.builtin
        else _git(root, "rev-parse", "--is-shallow-repository", "--show-prefix")
    )
    if place is None:
        return identity
    is_shallow, _, folder = place.partition("\n")
    commits = _git(root, "rev-list", "--max-parents=0", "HEAD") if is_shallow == "false" else None
    url = _git(root, "config", "remote.origin.url")
    origins = [hashlib.sha256(os.fsencode(_without_access(url))).hexdigest()[:16]] if url else []
    return dataclasses.replace(
        identity,
        commits=[f"{commit}:{folder}" for commit in (commits or "").split()],
        origins=[f"{origin}:{folder}" for origin in origins],
    )


def _declared_ids(root: Path) -> list[str] | None:
    """The project's `id`, if it has one. None if no [tool.orch] declares a project in this folder."""
    with suppress(OrchError, OSError):
        found = table_above(root)
        if found and found[0] == root and isinstance(table := found[1], dict):
            return [table["id"]] if isinstance(table.get("id"), str) else []
    return None


def _identity_at(root: Path) -> ProjectIdentity:
    return _with_git(ProjectIdentity(checkout_at(root), _declared_ids(root) or []))


def _match(record: ProjectIdentity, here: ProjectIdentity) -> Match:
    """Whether `here` is the record's project, whose last checkout may have been given an id or a repository since."""
    match, root = record.match(here), Path(record.root)
    is_still_there = checkout_at(root).items() <= record.checkouts.items()
    if match is Match.SAME or record.builtin or not is_still_there:
        return match
    now = _identity_at(root)
    return record.joined(dataclasses.replace(now, ids=record.ids or now.ids)).match(here)


def _read(folder: Path) -> ProjectIdentity | None:
    """A damaged record counts as none: it is made anew from what the attempts say."""
    try:
        return records.read(folder / RECORD, ProjectIdentity)
    except NewerFormat:
        raise
    except RecordError:
        return None


def _maker_of(xp: XP, spec: AttemptSpec, here: ProjectIdentity) -> ProjectIdentity:
    """The project that submitted an attempt, as far as its path and its commit tell."""
    root = Path(spec.project)
    maker = _identity_at(root)
    if spec.main and (xp.folder / CONFIG_BESIDE_DORA).exists():
        maker.packages = [spec.main.partition(":")[0].rpartition(".")[0]]
    elif not spec.main and os.access(root, os.R_OK) and _declared_ids(root) is None:
        maker.builtin = True
    with suppress(RecordError):
        made_from = records.read(
            Store.of(xp).provenance(spec.provenance or "none") / Provenance.FILE, Provenance
        )
        if made_from and re.fullmatch("[0-9a-f]+", made_from.commit or "") and not maker.commits:
            commits = (
                _git(Path(here.root), "rev-list", "--max-parents=0", str(made_from.commit)) or ""
            )
            folder = f"{made_from.folder}/" if made_from.folder not in (None, "", ".") else ""
            maker.commits = [f"{commit}:{folder}" for commit in commits.split()]
    return maker


def _from_attempts(store: Store, here: ProjectIdentity) -> ProjectIdentity | None:
    """The project of a folder without a record: the one that trained there last. None if no attempt names one."""
    attempts = []
    for sig in store.sigs():
        with suppress(RecordError):
            attempts += [
                attempt for attempt in store.xp(sig).attempts()[-1:] if attempt.spec.project
            ]
    attempts.sort(key=lambda attempt: attempt.spec.created)
    latest = {(attempt.spec.project, attempt.spec.main): attempt for attempt in attempts}
    newest_first = sorted(latest.values(), key=lambda attempt: -attempt.spec.created)
    makers = [_maker_of(XP(attempt.xp_folder), attempt.spec, here) for attempt in newest_first]
    if not makers:
        return None
    owner = makers[0]
    for maker in makers[1:]:
        if maker.match(owner) is Match.SAME:
            owner = dataclasses.replace(maker.joined(owner), name=owner.name, mixed=owner.mixed)
        else:
            owner.mixed = True
    return owner


def _seen_from(folder: Path, here: ProjectIdentity) -> ProjectIdentity:
    """`here`, with the folder's place in the project if it has one."""
    if not folder.is_relative_to(here.root):
        return here
    place = str(folder.relative_to(here.root))
    # The built-in project's root is wherever the user stands, which may be above another project's folder.
    return here if here.builtin and place != "outputs" else dataclasses.replace(here, store=place)


def _remember(folder: Path, record: ProjectIdentity) -> None:
    with suppress(OSError):  # The folder may be a colleague's, or its disk full.
        records.write(folder / RECORD, record)


def _refusal(folder: Path, record: ProjectIdentity, here: ProjectIdentity) -> UsageError:
    # The built-in project is what one gets by standing in the wrong folder.
    elsewhere = f"  If you meant that project, run the command in {record.root}, or in Python pass project=\n"
    return UsageError(
        f"The XP folder {folder} belongs to {record}, and this is {here}. Nothing was read or changed.\n"
        f"{elsewhere if here.builtin else ''}"
        f"  If they are one project, run the command once with {CONFIRMATION}={record.name}\n"
        f"  If not, give this one a folder of its own: mkdir -p {shlex.quote(str(folder / OTHERS / here.name))}"
    )


def _accept(folder: Path, record: ProjectIdentity, here: ProjectIdentity) -> Path:
    if record.is_confirmed():
        _remember(folder, record.joined(_with_git(here)))
    return folder


def _inner_folder(folder: Path, here: ProjectIdentity) -> Path | None:
    """The folder that the project has been given within another's, if any."""
    found = {
        name: _read(folder / OTHERS / name) for name in sorted(records.names_in(folder / OTHERS))
    }
    if here.name in found and found[here.name] is None:
        return folder / OTHERS / here.name
    recorded = {folder / OTHERS / name: record for name, record in found.items() if record}
    own = [inner for inner, record in recorded.items() if record.surely_is(here)]
    if recorded and not own:
        here = _with_git(here)
        own = [inner for inner, record in recorded.items() if _match(record, here) is Match.SAME]
    return _accept(own[0], recorded[own[0]], here) if own else None


def own_folder(folder: Path, here: ProjectIdentity) -> Path:
    """Where this project's XPs are: `folder`, or a folder within it if it is another project's.

    Raises UsageError if it may be either, since in a folder of its own the same project would train everything again.
    """
    stored, seen = _read(folder), _seen_from(folder, here)
    if stored and stored.surely_is(seen):
        return _accept(folder, stored, seen)
    if inner := _inner_folder(folder, here):
        return inner
    if stored is None and (seen.store is not None or not Store(folder).sigs()):
        return folder
    here = _with_git(seen)
    record = stored or _from_attempts(Store(folder), here)
    if record is None:
        return folder
    match = _match(record, here)
    if match is Match.UNSURE:
        raise _refusal(folder, record, here)
    if stored is None:  # So that the attempts are read only once.
        _remember(folder, record.joined(here) if match is Match.SAME else record)
    if match is Match.SAME:
        return _accept(folder, record, here)
    say(
        f"note: {folder} belongs to {record}, so this project's XPs go to {folder / OTHERS / here.name}."
    )
    return folder / OTHERS / here.name


def claim_folder(folder: Path, here: ProjectIdentity) -> None:
    """Record that the folder, which `own_folder` has chosen, is this project's."""
    here = _with_git(_seen_from(folder, here))
    folder.mkdir(parents=True, exist_ok=True)
    if _read(folder) is None:
        first = dataclasses.replace(here, mixed=bool(Store(folder).sigs()))
        if records.create(folder / RECORD, first):
            return
    record = _read(folder)
    if record and _match(record, here) is not Match.SAME:
        raise UsageError(
            f"The XP folder {folder} has just been taken by {record}. Run the command again."
        )
    if (joined := record.joined(here) if record else here) != record:
        _remember(folder, joined)


def identity_for_mirror(store: Store, root: Path) -> ProjectIdentity:
    """The project of a running job. Its XP folder knows more of it than its root does, which may have moved."""
    record = _read(store.folder) or _identity_at(root)
    return dataclasses.replace(
        record, ids=_declared_ids(root) or record.ids, store=None, mixed=False
    )
