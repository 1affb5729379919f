"""Refusing a snapshot that is too large, with the settings that would make it fit."""

import json
import math
from collections import Counter
from pathlib import PurePosixPath

from ...errors import UsageError
from ...project.git import pattern_for
from ...project.project import Project
from ...text import count, printable
from .sources import MODULE_SUFFIXES, Listing, Source

MB = 1_000_000
_SHOWN = 8


def _megabytes(size: float) -> str:
    return f"{size / MB:,.1f} MB"


def _parts(project: Project, sources: list[Source]) -> dict[str, list[Source]]:
    """What could be left out, by pattern: the widest folders that hold no code, and single files beside code."""
    config = project.config.parent
    code = {
        source.name
        for source in sources
        if source.name.endswith(MODULE_SUFFIXES) or config in source.path.parents
    }
    with_code = {folder for name in code for folder in PurePosixPath(name).parents}
    parts: dict[str, list[Source]] = {}
    for source in sources:
        if not source.name.endswith(MODULE_SUFFIXES):
            folder = next(
                (
                    f
                    for f in reversed(PurePosixPath(source.name).parents[:-1])
                    if f not in with_code
                ),
                None,
            )
            parts.setdefault(
                f"{pattern_for(str(folder))}/" if folder else pattern_for(source.name), []
            ).append(source)
    return parts


def _to_exclude(project: Project, listing: Listing, excess: float) -> list[str]:
    """Few patterns that together save `excess` bytes, or make room in a listing that stopped. Empty if none do."""
    parts = _parts(project, listing.sources)
    if not listing.complete:
        return [
            pattern
            for pattern, sources in parts.items()
            if len(sources) > len(listing.sources) / 10
        ]
    sizes = Counter(
        {pattern: sum(source.size for source in sources) for pattern, sources in parts.items()}
    )
    patterns = []
    for pattern, size in sizes.most_common(20):
        if excess <= 0 and size < project.snapshot.max_mb * MB / 10:
            break
        patterns.append(pattern)
        excess -= size
    return patterns if excess <= 0 else []


def _advice(project: Project, patterns: list[str], raised: str) -> list[str]:
    if project.builtin:
        return [
            "Submit from a folder that holds less, or start a project with `orch init` to choose what is left out."
        ]
    file = project.root / "pyproject.toml"
    table = "\n".join([*project.declaration, "[tool.orch.snapshot]"])
    if not patterns:
        return [
            f"List what is not code under `exclude`, or raise the limit, in {file}:",
            table,
            raised,
        ]
    return [
        f"Jobs still reach files that are left out, by paths relative to the project. Put this in {file}:",
        table,
        f"exclude = {json.dumps([*project.snapshot.exclude, *patterns], ensure_ascii=False)}",
        f"Or add those patterns to .gitignore if git doesn't track the files, or raise the limit with {raised}.",
    ]


def check_limits(project: Project, listing: Listing) -> None:
    settings, total = project.snapshot, sum(source.size for source in listing.sources)
    excess = total - settings.max_mb * MB
    if listing.complete and excess <= 0:
        return
    largest = sorted(listing.sources, key=lambda source: -source.size)[:_SHOWN]
    files = [
        f"  {_megabytes(source.size):>10}  {printable(source.name)}"
        for source in largest
        if source.size >= min(MB, largest[0].size) / 10
    ]
    if listing.complete:
        lines = [
            f"The code snapshot of {project.root} would take {_megabytes(total)}, and the limit is "
            f"{settings.max_mb:g} MB. The largest files:",
            *files,
        ]
        raised = f"max_mb = {math.ceil(total * 1.2 / MB)}"
    else:
        folders = Counter(
            source.name.partition("/")[0] if "/" in source.name else "."
            for source in listing.sources
        )
        lines = [
            f"The code snapshot of {project.root} would hold more than the limit of "
            f"{count(settings.max_files, 'file')}. The fullest folders so far:",
            *(
                f"  {number:>10,}  {printable(folder)}/"
                for folder, number in folders.most_common(3)
            ),
            "The largest files so far:",
            *files[:3],
        ]
        raised = f"max_files = {settings.max_files * 5}"
    raise UsageError(
        "\n".join([*lines, *_advice(project, _to_exclude(project, listing, excess), raised)])
    )
