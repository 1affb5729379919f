"""Which stored XP a composed config is, and whether the two still agree."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import RecordError, UsageError
from ..experiment.store import SIGNATURE_DIGITS, Store
from ..experiment.xp import XP
from .comparison import compare
from .composed import Composed
from .drift import Drift
from .equivalent_xps import EquivalentXPs, fingerprint
from .overrides import chooses_option, key_of

if TYPE_CHECKING:
    from .compose import Composer


@dataclass
class Match:
    """An XP's folder, compared with a config."""

    xp: XP
    digest: str
    as_it_ran: Composed
    """Today's config with the XP's own choices of groups."""
    had_run: bool = False
    drift: Drift = field(default_factory=dict)
    damage: str | None = None
    """Why its records can't be read."""


class Matcher:
    """Finds the stored XPs of one project's configs."""

    def __init__(self, composer: "Composer", store: Store) -> None:
        self._composer, self._store = composer, store
        self._equivalent_xps = EquivalentXPs(composer, store)

    def check(self, composed: Composed, xp: XP, digest: str) -> Match:
        """Compare an XP with a config. One that has never run takes new defaults, with no drift."""
        match = Match(xp, digest, composed)
        try:
            match.had_run, last = xp.last_run()
            if match.had_run:
                match.drift, match.as_it_ran = compare(self._composer, composed, xp, last)
        except RecordError as error:
            match.damage = str(error)
        return match

    def own(self, composed: Composed, xp: XP) -> Match:
        """The XP with the config's signature: `xp`, unless that turns out to hold another."""
        if len(xp.sig) > SIGNATURE_DIGITS and not xp.folder.exists():
            # Another config of the grid may have claimed an XP of Dora's, which has no whole hash.
            short = self._store.xp(xp.sig[:SIGNATURE_DIGITS])
            with suppress(RecordError):
                xp = xp if short.identity.digest else short
        match = self.check(composed, xp, composed.digest)
        if not match.had_run:
            return match
        doras_digest = self._doras_digest(composed, xp)
        if doras_digest and doras_digest != composed.digest:
            other = self._store.locate(composed.digest, {xp.sig: doras_digest})
            return self.check(composed, other, composed.digest)
        # An override that gives a key its new default drops out of the signature, yet it asks for
        # what the old XP never had. So it gets an XP of its own.
        named = self._named_keys(composed)
        asked = {key: change["new"] for key, change in match.drift.items() if key in named}
        if not asked:
            return match
        salted = hashlib.sha1((composed.digest + fingerprint(asked)).encode()).hexdigest()
        digest = composed.digest[:SIGNATURE_DIGITS] + salted[SIGNATURE_DIGITS:]
        return self.check(composed, self._store.locate(digest, {xp.sig: composed.digest}), digest)

    def equivalent(self, composed: Composed, match: Match) -> XP | None:
        """The XP that has this config under another signature, if that of `match` has never run."""
        if match.had_run or match.damage:
            return None
        return self._equivalent_xps.find(composed, match.xp)

    def _named_keys(self, composed: Composed) -> set[str]:
        """The keys that the overrides set, also where they are written as argparse's flags."""
        keys = {
            key_of(override)
            for override in composed.overrides
            if not chooses_option(override, self._composer.groups)
        }
        return keys | {key.lstrip("-").replace("-", "_") for key in keys}

    def _doras_digest(self, composed: Composed, xp: XP) -> str | None:
        """The whole hash of an XP that Dora made with other overrides, if they still give it."""
        with suppress(RecordError, UsageError):
            if not xp.identity.digest and xp.identity.overrides != composed.overrides:
                digest = self._composer.compose(xp.identity.overrides).digest
                return digest if digest.startswith(xp.sig) else None
        return None
