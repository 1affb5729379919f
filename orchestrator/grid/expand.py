"""From declarations to the XPs that are wanted: composed, signed, checked and filtered."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from ..config.compose import Composed, Composer
from ..config.drift import Drift
from ..config.matching import Match
from ..config.overrides import key_of
from ..config.resources import Resources
from ..config.settings import Settings
from ..errors import UsageError, did_you_mean, raise_all
from ..experiment.attempt import TRAIN
from ..experiment.config import ABSENT, Config, leaves, value_at
from ..experiment.store import SIGNATURE_DIGITS
from ..experiment.xp import XP
from ..project.clusters import resolve_resources
from ..project.privacy import Privacy
from ..project.project import Project
from ..scheduling.resuming import Code, Resumption
from ..secrets.secrecy import unresolved
from ..snapshot.inputs import config_files_of
from ..states.names import name_of
from ..text import say
from ..util.memory import collecting_seldom
from ..util.progress import progress_bar
from .launcher import Declared

MAX_PROBLEMS = 10
MANY_XPS = 100


@dataclass
class Wanted:
    xp: XP
    composed: Composed
    settings: Settings | None
    resources: Resources
    array: int | None = None
    drift: Drift = field(default_factory=dict)
    cleared: bool = False
    match: Match | None = None
    """What was found under its own signature."""
    own: XP | None = None
    """If `xp` is an equivalent XP, the XP with this config's own signature."""
    damage: str | None = None
    """Why its frozen config can't be read."""
    config_files: list[str] | None = None
    """The config folder and its fingerprint, from before the config was composed."""
    keeps_drift: bool = False
    """`--on-stale keep` has said that its drift doesn't matter."""
    resumption: Resumption | None = None
    privacy: Privacy | None = None
    """Who may read its records. None if they take nothing from the project's files."""

    @property
    def code(self) -> Code | None:
        """None for the project's present code."""
        return self.resumption.code if self.resumption else None

    @property
    def obstacles(self) -> Drift:
        """Changes of data, variables or code that keep it from going on with its saved work."""
        changes = self.resumption.obstacles if self.resumption else ()
        return {one.subject: {"old": None, "new": one.now, "cause": one.cause} for one in changes}

    @property
    def shown_drift(self) -> Drift:
        return self.obstacles if self.keeps_drift else self.drift | self.obstacles

    @property
    def kind(self) -> str:
        return (self.settings and self.settings.execute_only) or TRAIN


def overridden_in(section: str, overrides: Sequence[str]) -> Iterator[str]:
    """The keys of a top-level section that the overrides name, one by one or in a mapping."""
    for override in overrides:
        first, *rest = key_of(override).split(".")
        if first == section and rest:
            yield rest[0]
        elif first == section and isinstance(
            value := OverridesParser.create().parse_override(override).value(), dict
        ):
            yield from value


def _without_secrets(line: str, variables: Collection[str]) -> str:
    """A set-up line that takes these variables' values from the job's environment, so that no script holds them."""
    names = {os.environ[name]: name for name in sorted(variables) if os.environ.get(name)}
    parts = (
        re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", line)
        if names
        else []
    )
    if len(parts) < 2:
        return line
    return "eval " + "".join(
        f'"${{{names[part]}?}}"' if part in names else shlex.quote(part) for part in parts if part
    )


def _unresolved(resources: Resources, config: Config, given: Collection[str]) -> Resources:
    """What the config takes from `.env` is stored as a reference, but for the time limit, which orch computes with."""
    written = config.get("slurm")
    values = {
        key: unresolved(value, written.get(key) if isinstance(written, dict) else written, config)
        for key, value in vars(resources).items()
        if key not in ("time", "setup", *given)
    }
    return replace(resources, **values)


def resources_of(
    project: Project,
    composed: Composed,
    flags: Mapping[str, Any],
    slurm: Mapping[str, Any],
    known: dict[str, Resources],
) -> Resources:
    """As in Dora, the command's flags are the grid's defaults, and the grid file has the last word.

    XPs that ask for the same share one object, through `known`.
    """
    configured = composed.resolved(["slurm"]).get("slurm") or {}
    if not isinstance(configured, dict):
        raise UsageError(f"slurm is {configured!r}, but must be a mapping of settings.")
    named = set(
        overridden_in("slurm", [override for override in composed.overrides if "slurm" in override])
    )
    if project.slurm_defaults is not None:
        configured = project.slurm_defaults | {
            key: value for key, value in configured.items() if key in named
        }
    if isinstance(setup := configured.get("setup"), list) and setup:
        config = composed.config
        written = config["slurm"].get("setup") if isinstance(config.get("slurm"), dict) else None
        literal = written if isinstance(written, list) else []
        if setup != literal:
            variables = set(re.findall(r"oc\.env:\s*([A-Za-z_]\w*)", str(config)))
            lines = [
                _without_secrets(line, variables)
                if isinstance(line, str) and line not in literal
                else line
                for line in setup
            ]
            configured = {**configured, "setup": lines}
    asked = {**flags, **slurm, **{key: value for key, value in configured.items() if key in named}}
    if (key := repr((configured, asked))) not in known:
        given = {*flags, *slurm} - named
        resources = resolve_resources(configured, project.profile, asked, project.root)
        known[key] = _unresolved(resources, composed.config, given)
    return known[key]


