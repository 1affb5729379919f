"""A search's trials: drawing the next, its record, and which earlier ones a space still has."""

import itertools
import json
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..secrets import refuse_credentials
from ..text import masked, shorten
from ..util import records
from . import sampling
from .sampling import Draw, Known, Space

SAMPLES = 12
"""So many points of a space are tried out before anything is submitted."""
_SKIPPING = ". Mend it, or raise optuna.TrialPruned() for a point that you don't want."

Writer = Callable[[Any], list[str]]
Signer = Callable[[list[str]], str]
"""Returns the signature of the XP that has these overrides besides the bound ones."""


@dataclass
class Trial:
    """The record of a trial. Creating it under the next number is what draws it."""

    draw: dict[str, Any]
    """The fields of a `Draw`."""
    overrides: list[str] = field(default_factory=list)
    sig: str | None = None
    error: str | None = None
    """Why it has no XP, if the space has raised or its values don't compose."""
    edition: str = ""
    """Names the run of the grid's file whose space it was drawn from."""


def _describe(error: BaseException, draw: Draw) -> str:
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return shorten(masked(f"for {draw.params}: {cause}"), 1000)


def _place_in_space(error: BaseException) -> str:
    """Return the line of the space that an exception has come through, if it has."""
    for caller, frame in itertools.pairwise(traceback.extract_tb(error.__traceback__)):
        if caller.filename == sampling.__file__:
            return f" at {os.path.basename(frame.filename)}:{frame.lineno}"
    return ""


def _is_plain(draw: Draw) -> bool:
    """Whether a record would give its parameters back as they are."""
    stored = json.loads(json.dumps(draw.params, default=repr))
    return stored == draw.params and stored.keys() == draw.distributions.keys()


def _overrides_of(draw: Draw, values: Any, write: Writer) -> list[str]:
    """Return the overrides for what a space has returned, or raise what it has raised."""
    if isinstance(values, BaseException):
        raise values
    if not isinstance(values, dict | list | tuple | str):
        raise UsageError(
            f"It has returned {shorten(repr(values))}, and not the values to bind. Return them, "
            'as in {"optim.lr": trial.suggest_float("lr", 1e-5, 1e-1, log=True)}.'
        )
    if not _is_plain(draw):
        raise UsageError(
            "A choice is not None, a bool, a number, a text or a list of those, so it can't be "
            "stored. Choose among names, and look the values up by them."
        )
    overrides = write([values])
    refuse_credentials(" ".join([*overrides, *draw.distributions.values()]), "A trial")
    return overrides


@dataclass
class Drawer:
    """Draws trials from a space, and signs them."""

    space: Space
    sampler: bytes
    mode: str
    write: Writer
    sign: Signer | None = None
    """None while the signatures can't be known."""

    def _trial(self, draw: Draw, values: Any) -> tuple[Trial, BaseException | None]:
        try:
            overrides = _overrides_of(draw, values, self.write)
            return Trial(vars(draw), overrides, self.sign and self.sign(overrides)), None
        except (Exception, SystemExit) as error:
            message = _describe(error, draw)
            if masked(repr(draw)) != repr(draw) or not _is_plain(draw):
                draw = Draw(draw.number, {}, {})
            return Trial(vars(draw), error=message), error

    def _draws(self, known: Sequence[Known], number: int) -> Iterator[tuple[Draw, Any]]:
        return sampling.Study(self.sampler, self.mode, known, number).draws(self.space)

    def samples(self) -> list[Trial]:
        """Return a few trials, to show what is wrong with a space before it matters.

        Raises:
            UsageError: If the space fails for one of them, or doesn't depend on its trial alone.
        """
        samples = []
        for draw, values in itertools.islice(self._draws([], 0), SAMPLES):
            trial, error = self._trial(draw, values)
            if error:
                hint = "" if isinstance(error, UsageError) else _SKIPPING
                raise UsageError(f"The space fails{_place_in_space(error)} {trial.error}{hint}")
            again = self.replayed(trial)
            if again is None or again.overrides != trial.overrides:
                raise UsageError(
                    f"The space gives other values each time for {shorten(str(draw.params))}, so "
                    "a second run wouldn't know its trials. Take all that varies from the trial, "
                    "within the ranges that it suggests."
                )
            samples.append(trial)
        if not samples:
            raise UsageError(
                f"The space has ruled out all of {sampling.MAX_DRAWS} points. Narrow its ranges."
            )
        return samples

    def check_sampler(self, samples: Sequence[Trial]) -> None:
        """Raise if the sampler lacks a package, which it imports only once it has results."""
        results = itertools.islice(itertools.cycle(samples), SAMPLES)
        known = [
            Known(replace(Draw(**trial.draw), number=number), float(number))
            for number, trial in enumerate(results)
        ]
        for _, values in itertools.islice(self._draws(known, SAMPLES), 1):
            if isinstance(values, ImportError):
                raise UsageError(
                    f"The sampler needs a package that is missing ({shorten(str(values))}). "
                    "Install it, or choose another sampler."
                )

    def next(self, known: Sequence[Known], number: int, taken: Sequence[Trial]) -> Trial | None:
        """Return a trial that is none of those `taken`, or None if the space is used up."""
        sigs = {trial.sig for trial in taken} - {None}
        errors = {trial.error for trial in taken} - {None}
        for draw, values in self._draws(known, number):
            trial, _ = self._trial(draw, values)
            if trial.sig not in sigs and trial.error not in errors:
                return trial
        return None

    def replayed(self, trial: Trial) -> Trial | None:
        """Return an earlier trial as today's space gives it, or None if that is another XP."""
        point = sampling.replay(self.space, Draw(**trial.draw))
        if point is None:
            return None
        now, _ = self._trial(*point)
        if now.error or trial.error:
            return now if now.error == trial.error else None
        is_same_xp = now.sig is not None and now.sig == trial.sig
        return now if is_same_xp or now.overrides == trial.overrides else None


def read_trials(folder: Path, start: int = 0) -> list[Trial]:
    """Return the records of a search from this one on, in the order in which they were drawn."""
    found = (records.read(folder / f"{index}.json", Trial) for index in itertools.count(start))
    return [trial for trial in itertools.takewhile(bool, found) if trial]


def claim_trial(folder: Path, index: int, trial: Trial) -> None:
    """Record a trial, unless another caller has drawn that one first."""
    folder.mkdir(parents=True, exist_ok=True)
    records.create(folder / f"{index}.json", trial)
