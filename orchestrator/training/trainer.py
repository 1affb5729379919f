"""The training loop of one attempt: epochs of stages, checkpoints, and stopping on request."""

import json
import logging
import time
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.checkpoints import Manifest
from ..experiment.reasons import Reason
from ..text import count
from ..util import records
from ..worker.context import Run
from ..worker.exits import RunFailure
from ..worker.signals import Stopped
from . import checks, stages
from .checkpoint import origin, parent
from .checkpoint.mirror import Mirror
from .checkpoint.writer import Writer
from .control_group import StopRequests, StopVote
from .data import Feed, Position, RankShare, to_device
from .hooks import Hook, ProfilerHook
from .metrics import Meter, means, merge, to_jsonable
from .overview import ProgressLines, log_overview
from .randomness import derive, seed_all
from .validating import Validator

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

STOP_UPLOAD_SECONDS = 5
"""A stopped job may have little time left, and must still requeue itself."""


class UnknownLength(UsageError):
    """The number of updates is not known before the data has been read."""


def _acts_on_steps(hook: Any) -> bool:
    methods = {name: getattr(hook, name, None) for name in ("before_step", "after_step")}
    return any(
        getattr(method, "__func__", method) is not getattr(Hook, name)
        for name, method in methods.items()
    )


class Trainer:
    def __init__(self, solver: "Solver", run: Run, hooks: list[Hook]) -> None:
        assert run.attempt
        self.solver, self.run, self.settings, self.control_group = (
            solver,
            run,
            solver.settings,
            solver.runtime.control_group,
        )
        self.hooks = [*hooks, *solver.orch_plugins.all]
        self._has_step_hooks = any(self.control_group.gather(any(map(_acts_on_steps, self.hooks))))
        if self.settings.profiler.enabled:
            self.hooks.append(
                ProfilerHook(
                    self.settings.profiler,
                    run.attempt.folder / f"trace-rank{self.control_group.rank}.json",
                )
            )
        policy = self.settings.checkpoint
        self._was_cleared = self.control_group.on_rank_zero(
            lambda: any(a.spec.cleared for a in run.xp.attempts())
        )
        self._mirror = (
            Mirror(run, policy, self._was_cleared)
            if policy.remote and self.control_group.rank == 0
            else None
        )
        self._writer = Writer(run, policy, solver.device, self._mirror, solver.runtime.mesh)
        self._ballot = solver.strategy.ballot = StopVote(self.control_group, self._wishes)
        self._validator = Validator(solver, run)
        self._saved: tuple[int, int, int] | None = None
        self._saved_at = time.monotonic()
        self._dataset = solver.datasets.get(TRAIN)
        self._may_save = True
        self.is_fitting = self.is_wrapping_up = False
        run.conclude = self.conclude

    # The start.

    def restore(self) -> bool:
        solver, run = self.solver, self.run
        log_overview(solver)
        solver.orch_feeds.prepare_single_passes()
        if self.settings.checkpoint.use:
            is_ready = self.control_group.on_rank_zero(
                lambda: origin.prepare_folder(run, self._mirror, self._was_cleared)
            )
            if not is_ready:
                raise Stopped
            if run.inputs:
                run.inputs.check()  # What the mirror has brought back may be of other code or data.
        loaded = origin.resume(run, solver.state, self.control_group)
        if loaded:
            self._saved, run.report["saved_step"] = self._place(), solver.global_step
        else:
            loaded = self._start_anew()
        solver.orch_step_log.begin(solver.global_step, loaded, is_own=self._saved is not None)
        run.report.update(loaded=loaded, first_step=solver.global_step, step=solver.global_step)
        self._report_length()
        self._validator.report()
        return bool(loaded)

    def _start_anew(self) -> origin.Loaded | None:
        """Start an XP that has no checkpoint: from another's, or from scratch."""
        solver, progress, settings = self.solver, self.solver.progress, self.settings
        settings.best.require_direction()
        lineage = progress.lineage
        loaded = parent.inherit(self.run, settings, solver.state, self.control_group)
        progress.lineage, progress.is_finishing, progress.worse_validations = lineage, False, 0
        if progress.position.stream:
            progress.position.stream["is_inherited"] = True
        if not loaded:
            logger.info(
                "Starting from scratch: this XP has no checkpoint, and no continue_from or resume_from."
            )
        elif solver.epoch > settings.optim.epochs:
            raise UsageError(
                f"resume_from={settings.resume_from} has already trained {solver.epoch - 1} epochs, and "
                f"optim.epochs={settings.optim.epochs} counts those too. Raise it to train longer."
            )
        self._may_save = False  # A checkpoint would pass the other XP's best off as this one's.
        self._validator.reconsider_best()
        self._may_save = True
        return loaded

    def _report_length(self) -> None:
        solver = self.solver
        needs_length = "updates_per_epoch" in vars(solver) or (
            self.settings.schedule.name in ("cosine", "linear")
            and not solver.overrides("build_scheduler")
        )
        if not (self.settings.optim.updates_per_epoch or solver.overrides(TRAIN)):
            # Only its first samples tell whether a stream's length is that of a pass.
            solver.orch_feeds.get(TRAIN, trains=True).prepare(solver.progress.position)
            vars(solver).pop("updates_per_epoch", None)
        try:
            solver.progress.updates_per_epoch = solver.updates_per_epoch
            self.run.report["total_steps"] = solver.total_steps
        except UnknownLength:
            if needs_length:
                raise
        self.run.report["epochs"] = self.settings.optim.epochs

    # Epochs.

    def fit(self) -> None:
        solver, progress = self.solver, self.solver.progress
        self.is_fitting = True
        solver.restore()
        self._tell("on_start")
        try:
            while solver.epoch <= self.settings.optim.epochs:
                self.check_in()
                if progress.is_finishing and not (progress.epoch_step or TRAIN in progress.pending):
                    self._wrap_up()
                    break
                self._run_epoch()
        except Stopped:
            self.conclude(stopped=True)
            raise
        except SystemExit as exit:
            raise RunFailure(
                Reason.EXCEPTION,
                f"The solver called sys.exit({exit.code!r}) at step {solver.global_step}, so the XP is unfinished. "
                "To end early on purpose, call self.stop().",
            ) from None
        except Exception:
            with suppress(
                Exception
            ):  # Once this rank has failed the others are killed, so let the last save finish.
                self._writer.wait()
            raise
        finally:
            solver.orch_step_log.release()
            solver.orch_feeds.close()
        if unread := checks.unread_splits(solver):
            logger.warning("No stage or hook has read the split %s.", ", ".join(map(repr, unread)))
        self.conclude(stopped=False)

    def _run_epoch(self) -> None:
        solver = self.solver
        if TRAIN not in solver.progress.pending:
            solver.run_stage(TRAIN, solver.train)
        is_last = solver.epoch == self.settings.optim.epochs
        if is_last:
            self._check_outcome()
        for stage in stages.AFTER_TRAINING:
            every = getattr(self.settings, stage).every
            if is_last or (every and solver.epoch % every == 0):
                self._run_stage(stage)
        solver.commit()

    def _wrap_up(self) -> None:
        """End early: the last epoch gets those of the final stages that it hasn't had."""
        solver, progress = self.solver, self.solver.progress
        logger.info(
            "Ending early, after %s and %s.",
            count(len(solver.history), "epoch"),
            count(progress.step, "step"),
        )
        self.run.report.update(epochs=len(solver.history), total_steps=progress.step)
        if not solver.history:
            return
        self._check_outcome()
        self.is_wrapping_up = True
        for stage in stages.AFTER_TRAINING:
            if stage not in solver.history[-1]:
                self._run_stage(stage)
        self.is_wrapping_up = False
        if progress.pending:
            solver.history[-1].update(to_jsonable(progress.pending))
            progress.pending, self._saved = {}, None
        self.save()

    def _check_outcome(self) -> None:
        progress = self.solver.progress
        progress.check_streak(
            max(1, min(2, progress.step))
        )  # A run that ends in a streak has not recovered from it.
        progress.check_skipped(self.settings.watchdog.max_skipped)

    def _run_stage(self, stage: str) -> None:
        solver = self.solver
        if (
            getattr(self.settings, stage).every == 0
            or stage in solver.progress.pending
            or not solver.has_stage(stage)
        ):
            return
        self.check_in()
        if list(solver.progress.pending) == [TRAIN] or solver.overrides(stage):
            self.save()  # The stage may fail. The user's own may take long, and need not look for a request to stop.
        self._validator.run(stage)

    def commit(self, save_checkpoint: bool) -> None:
        solver, progress = self.solver, self.solver.progress
        solver.history.append(to_jsonable(progress.pending))
        solver.orch_step_log.end_epoch(len(solver.history), progress.step)
        progress.end_epoch()
        seed_all(
            derive(self.settings.seed, "epoch", solver.epoch, solver.runtime.mesh.data_rank),
            solver.device,
        )
        self._tell("on_epoch_end")
        progress.is_finishing |= any(self.control_group.gather(solver.orch_wants_to_finish))
        if save_checkpoint:
            self.save()

    def conclude(self, stopped: bool) -> None:
        """Save if stopped, and see the last checkpoint through. The worker calls this if run() hasn't."""
        self.run.conclude = None
        if stopped and self._may_save and (self.solver.global_step or self.solver.history):
            self.save()
        self._writer.wait()
        if stopped:
            kept = (
                "nothing lost"
                if self.settings.checkpoint.use
                else "nothing saved, since checkpoint.use=false"
            )
            logger.info("Stopped at step %d, with %s.", self.solver.global_step, kept)
        self._finish(time.monotonic() + STOP_UPLOAD_SECONDS if stopped else None)
        if not stopped and self.control_group.rank == 0:
            self.run.afterwards = partial(
                self.solver.orch_plugins.after_training, self.run.xp, self.solver.cfg
            )

    def _finish(self, deadline: float | None) -> None:
        self._tell("on_end")
        if self._mirror:
            stop = self.run.stop
            if self.run.recorder:
                self.run.recorder.sync()
            self._mirror.finish(
                self.run.progressed,
                lambda: time.monotonic() > deadline if deadline else stop.requested,
            )

    # Steps.

    def _train_feed(self) -> Feed:
        """That of the dataset as it is now. A stream that a hook has put in another's place starts a new pass."""
        solver, position = self.solver, self.solver.progress.position
        dataset, feed = solver.datasets.get(TRAIN), solver.orch_feeds.get(TRAIN, trains=True)
        if dataset is not self._dataset and feed.is_stream and not solver.progress.epoch_step:
            solver.progress.position = Position(position.cycle + bool(position.offset))
        self._dataset = dataset
        feed.prepare(solver.progress.position)
        return feed

    def train(self) -> dict[str, Any]:
        """The rest of this epoch's steps."""
        solver, progress, accumulation = (
            self.solver,
            self.solver.progress,
            self.solver.orch_updates.accumulation,
        )
        if self.settings.best.patience and not self.is_fitting:
            raise UsageError(
                "best.patience ends orch's own loop, and this solver's run() has another. Leave it out."
            )
        solver.orch_layers.set_training()
        if not progress.epoch_step and accumulation.paths:
            accumulation.objects.reset()
        self._tell("on_epoch_start")
        feed = self._train_feed()
        steps = self.settings.optim.updates_per_epoch or feed.exact_steps()
        self._take_steps(feed, steps)
        if not progress.epoch_step:  # The pass had ended with the epoch before.
            self._take_steps(feed, steps)
        progress.check_streak(self.settings.watchdog.non_finite_steps)
        progress.check_skipped(
            self.settings.watchdog.max_skipped, at_least=self.settings.watchdog.non_finite_steps
        )
        solver.orch_step_log.share()
        metrics = self._means() | accumulation.results(solver)
        solver.meter = Meter()
        if skipped := progress.skipped_in_epoch():
            logger.warning(
                "%s of this epoch skipped: the loss or its gradient was not finite.",
                count(skipped, "update"),
            )
        return metrics

    def _means(self) -> dict[str, Any]:
        """Of the epoch so far, over all ranks."""
        skipped = self.solver.progress.skipped_in_epoch()
        return means(merge(self.control_group.gather(self.solver.meter.totals()))) | (
            {"skipped_updates": skipped} if skipped else {}
        )

    def _take_steps(self, feed: Feed, steps: int | None) -> None:
        """Up to `steps` in this epoch, or with None until the pass turns out to end."""
        solver, progress = self.solver, self.solver.progress
        if progress.is_finishing:
            return
        policy, patience = self.settings.checkpoint, self.settings.watchdog.non_finite_steps
        lines = ProgressLines(solver, steps or feed.expected_steps())
        left = None if steps is None else max(0, steps - progress.epoch_step)
        solver.orch_step_log.start_clock()
        with closing(feed.shares(progress.position, left, self._has_step_hooks)) as shares:
            for share in shares:
                wishes = self._step(share)
                if progress.step == 1:
                    self._validator.try_step()
                if solver.device.type == "cpu" or progress.step % patience == 0:
                    progress.check_streak(patience)
                self._act_on(wishes)
                if progress.is_finishing:
                    return
                if progress.epoch_step == steps:
                    continue  # The epoch's own checkpoint is next.
                if wishes.save or (policy.every_steps and progress.step % policy.every_steps == 0):
                    self.save()
                if lines.is_due():
                    lines.log(self._means())
        progress.position = feed.position

    def _step(self, share: RankShare) -> StopRequests:
        solver, progress = self.solver, self.solver.progress
        seed_all(
            derive(self.settings.seed, "step", progress.step, solver.runtime.mesh.data_rank),
            solver.device,
        )
        solver.orch_step_log.open(progress.step + 1, share.samples)
        for hook in self.hooks:
            hook.before_step(solver)
        solver.orch_updates.sizes = share.sizes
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
        return self._ballot.count(again=self._has_step_hooks)

    # What the ranks agree on.

    def _wishes(self) -> StopRequests:
        solver, minutes = self.solver, self.settings.checkpoint.every_minutes
        return StopRequests(
            stop=self.run.stop.requested,
            save=bool(minutes) and time.monotonic() - self._saved_at > 60 * (minutes or 0),
            write_failed=self._writer.has_failed(),
            finish=solver.orch_wants_to_finish,
            report=solver.orch_step_log.has_waited(),
        )

    def _act_on(self, wishes: StopRequests) -> None:
        self.solver.progress.is_finishing |= wishes.finish
        if wishes.report:
            self.solver.orch_step_log.share()
        if wishes.write_failed:
            self._writer.wait()
        if wishes.stop:
            raise Stopped

    def check_in(self) -> None:
        """Stop here, on all ranks, if any has been asked to."""
        self._act_on(self._ballot.count())

    # Checkpoints.

    def _place(self) -> tuple[int, int, int]:
        return self.solver.global_step, len(self.solver.history), len(self.solver.progress.pending)

    def save(self) -> None:
        solver, progress = self.solver, self.solver.progress
        if self._saved == self._place():
            return
        solver.orch_step_log.share()
        if not self.settings.checkpoint.use:
            self._saved, self._saved_at = self._place(), time.monotonic()
            if (
                self.control_group.rank == 0
                and self.run.attempt
                and not self.run.attempt.is_superseded()
            ):
                records.write_text(self.run.xp.folder / "history.json", json.dumps(solver.history))
            return
        progress.position = progress.position.of_all(self.control_group)
        manifest = Manifest(
            step=progress.step,
            epoch=len(solver.history),
            ends_epoch=not (progress.epoch_step or progress.pending),
            best_epoch=solver.best_state.epoch,
            suspect=progress.non_finite_steps() > 0,
            ranks=self.control_group.size,
            solver=f"{type(solver).__module__}.{type(solver).__qualname__}",
            lineage=progress.lineage,
            files={},
        )
        for optimizer in solver.state.optimizers():
            self._writer.guard(optimizer)
        state = solver.state.shared()
        path = self._writer.save(
            state,
            solver.state.own(),
            manifest,
            solver.state.replicated_keys(state),
            solver.state.model_keys(),
        )
        self._saved, self._saved_at = self._place(), time.monotonic()
        self.run.progressed()
        self._tell("on_checkpoint", path)

    def _tell(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            if method := getattr(hook, event, None):  # A hook need not be a Hook.
                method(self.solver, *arguments)
