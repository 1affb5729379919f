"""Giving declarations that hold handles their signatures, parents before children."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.overrides import key_of
from ..experiment.edges import edge_to
from ..project.project import Project
from ..scheduling.expand import Declared, each_once, expand_each
from ..scheduling.identify import identify
from ..scheduling.membership import XPKey
from ..scheduling.wanted import WantedXP
from ..snapshot.parents import KEYS
from .handles import handles_in, with_signatures

_OF_THE_MODEL = re.compile(r"model($|[./])")


@dataclass
class Signer:
    """Composes declarations, and learns from each what its handle stands for."""

    project: Project
    flags: Mapping[str, Any]
    """The `slurm.*` settings that the command gives."""
    accepts_drift: bool = False
    keys: dict[str, XPKey] = field(default_factory=dict)
    """The XP of each handle that is known."""
    choices: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    """For the handle of a winner, or of what continues from one: that winner and its rivals."""

    def levels(self, declared: Sequence[Declared]) -> list[list[int]]:
        """Group the declarations' indices, so that each needs only handles of earlier groups.

        Those that need a handle which isn't known, and isn't among them, are left out.
        """
        depths = dict.fromkeys(self.keys, -1)
        levels = defaultdict(list)
        for index, declaration in enumerate(declared):
            depth = 0
            if declaration.after:
                if not all(handle in depths for handle in declaration.after):
                    continue
                depth = 1 + max(depths[handle] for handle in declaration.after)
            depths.setdefault(declaration.handle, depth)
            levels[depth].append(index)
        return [levels[depth] for depth in sorted(levels)]

    def with_winners_model(self, declaration: Declared) -> Declared:
        """Give a solver that continues from a winner the `model` settings that this has won with.

        The winner's weights fit no other model, and the grid can't know which that is going to be.
        """
        sources = [text for text in declaration.overrides if key_of(text) in KEYS]
        handle = next(iter(handles_in(sources[-1:])), None)
        if handle not in self.choices:
            return declaration
        if not self.project.for_xp(declaration.overrides).entry.runs_solver:
            return declaration
        winner, rivals = self.choices[declaration.handle] = self.choices[handle]
        store, own_keys = self.project.store, set(map(key_of, declaration.overrides))

        def is_shared(override: str) -> bool:
            identities = (store.xp(sig).stored_identity() for sig in rivals)
            return all(override in identity.overrides for identity in identities if identity)

        taken = [
            override
            for override in store.xp(winner).identity.overrides
            if _OF_THE_MODEL.match(key_of(override))
            and key_of(override) not in own_keys
            and not is_shared(override)
        ]
        return replace(declaration, overrides=[*taken, *declaration.overrides])

    def filled_in(self, declaration: Declared) -> Declared:
        """Return the declaration with signatures in place of the handles that are known."""
        sigs = {handle: self.keys[handle][0] for handle in declaration.after if handle in self.keys}
        if not sigs:
            return declaration
        is_hydras = self.project.for_xp(declaration.overrides).has_config_files
        overrides = [with_signatures(text, sigs, is_hydras) for text in declaration.overrides]
        return replace(declaration, overrides=overrides)

    def compose(self, declared: Sequence[Declared]) -> list[WantedXP]:
        """Return the XP of each declaration of one level. Equal XPs are one object.

        They are matched with the stored XPs at once, since a child has to name the XP that stands
        in for its parent.
        """
        wanted_xps = expand_each(self.project, list(map(self.filled_in, declared)), self.flags)
        identify(self.project, each_once(wanted_xps), self.accepts_drift)
        for declaration, wanted in zip(declared, wanted_xps, strict=True):
            self.keys[declaration.handle] = wanted.key
            if declaration.after:
                wanted.wait_for([edge_to(*self.keys[handle]) for handle in declaration.after])
        return wanted_xps
