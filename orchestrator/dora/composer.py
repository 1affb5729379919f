"""XPs of a Dora `main` that composes them itself: one on argparse, or of a class of the project's own."""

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
from ..config.composed import Composed
from ..config.hydra_loader import checking_doras_configs
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, in_scope, is_excluded
from ..secrets import refuse_credentials, with_references
from ..text import shorten

if TYPE_CHECKING:
    from .project import DoraProject


def stored_form(value: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, enum_to_str=True)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {
            key if type(key) in (str, int) else str(key): stored_form(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        items = [stored_form(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if value is None or type(value) in (bool, int, float, str):
        return value
    # An object's address would differ on every run, and pass for drift.
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else re.sub(" at 0x[0-9a-f]+", "", str(value))
    )


class _Made(Composed):
    __slots__ = ("_config", "_frozen")

    def __init__(self, xp: Any, exclude: Sequence[str]) -> None:
        entries = sorted(([key, value] for key, value in xp.delta), key=lambda entry: entry[0])
        self.digest = xp.sig + hashlib.sha1(json.dumps(entries).encode()).hexdigest()[len(xp.sig) :]
        self.overrides, self.delta, self.path, self._cfg = (
            list(xp.argv),
            [list(one) for one in xp.delta],
            "dora",
            xp.cfg,
        )
        config = stored_form(
            xp.cfg if isinstance(xp.cfg, Mapping) or OmegaConf.is_config(xp.cfg) else vars(xp.cfg)
        )
        self._config = with_references(config, "An argument's default")
        self._frozen = in_scope(self._config, exclude)

    @property
    def config(self) -> Config:
        return self._config

    @property
    def frozen(self) -> Config:
        return self._frozen

    @property
    def choices(self) -> dict[str, Any]:
        return {}

    def resolved(self, keys: Collection[str]) -> Config:
        return {}


class MainComposer(Composer):
    def __init__(self, project: "DoraProject") -> None:
        self.location, self.groups, self._main = project, frozenset(), project.dora_main
        self.solvers, self.default_choices = frozenset(), {}

    def files(self) -> list[str]:
        """The module of the `main`, which has the defaults."""
        module = sys.modules.get((self.location.entry.main or "").partition(":")[0])
        return [module.__file__] if module and module.__file__ else []

    def excludes(self, key: str) -> bool:
        return is_excluded(key, self._main.dora.exclude)

    @contextmanager
    def steady(self) -> Iterator[None]:
        yield

    def _refusal(self, overrides: Sequence[str], cause: str) -> UsageError:
        flags = (
            re.findall(r"--[\w-]+", self._main.parser.format_usage())
            if hasattr(self._main, "parser")
            else []
        )
        unknown = re.search(r"unrecognized arguments: ([^\s=]+)", cause)
        hint = did_you_mean(f"--{unknown[1].lstrip('-')}", flags) if unknown else ""
        given = shorten(" ".join(overrides), 200) or "no arguments"
        return UsageError(
            f"{self.location.entry.main} refuses {given}: {shorten(cause, 400)}.{hint}"
        )

    def compose(self, overrides: Sequence[str]) -> Composed:
        values = (re.sub(r"^--[\w.-]+(=|$)", "", one) for one in overrides)
        # Such a `main` can't resolve a reference.
        refuse_credentials(" ".join(values), "An argument")
        complaint = io.StringIO()
        try:
            with checking_doras_configs(), chdir(self.location.root), redirect_stderr(complaint):
                xp = self._main.get_xp(list(overrides))
        except SystemExit as stop:
            if not stop.code:
                raise  # It has printed its help.
            raise self._refusal(
                overrides, complaint.getvalue().rpartition("error: ")[2].strip()
            ) from None
        except Exception as error:
            raise self._refusal(overrides, f"{type(error).__name__}: {error}") from error
        return _Made(xp, self._main.dora.exclude)
