"""An XP that a command wants to exist, with what has been found out about it so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.composed import Composed
from ..config.drift import Drift
from ..config.matching import Match
from ..config.overrides import excluded_by
from ..config.resources import Resources
from ..config.settings import Settings
from ..experiment.attempt import TRAIN
from ..experiment.edges import Edge
from ..experiment.frozen_config import excluded_values
from ..experiment.task import Task
from ..experiment.xp import XP
from ..project.privacy import Privacy
from ..states.waiting import Wait
from .resuming import CodeVersion, Resumption


@dataclass(eq=False)
class Places:
    """How many more trials of a search may have a job. All of its trials share one object."""

    free: int


@dataclass
class WantedXP:
    """`expand` makes it, and `identify` fills in how it relates to the stored XP."""

    xp: XP
    composed: Composed
    settings: Settings | None
    """orch's own settings in the config. None if the project runs no solver."""
    resources: Resources
    array: int | None = None
    """The number of the grid's `job_array()` block that declared it."""
    config_files: list[str] | None = None
    """The config folder and its fingerprint, from before the config was composed."""
    privacy: Privacy | None = None
    """Who may read its records. None if they take nothing from the project's files."""
    after: Sequence[Edge] = ()
    """The edges that its grid's handles make."""

    match: Match | None = None
    """What was found under its own signature."""
    own: XP | None = None
    """The XP with this config's own signature, if `xp` is an equivalent one that stands in."""
    damage: str | None = None
    """Why its frozen config can't be read."""
    drift: Drift = field(default_factory=dict)
    keeps_drift: bool = False
    """`--on-stale keep` has said that its drift doesn't matter."""
    resumption: Resumption | None = None
    """How it goes on from its saved work. None if it starts anew."""
    cleared: bool = False
    """This command starts it afresh."""
    parents: Sequence[Edge] = ()
    """All its edges, once `holds_for_parents` has looked for them."""
    waits: Sequence[Wait] = ()
    """Those of its parents that weren't ready then."""
    stays_pruned: bool = False
    """Its grid prunes it and doesn't promote it. Whoever else wants a pruned XP resumes it."""
    places: Places | None = None
    """Those of its search, if it is a trial."""

    @property
    def sig(self) -> str:
        return self.xp.sig

    @property
    def kind(self) -> str:
        """The kind of attempt that is wanted: training, or a stage that runs alone."""
        if self.settings and self.settings.execute_only:
            return self.settings.execute_only
        return TRAIN

    @property
    def key(self) -> tuple[str, str]:
        """The signature and the kind, which together have at most one live job."""
        return self.sig, self.kind

    @property
    def digest(self) -> str:
        """The whole hash, of which the signature is the start."""
        return self.match.digest if self.match else self.composed.digest

    @property
    def excluded_overrides(self) -> dict[str, Any]:
        """The values that its overrides give to keys outside the signature."""
        composed = self.composed
        return excluded_by(composed.overrides, excluded_values(composed.config, composed.frozen))

    @property
    def code(self) -> CodeVersion | None:
        """The code that it has to run. None for the project's present code."""
        return self.resumption.code if self.resumption else None

    @property
    def obstacles(self) -> Drift:
        """Changes of data, variables or code that keep it from going on with its saved work."""
        changes = self.resumption.obstacles if self.resumption else ()
        return {
            change.subject: {"old": None, "new": change.now, "cause": change.cause}
            for change in changes
        }

    @property
    def shown_drift(self) -> Drift:
        """The drift that its status shows."""
        return self.obstacles if self.keeps_drift else self.drift | self.obstacles

    def wait_for(self, edges: Iterable[Edge]) -> None:
        """Add edges to `after`, each once."""
        unique = {(edge["source"], edge["kind"]): edge for edge in (*self.after, *edges)}
        self.after = list(unique.values())

    def set_match(self, match: Match) -> None:
        self.match, self.xp = match, match.xp
        self.drift, self.damage = match.drift, match.damage

    def start_afresh(self) -> None:
        """Forget the stored XP. An equivalent XP under another signature is never deleted."""
        self.set_match(Match(self.own or self.xp, self.digest, self.composed))
        self.own = self.resumption = None
        self.cleared = True


@dataclass
class WantedMode(WantedXP):
    """An attempt that uses an XP's weights. `composed` is the XP as stored, and stays frozen so."""

    task: Task = field(kw_only=True)
    own_code: CodeVersion | None = None

    @property
    def code(self) -> CodeVersion | None:
        return self.own_code

    @property
    def kind(self) -> str:
        return self.task.kind
