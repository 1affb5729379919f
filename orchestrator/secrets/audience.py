"""Who can read a file, and keeping a copy of it from everyone else."""

import functools
import operator
import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_ACL_VERSION, _ACL_ENTRY, _NO_ID = struct.pack("<I", 2), struct.Struct("<HHI"), 0xFFFFFFFF
_OWNER_TAG, _USER_TAG, _GROUP_TAG, _NAMED_GROUP_TAG, _OTHERS_TAG = 0x01, 0x02, 0x04, 0x08, 0x20
_HAS_ACLS = hasattr(os, "getxattr")


@dataclass(frozen=True)
class Audience:
    """Those who may read something besides this user: everyone, one group, or nobody."""

    is_everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Audience") -> "Audience":
        """Those who are in both. Two different groups may have nobody in common."""
        if self.is_everyone or self == other:
            return other
        return self if other.is_everyone else NOBODY

    @property
    def label(self) -> str:
        """A name that tells apart equal copies for different readers. Empty for everyone."""
        if self.is_everyone:
            return ""
        return f"user-{os.getuid()}" if self.group is None else f"group-{self.group}"

    def limit(self, path: Path | str, mode: int | None = None) -> None:
        """Close a file or folder to all others. It gets at most `mode`, by default its own."""
        if self.is_everyone:
            if mode is not None:
                os.chmod(path, mode)
            return
        status = os.stat(path)
        widest = stat.S_IMODE(status.st_mode) if mode is None else mode
        mode = widest & ~0o007
        if self.group is not None and self.group != status.st_gid:
            rights_of_others = widest & 0o007  # Which the group's members have had so far.
            mode = (mode & ~0o070) | (rights_of_others << 3)
            with suppress(OSError):
                os.chown(path, -1, self.group)
        if os.stat(path).st_gid != self.group:
            mode &= ~0o070
        elif stat.S_ISDIR(status.st_mode):
            mode |= stat.S_ISGID  # What is made in it gets its group.
        if _HAS_ACLS:
            with suppress(OSError):
                os.removexattr(path, _ACL)  # From the folder above, it may let in anyone.
        os.chmod(path, mode)

    def create(self, path: Path) -> None:
        """Make an empty file that is closed from the start, since a reader could keep it open."""
        path.touch(exist_ok=False)
        if not self.is_everyone:
            usual = stat.S_IMODE(path.stat().st_mode)  # As the umask has it.
            path.unlink()
            path.touch(0o600, exist_ok=False)
            self.limit(path, usual)

    def limit_for_good(self, path: Path) -> None:
        """`limit`, and close what is made in a folder afterwards, even if that is moved out."""
        if self.is_everyone:
            return
        self.limit(path)
        mode = path.stat().st_mode
        entries = [(_OWNER_TAG, 0o7), (_GROUP_TAG, mode >> 3 & 0o7), (_OTHERS_TAG, 0)]
        acl = _ACL_VERSION + b"".join(
            _ACL_ENTRY.pack(tag, rights, _NO_ID) for tag, rights in entries
        )
        if _HAS_ACLS and stat.S_ISDIR(mode):
            with suppress(OSError):  # Without ACLs, the folder alone keeps others out.
                os.setxattr(path, _DEFAULT_ACL, acl)


EVERYONE, NOBODY = Audience(is_everyone=True), Audience()


def common_to(audiences: Iterable[Audience]) -> Audience:
    """Those who are in all the audiences."""
    return functools.reduce(operator.and_, audiences, EVERYONE)


def _acl_of(path: Path | str) -> list[tuple[int, int, int]]:
    """The tag, the rights and the user's or group's id of each entry of a file's ACL."""
    if _HAS_ACLS:
        with suppress(OSError):
            return list(_ACL_ENTRY.iter_unpack(os.getxattr(path, _ACL)[len(_ACL_VERSION) :]))
    return []


def own_audience(path: Path | str) -> Audience:
    """Who may read a file or enter a folder, whatever is above it. A missing one is open to all."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return EVERYONE
    except OSError:
        return NOBODY
    right = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    group_may, others_may = status.st_mode & (right << 3), status.st_mode & right
    if not group_may:
        return NOBODY
    # With an ACL, the mode's bits for the group are only the most that its entries can give.
    acl = _acl_of(path)
    denied = {tag for tag, rights, _ in acl if not rights & right}
    if denied.isdisjoint((_USER_TAG, _GROUP_TAG, _NAMED_GROUP_TAG)):
        return EVERYONE if others_may else Audience(group=status.st_gid)
    if others_may or _USER_TAG in denied:  # Someone is singled out, who may be in any group.
        return NOBODY
    groups = [group for tag, rights, group in acl if tag == _NAMED_GROUP_TAG and rights & right]
    return Audience(group=groups[0]) if groups else NOBODY


class Audiences:
    """Who may read the copies of files that go into one folder.

    A private folder above a file counts like the file's own mode, unless the copy is in it too.
    """

    def __init__(self, destination: Path) -> None:
        real = Path(os.path.realpath(destination))
        self._folders = dict.fromkeys(map(str, (real, *real.parents)), EVERYONE)
        self._real_folders: dict[str, str] = {}

    def _of_folder(self, real: str) -> Audience:
        if real not in self._folders:
            self._folders[real] = own_audience(real) & self._of_folder(os.path.dirname(real))
        return self._folders[real]

    def of_folder(self, folder: Path | str) -> Audience:
        """Who may read a copy of something in this folder, as far as the folder decides."""
        name = os.fspath(folder)
        if name not in self._real_folders:
            self._real_folders[name] = os.path.realpath(name)
        return self._of_folder(self._real_folders[name])

    def of(self, path: Path | str) -> Audience:
        """Who may read a copy of this file or folder."""
        if os.path.isdir(path):
            return self.of_folder(path)
        target = os.path.realpath(path) if os.path.islink(path) else path
        return own_audience(target) & self.of_folder(os.path.dirname(target))


def audience_for(destination: Path, sources: Iterable[Path | str]) -> Audience:
    """Who may read something in the folder `destination` that is made from all the sources."""
    return common_to(map(Audiences(destination).of, sources))
