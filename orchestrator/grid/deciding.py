"""The protocol of what a grid leaves to be decided later, such as `best` and `search`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .unfolding import Context


@dataclass
class Progress:
    """How far a decision has come."""

    winner: str | None = None
    """The signature that the decider's handle stands for."""
    text: str = ""
    """With a winner, its result. Without one, what is still awaited, if anything is."""
    is_blocked: bool = False
    """Nothing that runs or is about to will settle it."""
    problem: str | None = None
    """A mistake in the grid that keeps it from being settled, with the next step."""
    among: list[str] = field(default_factory=list)
    """The XPs whose results it rests on, or that it waits for."""

    @property
    def is_open(self) -> bool:
        """Whether it will come further by itself."""
        return bool(self.text) and not (self.winner or self.is_blocked or self.problem)


@dataclass(kw_only=True)
class Decider(ABC):
    """Something that a grid declares, and whose outcome depends on its XPs' results.

    It is pickled, and any number of processes may step it at once. So it keeps nothing between
    steps but what is in the XP folders and in the records that it claims under `Context.folder`.
    """

    label: str
    """What tables call it, such as "best(valid.loss)"."""
    inputs: list[str]
    """The handles that it needs. If it has a handle itself, it is stepped once all are known."""
    handle: str | None = None
    """What stands for its winner, if it chooses one."""

    @abstractmethod
    def step(self, context: "Context") -> Progress:
        """Declare the XPs that are due, and choose the winner if the time has come."""
