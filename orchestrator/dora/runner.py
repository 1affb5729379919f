"""Calling a Dora project's decorated `main` as Dora would, but in orch's XP and on the attempt's stored config."""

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
from ..experiment.attempt import Attempt
from ..experiment.config import Config
from ..experiment.store import SIGNATURE_DIGITS
from ..worker import patches
from ..worker.context import Run
from ..worker.dora_xp import FencedLink
from ..worker.output import project_logging
from ..worker.runners import MainRunner
from ..worker.stop_callbacks import StopCallbacks
from . import arguments as dora_arguments
from . import hydra_job as dora_hydra
from . import internals as dora_internals

logger = logging.getLogger(__name__)


def _present_xp(main: DecoratedMain, argv: list[str]) -> dora.XP:
    """The XP as the project's files define it now. Its delta is None if Dora can't tell."""
    if not isinstance(main, HydraMain):
        return main.get_xp(argv)
    try:
        with dora_hydra.outside_hydra():
            return main.get_xp(argv)
    except (
        Exception
    ):  # orch takes more than Dora does: `~key`, enums, `${hydra:...}`, missing values.
        dora_internals.forget_failed_comparison()
        return dora.XP(main.dora, dora_hydra.compose_task_config(main, argv), argv, sig="")


def _own_xp(
    stack: ExitStack, main: DecoratedMain, config: Config, run: Run, attempt: Attempt
) -> dora.XP:
    xp = _present_xp(main, list(attempt.spec.overrides))
    if xp.sig != run.xp.sig[:SIGNATURE_DIGITS]:
        xp.delta = list[Any](run.xp.identity.delta)
    xp.sig, xp.dora = run.xp.sig, main.dora
    if isinstance(xp.cfg, DictConfig):
        dora_hydra.impose(xp.cfg, config)
    elif isinstance(xp.cfg, argparse.Namespace):
        changes = dora_arguments.find_changes(
            xp.cfg, config, attempt.spec.kept, getattr(main, "parser", None)
        )
        dora_arguments.apply(xp.cfg, changes)
        dora_arguments.use_stored_values(stack, changes)
    elif isinstance(xp.cfg, dict):
        drifted = {name.partition(".")[0] for name in attempt.spec.kept}
        xp.cfg.update({key: value for key, value in config.items() if key in drifted})
    return xp


def _answer_with(stack: ExitStack, main: DecoratedMain, own: dora.XP, run: Run) -> None:
    """Have `main` give this XP for its arguments, and orch's folders for signatures."""
    get_xp, get_xp_from_sig, init_xp = main.get_xp, main.get_xp_from_sig, DecoratedMain.init_xp
    is_first = True

    def own_or_other(argv: Sequence[str], *args: Any, **kwargs: Any) -> dora.XP:
        nonlocal is_first
        if not is_first and list(argv) != own.argv:
            with dora_hydra.outside_hydra():
                return get_xp(argv, *args, **kwargs)
        is_first, xp = False, copy.copy(own)
        xp.cfg = copy.deepcopy(own.cfg) if isinstance(own.cfg, DictConfig) else copy.copy(own.cfg)
        xp.link = FencedLink(xp.history, run.attempt)
        return xp

    def with_that_sig(sig: str) -> dora.XP:
        if sig == own.sig:
            return own_or_other(own.argv)
        xp = get_xp_from_sig(sig)
        if (
            xp.sig != sig and run.store.xp(sig).folder.is_dir()
        ):  # A longer signature, or one of earlier defaults.
            xp.sig = sig
            xp.link = dora.Link(xp.history)
        return xp

    def init_other_xp(self: DecoratedMain, xp: dora.XP) -> dora.XP:
        """The launcher has made this one's folder. Dora would bring it back after a --clear."""
        return xp if xp.folder == own.folder else init_xp(self, xp)

    patches.replace(stack, main, "get_xp", own_or_other)
    patches.replace(stack, main, "get_xp_from_sig", with_that_sig)
    patches.replace(stack, DecoratedMain, "init_xp", init_other_xp)


def _link_code(run: Run, snapshot: str) -> None:
    """`xp.code_folder`. Every rank makes the link, so that none has to wait for it."""
    code, draft = run.xp.folder / "code", run.xp.folder / f".code.{os.urandom(6).hex()}.tmp"
    try:
        if code.is_dir() and not code.is_symlink():
            with suppress(FileNotFoundError):
                code.rename(code.with_name("old_code"))
        draft.symlink_to(
            os.path.relpath(run.store.snapshot(snapshot).resolve(), run.xp.folder.resolve())
        )
        draft.replace(code)
    except OSError as error:
        logger.warning("%s can't be linked to the job's code snapshot: %s", code, error.strerror)
    finally:
        draft.unlink(missing_ok=True)


def _hide_rank_variables(stack: ExitStack) -> None:
    """With them, Dora takes every job for one node. Without, it asks Slurm, and sets them in `distrib.init()`."""
    names = os.environ.keys() & {"WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
    hidden = {name: os.environ.pop(name) for name in names}
    patches.when_imported(stack, "orchestrator.training.solver", lambda: os.environ.update(hidden))


def _set_up(stack: ExitStack, main: DecoratedMain, run: Run, attempt: Attempt) -> None:
    spec, settings, rank = attempt.spec, main.dora, int(os.environ.get("RANK", 0))
    patches.replace(stack, sys, "argv", [*sys.argv[:1], *spec.overrides])
    patches.replace(stack, settings, "dir", run.store.folder)
    patches.replace(stack, settings, "xps", run.xp.folder.parent.name)
    # A file of this attempt's own can't be stale.
    rendezvous = str((attempt.folder / "rendezvous.txt").relative_to(run.xp.folder))
    patches.replace(stack, settings, "rendezvous_file", rendezvous)
    os.environ.pop(dora_internals.ORIGINAL_FOLDER_VARIABLE, None)
    if settings.git_save and spec.snapshot:
        os.environ[dora_internals.ORIGINAL_FOLDER_VARIABLE] = spec.project
        _link_code(run, spec.snapshot)
        if settings.post_git_save_commands and rank == 0:
            logger.warning(
                "dora.post_git_save_commands are not run. Run them in the project before you submit."
            )
    if capabilities_of(spec).starts_ranks and "ORCH_JOB_SUPERVISOR" not in os.environ:
        _hide_rank_variables(stack)
    own_logger = logging.getLogger("dora")
    if not own_logger.level:  # As the `dora` command leaves it.
        own_logger.setLevel(logging.INFO)
        stack.callback(own_logger.setLevel, logging.NOTSET)
    callbacks = dora_internals.preemption_callbacks()
    stack.callback(callbacks.__setitem__, slice(None), list(callbacks))
    stop_callbacks = StopCallbacks(callbacks, attempt, rank)
    stack.enter_context(stop_callbacks.listening())
    patches.replace(stack, run, "stop_callbacks", stop_callbacks)


class DoraRunner(MainRunner):
    """Calls the decorated `main` itself, so that the overrides of its subclass count."""

    def prepare(self, stack: ExitStack, config: Config, run: Run) -> Callable[[], object]:
        assert run.attempt
        main = self.function
        stack.enter_context(project_logging(self.basic_configs))
        _set_up(stack, main, run, run.attempt)
        _answer_with(stack, main, _own_xp(stack, main, config, run, run.attempt), run)
        if isinstance(main, HydraMain):
            dora_hydra.use_stored_config(stack, main, config, run.xp.folder)
        return main
