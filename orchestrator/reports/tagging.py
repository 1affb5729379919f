"""`orch tag` and `orch note`, as functions."""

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
    """Tag an XP, or those of a grid or a listing that meet the condition. Gives each signature's tags then."""
    annotations.check_tags(tags)
    named = target if isinstance(target, str) else None
    if remove and not tags:
        raise UsageError(f"Name the tags to remove. `orch tag {named or 'SIG'}` lists them.")
    xps = [xp for xp in matching([target], where, (), project) if xp.folder.is_dir()]
    if not xps:
        problem = f"has no XP{' that meets the condition' * bool(where)}"
        raise UsageError(
            f"{named} {problem}. `orch ls {named}` lists them."
            if named
            else f"What is to be tagged {problem}."
        )
    with tracked("Tagging", xps if tags else []) as each:
        for xp in each:
            annotations.change_tags(xp.folder, tags, remove)
    return {xp.sig: annotations.tags_of(xp.folder) for xp in xps}


def note(
    sig: str | Status,
    text: str | None = None,
    *,
    remove: int | None = None,
    project: ProjectLike = None,
) -> list[Note]:
    """Add a note to an XP, or remove the one with this number. Gives the notes that it then has."""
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
