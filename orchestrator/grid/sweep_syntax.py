"""Hydra's syntax of sweeps: from `lr=1,2` to the overrides `lr=1` and `lr=2`."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from ..config.compose import Composer
from ..config.explanations import unparsable
from ..config.overrides import QUOTED_TEXT, as_text, group_of, key_of, quote, with_stand_ins
from ..config.simplification import simplify
from ..errors import UsageError
from ..experiment.config import overlay
from ..text import say, shorten, some
from .launcher import MAX_XPS
from .sweep_record import Interval

Axis = list[str]
"""The overrides that one word of a sweep stands for. Each XP has one of them."""

_PARENT_KEYS = ("continue_from", "resume_from")
_CALL = re.compile(r"(\w+)\(")
# Quoted text is matched too, so that nothing inside it is taken for an item.
_ITEM = re.compile(rf"{QUOTED_TEXT.pattern}|(?<=[=,(])(?<!\\.) *([\w.+-]+) *(?=[,)]|$)")
_OF_MULTIRUN = re.compile(r"hydra[./](launcher|sweeper|sweep|mode|run)\b")


class _Groups:
    """What Hydra's parser asks of a config loader, in order to expand `glob`."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer

    def get_group_options(self, group: str, **filters: Any) -> list[str]:
        return self._composer.options_of(group)


def steers_multirun(override: str) -> bool:
    """Whether an override says how or where Hydra starts its jobs, which orch does in its place."""
    return bool(_OF_MULTIRUN.match(key_of(override)))


def axes_of(
    words: Sequence[str], composer: Composer, is_command: bool = False, draws: bool = False
) -> tuple[list[Axis], list[Interval]]:
    """Return an axis or an interval for each key. A key's last word wins.

    Args:
        words: The overrides, as they were typed. Secrets in them become references.
        composer: That of the code which is swept.
        is_command: Whether that is a command, whose values are text.
        draws: Whether the sweep is a search. Only that can have intervals.

    Raises:
        UsageError: If Hydra refuses a word, or the sweep has no XP or too many.
    """
    by_key = {word.partition("=")[0].strip(): word for word in words}
    axes, intervals, size = [], [], 1
    for word in by_key.values():
        if draws and (interval := _interval(word, composer)):
            intervals.append(interval)
            continue
        takes_text = is_command and "=" in word and not composer.excludes(key_of(word))
        axis = _text_axis(word, composer) if takes_text else _axis(word, composer)
        axes.append(list(dict.fromkeys(axis)))
        size *= len(axes[-1])
        if size > MAX_XPS and not draws:
            raise _too_many(f"The sweep over {some(map(key_of, by_key))}")
    return axes, intervals


def _interval(word: str, composer: Composer) -> Interval | None:
    """Return the interval that a word is, if it is one."""
    if "interval" not in _CALL.findall(QUOTED_TEXT.sub("", word)) or steers_multirun(word):
        return None
    stored_form(word, composer)  # It keeps what is too large from the parser.
    parsed = _parse(word, word, composer)
    if parsed.is_hydra_override() or not isinstance(sweep := parsed.value(), IntervalSweep):
        return None
    low, high, is_log = sweep.start, sweep.end, "log" in sweep.tags
    assert low is not None and high is not None
    if unknown := sweep.tags - {"log"}:
        raise UsageError(f"{shorten(word)} has the tag {some(unknown)}. The only one is log.")
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise UsageError(f"{shorten(word)} must go from a finite number to a higher one.")
    if is_log and low <= 0:
        raise UsageError(f"{shorten(word)} is on a log scale, so it must begin above 0.")
    return Interval(key=word.partition("=")[0].strip(), low=low, high=high, log=is_log)


def configured_words(axes: Sequence[Axis], composer: Composer, draws: bool) -> list[str]:
    """Return an app's `hydra.sweeper.params`, which Hydra puts before the words that are typed.

    Only a search takes those that are meant for another sweeper than the basic one.
    """
    fixed = [axis[0] for axis in axes if len(axis) == 1]
    try:
        sweepers = composer.values_by_file("hydra.sweeper", fixed)
    except UsageError:  # Composing the XPs will say why.
        return []
    settings: dict[str, Any] = functools.reduce(overlay, filter(None, sweepers.values()), {})
    words = [f"{key}={values}" for key, values in (settings.get("params") or {}).items()]
    is_basic = settings.get("_target_", "BasicSweeper").endswith("BasicSweeper")
    if words and not (is_basic or draws):
        say(
            "note: The config's hydra.sweeper.params are for another sweeper, and are not swept "
            "here. --trials draws from them, and `python SCRIPT.py -m hydra/launcher=orch` runs "
            "that sweeper."
        )
        return []
    return words


def as_flags(axis: Axis, write: Callable[[Any], list[str]]) -> Axis:
    """Return the axis as the flags that a project on argparse writes for its keys and values."""
    parsed = map(OverridesParser.create().parse_override, axis)
    return ["=".join(write({override.key_or_group: override.value()})) for override in parsed]


