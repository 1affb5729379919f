"""`launcher.search`: keeping a search's places filled, and choosing its winner."""

import math
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from ..config.overrides import key_of
from ..errors import RecordError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.grid_names import GRID_PACKAGE
from ..scheduling.expand import Declared
from ..scheduling.wanted import Places
from ..secrets import refuse_credentials
from ..snapshot.fingerprints import digest
from ..states.status import Status
from ..states.waiting import wait_to_complete
from ..text import count, shorten
from .best import check_goal, choose_best, score_of
from .deciding import Decider, Progress
from .handles import with_signatures
from .pruning import MAX_RIVALS, Contest, Pruning, check_count, has_ended, why_unrecorded
from .sampling import Draw, Known, Space, pickled_sampler
from .trials import Drawer, Trial, claim_trial, read_trials

if TYPE_CHECKING:
    from .unfolding import Context

_WITH_JOB = (State.PENDING, State.RUNNING, State.UNKNOWN)


@contextmanager
def _pickling_by_value(*parts: object) -> Iterator[None]:
    """Have pickles hold the code of these parts and of the grid's files, which no job runs."""
    names = {
        GRID_PACKAGE,
        *(getattr(part, "__module__", "") for part in parts),
    } & sys.modules.keys()
    names -= cloudpickle.cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name in names:
            if name.partition(".")[0] not in ("orchestrator", "optuna", *sys.stdlib_module_names):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


@dataclass(kw_only=True)
class Search(Decider):
    """Draws trials as places come free. `Launcher.search` describes most fields."""

    base: Declared
    """What all its trials have in common."""
    earlier_bases: list[Declared]
    """That of each search that the grid has declared before it."""
    space: Space
    sampler: Any
    """It is replaced by its pickle."""
    metric: str
    mode: str
    scope: str
    trials: int
    parallel: int
    pruning: Pruning | None
    edition: str = field(default_factory=lambda: os.urandom(6).hex())
    replayed: dict[str, Trial | None] = field(default_factory=dict)
    """What this space makes of each record that an earlier edition has drawn."""

    def __post_init__(self) -> None:
        check_goal(self.metric, self.mode, self.scope)
        check_count("trials", self.trials, most=MAX_RIVALS)
        check_count("parallel", self.parallel)
        if not callable(self.space):
            raise UsageError(
                f"The space is {shorten(repr(self.space))}, but must be a function that takes an "
                "Optuna trial and returns the values to bind."
            )
        refuse_credentials(" ".join(self.base.overrides), "A value that is bound for a search")
        try:
            with _pickling_by_value(self.space, self.sampler):
                space, self.sampler = cloudpickle.dumps(self.space), pickled_sampler(self.sampler)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The space or the sampler can't be stored for the jobs that go on with the search "
                f"({shorten(str(error))}). Have the space use only plain values from outside it."
            ) from None
        refuse_credentials(os.fsdecode(space), "A value that the space uses")
        self.space = pickle.loads(space)  # A loop in the grid may go on to change its variables.

    def step(self, context: "Context") -> Progress:
        return _SearchStep(self, context).take()


