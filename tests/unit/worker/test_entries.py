"""The kinds of entry, and the seams by which higher packages plug in."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest
from made_up import losses
from support import REPOSITORY

from orchestrator.experiment import entries
from orchestrator.experiment.entries import MainEntry, SolverEntry, TaskEntry, entry_for
from orchestrator.util import extensions


@pytest.mark.parametrize(
    ("main", "has_task", "kind"),
    [
        (None, False, SolverEntry),
        ("train:main", False, MainEntry),
        (None, True, TaskEntry),
        ("train:main", True, TaskEntry),
        ("orchestrator.training.modes.entry:main", True, TaskEntry),
    ],
)
def test_what_an_attempt_stores_tells_its_kind(main, has_task, kind):
    assert type(entry_for(main, has_task)) is kind


def test_only_a_solver_has_overrides_that_last_for_one_attempt():
    overrides = ["lr=1", "show=true", "++execute_only=valid"]
    assert SolverEntry().own_overrides(overrides) == ["lr=1"]
    assert MainEntry("train:main").own_overrides(overrides) == overrides


def test_the_saved_work_of_a_main_is_told_by_the_names_of_files(shelf):
    xp = shelf.add(history=losses(1))
    saved = ["best.pt", "ckpt/0/weights"]
    for name in [*saved, "state.log", "notes.txt", ".hidden/best.pt", "attempts/1/best.pt"]:
        (xp.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (xp.folder / name).touch()
    expected = [xp.folder / name for name in (*saved, "history.json")]
    assert MainEntry("train:main").saved_work(xp) == expected
    assert SolverEntry().saved_work(xp) == []


@pytest.mark.parametrize(
    "name",
    [
        *(kind.runner for kind in entries.ENTRY_KINDS),
        *extensions.PROJECT_FINDERS,
        *extensions.EXPLORER_ADAPTERS.values(),
        *extensions.DECORATED_MAIN_RUNNERS.values(),
        *extensions.IMPORT_HOOKS.values(),
        *extensions.FRAMEWORK_HOOKS.values(),
    ],
)
def test_each_name_in_a_seam_is_defined(name):
    """The source is read, since importing some of these takes seconds for torch."""
    module, _, attribute = name.partition(":")
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_bytes())
    assert attribute in [getattr(node, "name", None) for node in tree.body]


def imports_at_the_top(file):
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_what_runs_before_the_switch_to_a_snapshot_needs_only_the_standard_library():
    early = ["__init__", "__main__", "signals", "switch", "redirect"]
    for name in [*early, "startup/sitecustomize", "startup/orch_loads"]:
        for module in imports_at_the_top(REPOSITORY / f"orchestrator/worker/{name}.py"):
            is_standard = module.partition(".")[0] in sys.stdlib_module_names
            assert is_standard or module.removeprefix(".") in early, (name, module)
