"""Where the packages that support other tools, such as `dora`, plug into the packages below them.

Each name is "module:attribute", for `pkgutil.resolve_name`. It is imported only when it is needed.
"""

PROJECT_FINDERS = (
    "orchestrator.dora.discovery:DoraFinder",
    "orchestrator.integrations.hydra_app.discovery:AppFinder",
)
"""Classes that follow `project.discovery.ProjectFinder`, in the order in which they are asked."""

APP_ADOPTER = "orchestrator.integrations.hydra_app.discovery:app_to_adopt"
"""What finds the Hydra app in a folder, for `orch init`."""

COMMAND, SCRIPT = "orch.command", "orch.script"
"""The keys of the reserved overrides that name a command's template, and a Hydra script's path."""

PROGRAM_KINDS = {
    COMMAND: "orchestrator.integrations.commands:CommandEntry",
    SCRIPT: "orchestrator.integrations.hydra_app:ScriptEntry",
}
"""For the key of a reserved override, the `experiment.entries.ProgramEntry` of what it names."""

EXPLORER_ADAPTERS = {"process_sheep": "orchestrator.dora.explorer:DoraExplorer"}
"""For a method that marks another tool's explorers, the `grid.explorer.Explorer` to wrap them."""

DECORATED_MAIN_RUNNERS = {"dora.main:DecoratedMain": "orchestrator.dora.runner:DoraRunner"}
"""For the class of another tool's decorated `main`, the `worker.runners.MainRunner` to call it."""

IMPORT_HOOKS = {
    "torch": "orchestrator.dora.safe_loading:allow_configs",
    "dora": "orchestrator.dora.cpu_ranks:let_ranks_meet",
    "flashy": "orchestrator.dora.flashy_solvers:guard_solvers",
}
"""For a library, what to call with the run's `ExitStack` once a project's `main` imports it."""

FRAMEWORK_HOOKS = {
    "torch.utils.data.dataloader": "orchestrator.worker.loader_workers:protect_workers",
    "lightning.fabric.utilities.cloud_io": "orchestrator.dora.safe_loading:allow_configs",
    "lightning_fabric.utilities.cloud_io": "orchestrator.dora.safe_loading:allow_configs",
    "lightning.pytorch": "orchestrator.integrations.frameworks.lightning:hook_lightning",
    "pytorch_lightning": "orchestrator.integrations.frameworks.lightning:hook_pytorch_lightning",
    "transformers.training_args": "orchestrator.integrations.frameworks.trainer:hook_arguments",
    "transformers.trainer": "orchestrator.integrations.frameworks.trainer:hook_trainer",
}
"""More of the same, which a command's Pythons get too. A Dora project resumes by its own means."""

STATUS_VIEWS = {
    "epochs": "orchestrator.reports.frames:epoch_frame",
    "steps": "orchestrator.reports.frames:step_frame",
    "html": "orchestrator.reports.display:status_html",
}
"""What shows a `Status` in a notebook."""
