"""Plain Hydra apps: scripts with `@hydra.main`, which run unchanged."""

from ...experiment.entries import ProgramEntry


class ScriptEntry(ProgramEntry):
    """A Hydra app. Its program is its path, with `:FUNCTION` and `--config-name` if need be."""

    runner = "orchestrator.integrations.hydra_app.runner:ScriptRunner"
    project = "orchestrator.integrations.hydra_app.project:ScriptProject"
    description = "is a Hydra app"
    is_configurable = True
