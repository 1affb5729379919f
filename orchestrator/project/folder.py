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
from ..experiment.entries import Program
from ..experiment.files import CONFIG_BESIDE_DORA
from ..experiment.project_record import CONFIRMATION, RECORD, ProjectIdentity, Sameness
from ..experiment.store import Provenance, Store
from ..experiment.xp import XP
from ..text import say
from ..util import records
from . import git
from .pyproject import table_above

OTHERS = "projects"
"""The folder, within the first project's XP folder, of those of later projects."""


def checkout_at(root: Path) -> dict[str, int]:
    """The folder with its inode, as `ProjectIdentity.checkouts` has it."""
    try:
        return {str(root): root.stat().st_ino}
    except OSError:
        return {str(root): 0}


def _git(root: Path, *arguments: str) -> str | None:
    """What git prints. None if it fails, or has no repository there."""
    with suppress(git.GitError):
        if git.may_have_repository(root):
            return git.git(root, *arguments).strip()
    return None


def _without_access(url: str) -> str:
    """A repository's URL without its protocol and login, in which two clones may differ."""
    address = re.sub(r"^(\w+://)?([^/]*@)?", "", url)
    return address.replace(":", "/").rstrip("/").removesuffix(".git")


def _with_git(identity: ProjectIdentity) -> ProjectIdentity:
    """The identity with its repository's root commits and origin, which take git to find."""
    if identity.builtin or identity.bare:
        return identity
    root = Path(identity.root)
    place = _git(root, "rev-parse", "--is-shallow-repository", "--show-prefix")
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
    """The project's `id` in a list, if it has one. None if this folder declares no project."""
    with suppress(OrchError, OSError):
        declared_in, table = table_above(root) or (None, None)
        if declared_in == root and isinstance(table, dict):
            return [table["id"]] if isinstance(table.get("id"), str) else []
    return None


def _identity_at(root: Path) -> ProjectIdentity:
    return _with_git(ProjectIdentity(checkout_at(root), _declared_ids(root) or []))


def _match(record: ProjectIdentity, here: ProjectIdentity) -> Sameness:
    """Compare with a record, whose last checkout may have got an id or a repository since."""
    match, root = record.match(here), Path(record.root)
    is_still_there = checkout_at(root).items() <= record.checkouts.items()
    if match is Sameness.SAME or record.builtin or record.bare or not is_still_there:
        return match
    today = _identity_at(root)
    return record.joined(dataclasses.replace(today, ids=record.ids or today.ids)).match(here)


def _read(folder: Path) -> ProjectIdentity | None:
    """The folder's record. A damaged one counts as none, and is made anew from the attempts."""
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
    elif os.access(root, os.R_OK) and _declared_ids(root) is None:
        maker.builtin = not spec.main
        maker.bare = Program.of_main(spec.main) is not None
    with suppress(RecordError):
        made_from = records.read(
            Store.of(xp).provenance(spec.provenance or "none") / Provenance.FILE, Provenance
        )
        if made_from and re.fullmatch("[0-9a-f]+", made_from.commit or "") and not maker.commits:
            commits = _git(Path(here.root), "rev-list", "--max-parents=0", str(made_from.commit))
            folder = f"{made_from.folder}/" if made_from.folder not in (None, "", ".") else ""
            maker.commits = [f"{commit}:{folder}" for commit in (commits or "").split()]
    return maker


def _from_attempts(store: Store, here: ProjectIdentity) -> ProjectIdentity | None:
    """The project of a folder without a record: the last that any attempt there names."""
    attempts = []
    for sig in store.sigs():
        with suppress(RecordError):
            last = store.xp(sig).attempts()[-1:]
            attempts += [attempt for attempt in last if attempt.spec.project]
    attempts.sort(key=lambda attempt: attempt.spec.created)
    latest = {(attempt.spec.project, attempt.spec.main): attempt for attempt in attempts}
    newest_first = sorted(latest.values(), key=lambda attempt: -attempt.spec.created)
    makers = [_maker_of(XP(attempt.xp_folder), attempt.spec, here) for attempt in newest_first]
    if not makers:
        return None
    owner = makers[0]
    for maker in makers[1:]:
        if maker.match(owner) is Sameness.SAME:
            owner = dataclasses.replace(maker.joined(owner), name=owner.name, mixed=owner.mixed)
        else:
            owner.mixed = True
    return owner


def _seen_from(folder: Path, here: ProjectIdentity) -> ProjectIdentity:
    """`here`, with the folder's place in the project if it has one."""
    if not folder.is_relative_to(here.root):
        return here
    place = str(folder.relative_to(here.root))
    # The built-in project's root is the current folder, which may be above another project's.
    is_by_chance = (here.builtin or here.bare) and place != "outputs"
    return here if is_by_chance else dataclasses.replace(here, store=place)