class _SearchStep:
    """One look at a search."""

    def __init__(self, search: Search, context: "Context") -> None:
        self._search, self._context = search, context
        owner = context.project.for_xp(search.base.overrides)
        self._drawer = Drawer(search.space, search.sampler, search.mode, owner.writer(), self._sign)
        self._folder = self._own_folder()
        self._records: list[Trial] = []
        self._trials: list[Trial] = []
        """Those of the records that the search has today."""
        self._statuses: dict[str, Status] = {}
        self._scores: dict[str, float | None] = {}

    def _own_folder(self) -> Path:
        """Return where the trials are recorded, which follows from the values that are bound.

        So a search keeps its trials when its arguments or its place in the grid's file change.
        Those with the same values are numbered as they are declared, whichever begins first.
        """
        name = self._name_of(self._search.base)
        number = 1 + sum(self._name_of(base) == name for base in self._search.earlier_bases)
        return self._context.folder / f"{name}-{number}"

    def _name_of(self, base: Declared) -> str:
        context = self._context
        composer = context.project.for_xp(base.overrides).composer()
        sigs = {handle: sig for handle in base.after if (sig := context.sig(handle))}
        bound = sorted(
            with_signatures(override, sigs, is_hydras=False)
            for override in base.overrides
            if not composer.excludes(key_of(override))
        )
        return f"search-{digest(ascii(bound))}"

    def _declared(self, overrides: list[str]) -> Declared:
        base = self._search.base
        return replace(base, overrides=[*base.overrides, *overrides])

    def _sign(self, overrides: list[str]) -> str:
        return self._context.sign(self._declared(overrides))

    def _as_of_today(self, record: Trial) -> Trial | None:
        """Return a recorded trial, unless an edit of the space has made it another XP."""
        search, name = self._search, f"{self._folder.name}/{len(self._records)}"
        if record.edition == search.edition:
            return record
        if name not in search.replayed:
            search.replayed[name] = self._drawer.replayed(record)
        return search.replayed[name]

    def _catch_up(self) -> None:
        """Take in the trials that have been drawn since the last call, by anybody."""
        new = []
        for record in read_trials(self._folder, len(self._records)):
            trial = self._as_of_today(record)
            self._records.append(record)
            if trial and len(self._trials) < self._search.trials:
                self._trials.append(trial)
                new += [] if trial.error else [trial]
        sigs = self._context.declare([self._declared(trial.overrides) for trial in new])
        for trial, status in zip(new, self._context.observe(sigs), strict=True):
            trial.sig = status.sig  # An equivalent XP may stand in by now.
            self._statuses[status.sig] = status

    def _score(self, status: Status) -> float | None:
        if status.sig not in self._scores:
            goal = self._search.metric, self._search.mode, self._search.scope
            try:
                self._scores[status.sig] = score_of(status, *goal)
            except RecordError:
                self._scores[status.sig] = math.nan  # If it matters, `choose_best` will say so.
        return self._scores[status.sig]

    def _known(self, promoted: Sequence[str]) -> list[Known]:
        """Return what the sampler is told of the trials."""
        known = []
        for trial in self._trials:
            status, value = self._statuses.get(trial.sig or ""), None
            if status is None or (status.state is State.FAILED and has_ended(status)):
                value = math.nan
            elif has_ended(status) and status.sig not in promoted:
                value = self._score(status)
                if value is None:
                    continue
            known.append(Known(Draw(**trial.draw), value))
        return known

    def _unended(self) -> list[Status]:
        return [status for status in self._statuses.values() if not has_ended(status)]

    def _draw(self, promoted: Sequence[str]) -> bool:
        """Draw a trial for each free place. Returns whether more are to come."""
        search = self._search
        while len(self._trials) < search.trials:
            if len(self._unended()) + len(promoted) >= search.parallel:
                return True
            number = max((record.draw["number"] + 1 for record in self._records), default=0)
            trial = self._drawer.next(self._known(promoted), number, self._trials)
            if trial is None:
                return False
            if not self._context.decides:
                return True
            claim_trial(self._folder, len(self._records), replace(trial, edition=search.edition))
            self._catch_up()
        return False

    def take(self) -> Progress:
        search, context = self._search, self._context
        self._catch_up()
        if not (context.decides or any(trial.sig for trial in self._trials)):
            self._drawer.samples()  # Now that they can be composed.
        statuses = list(self._statuses.values())
        problem = why_unrecorded(statuses, search.metric, search.mode)
        contest = Contest(search.pruning, statuses) if search.pruning else None
        promoted = [status.sig for status in statuses if status.state is State.PRUNED]
        if contest:
            problem, promoted = problem or contest.problem, contest.promotable(context)
        queued = [status.sig for status in statuses if status.reason is Reason.WAITING_FOR_PLACE]
        free = max(0, search.parallel - len(self._unended()) + len(queued))
        has_more = bool(problem) or self._draw(promoted)

        is_over = not (has_more or promoted or self._unended())
        context.stays_pruned.update([*promoted, *queued])
        context.pruning.promoted.update([*promoted, *queued][:free])
        if contest:
            contest.group.sigs = list(self._statuses)
            contest.enter(context, is_over)
        else:
            context.pruning.in_full.update(self._statuses)
        self._share_places()
        if problem:
            return Progress(problem=problem, among=list(self._statuses))
        return self._winner() if is_over else self._under_way(promoted)

    def _share_places(self) -> None:
        """Have whoever submits the trials keep to `parallel`, also if they run many again."""
        busy = sum(status.state in _WITH_JOB for status in self._statuses.values())
        places = Places(self._search.parallel - busy)
        for sig in self._statuses:
            if wanted := self._context.composed.get((sig, TRAIN)):
                wanted.places = places

    def _under_way(self, promoted: Sequence[str]) -> Progress:
        unended = self._unended()
        ended = len(self._trials) - len(unended) - len(promoted)
        text = f"{ended:,} of {count(self._search.trials, 'trial')} have ended"
        among = [*(status.sig for status in unended), *promoted]
        waits = [wait_to_complete(status) for status in unended if status.attempt]
        obstacles = [wait.obstacle for wait in waits if wait and wait.obstacle]
        is_blocked = bool(obstacles) and len(obstacles) == len(among) and self._context.decides
        if is_blocked:
            text += f", and {obstacles[0]}"
        return Progress(text=text + self._losses(), is_blocked=is_blocked, among=among)

    def _winner(self) -> Progress:
        """Choose among the trials that have completed, so that all have had equal training."""
        search = self._search
        candidates = [
            status
            for status in self._statuses.values()
            if status.state is not State.COMPLETED or self._score(status) is not None
        ]
        progress = Progress(text="none of its trials has an XP", is_blocked=True)
        if candidates:
            progress = choose_best(
                self._context, candidates, search.metric, search.mode, search.scope
            )
        if len(self._trials) < search.trials:
            progress.text += f"; its space has only {count(len(self._trials), 'trial')}"
        progress.text += self._losses()
        return progress

    def _losses(self) -> str:
        """Say how many trials have no XP, since no row of the table shows them."""
        errors = [trial.error for trial in self._trials if trial.error]
        if not errors:
            return ""
        return f"; the space has failed for {count(len(errors), 'trial')}, as {errors[0]}"
