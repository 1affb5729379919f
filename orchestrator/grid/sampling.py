"""Drawing a search's next trial with Optuna, from a study that is rebuilt for the purpose.

Only this module imports Optuna and NumPy, and only a grid with a search imports it.
"""

import io
import math
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy
import optuna
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.samplers import BaseSampler, CmaEsSampler, GPSampler, RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState, create_trial

from ..errors import UsageError
from ..text import shorten

Space = Callable[[Any], Any]
"""Takes an Optuna trial, and returns values to bind."""

MAX_DRAWS = 300
"""After so many draws in a row that are all of no use, a space counts as used up."""
MAX_MODEL_DRAWS = 5
"""A sampler with a model keeps to the best points of a small space. Chance then finds the rest."""


@dataclass
class Draw:
    """A point of a space, with all that a sampler has noted for it."""

    number: int
    """Optuna's. Draws that were of no use have had one too."""
    params: dict[str, Any]
    distributions: dict[str, str]
    trial_notes: dict[str, Any] = field(default_factory=dict)
    study_notes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Known:
    """What a sampler is told of an earlier trial."""

    draw: Draw
    value: float | None
    """None while it runs, and NaN if it has failed."""


class _SamplerPickler(cloudpickle.Pickler):
    """Stores a sampler for the trial with a number, from which its random numbers then follow.

    Each process gets the sampler as it was declared, and would otherwise draw the same point.
    """

    number: int | None = None

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, type(threading.Lock())):  # The genetic samplers have one.
            return threading.Lock, ()
        if isinstance(part, numpy.random.RandomState) and self.number is not None:
            return numpy.random.RandomState, ([part.randint(2**31), self.number],)
        return super().reducer_override(part)


def pickled_sampler(sampler: object, number: int | None = None) -> bytes:
    """Return the sampler that a search was given, or the default for None, as it is stored."""
    sampler = TPESampler(seed=0) if sampler is None else sampler
    if not isinstance(sampler, BaseSampler):
        raise UsageError(
            f"The sampler is {shorten(repr(sampler))}, but must be one of Optuna's, "
            "such as optuna.samplers.RandomSampler(seed=1)."
        )
    if getattr(sampler, "_constraints_func", None):
        raise UsageError(
            "The sampler has a constraints_func, which a search would never call. "
            "Call trial.set_constraint in the space, or raise optuna.TrialPruned() there."
        )
    pickler = _SamplerPickler(stored := io.BytesIO())
    pickler.number = number
    pickler.dump(sampler)
    return stored.getvalue()


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():  # Of what is checked here, or is no harm.
            warnings.filterwarnings("ignore", "Choices for a categorical|The value .* is out of")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _as_optuna_trial(known: Known, worst: float | None) -> FrozenTrial:
    """Return an earlier trial as one that every sampler learns from.

    Most ignore a trial that is pruned or has failed, and would draw its like again. So the one
    counts as complete with the value that it has reached, and the other with the worst of all.
    """
    draw, state, value = known.draw, TrialState.RUNNING, known.value
    if value is not None:
        value = value if math.isfinite(value) else worst
        state = TrialState.FAIL if value is None else TrialState.COMPLETE
    distributions = {name: json_to_distribution(text) for name, text in draw.distributions.items()}
    return create_trial(
        state=state,
        value=value,
        params=draw.params,
        distributions=distributions,
        system_attrs=draw.trial_notes,
    )


def _call(space: Space, trial: BaseTrial) -> Any:
    """Return what the space returns, or the exception that it raises."""
    try:
        return space(trial)
    except (Exception, SystemExit) as error:
        return error


def _is_ruled_out(trial: BaseTrial, values: Any) -> bool:
    """Whether the space has said that it doesn't want this point."""
    is_infeasible = any(excess > 0 for excess in trial.constraints.values())
    return is_infeasible or isinstance(values, optuna.TrialPruned)


class Study:
    """An Optuna study in memory, with the trials that a search has so far.

    Args:
        sampler: What `pickled_sampler` made of the grid's.
        mode: "min" or "max".
        earlier: The trials, by rising number.
        number: The first number that no trial has had, even one that the search has dropped.
    """

    def __init__(self, sampler: bytes, mode: str, earlier: Sequence[Known], number: int) -> None:
        self._storage = optuna.storages.InMemoryStorage()
        self._number = number
        reseeded = pickle.loads(pickled_sampler(pickle.loads(sampler), number))
        direction = StudyDirection.MINIMIZE if mode == "min" else StudyDirection.MAXIMIZE
        with _quietly():
            self._study = optuna.create_study(
                storage=self._storage, sampler=reseeded, direction=direction
            )
        self._id = self._storage.get_study_id_from_name(self._study.study_name)
        values = [known.value for known in earlier if known.value is not None]
        worst = (max if mode == "min" else min)(filter(math.isfinite, values), default=None)
        with _quietly():
            by_number = {
                known.draw.number: _as_optuna_trial(known, worst)
                for known in earlier
                if known.draw.params
            }
        # BruteForceSampler would take an ended trial without parameters for the whole space.
        unused = create_trial(state=TrialState.RUNNING)
        self._study.add_trials(by_number.get(index, unused) for index in range(number))
        for known in earlier:
            for key, value in known.draw.study_notes.items():
                self._storage.set_study_system_attr(self._id, key, value)

    def draws(self, space: Space) -> Iterator[tuple[Draw, Any]]:
        """Yield points, each with what the space returns or raises, until the caller takes one."""
        has_model = isinstance(self._study.sampler, TPESampler | GPSampler | CmaEsSampler)
        notes_before = self._storage.get_study_system_attrs(self._id).copy()
        for count in range(MAX_DRAWS):
            if count == MAX_MODEL_DRAWS and has_model:
                self._study.sampler = RandomSampler(seed=self._number)
            with _quietly():
                trial = self._study.ask()
                values = _call(space, trial)
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
            if not _is_ruled_out(trial, values):
                yield self._as_draw(self._storage.get_trial(trial_id), notes_before), values
            # TPE keeps away from a pruned point. It would draw a failed one's like again.
            self._storage.set_trial_state_values(trial_id, TrialState.PRUNED)

    def _as_draw(self, trial: FrozenTrial, notes_before: dict[str, Any]) -> Draw:
        notes = self._storage.get_study_system_attrs(self._id)
        new_notes = {key: value for key, value in notes.items() if notes_before.get(key) != value}
        return Draw(trial.number, trial.params, _as_text(trial), trial.system_attrs, new_notes)


def _as_text(trial: FrozenTrial | FixedTrial) -> dict[str, str]:
    try:
        return {name: distribution_to_json(value) for name, value in trial.distributions.items()}
    except TypeError:  # A choice is no plain value.
        return {}


def replay(space: Space, draw: Draw) -> tuple[Draw, Any] | None:
    """Return an earlier point in today's ranges, with what the space returns or raises for it.

    Returns None if the space has no such point.
    """
    trial = FixedTrial(draw.params, draw.number)
    with _quietly():
        values = _call(space, trial)
    try:
        create_trial(value=0, params=draw.params, distributions=trial.distributions)
    except ValueError:
        return None
    if _is_ruled_out(trial, values):
        return None
    now = Draw(draw.number, draw.params, _as_text(trial), draw.trial_notes, draw.study_notes)
    return now, values
