"""`orch share` and `orch import`: XPs' overrides as text, in the format of `dora export`."""

import base64
import binascii
import json
import textwrap
import zlib

from ..errors import UsageError
from ..project.discovery import find_project
from ..project.privacy import may_publish
from ..project.shared import overrides_of
from ..scheduling.expand import Declared, expand
from ..scheduling.identify import identify
from ..scheduling.notes import on_equivalent_xps
from ..scheduling.reconciler import Reconciler
from ..states.lookup import ProjectLike
from ..states.status import Status
from ..text import say, shorten
from .launcher import MAX_XPS

MAX_BYTES = 16 << 20
"""The most that the text may have, and unpack to."""


def share(*sigs: str, project: ProjectLike = None) -> str:
    """Return a text that gives these XPs to someone who has the same project.

    It holds their overrides, and no results.

    Args:
        sigs: The XPs' signatures.
        project: The project, or a folder in it. By default, that of the current folder.

    Raises:
        UsageError: If an XP is unknown, or has a credential in its overrides.
    """
    project = find_project(project)
    xps = [overrides_of(project, sig) for sig in sigs]
    for sig, overrides in zip(sigs, xps, strict=True):
        if not may_publish(overrides):
            raise UsageError(
                f"XP {sig} has a credential in its overrides, which the text would give away. "
                "Put the credential in .env, and declare the XP with ${oc.env:NAME} in its place."
            )
    packed = zlib.compress(json.dumps(xps).encode())
    return textwrap.fill(base64.b64encode(packed).decode())


def _is_list_of_overrides(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _unpack(text: str) -> list[list[str]]:
    """Return the overrides of each XP in a shared text."""
    too_large = UsageError(
        f"The text holds more than {MAX_BYTES >> 20} MiB or {MAX_XPS:,} XPs. Share fewer at a time."
    )
    if len(text) > MAX_BYTES:
        raise too_large
    letters, unpacker = "".join(text.lstrip("\ufeff").split()), zlib.decompressobj()
    try:
        data = unpacker.decompress(base64.b64decode(letters, validate=True), MAX_BYTES)
        if unpacker.unconsumed_tail:
            raise too_large
        xps = json.loads(data) if unpacker.eof and not unpacker.unused_data else None
    except (binascii.Error, zlib.error, ValueError, RecursionError):
        xps = None
    if not isinstance(xps, list) or not all(map(_is_list_of_overrides, xps)):
        given = repr(shorten(letters, 30)) if letters else "The empty input"
        raise UsageError(
            f"{given} is not what `orch share` or `dora export` prints, or is cut short. "
            "Paste all of it."
        )
    if len(xps) > MAX_XPS:
        raise too_large
    return xps


def import_xps(text: str, *, project: ProjectLike = None) -> list[Status]:
    """Make the folders of the XPs in a shared text, so that their signatures resolve.

    Args:
        text: What `share` or `dora export` gave.
        project: The project, or a folder in it. By default, that of the current folder.

    Returns:
        The XPs' statuses. Nothing is submitted.

    Raises:
        UsageError: If the text is not whole, or an XP's overrides don't fit the project.
    """
    declared = [Declared(overrides) for overrides in _unpack(text)]
    project = find_project(project)
    wanted = expand(project, declared, {})
    identify(project, wanted)
    for note in on_equivalent_xps(wanted):
        say(note)
    reconciler = Reconciler(project, "import", wanted)
    reconciler.create_folders()
    return reconciler.observe()
