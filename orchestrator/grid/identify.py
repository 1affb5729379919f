"""Which stored XP a wanted one is, and whether the two still agree."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ..errors import RecordError, UsageError
from ..experiment import drift
from ..experiment.compose import Composer
from ..experiment.twins import Fingerprints, Twins, twin_note
from ..text import shorten
from .expand import Wanted

MAX_LINES = 10


def find_drift(wanted: Wanted) -> None:
    """An XP that has never run has no result to protect, so it takes the new defaults."""
    try:
        wanted.had_run = wanted.xp.has_run()
        wanted.drift = wanted.composed.drift_of(wanted.xp) if wanted.had_run else {}
    except RecordError as error:
        wanted.drift, wanted.damage = {}, str(error)


def _listed(lines: Sequence[str]) -> list[str]:
    more = [f"  ... and {len(lines) - MAX_LINES:,} more"] if len(lines) > MAX_LINES else []
    return [*(f"  {shorten(line, 400)}" for line in lines[:MAX_LINES]), *more]


def identify(composer: Composer, wanted: Sequence[Wanted], accepts_drift: bool = False) -> None:
    """Find each XP's drift, and put a twin in the place of a config that has been trained under another signature."""
    twins = Twins(composer)
    for one in wanted:
        find_drift(one)
    with composer.steady():
        found = [None if one.damage else twins.find(one.composed, one.xp, one.had_run, one.drift) for one in wanted]
    # An XP that is about to take new defaults stands for its old config no longer.
    changing = {one.xp.sig for one, twin in zip(wanted, found, strict=True) if accepts_drift and one.drift and not twin}
    for one, twin in zip(wanted, found, strict=True):
        if twin and twin.sig not in changing:
            one.own, one.xp, one.drift = one.xp, twin, {}


def remember_drift(wanted: Sequence[Wanted]) -> None:
    for one in wanted:
        if one.own is None and not one.damage and one.xp.folder.is_dir():
            drift.remember(one.xp, one.drift)


def start_afresh(wanted: Wanted) -> None:
    """`--clear` trains the config under its own signature, and never deletes an XP that has another."""
    wanted.xp, wanted.own = wanted.own or wanted.xp, None
    wanted.drift, wanted.damage, wanted.cleared = {}, None, True


def report_twins(wanted: Sequence[Wanted], tell: Callable[[str], None]) -> None:
    if lines := [twin_note(one.own.sig, one.xp) for one in wanted if one.own]:
        ending = "Those stand in, and nothing is trained twice. To train anew all the same, add a label=..."
        tell("\n".join(["Already there under other signatures:", *_listed(lines), ending]))


def report_equal_configs(wanted: Sequence[Wanted], tell: Callable[[str], None]) -> None:
    by_config: dict[tuple[str, str], dict[str, Wanted]] = defaultdict(dict)
    fingerprints = Fingerprints()
    for one in wanted:
        by_config[one.kind, fingerprints.of(one.composed.frozen)][one.xp.sig] = one
    lines = [
        " = ".join(
            f"{sig} ({shorten(' '.join(one.composed.overrides)) or 'the defaults'})" for sig, one in same.items()
        )
        for same in by_config.values()
        if len(same) > 1
    ]
    if lines:
        opening = "warning: These XPs have equal configs under different signatures, so each is trained:"
        tell("\n".join([opening, *_listed(lines), "Write their values alike, or tell them apart with a label=..."]))


def drift_error(drifted: Sequence[Wanted]) -> UsageError:
    return UsageError(
        "\n".join(
            [
                f"The defaults have changed under {len(drifted)} of the XPs since they ran, so they were left alone:",
                *_listed([f"{one.xp.sig}: {drift.describe(one.drift)}" for one in drifted]),
                "Choose one: --on-drift keep (go on with the frozen config), --on-drift accept (adopt the new one),",
                "--clear (start them again), or a label=... that gives the new config its own signature.",
            ]
        )
    )
