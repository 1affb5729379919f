"""The project of a folder that declares none: orch's recipes, and the folder's own programs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.builtin import builtin_root
from ..experiment.entries import Program
from ..experiment.store import Store
from ..text import say
from .folder import is_bare, own_folder
from .project import Project

if TYPE_CHECKING:
    from ..config.compose import Composer

_announced: set[Path] = set()


class BuiltinProject(Project):
    """The built-in config, with the current folder as its root.

    A recipe is the same wherever it is run from, so all such folders share the XPs in one ORCH_DIR.
    A program is not. So a folder that runs one is `bare`: it is snapshotted whole, and from then on
    it has an XP folder of its own, as any project has.
    """

    def __init__(self, root: Path) -> None:
        config = builtin_root() / "config" / "config.yaml"
        super().__init__(root, config, root / "grids", builtin=True)
        self.shared = None

    def prepare_for(self, programs: Sequence[Program]) -> None:
        if programs and not self.bare:
            self.bare = True
            for name in ("store", "_has_claimed"):
                vars(self).pop(name, None)

    @cached_property
    def store(self) -> Store:
        folder = own_folder(self._given_folder(), self.identity)
        if not self.bare and not is_bare(folder):
            self._announce()
        return Store(folder)

    def _new_composer(self) -> "Composer":
        self._announce()
        return super()._new_composer()

    def _announce(self) -> None:
        if self.root not in _announced:
            _announced.add(self.root)
            say("No project here, so orch uses its built-in one. `orch init` starts your own.")
