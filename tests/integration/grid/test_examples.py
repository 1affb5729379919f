"""The examples know nothing of orch, and are swept by the commands that the manual prints."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from in_process import orch
from support import REPOSITORY

import orchestrator

MANUAL = (REPOSITORY / "docs/existing-code.md").read_text()


def first_command(text):
    """The words of the first line of the text's first shell block."""
    return shlex.split(re.search(r"```sh\n(.*)", text)[1], comments=True)


def printed_under(heading):
    return first_command(MANUAL.partition(f" {heading}\n")[2])


def copy(example, sandbox):
    shutil.copytree(REPOSITORY / "examples" / example, sandbox.root, dirs_exist_ok=True)


@pytest.mark.parametrize("example", ["hydra", "lightning", "trainer", "shell"])
def test_no_file_mentions_orch(example):
    paths = (REPOSITORY / "examples" / example).rglob("*")
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    assert files
    for file in files:
        assert not re.search(rb"(?i)\borch(estrator)?\b", file.read_bytes()), file


def test_the_hydra_app_is_swept_by_orch_and_by_hydra(builtin):
    copy("hydra", builtin)
    program, *arguments = printed_under("A Hydra app")
    assert program == "orch" and "result" in orch(*arguments).stdout
    assert builtin.states() == ["completed"] * 4
    assert "Nothing to submit" in orch(*arguments).stderr

    program, *arguments = printed_under("From Hydra's own multirun")
    subprocess.run([sys.executable, *arguments], check=True)
    same = orchestrator.sweep(["train.py", "lr=0.01,0.1"], dry_run=True, silent=True)
    assert program == "python" and [xp.state for xp in same] == ["completed"] * 2

    _, *arguments = first_command((REPOSITORY / "README.md").read_text())
    assert "with 6 XPs" in orch(*arguments, "--dry-run").stderr


def test_the_shell_script_is_swept(builtin):
    copy("shell", builtin)
    program, *arguments = printed_under("Any command")
    assert program == "orch" and "loss" in orch(*arguments).stdout
    slopes = [float((xp.folder / "slope.txt").read_text()) for xp in builtin.statuses()]
    assert sorted(slopes) == pytest.approx([3 - 3 * 0.98**20, 3 - 3 * 0.8**20], abs=1e-3)
    assert "Nothing to submit" in orch(*arguments).stderr
