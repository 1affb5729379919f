"""Any shell command as the code of an XP: `launcher.command("python run.py --lr {lr}")`.

The launcher uses `project`, `composer` and `checks`. A job uses `runner`, with `scripts`, `workdir`
and `processes`. Both use `template` and `values`.
"""

from ...experiment.entries import ProgramEntry


class CommandEntry(ProgramEntry):
    """A template that bash runs, with the XP's values filled in."""

    runner = "orchestrator.integrations.commands.runner:CommandRunner"
    project = "orchestrator.integrations.commands.project:CommandProject"
    description = "runs a command"
    stops_itself = True
