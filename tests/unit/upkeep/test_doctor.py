"""What `orch doctor` finds wrong with a project and its XP folder."""

import os
import sys

import pytest
from doctor_reports import doctor, said
from in_process import orch

from orchestrator.upkeep import folder_checks


def test_every_problem_of_a_project_is_reported_at_once(plain):
    plain.write(
        "pyproject.toml", '[tool.orch]\nmain = "plain:mian"\nsnapshot = { max_files = 1 }\n'
    )
    plain.grid("a", "launcher(y=1)")
    plain.grid("b", "raise SystemExit('\\x1b[2J')")
    plain.grid("c", "launcher()")
    plain.write("outputs/xps/0123abcd/xp.json", "{")
    report = doctor(status=2)
    assert "Did you mean 'main'" in said(report, "problem", "entry point")
    assert said(report, "problem", "snapshot")
    assert "no key 'y'" in said(report, "problem", "grid")
    assert "b.py, line 5" in said(report, "problem", "grid")
    assert said(report, "ok", "grid") == "c declares 1 XP"
    assert "0123abcd" in said(report, "warning", "records")
    text = orch("doctor", status=2).stdout
    assert "\x1b" not in text
    assert text.endswith("4 problems, 1 warning.\n")


@pytest.mark.parametrize(
    ("file", "text", "check", "words"),
    [
        ("pyproject.toml", "[tool.orch", "project", "TOML"),
        ("pyproject.toml", '[tool.orch]\nmain = "absent.train:main"', "entry point", "no module"),
        ("pyproject.toml", "[tool.orch]", "settings", "names no solver"),
        ("config/config.yaml", "x: [", "config", "YAML"),
        ("config/config.yaml", "slurm: {gpus: many}", "settings", "slurm.gpus"),
        ("plain.py", "def main(:", "entry point", "SyntaxError"),
        ("../user-config/orch/clusters.toml", "[", "profile", "TOML"),
    ],
)
def test_it_goes_on_after_a_problem(plain, monkeypatch, file, text, check, words):
    monkeypatch.delitem(sys.modules, "plain", raising=False)
    plain.write(file, text)
    report = doctor(status=2)
    assert words in said(report, "problem", check)
    assert said(report, "ok", "machine")


def test_an_unusable_folder(plain, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", str(plain.root / "plain.py" / "xps"))
    assert "Not a directory" in said(doctor("--job", status=1), "problem", "writable")
    monkeypatch.delenv("ORCH_DIR")

    def refuse(*paths):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(folder_checks, "LOW_BYTES", 1 << 60)
    report = doctor(status=1)
    assert "not permitted" in said(report, "problem", "hard links")
    assert said(report, "warning", "free space")


@pytest.mark.parametrize(
    "arguments", ["--backend slrum", "--job --wait 0", "--job --gpus -1", "--gpus 2"]
)
def test_bad_usage(plain, arguments):
    done = orch("doctor", *arguments.split(), status=2)
    assert arguments.split()[-1] in done.stderr
    assert not done.stdout
