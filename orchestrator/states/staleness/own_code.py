"""The code that trained an XP, for resuming, evaluating or opening it with that very code."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import RecordError, UsageError
from ...experiment.attempt import TRAIN, AttemptSpec
from ...experiment.inputs import Inputs
from ...experiment.owners import other_owner_of_job, other_owner_of_xp
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot.contents import RECORD, Contents
from ...text import some
from ...util import records
from .checker import StalenessChecker


def spec_with_code(
    project: Project, xp: XP, inputs: Inputs, is_asked_for: bool
) -> AttemptSpec | None:
    """Return the spec of the attempt whose snapshot has an XP's code, if that snapshot is here.

    Args:
        is_asked_for: The user has said `--code own`. Only then is another user's code run.
    """
    if inputs.snapshot and project.store.snapshot(inputs.snapshot).is_dir():
        for attempt in xp.attempts():
            if attempt.spec.kind == TRAIN and attempt.spec.code == inputs.snapshot:
                return attempt.spec if is_asked_for or not other_owner_of_job(attempt) else None
    return None


@dataclass
class OwnCode:
    """Where an XP's own code is, and how today's differs from it."""

    project: Project
    sig: str
    spec: AttemptSpec | None
    """That of `spec_with_code`."""
    differing: list[str]
    """The files that the XP imported and that are not the same today."""

    @classmethod
    def of(cls, project: Project, xp: XP, is_asked_for: bool) -> "OwnCode":
        checker = StalenessChecker(project)
        inputs = checker.inputs(xp) or Inputs()
        differing = [change.name for change in checker.current.code_changes(inputs)]
        spec = spec_with_code(project, xp, inputs, is_asked_for)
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
                f"XP {self.sig} is of {owner}, and trained with other versions of "
                f"{some(self.differing)}. If you trust that code and it is kept, run it with "
                f"--code own. Or use yours with {otherwise}."
            )
        raise UsageError(
            f"The code that trained XP {self.sig} is not kept here, and {some(self.differing)} "
            f"changed since. Put that back, as `orch info {self.sig}` tells, or use today's code "
            f"with {otherwise}."
        )

    def snapshot_to_import(self) -> Path | None:
        """Return the XP's snapshot, or None if the project's modules will do."""
        if self.spec is None or self.spec.code is None:
            return None
        folder = self.project.store.snapshot(self.spec.code)
        return folder if self.differing or not self._has_same_modules(folder) else None

    def _has_same_modules(self, snapshot: Path) -> bool:
        """Compare all modules, since opening an XP may import some that its training never did."""
        with suppress(OSError, RecordError):
            contents = records.read(snapshot / RECORD, Contents) or Contents()
            return all(
                (snapshot / name).read_bytes() == (self.project.root / name).read_bytes()
                for name in contents.files
                if name.endswith(".py")
            )
        return False
