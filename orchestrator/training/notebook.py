"""Opening a trained XP: on one process, as often as you like, without writing to its folder."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import OmegaConf

from ..config.settings import load_settings
from ..config.stored import FOR_READING, for_reading, stored_config
from ..errors import OrchError, RecordError, UsageError, did_you_mean
from ..experiment import checkpoints
from ..experiment.config import Config, leaves, overlay
from ..experiment.task import check_code_choice
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.project import Project, import_modules
from ..states.staleness import OwnCode
from ..text import say, some
from ..worker.context import Run, entered
from ..worker.dora_xp import dora_xp
from ..worker.loading import load_object, runtime_config
from ..worker.own_code import importing_from
from .checkpoint import origin
from .randomness import preserved_rng
from .runtime import resolve_device
from .solver import Solver
from .solver_class import load_solver_class
from .weights import copy_weights, weights_of

logger = logging.getLogger(__name__)

_STAGES = ("measure", "valid", "evaluate", "generate", "predict_batch")

Overrides = Mapping[str, Any] | Sequence[str] | None


def _nested(override_cfg: Overrides) -> Config:
    if isinstance(override_cfg, Sequence):
        override_cfg = OmegaConf.from_dotlist(
            [override_cfg] if isinstance(override_cfg, str) else list(override_cfg)
        )
    given: Any = (
        OmegaConf.to_container(override_cfg)
        if OmegaConf.is_config(override_cfg)
        else override_cfg or {}
    )
    nested: Config = {}
    for key, value in given.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        nested = overlay(nested, value)
    return nested


def _solver_class(xp: XP, config: Config, has_main: bool) -> Any:
    if has_main:  # Only the checkpoints know which solver the user's own main built.
        for path in checkpoints.list_checkpoints(xp.folder):
            try:
                return load_solver_class(
                    checkpoints.read_manifest(path).solver, f"The solver of XP {xp.sig}"
                )
            except RecordError:
                continue
    if not isinstance(config.get("solver"), dict) or "_target_" not in config["solver"]:
        raise UsageError(
            f"XP {xp.sig} has no solver._target_ and no checkpoint of an orchestrator.Solver to open."
        )
    return load_object(config["solver"]["_target_"], "solver._target_")


def get_solver_from_xp(
    xp: Any,
    override_cfg: Overrides = None,
    restore: bool = True,
    load_best: bool = True,
    ignore_state_keys: Iterable[str] = (),
    disable_fsdp: bool = True,
    *,
    code: str = "today",
    project: Project | str | Path | None = None,
) -> Solver:
    """The solver of an XP, given as its folder or as anything with a `folder`, such as what `run_grid` returns.

    `override_cfg` changes the config: a dict, nested or with dotted keys. `restore` loads the newest checkpoint, but
    for the parts in `ignore_state_keys`, and `load_best` then gives the model its best weights. The solver is one
    process, so its model is whole whatever `disable_fsdp` is; False only keeps `fsdp.use` as it was in `solver.cfg`.
    `code="own"` builds it from the code that trained the XP, in place of the project's as it is now.
    """
    xp = XP(Path(getattr(xp, "folder", xp)).resolve())
    if xp.stored_identity() is None:
        raise UsageError(
            f"{xp.folder} is not the folder of an XP that orch has made. `orch status` lists those."
        )
    attempt = xp.latest()
    origin_folder = (
        attempt.spec.project if attempt and Path(attempt.spec.project).is_dir() else None
    )
    project = find_project(project or origin_folder)
    check_code_choice(code)
    own = OwnCode.of(project, xp, is_asked_for=code == "own")
    if code == "own":
        own.require('code="today"')
    elif own.differing:
        say(
            f"XP {xp.sig} is opened with today's code, in which {some(own.differing)} changed since it trained. "
            'Pass code="own" for the code that it had.'
        )
    config = stored_config(xp, project, code)
    known, changes = dict(leaves(config)), _nested(override_cfg)
    for key, _ in leaves(changes):
        is_known = any(
            f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in known
        )
        if not is_known and key not in FOR_READING:
            raise UsageError(
                f"override_cfg has {key!r}, but the config has no such key.{did_you_mean(key, known)}"
            )
    config = for_reading(config)
    if disable_fsdp and "fsdp.use" in known:
        config["fsdp"]["use"] = False
    run = Run(xp, project.root, project.profile.paths)
    ignored = (
        (ignore_state_keys,) if isinstance(ignore_state_keys, str) else tuple(ignore_state_keys)
    )
    snapshot, modules = own.snapshot_to_import() if code == "own" else None, dict[str, ModuleType]()
    with importing_from(snapshot, project.root, modules):
        import_modules(project.root, own.imports if code == "own" else project.imports)
        cfg = runtime_config(overlay(config, changes), run)
        device = resolve_device(load_settings(cfg).device)
        with entered(run), dora_xp(run, cfg).enter(stack=True), preserved_rng(device):
            solver: Solver = _solver_class(
                xp, config, bool(attempt and not attempt.spec.entry.runs_solver)
            )(cfg)
        if restore and not origin.resume(run, solver.state, solver.runtime.control_group, ignored):
            raise OrchError(
                f"XP {xp.sig} has no checkpoint yet. Wait for one, or pass restore=False for an untrained solver."
            )
    if restore and load_best and "model" not in ignored:
        best = solver.best_state.weights or (solver.ema.weights if solver.ema else None)
        if solver.best_state.weights is None:
            logger.warning(
                "XP %s has no best state, so the model has its %s weights.",
                xp.sig,
                "EMA" if best else "last",
            )
        if best:
            copy_weights(weights_of(solver.model), best)
    for stage in _STAGES if snapshot else ():  # They may import more.
        setattr(
            solver, stage, importing_from(snapshot, project.root, modules)(getattr(solver, stage))
        )
    solver.model.eval()
    return solver


def get_solver_from_sig(
    sig: str,
    override_cfg: Overrides = None,
    restore: bool = True,
    load_best: bool = True,
    ignore_state_keys: Iterable[str] = (),
    disable_fsdp: bool = True,
    *,
    code: str = "today",
    project: Project | str | Path | None = None,
) -> Solver:
    """`get_solver_from_xp` for the XP of this project whose signature is, or starts with, `sig`."""
    project = find_project(project)
    xp = project.store.find(str(sig))
    return get_solver_from_xp(
        xp,
        override_cfg,
        restore,
        load_best,
        ignore_state_keys,
        disable_fsdp,
        code=code,
        project=project,
    )