def _remember(folder: Path, record: ProjectIdentity) -> None:
    with suppress(OSError):  # The folder may be a colleague's, or its disk full.
        records.write(folder / RECORD, record)


def _refusal(folder: Path, record: ProjectIdentity, here: ProjectIdentity) -> UsageError:
    """The error for a folder that may or may not be this project's, with both ways out."""
    # The built-in project is what one gets by standing in the wrong folder.
    elsewhere = (
        f"  If you meant that project, run the command in {record.root}, "
        "or in Python pass project=\n"
    )
    return UsageError(
        f"The XP folder {folder} belongs to {record}, and this is {here}. "
        "Nothing was read or changed.\n"
        f"{elsewhere if here.builtin else ''}"
        f"  If they are one project, run the command once with {CONFIRMATION}={record.name}\n"
        "  If not, give this one a folder of its own: "
        f"mkdir -p {shlex.quote(str(folder / OTHERS / here.name))}"
    )


def _accept(folder: Path, record: ProjectIdentity, here: ProjectIdentity) -> Path:
    """Return the folder. If the user has confirmed it, record that they needn't do so again."""
    if record.is_confirmed():
        _remember(folder, record.joined(_with_git(here)))
    return folder


def _inner_folder(folder: Path, here: ProjectIdentity) -> Path | None:
    """The folder that the project has been given within another's, if any."""
    by_name = {
        name: _read(folder / OTHERS / name) for name in sorted(records.names_in(folder / OTHERS))
    }
    if here.name in by_name and by_name[here.name] is None:
        return folder / OTHERS / here.name
    recorded = {folder / OTHERS / name: record for name, record in by_name.items() if record}
    matching = [inner for inner, record in recorded.items() if record.surely_is(here)]
    if recorded and not matching:
        here = _with_git(here)
        matching = [
            inner for inner, record in recorded.items() if _match(record, here) is Sameness.SAME
        ]
    return _accept(matching[0], recorded[matching[0]], here) if matching else None


def is_bare(folder: Path) -> bool:
    """Whether an XP folder is that of a folder without a project, which has run programs."""
    record = _read(folder)
    return record is not None and record.bare


def _bare_folder(folder: Path, here: ProjectIdentity) -> Path | None:
    """The inner folder that a folder without a project got when it first ran a program."""
    inner = folder / OTHERS / dataclasses.replace(here, builtin=False, bare=True, name="").name
    return inner if is_bare(inner) else None


def own_folder(folder: Path, here: ProjectIdentity) -> Path:
    """Where this project's XPs are: `folder`, or a folder within it if it is another project's.

    Raises UsageError if it may be either: in a new folder, the project would train everything anew.
    """
    stored, seen = _read(folder), _seen_from(folder, here)
    if here.builtin and (bare_folder := _bare_folder(folder, here)):
        return bare_folder
    is_ours = stored is not None and stored.surely_is(seen)
    # The built-in project's record also names folders that have since become projects.
    is_outgrown = stored is not None and stored.builtin and not here.builtin
    if (is_outgrown or not is_ours) and (inner := _inner_folder(folder, here)):
        return inner
    if stored and is_ours:
        return _accept(folder, stored, seen)
    if stored is None and (seen.store is not None or not Store(folder).sigs()):
        return folder
    here = _with_git(seen)
    record = stored or _from_attempts(Store(folder), here)
    if record is None:
        return folder
    match = _match(record, here)
    if match is Sameness.UNSURE:
        raise _refusal(folder, record, here)
    if stored is None:  # So that the attempts are read only once.
        _remember(folder, record.joined(here) if match is Sameness.SAME else record)
    if match is Sameness.SAME:
        return _accept(folder, record, here)
    inner = folder / OTHERS / here.name
    say(f"note: {folder} belongs to {record}, so this project's XPs go to {inner}.")
    return inner


def claim_folder(folder: Path, here: ProjectIdentity) -> None:
    """Record that the folder, which `own_folder` has chosen, is this project's."""
    here = _with_git(_seen_from(folder, here))
    folder.mkdir(parents=True, exist_ok=True)
    if _read(folder) is None:
        first = dataclasses.replace(here, mixed=bool(Store(folder).sigs()))
        if records.create(folder / RECORD, first):
            return
    record = _read(folder)
    if record and _match(record, here) is not Sameness.SAME:
        raise UsageError(
            f"The XP folder {folder} has just been taken by {record}. Run the command again."
        )
    joined = record.joined(here) if record else here
    if joined != record:
        _remember(folder, joined)


def identity_for_mirror(store: Store, root: Path) -> ProjectIdentity:
    """The project of a running job, mostly from its XP folder, since its root may have moved."""
    record = _read(store.folder) or _identity_at(root)
    return dataclasses.replace(
        record, ids=_declared_ids(root) or record.ids, store=None, mixed=False
    )
