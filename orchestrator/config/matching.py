"""Which stored XP a composed config is, and whether the two still agree."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import RecordError, UsageError
from ..experiment.store import SIGNATURE_DIGITS, Store
from ..experiment.xp import XP
from .comparison import compare
from .compose import Composed, Composer
from .drift import Drift
from .equivalent_xps import EquivalentXPs, fingerprint
from .overrides import chooses_option, key_of


@dataclass
class Match:
    xp: XP
    digest: str
    as_it_ran: Composed
    """Today's config with the XP's own choices of groups."""
    had_run: bool = False
    drift: Drift = field(default_factory=dict)
    damage: str | None = None
    """Why its records can't be read."""


class Matcher:
    def __init__(self, composer: Composer, store: Store) -> None:
        self._composer, self._store, self._equivalent_xps = (
            composer,
            store,
            EquivalentXPs(composer, store),
        )

    def check(self, composed: Composed, xp: XP, digest: str) -> Match:
        """An XP that has never run has no result to protect, so it takes the new defaults."""
        match = Match(xp, digest, composed)
        try:
            match.had_run, last = xp.last_run()
            if match.had_run:
                match.drift, match.as_it_ran = compare(self._composer, composed, xp, last)
        except RecordError as error:
            match.damage = str(error)
        return match

    def _doras_digest(self, composed: Composed, xp: XP) -> str | None:
        """The whole hash of an XP that Dora made with other overrides, if they still give its signature."""
        with suppress(RecordError, UsageError):
            if not xp.identity.digest and xp.identity.overrides != composed.overrides:
                digest = self._composer.compose(xp.identity.overrides).digest
                return digest if digest.startswith(xp.sig) else None
        return None

    def own(self, composed: Composed, xp: XP) -> Match:
        """The XP with the config's signature, which is `xp` unless that turns out to hold another config."""
        if len(xp.sig) > SIGNATURE_DIGITS and not xp.folder.exists():
            # Another config of the same grid may have taken the 8 digits, since Dora doesn't record whose they are.
            short = self._store.xp(xp.sig[:SIGNATURE_DIGITS])
            with suppress(RecordError):
                xp = xp if short.identity.digest else short
        match = self.check(composed, xp, composed.digest)
        if not match.had_run:
            return match
        if (theirs := self._doras_digest(composed, xp)) not in (None, composed.digest):
            return self.check(
                composed,
                self._store.locate(composed.digest, {xp.sig: str(theirs)}),
                composed.digest,
            )
        plain = (
            one for one in composed.overrides if not chooses_option(one, self._composer.groups)
        )
        named = {
            name
            for one in plain
            for name in (key_of(one), key_of(one).lstrip("-").replace("-", "_"))
        }
        # An override that names a new default drops out of the signature, yet asks for what the old XP never had.
        if asked := {key: change["new"] for key, change in match.drift.items() if key in named}:
            salted = hashlib.sha1((composed.digest + fingerprint(asked)).encode()).hexdigest()
            digest = composed.digest[:SIGNATURE_DIGITS] + salted[SIGNATURE_DIGITS:]
            return self.check(
                composed, self._store.locate(digest, {xp.sig: composed.digest}), digest
            )
        return match

    def equivalent(self, composed: Composed, own: Match) -> XP | None:
        """The XP that already has this config under another signature, if its own has never run."""
        return None if own.had_run or own.damage else self._equivalent_xps.find(composed, own.xp)
