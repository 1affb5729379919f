"""The composer for a Dora `main` that makes its XPs itself: on argparse, or of its own class."""

import enum
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, redirect_stderr
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from ..config.compose import Composer
from ..config.composed import Composed, FixedComposed
from ..config.hydra_loader import checking_doras_configs
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, in_scope, is_excluded
from ..secrets import refuse_credentials, with_references
from ..text import shorten

if TYPE_CHECKING:
    from .project import DoraProject


def stored_form(value: Any) -> Any:
    """A parsed argument or a config as plain data, the same in every process."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, enum_to_str=True)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {
            key if type(key) in (str, int) else str(key): stored_form(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [stored_form(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(stored_form, value), key=repr)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return re.sub(" at 0x[0-9a-f]+", "", str(value))  # An address would pass for drift.


class _ComposedByDora(FixedComposed):
    """A `dora.XP`, as the rest of orch takes XPs."""

    follows_hydra = False

    def __init__(self, xp: Any, exclude: Sequence[str]) -> None:
        is_mapping = isinstance(xp.cfg, Mapping) or OmegaConf.is_config(xp.cfg)
        config = stored_form(xp.cfg if is_mapping else vars(xp.cfg))
        config = with_references(config, "An argument's default")
        delta = [list(change) for change in xp.delta]
        super().__init__(list(xp.argv), delta, config, in_scope(config, exclude))
        self._cfg = xp.cfg
        # Dora gives only the signature. The rest of the hash tells apart XPs whose own collide.
        ordered = sorted(delta, key=lambda change: change[0])
        self.digest = xp.sig + hashlib.sha1(json.dumps(ordered).encode()).hexdigest()[len(xp.sig) :]

    def resolved(self, keys: Collection[str]) -> Config:
        return {}  # Its text is not OmegaConf's to resolve.


class MainComposer(Composer):
    """Asks `main.get_xp` for each XP. It has no config files, and no groups."""

    def __init__(self, project: "DoraProject") -> None:
        self.location = self._project = project
        self.groups = self.solvers = frozenset()
        self.default_choices = {}
        self._main = project.dora_main

    def files(self) -> list[str]:
        """The module of the `main`, which has the defaults."""
        module = sys.modules.get(self._project.module)
        return [module.__file__] if module and module.__file__ else []

    def options_of(self, group: str) -> list[str]:
        return []

    def excludes(self, key: str) -> bool:
        return is_excluded(key, self._main.dora.exclude)

    @contextmanager
    def steady(self) -> Iterator[None]:
        yield

    def compose(self, overrides: Sequence[str]) -> Composed:
        values = (re.sub(r"^--[\w.-]+(=|$)", "", word) for word in overrides)
        refuse_credentials(" ".join(values), "An argument")  # It couldn't resolve a reference.
        stderr = io.StringIO()
        try:
            with checking_doras_configs(), chdir(self._project.root), redirect_stderr(stderr):
                xp = self._main.get_xp(list(overrides))
        except SystemExit as error:
            if not error.code:
                raise  # It has printed its help.
            complaint = stderr.getvalue().rpartition("error: ")[2].strip()
            raise self._refusal(overrides, complaint) from None
        except Exception as error:
            raise self._refusal(overrides, f"{type(error).__name__}: {error}") from error
        return _ComposedByDora(xp, self._main.dora.exclude)

    def _refusal(self, overrides: Sequence[str], cause: str) -> UsageError:
        hint = ""
        unknown = re.search(r"unrecognized arguments: ([^\s=]+)", cause)
        if unknown and hasattr(self._main, "parser"):
            flags = re.findall(r"--[\w-]+", self._main.parser.format_usage())
            hint = did_you_mean(f"--{unknown[1].lstrip('-')}", flags)
        given = shorten(" ".join(overrides), 200) or "no arguments"
        return UsageError(f"{self._project.main} refuses {given}: {shorten(cause, 400)}.{hint}")
