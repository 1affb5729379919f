"""The projects that a release stored, unpacked for a test."""

import json
import sys

import frozen
from in_process import orch
from support import Sandbox, wait_for

FROZEN_MODULES = ("killer", "noisy", "my_solver", "frozen_lab")


class Frozen(Sandbox):
    """An unpacked project. `records` are what the release said of its XPs."""

    def __init__(self, release, name, parent):
        root, self.records = frozen.unpack(release, name, parent)
        super().__init__(root)

    def record(self, *overrides):
        for record in self.records:
            if set(overrides) <= {override.replace('"', "") for override in record["overrides"]}:
                return record
        raise LookupError(overrides)

    def status(self, *overrides):
        [status] = [
            status for status in self.statuses() if status.sig == self.record(*overrides)["sig"]
        ]
        return status


def unpacker(release, tmp_path, monkeypatch):
    """Unpack one of the release's projects, and go to it."""
    projects = []
    monkeypatch.setattr(sys, "path", list(sys.path))

    def enter(name):
        projects.append(Frozen(release, name, tmp_path))
        monkeypatch.chdir(projects[-1].root)
        return projects[-1]

    yield enter
    for project in projects:
        project.close()
    for name in [name for name in sys.modules if name.partition(".")[0] in FROZEN_MODULES]:
        del sys.modules[name]


def orch_json(*arguments):
    return json.loads(orch(*arguments, "--json").stdout)


def wait_for_the_answer(project):
    status = wait_for(lambda: not (status := project.status("x=21")).live and status)
    assert status.state == "completed", status.exit_record
    assert (project.root / "answer.txt").read_text() == "42"
    return status
