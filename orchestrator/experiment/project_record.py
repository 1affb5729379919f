"""The record by which an XP folder or a mirror knows its project, and comparing two of them."""

import dataclasses
import hashlib
import os
import re
from dataclasses import dataclass, field
from enum import Enum, auto

RECORD = "orch-project.json"
CONFIRMATION = "ORCH_SAME_PROJECT"
"""The variable in which users name the records that are their project's, where orch can't tell."""
MAX_CHECKOUTS = 50


class Sameness(Enum):
    """Whether two identities are those of one project."""

    SAME = auto()
    OTHER = auto()
    """Beyond doubt, so that it is safe to give the two a folder each."""
    UNSURE = auto()


def new_id() -> str:
    """A value for `id` under [tool.orch]."""
    return os.urandom(8).hex()


def _overlap(first: list[str], second: list[str]) -> bool:
    return not set(first).isdisjoint(second)


def _conflict(first: list[str], second: list[str]) -> bool:
    """Whether both lists say something, and agree on nothing."""
    return bool(first and second) and not _overlap(first, second)


def _is_gone(root: str) -> bool:
    """Whether a folder is missing. A colleague's that this user may not look into is not."""
    try:
        os.stat(root)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


@dataclass
class ProjectIdentity:
    """All that is known of a project. A stored one gathers what each of its checkouts has shown."""

    checkouts: dict[str, int]
    """Each root folder with its inode, which outlasts a rename, or with 0. The latest is last."""
    ids: list[str] = field(default_factory=list)
    """From `id` under [tool.orch]."""
    commits: list[str] = field(default_factory=list)
    """git's root commits, as COMMIT:FOLDER with the project's folder in the repository."""
    origins: list[str] = field(default_factory=list)
    """The same with a hash of the URL that it was cloned from. A shallow clone has only this."""
    packages: list[str] = field(default_factory=list)
    """In a Dora project, the package of its `main`."""
    builtin: bool = False
    bare: bool = False
    """It is a folder that declares no project, and has run programs. Only its place tells it."""
    store: str | None = None
    """Where the XP folder is within the project, if it is."""
    mixed: bool = False
    """The folder is older than its record, and may hold XPs of other projects too."""
    name: str = ""
    """For messages and folders. It stays as it was first made."""

    def __post_init__(self) -> None:
        if self.name:
            return
        root = "" if self.builtin else self.root
        folder = re.sub(r"[^\w.]+", "-", os.path.basename(root), flags=re.ASCII).strip(".-")[:40]
        stem = "built-in" if self.builtin else folder or "project"
        source = " ".join([*(self.ids or [root]), *self.packages])
        self.name = f"{stem}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}"

    @property
    def root(self) -> str:
        """The latest checkout."""
        return next(reversed(self.checkouts), "")

    def __str__(self) -> str:
        if self.builtin:
            return "the built-in project"
        if self.bare:
            return f"the folder {self.root}"
        if self.packages:
            return f"the Dora package {self.packages[-1]} in {self.root}"
        return f"the project {self.root}"

    def is_confirmed(self) -> bool:
        """Whether the user says that this record is that of the present project."""
        return self.name in os.environ.get(CONFIRMATION, "").replace(",", " ").split()

    def surely_is(self, here: "ProjectIdentity") -> bool:
        """Whether `here` is this project by what is quick to find out, whatever git says."""
        if self.is_confirmed():
            return True
        if _conflict(self.packages, here.packages):  # One repository can hold several.
            return False
        if _overlap(self.ids, here.ids) or (self.builtin and here.builtin):
            return True
        if self.store is not None and self.store == here.store:
            return True  # The folder was moved or copied with its project.
        if here.bare and self.builtin:  # Every other folder without a project reads it too.
            return False
        if self.bare and (here.bare or here.builtin):
            return self.root == here.root
        is_known_checkout = any(
            self.checkouts.get(root) == inode for root, inode in here.checkouts.items()
        )
        return is_known_checkout and not _conflict(self.ids, here.ids)

    def _shares_history(self, here: "ProjectIdentity") -> bool:
        return _overlap(self.commits, here.commits) or _overlap(self.origins, here.origins)

    def _is_unrelated_in_git(self, here: "ProjectIdentity") -> bool:
        ours, theirs = ([mark.partition(":")[0] for mark in side.commits] for side in (self, here))
        return _conflict(ours, theirs)

    def _has_moved_to(self, here: "ProjectIdentity") -> bool:
        """Whether a checkout is gone, and `here` has its inode or its name."""
        if here.ids and not self.ids:
            return False  # As after `orch init`, whose folder may well get a deleted one's inode.
        inode, name = here.checkouts.get(here.root), os.path.basename(here.root)
        return any(
            ((known and known == inode) or os.path.basename(root) == name) and _is_gone(root)
            for root, known in self.checkouts.items()
        )

    def _resembles(self, here: "ProjectIdentity") -> bool:
        if self._shares_history(here):
            return True
        if self._is_unrelated_in_git(here):  # Containers give every project the same path.
            return False
        is_same_place = _overlap(list(self.checkouts), list(here.checkouts))
        return is_same_place or _overlap(self.packages, here.packages) or self._has_moved_to(here)

    def match(self, here: "ProjectIdentity") -> Sameness:
        """Whether `here` is the project of this record."""
        if self.surely_is(here):
            return Sameness.SAME
        if self.bare or here.bare:
            is_same_place = self.root == here.root and not self.builtin
            return Sameness.SAME if is_same_place else Sameness.OTHER
        if _conflict(self.packages, here.packages):
            return Sameness.UNSURE
        has_other_id = _conflict(self.ids, here.ids)
        if self._resembles(here):
            return Sameness.UNSURE if has_other_id else Sameness.SAME
        is_surely_other = (has_other_id or self.builtin) and not self.mixed
        return Sameness.OTHER if is_surely_other else Sameness.UNSURE

    def joined(self, here: "ProjectIdentity") -> "ProjectIdentity":
        """This record, with what `here` adds to it."""
        earlier = [
            (root, inode) for root, inode in self.checkouts.items() if root not in here.checkouts
        ]
        are_undeclared = all(side.bare or side.builtin for side in (self, here))
        return dataclasses.replace(
            self,
            checkouts=dict([*earlier, *here.checkouts.items()][-MAX_CHECKOUTS:]),
            ids=sorted({*self.ids, *here.ids}),
            commits=sorted({*self.commits, *here.commits}),
            origins=sorted({*self.origins, *here.origins}),
            packages=sorted({*self.packages, *here.packages}),
            builtin=self.builtin and here.builtin,
            bare=are_undeclared and (self.bare or here.bare),
            store=here.store or self.store,
        )
