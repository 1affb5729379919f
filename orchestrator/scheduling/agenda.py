"""Which of a launch's XPs are unfinished, so that each of 10,000 tails needn't read 10,000 XPs.

It is a cache. Without it all the XPs are read, as they also are now and then, and before the launch
is taken to have ended.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import RecordError
from ..util import records
from .launches import Launch, key_of

FILE = "agenda.json"
FEW = 100
"""With no more unfinished XPs than this, all of them are read each time."""
NEXT_IN_LINE = 50
"""How many of the XPs that a limit holds back are read at a time."""
FULL_LOOK_SECONDS = 600


def _sigs(labels: Collection[str]) -> set[str]:
    return {key_of(label)[0] for label in labels}


@dataclass
class Agenda:
    """The unfinished XPs of a launch, by their labels."""

    launch_id: str
    jobs: dict[str, str | None] = field(default_factory=dict)
    """Those that have a job or may have one, with its id. Parents in other launches count too."""
    ready: dict[str, None] = field(default_factory=dict)
    """Those that could be submitted, in order."""
    waiting: dict[str, list[str]] = field(default_factory=dict)
    """Those that wait for parents, with their signatures."""
    blocked: dict[str, list[str]] = field(default_factory=dict)
    """The same for those with a parent that has failed, which may yet be retried."""
    pruned: dict[str, None] = field(default_factory=dict)
    """Those that may yet be promoted."""
    has_keeper: bool = False
    keeper_refusal: str | None = None
    """Why the site takes no keeper, if that is not for its submit limit."""
    idle_turns: int = 0
    """How often in a row the keeper has run and submitted nothing."""
    looked_at_all: float = 0.0

    @classmethod
    def of(cls, launch: Launch) -> "Agenda":
        with suppress(RecordError):
            agenda = records.read(launch.folder / FILE, cls)
            if agenda and agenda.launch_id == launch.id:
                return agenda
        return cls(launch.id)

    def store(self, launch: Launch) -> None:
        records.write(launch.folder / FILE, self)

    @property
    def is_outdated(self) -> bool:
        return time.time() - self.looked_at_all > FULL_LOOK_SECONDS

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.ready or self.waiting)

    @property
    def is_stranded(self) -> bool:
        """Whether the submit limit has left it no job at all, so that only others can wake it."""
        return bool(self.ready) and not (self.jobs or self.has_keeper)

    def waits_for(self, ended: Collection[str]) -> bool:
        """Whether an XP waits for one of these."""
        sigs, children = _sigs(ended), self.waiting | self.blocked
        return any(not sigs.isdisjoint(parents) for parents in children.values())

    def due(self, ended: Collection[str]) -> list[str]:
        """Return the XPs that are worth reading, now that these have ended."""
        unfinished = [*self.jobs, *self.ready, *self.waiting]
        ended_sigs = _sigs(ended)
        unfinished_sigs = _sigs(unfinished) - ended_sigs
        children = [
            label
            for label, parents in (self.waiting | self.blocked).items()
            if not ended_sigs.isdisjoint(parents) and unfinished_sigs.isdisjoint(parents)
        ]
        others = unfinished if len(unfinished) <= FEW else list(self.ready)[:NEXT_IN_LINE]
        return [*ended, *others, *children]

    def forget(self, label: str) -> None:
        for entries in (self.jobs, self.ready, self.waiting, self.blocked, self.pruned):
            entries.pop(label, None)
