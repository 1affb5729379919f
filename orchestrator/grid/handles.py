"""Handles: what stands for an XP in the declarations of others, until its signature is known."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ..config.overrides import QUOTED_TEXT, key_of, quote
from ..errors import UsageError
from ..experiment.edges import XP_PREFIX
from ..text import shorten

PREFIX = "orch_handle_"
_PROJECT_DIGITS, _DIGITS = 6, 22
HANDLE = re.compile(rf"{PREFIX}[0-9a-f]{{{_DIGITS}}}")
_WHOLE_VALUE = re.compile(rf"{QUOTED_TEXT.pattern}|(?<=[=\[,: ])({HANDLE.pattern})(?=[\],}} ]|$)")
_LIKE_A_NUMBER = re.compile(r"[0-9]+(e[0-9]+)?")


class Handle(str):
    """An XP that a grid has declared, or the winner that `best` or `search` is going to choose.

    As a value it stands for the XP's signature, also inside a list, a dict or an f-string. The XP
    that gets the value waits until this one has completed.
    """

    __slots__ = ()

    def __bool__(self) -> bool:
        """Refuse to be tested, since `launcher(a) or launcher(b)` would lose the second XP."""
        raise UsageError(
            "A launcher returns a handle, which is neither true nor false. To declare several XPs "
            "in one expression, put the calls in a list in place of `or`. To ask whether a "
            "variable has a handle, write `is not None`."
        )

    def __getitem__(self, key: Any) -> str:
        raise UsageError("The grid takes a part of a handle. It is no signature yet: use it whole.")

    def path(self, *parts: str | os.PathLike[str]) -> str:
        """Return a value that stands for the XP's folder, or for a file in it.

        The job gets the real path. The signature is the same wherever the XP folder is.

        Args:
            parts: The file's path inside the folder.

        Raises:
            UsageError: If they lead out of the folder.
        """
        inside = PurePosixPath(*parts)
        if inside.is_absolute() or os.path.normpath(inside).partition("/")[0] == "..":
            raise UsageError(
                f"path() was given {shorten(str(inside))!r}, which is outside the XP's folder. "
                'Give a path inside it, as in path("train.bin").'
            )
        return str(PurePosixPath(XP_PREFIX + self, inside))


def project_tag(root: Path | None) -> str:
    """Return what all the handles of a project start with."""
    return PREFIX + hashlib.sha1(os.fsencode(root or "")).hexdigest()[:_PROJECT_DIGITS]


def new_handle(tag: str, identity: str) -> Handle:
    """Return the handle of a declaration. Equal ones have equal handles, in every process."""
    digest = hashlib.sha1(identity.encode(errors="surrogatepass")).hexdigest()
    return Handle(tag + digest[: _DIGITS - _PROJECT_DIGITS])


def handles_in(texts: Iterable[str]) -> list[str]:
    """Return the handles that these texts hold, each once."""
    return list(dict.fromkeys(HANDLE.findall(" ".join(texts))))


def as_handles(given: Iterable[Any], call: str) -> list[str]:
    """Return the handles among a call's arguments, which may be in lists. Refuse anything else."""
    handles = []
    for item in given:
        items = [item] if isinstance(item, str) or not isinstance(item, Iterable) else list(item)
        for handle in items:
            if not isinstance(handle, Handle):
                raise UsageError(
                    f"{call} takes handles, but was given {shorten(repr(handle))}. A handle is "
                    "what a launcher returns when it is called, as in `data = launcher(seed=1)`."
                )
        handles += items
    return handles


def check_use(override: str) -> None:
    """Refuse a handle in a place where it can't be replaced by what it stands for."""
    if PREFIX not in override:
        return
    if override.removeprefix(XP_PREFIX).startswith(PREFIX):
        raise UsageError(
            "A handle was given as an override or a key. Make it a key's value, as in "
            "continue_from=handle, or wait for it with launcher.after(handle)."
        )
    if (section := re.split("[./]", key_of(override))[0]) in ("slurm", "hydra"):
        raise UsageError(
            f"A handle can't be used in the `{section}` settings, which take effect before the job "
            "knows its parents. Pass it under a key of your own."
        )
    if PREFIX in HANDLE.sub("", override):
        raise UsageError(
            f"{key_of(override)} has a part of a handle. It is no signature yet, so use it whole."
        )


def with_signatures(override: str, sigs: Mapping[str, str], is_hydras: bool) -> str:
    """Return an override with signatures in place of those of its handles that have one.

    Args:
        override: The override.
        sigs: The signature of each handle.
        is_hydras: Whether Hydra parses it, which would take a signature such as 1234e567 for a
            number unless it stands in quotes.
    """

    def quoted_if_needed(match: re.Match[str]) -> str:
        is_misread = match[1] and _LIKE_A_NUMBER.fullmatch(sigs.get(match[1], ""))
        return quote(match[0]) if is_misread else match[0]

    if PREFIX not in override:
        return override
    if is_hydras:
        override = _WHOLE_VALUE.sub(quoted_if_needed, override)
    return HANDLE.sub(lambda match: sigs.get(match[0], match[0]), override)
