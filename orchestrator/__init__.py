"""orch: a Slurm and cluster job orchestrator with experiment tracking.

The imports below are the public API: to add a name to it, add a line there. Type checkers and
editors read them as they stand. At run time each is carried out when its name is first used, so a
grid file that needs only `Explorer` doesn't import torch.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dashboard.server import serve_dashboard as serve_dashboard
    from .dora.notebook import allowing_configs as allowing_configs
    from .dora.notebook import load_checkpoint as load_checkpoint
    from .errors import OrchError as OrchError
    from .grid.api import launch as launch
    from .grid.api import run_grid as run_grid
    from .grid.cancelling import cancel as cancel
    from .grid.config_text import config_text as config_text
    from .grid.explorer import Explorer as Explorer
    from .grid.files import list_grids as list_grids
    from .grid.foreground import run as run
    from .grid.handles import Handle as Handle
    from .grid.launcher import Launcher as Launcher
    from .grid.sharing import import_xps as import_xps
    from .grid.sharing import share as share
    from .grid.sweep_api import sweep as sweep
    from .modes.api import evaluate as evaluate
    from .modes.api import export as export
    from .modes.api import predict as predict
    from .planner.api import plan as plan
    from .planner.results import plan_results as plan_results
    from .project.scaffold import init_project as init_project
    from .recipes.catalog import list_recipes as list_recipes
    from .recipes.copies import copy_recipe as copy_recipe
    from .reports.comparing.difference import diff as diff
    from .reports.display import status as status
    from .reports.frames import history as history
    from .reports.plots import plot as plot
    from .reports.query.catalog import ls as ls
    from .reports.table import Column as Column
    from .reports.tagging import note as note
    from .reports.tagging import tag as tag
    from .states.lookup import info as info
    from .trackers.sync import sync as sync
    from .training.hooks import Hook as Hook
    from .training.metrics import Gathered as Gathered
    from .training.metrics import Step as Step
    from .training.notebook import get_solver_from_sig as get_solver_from_sig
    from .training.notebook import get_solver_from_xp as get_solver_from_xp
    from .training.parallel.declaration import Parallelism as Parallelism
    from .training.plugins import Plugin as Plugin
    from .training.solver import Solver as Solver
    from .upkeep.cleanup import gc as gc
    from .upkeep.diagnosis import doctor as doctor
    from .validation.api import validate as validate
    from .validation.preprocessing import preprocess as preprocess
    from .worker.recording import log_audio as log_audio
    from .worker.recording import log_epoch as log_epoch
    from .worker.recording import log_image as log_image
    from .worker.recording import log_step as log_step
    from .worker.recording import log_text as log_text
    from .worker.stopping import should_stop as should_stop


@cache
def _modules_by_name() -> dict[str, str]:
    """The module of each public name, read from the relative imports in this file."""
    import ast

    with open(__file__, "rb") as file:
        tree = ast.parse(file.read())
    return {
        alias.name: f"{__name__}.{node.module}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names
    }


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name not in _modules_by_name():
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(_modules_by_name()[name]), name)


def __dir__() -> list[str]:
    return sorted(_modules_by_name())
