"""Going on from a grid's declarations, as far as its XPs' results allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.store import Decision, Outlook, UnsignedXP
from ..project.project import Project
from ..scheduling.expand import Declared
from ..scheduling.membership import XPKey
from ..scheduling.wanted import WantedXP
from ..snapshot.fingerprints import digest
from ..states.outlook import of_results, unsigned_statuses
from ..states.status import Status, observe
from .deciding import Decider, Progress
from .handles import handles_in
from .pipeline import Deferred, Pipeline
from .pruning import PruningPlan
from .signing import Signer


@dataclass
class Unfolded:
    """What a grid wants at one moment."""

    keys: list[XPKey] = field(default_factory=list)
    """Its XPs, in the order of the table. One leaves again if a decision no longer stands."""
    new: list[WantedXP] = field(default_factory=list)
    """Those that depend on a decision, and that the last call didn't give."""
    outlook: Outlook = field(default_factory=Outlook)
    is_open: bool = False
    """Whether a decision is still to come that nothing blocks."""
    stays_pruned: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)

    @property
    def statuses(self) -> list[Status]:
        """A status for each XP that has no signature yet."""
        return unsigned_statuses(self.outlook)


class Context:
    """One pass through a pipeline's steps, as a decider sees it.

    Attributes:
        project: The grid's project.
        grid: The name of the grid's record.
        decides: Whether anything may be written.
        foresees: Whether a decision that is due counts although it isn't recorded, as in a dry run.
        folder: Where the grid's deciders keep their records. It need not exist.
        keys: The XP of each handle that is known by now.
        stays_pruned: The pruned XPs that are not to go on. Deciders add to it.
        may_resume: Those of them that can still be promoted. Deciders add to it.
        pruning: Whom the jobs compare, and who is promoted. Deciders add to it.
    """

    def __init__(
        self, signer: Signer, pipeline: Pipeline, grid: str, decides: bool, foresees: bool
    ) -> None:
        self.project, self.keys = signer.project, signer.keys
        self.decides, self.foresees = decides, foresees
        self.folder = self.project.store.decisions(grid)
        self.stays_pruned: set[str] = set()
        self.may_resume: set[str] = set()
        self.grid, self.pruning = grid, PruningPlan()
        self.rows: dict[XPKey, None] = {}
        """The XPs that the grid wants, so far."""
        self.composed: dict[XPKey, WantedXP] = {}
        self.signed: dict[str, XPKey] = {}
        self._signer, self._known = signer, dict(pipeline.signed)

    def sig(self, handle: str) -> str | None:
        """Return the signature that a handle stands for, if that is known by now."""
        return self.keys[handle][0] if handle in self.keys else None

    def observe(self, xps: Sequence[str | XPKey]) -> list[Status]:
        """Return the statuses of XPs, each given by its signature or its key, without metrics."""
        store = self.project.store
        keys = [(xp, TRAIN) if isinstance(xp, str) else xp for xp in xps]
        return observe(store, [(store.xp(sig), kind) for sig, kind in keys], metrics=False)

    def declare(self, declared: Sequence[Declared]) -> list[str]:
        """Make XPs part of the grid, and return their signatures.

        Raises:
            UsageError: If one doesn't compose, or holds a handle that isn't known yet.
        """
        keys = self._keys_of_own(declared)
        self.rows.update(dict.fromkeys(keys))
        return [sig for sig, _ in keys]

    def sign(self, declared: Declared) -> str:
        """Return a declaration's signature as `declare` does, but leave the XP out of the grid."""
        return self._keys_of_own([declared])[0][0]

    def _keys_of_own(self, declared: Sequence[Declared]) -> list[XPKey]:
        """Sign a decider's declarations, whose values no launcher has looked through."""
        with_needs = [
            replace(xp, after=handles_in([*xp.after, *xp.overrides]), handle="") for xp in declared
        ]
        keys = self.keys_of(with_needs)
        if None in keys:
            raise UsageError(
                "A trial has a handle that is of another grid, or that isn't decided yet. "
                "To wait for one of this grid, search with launcher.after(handle)."
            )
        return [key for key in keys if key]

    def keys_of(self, declared: Sequence[Declared]) -> list[XPKey | None]:
        """Return each declaration's XP, or None if it needs a handle that isn't known."""
        signer, known = self._signer, self._known
        keys: dict[int, XPKey] = {}
        for level in signer.levels(declared):
            whole = {index: signer.with_winners_model(declared[index]) for index in level}
            digests = {index: self._digest(whole[index]) for index in level}
            missing = [index for index in level if digests[index] not in known]
            wanted_xps = signer.compose([whole[index] for index in missing]) if missing else []
            for index, wanted in zip(missing, wanted_xps, strict=True):
                known[digests[index]] = wanted.key
                first = self.composed.setdefault(wanted.key, wanted)
                first.wait_for([edge for edge in wanted.after if edge["source"] != wanted.sig])
            for index, name in digests.items():
                keys[index] = self.signed[name] = self.keys[declared[index].handle] = known[name]
        return [keys.get(index) for index in range(len(declared))]

    def note_winner(self, handle: str, winner: str, among: list[str], inputs: list[str]) -> None:
        """Have a decider's handle stand for its winner from here on."""
        kinds = dict(self.keys[candidate] for candidate in inputs)
        self.keys[handle] = winner, kinds.get(winner, TRAIN)
        self._signer.choices[handle] = winner, among

    def _digest(self, declared: Declared) -> str:
        parents = [self.keys[handle] for handle in declared.after]
        return digest(ascii((declared.overrides, declared.slurm, parents)))


