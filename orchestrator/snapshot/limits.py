"""Refusing a snapshot that is too large, with the settings that would make it fit."""

import json
import math
from collections import Counter, defaultdict
from pathlib import PurePosixPath

from ..errors import UsageError
from ..project.git import pattern_for
from ..project.project import Project
from ..text import count, printable
from .sources import MODULE_SUFFIXES, SourceFile, SourceListing

MB = 1_000_000
_FILES_SHOWN = 8


def check_limits(project: Project, listing: SourceListing) -> None:
    """Raise `UsageError` if the sources are too many or too large for a snapshot."""
    settings, total = project.snapshot, sum(source.size for source in listing.sources)
    if not listing.complete:
        lines = [
            f"The code snapshot of {project.root} would hold more than the limit of "
            f"{count(settings.max_files, 'file')}. The fullest folders so far:",
            *_fullest_folders(listing),
            "The largest files so far:",
            *_largest_files(listing)[:3],
            *_advice(project, _crowded(project, listing), f"max_files = {settings.max_files * 5}"),
        ]
    elif total > settings.max_mb * MB:
        patterns = _bulky(project, listing, excess=total - settings.max_mb * MB)
        lines = [
            f"The code snapshot of {project.root} would take {_megabytes(total)}, and the limit is "
            f"{settings.max_mb:g} MB. The largest files:",
            *_largest_files(listing),
            *_advice(project, patterns, f"max_mb = {math.ceil(total * 1.2 / MB)}"),
        ]
    else:
        return
    raise UsageError("\n".join(lines))


def _megabytes(size: float) -> str:
    return f"{size / MB:,.1f} MB"


def _largest_files(listing: SourceListing) -> list[str]:
    largest = sorted(listing.sources, key=lambda source: -source.size)[:_FILES_SHOWN]
    return [
        f"  {_megabytes(source.size):>10}  {printable(source.name)}"
        for source in largest
        if source.size >= min(MB, largest[0].size) / 10
    ]


def _fullest_folders(listing: SourceListing) -> list[str]:
    names = [source.name for source in listing.sources]
    folders = Counter(name.partition("/")[0] if "/" in name else "." for name in names)
    return [f"  {number:>10,}  {printable(folder)}/" for folder, number in folders.most_common(3)]


def _excludable(project: Project, sources: list[SourceFile]) -> dict[str, list[SourceFile]]:
    """Return what could be left out, by pattern: the widest folders without code, and files."""
    code = [
        source.name
        for source in sources
        if source.name.endswith(MODULE_SUFFIXES) or project.config.parent in source.path.parents
    ]
    with_code = {folder for name in code for folder in PurePosixPath(name).parents}
    by_pattern = defaultdict(list)
    for source in sources:
        if not source.name.endswith(MODULE_SUFFIXES):
            widest_first = reversed(PurePosixPath(source.name).parents[:-1])
            folder = next((folder for folder in widest_first if folder not in with_code), None)
            pattern = f"{pattern_for(str(folder))}/" if folder else pattern_for(source.name)
            by_pattern[pattern].append(source)
    return by_pattern


def _crowded(project: Project, listing: SourceListing) -> list[str]:
    """Return the patterns that each cover over a tenth of the files."""
    by_pattern = _excludable(project, listing.sources)
    threshold = len(listing.sources) / 10
    return [pattern for pattern, sources in by_pattern.items() if len(sources) > threshold]


def _bulky(project: Project, listing: SourceListing, excess: float) -> list[str]:
    """Return a few patterns that together save `excess` bytes. Empty if none do."""
    sizes = Counter[str]()
    for pattern, sources in _excludable(project, listing.sources).items():
        sizes[pattern] = sum(source.size for source in sources)
    patterns = []
    for pattern, size in sizes.most_common(20):
        if excess <= 0 and size < project.snapshot.max_mb * MB / 10:
            break
        patterns.append(pattern)
        excess -= size
    return patterns if excess <= 0 else []


def _advice(project: Project, patterns: list[str], higher_limit: str) -> list[str]:
    if project.bare and patterns:
        advice = "Jobs still reach files that are left out, by relative paths. Put this in"
        return [f"{advice} {project.root / '.gitignore'}, which needs no repository:", *patterns]
    if project.builtin:
        return [
            "Submit from a folder that holds less, "
            "or start a project with `orch init` to choose what is left out."
        ]
    file = project.root / "pyproject.toml"
    table = [*project.declaration, "[tool.orch.snapshot]"]
    if not patterns:
        advice = f"List what is not code under `exclude`, or raise the limit, in {file}:"
        return [advice, *table, higher_limit]
    return [
        "Jobs still reach files that are left out, by paths relative to the project. "
        f"Put this in {file}:",
        *table,
        f"exclude = {json.dumps([*project.snapshot.exclude, *patterns], ensure_ascii=False)}",
        "Or add those patterns to .gitignore if git doesn't track the files, "
        f"or raise the limit with {higher_limit}.",
    ]
