"""Where the code that trained an XP is, for opening it."""

from dataclasses import dataclass
from pathlib import Path

from ...errors import RecordError, UsageError
from ...experiment.attempt import TRAIN, AttemptSpec
from ...experiment.owners import other_owner_of_job, other_owner_of_xp
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot.code.record import RECORD, Contents
from ...snapshot.inputs import Inputs
from ...text import some
from ...util import records
from .today import Today


def request_with_code(
    project: Project, xp: XP, inputs: Inputs, is_asked_for: bool
) -> AttemptSpec | None:
    """Of the attempt whose snapshot has the XP's code. None if none was taken, or it is not here.

    Another user's code is run only if it is asked for by name.
    """
    if inputs.snapshot and project.store.snapshot(inputs.snapshot).is_dir():
        for attempt in xp.attempts():
            if attempt.spec.kind == TRAIN and attempt.spec.code == inputs.snapshot:
                return attempt.spec if is_asked_for or not other_owner_of_job(attempt) else None
    return None


@dataclass
class OwnCode:
    project: Project
    sig: str
    spec: AttemptSpec | None
    differing: list[str]
    """The files that the XP imported and that are not the same today."""

    @classmethod
    def of(cls, project: Project, xp: XP, is_asked_for: bool) -> "OwnCode":
        today = Today(project)
        inputs = today.inputs(xp) or Inputs()
        differing = [change.name for change in today.at_hand.code_changes(inputs)]
        spec = request_with_code(project, xp, inputs, is_asked_for)
        if is_asked_for and not (spec or inputs.code):
            raise UsageError(
                f"The code that trained XP {xp.sig} is not on record, so only today's can be used."
            )
        return cls(project, xp.sig, spec, differing)

    @property
    def imports(self) -> list[str]:
        return self.spec.imports if self.spec else self.project.imports

    def require(self, otherwise: str) -> None:
        """Raise if today's code would pass for the XP's. `otherwise` is how to ask for today's."""
        if not self.differing or self.spec:
            return
        if owner := other_owner_of_xp(self.project.store.xp(self.sig)):
            raise UsageError(
                f"XP {self.sig} is of {owner}, and trained with other versions of {some(self.differing)}. "
                f"If you trust that code and it is kept, run it with --code own. Or use yours with {otherwise}."
            )
        raise UsageError(
            f"The code that trained XP {self.sig} is not kept here, and {some(self.differing)} changed since. "
            f"Put that back, as `orch info {self.sig}` tells, or use today's code with {otherwise}."
        )

    def snapshot_to_import(self) -> Path | None:
        """None if the project's modules will do. Opening an XP may import some that its training never did."""
        if self.spec is None or self.spec.code is None:
            return None
        folder = self.project.store.snapshot(self.spec.code)
        try:
            contents = records.read(folder / RECORD, Contents) or Contents()
            modules = [name for name in contents.files if name.endswith(".py")]
            is_same = all(
                (folder / name).read_bytes() == (self.project.root / name).read_bytes()
                for name in modules
            )
        except (OSError, RecordError):
            is_same = False
        return None if is_same and not self.differing else folder