def with_whole_signature(project: Project, override: str) -> str:
    """The start of a signature names the same XP as the whole, so it must not make another XP of its own."""
    match = "_from=" in override and re.fullmatch(
        r"""(continue_from|resume_from)=(["']?)([0-9a-f]{1,7})\2""", override
    )
    if not match or not project.expands_signatures or (project.root / match[3]).exists():
        return override
    return f"{match[1]}={project.store.find(match[3]).sig}"


def expand(
    project: Project, declared: Sequence[Declared], flags: Mapping[str, Any]
) -> list[Wanted]:
    """Each XP once, in the order of declaration. Reports all the problems it finds, up to a limit."""
    composer = project.composer()
    with (
        composer.steady(),
        collecting_seldom(),
        progress_bar("Composing", len(declared)) as advance,
    ):
        wanted = _expand(project, composer, declared, flags, advance)
    privacy = Privacy(project, composer.files())
    for one in wanted:
        one.privacy = privacy
    return wanted


def _expand(
    project: Project,
    composer: Composer,
    declared: Sequence[Declared],
    flags: Mapping[str, Any],
    advance: Callable[[], None],
) -> list[Wanted]:
    known: dict[str, Resources] = {}
    wanted: dict[tuple[str, str], Wanted] = {}
    digests: dict[str, str] = {}
    problems: dict[str, None] = {}
    folder = os.path.relpath(project.config.parent, project.root)
    config_files = None if project.takes_flags else config_files_of(project, folder)
    # One listing costs less than two failed reads for each XP of a large grid.
    started = (
        {sig[:SIGNATURE_DIGITS] for sig in project.store.sigs()}
        if len(declared) >= MANY_XPS
        else None
    )
    for one in declared:
        advance()
        try:
            composed = composer.compose(
                [with_whole_signature(project, override) for override in one.overrides]
            )
            resources = resources_of(project, composed, flags, one.slurm, known)
            sig = composed.digest[:SIGNATURE_DIGITS]
            is_free = started is not None and sig not in started and sig not in digests
            xp = (
                project.store.xp(sig) if is_free else project.store.locate(composed.digest, digests)
            )
            found = Wanted(
                xp,
                composed,
                composed.settings(project),
                resources,
                one.array,
                config_files=config_files,
            )
        except UsageError as error:
            problems[str(error)] = None
            if len(problems) >= MAX_PROBLEMS:
                break
            continue
        digests[xp.sig] = composed.digest
        if wanted.setdefault((xp.sig, found.kind), found).resources != resources:
            say(
                f"XP {xp.sig} is declared twice, with different slurm settings. The first ones count."
            )
    raise_all(list(problems))
    _check_inputs(project, list(wanted.values()))
    return list(wanted.values())


def _check_inputs(project: Project, wanted: Sequence[Wanted]) -> None:
    """A mistyped key would leave its data unwatched. One that only another option of a group has is no mistake."""
    for key in project.inputs if wanted else ():
        if all(
            value_at(one.composed.config, key) is ABSENT for one in wanted
        ) and not _is_in_some_file(project, key):
            hint = did_you_mean(key, dict(leaves(wanted[0].composed.config)))
            raise UsageError(
                f"[tool.orch] inputs lists {key!r}, but the config has no such key.{hint} Correct it."
            )


def _is_in_some_file(project: Project, key: str) -> bool:
    group, _, rest = key.partition(".")
    options = (project.config.parent / group).rglob("*.yaml") if rest else ()
    name = re.compile(rf"\b{re.escape(key.rpartition('.')[2])}\s*:")
    return any(name.search(file.read_text(errors="replace")) for file in options)


def _matches(wanted: Wanted, pattern: str) -> bool:
    delta = wanted.composed.delta
    names = (name_of(delta), " ".join(f"{key}={value}" for key, value in delta))
    glob = pattern.removeprefix("!")
    found = any(fnmatchcase(name, f"*{glob}*") or glob in name for name in names)
    found = found or glob in (
        wanted.xp.sig,
        *wanted.composed.overrides,
    )  # A default value is in no name.
    return found != pattern.startswith("!")


def pick(items: Sequence[Any], index: int) -> Any:
    if not -len(items) <= index < len(items):
        raise UsageError(
            f"There is no XP number {index}: the table has {len(items)}, numbered from 0."
        )
    return items[index]


def select(wanted: list[Wanted], patterns: Sequence[str]) -> list[Wanted]:
    """As in Dora: a name must match every pattern, `!` negates one, and numbers pick rows of what is left."""
    numbers = [pattern for pattern in patterns if re.fullmatch(r"-?[0-9]{1,7}", pattern)]
    kept = [one for one in wanted if all(_matches(one, p) for p in patterns if p not in numbers)]
    if patterns and not kept:
        example = f" Names look like {name_of(wanted[0].composed.delta)!r}." if wanted else ""
        raise UsageError(f"No XP of the grid matches {' '.join(patterns)!r}.{example}")
    rows = dict.fromkeys(pick(range(len(kept)), int(number)) for number in numbers)
    return [kept[row] for row in rows] if numbers else kept
