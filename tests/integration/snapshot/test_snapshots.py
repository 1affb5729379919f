"""A job imports the code as it was at submission, however it reaches that code."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

import pytest
from in_process import orch
from snapshotting import (
    REPORTER,
    configure,
    ended,
    held,
    make_reporting,
    put,
    report,
    snapshot,
    waiting,
)
from support import REPOSITORY, wait_for

import orchestrator
from orchestrator.project.discovery import find_project
from orchestrator.snapshot.provenance import package_versions
from orchestrator.worker import redirect

PLAIN = {"pyproject.toml", "plain.py", "config/config.yaml"}


@pytest.fixture
def reporting(plain, monkeypatch):
    return make_reporting(plain, monkeypatch)


def test_child_processes_and_every_way_onto_the_path(reporting, monkeypatch, tmp_path):
    put(
        reporting,
        "top.py",
        "space/inner.py",
        "lib/on_path.py",
        "aliased/linked.py",
        "vendor/installed.py",
    )
    put(reporting, "../shared/__init__.py", "registers.py")
    reporting.write("vendor/installed-1.0.dist-info/METADATA", "")
    reporting.write("hacks.py", "import sys\nsys.path.append('third')\nfrom deep import VALUE")
    put(reporting, "third/deep.py")
    reporting.write("../site/sitecustomize.py", "VALUE = 'still runs'")
    reporting.write(".gitignore", "/vendor/")
    configure(reporting, 'imports = ["registers"]')
    Path("shared").symlink_to("../shared")
    (tmp_path / "alias").symlink_to(reporting.root)
    entries = [
        REPOSITORY,
        "lib",
        tmp_path / "alias/aliased",
        reporting.root / "vendor",
        tmp_path / "site",
    ]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, entries)))
    expected = dict.fromkeys(
        ["top", "space.inner", "on_path", "linked", "hacks", "shared", "registers"], "old"
    )
    expected |= {"space.added": None, "installed": "later", "sitecustomize": "still runs"}
    with waiting(reporting, f"modules=[{','.join(expected)}]", "children=true") as sig:
        put(
            reporting,
            "top.py",
            "space/inner.py",
            "space/added.py",
            "aliased/linked.py",
            value="later",
        )
        put(reporting, "third/deep.py", "shared/__init__.py", "vendor/installed.py", value="later")
        shutil.rmtree("lib")
        reporting.write("registers.py", "raise RuntimeError")
        reporting.write("reporter.py", REPORTER.replace("print(json", "print('edited', json"))
    status = ended(sig)
    assert report(status) == dict.fromkeys(
        ["worker", "spawn", "forkserver", "-m", "reporter.py"], expected
    ) | {"cwd": os.getcwd()}


def install_editable(folder, packages, **settings):
    """Do what `pip install --editable` does, in one process where pip takes five."""
    backend = tomllib.loads(Path(folder, "pyproject.toml").read_text())["build-system"]
    with tempfile.TemporaryDirectory() as wheels:
        build = f"import {backend['build-backend']} as b; b.build_editable({wheels!r}, {settings})"
        subprocess.run([sys.executable, "-c", build], cwd=folder, check=True, capture_output=True)
        [wheel] = Path(wheels).iterdir()
        shutil.unpack_archive(wheel, packages, "zip")


def test_editable_installs_and_a_virtualenv_in_the_project(reporting):
    setuptools = '[build-system]\nbuild-backend = "setuptools.build_meta"\nrequires = []\n'
    hatch = '[build-system]\nbuild-backend = "hatchling.build"\nrequires = []\n'
    kinds = {
        "by_path": (setuptools, "src/by_path"),
        "mapped": (
            setuptools
            + '[tool.setuptools]\npackages = ["mapped"]\npackage-dir = {mapped = "code"}\n',
            "code",
        ),
        "redirected": (hatch + "[tool.hatch.build]\ndev-mode-exact = true\n", "redirected"),
    }
    for name, (text, folder) in kinds.items():
        reporting.write(
            f"libs/{name}/pyproject.toml", f'{text}[project]\nname = "{name}"\nversion = "1.2"\n'
        )
        put(reporting, f"libs/{name}/{folder}/__init__.py", f"libs/{name}/{folder}/part.py")
    configure(
        reporting, f'{setuptools}[project]\nname = "strict"\nversion = "1"\n[tool.setuptools]'
    )
    configure(reporting, 'packages = ["strict"]\npackage-dir = {strict = "libs/strict"}')
    put(reporting, "libs/strict/__init__.py", "libs/strict/part.py")
    reporting.write(".gitignore", "build/")
    venv.create("env", symlinks=True)
    python, packages = (
        reporting.root / "env/bin/python",
        next(Path("env/lib").glob("*/site-packages")),
    )
    (packages / "0-borrowed.pth").write_text(f"{REPOSITORY}\n{sysconfig.get_path('purelib')}\n")
    for name in kinds:
        install_editable(f"libs/{name}", packages)
    install_editable(".", packages, editable_mode="strict")
    assert list(packages.glob("__editable___mapped_*_finder.py"))
    assert "RedirectingFinder" in next(packages.glob("*redirected.py")).read_text()

    expected = {f"{name}{part}": "old" for name in [*kinds, "strict"] for part in ("", ".part")}
    expected |= {"mapped.added": None, "redirected.added": None, "in_env": "later"}
    modules = f"modules=[{','.join(expected)}]"
    with waiting(reporting, modules, "children=true", python=python) as edited:
        sources = list(Path("libs").rglob("*.py"))
        put(reporting, *sources, "libs/mapped/code/added.py", packages / "in_env.py", value="later")
        put(reporting, "libs/redirected/redirected/added.py", value="later")
    status = ended(edited)
    assert report(status)["worker"] == report(status)["spawn"] == report(status)["-m"] == expected
    assert not [
        name
        for name in held(find_project().store.snapshot(status.attempt.spec.snapshot))
        if "env/" in name
    ]
    assert package_versions(find_project().store, status.attempt)["by-path"] == "1.2"
    with waiting(reporting, modules, python=python) as deleted:
        shutil.rmtree("libs")
    assert report(ended(deleted))["worker"] == dict.fromkeys(expected, "later")


def test_ranks_under_torchrun_take_orch_itself_from_the_snapshot_of_its_checkout(
    reporting, monkeypatch
):
    shutil.copytree(REPOSITORY / "orchestrator", "orchestrator")
    put(reporting, "edited.py", "orchestrator/extra.py")
    monkeypatch.setenv("PYTHONPATH", str(reporting.root))
    with waiting(reporting, "modules=[edited,orchestrator.extra]", "slurm.gpus=2") as sig:
        put(reporting, "edited.py", "orchestrator/extra.py", value="later")
        for name in ("job", "execute", "ranks"):
            reporting.write(f"orchestrator/worker/{name}.py", "half an edit")
    status = ended(sig)
    assert [report(status, rank)["worker"] for rank in (0, 1)] == [
        {"edited": "old", "orchestrator.extra": "old"}
    ] * 2


def test_a_job_submitted_from_a_job_has_its_own_code(reporting):
    put(reporting, "edited.py")
    reporting.write(
        "parent.py",
        """
        import pathlib, subprocess, sys
        import orchestrator

        pathlib.Path("edited.py").write_text("VALUE = 'later'")
        orchestrator.launch(["x=1", "modules=[edited]"])
        with open("pyproject.toml", "a") as file:
            file.write("snapshot.enabled = false")
        orchestrator.launch(["x=2", "modules=[edited]"])
        run = [sys.executable, "-m", "orchestrator", "run"]
        subprocess.run([*run, "x=3", "modules=[edited]"], check=True)
        from edited import VALUE
        """,
    )
    [parent] = orchestrator.launch(["modules=[parent]"])
    assert report(ended(parent.sig))["worker"] == {"parent": "old"}
    children = [ended(status.sig) for status in reporting.statuses() if status.sig != parent.sig]
    assert [report(child)["worker"] for child in children] == [{"edited": "later"}] * 3
    assert sum(child.attempt.spec.snapshot is None for child in children) == 2


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_job_without_its_snapshot_fails_and_a_retry_restores_it(harm, reporting):
    put(reporting, "edited.py")
    with waiting(reporting, "modules=[edited]") as sig:
        folder = snapshot()
        wait_for(lambda: any(Path("outputs").glob("xps/*/environment0.json")))
        if harm == "missing":
            shutil.rmtree(folder)
        else:
            (folder / "edited.py").chmod(0o644)
            (folder / "edited.py").write_text("VALUE = 'bad'\n")
    status = ended(sig)
    assert (status.state, status.reason, status.exit_record.traceback) == (
        "failed",
        f"snapshot {harm}",
        None,
    )
    assert str(folder) in status.exit_record.message
    assert "--retry" in status.exit_record.message
    orch("launch", "modules=[edited]", "--retry", "--no-monitoring")
    assert report(ended(sig))["worker"] == {"edited": "old"}


def test_an_ignored_module_fails_with_the_line_that_adds_it(reporting):
    reporting.write(".gitignore", "built.py")
    put(reporting, "pack/built.py")
    reporting.write("pack/__init__.py", "from . import built")
    reporting.write("reporter.py", f"import pack\n{REPORTER}")
    [status] = orchestrator.launch()
    assert (
        "include = ['/pack/built.py'] under [tool.orch.snapshot]"
        in ended(status.sig).exit_record.message
    )
    configure(reporting, "[tool.orch.snapshot]\ninclude = ['/pack/built.py']")
    orchestrator.launch(retry=True)
    assert ended(status.sig).state == "completed"


def test_the_built_in_project_takes_only_python_sources_and_leaves_the_rest_importable(builtin):
    taken = {
        "mine.py",
        "pack/__init__.py",
        "pack/sub/deep.py",
        "loose/module.py",
        "src/inside/__init__.py",
    }
    others = [
        "far/away/module.py",
        "clone/setup.py",
        "clone/library.py",
        "my-notes/a.py",
        ".hidden/a.py",
    ]
    put(builtin, *taken, *others, "film.mp4", "pack/table.csv")
    folder = snapshot()
    assert held(folder) == taken
    put(builtin, *taken, *others, "added.py", value="later")
    variables = {
        redirect.SNAPSHOT_VARIABLE: str(folder),
        redirect.PROJECT_VARIABLE: str(builtin.root),
    }
    path = f"{REPOSITORY}/orchestrator/worker/startup:{builtin.root}/clone"
    code = "import mine, far.away.module as far, library, importlib.util as u\n"
    code += "print(mine.VALUE, far.VALUE, library.VALUE, u.find_spec('added'))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | variables | {"PYTHONPATH": path}
    )
    assert printed.split() == [b"old", b"later", b"later", b"None"]


def test_a_launcher_killed_midway_leaves_no_snapshot(plain):
    code = (
        "import os\n"
        "from orchestrator.project.discovery import find_project\n"
        "from orchestrator.snapshot import snapshots\n"
        "snapshots.records.write = lambda *_: os.kill(os.getpid(), 9)\n"
        "snapshots.take_snapshot(find_project())"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    [draft] = Path("outputs/snapshots").iterdir()
    assert draft.name.startswith(".")
    os.utime(draft, (0, 0))
    assert held(snapshot()) == PLAIN
    assert not draft.exists()
