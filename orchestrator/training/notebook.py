"""Opening a trained XP: on one process, as often as you like, without writing to its folder."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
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
from ..states.staleness.own_code import OwnCode
from ..text import say, some
from ..worker.context import Run, entered
from ..worker.dora_xp import dora_xp
from ..worker.loading import lasting_config, load_object
from ..worker.own_code import importing_from
from .checkpoint import origin
from .randomness import preserved_rng
from .runtime import resolve_device
from .solver import Solver
from .solver_class import load_solver_class
from .weights import copy_weights, weights_of

logger = logging.getLogger(__name__)

_MAY_IMPORT_LATER = ("measure", "valid", "evaluate", "generate", "predict_batch")

Overrides = Mapping[str, Any] | Sequence[str] | None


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
    """Open an XP's solver for reading, with its model whole and in eval mode.

    The solver can't train and writes nothing, so the XP may be training meanwhile.

    Args:
        sig: The XP's signature, or the start of it.
        override_cfg: Changes to the XP's config: a dict that is nested or has dotted keys, or a
            list of "key=value".
        restore: Whether to load the newest checkpoint. Otherwise the model is untrained.
        load_best: Whether the model then gets its best weights, in place of the last.
        ignore_state_keys: Parts of the checkpoint to leave out, such as "optimizer".
        disable_fsdp: Whether `solver.cfg` has `fsdp.use=false`. The model is whole either way.
        code: "today" builds the solver from the project's present code, and "own" from the code
            that trained the XP.
        project: The project's folder, by default the current project.

    Raises:
        OrchError: If there is no such XP, it has no checkpoint, or that doesn't fit the model.
    """
    project = find_project(project)
    xp = project.store.find(str(sig))
    options = override_cfg, restore, load_best, ignore_state_keys, disable_fsdp
    return get_solver_from_xp(xp, *options, code=code, project=project)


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
    """Open an XP's solver for reading, as `get_solver_from_sig` does, with the same options.

    Args:
        xp: The XP's folder, or anything with a `folder`, such as what `run_grid` returns.
        override_cfg, restore, load_best, ignore_state_keys, disable_fsdp, code: As for
            `get_solver_from_sig`.
        project: The project's folder, by default that of the project which ran the XP.
    """
    xp = XP(Path(getattr(xp, "folder", xp)).resolve())
    if xp.stored_identity() is None:
        raise UsageError(
            f"{xp.folder} is not the folder of an XP that orch has made. `orch status` lists those."
        )
    attempt = xp.latest()
    if not project and attempt and Path(attempt.spec.project).is_dir():
        project = attempt.spec.project
    project = find_project(project or None)
    snapshot, imports = _choose_code(xp, project, code)
    config, changes = _config_for_reading(xp, project, code, override_cfg, disable_fsdp)
    ignored = [ignore_state_keys] if isinstance(ignore_state_keys, str) else [*ignore_state_keys]
    has_main = bool(attempt and not attempt.spec.entry.runs_solver)

    run = Run(xp, project.root, project.profile.paths)
    modules: dict[str, ModuleType] = {}
    with importing_from(snapshot, project.root, modules), ExitStack() as stack:
        import_modules(project.root, imports)
        cfg = lasting_config(stack, overlay(config, changes), run)
        device = resolve_device(load_settings(cfg).device)
        with entered(run), dora_xp(run, cfg).enter(stack=True), preserved_rng(device):
            solver: Solver = _solver_class(xp, config, has_main)(cfg)
        if restore and not origin.resume(run, solver.state, solver.runtime.control_group, ignored):
            raise OrchError(
                f"XP {xp.sig} has no checkpoint yet. Wait for one, or pass restore=False for an "
                "untrained solver."
            )
    if restore and load_best and "model" not in ignored:
        _take_best_weights(solver, xp)
    if snapshot:
        for name in _MAY_IMPORT_LATER:
            with_own_code = importing_from(snapshot, project.root, modules)
            setattr(solver, name, with_own_code(getattr(solver, name)))
    solver.model.eval()
    return solver


def _choose_code(xp: XP, project: Project, code: str) -> tuple[Path | None, Any]:
    """The snapshot to import from, or None for today's code, and the modules to import first."""
    check_code_choice(code)
    own_code = OwnCode.of(project, xp, is_asked_for=code == "own")
    if code == "own":
        own_code.require('code="today"')
        return own_code.snapshot_to_import(), own_code.imports
    if own_code.differing:
        say(
            f"XP {xp.sig} is opened with today's code, in which {some(own_code.differing)} changed "
            'since it trained. Pass code="own" for the code that it had.'
        )
    return None, project.imports


def _as_nested(override_cfg: Overrides) -> Config:
    """Overrides in any of their forms as a nested dict."""
    given: Any = [override_cfg] if isinstance(override_cfg, str) else override_cfg
    if isinstance(given, Sequence):
        given = OmegaConf.from_dotlist(list(given))
    if OmegaConf.is_config(given):
        given = OmegaConf.to_container(given)
    nested: Config = {}
    for key, value in (given or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        nested = overlay(nested, value)
    return nested


def _config_for_reading(
    xp: XP, project: Project, code: str, override_cfg: Overrides, disable_fsdp: bool
) -> tuple[Config, Config]:
    """The XP's config for one process, and the caller's changes, which must be to known keys."""
    config = stored_config(xp, project, code)
    known = dict(leaves(config))
    changes = _as_nested(override_cfg)
    for key, _ in leaves(changes):
        is_in_a_leaf = any(f"{key}.".startswith(f"{leaf}.") for leaf in known)
        is_a_section = any(leaf.startswith(f"{key}.") for leaf in known)
        if not (is_in_a_leaf or is_a_section or key in FOR_READING):
            raise UsageError(
                f"override_cfg has {key!r}, but the config has no such key."
                f"{did_you_mean(key, known)}"
            )
    config = for_reading(config)
    if disable_fsdp and "fsdp.use" in known:
        config["fsdp"]["use"] = False
    return config, changes


def _solver_class(xp: XP, config: Config, has_main: bool) -> Any:
    """The XP's solver class. Only the checkpoints know which one a user's `main` built."""
    if has_main:
        for path in checkpoints.list_checkpoints(xp.folder):
            with suppress(RecordError):
                name = checkpoints.read_manifest(path).solver
                return load_solver_class(name, f"The solver of XP {xp.sig}")
    if not isinstance(config.get("solver"), dict) or "_target_" not in config["solver"]:
        raise UsageError(
            f"XP {xp.sig} has no solver._target_ and no checkpoint of an orchestrator.Solver to "
            "open."
        )
    return load_object(config["solver"]["_target_"], "solver._target_")


def _take_best_weights(solver: Solver, xp: XP) -> None:
    """Give the model the best weights, or without those the EMA's."""
    weights = solver.best_state.weights
    if weights is None:
        weights = solver.ema.weights if solver.ema else None
        kind = "EMA" if weights else "last"
        logger.warning("XP %s has no best state, so the model has its %s weights.", xp.sig, kind)
    if weights:
        copy_weights(weights_of(solver.model), weights)
