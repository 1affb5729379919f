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

Limits = dict[str, Audience]
"""Each reason to keep records from someone, and who it leaves."""

_announced: set[str] = set()


class Privacy:
    """Who may read the records that one command writes. Make it after its XPs are composed."""

    def __init__(self, project: Project, config_files: Iterable[str]) -> None:
        self._xp_folder = project.store.folder
        audiences = Audiences(self._xp_folder / "xps")
        modules = [getattr(sys.modules.get(name), "__file__", None) for name in project.imports]
        sources = {*map(Path, filter(None, [*config_files, *modules])), *project.value_files}
        limits: Limits = {}
        for path in (project.root, *sorted(sources - _installed(sources, project))):
            # From the top, so that the first reason names the cause.
            for step in (*reversed(path.parents), path):
                limits[f"not everyone can read {step}"] = audiences.of(step)
            with suppress(OSError):
                # Of Python files, only the values that they give are stored.
                if path.suffix != ".py" and holds_credential(path.read_bytes()):
                    limits[f"a credential is typed into {path}"] = NOBODY
        self._of_files = {reason: left for reason, left in limits.items() if not left.is_everyone}

    def _limits(self, *values: object) -> Limits:
        """The limits of a record that has these values besides those of the files."""
        if not _shows_credential(*values):
            return self._of_files
        return self._of_files | {"a credential is typed into the overrides or settings": NOBODY}

    def audience(self, *values: object) -> Audience:
        """Who may read a record that has these values."""
        return common_to(self._limits(*values).values())

    def close_xp(
        self, xp: XP, composed: Composed, resources: Resources, create: bool = False
    ) -> None:
        """Close the XP's folder to those who may not read this config, before that is stored.

        With `create`, a folder that has to be closed is made if it doesn't exist.
        """
        parsers_defaults = None if composed.follows_hydra else composed.config
        limits = self._limits(composed.overrides, vars(resources), parsers_defaults)
        if not limits:
            return
        if create:
            xp.folder.mkdir(parents=True, exist_ok=True)
        readers = own_audience(xp.folder)
        reasons = [reason for reason, left in limits.items() if readers & left != readers]
        if not reasons:
            return
        if owner := other_owner_of_file(xp.folder):
            _require_nothing_new(xp, composed, resources, owner, reasons[0])
            return
        audience = common_to(limits.values())
        with suppress(FileNotFoundError):  # It has just been cleared, and nothing will be written.
            audience.limit_for_good(xp.folder)
        self._announce(audience, reasons[0])

    def _announce(self, audience: Audience, reason: str) -> None:
        """Say once why XPs are closed, if anyone who can reach the XP folder is kept out."""
        usual = audience_for(Path("/"), [self._xp_folder])
        if reason not in _announced and usual & audience != usual:
            _announced.add(reason)
            who = "you" if audience.group is None else "you and one group"
            say(f"note: Only {who} can read these XPs, since {printable(reason)}.")

    def close_submission(self, folder: Path, resources: Resources) -> None:
        """Close the folder of a job's script, which has the config's `slurm` settings."""
        self.audience(vars(resources)).limit_for_good(folder)


def may_publish(overrides: list[str]) -> bool:
    """Whether the overrides can be given to others, by `orch share` or through `dora.shared`."""
    return not _shows_credential(overrides)


def _shows_credential(*values: object) -> bool:
    return holds_credential(os.fsencode(repr(values)))


def _installed(paths: set[Path], project: Project) -> set[Path]:
    """The files that came with orch or another package, which are no secret wherever they are."""
    libraries = Path(sys.prefix, "lib")
    if project.root.is_relative_to(libraries):
        return set()
    folders = (Path(__file__).resolve().parent.parent, builtin_root() / "config", libraries)
    return {path for path in paths if any(map(path.is_relative_to, folders))}


def _require_nothing_new(
    xp: XP, composed: Composed, resources: Resources, owner: str, reason: str
) -> None:
    """Raise UsageError unless another user's XP has this very config already."""
    latest = xp.latest()
    is_known = latest is not None and latest.spec.config == to_yaml(composed.config)
    if not is_known or _shows_credential(vars(resources)):
        raise UsageError(
            f"XP {xp.sig} belongs to {owner}, and its readers would see your config, though "
            f"{printable(reason)}. Change that, or set ORCH_DIR to a folder of your own."
        )