def stored_form(override: str, composer: Composer) -> str:
    """Return an override that has been checked against orch's limits, and holds no secret."""
    [stored] = simplify([override], composer.groups, composer.location.expands_signatures)
    return stored


def _axis(word: str, composer: Composer) -> Axis:
    """Return the overrides of a config's key or group. One that is no sweep stays as it is."""
    if steers_multirun(word):
        raise UsageError(
            f"{shorten(word)} is for Hydra's own multirun. Leave it out: orch has --backend, "
            "--gpus, slurm.KEY=VALUE and ORCH_DIR for its jobs. For one of Hydra's sweepers, run "
            "`python SCRIPT.py -m hydra/launcher=orch`."
        )
    stored = stored_form(word, composer)
    if not _parse(stored, with_stand_ins(stored, composer.groups), composer).is_sweep_override():
        return [stored]
    # A parent's signature, such as 1234e567, may read as a number.
    names_xps = composer.location.expands_signatures and key_of(word) in _PARENT_KEYS
    sweep = _parse(word, _with_items_quoted(word) if names_xps else word, composer)
    return [stored_form(override, composer) for override in _expand(word, sweep, composer)]


def _text_axis(word: str, composer: Composer) -> Axis:
    """Return the overrides of a command's key, with each value as it was typed: 3.10 is not 3.1."""
    key, _, value = word.partition("=")
    overrides = [word]
    if "," in value or _CALL.match(value):
        stored_form(word, composer)  # It keeps what is too large from the parser.
        parsed = _parse(word, _with_items_quoted(word), composer)
        if parsed.is_sweep_override():
            overrides = _expand(word, parsed, composer)
    texts = (_text_in(override, composer) for override in overrides)
    return [_plainly(stored_form(f"{key}={quote(text)}", composer)) for text in texts]


def _text_in(override: str, composer: Composer) -> str:
    """Return an override's value without Hydra's quotes, or its escapes as in `a\\,b`."""
    written = override.partition("=")[2]
    if "\\" in written:
        with suppress(UsageError):
            value = _parse(override, override, composer).value()
            return value if isinstance(value, str) else written
    return as_text(written)


def _plainly(override: str) -> str:
    """Return a command's override without quotes that it doesn't need."""
    return re.sub(r'^([^=]*)="([\w./+-]+)"$', r"\1=\2", override)


def _expand(word: str, sweep: Override, composer: Composer) -> Axis:
    """Return the overrides that Hydra's basic sweeper makes of a sweep."""
    try:
        _require_enumerable(word, sweep)
        [jobs] = BasicSweeper.split_arguments([sweep], None)
    except (HydraException, ValueError, ArithmeticError) as error:
        raise UsageError(
            f"The values of {shorten(word)} can't be listed: {shorten(str(error))}. "
            "A range takes finite numbers, and a step other than 0."
        ) from None
    if not jobs:
        options = composer.options_of(group_of(word))
        hint = f"Its options: {some(options, 20)}." if options else "Give it at least one."
        raise UsageError(f"{shorten(word)} gives {key_of(word)} no value. {hint}")
    return [override for [override] in jobs]


def _parse(word: str, readable: str, composer: Composer) -> Override:
    groups: Any = _Groups(composer)
    try:
        [parsed] = OverridesParser.create(groups).parse_overrides([readable])
    except HydraException as error:
        raise UsageError(unparsable(word, str(error))) from None
    return parsed


def _with_items_quoted(word: str) -> str:
    """Put the items of a choice in quotes, so that Hydra reads none as a number or a constant."""
    unquoted = QUOTED_TEXT.sub("", word)
    if "[" in unquoted or "{" in unquoted or set(_CALL.findall(unquoted)) - {"choice", "shuffle"}:
        return word
    return _ITEM.sub(lambda match: quote(match[1]) if match[1] else match[0], word)


def _require_enumerable(word: str, sweep: Override) -> None:
    """Refuse a sweep whose values the basic sweeper would not list, or not in our lifetime."""
    if sweep.is_hydra_override():
        raise UsageError(
            f"{shorten(word)} sweeps over Hydra's own settings, which tell no XPs apart. "
            "Give it one value."
        )
    if sweep.is_interval_sweep():
        raise UsageError(
            f"{shorten(word)} is an interval. Say how many values to draw from it, as with "
            f"--trials 20, or list them, as in '{key_of(word)}=range(0,1,0.25)'."
        )
    values = sweep.value()
    if isinstance(values, RangeSweep):
        past_the_limit = itertools.islice(values.range(), MAX_XPS, None)
        if next(past_the_limit, None) is not None:
            raise _too_many(shorten(word))


def _too_many(subject: str) -> UsageError:
    return UsageError(
        f"{subject} has more than {MAX_XPS:,} XPs, the limit for one grid. Give it fewer values."
    )
