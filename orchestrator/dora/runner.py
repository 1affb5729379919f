"""Calling a decorated `main` as Dora would, but in orch's XP and on the attempt's stored config."""

import argparse
import copy
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import dora
from dora.hydra import HydraMain
from dora.main import DecoratedMain
from omegaconf import DictConfig

from ..backends.registry import capabilities_of
from ..backends.running import SUPERVISOR, exported_rank
from ..config.settings import WatchdogLimits
from ..experiment import schema
from ..experiment.attempt import Attempt
from ..experiment.config import Config, resolved, to_dictconfig
from ..experiment.edges import with_real_paths
from ..experiment.store import SIGNATURE_DIGITS
from ..util.extensions import IMPORT_HOOKS
from ..worker import patches
from ..worker.context import Run
from ..worker.dora_xp import FencedLink
from ..worker.hydra_job import impose, outside_hydra
from ..worker.output import project_logging
from ..worker.runners import MainRunner
from ..worker.stop_callbacks import StopCallbacks
from . import hydra_job, internals
from .arguments import use_stored_values

logger = logging.getLogger(__name__)


class DoraRunner(MainRunner):
    """Calls the decorated `main` itself, so that the overrides of its subclass count."""

    import_hooks = IMPORT_HOOKS

    def prepare(self, stack: ExitStack, config: Config, run: Run) -> Callable[[], object]:
        main, attempt = self.function, run.attempt
        assert attempt
        stack.enter_context(project_logging(self.basic_configs))
        _set_up_as_dora_command(stack, attempt, _arguments(main, run, attempt))
        _point_settings_at_xp(stack, main.dora, run, attempt)
        _listen_for_preemption(stack, run, attempt)
        _start_watchdog(config, run, attempt)
        xp = _attempts_xp(stack, main, config, run, attempt)
        _answer_with_xp(stack, main, xp, run)
        if isinstance(main, HydraMain):
            hydra_job.use_stored_config(stack, main, config, run.xp.folder)
        return main


def _arguments(main: DecoratedMain, run: Run, attempt: Attempt) -> list[str]:
    """The job's command line. Under Hydra, real paths come with the stored config."""
    overrides = list(attempt.spec.overrides)
    return (
        overrides if isinstance(main, HydraMain) else with_real_paths(overrides, run.store.folder)
    )


