"""Whether the defaults have changed under an XP, with as little composing as possible."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial

from ...errors import NeedsCode, OrchError
from ...experiment.entries import Program
from ...experiment.inputs import Inputs
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot.changes import KEY, InputChange
from ...snapshot.fingerprints import config_files_of, digest
from ...text import shorten
from .cache import cached

TIMEOUT_SECONDS = 600


@dataclass
class _CachedChanges:
    changes: list[list[str]]


class DefaultsChecker:
    """Composes only if the config files have changed, and once for all XPs with equal defaults."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.by_digest: dict[str, list[InputChange]] = {}
        """The changes for each `Inputs.defaults` that took composing."""
        self._config_files: dict[str, list[str] | None] = {}
        self._has_config_files: dict[Program | None, bool] = {}

    def changes(self, inputs: Inputs, xp: XP, code: list[InputChange]) -> list[InputChange]:
        """Return how the defaults differ from an XP's.

        Args:
            code: The changes of its code, which may register configs and resolvers.
        """
        defaults = inputs.defaults
        if defaults is None:
            return []
        project = self._project.for_program(Program.of_main(inputs.main))
        if project.program not in self._has_config_files:
            self._has_config_files[project.program] = project.has_config_files
        if not self._has_config_files[project.program]:
            return []
        if defaults in self.by_digest:
            return self.by_digest[defaults]
        try:
            config_files = self._config_files_now(project, inputs)
            if config_files and config_files == inputs.config_files:
                return []
            compose = partial(self._compose, project, defaults, xp)
            key = (str(self._project.root), defaults, config_files, code)
            record = cached(key, _CachedChanges, compose) if config_files else compose()
            self.by_digest[defaults] = [InputChange(*change) for change in record.changes]
        except NeedsCode as error:
            cause = f"its config files have changed, and to tell whether its defaults have, {error}"
            is_known_to_differ = config_files and inputs.config_files
            change = InputChange(KEY, "", digest(str(config_files)), cause)
            self.by_digest[defaults] = [change] if is_known_to_differ else []
        except OrchError as error:
            cause = f"today's defaults can't be read: {shorten(str(error), 200)}"
            self.by_digest[defaults] = [InputChange(KEY, "", digest(cause), cause)]
        return self.by_digest[defaults]

    def _config_files_now(self, project: Project, inputs: Inputs) -> list[str] | None:
        recorded_folder = inputs.config_files[0] if inputs.config_files else None
        folder = project.config_folder(recorded_folder)
        if folder not in self._config_files:
            self._config_files[folder] = config_files_of(self._project, folder)
        return self._config_files[folder]

    def _compose(self, project: Project, defaults: str, xp: XP) -> _CachedChanges:
        # Hydra's state is global, so only the main thread may compose. The dashboard's are others.
        if threading.current_thread() is threading.main_thread():
            from .composing import default_changes  # It imports Hydra.

            with project.passively():
                changes = default_changes(project.composer(), xp)
        else:
            self.by_digest |= _compose_all_in_a_process(self._project)
            if defaults not in self.by_digest:
                raise OrchError("the config files changed while they were read")
            changes = self.by_digest[defaults]
        return _CachedChanges([list(change) for change in changes])


def _compose_all_in_a_process(project: Project) -> dict[str, list[InputChange]]:
    """Return the changes for each digest of defaults that the project's XPs have."""
    command = [sys.executable, "-P", "-m", str(__package__)]
    if not project.selecting_variables:
        command.append(str(project.root))
    try:
        process = subprocess.run(
            command,
            cwd=project.root,
            env=os.environ | project.selecting_variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OrchError(f"composing took over {TIMEOUT_SECONDS} s") from None
    if process.returncode:
        raise OrchError(process.stderr.strip().rpartition("\n")[2])
    by_digest = json.loads(process.stdout.splitlines()[-1])
    return {key: [InputChange(*change) for change in changes] for key, changes in by_digest.items()}
