"""The files that an attempt ran: its snapshot, or its commit and diff rebuilt without touching the repository."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import RecordError
from ...project.git import GitError, git, split
from ...snapshot.code.record import RECORD, Contents
from ...util import records
from ..ran_with import Code

LINK, SUBMODULE = "120000", "160000"
_BLOBS_PER_CALL = 200


class Unavailable(Exception):
    """Why an attempt's files can't be had in one way."""


class Entry(NamedTuple):
    mode: str
    """As git writes it."""
    digest: str
    size: int


@dataclass
class Tree:
    files: dict[str, Entry]
    read: Callable[[Sequence[str]], dict[str, bytes]]
    """The content of these files, less those that are damaged."""
    partial: bool = False
    live: list[str] = field(default_factory=list)


def snapshot_tree(code: Code) -> Tree:
    if (folder := code.snapshot) is None:
        raise Unavailable("it has no snapshot")
    try:
        if (contents := records.read(folder / RECORD, Contents)) is None:
            raise Unavailable("its snapshot has been deleted")
    except RecordError as error:
        raise Unavailable(str(error)) from None
    if contents.id != folder.name:
        raise Unavailable(f"{folder / RECORD} has been changed")
    links = contents.links
    files = {
        name: Entry("100755" if runs else "100644", sha, size)
        for name, (sha, size, runs) in contents.files.items()
    }
    files |= {name: Entry(LINK, target, len(target)) for name, target in links.items()}

    def read(names: Sequence[str]) -> dict[str, bytes]:
        found = {name: os.fsencode(links[name]) for name in names if name in links}
        for name in set(names) - set(links):
            with suppress(OSError):
                if (
                    hashlib.sha256(data := (folder / name).read_bytes()).hexdigest()
                    == files[name].digest
                ):
                    found[name] = data
        return found

    return Tree(files, read, contents.partial, contents.live)


def _object_folders(roots: Iterable[Path]) -> list[Path]:
    found = []
    for root in dict.fromkeys(roots):
        with suppress(GitError):
            found.append(root / git(root, "rev-parse", "--git-path", "objects").removesuffix("\n"))
    return found


def git_tree(code: Code, roots: Sequence[Path], scratch: Path) -> Tree:
    """In a repository of its own in `scratch`, which borrows the objects of those at `roots` and has no remote."""
    if code.gap:
        raise Unavailable(code.gap)
    scratch.mkdir()
    run = partial(
        git, scratch, "-c", f"core.hooksPath={os.devnull}", variables={"GIT_DIR": str(scratch)}
    )
    try:
        is_sha256 = len(code.commit or "") == 64
        run("init", "--quiet", "--bare", "--template=", *["--object-format=sha256"] * is_sha256)
        borrowed = b"".join(os.fsencode(folder) + b"\n" for folder in _object_folders(roots))
        (scratch / "objects" / "info" / "alternates").write_bytes(borrowed)
        if code.commit and not run(
            "rev-parse", "--quiet", "--verify", f"{code.commit}^{{tree}}", accept=(0, 1, 128)
        ):
            raise Unavailable(
                f"its commit {code.commit[:10]} is not in the project's repository (try `git fetch`)"
            )
        run("read-tree", code.commit or "--empty")
        if code.diff:
            run("apply", "--cached", "--whitespace=nowarn", str(code.diff))
        listing = split(run("ls-tree", "-r", "-l", "-z", run("write-tree").strip()))
    except GitError as error:
        raise Unavailable(f"git can't rebuild its code ({' '.join(str(error).split())})") from None
    prefix = "" if code.folder in (None, ".") else f"{code.folder}/"
    files = {}
    for about, _, name in (line.partition("\t") for line in listing):
        mode, _, digest, size = about.split()
        if name.startswith(prefix):
            files[name.removeprefix(prefix)] = Entry(
                mode, digest, int(size) if size.isdecimal() else 0
            )

    def read(names: Sequence[str]) -> dict[str, bytes]:
        found = {
            n: f"Subproject commit {files[n].digest}\n".encode()
            for n in names
            if files[n].mode == SUBMODULE
        }
        # git shows an object once, however often it is named.
        sizes = list(
            {files[name].digest: files[name].size for name in names if name not in found}.items()
        )
        blobs: dict[str, bytes] = {}
        for start in range(0, len(sizes), _BLOBS_PER_CALL):
            batch = dict(sizes[start : start + _BLOBS_PER_CALL])
            with suppress(GitError):
                joined = io.BytesIO(os.fsencode(run("show", *batch)))
                blobs |= {digest: joined.read(size) for digest, size in batch.items()}
        return found | {
            name: blobs[files[name].digest] for name in names if files[name].digest in blobs
        }

    return Tree(files, read)