def _set_up_as_dora_command(stack: ExitStack, attempt: Attempt, arguments: list[str]) -> None:
    """Leave the command line, Dora's logger and the rank variables as the `dora` command does."""
    patches.replace(stack, sys, "argv", [*sys.argv[:1], *arguments])
    dora_logger = logging.getLogger("dora")
    if not dora_logger.level:
        dora_logger.setLevel(logging.INFO)
        stack.callback(dora_logger.setLevel, logging.NOTSET)
    if capabilities_of(attempt.spec).starts_ranks and SUPERVISOR not in os.environ:
        # With these, Dora takes every job for one node. Without, it asks Slurm and sets them.
        names = os.environ.keys() & {"WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
        hidden = {name: os.environ.pop(name) for name in names}
        # orch's own solver needs them.
        solver_module = "orchestrator.training.solver"
        patches.when_imported(stack, solver_module, lambda: os.environ.update(hidden))


def _point_settings_at_xp(stack: ExitStack, settings: Any, run: Run, attempt: Attempt) -> None:
    """Have `main.dora` name orch's folders, and let a code snapshot stand in for `git_save`."""
    patches.replace(stack, settings, "dir", run.store.folder)
    patches.replace(stack, settings, "xps", run.xp.folder.parent.name)
    rendezvous = attempt.folder / "rendezvous.txt"  # A file of the attempt's own can't be stale.
    patches.replace(stack, settings, "rendezvous_file", str(rendezvous.relative_to(run.xp.folder)))
    os.environ.pop(internals.ORIGINAL_FOLDER_VARIABLE, None)
    if not (settings.git_save and attempt.spec.snapshot):
        return
    os.environ[internals.ORIGINAL_FOLDER_VARIABLE] = attempt.spec.project
    _link_code_folder(run, attempt.spec.snapshot)
    if settings.post_git_save_commands and exported_rank() == 0:
        logger.warning(
            "dora.post_git_save_commands are not run. Run them in the project before you submit."
        )


def _link_code_folder(run: Run, snapshot: str) -> None:
    """Link `xp.code_folder` to the snapshot. Every rank does so, and none has to wait."""
    code = run.xp.folder / "code"
    draft = run.xp.folder / f".code.{os.urandom(6).hex()}.tmp"
    try:
        if code.is_dir() and not code.is_symlink():
            with suppress(FileNotFoundError):
                code.rename(code.with_name("old_code"))
        target = run.store.snapshot(snapshot).resolve()
        draft.symlink_to(os.path.relpath(target, run.xp.folder.resolve()))
        draft.replace(code)
    except OSError as error:
        logger.warning("%s can't be linked to the job's code snapshot: %s", code, error.strerror)
    finally:
        draft.unlink(missing_ok=True)


def _listen_for_preemption(stack: ExitStack, run: Run, attempt: Attempt) -> None:
    """Have the worker call Dora's preemption callbacks, and forget this run's afterwards."""
    callbacks = internals.preemption_callbacks()
    stack.callback(callbacks.__setitem__, slice(None), list(callbacks))
    stop_callbacks = StopCallbacks(callbacks, attempt, exported_rank())
    stack.enter_context(stop_callbacks.listening())
    patches.replace(stack, run, "stop_callbacks", stop_callbacks)


def _start_watchdog(config: Config, run: Run, attempt: Attempt) -> None:
    """Watch for hangs if the config sets a limit. There is no default: an epoch can take days."""
    section = config.get("watchdog")
    if not (isinstance(section, dict) and "hang_minutes" in section):
        return
    written = resolved(to_dictconfig(config).watchdog, "hang_minutes")
    minutes = schema.load(WatchdogLimits, {"hang_minutes": written}, "watchdog.").hang_minutes
    has_terminal = bool(sys.stdin) and sys.stdin.isatty()
    if minutes and (capabilities_of(attempt.spec).is_queued or not has_terminal):
        run.progressed()
        run.hang_seconds = minutes * 60


def _todays_xp(main: DecoratedMain, argv: list[str]) -> dora.XP:
    """The XP as the project's files define it. It has no signature if Dora can't tell."""
    if not isinstance(main, HydraMain):
        return main.get_xp(argv)
    try:
        with outside_hydra():
            return main.get_xp(argv)
    except Exception:  # orch takes more than Dora: `~key`, enums, `${hydra:...}`, missing values.
        internals.forget_failed_comparison()
        return dora.XP(main.dora, hydra_job.compose_task_config(main, argv), argv, sig="")


def _attempts_xp(
    stack: ExitStack, main: DecoratedMain, config: Config, run: Run, attempt: Attempt
) -> dora.XP:
    """Dora's XP for the attempt, with orch's signature and the stored config."""
    xp = _todays_xp(main, _arguments(main, run, attempt))
    if xp.sig != run.xp.sig[:SIGNATURE_DIGITS]:
        xp.delta = list[Any](run.xp.identity.delta)
    xp.sig = run.xp.sig
    xp.dora = main.dora
    if isinstance(xp.cfg, DictConfig):
        impose(xp.cfg, config)
    elif isinstance(xp.cfg, argparse.Namespace):
        use_stored_values(stack, xp.cfg, config, attempt.spec.kept, getattr(main, "parser", None))
    elif isinstance(xp.cfg, dict):
        drifted = {name.partition(".")[0] for name in attempt.spec.kept}
        xp.cfg.update({key: value for key, value in config.items() if key in drifted})
    return xp


def _answer_with_xp(stack: ExitStack, main: DecoratedMain, running: dora.XP, run: Run) -> None:
    """Have `main` give the running XP for its arguments, and orch's folders for signatures."""
    doras_get_xp, doras_get_xp_from_sig = main.get_xp, main.get_xp_from_sig
    doras_init_xp = DecoratedMain.init_xp
    is_first_call = True

    def get_xp(argv: Sequence[str], *args: Any, **kwargs: Any) -> dora.XP:
        nonlocal is_first_call
        if not is_first_call and list(argv) != running.argv:
            with outside_hydra():
                return doras_get_xp(argv, *args, **kwargs)
        is_first_call = False
        xp = copy.copy(running)
        xp.cfg = copy.deepcopy(xp.cfg) if isinstance(xp.cfg, DictConfig) else copy.copy(xp.cfg)
        xp.link = FencedLink(xp.history, run.attempt)
        return xp

    def get_xp_from_sig(sig: str) -> dora.XP:
        if sig == running.sig:
            return get_xp(running.argv)
        xp = doras_get_xp_from_sig(sig)
        if xp.sig != sig and run.store.xp(sig).folder.is_dir():
            xp.sig = sig  # It is a longer signature, or one of earlier defaults.
            xp.link = dora.Link(xp.history)
        return xp

    def init_xp(self: DecoratedMain, xp: dora.XP) -> dora.XP:
        # The launcher has made the running XP's folder. Dora would bring it back after a --clear.
        return xp if xp.folder == running.folder else doras_init_xp(self, xp)

    patches.replace(stack, main, "get_xp", get_xp)
    patches.replace(stack, main, "get_xp_from_sig", get_xp_from_sig)
    patches.replace(stack, DecoratedMain, "init_xp", init_xp)
