"""The files that an attempt ran: from its snapshot, or rebuilt from its commit and diff."""

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import RecordError
from ..project.git import GitError, git, split
from ..util import records
from .contents import RECORD, Contents
from .provenance import RecordedCode

LINK, SUBMODULE = "120000", "160000"
_BLOBS_PER_CALL = 200


class Unavailable(Exception):
    """Why an attempt's files can't be had in one way."""


class TreeFile(NamedTuple):
    """A file or a link in a `Tree`."""

    mode: str
    """As git writes it."""
    digest: str
    """For a link in a snapshot, its target."""
    size: int


@dataclass
class Tree:
    """A project's files at one time, by their paths."""

    files: dict[str, TreeFile]
    read: Callable[[Sequence[str]], dict[str, bytes]]
    """Returns the content of these files, less those that are damaged."""
    partial: bool = False
    live: list[str] = field(default_factory=list)
    """As in `Contents`."""


def snapshot_tree(code: RecordedCode) -> Tree:
    """Return the files of an attempt's snapshot, or raise `Unavailable`."""
    if code.snapshot is None:
        raise Unavailable("it has no snapshot")
    try:
        contents = records.read(code.snapshot / RECORD, Contents)
    except RecordError as error:
        raise Unavailable(str(error)) from None
    if contents is None:
        raise Unavailable("its snapshot has been deleted")
    if contents.id != code.snapshot.name:
        raise Unavailable(f"{code.snapshot / RECORD} has been changed")
    files = {
        name: TreeFile("100755" if is_executable else "100644", digest, size)
        for name, (digest, size, is_executable) in contents.files.items()
    }
    files |= {name: TreeFile(LINK, target, len(target)) for name, target in contents.links.items()}
    read = partial(_read_snapshot, code.snapshot, files)
    return Tree(files, read, contents.partial, contents.live)


def _read_snapshot(
    folder: Path, files: dict[str, TreeFile], names: Sequence[str]
) -> dict[str, bytes]:
    contents = {}
    for name in names:
        if files[name].mode == LINK:
            contents[name] = os.fsencode(files[name].digest)
            continue
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if hashlib.sha256(content).hexdigest() == files[name].digest:
                contents[name] = content
    return contents


def git_tree(code: RecordedCode, roots: Sequence[Path], scratch: Path) -> Tree:
    """Rebuild an attempt's files from its commit and diff, or raise `Unavailable`.

    Args:
        roots: Checkouts that may have the commit. Their repositories are only read.
        scratch: A folder to create, for a repository that borrows their objects.
    """
    if code.gap:
        raise Unavailable(code.gap)
    scratch.mkdir()
    variables = {"GIT_DIR": str(scratch)}
    run = partial(git, scratch, "-c", f"core.hooksPath={os.devnull}", variables=variables)
    try:
        object_format = ["--object-format=sha256"] if len(code.commit or "") == 64 else []
        run("init", "--quiet", "--bare", "--template=", *object_format)
        (scratch / "objects" / "info" / "alternates").write_bytes(_object_folders(roots))
        listing = _rebuild(run, code)
    except GitError as error:
        raise Unavailable(f"git can't rebuild its code ({' '.join(str(error).split())})") from None
    prefix = "" if code.folder in (None, ".") else f"{code.folder}/"
    files = {}
    for line in listing:
        about, _, name = line.partition("\t")
        mode, _, digest, size = about.split()
        if name.startswith(prefix):
            file = TreeFile(mode, digest, int(size) if size.isdecimal() else 0)
            files[name.removeprefix(prefix)] = file
    return Tree(files, partial(_read_blobs, run, files))


def _object_folders(roots: Sequence[Path]) -> bytes:
    """Return a line for each checkout's folder of git objects."""
    lines = b""
    for root in dict.fromkeys(roots):
        with suppress(GitError):
            objects = git(root, "rev-parse", "--git-path", "objects").removesuffix("\n")
            lines += os.fsencode(root / objects) + b"\n"
    return lines


def _rebuild(run: Callable[..., str], code: RecordedCode) -> list[str]:
    """Apply the diff to the commit, and return the lines of `git ls-tree`."""
    tree = f"{code.commit}^{{tree}}"
    if code.commit and not run("rev-parse", "--quiet", "--verify", tree, accept=(0, 1, 128)):
        raise Unavailable(
            f"its commit {code.commit[:10]} is not in the project's repository (try `git fetch`)"
        )
    run("read-tree", code.commit or "--empty")
    if code.diff:
        run("apply", "--cached", "--whitespace=nowarn", str(code.diff))
    return split(run("ls-tree", "-r", "-l", "-z", run("write-tree").strip()))


def _read_blobs(
    run: Callable[..., str], files: dict[str, TreeFile], names: Sequence[str]
) -> dict[str, bytes]:
    wanted = list(dict.fromkeys(files[name] for name in names))
    blobs = {
        file.digest: f"Subproject commit {file.digest}\n".encode()
        for file in wanted
        if file.mode == SUBMODULE
    }
    # By digest, since git shows an object once, however often it is named.
    sizes = list({file.digest: file.size for file in wanted if file.mode != SUBMODULE}.items())
    for start in range(0, len(sizes), _BLOBS_PER_CALL):
        batch = dict(sizes[start : start + _BLOBS_PER_CALL])
        with suppress(GitError):
            output = io.BytesIO(os.fsencode(run("show", *batch)))
            blobs |= {digest: output.read(size) for digest, size in batch.items()}
    return {name: blobs[files[name].digest] for name in names if files[name].digest in blobs}
