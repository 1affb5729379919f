"""Sharing what Hydra has composed among tests whose projects have the same config files.

Most tests start from a copy of one of a few projects, and Hydra would take a third of their time.
"""

import dataclasses
import os
import pickle
from pathlib import Path
from unittest import mock

from hydra.core.config_store import ConfigStore

from orchestrator.config.hydra_loader import HydraSession
from orchestrator.config.watched_files import WatchedFiles

_compose_with_hydra = HydraSession.compose
_stored = {}


@dataclasses.dataclass
class _Stored:
    """A composition, with all that the file system answered while it was made."""

    folder: str
    answers: dict
    pickled: bytes

    def _moved(self, path, folder):
        is_inside = f"{path}/".startswith(f"{self.folder}/")
        return folder + path.removeprefix(self.folder) if is_inside else path

    def answers_in(self, folder):
        return {
            (question, self._moved(path, folder)): answer
            for (question, path), answer in self.answers.items()
        }

    def holds_in(self, folder):
        answers = self.answers_in(folder).items()
        return all(question(path) == answer for (question, path), answer in answers)

    def composition_in(self, folder):
        composition = pickle.loads(self.pickled)
        runtime = composition.hydra["runtime"]
        runtime["cwd"] = os.getcwd()
        for source in runtime["config_sources"]:
            source["path"] = self._moved(source["path"], folder)
        return composition


def _depends_only_on_files(composition, session, files):
    read = tuple(path.removesuffix(".yaml") for path in files.paths())
    names = [name.removesuffix(".yaml") for name, _ in composition.parts]
    is_from_files = all(any(path.endswith(f"/{name}") for path in read) for name in names)
    return is_from_files and not (session.calls_resolvers or composition.configures_hydra)


def _watch(session, answers):
    session.files._answers = answers | session.files._answers


def compose(session, overrides, loan=None):
    """`HydraSession.compose`, which reuses a composition of files with the same contents."""
    primary = session._primary
    file = Path(str(primary.folder), str(primary.name))
    if not file.is_file():
        return _compose_with_hydra(session, overrides, loan)
    lent = loan and (sorted(loan.recipes), loan.solver)
    structured = sorted(ConfigStore.instance().repo)
    settings = dataclasses.replace(primary, folder=None)
    key = repr((settings, file.read_bytes(), overrides, lent, structured))
    stored = _stored.get(key)
    if stored and stored.holds_in(primary.folder):
        _watch(session, stored.answers_in(primary.folder))
        return stored.composition_in(primary.folder)

    files = WatchedFiles()  # To tell this composition's files from those of earlier ones.
    try:
        with mock.patch.object(session, "files", files):
            composition = _compose_with_hydra(session, overrides, loan)
    finally:
        _watch(session, files._answers)
    if _depends_only_on_files(composition, session, files):
        _stored[key] = _Stored(primary.folder, files._answers, pickle.dumps(composition))
    return composition
