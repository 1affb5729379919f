"""`orch tag` and `orch note`, as functions."""

from ..errors import UsageError
from ..experiment import annotations
from ..experiment.annotations import Note
from ..experiment.project import find_project
from ..progress import tracked
from .lookup import ProjectLike, find_xp, select
from .query.catalog import ls


def tag(
    target: str, *tags: str, remove: bool = False, where: str | None = None, project: ProjectLike = None
) -> dict[str, list[str]]:
    """Tag an XP, or a grid's XPs that meet the condition. Gives the tags that each signature then has."""
    annotations.check_tags(tags)
    if remove and not tags:
        raise UsageError(f"Name the tags to remove. `orch tag {target}` lists them.")
    project = find_project(project)
    sigs = ls(target, where=where, columns="sig", project=project).sigs if where else [target]
    xps = [xp for xp in select(sigs, project) if xp.folder.is_dir()]
    if not xps:
        raise UsageError(
            f"{target} has no XP{' that meets the condition' * bool(where)}. `orch ls {target}` lists them."
        )
    with tracked("Tagging", xps if tags else []) as each:
        for xp in each:
            annotations.change_tags(xp.folder, tags, remove)
    return {xp.sig: annotations.tags_of(xp.folder) for xp in xps}


def note(sig: str, text: str | None = None, *, remove: int | None = None, project: ProjectLike = None) -> list[Note]:
    """Add a note to an XP, or remove the one with this number. Gives the notes that it then has."""
    xp = find_xp(find_project(project).store, sig)
    if text is not None:
        annotations.add_note(xp.folder, text)
    if remove is not None:
        annotations.remove_note(xp.folder, remove)
    return annotations.notes_of(xp.folder)
