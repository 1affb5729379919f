"""How recorded code, data and variables differ from those at hand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..experiment.attempt import Variable
from ..project.paths import data_path
from ..util import records
from . import fingerprints
from .data import Data
from .fingerprints import digest, meaning
from .inputs import CODE, DATA, VARIABLE, Change, Inputs


@dataclass
class AtHand:
    """The code and data that an attempt would get. Each file is looked at once, so this is for one moment."""

    root: Path
    store: Path
    paths: Mapping[str, str]
    code_folder: Path | None = None
    """A snapshot, if the code is not to be the project's."""
    _code: dict[tuple[str, str], str | None] = field(default_factory=dict)
    _data: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def source(self, name: str) -> bytes | None:
        """A file that a snapshot lacks is imported from the project, if at all."""
        for folder in filter(None, (self.code_folder, self.root)):
            try:
                return records.read_bytes(folder / name)
            except OSError:
                continue
        return None

    def data(self, name: str) -> Data | None:
        return Data.at(data_path(name, self.root, self.paths), self.store)

    def _code_now(self, name: str, recorded: str) -> str | None:
        if (name, recorded) not in self._code:
            source = self.source(name)
            if source is None:
                self._code[name, recorded] = None
            else:
                is_untouched = recorded.startswith(digest(source))
                self._code[name, recorded] = meaning(
                    recorded if is_untouched else fingerprints.of_code(source)
                )
        return self._code[name, recorded]

    def _data_now(self, name: str, recorded: str) -> str | None:
        if (name, recorded) not in self._data:
            try:
                found = self.data(name)
                self._data[name, recorded] = found.content(recorded) if found else None
            except (OSError, ValueError):
                self._data[name, recorded] = None
        return self._data[name, recorded]

    def code_changes(self, inputs: Inputs) -> Iterator[Change]:
        for name, recorded in inputs.code.items():
            now = self._code_now(name, recorded)
            if now != meaning(recorded):
                yield Change(
                    CODE, name, now or "", f"{name} has changed" if now else f"{name} is gone"
                )

    def data_changes(self, inputs: Inputs) -> Iterator[Change]:
        """Data that can't be seen from here, as on a node's own disk, is not known to differ."""
        for name, recorded in inputs.data.items():
            now = self._data_now(name, recorded)
            if now and now != meaning(recorded):
                yield Change(DATA, name, now, f"the data in {name} has changed")


def variable_changes(
    inputs: Inputs, others: Mapping[str, Variable] | None = None
) -> Iterator[Change]:
    """Against this process's environment, or else `others`. An unset variable without a default tells nothing."""
    for name, recorded in inputs.variables.items():
        if others is not None:
            now = others[name]["value"] if name in others else None
        else:
            now = (
                (fingerprints.of_variable(name) or recorded["default"])
                if fingerprints.counts(name)
                else None
            )
        if now and now != recorded["value"]:
            yield Change(VARIABLE, name, now, f"${name} has another value")
