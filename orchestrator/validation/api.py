"""`orch validate`: all that is wrong with a config or a grid, found without training or writing."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.composed import Composed
from ..config.overrides import key_of
from ..errors import raise_all
from ..experiment.store import SIGNATURE_DIGITS
from ..grid.handles import handles_in
from ..grid.recipes import ConfigName, as_words
from ..project.discovery import find_project
from ..scheduling.expand import Composers, Declared
from ..states.lookup import ProjectLike
from ..text import count, masked, shorten
from ..util.progress import tracked
from .composing import LenientComposer
from .declarations import declared_by
from .inspector import Inspector
from .targets import ImportTarget, import_problems, targets_of

MAX_PROBLEMS = 100
MAX_NAMED_XPS = 3


@dataclass
class Validation:
    """What `validate` has found."""

    xps: list[str] = field(default_factory=list)
    """Each XP, by the overrides that tell it from the others."""
    problems: dict[str, list[int]] = field(default_factory=dict)
    """Each problem, with the indices of the XPs that have it. A problem in a file has none."""
    sigs: list[str] = field(default_factory=list)
    """The signatures of the XPs that could be composed."""

    def check(self) -> None:
        """Raise a UsageError that tells every problem, if there is any."""
        raise_all([problem + self._which_xps(rows) for problem, rows in self.problems.items()])

    def _which_xps(self, rows: list[int]) -> str:
        if len(self.xps) < 2 or not rows:
            return ""
        if len(rows) == len(self.xps):
            return f"\n    In all {len(rows):,} XPs."
        names = [shorten(self.xps[row], 100) for row in rows[:MAX_NAMED_XPS]]
        if len(rows) > MAX_NAMED_XPS:
            names.append(f"and {len(rows) - MAX_NAMED_XPS:,} more")
        return f"\n    In {len(rows):,} of {count(len(self.xps), 'XP')}: {'; '.join(names)}"


def _labels(declared: Sequence[Declared]) -> list[str]:
    common = set.intersection(*(set(xp.overrides) for xp in declared)) if declared else set()
    distinct = ([word for word in xp.overrides if word not in common] for xp in declared)
    return [masked(" ".join(words)) or "the one with no overrides of its own" for words in distinct]


def _places_by_key(declared: Sequence[Declared], places: Mapping[str, str]) -> dict[str, str]:
    """The file and line of each key whose final value comes from a config file."""
    final = {key_of(override): override for xp in declared[:1] for override in xp.overrides}
    return {key: places[override] for key, override in final.items() if override in places}


def validate(
    arguments: Sequence[str] | os.PathLike[str] = (),
    *,
    config: ConfigName = None,
    slurm: Mapping[str, Any] | None = None,
    imports: bool = True,
    project: ProjectLike = None,
) -> Validation:
    """Find all that is wrong with a config or a grid, without training and without writing.

    Args:
        arguments: The command line `[RECIPE|GRID|FILE.yaml] [OVERRIDES]`.
        config: A recipe's config, by its name or its file.
        slurm: Defaults for the `slurm.*` settings.
        imports: With False, the classes that the config names aren't imported, which is quicker.
        project: The project or its folder. By default, that of the current folder.

    Returns:
        The XPs and their problems. Its `check` raises if there are any.

    Raises:
        UsageError: If no XP can be made out at all.
    """
    project = find_project(project)
    result = Validation()
    places: dict[str, str] = {}

    def note(problems: Iterable[str], rows: Iterable[int] = ()) -> None:
        """Add problems, each with the place of the key that it starts with."""
        for problem in problems:
            key = re.match(r"[\w.]*\w", problem)
            text = masked(f"{places[key[0]]}: {problem}" if key and key[0] in places else problem)
            result.problems[text] = sorted({*result.problems.get(text, ()), *rows})

    declared, override_places = declared_by(as_words(arguments), config, project, note)
    places = _places_by_key(declared, override_places)
    result.xps = _labels(declared)
    problems: list[list[str]] = [[] for _ in declared]
    composed: dict[int, Composed] = {}
    rows_by_target: dict[ImportTarget, list[int]] = {}
    owners = [project.for_xp(xp.overrides) for xp in declared]
    project.prepare_for([owner.program for owner in owners if owner.program])
    with Composers() as composers:
        by_program = {owner.program: owner for owner in owners}
        lenient_composers = {
            program: LenientComposer(owner, composers.of(owner))
            for program, owner in by_program.items()
        }
        with tracked("Composing", declared) as xps:
            for row, xp in enumerate(xps):
                composer = lenient_composers[owners[row].program]
                if lenient := composer.compose(xp.overrides, problems[row]):
                    composed[row] = lenient
        signed = [xp for xp in composed.values() if not handles_in(xp.overrides)]
        result.sigs = list(dict.fromkeys(xp.digest[:SIGNATURE_DIGITS] for xp in signed))
        undecided = {handle for xp in declared for handle in xp.after}
        inspector = Inspector(project, slurm or {}, {*result.sigs, *undecided})
        with tracked("Checking", declared) as xps:
            for row, xp in enumerate(xps):
                if len(result.problems) >= MAX_PROBLEMS:
                    when = f"at {MAX_PROBLEMS} problems, after {count(row, 'XP')}"
                    note([f"Checking stopped {when}. Mend those first."])
                    break
                if row in composed:
                    inspector.inspect(composed[row], xp.slurm, problems[row])
                if row in composed and imports:
                    for target in targets_of(owners[row], composed[row]):
                        rows_by_target.setdefault(target, []).append(row)
                note(problems[row], [row])
    folders = [folder for owner in by_program.values() for folder in owner.import_folders]
    for target, problem in import_problems(project, list(rows_by_target), folders).items():
        note([problem], rows_by_target[target])
    return result
