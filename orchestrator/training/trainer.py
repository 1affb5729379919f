"""The training loop of one attempt: epochs of stages, checkpoints, and stopping on request."""

import json
import logging
import time
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import records
from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.checkpoints import Manifest
from ..worker.context import Run
from ..worker.endings import RunFailure
from ..worker.signals import Stopped
from .checkpoint import origin, parent
from .checkpoint.mirror import Mirror
from .checkpoint.writer import Writer
from .data import Share, shares, to_device
from .hooks import Profiler
from .metrics import Meter, means, merge, plain
from .randomness import derive, seed_all
from .step_log import NORM_EVERY
from .team import Ballot, Wishes
from .weights import swapped, weights_of

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

STOP_UPLOAD_SECONDS = 5
"""A stopped job may have little time left, and must still requeue itself."""


class Trainer:
    def __init__(self, solver: "Solver", run: Run) -> None:
        assert run.attempt
        self.solver, self.run, self.settings, self.team = solver, run, solver.settings, solver.runtime.team
        self.hooks = [*solver.build_hooks(), *solver.orch_plugins.all]
        if self.settings.profiler.enabled:
            self.hooks.append(Profiler(self.settings.profiler, run.attempt.folder / f"trace-rank{self.team.rank}.json"))
        policy = self.settings.checkpoint
        self._was_cleared = self.team.lead(lambda: any(a.request.cleared for a in run.xp.attempts()))
        self._mirror = Mirror(run, policy, self._was_cleared) if policy.remote and self.team.rank == 0 else None
        self._writer = Writer(run, policy, solver.device, self._mirror, solver.runtime.mesh)
        self._ballot = solver.strategy.ballot = Ballot(self.team, self._wishes)
        self._saved: tuple[int, int, int] | None = None
        self._saved_at = time.monotonic()
        self._shares: Generator[Share, None, None] | None = None
        run.conclude = self.conclude

    def restore(self) -> bool:
        solver, run = self.solver, self.run
        if self.settings.checkpoint.use:
            is_ready = self.team.lead(lambda: origin.prepare_folder(run, self._mirror, self._was_cleared))
            if not is_ready:
                raise Stopped
            if run.inputs:
                run.inputs.check()  # What the mirror has brought back may be of other code or data.
        loaded = origin.resume(run, solver.state, self.team)
        if loaded:
            self._saved, run.report["saved_step"] = self._place(), solver.global_step
        else:
            lineage = solver.progress.lineage
            loaded = parent.inherit(run, self.settings, solver.state, self.team)
            solver.progress.lineage = lineage
        if not loaded:
            logger.info("Starting from scratch: this XP has no checkpoint, and no continue_from or resume_from.")
        elif self._saved is None and solver.epoch > self.settings.optim.epochs:
            raise UsageError(
                f"resume_from={self.settings.resume_from} has already trained {solver.epoch - 1} epochs, and "
                f"optim.epochs={self.settings.optim.epochs} counts those too. Raise it to train longer."
            )
        solver.orch_step_log.begin(solver.global_step, loaded, is_own=self._saved is not None)
        solver.progress.updates_per_epoch = solver.updates_per_epoch
        run.report.update(loaded=loaded, first_step=solver.global_step, step=solver.global_step)
        run.report.update(epochs=self.settings.optim.epochs, total_steps=solver.total_steps)
        self._report_best()
        return bool(loaded)

    def fit(self) -> None:
        solver = self.solver
        solver.restore()
        self._tell("on_start")
        try:
            while solver.epoch <= self.settings.optim.epochs:
                self._run_epoch()
        except Stopped:
            self.conclude(stopped=True)
            raise
        except SystemExit as exit:
            raise RunFailure(
                "exception",
                f"The solver called sys.exit({exit.code!r}) at step {solver.global_step} of {solver.total_steps}, "
                "so the XP is unfinished. To end early on purpose, override run().",
            ) from None
        finally:
            if self._shares:
                self._shares.close()
        self.conclude(stopped=False)

    def conclude(self, stopped: bool) -> None:
        """Save if stopped, and see the last checkpoint through. The worker calls this if run() hasn't."""
        self.run.conclude = None
        if stopped and (self.solver.global_step or self.solver.history):
            self.save()
        self._writer.wait()
        if stopped:
            kept = "nothing lost" if self.settings.checkpoint.use else "nothing saved, since checkpoint.use=false"
            logger.info("Stopped at step %d, with %s.", self.solver.global_step, kept)
        self._finish(time.monotonic() + STOP_UPLOAD_SECONDS if stopped else None)
        if not stopped and self.team.rank == 0:
            self.run.afterwards = partial(self.solver.orch_plugins.after_training, self.run.xp, self.solver.cfg)

    def _finish(self, deadline: float | None) -> None:
        self._tell("on_end")
        if self._mirror:
            stop = self.run.stop
            if self.run.recorder:
                self.run.recorder.sync()
            self._mirror.finish(
                self.run.progressed, lambda: time.monotonic() > deadline if deadline else stop.requested
            )

    def _run_epoch(self) -> None:
        solver, pending = self.solver, self.solver.progress.pending
        self.check_in()
        if TRAIN not in pending:
            solver.run_stage(TRAIN, solver.train)
        if solver.epoch == self.settings.optim.epochs:  # A run that ends in a streak has not recovered from it.
            solver.progress.check_divergence(min(2, solver.total_steps))
        if self._is_due("valid") and ("valid" in solver.datasets or solver.overrides("valid")):
            self._before("valid")
            self._validate()
        for stage in ("evaluate", "generate"):
            has_work = solver.overrides(stage) or (stage == "evaluate" and {"evaluate", "valid"} & set(solver.datasets))
            if self._is_due(stage) and has_work:
                self._before(stage)
                with swapped(solver.model, solver.best_state.weights or (solver.ema.weights if solver.ema else None)):
                    solver.run_stage(stage, solver.without_training(stage))
        solver.commit()

    def _before(self, stage: str) -> None:
        self.check_in()
        if self.solver.overrides(stage):
            self.save()  # The user's own stage may take long, and need not look for a request to stop.

    def _is_due(self, stage: str) -> bool:
        every, epoch = getattr(self.settings, stage).every, self.solver.epoch
        is_time = epoch == self.settings.optim.epochs or (every and epoch % every == 0)
        return every != 0 and bool(is_time) and stage not in self.solver.progress.pending

    def _validate(self) -> None:
        solver = self.solver
        with swapped(solver.model, solver.ema.weights if solver.ema else None):
            metrics = solver.run_stage("valid", solver.without_training("valid"))
            metrics = self.team.gather(plain(metrics))[0]  # Ranks must agree on what is best.
            if solver.best_state.offer(metrics, weights_of(solver.model), solver.epoch):
                logger.info("New best state: %s=%.4g", self.settings.best.metric, solver.best_state.value)
        if isinstance(solver.scheduler, ReduceLROnPlateau):
            solver.scheduler.step(metrics[self.settings.best.metric.removeprefix("valid.")])
        self._report_best()

    def _report_best(self) -> None:
        if "valid" in self.solver.datasets or self.solver.overrides("valid"):
            self.run.report["best"] = self.solver.best_state.summary()

    def train(self) -> dict[str, Any]:
        """The rest of this epoch's steps."""
        solver, progress, steps = self.solver, self.solver.progress, self.solver.updates_per_epoch
        policy, patience = self.settings.checkpoint, self.settings.watchdog.non_finite_steps
        log_every = -(-steps // self.settings.logging.log_updates) if self.settings.logging.log_updates else steps
        self._shares = self._shares or shares(solver.plan(TRAIN), progress.position, self.settings.dataset.num_workers)
        solver.model.train()
        self._tell("on_epoch_start")
        started, first = time.monotonic(), progress.epoch_step
        solver.orch_step_log.start_clock()
        while progress.epoch_step < steps:
            share = next(self._shares)
            self._step(share)
            wishes = self._ballot.count()
            if solver.device.type == "cpu" or progress.step % patience == 0:
                progress.check_divergence(patience)
            self._act_on(wishes)
            if progress.epoch_step == steps:
                break  # The epoch's own checkpoint is next.
            if wishes.save or (policy.every_steps and progress.step % policy.every_steps == 0):
                self.save()
            if progress.epoch_step % log_every == 0:
                speed = (progress.epoch_step - first) / (time.monotonic() - started)
                shown = " | ".join(
                    f"{key} {value}" for key, value in solver.formatter(means(solver.meter.totals())).items()
                )
                logger.info(
                    "Train | Epoch %d | %d/%d | %s steps/s | %s",
                    solver.epoch,
                    progress.epoch_step,
                    steps,
                    f"{speed:.1f}" if speed >= 1 else f"{speed:.2g}",
                    shown,
                )
        progress.check_divergence(patience)
        metrics = means(merge(self.team.gather(solver.meter.totals())))
        solver.meter = Meter()
        return metrics

    def _step(self, share: Share) -> None:
        solver, progress = self.solver, self.solver.progress
        seed_all(derive(self.settings.seed, "step", progress.step, solver.runtime.mesh.data_rank), solver.device)
        solver.orch_step_log.open(progress.step + 1)
        solver.strategy.orch_wants_norm = progress.step == 0 or (progress.step + 1) % NORM_EVERY == 0
        for hook in self.hooks:
            hook.before_step(solver)
        solver.update(to_device(share.batches, solver.device))
        if solver.scheduler is not None and not isinstance(solver.scheduler, ReduceLROnPlateau):
            solver.scheduler.step()
        progress.advance(share.after)
        if solver.ema and progress.step % self.settings.optim.ema.updates == 0:
            solver.ema.update()
        solver.orch_step_log.close()
        self.run.report["step"] = progress.step
        self.run.progressed()
        for hook in self.hooks:
            hook.after_step(solver)

    def _wishes(self) -> Wishes:
        minutes = self.settings.checkpoint.every_minutes
        is_time = bool(minutes) and time.monotonic() - self._saved_at > 60 * (minutes or 0)
        return Wishes(self.run.stop.requested, is_time, self._writer.has_failed())

    def _act_on(self, wishes: Wishes) -> None:
        if wishes.write_failed:
            self._writer.wait()
        if wishes.stop:
            raise Stopped

    def check_in(self) -> None:
        """Stop here, on all ranks, if any has been asked to."""
        self._act_on(self._ballot.count())

    def commit(self, save_checkpoint: bool) -> None:
        solver, progress = self.solver, self.solver.progress
        solver.history.append(plain(progress.pending))
        solver.orch_step_log.end_epoch(len(solver.history), progress.step)
        progress.pending, progress.epoch_step = {}, 0
        seed_all(derive(self.settings.seed, "epoch", solver.epoch, solver.runtime.mesh.data_rank), solver.device)
        self._tell("on_epoch_end")
        if save_checkpoint:
            self.save()

    def _place(self) -> tuple[int, int, int]:
        return self.solver.global_step, len(self.solver.history), len(self.solver.progress.pending)

    def save(self) -> None:
        solver, progress = self.solver, self.solver.progress
        if self._saved == self._place():
            return
        if not self.settings.checkpoint.use:
            self._saved, self._saved_at = self._place(), time.monotonic()
            if self.team.rank == 0 and self.run.attempt and not self.run.attempt.is_superseded():
                records.write_text(self.run.xp.folder / "history.json", json.dumps(solver.history))
            return
        manifest = Manifest(
            step=progress.step,
            epoch=len(solver.history),
            ends_epoch=progress.epoch_step == 0,
            best_epoch=solver.best_state.epoch,
            suspect=progress.non_finite_steps() > 0,
            ranks=self.team.size,
            solver=f"{type(solver).__module__}.{type(solver).__qualname__}",
            lineage=progress.lineage,
            files={},
        )
        for optimizer in solver.state.optimizers():
            self._writer.guard(optimizer)
        state = solver.state.shared()
        path = self._writer.save(
            state, solver.state.own(), manifest, solver.state.replicated_keys(state), solver.state.model_keys()
        )
        self._saved, self._saved_at = self._place(), time.monotonic()
        self.run.progressed()
        self._tell("on_checkpoint", path)

    def _tell(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            if method := getattr(hook, event, None):  # A hook need not be a Hook.
                method(self.solver, *arguments)
