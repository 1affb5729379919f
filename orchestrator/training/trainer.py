"""The training loop of one attempt. It reads from the run down to the epoch and the step."""

import logging
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.reasons import Reason
from ..text import count
from ..worker.context import Run
from ..worker.exits import RunFailure
from ..worker.signals import Stopped
from . import checks, stages, trials
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.origin import Loaded
from .control_group import StopRequests, StopVote
from .data import Feed, Position, RankShare, to_device
from .hooks import Hook, ProfilerHook, acts_on_steps
from .metrics import Meter, means_over_ranks, to_jsonable
from .overview import ProgressLines, log_overview
from .validating import Validator

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class UnknownLength(UsageError):
    """The number of updates is not known before the data has been read."""


class Trainer:
    """Runs a solver's epochs, saves checkpoints, and stops all ranks together on request.

    All ranks call its methods together. A solver with a `run` of its own uses `restore`,
    `train_epoch` and `commit` in place of `fit`.
    """

    def __init__(self, solver: "Solver", run: Run, hooks: list[Hook]) -> None:
        assert run.attempt
        self.solver = solver
        self.run = run
        self.settings = solver.settings
        self.progress = solver.progress
        self.group = solver.runtime.control_group
        self.hooks = hooks
        self._has_step_hooks = any(self.group.gather(any(map(acts_on_steps, hooks))))
        if self.settings.profiler.enabled:
            trace = run.attempt.folder / f"trace-rank{self.group.rank}.json"
            self.hooks.append(ProfilerHook(self.settings.profiler, trace))
        self.checkpointer = Checkpointer(solver, run)
        self._stop_vote = solver.strategy.orch_stop_vote = StopVote(self.group, self._own_requests)
        self._validator = Validator(solver, run)
        self._train_dataset = solver.datasets.get(TRAIN)
        self._may_save = True
        self._is_fitting = False
        self._wants_to_finish = False
        self.is_ending_early = False
        run.conclude = self.conclude

    # The run.

    def fit(self) -> None:
        """Train from the newest checkpoint to the last epoch. Raises `Stopped` if told to stop."""
        solver, progress = self.solver, self.progress
        self._is_fitting = True
        solver.restore()
        self._call_hooks("on_start")
        try:
            while solver.epoch <= self.settings.optim.epochs:
                self.check_in()
                has_epoch_begun = progress.epoch_step or TRAIN in progress.pending
                if progress.is_finishing and not has_epoch_begun:
                    self._end_early()
                    break
                self._run_epoch()
        except Stopped:
            self.conclude(stopped=True)
            raise
        except SystemExit as exit:
            raise RunFailure(
                Reason.EXCEPTION,
                f"The solver called sys.exit({exit.code!r}) at step {progress.step}, so the XP is "
                "unfinished. To end early on purpose, call self.stop().",
            ) from None
        except Exception:
            # Once this rank has failed the others are killed, so let the last save finish.
            with suppress(Exception):
                self.checkpointer.wait()
            raise
        finally:
            solver.orch_step_log.release()
            solver.orch_feeds.close()
        if unread := checks.unread_splits(solver):
            logger.warning("No stage or hook has read the split %s.", ", ".join(map(repr, unread)))
        self.conclude(stopped=False)

    def restore(self) -> bool:
        """Load the XP's checkpoint, or else its parent's. Returns whether there was one."""
        solver = self.solver
        log_overview(solver)
        solver.orch_feeds.prepare_single_passes()
        resumed = self.checkpointer.resume()
        loaded = resumed or self._start_anew()
        step = self.progress.step
        solver.orch_step_log.begin(step, loaded, is_own=resumed is not None)
        self.run.report.update(loaded=loaded, first_step=step, step=step)
        self._report_length()
        self._validator.report()
        return bool(loaded)

    def _start_anew(self) -> Loaded | None:
        """Start an XP that has no checkpoint: from its parent's, or from scratch."""
        self.settings.best.require_direction()
        loaded = self.checkpointer.inherit()
        self._may_save = False  # A checkpoint would pass the parent's best off as this XP's.
        self._validator.reconsider_best()
        self._may_save = True
        return loaded

    def _report_length(self) -> None:
        """Put the run's length in the heartbeat. Raises if it is needed and can't be known."""
        solver, settings = self.solver, self.settings
        has_end = settings.schedule.name in ("cosine", "linear")
        schedule_needs_it = has_end and not solver.overrides("build_scheduler")
        was_asked_for = "updates_per_epoch" in vars(solver)
        if not (settings.optim.updates_per_epoch or solver.overrides(TRAIN)):
            # Only its first samples tell whether a stream's length is that of a pass.
            solver.orch_feeds.get(TRAIN, trains=True).prepare(self.progress.position)
            vars(solver).pop("updates_per_epoch", None)
        try:
            self.progress.updates_per_epoch = solver.updates_per_epoch
            self.run.report["total_steps"] = solver.total_steps
        except UnknownLength:
            if schedule_needs_it or was_asked_for:
                raise
        self.run.report["epochs"] = settings.optim.epochs

    def conclude(self, stopped: bool) -> None:
        """Save if stopped, and see the last checkpoint through. The worker does if `run` hasn't."""
        solver = self.solver
        self.run.conclude = None
        if stopped and self._may_save and (self.progress.step or solver.history):
            self.save()
        self.checkpointer.wait()
        if stopped:
            is_saved = self.settings.checkpoint.use
            outcome = "nothing lost" if is_saved else "nothing saved, since checkpoint.use=false"
            logger.info("Stopped at step %d, with %s.", self.progress.step, outcome)
        self._call_hooks("on_end")
        self.checkpointer.finish_mirror(stopped)
        if not stopped and self.group.rank == 0:
            after_training = solver.orch_plugins.after_training
            self.run.afterwards = partial(after_training, self.run.xp, solver.cfg)

    # An epoch.

    def _run_epoch(self) -> None:
        solver = self.solver
        if TRAIN not in self.progress.pending:
            solver.run_stage(TRAIN, solver.train)
        is_last = solver.epoch == self.settings.optim.epochs
        if is_last:
            self.progress.check_at_end(self.settings.watchdog)
        for stage in stages.AFTER_TRAINING:
            every = getattr(self.settings, stage).every
            if is_last or (every and solver.epoch % every == 0):
                self._run_stage(stage)
        solver.commit()

    def _run_stage(self, stage: str) -> None:
        """Run a stage that follows training, unless it is off, done or has nothing to do."""
        solver, finished = self.solver, self.progress.pending
        if stage in finished or not stages.is_on(solver, stage):
            return
        self.check_in()
        # The stage may fail. The user's own may also take long, and never look for a stop.
        if list(finished) == [TRAIN] or solver.overrides(stage):
            self.save()
        self._validator.run(stage)

    def commit(self, save_checkpoint: bool) -> None:
        """Add the epoch's metrics to the history, and start the next epoch."""
        solver, progress = self.solver, self.progress
        solver.history.append(to_jsonable(progress.pending))
        solver.orch_step_log.end_epoch(len(solver.history), progress.step)
        progress.end_epoch()
        solver.runtime.seed(self.settings.seed, "epoch", solver.epoch)
        self._call_hooks("on_epoch_end")
        progress.is_finishing |= any(self.group.gather(self._wants_to_finish))
        if self.run.pruner and not progress.is_finishing:
            self.run.pruner.after_solver_epoch(solver.history)
        if save_checkpoint:
            self.save()

    def _end_early(self) -> None:
        """Give the last epoch those of the final stages that it hasn't had."""
        history, progress = self.solver.history, self.progress
        epochs, steps = count(len(history), "epoch"), count(progress.step, "step")
        logger.info("Ending early, after %s and %s.", epochs, steps)
        self.run.report.update(epochs=len(history), total_steps=progress.step)
        if not history:
            return
        progress.check_at_end(self.settings.watchdog)
        self.is_ending_early = True
        for stage in stages.AFTER_TRAINING:
            if stage not in history[-1]:
                self._run_stage(stage)
        self.is_ending_early = False
        if progress.pending:
            history[-1].update(to_jsonable(progress.pending))
            progress.pending = {}
            self.checkpointer.mark_unsaved()
        self.save()

    # The train stage.

    def train_epoch(self) -> dict[str, Any]:
        """Take the rest of this epoch's steps, and return the epoch's metrics."""
        solver, progress = self.solver, self.progress
        if self.settings.best.patience and not self._is_fitting:
            raise UsageError(
                "best.patience ends orch's own loop, and this solver's run() has another. "
                "Leave it out."
            )
        solver.orch_layers.set_training()
        stage_metrics = solver.orch_updates.stage_metrics
        if not progress.epoch_step and stage_metrics.paths:
            stage_metrics.objects.reset()
        self._call_hooks("on_epoch_start")

        feed = self._train_feed()
        steps = self.settings.optim.updates_per_epoch or feed.exact_steps()
        self._take_steps(feed, steps)
        if not progress.epoch_step:  # The pass had ended with the epoch before.
            self._take_steps(feed, steps)

        progress.check_after_epoch(self.settings.watchdog)
        solver.orch_step_log.sum_over_ranks()
        metrics = self._epoch_means() | stage_metrics.compute(solver.runtime)
        solver.meter = Meter()
        if skipped := progress.skipped_in_epoch():
            updates = count(skipped, "update")
            logger.warning(
                "%s of this epoch skipped: the loss or its gradient was not finite.", updates
            )
        return metrics

    def _train_feed(self) -> Feed:
        """The feed of the train dataset. A stream that a hook has swapped in starts a new pass."""
        progress = self.progress
        dataset = self.solver.datasets.get(TRAIN)
        feed = self.solver.orch_feeds.get(TRAIN, trains=True)
        if dataset is not self._train_dataset and feed.is_stream and not progress.epoch_step:
            cycle = progress.position.cycle
            progress.position = Position(cycle + 1 if progress.position.offset else cycle)
        self._train_dataset = dataset
        feed.prepare(progress.position)
        return feed

    def _take_steps(self, feed: Feed, steps: int | None) -> None:
        """Train until the epoch has so many steps, or with None until the pass ends."""
        solver, progress = self.solver, self.progress
        if progress.is_finishing:
            return
        save_every = self.settings.checkpoint.every_steps
        patience = self.settings.watchdog.non_finite_steps
        lines = ProgressLines(solver, steps or feed.expected_steps())
        remaining = None if steps is None else max(0, steps - progress.epoch_step)
        solver.orch_step_log.start_clock()
        with closing(feed.shares(progress.position, remaining, self._has_step_hooks)) as shares:
            for share in shares:
                self._step(share)
                # A hook may have asked for something after the step's own vote began.
                requests = self._stop_vote.result(revote=self._has_step_hooks)
                if progress.step == 1:
                    trials.check_first_step(solver, self.run)
                if solver.device.type == "cpu" or progress.step % patience == 0:
                    progress.check_streak(patience)  # It waits for a GPU.
                self._act_on(requests)
                if progress.is_finishing:
                    return
                if progress.epoch_step == steps:
                    continue  # The epoch's own checkpoint is next.
                if requests.save or (save_every and progress.step % save_every == 0):
                    self.save()
                if lines.is_due():
                    lines.log(self._epoch_means())
        progress.position = feed.position

    def _step(self, share: RankShare) -> None:
        """One training step: the update, the scheduler and the EMA, between the hooks."""
        solver, progress = self.solver, self.progress
        solver.runtime.seed(self.settings.seed, "step", progress.step)
        solver.orch_step_log.start_step(progress.step + 1, share.samples)
        for hook in self.hooks:
            hook.before_step(solver)
        solver.orch_updates.batch_sizes = share.sizes
        solver.update(to_device(share.batches, solver.device))
        if solver.scheduler is not None and not isinstance(solver.scheduler, ReduceLROnPlateau):
            solver.scheduler.step()
        progress.advance(share.after)
        if solver.ema and progress.step % self.settings.optim.ema.updates == 0:
            solver.ema.update()
        solver.orch_step_log.end_step()
        self.run.report["step"] = progress.step
        self.run.progressed()
        for hook in self.hooks:
            hook.after_step(solver)

    def _epoch_means(self) -> dict[str, Any]:
        """The means of this epoch's steps so far, over all ranks."""
        metrics = means_over_ranks(self.solver.meter.totals(), self.group)
        if skipped := self.progress.skipped_in_epoch():
            metrics["skipped_updates"] = skipped
        return metrics

    # Stopping and saving.

    def request_finish(self) -> None:
        """Ask all ranks to end the run early. One rank alone may call this."""
        if not self._is_fitting:
            raise UsageError(
                "stop() ends orch's own loop, and this solver's run() has another. "
                "Break out of that."
            )
        self._wants_to_finish = True

    def check_in(self) -> None:
        """Raise `Stopped` on all ranks if any has been asked to stop."""
        self._act_on(self._stop_vote.result())

    def _own_requests(self) -> StopRequests:
        return StopRequests(
            stop=self.run.stop.requested,
            save=self.checkpointer.is_due_by_the_clock(),
            write_failed=self.checkpointer.has_failed(),
            finish=self._wants_to_finish,
            report=self.solver.orch_step_log.has_waited(),
        )

    def _act_on(self, requests: StopRequests) -> None:
        self.progress.is_finishing |= requests.finish
        if requests.report:
            self.solver.orch_step_log.sum_over_ranks()
        if requests.write_failed:
            self.checkpointer.wait()  # It raises the cause.
        if requests.stop:
            raise Stopped

    def save(self) -> None:
        """Start a checkpoint, unless the last one is of this very state."""
        if path := self.checkpointer.save():
            self._call_hooks("on_checkpoint", path)

    def _call_hooks(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            if method := getattr(hook, event, None):  # A hook need not be a Hook.
                method(self.solver, *arguments)
