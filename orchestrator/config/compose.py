"""From overrides to an XP's config and signature, through Hydra."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ..errors import UsageError, did_you_mean, nearest
from ..experiment import schema
from ..experiment.config import Config, Exclusions, leaves, resolved
from ..secrets import envfile
from ..text import shorten, some
from .builtin import BUILT_IN_SOLVERS, builtin_root
from .composed import Composed
from .fast import edits
from .fast.differences import Differences
from .fast.templates import Template, Variant
from .hydra_files import (
    UNSPECIFIED,
    careful_reading,
    config_groups,
    initialized,
    lending,
    noting_files_with,
    overriding_with,
    shortcuts,
    whole_repository,
)
from .location import ConfigLocation
from .overrides import (
    chooses_option,
    group_of,
    key_of,
    quoted_keys,
    simplify,
    with_stand_ins,
    without_stand_ins,
)
from .overriding import apply_carefully
from .readings import Readings
from .resources import Resources
from .signature import Change, changes, digest, share_clock

__all__ = ["UNSPECIFIED", "Composed", "Composer"]


@dataclass
class _Dora:
    dir: str | PurePath | None = None
    exclude: list[str] | None = None


class Composer:
    """Composes XPs of one project. Hydra runs once for each choice of groups, and again when its files change.

    `exclude` replaces the config's `dora.exclude`. `version_base` and `job_name` are Hydra's, and the first may be
    `UNSPECIFIED`. With `fast=False`, Hydra composes every XP.
    """

    def __init__(
        self,
        location: ConfigLocation,
        *,
        exclude: Sequence[str] | None = None,
        version_base: Any = "1.3",
        job_name: str = "app",
        fast: bool = True,
    ) -> None:
        self.location, self._given_exclude, self._fast = location, exclude, fast
        self._version_base, self._job_name = version_base, job_name
        self._is_steady = False
        location.import_modules()
        self._start()

    def _start(self) -> None:
        self._started, self._readings, self._environment = False, Readings(), envfile.environment()
        self._templates: dict[tuple[str, ...], Template] = {}
        self._differences: dict[tuple[Template, Template], Differences] = {}
        self._refused: set[tuple[str, ...]] = set()
        self._files_with: dict[tuple[str, tuple[str, ...]], frozenset[str]] = {}
        self._is_group: dict[str, bool] = {}
        self._excluded = Exclusions([])
        with self._hydra([]):
            self.groups = frozenset(config_groups())
            repository = whole_repository(self.location.config.name)
            self._group_exists = repository.group_exists
            self.solvers = frozenset(repository.get_group_options("solver"))
        self._lends = self.location.entry.runs_solver and {"solver", "model"} <= self.groups
        self.defaults, self.default_choices = self._template(()).cfg, self._template(()).choices
        own = self._given_exclude
        if own is None:
            own = schema.load(_Dora, resolved(self.defaults, "dora"), "dora.").exclude
        self.exclude = self._excluded.patterns = [*(own or []), "dora.*", "slurm.*"]
        self._started = True

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Look for changes to the files and the environment now, and not again for each XP that is composed inside."""
        if self._is_steady:
            yield
            return
        environment = envfile.environment()
        moved = environment != self._environment
        if (
            not self._started
            or (moved and self._readings.used_resolvers)
            or not self._readings.still_hold()
        ):
            self._start()
        elif moved:
            self._environment, self._differences = environment, {}
            for template in self._templates.values():
                template.forget_answers()
        self._is_steady = True
        try:
            yield
        finally:
            self._is_steady = False

    def compose(self, overrides: Sequence[str]) -> Composed:
        if not self._is_steady:
            with self.steady():
                return self.compose(overrides)
        overrides = simplify(overrides, self.groups, names_xps=self.location.expands_signatures)
        for override in overrides:
            self._check(override)
        overrides = self._without_forced_choices(overrides)
        choices = self._choices(overrides)
        base = self._template(choices)
        variant = self._variant(base, overrides) if self._fast else None
        path, cfg = "fast", None
        if variant is None:
            variant = Variant(self._load(overrides, base.config), base, [])
            path, cfg, config = "hydra", variant.template.cfg, variant.template.config
            share_clock(base.cfg, cfg, base.config)
            found = list(changes(base.cfg, cfg, base.config, config, self.exclude))
        elif (plain := self._plain_changes(variant)) is not None:
            found = plain
        else:
            path = "omegaconf"
            found = list(
                changes(base.cfg, variant.cfg(), base.config, variant.config(), self.exclude)
            )
        delta = [
            Change(group, option, option)
            for group, _, option in (c.partition("=") for c in choices)
        ]
        delta = [change for change in delta if not self._excluded[change.key]] + found
        shown = [[sys.intern(change.key), change.written] for change in delta if not change.implied]
        quoted = [key for override in overrides if "{" in override for key in quoted_keys(override)]
        return Composed(overrides, digest(delta, quoted), shown, variant, path, cfg)

    def offers(self, solver: str) -> bool:
        """Whether this option of `solver` can be chosen, be it the project's or a built-in recipe."""
        is_lent = self._lends and solver in BUILT_IN_SOLVERS and "model" in self.default_choices
        return "solver" in self.default_choices and (is_lent or solver in self.solvers)

    def _lending(self, overrides: Sequence[str]) -> AbstractContextManager[None]:
        if not self._lends:
            return nullcontext()
        folder = builtin_root() / "config"
        lent = BUILT_IN_SOLVERS - (
            {"lm"} if self.location.config.parent == folder else self.solvers
        )
        chosen = [
            one.partition("=")[2].strip("\"'")
            for one in overrides
            if re.match(r"solver=(?!\s*\{)", one)
        ]
        return lending(str(folder), self.location.config.name, chosen[-1] if chosen else None, lent)

    def files(self) -> list[str]:
        """The config files that have been read, for the defaults and for any XP so far."""
        return self._readings.files()

    def files_with(self, key: str, overrides: Sequence[str]) -> frozenset[str]:
        """The names of the config files that set a dotted key, among those that the overrides choose."""
        choices = tuple(override for override in overrides if chooses_option(override, self.groups))
        if (key, choices) not in self._files_with:
            with noting_files_with(key) as names:
                self._load(choices, {})
            self._files_with[key, choices] = frozenset(names)
        return self._files_with[key, choices]

    def excludes(self, key: str) -> bool:
        return self._excluded[key]

    def _check(self, override: str) -> None:
        name = key_of(override)
        if name in ("dora.dir", "dora.exclude"):
            raise UsageError(
                f"{override} can't be set for one XP, since it holds for the whole project. Edit it in "
                f"{self.location.config}" + (", or set ORCH_DIR." if name == "dora.dir" else ".")
            )
        key, _, value = override.partition("=")
        if (
            "." in key
            and (group := key.replace(".", "/")) in self.groups
            and not value.startswith("{")
        ):
            raise UsageError(
                f"{key} would be replaced by plain text. To choose an option, write {group}={value}."
            )
        if name == "slurm" and (quoted := quoted_keys(override)):
            raise UsageError(
                f"slurm has the key {shorten(quoted[0])!r}, which names no setting or sbatch option."
            )

    def _changes_defaults(self, override: str) -> bool:
        group = group_of(override)
        if group not in self._is_group:
            with careful_reading(self._readings):
                self._is_group[group] = self._group_exists(group)
        return self._is_group[group] and not override.partition("=")[2].lstrip().startswith("{")

    def _variant(self, base: Template, overrides: list[str]) -> Variant | None:
        """None if Hydra has to apply the overrides, or to say what is wrong with them."""
        chosen: list[str] = []
        values: list[str] = []
        try:
            for override in overrides:
                (chosen if self._changes_defaults(override) else values).append(override)
            for override in values:  # Before a composition is spent on the groups.
                edits.parse(override)
            variant = Variant(self._template(tuple(chosen)), base, values)
            variant.template.edited(values)
        except Exception:
            return None
        variant.template.check_expansion(values)
        return variant

    def _plain_changes(self, variant: Variant) -> list[Change] | None:
        """None if OmegaConf has to resolve the values, or to say what is wrong with them."""
        pair = (variant.base, variant.template)
        try:
            if pair not in self._differences:
                self._differences[pair] = Differences(*pair)
            return self._differences[pair].of(variant)
        except Exception:
            return None

    def _composes(self, choices: Sequence[str]) -> bool:
        if (key := tuple(choices)) not in self._refused:
            try:
                self._template(key)
            except UsageError:
                self._refused.add(key)
        return key not in self._refused

    def _without_forced_choices(self, overrides: list[str]) -> list[str]:
        """Hydra has no `++group=option`. It is `group=option` if the defaults list the group, else `+group=option`."""
        done: list[str] = []
        for override in overrides:
            if override.startswith("++") and chooses_option(override, self.groups):
                earlier = [one for one in done if chooses_option(one, self.groups)]
                override = (
                    override[2:] if self._composes([*earlier, override[2:]]) else override[1:]
                )
                done = simplify([*done, override], self.groups, names_xps=False)
            else:
                done.append(override)
        return done

    def _choices(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """The overrides that choose the defaults which the signature is taken against."""
        choices = [override for override in overrides if override.partition("=")[0] in self.groups]
        adds_group = any(
            one.startswith("+") and chooses_option(one, self.groups) for one in overrides
        )
        if not adds_group or self._composes(choices):
            return tuple(choices)
        # A choice inside a group that `+group` brings in counts as that group does: by the values that it sets.
        kept: list[str] = []
        for choice in sorted(choices, key=lambda choice: (key_of(choice).count("/"), choice)):
            if self._composes([*kept, choice]):
                kept.append(choice)
        return tuple(kept)

    def _template(self, choices: tuple[str, ...]) -> Template:
        if choices not in self._templates:
            # The order counts only where groups are added or removed.
            key = (
                tuple(sorted(choices))
                if all(one.partition("=")[0] in self.groups for one in choices)
                else choices
            )
            if key not in self._templates:
                self._templates[key] = self._load(choices, {})
            self._templates[choices] = self._templates[key]
        return self._templates[choices]

    def _load(self, overrides: Sequence[str], known: Config) -> Template:
        with (
            self._hydra(overrides, known),
            self._lending(overrides),
            overriding_with(apply_carefully),
        ):
            given = [with_stand_ins(one, self.groups) for one in overrides]
            cfg = hydra.compose(self.location.config.name, given, return_hydra_config=True)
        choices = {
            str(key): option for key, option in cfg.hydra.runtime.choices.items_ex(resolve=False)
        }
        with open_dict(cfg):
            del cfg["hydra"]
        config = OmegaConf.to_container(cfg, enum_to_str=True)
        if not isinstance(config, dict):
            raise UsageError(f"{self.location.config} must be a mapping of keys to values.")
        return Template(
            cfg,
            config,
            self._excluded,
            {k: v for k, v in choices.items() if not k.startswith("hydra/")},
        )

    @contextmanager
    def _hydra(self, overrides: Sequence[str], known: Config | None = None) -> Iterator[None]:
        try:
            with (
                initialized(
                    str(self.location.config.parent),
                    self._readings,
                    self._version_base,
                    self._job_name,
                ),
                shortcuts(self._readings) if self._fast else nullcontext(),
            ):
                yield
        except RecursionError:
            raise UsageError(
                f"{self.location.config} can't be composed: a file's `defaults` lead back to it. Break the cycle."
            ) from None
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            OSError,
        ) as error:
            raise UsageError(self._explain(error, overrides, known or {})) from None

    def _no_such_key(self, key: str, known: Config) -> str:
        keys = [key for key, _ in leaves(known)]
        # `lr` for `optim.lr` is as common a slip as a typo.
        moved = next((other for other in keys if other.endswith(f".{key}")), None)
        near = moved or nearest(key, [*keys, *known, *self.groups])
        return f"The config has no key {shorten(key)!r}." + (
            f" Did you mean {near!r}?" if near else ""
        )

    def _explain(self, error: Exception, overrides: Sequence[str], known: Config) -> str:
        message = without_stand_ins(str(error)).split("Config search path")[0].strip()
        if isinstance(error, OverrideParseException):
            given = next(
                (one for one in overrides if with_stand_ins(one, self.groups) == error.override),
                error.override,
            )
            return (
                f"The override {shorten(given)!r} can't be parsed: {shorten(message.splitlines()[0], 120)}. "
                f"""Text with special characters needs quotes that reach orch: '{key_of(given)}="..."'."""
            )
        if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
            group, _, option = error.missing_cfg_file.rpartition("/")
            hint = did_you_mean(option, error.options)
            return f"The config group {group!r} has no option {option!r}.{hint} Its options: {some(error.options, 20)}."
        if match := re.match(r"Could not override '(.+?)'\.\s+To append to your config", message):
            # In `optim={lrr: 1}`, only the cause knows which key is missing.
            inner = str(getattr(error.__cause__, "full_key", ""))
            key = inner if inner.startswith(f"{match[1]}.") else match[1]
            if key.startswith("slurm.") and key.removeprefix("slurm.") in Resources.__annotations__:
                return f"The config doesn't list {key}, so it needs a plus: +{key}=..."
            return f"{self._no_such_key(key, known)} To add a new key, write +{key}=..."
        if match := re.match(r"Could not delete from config\. '(.+?)' does not exist", message):
            return self._no_such_key(match[1], known)
        if "--multirun" in message and (match := re.search("'(.+)'", message)):
            return (
                f"The override {shorten(match[1])!r} gives several values. Write a list as [a,b] and text in quotes "
                "that reach orch. To sweep, use a grid file."
            )
        if error.__cause__ is not None:
            message += f": {str(error.__cause__).strip().splitlines()[0] if str(error.__cause__).strip() else ''}"
        if isinstance(error.__cause__, GrammarParseError) and message.startswith(
            "Error merging override"
        ):
            return (
                f"{shorten(message, 600)}. `${{` starts an interpolation. "
                "If it is meant as plain text, write `\\${`, or bind launcher.literal(text)."
            )
        given = f" with {shorten(' '.join(overrides), 200)}" if overrides else ""
        return f"{self.location.config} can't be composed{given}: {shorten(message, 600)}"