class _Unfolding:
    """Steps through a pipeline, and collects what it gives."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.result = Unfolded(stays_pruned=context.stays_pruned)
        self._undecided: dict[str, tuple[str, Progress]] = {}
        """For each handle that isn't known, the label and the progress of its decision."""

    def add_xps(self, steps: Sequence[XPKey | Deferred]) -> None:
        context, unsigned = self._context, self.result.outlook.unsigned
        keys = iter(
            context.keys_of([step.declared for step in steps if isinstance(step, Deferred)])
        )
        for step in steps:
            if not isinstance(step, Deferred):
                context.rows[step] = None
                context.pruning.declared.add(step[0])
            elif key := next(keys):
                context.rows[key] = None
                context.pruning.declared.add(key[0])
            elif step.declared.handle not in self._undecided:
                label, progress = self._cause(step.declared.after)
                self._undecided[step.declared.handle] = label, progress
                xp = UnsignedXP(
                    row=len(context.rows) + len(unsigned),
                    delta=step.delta,
                    overrides=step.overrides,
                    decision=label,
                )
                unsigned.append(xp)

    def decide(self, decider: Decider) -> None:
        context, result, handle = self._context, self.result, decider.handle
        if handle and not context.keys.keys() >= set(decider.inputs):
            label, progress = self._undecided[handle] = self._cause(decider.inputs)
            progress = Progress(text=f"it needs {label}")
        else:
            progress = decider.step(context)
            result.is_open |= progress.is_open
            if progress.problem:
                result.problems.append(f"{decider.label} can't be decided. {progress.problem}")
            if handle and progress.winner:
                context.note_winner(handle, progress.winner, progress.among, decider.inputs)
            elif handle:
                self._undecided[handle] = decider.label, progress
        if handle:
            among = progress.among if progress.winner else []
            decision = Decision(
                label=decider.label,
                winner=progress.winner,
                text=progress.problem or progress.text,
                is_blocked=progress.is_blocked or bool(progress.problem),
                waits_for=[] if progress.winner or progress.problem else progress.among,
                results=of_results(context.project.store, among),
            )
            result.outlook.decisions.append(decision)

    def _cause(self, handles: Sequence[str]) -> tuple[str, Progress]:
        """Return the decision that these handles wait for. One that is stuck matters most."""
        causes = [self._undecided[handle] for handle in handles if handle in self._undecided]
        return min(causes, key=lambda cause: cause[1].is_open)


def unfold(
    project: Project,
    pipeline: Pipeline,
    grid: str,
    decides: bool = True,
    *,
    foresees: bool = False,
    accepts_drift: bool = False,
) -> Unfolded:
    """Make the decisions that are due, and return what the grid wants now.

    Any number of callers may do so at once, and they agree.

    Args:
        project: The grid's project.
        pipeline: Its declarations, with at least one decision. This updates `signed`.
        grid: The name of the grid's record.
        decides: If false, nothing is written, and only recorded decisions count.
        foresees: Without `decides`, have those count too that are due.
        accepts_drift: As for `identify`.

    Raises:
        UsageError: If an XP that has become known doesn't compose.
    """
    signer = Signer(project, pipeline.flags, accepts_drift, dict(pipeline.keys))
    context = Context(signer, pipeline, grid, decides, foresees)
    if decides:
        project.store.make_decisions(grid, pipeline.audience)
    unfolding = _Unfolding(context)
    for _, group in groupby(pipeline.steps, key=lambda step: isinstance(step, Decider)):
        steps = list(group)
        unfolding.add_xps([step for step in steps if not isinstance(step, Decider)])
        for decider in (step for step in steps if isinstance(step, Decider)):
            unfolding.decide(decider)

    context.pruning.settle(context)
    result = unfolding.result
    known = {*pipeline.keys.values(), *pipeline.signed.values()}
    result.keys, result.outlook.audience = list(context.rows), pipeline.audience
    result.new = [context.composed[key] for key in result.keys if key not in known]
    pipeline.signed = {name: key for name, key in context.signed.items() if key in context.rows}
    return result
