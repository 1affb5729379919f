"""`orch tag` and `orch note`."""

from ..errors import UsageError
from ..experiment import annotations
from ..experiment.annotations import Note
from ..states.lookup import ProjectLike
from ..states.status import Status
from ..util.progress import tracked
from .query.catalog import matching
from .query.query import Conditions
from .targets import Target, one_xp


def tag(
    target: Target,
    *tags: str,
    remove: bool = False,
    where: Conditions = None,
    project: ProjectLike = None,
) -> dict[str, list[str]]:
    """Add tags to XPs, or take them off. Their signatures stay as they are.

    Args:
        target: A signature, a grid, a status or a listing.
        *tags: Without any, nothing changes.
        remove: Whether to take the tags off.
        where: Conditions that the XPs must meet, as for `ls`.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        The tags that each XP has afterwards, by its signature.

    Raises:
        UsageError: If a tag is malformed, or there is no such XP.
    """
    annotations.check_tags(tags)
    name = target if isinstance(target, str) else None
    if remove and not tags:
        raise UsageError(f"Name the tags to remove. `orch tag {name or 'SIG'}` lists them.")
    xps = [xp for xp in matching([target], where, (), project) if xp.folder.is_dir()]
    if not xps:
        problem = "has no XP that meets the condition" if where else "has no XP"
        if name:
            raise UsageError(f"{name} {problem}. `orch ls {name}` lists them.")
        raise UsageError(f"What is to be tagged {problem}.")
    if tags:
        with tracked("Tagging", xps) as tagging:
            for xp in tagging:
                annotations.change_tags(xp.folder, tags, remove)
    return {xp.sig: annotations.tags_of(xp.folder) for xp in xps}


def note(
    sig: str | Status,
    text: str | None = None,
    *,
    remove: int | None = None,
    project: ProjectLike = None,
) -> list[Note]:
    """Add a note to an XP, or remove one. Its signature stays as it is.

    Args:
        sig: The XP, by its status, its signature, a unique start of that, or a job id.
        text: The note to add.
        remove: The number of the note to remove.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        The notes that the XP has afterwards.

    Raises:
        UsageError: If there is no such XP or note, or both `text` and `remove` are given.
    """
    xp = one_xp(sig, project)
    if text is not None and remove is not None:
        raise UsageError(
            "Either add a note or remove one. To replace a note, do one after the other."
        )
    if text is not None:
        annotations.add_note(xp.folder, text)
    if remove is not None:
        annotations.remove_note(xp.folder, remove)
    return annotations.notes_of(xp.folder)
