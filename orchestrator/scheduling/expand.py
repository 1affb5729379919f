"""From declarations to the XPs that are wanted: composed, signed, and with their resources."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..config.composed import Composed
from ..config.overrides import key_of
from ..config.programs import program_in
from ..config.resources import Resources
from ..errors import UsageError, did_you_mean, raise_all
from ..experiment.config import ABSENT, Config, leaves, value_at
from ..experiment.entries import Program
from ..experiment.store import SIGNATURE_DIGITS, Store
from ..experiment.xp import XP
from ..project.clusters import resolve_resources
from ..project.privacy import Privacy
from ..project.project import Project
from ..secrets import unresolved
from ..snapshot.fingerprints import config_files_of
from ..text import say
from ..util.memory import collecting_seldom
from ..util.progress import tracked
from .wanted import WantedXP

if TYPE_CHECKING:
    from ..config.compose import Composer

MAX_PROBLEMS = 10
MANY_XPS = 100
_SHORT_PARENT = re.compile(r"""(continue_from|resume_from)=(["']?)([0-9a-f]{1,7})\2""")


@dataclass
class Declared:
    """An XP as a command line or a call of a grid's launcher gives it."""

    overrides: list[str]
    slurm: dict[str, Any] = field(default_factory=dict)
    array: int | None = None
    after: Sequence[str] = ()
    """The handles that it waits for, be they in its overrides or not."""
    handle: str = ""


def overridden_in(section: str, overrides: Sequence[str]) -> Iterator[str]:
    """Yield the keys of a top-level section that the overrides name, singly or in a mapping."""
    for override in overrides:
        if section not in override:
            continue
        first, *rest = key_of(override).split(".")
        if first == section and rest:
            yield rest[0]
        elif first == section:
            from hydra.core.override_parser.overrides_parser import OverridesParser

            value = OverridesParser.create().parse_override(override).value()
            if isinstance(value, dict):
                yield from value


def _line_without_secrets(line: str, variables: Collection[str]) -> str:
    """Rewrite a shell line to read these variables' values from the job's environment."""
    names = {os.environ[name]: name for name in sorted(variables) if os.environ.get(name)}
    if not any(value in line for value in names):
        return line
    longest_first = sorted(names, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", line)
    return "eval " + "".join(
        f'"${{{names[part]}?}}"' if part in names else shlex.quote(part) for part in parts if part
    )


def _setup_without_secrets(setup: list[Any], config: Config) -> list[Any]:
    """Keep the values that `slurm.setup` has interpolated from variables out of the job script."""
    written = value_at(config, "slurm.setup")
    literal_lines = written if isinstance(written, list) else []
    if setup == literal_lines:
        return setup
    variables = set(re.findall(r"oc\.env:\s*([A-Za-z_]\w*)", str(config)))
    return [
        _line_without_secrets(line, variables)
        if isinstance(line, str) and line not in literal_lines
        else line
        for line in setup
    ]


def _with_references(resources: Resources, config: Config, given: Collection[str]) -> Resources:
    """Put back the references to `.env` in the settings that come from the config.

    The time limit stays resolved, since orch computes with it.
    """
    written = config.get("slurm")
    values = {
        key: unresolved(value, written.get(key) if isinstance(written, dict) else written, config)
        for key, value in vars(resources).items()
        if key not in ("time", "setup", *given)
    }
    return replace(resources, **values)


def _slurm_section(composed: Composed) -> dict[str, Any]:
    """Return the config's resolved `slurm` settings."""
    configured = composed.slurm
    if configured is None:
        configured = composed.resolved(["slurm"]).get("slurm") or {}
    if not isinstance(configured, dict):
        raise UsageError(f"slurm is {configured!r}, but must be a mapping of settings.")
    if configured.get("setup") and isinstance(configured["setup"], list):
        return configured | {"setup": _setup_without_secrets(configured["setup"], composed.config)}
    return configured


def resources_of(
    project: Project,
    composed: Composed,
    flags: Mapping[str, Any],
    slurm: Mapping[str, Any],
    cache: dict[str, Resources],
) -> Resources:
    """Return an XP's resources. As in Dora, overrides win over `slurm`, and that over `flags`.

    Args:
        project: The XP's project, as `Project.for_xp` gives it.
        composed: The XP's config.
        flags: The settings that the command gives.
        slurm: The settings that the grid file gives.
        cache: Lets the XPs that ask for the same resources share one object.
    """
    configured, inherited = _slurm_section(composed), project.inherited_config
    named = set(overridden_in("slurm", composed.overrides))
    overridden = {key: value for key, value in configured.items() if key in named}
    if project.slurm_defaults is not None:
        configured = project.slurm_defaults | overridden
    asked = {**flags, **slurm, **overridden}
    cache_key = repr((configured, asked, inherited is None))
    if cache_key not in cache:
        given = {*flags, *slurm} - named
        if inherited:
            configured = _slurm_section(inherited) | configured
        resources = resolve_resources(configured, project.profile, asked, project.root)
        if inherited:
            resources = _with_references(resources, inherited.config, given)
        cache[cache_key] = _with_references(resources, composed.config, given)
    return cache[cache_key]


def with_whole_signature(project: Project, override: str) -> str:
    """Complete an abbreviated signature of a parent, which would otherwise make another XP."""
    match = _SHORT_PARENT.fullmatch(override)
    if not match or not project.expands_signatures or (project.root / match[3]).exists():
        return override
    return f"{match[1]}={project.store.find(match[3]).sig}"


class _Locator:
    """Gives each config of one command its XP, also if two hashes start with the same digits."""

    def __init__(self, store: Store, count: int) -> None:
        self._store = store
        self._digests: dict[str, str] = {}
        # One listing costs less than two failed reads for each XP of a large grid.
        self._stored = None
        if count >= MANY_XPS:
            self._stored = {sig[:SIGNATURE_DIGITS] for sig in store.sigs()}

    def locate(self, digest: str) -> XP:
        sig = digest[:SIGNATURE_DIGITS]
        is_free = self._stored is not None and sig not in self._stored and sig not in self._digests
        xp = self._store.xp(sig) if is_free else self._store.locate(digest, self._digests)
        self._digests[xp.sig] = digest
        return xp


class Composers(ExitStack):
    """The composer of each program that a command meets. They are steady until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.by_program: dict[Program | None, Composer] = {}

    def of(self, project: Project) -> "Composer":
        """Return the composer of a project that `Project.for_xp` gave."""
        if project.program not in self.by_program:
            composer = project.composer()
            self.enter_context(composer.steady())
            self.by_program[project.program] = composer
        return self.by_program[project.program]


def _config_files(project: Project) -> list[str] | None:
    if not project.has_config_files:
        return None
    return config_files_of(project, os.path.relpath(project.config.parent, project.root))


def expand(
    project: Project, declared: Sequence[Declared], flags: Mapping[str, Any]
) -> list[WantedXP]:
    """Compose the declared XPs, and return each once, in the order of declaration.

    Raises:
        UsageError: With all the problems that were found, up to `MAX_PROBLEMS`.
    """
    wanted_xps = each_once(expand_each(project, declared, flags))
    check_input_keys(project, wanted_xps)
    return wanted_xps


def each_once(wanted_xps: Iterable[WantedXP]) -> list[WantedXP]:
    """Return the XPs without the repeats that `expand_each` gives."""
    return list({id(wanted): wanted for wanted in wanted_xps}.values())


def expand_each(
    project: Project, declared: Sequence[Declared], flags: Mapping[str, Any]
) -> list[WantedXP]:
    """Return the XP of each declaration. Those of one XP all give the object of the first."""
    wanted_xps = []
    programs = [program_in(declaration.overrides) for declaration in declared]
    project.prepare_for([program for program in programs if program])
    locator = _Locator(project.store, len(declared))
    resources_cache: dict[str, Resources] = {}
    by_key: dict[tuple[str, str], WantedXP] = {}
    problems: dict[str, None] = {}
    files_by_program: dict[Program | None, list[str] | None] = {}
    composers = Composers()
    with composers, collecting_seldom(), tracked("Composing", declared) as declarations:
        for declaration, program in zip(declarations, programs, strict=True):
            owner = project.for_program(program)
            composer = composers.of(owner)
            if program not in files_by_program:
                files_by_program[program] = _config_files(owner)
            config_files = files_by_program[program]
            try:
                overrides = [with_whole_signature(owner, text) for text in declaration.overrides]
                composed = composer.compose(overrides)
                composed.require_complete()
                resources = resources_of(owner, composed, flags, declaration.slurm, resources_cache)
                settings = composed.settings(owner)
                xp = locator.locate(composed.digest)
            except UsageError as error:
                problems[str(error)] = None
                if len(problems) >= MAX_PROBLEMS:
                    break
                continue
            wanted = WantedXP(xp, composed, settings, resources, declaration.array, config_files)
            wanted_xps.append(by_key.setdefault(wanted.key, wanted))
            if wanted_xps[-1].resources != resources:
                say(
                    f"XP {xp.sig} is declared twice, with different slurm settings. "
                    "The first ones count."
                )
    raise_all(list(problems))
    files = [file for composer in composers.by_program.values() for file in composer.files()]
    privacy = Privacy(project, files)
    for wanted in wanted_xps:
        wanted.privacy = privacy
    return wanted_xps


def check_input_keys(project: Project, wanted_xps: Sequence[WantedXP]) -> None:
    """Refuse a mistyped key in `[tool.orch] inputs`, which would leave its data unwatched."""
    composed = [wanted.composed for wanted in wanted_xps] if project.inputs else []
    configs = [xp.config for xp in composed if not program_in(xp.overrides)]
    for key in project.inputs if configs else ():
        is_used = any(value_at(config, key) is not ABSENT for config in configs)
        if not is_used and not _is_in_some_option(project, key):
            hint = did_you_mean(key, dict(leaves(configs[0])))
            raise UsageError(
                f"[tool.orch] inputs lists {key!r}, but the config has no such key.{hint} "
                "Correct it."
            )


def _is_in_some_option(project: Project, key: str) -> bool:
    """Whether a file of the key's config group, chosen or not, has a key of that name."""
    group, _, rest = key.partition(".")
    files = (project.config.parent / group).rglob("*.yaml") if rest else ()
    name = re.compile(rf"\b{re.escape(key.rpartition('.')[2])}\s*:")
    return any(name.search(file.read_text(errors="replace")) for file in files)
