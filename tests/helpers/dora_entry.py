"""The projects of fixtures/dora_entry, and what their jobs report."""

import copy
import json
import logging
import shutil
import sys
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.version import VersionBase
from in_process import orch
from support import FIXTURES, Sandbox

import orchestrator


def forget_project():
    for name in [
        name for name in sys.modules if name.partition(".")[0] in ("hyd", "arg", "facts", "scenes")
    ]:
        del sys.modules[name]


def open_lab(tmp_path, monkeypatch):
    """The body of a fixture. What importing the project does to this process is undone."""
    root = shutil.copytree(FIXTURES / "dora_entry", tmp_path / "lab")
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", [str(root), *sys.path])
    monkeypatch.setattr(ConfigStore.instance(), "repo", copy.copy(ConfigStore.instance().repo))
    monkeypatch.setattr(VersionBase.instance(), "version_base", VersionBase.instance().version_base)
    monkeypatch.setenv("DORA_PACKAGE", "hyd")
    yield (sandbox := Sandbox(root))
    if (root / "results/xps").is_dir():
        orchestrator.cancel(*(status.sig for status in orchestrator.status() if status.live))
    sandbox.close()
    forget_project()


def here(*arguments, status=0):
    """Run the command in this process, with the project's files unread and no logging set up."""
    forget_project()
    root = logging.getLogger()
    handlers, level, root.handlers = root.handlers, root.level, []
    try:
        return orch(*arguments, status=status)
    finally:
        root.handlers = handlers
        root.setLevel(level)


def only_xp():
    [status] = orchestrator.status()
    return status


def facts(folder, rank=0):
    return json.loads((folder / f"facts{rank}.json").read_text())


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
    shutil.rmtree(Path(path).parent / "__pycache__", ignore_errors=True)


def epochs(folder):
    return [entry["train"]["epoch"] for entry in json.loads((folder / "history.json").read_text())]


def project_lines(text):
    return [line for line in text.splitlines() if " of rank " in line]
