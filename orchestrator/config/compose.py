"""The composer: from overrides to an XP's config and signature."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ..errors import UsageError
from ..experiment import schema
from ..experiment.config import ABSENT, Config, Exclusions, resolved, to_dictconfig, value_at
from ..secrets import envfile
from ..text import shorten
from .builtin import BUILT_IN_SOLVERS
from .changing_keys import ChangingKeys
from .composed import Composed
from .explanations import explain
from .fast import edits
from .fast.differences import Differences
from .fast.templates import ConfigTemplate, Variant
from .hydra_loader import UNSPECIFIED, HydraSession
from .hydra_section import (
    CALL,
    changed_settings,
    signed_settings,
    with_hydra_section,
    without_hydra_config,
)
from .lending import Loan
from .location import ConfigLocation, PrimaryConfig
from .overrides import chooses_option, group_of, is_mapping, key_of, quoted_keys, with_stand_ins
from .programs import override_for, program_in, without_program
from .signature import ChangedKey, changes, digest, share_clock
from .simplification import simplify
from .unlisted import with_settings_added, without_added_section

__all__ = ["UNSPECIFIED", "Composed", "Composer"]

FAST_SWITCH = "ORCH_FAST_COMPOSE"
"""The environment variable that, set to 0, makes Hydra compose every XP."""


@dataclass
class _DoraSection:
    """The keys of the config's `dora` section that orch checks."""

    dir: str | PurePath | None = None
    exclude: list[str] | None = None


