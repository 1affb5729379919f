"""Keeping an XP's records from those who can't read the files that its config came from."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..config.builtin import builtin_root
from ..config.composed import Composed
from ..config.resources import Resources
from ..errors import UsageError
from ..experiment.config import to_yaml
from ..experiment.owners import other_owner_of_file
from ..experiment.xp import XP
from ..secrets import holds_credential
from ..secrets.audience import NOBODY, Audience, Audiences, audience_for, common_to, own_audience
from ..text import printable, say
from .project import Project

_told: set[str] = set()


def _is_installed(path: Path, project: Project) -> bool:
    """Whether a config came with orch or another package, so that it is no secret wherever that is installed."""
    folders = (
        Path(__file__).resolve().parent.parent,
        builtin_root() / "config",
        Path(sys.prefix, "lib"),
    )
    return any(map(path.is_relative_to, folders)) and not project.root.is_relative_to(
        Path(sys.prefix, "lib")
    )


def _holds_credential(*values: object) -> bool:
    return holds_credential(os.fsencode(repr(values)))


class Privacy:
    """Who may read the records that one command writes. Make it after the command's XPs are composed."""

    def __init__(self, project: Project, config_files: Iterable[str]) -> None:
        self._store = project.store.folder
        audiences = Audiences(self._store / "xps")
        structured = [
            getattr(sys.modules.get(module), "__file__", None) for module in project.imports
        ]
        named = {*map(Path, filter(None, [*config_files, *structured])), *project.value_files}
        files = [path for path in named if not _is_installed(path, project)]
        self._limits: dict[str, Audience] = {}
        """Each reason to keep the records from someone, and who it leaves."""
        for path in (project.root, *sorted(files)):
            for step in (
                *reversed(path.parents),
                path,
            ):  # From the top, so that the first reason names the cause.
                self._limits[f"not everyone can read {step}"] = audiences.of(step)
            with suppress(OSError):
                # Of Python files, only the values that they give are stored.
                if path.suffix != ".py" and holds_credential(path.read_bytes()):
                    self._limits[f"a credential is typed into {path}"] = NOBODY
        self._limits = {
            reason: left for reason, left in self._limits.items() if not left.is_everyone
        }

    def _with(self, *values: object) -> dict[str, Audience]:
        typed = (
            {"a credential is typed into the overrides or settings": NOBODY}
            if _holds_credential(*values)
            else {}
        )
        return self._limits | typed

    def close_xp(
        self, xp: XP, composed: Composed, resources: Resources, create: bool = False
    ) -> None:
        """Close the XP's folder, before anything of this config is written there. `create`: it may not exist yet."""
        defaults = (
            composed.config if composed.path == "dora" else None
        )  # A parser's come from no config file.
        limits = self._with(composed.overrides, vars(resources), defaults)
        if limits and create:
            xp.folder.mkdir(parents=True, exist_ok=True)
        before = own_audience(xp.folder) if limits else NOBODY
        reason = next((reason for reason, left in limits.items() if before & left != before), None)
        if reason is None:
            return
        if owner := other_owner_of_file(xp.folder):
            return _require_known(xp, composed, resources, owner, reason)
        audience = common_to(limits.values())
        with suppress(FileNotFoundError):  # It has just been cleared, and nothing will be written.
            audience.limit_for_good(xp.folder)
        self._tell(audience, reason)

    def _tell(self, audience: Audience, reason: str) -> None:
        others = audience_for(Path("/"), [self._store])
        if reason not in _told and others & audience != others:
            _told.add(reason)
            who = "you" if audience.group is None else "you and one group"
            say(f"note: Only {who} can read these XPs, since {printable(reason)}.")

    def close_submission(self, folder: Path, resources: Resources) -> None:
        """A job's script has the config's `slurm` settings."""
        common_to(self._with(vars(resources)).values()).limit_for_good(folder)


def may_publish(overrides: list[str]) -> bool:
    """Whether the overrides can be given to others, by `orch share` or through `dora.shared`."""
    return not _holds_credential(overrides)


def _require_known(
    xp: XP, composed: Composed, resources: Resources, owner: str, reason: str
) -> None:
    """Raise unless another user's XP has this very config already, so that nothing new would show there."""
    latest = xp.latest()
    if (
        latest is None
        or latest.spec.config != to_yaml(composed.config)
        or _holds_credential(vars(resources))
    ):
        raise UsageError(
            f"XP {xp.sig} belongs to {owner}, and its readers would see your config, though {printable(reason)}. "
            "Change that, or set ORCH_DIR to a folder of your own."
        )
