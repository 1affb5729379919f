"""Any shell command as the code of an XP: `launcher.command("python run.py --lr {lr}")`.

The launcher uses `project`, `composer` and `checks`. A job uses `runner`, with `scripts`, `nodes`
and `processes`. Both use `template` and `values`.
"""

from collections.abc import Sequence
from pathlib import Path

from ...experiment.entries import ProgramEntry


class CommandEntry(ProgramEntry):
    """A template that bash runs, with the XP's values filled in."""

    runner = "orchestrator.integrations.commands.runner:CommandRunner"
    project = "orchestrator.integrations.commands.project:CommandProject"
    description = "runs a command"
    stops_itself = True
    may_save_unseen = True

    def needs_workspace(self, overrides: Sequence[str], snapshot: Path) -> bool:
        from .scripts import Scripts
        from .template import Template
        from .values import words_in

        return Scripts(Template(self.program.text), words_in(overrides), snapshot).need_workspace
