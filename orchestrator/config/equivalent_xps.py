"""EquivalentXPs: an XP that already has a wanted config, under the signature that it got before a default moved."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..errors import RecordError, UsageError
from ..experiment.config import ABSENT, Config, overlay, value_at
from ..experiment.store import Store
from ..experiment.xp import XP
from .comparison import compare
from .compose import Composed, Composer
from .overrides import chooses_option

_AS_WRITTEN = frozenset({str, int, bool, type(None)})
_MAX_PARTS = 4096
_RESOLVER = re.compile(r"\$\{[\w.]+:")


def fingerprint(value: Any) -> str:
    """Equal for equal configs, whatever the order of their keys, and for 1 and 1.0."""
    return Fingerprints().of(value)


class Fingerprints:
    """Fingerprints of configs that share parts. Each part is read once, so none may change while this is in use."""

    def __init__(self) -> None:
        self._known: dict[
            int, tuple[Any, str]
        ] = {}  # With the part itself, so that its id stays its own.

    def of(self, value: Any) -> str:
        if isinstance(value, list):
            return "[" + ",".join(map(self.of, value)) + "]"
        if not isinstance(value, dict):
            return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
        if id(value) not in self._known:
            if len(self._known) >= _MAX_PARTS:
                self._known.clear()
            entries = [
                f"{key!r}:{repr(v) if type(v) in _AS_WRITTEN else self.of(v)}"
                for key, v in value.items()
            ]
            entries.sort()
            self._known[id(value)] = (
                value,
                "#" + hashlib.sha1(",".join(entries).encode()).hexdigest(),
            )
        return self._known[id(value)][1]


def _shaped_like(config: Config, model: Config) -> Config:
    """Without the keys that `model` doesn't have."""
    return {
        key: _shaped_like(value, model[key])
        if isinstance(value, dict) and isinstance(model[key], dict)
        else value
        for key, value in config.items()
        if key in model
    }


def forced(override: str, groups: Collection[str]) -> str:
    """An XP's override, for today's config files: a key that it added may be among the defaults by now."""
    is_added = re.match(r"\+\w", override) and not chooses_option(override, groups)
    return f"+{override}" if is_added else override


class EquivalentXPs:
    """Reads each XP's identity once, when first asked. A config is read only if the identity doesn't rule it out."""

    def __init__(self, composer: Composer, store: Store) -> None:
        self._composer, self._store = composer, store
        self._frozen: dict[str, Config | None] = {}
        self._moved: dict[str, Composed | bool] = {}

    @cached_property
    def _by_changes(self) -> dict[tuple[str, ...], dict[str, list[XP]]]:
        """The XPs by the keys that they changed, then by the values that they gave those."""
        store = self._store
        index: dict[tuple[str, ...], dict[str, list[XP]]] = defaultdict(lambda: defaultdict(list))
        for xp in map(store.xp, store.sigs()):
            with suppress(RecordError):
                plain = sorted(
                    (c for c in xp.identity.delta if self._is_plain(c[0], c[1])), key=lambda c: c[0]
                )
                if not _RESOLVER.search(
                    str(xp.identity.delta)
                ):  # What it stood for is not on record.
                    index[tuple(key for key, _ in plain)][
                        fingerprint([value for _, value in plain])
                    ].append(xp)
        return index

    def _is_plain(self, key: str, value: Any) -> bool:
        # A mapping's keys may have become text on their way through JSON.
        return (
            key not in self._composer.groups and not key.startswith("~") and "{" not in str(value)
        )

    def _candidates(self, composed: Composed) -> Iterator[XP]:
        frozen = composed.frozen
        for keys, by_values in self._by_changes.items():
            yield from by_values.get(fingerprint([value_at(frozen, key) for key in keys]), [])

    def _since_defaults_moved(self, xp: XP) -> Composed | bool:
        """What the XP's overrides give now, if a default has moved under it. True if they give nothing any more."""
        if xp.sig not in self._moved:
            try:
                now = self._composer.compose(
                    [forced(override, self._composer.groups) for override in xp.identity.overrides]
                )
                drift, as_it_ran = compare(self._composer, now, xp, xp.last_run()[1])
                if len(xp.identity.digest) < len(
                    now.digest
                ):  # Dora's, whose delta is only a guess from its arguments.
                    has_moved = drift or not now.digest.startswith(xp.sig)
                else:
                    has_moved = drift or {c[0] for c in now.delta} != {
                        c[0] for c in xp.identity.delta
                    }
                self._moved[xp.sig] = as_it_ran if has_moved else False
            except UsageError:
                self._moved[xp.sig] = True
        return self._moved[xp.sig]

    def _is_twin(self, xp: XP, composed: Composed) -> bool:
        if xp.sig not in self._frozen:
            self._frozen[xp.sig] = xp.frozen_config() if xp.has_run() else None
        stored = self._frozen[xp.sig]
        if stored is None or any(
            (had := value_at(stored, key)) is not ABSENT and had != value
            for key, value in composed.delta
            if self._is_plain(key, value)
        ):
            return False
        now, wanted = self._since_defaults_moved(xp), fingerprint(composed.frozen)
        if now is False or fingerprint(stored) == wanted:
            return now is not False
        # Keys may have been added to the defaults or removed from them too, which is no difference.
        return (
            now is not True
            and fingerprint(overlay(now.frozen, _shaped_like(stored, now.frozen))) == wanted
        )

    def find(self, composed: Composed, own: XP) -> XP | None:
        """An XP other than `own`, the one with the config's signature, that has this config."""
        if not self._by_changes or _RESOLVER.search(str(composed.delta)):
            return None
        for xp in self._candidates(composed):
            with suppress(RecordError):
                if xp.sig != own.sig and self._is_twin(xp, composed):
                    return xp
        return None


def equivalence_note(sig: str, twin: XP) -> str:
    return f"{sig} has the config of XP {twin.sig}, from before a default moved"
