"""From overrides to an XP's config and signature, through Hydra."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ..errors import UsageError, did_you_mean, nearest
from ..text import shorten, some
from . import schema
from .config import Config, in_scope, leaves, resolved
from .drift import Drift, find_drift
from .hydra_files import careful_overriding, careful_reading, config_groups
from .overrides import chooses_option, key_of, quoted_keys, simplify, with_stand_ins, without_modes, without_stand_ins
from .project import Project
from .resources import Resources
from .settings import Settings, load_settings
from .signature import Change, changes, digest, share_clock
from .xp import XP


@dataclass
class Composed:
    """An XP as the project's config files define it now."""

    overrides: list[str]
    config: Config
    """The whole config, unresolved."""
    frozen: Config
    """The part of it that the signature covers."""
    digest: str
    delta: list[list[Any]]
    """The keys that were changed, with their values as written."""
    cfg: DictConfig

    @property
    def own_overrides(self) -> list[str]:
        return without_modes(self.overrides)

    def drift_of(self, xp: XP) -> Drift:
        """How the XP's frozen config differs from this one. Changed keys can't: the signature holds their values."""
        changed = {key for key, _ in self.delta}
        drift = find_drift(xp.frozen_config() or {}, self.frozen)
        return {key: change for key, change in drift.items() if key not in changed}

    def settings(self, project: Project) -> Settings | None:
        """The solver's settings, checked. None in a project whose own `main` gives the keys their meaning."""
        if project.main:
            return None
        solver = self.config.get("solver")
        if not isinstance(solver, dict) or not isinstance(solver.get("_target_"), str):
            raise UsageError(
                f"{project.config} names no solver. Set solver._target_ to a subclass of orchestrator.Solver, "
                "or set `main` under [tool.orch]."
            )
        return load_settings(self.cfg)


@dataclass
class _Dora:
    dir: str | PurePath | None = None
    exclude: list[str] | None = None


class Composer:
    """Composes XPs of one project. It remembers the defaults that it has read, so make a new one for each command."""

    def __init__(self, project: Project) -> None:
        self.project = project
        project.import_modules()
        self._bases: dict[tuple[str, ...], tuple[DictConfig, Config]] = {}
        with self._hydra([]):
            self.groups = frozenset(config_groups())
        self.defaults = self._base(())[0]
        own = schema.load(_Dora, resolved(self.defaults, "dora"), "dora.").exclude
        self.exclude = [*(own or []), "dora.*", "slurm.*"]

    def compose(self, overrides: Sequence[str]) -> Composed:
        overrides = simplify(overrides, self.groups)
        for override in overrides:
            if key_of(override) in ("dora.dir", "dora.exclude"):
                raise UsageError(
                    f"{override} can't be set for one XP, since it holds for the whole project. Edit it in "
                    f"{self.project.config}" + (", or set ORCH_DIR." if key_of(override) == "dora.dir" else ".")
                )
            key, _, value = override.partition("=")
            if "." in key and (group := key.replace(".", "/")) in self.groups and not value.startswith("{"):
                raise UsageError(f"{key} would be replaced by plain text. To choose an option, write {group}={value}.")
            if key_of(override) == "slurm" and (quoted := quoted_keys(override)):
                raise UsageError(f"slurm has the key {shorten(quoted[0])!r}, which names no setting or sbatch option.")
        overrides = self._without_forced_choices(overrides)
        choices = self._choices(overrides)
        base, base_config = self._base(choices)
        cfg, config = self._load(overrides, base_config)
        delta = [Change(group, option, option) for group, _, option in (c.partition("=") for c in choices)]
        delta = [change for change in delta if in_scope({change.key: None}, self.exclude)]
        share_clock(base, cfg, base_config)
        delta += changes(base, cfg, base_config, config, self.exclude)
        shown = [[change.key, change.written] for change in delta if not change.implied]
        quoted = [key for override in overrides for key in quoted_keys(override)]
        return Composed(overrides, config, in_scope(config, self.exclude), digest(delta, quoted), shown, cfg)

    def _composes(self, choices: Sequence[str]) -> bool:
        try:
            self._base(tuple(choices))
        except UsageError:
            return False
        return True

    def _without_forced_choices(self, overrides: list[str]) -> list[str]:
        """Hydra has no `++group=option`. It is `group=option` if the defaults list the group, else `+group=option`."""
        done: list[str] = []
        for override in overrides:
            if override.startswith("++") and chooses_option(override, self.groups):
                earlier = [one for one in done if chooses_option(one, self.groups)]
                override = override[2:] if self._composes([*earlier, override[2:]]) else override[1:]
                done = simplify([*done, override], self.groups)
            else:
                done.append(override)
        return done

    def _choices(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """The overrides that choose the defaults which the signature is taken against."""
        choices = [override for override in overrides if override.partition("=")[0] in self.groups]
        adds_group = any(one.startswith("+") and chooses_option(one, self.groups) for one in overrides)
        if not adds_group or self._composes(choices):
            return tuple(choices)
        # A choice inside a group that `+group` brings in counts as that group does: by the values that it sets.
        kept: list[str] = []
        for choice in sorted(choices, key=lambda choice: (key_of(choice).count("/"), choice)):
            if self._composes([*kept, choice]):
                kept.append(choice)
        return tuple(kept)

    def _base(self, choices: tuple[str, ...]) -> tuple[DictConfig, Config]:
        if choices not in self._bases:
            self._bases[choices] = self._load(choices, {})
        return self._bases[choices]

    def _load(self, overrides: Sequence[str], known: Config) -> tuple[DictConfig, Config]:
        with self._hydra(overrides, known), careful_overriding():
            cfg = hydra.compose(self.project.config.name, [with_stand_ins(one, self.groups) for one in overrides])
        config = OmegaConf.to_container(cfg, enum_to_str=True)
        if not isinstance(config, dict):
            raise UsageError(f"{self.project.config} must be a mapping of keys to values.")
        return cfg, config

    @contextmanager
    def _hydra(self, overrides: Sequence[str], known: Config | None = None) -> Iterator[None]:
        try:
            with careful_reading(), hydra.initialize_config_dir(str(self.project.config.parent), version_base="1.3"):
                yield
        except RecursionError:
            raise UsageError(
                f"{self.project.config} can't be composed: a file's `defaults` lead back to it. Break the cycle."
            ) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            raise UsageError(self._explain(error, overrides, known or {})) from None

    def _no_such_key(self, key: str, known: Config) -> str:
        keys = [key for key, _ in leaves(known)]
        # `lr` for `optim.lr` is as common a slip as a typo.
        moved = next((other for other in keys if other.endswith(f".{key}")), None)
        near = moved or nearest(key, [*keys, *known, *self.groups])
        return f"The config has no key {shorten(key)!r}." + (f" Did you mean {near!r}?" if near else "")

    def _explain(self, error: Exception, overrides: Sequence[str], known: Config) -> str:
        message = without_stand_ins(str(error)).split("Config search path")[0].strip()
        if isinstance(error, OverrideParseException):
            given = next(
                (one for one in overrides if with_stand_ins(one, self.groups) == error.override), error.override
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
        if isinstance(error.__cause__, GrammarParseError) and message.startswith("Error merging override"):
            return (
                f"{shorten(message, 600)}. `${{` starts an interpolation. "
                "If it is meant as plain text, write `\\${`, or bind launcher.literal(text)."
            )
        given = f" with {shorten(' '.join(overrides), 200)}" if overrides else ""
        return f"{self.project.config} can't be composed{given}: {shorten(message, 600)}"
