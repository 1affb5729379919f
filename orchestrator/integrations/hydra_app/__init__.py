"""Plain Hydra apps: scripts with `@hydra.main`, which run unchanged."""

from ...experiment.entries import ProgramEntry


class ScriptEntry(ProgramEntry):
    """A Hydra app. Its program is the script's path, with `:FUNCTION` if that has to be said."""

    runner = "orchestrator.integrations.hydra_app.runner:ScriptRunner"
    project = "orchestrator.integrations.hydra_app.project:ScriptProject"
    description = "is a Hydra app"
    is_configurable = True
