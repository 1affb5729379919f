"""Finding an XP that has a wanted config already, under a signature from before a default moved."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..errors import RecordError, UsageError
from ..experiment.config import ABSENT, Config, overlay, value_at
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util.extensions import PROGRAM_KINDS
from .comparison import compare
from .composed import Composed
from .overrides import chooses_option
from .programs import program_in

if TYPE_CHECKING:
    from .compose import Composer

_AS_WRITTEN = frozenset({str, int, bool, type(None)})
_MAX_PARTS = 4096
_RESOLVER = re.compile(r"\$\{[\w.]+:")


def fingerprint(value: Any) -> str:
    """Text that is equal for equal configs, whatever the order of their keys, and for 1 and 1.0."""
    return Fingerprints().of(value)


class Fingerprints:
    """`fingerprint` for configs that share parts. Each part is read once, so none may change."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Config, str]] = {}
        """Each part is kept with its fingerprint, so that no other object gets its id."""

    def of(self, value: Any) -> str:
        if isinstance(value, list):
            return "[" + ",".join(map(self.of, value)) + "]"
        if not isinstance(value, dict):
            return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
        if id(value) not in self._by_id:
            if len(self._by_id) >= _MAX_PARTS:
                self._by_id.clear()
            entries = [
                f"{key!r}:{repr(item) if type(item) in _AS_WRITTEN else self.of(item)}"
                for key, item in value.items()
            ]
            hashed = hashlib.sha1(",".join(sorted(entries)).encode()).hexdigest()
            self._by_id[id(value)] = value, f"#{hashed}"
        return self._by_id[id(value)][1]


def _shaped_like(config: Any, model: Any) -> Any:
    """The config without the keys that `model` doesn't have."""
    if not (isinstance(config, dict) and isinstance(model, dict)):
        return config
    return {key: _shaped_like(value, model[key]) for key, value in config.items() if key in model}


def _keys(delta: list[list[Any]]) -> set[str]:
    return {key for key, _ in delta}


def forced(override: str, groups: Collection[str]) -> str:
    """A stored override with `++` for `+`, since the key that it added may be a default today."""
    is_added = re.match(r"\+\w", override) and not chooses_option(override, groups)
    return f"+{override}" if is_added else override


def equivalence_note(sig: str, equivalent: XP) -> str:
    """The words that tell the user why another XP stands in for this signature."""
    return f"{sig} has the config of XP {equivalent.sig}, from before a default moved"


class EquivalentXPs:
    """Searches an XP folder. It reads an XP's config only if its identity doesn't rule it out."""

    def __init__(self, composer: "Composer", store: Store) -> None:
        self._composer, self._store = composer, store
        self._frozen: dict[str, Config | None] = {}
        self._moved: dict[str, tuple[bool, Composed | None]] = {}

    def find(self, composed: Composed, signed: XP) -> XP | None:
        """An XP that has this config, other than `signed`, which has its signature."""
        if not self._by_changes or _RESOLVER.search(str(composed.delta)):
            return None
        if any(key.startswith("hydra.") for key, _ in composed.delta):
            return None  # No frozen config tells of Hydra's settings.
        for xp in self._candidates(composed):
            with suppress(RecordError):
                if xp.sig != signed.sig and self._is_equivalent(xp, composed):
                    return xp
        return None

    @cached_property
    def _by_changes(self) -> dict[tuple[str, ...], dict[str, list[XP]]]:
        """The XPs by the keys that they changed, then by the values that they gave those."""
        index: dict[tuple[str, ...], dict[str, list[XP]]] = defaultdict(lambda: defaultdict(list))
        for xp in map(self._store.xp, self._store.sigs()):
            with suppress(RecordError):
                if _RESOLVER.search(str(xp.identity.delta)):
                    continue  # What the resolver gave is not on record.
                if not self._composer.location.runs(program_in(xp.identity.overrides)):
                    continue
                changes = self._plain_changes(xp.identity.delta)
                keys = tuple(sorted(changes))
                index[keys][fingerprint([changes[key] for key in keys])].append(xp)
        return index

    def _plain_changes(self, delta: list[list[Any]]) -> Config:
        """The changes that can be looked up in a config. JSON turns a mapping's keys into text."""
        groups = self._composer.groups
        return {
            key: value
            for key, value in delta
            if key not in groups and not key.startswith("~") and "{" not in str(value)
            if key not in PROGRAM_KINDS
        }

    def _candidates(self, composed: Composed) -> Iterator[XP]:
        frozen = composed.frozen
        for keys, by_values in self._by_changes.items():
            yield from by_values.get(fingerprint([value_at(frozen, key) for key in keys]), [])

    def _since_it_ran(self, xp: XP) -> tuple[bool, Composed | None]:
        """Whether a default has moved under the XP, and what its overrides give, if anything."""
        overrides = [forced(override, self._composer.groups) for override in xp.identity.overrides]
        try:
            today = self._composer.compose(overrides)
            drift, as_it_ran = compare(self._composer, today, xp, xp.last_run()[1])
        except UsageError:
            return True, None
        if len(xp.identity.digest) < len(today.digest):
            # Dora made it, so its delta is only a guess from its arguments.
            is_signed_anew = not today.digest.startswith(xp.sig)
        else:
            is_signed_anew = _keys(today.delta) != _keys(xp.identity.delta)
        return bool(drift) or is_signed_anew, as_it_ran

    def _is_equivalent(self, xp: XP, composed: Composed) -> bool:
        """Whether the XP has run with this config, and a default has moved since."""
        if xp.sig not in self._frozen:
            self._frozen[xp.sig] = xp.frozen_config() if xp.has_run() else None
        stored = self._frozen[xp.sig]
        if stored is None:
            return False
        for key, value in self._plain_changes(composed.delta).items():
            had = value_at(stored, key)
            if had is not ABSENT and had != value:
                return False
        if xp.sig not in self._moved:
            self._moved[xp.sig] = self._since_it_ran(xp)
        has_moved, today = self._moved[xp.sig]
        if not has_moved:
            return False
        wanted = fingerprint(composed.frozen)
        if fingerprint(stored) == wanted:
            return True
        if today is None:
            return False
        # Keys may have been added to the defaults or removed from them too, which is no difference.
        return fingerprint(overlay(today.frozen, _shaped_like(stored, today.frozen))) == wanted