class Composer:
    """Composes the XPs of one project.

    Hydra runs once for each choice of groups, and again when its files change. The package `fast`
    derives the XPs from that, and leaves to Hydra whatever it isn't sure of.

    Args:
        location: The project.
        exclude: Patterns in place of the config's `dora.exclude`.
        version_base: Hydra's. It may be `UNSPECIFIED`.
        job_name: Hydra's.
        fast: If False, or if ORCH_FAST_COMPOSE is 0, Hydra composes every XP.
        signs_as_dora: Dora counts an option of `hydra/...` that the project has, and never one of
            Hydra's settings. Otherwise those count that change what a job computes.
    """

    def __init__(
        self,
        location: ConfigLocation,
        *,
        exclude: Sequence[str] | None = None,
        version_base: Any = "1.3",
        job_name: str = "app",
        fast: bool = True,
        signs_as_dora: bool = False,
    ) -> None:
        self._signs_as_dora = signs_as_dora
        self.location, self._given_exclude = location, exclude
        self._version_base, self._job_name = version_base, job_name
        self._fast = fast and os.environ.get(FAST_SWITCH) != "0"
        self._is_steady = False
        self.groups: frozenset[str] = frozenset()
        location.import_modules()
        self._start()

    def _primary(self) -> PrimaryConfig:
        config = self.location.config
        return PrimaryConfig(str(config.parent), config.name, self._job_name, self._version_base)

    def _start(self) -> None:
        """Forget all that was composed, and compose the defaults."""
        self._has_started, self._environment = False, envfile.environment()
        self._templates: dict[tuple[str, ...], ConfigTemplate] = {}
        self._differences: dict[tuple[ConfigTemplate, ConfigTemplate], Differences] = {}
        self._refused_choices: set[tuple[str, ...]] = set()
        self._is_group: dict[str, bool] = {}
        self._hydra_changes: dict[tuple[ConfigTemplate, ConfigTemplate], Config] = {}
        self._excluded = Exclusions([])
        self._changing_keys = ChangingKeys(self._excluded)
        with self._explaining_errors([], {}):
            self._hydra = HydraSession(self._primary())
            self.groups = frozenset(self._hydra.groups())
            self.solvers = frozenset(self._hydra.options_of("solver"))
        self._lends = self.location.entry.runs_solver and self.groups.issuperset(Loan.GROUPS)
        template = self._template(())
        self.defaults, self.default_choices = template.cfg, template.choices
        if CALL in str([template.config.get("dora"), template.config.get("slurm")]):
            config = with_hydra_section(template.config, template.hydra, self.location.root)
            self.defaults = to_dictconfig(config)
        exclude = self._given_exclude
        if exclude is None:
            exclude = schema.load(_DoraSection, resolved(self.defaults, "dora"), "dora.").exclude
        self.exclude = self._excluded.patterns = [*(exclude or []), "dora.*", "slurm.*"]
        self._has_started = True

    def _is_outdated(self, environment: dict[str, str]) -> bool:
        if not self._has_started or self._hydra.files.have_changed():
            return True
        return self._hydra.calls_resolvers and environment != self._environment

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Look for changed files and variables on entry, and not for each XP composed inside."""
        if self._is_steady:
            yield
            return
        environment = envfile.environment()
        if self._is_outdated(environment):
            self._start()
        else:
            self._environment = environment  # The next group to be read may call a resolver.
        self._is_steady = True
        try:
            with without_hydra_config():
                yield
        finally:
            self._is_steady = False

    def compose(self, overrides: Sequence[str]) -> Composed:
        """The XP that these overrides give. Raises UsageError if they give none.

        A mandatory group that they leave open is skipped. `Composed.require_complete` refuses that.
        """
        if not self._is_steady:
            with self.steady():
                return self.compose(overrides)
        if named := program_in(overrides):
            if not self.location.runs(named):  # The caller hasn't asked `Project.for_xp`.
                raise UsageError(
                    f"This works only on the project's own code, not on {shorten(named.text)!r}. "
                    f"Leave out {named.key}."
                )
            overrides = without_program(overrides)
        overrides = simplify(overrides, self.groups, names_xps=self.location.expands_signatures)
        for override in overrides:
            self._check(override)
        overrides = self._without_forced_choices(overrides)
        overrides = with_settings_added(overrides, partial(self._chosen_defaults, overrides))
        choices = self._signed_choices(overrides)
        variant, path, changed = self._derive(self._template(choices), overrides)
        changed = without_added_section(changed, overrides)
        delta = [
            ChangedKey(group, option, option)
            for group, _, option in (choice.partition("=") for choice in choices)
            if not self._excluded[group]
        ]
        delta += self._changing_keys.corrected(changed, variant, path)
        if variant.template is not variant.base and not self._signs_as_dora:
            delta += self._changed_hydra_settings(variant, path)
        quoted = [key for override in overrides if "{" in override for key in quoted_keys(override)]
        if program := self.location.program:
            delta.insert(0, ChangedKey(program.key, program.text, program.text))
            overrides = [override_for(program), *overrides]
        shown = [[sys.intern(change.key), change.written] for change in delta if not change.implied]
        return Composed(overrides, digest(delta, quoted), shown, variant, path, self.location)

    def _changed_hydra_settings(self, variant: Variant, path: str) -> list[ChangedKey]:
        """The changes of Hydra's own settings that are signed."""
        pair = (variant.base, variant.template)
        changed = self._hydra_changes.get(pair)
        if changed is None:
            changed = changed_settings(variant.base.hydra, variant.template.hydra)
            if path != "hydra":  # Other XPs have the same template.
                self._hydra_changes[pair] = changed
        may_be_read = variant.template.calls_hydra or CALL in "".join(variant.overrides)
        signed = signed_settings(changed, variant.frozen() if may_be_read else {})
        return [
            ChangedKey(key, value, value, implied=key.startswith("hydra.runtime."))
            for key, value in signed.items()
            if not self._excluded[key]
        ]

    def slurm_apart(self) -> Config | None:
        """The defaults' `Composed.slurm`. None if the config's `slurm` section is all orch's."""
        return None

    def offers(self, solver: str) -> bool:
        """Whether this option of `solver` can be chosen, be it the project's or a built-in one."""
        is_lent = self._lends and solver in BUILT_IN_SOLVERS and "model" in self.default_choices
        return "solver" in self.default_choices and (is_lent or solver in self.solvers)

    def options_of(self, group: str) -> list[str]:
        """The options of a config group. Any other key has none."""
        return self._hydra.options_of(group)

    def excludes(self, key: str) -> bool:
        """Whether signatures ignore a dotted key."""
        return self._excluded[key]

    def files(self) -> list[str]:
        """The config files that have been read, for the defaults and for any XP so far."""
        return self._hydra.files.paths()

    def files_with(self, key: str, overrides: Sequence[str]) -> frozenset[str]:
        """The names of the configs that set a dotted key, among those that the overrides choose."""
        return frozenset(self.values_by_file(key, overrides))

    def values_by_file(self, key: str, overrides: Sequence[str]) -> dict[str, Any]:
        """What each of those configs gives the key, in the order in which they are merged."""
        choices = tuple(override for override in overrides if chooses_option(override, self.groups))
        values = ((name, value_at(content, key)) for name, content in self._template(choices).parts)
        return {name: value for name, value in values if value is not ABSENT}

    def _check(self, override: str) -> None:
        """Refuse an override that Hydra would take, but that can't mean what its author wants."""
        name = key_of(override)
        if name in ("dora.dir", "dora.exclude"):
            ending = ", or set ORCH_DIR." if name == "dora.dir" else "."
            raise UsageError(
                f"{override} can't be set for one XP, since it holds for the whole project. "
                f"Edit it in {self.location.config}{ending}"
            )
        key, _, value = override.partition("=")
        group = key.replace(".", "/")
        if group != key and group in self.groups and not value.startswith("{"):
            raise UsageError(
                f"{key} would be replaced by plain text. "
                f"To choose an option, write {group}={value}."
            )
        if name == "slurm" and (quoted := quoted_keys(override)):
            raise UsageError(
                f"slurm has the key {shorten(quoted[0])!r}, "
                "which names no setting or sbatch option."
            )

    def _without_forced_choices(self, overrides: list[str]) -> list[str]:
        """Rewrite `++group=option`, which Hydra lacks, to `group=option` or `+group=option`."""
        done: list[str] = []
        for override in overrides:
            if override.startswith("++") and chooses_option(override, self.groups):
                earlier = [other for other in done if chooses_option(other, self.groups)]
                is_listed = self._composes([*earlier, override[2:]])
                choice = override[2:] if is_listed else override[1:]
                done = simplify([*done, choice], self.groups, names_xps=False)
            else:
                done.append(override)
        return done

    def _chosen_defaults(self, overrides: Sequence[str]) -> Config:
        """The config that the overrides' choices of groups give."""
        return self._template(tuple(filter(self._changes_defaults_list, overrides))).config

    def _is_plain_choice(self, override: str) -> bool:
        return override.partition("=")[0] in self.groups

    def _signed_choices(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """The overrides that choose the defaults which the signature is taken against."""
        choices = list(filter(self._is_plain_choice, overrides))
        if not self._signs_as_dora:
            choices = [choice for choice in choices if not choice.startswith("hydra/")]
        adds_group = any(
            override.startswith("+") and chooses_option(override, self.groups)
            for override in overrides
        )
        if not adds_group or self._composes(choices):
            return tuple(choices)
        # A choice inside a group that `+group` adds counts as that group does: by its values.
        kept: list[str] = []
        for choice in sorted(choices, key=lambda choice: (key_of(choice).count("/"), choice)):
            if self._composes([*kept, choice]):
                kept.append(choice)
        return tuple(kept)

    def _derive(
        self, base: ConfigTemplate, overrides: list[str]
    ) -> tuple[Variant, str, list[ChangedKey]]:
        """The XP's config, the path that gave it, and how it differs from `base`."""
        variant = self._variant(base, overrides) if self._fast and not base.needs_hydra else None
        if variant is None:
            template = self._load(overrides, base.config)
            share_clock(base.cfg, template.cfg, base.config)
            changed = changes(base.cfg, template.cfg, base.config, template.config, self.exclude)
            return Variant(template, base, []), "hydra", list(changed)
        if (plain := self._plain_changes(variant)) is not None:
            return variant, "fast", plain
        changed = changes(base.cfg, variant.cfg(), base.config, variant.config(), self.exclude)
        return variant, "omegaconf", list(changed)

    def _changes_defaults_list(self, override: str) -> bool:
        group = group_of(override)
        if group not in self._is_group:
            self._is_group[group] = self._hydra.is_group(group)
        return self._is_group[group] and not is_mapping(override)

    def _variant(self, base: ConfigTemplate, overrides: list[str]) -> Variant | None:
        """The XP without Hydra. None if Hydra has to apply the overrides, or to refuse them."""
        choices: list[str] = []
        values: list[str] = []
        try:
            for override in overrides:
                if self._changes_defaults_list(override):
                    choices.append(override)
                else:
                    edits.parse(override)  # Before a composition is spent on the groups.
                    values.append(override)
            template = self._template(tuple(choices))
            template.edited(values)
        except Exception:
            return None
        template.check_expansion(values)
        return Variant(template, base, values)

    def _plain_changes(self, variant: Variant) -> list[ChangedKey] | None:
        """The changes without OmegaConf. None if it has to resolve the values or refuse them."""
        pair = (variant.base, variant.template)
        try:
            if pair not in self._differences:
                self._differences[pair] = Differences(*pair)
            return self._differences[pair].of(variant)
        except Exception:
            return None

    def _composes(self, choices: Sequence[str]) -> bool:
        key = tuple(choices)
        if key not in self._refused_choices:
            try:
                self._template(key)
            except UsageError:
                self._refused_choices.add(key)
        return key not in self._refused_choices

    def _template(self, choices: tuple[str, ...]) -> ConfigTemplate:
        """What Hydra composes for these choices of groups."""
        if choices not in self._templates:
            # The order counts only where groups are added or removed.
            key = tuple(sorted(choices)) if all(map(self._is_plain_choice, choices)) else choices
            if key not in self._templates:
                self._templates[key] = self._load(choices, {})
            self._templates[choices] = self._templates[key]
        return self._templates[choices]

    def _load(self, overrides: Sequence[str], defaults: Config) -> ConfigTemplate:
        """Let Hydra compose. An error suggests the keys of `defaults`."""
        readable = [with_stand_ins(override, self.groups) for override in overrides]
        with self._explaining_errors(overrides, defaults):
            composition = self._hydra.compose(readable, self._loan(overrides))
        return ConfigTemplate(composition, self._excluded)

    def _loan(self, overrides: Sequence[str]) -> Loan | None:
        """What a composition with these overrides may take from the built-in recipes."""
        return Loan.to(self.location.config, self.solvers, overrides) if self._lends else None

    @contextmanager
    def _explaining_errors(self, overrides: Sequence[str], defaults: Config) -> Iterator[None]:
        """Turn Hydra's and OmegaConf's errors into UsageError."""
        config = self.location.config
        try:
            yield
        except RecursionError:
            raise UsageError(
                f"{config} can't be composed: a file's `defaults` lead back to it. Break the cycle."
            ) from None
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            TypeError,  # Hydra 1.4 raises it for a list of options that are numbers.
            OSError,
        ) as error:
            raise UsageError(explain(error, config, overrides, defaults, self.groups)) from None
