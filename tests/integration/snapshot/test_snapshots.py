"""A job runs the code as it was at submission, and its attempt says where that code came from."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from in_process import files_under, orch
from support import REPOSITORY, shell, wait_for

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.snapshot import git_state, snapshots
from orchestrator.snapshot.contents import RECORD
from orchestrator.snapshot.provenance import describe_code, package_versions, record_provenance
from orchestrator.snapshot.snapshots import check_snapshot, take_snapshot
from orchestrator.worker import redirect

PLAIN = {"pyproject.toml", "plain.py", "config/config.yaml"}
REPORTER = """
import importlib, json, multiprocessing, os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

import plain
from orchestrator.worker.context import current_run

def values(names):
    found = {}
    for name in names:
        try:
            found[name] = importlib.import_module(name).VALUE
        except ImportError:
            found[name] = None
    return found

def in_children(names):
    found = {}
    for method in ("spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            found[method] = pool.submit(values, names).result()
    for start in (["-m", "reporter"], ["reporter.py"]):
        found[start[0]] = json.loads(subprocess.check_output([sys.executable, *start, *names]))
    return found

def main(cfg):
    run, names = current_run(), list(cfg.modules)
    if cfg.x >= 0:
        report = {"worker": values(names), "cwd": os.getcwd(), **(in_children(names) if cfg.children else {})}
        (run.attempt.folder / f"report{os.environ['RANK']}.json").write_text(json.dumps(report))
    plain.main(cfg)

if __name__ == "__main__":
    print(json.dumps(values(sys.argv[1:])))
"""


def git(*arguments, at="."):
    return shell(
        "git", "-C", at, "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments
    )


def commit_all(at="."):
    for command in (["init", "--initial-branch=trunk"], ["add", "."], ["commit", "--message=test"]):
        git(*command, at=at)
    return git("rev-parse", "HEAD", at=at)


def put(sandbox, *names, value="old"):
    for name in names:
        sandbox.write(name, f"VALUE = {value!r}\n")


def configure(sandbox, text):
    with open(sandbox.root / "pyproject.toml", "a") as file:
        file.write(f"{text}\n")


def snapshot():
    project = find_project()
    return project.store.snapshot(take_snapshot(project))


def held(folder):
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {str(path.relative_to(folder)) for path in paths if "__pycache__" not in path.parts} - {
        RECORD
    }


def attempt_of(provenance):
    return SimpleNamespace(spec=SimpleNamespace(snapshot=None, provenance=provenance))


def provenance():
    project = find_project()
    name = record_provenance(project)
    record = json.loads((project.store.provenance(name) / "provenance.json").read_text())
    return record | describe_code(project.store, attempt_of(name))


def ended(sig):
    return wait_for(lambda: not (now := orchestrator.info(sig)).live and now, 90)


def report(status, rank=0):
    assert status.state == "completed", status.exit_record
    return json.loads((status.attempt.folder / f"report{rank}.json").read_text())


@pytest.fixture
def reporting(plain, monkeypatch):
    """A project whose jobs report the VALUE of each of `modules`. The local queue has room for one."""
    plain.write("reporter.py", REPORTER)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "reporter:main"\n')
    plain.write(
        "config/config.yaml",
        "{x: 0, gate: null, fail: false, modules: [], children: false, slurm: {gpus: 0}}",
    )
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return plain


@contextmanager
def waiting(sandbox, *overrides, backend="local", python=None):
    """Submit an XP whose job starts only after the block, and give its signature."""
    gate = sandbox.root.parent / "start"
    gate.unlink(missing_ok=True)
    if backend == "local":
        orchestrator.launch([f"x=-{len(sandbox.statuses()) + 1}", f"gate={gate}"])
    else:
        overrides = (*overrides, "+slurm.additional_parameters={hold:true}")
    command = ["launch", *overrides, "--no-monitoring", "--json"]
    printed = (
        shell(python, "-P", "-m", "orchestrator", *command) if python else orch(*command).stdout
    )
    record = json.loads(printed)
    record = record[0] if isinstance(record, list) else record
    assert record["state"] == "pending"
    yield record["sig"]
    gate.touch()
    if backend == "slurm":
        shell("scontrol", "release", record["job_id"])


# Jobs


def test_a_job_runs_the_code_as_submitted_and_a_retry_takes_the_fix(anywhere, reporting):
    put(reporting, "edited.py", value="committed")
    commit = commit_all()
    put(reporting, "edited.py", "new.py", "src/gone/__init__.py")
    overrides = ["modules=[edited,new,gone,added]", "gate=relative"]
    reporting.write(
        "plain.py",
        (reporting.root / "plain.py").read_text().replace("if cfg.fail", "if cfg.x >= 0"),
    )
    with waiting(reporting, *overrides, backend=anywhere) as sig:
        put(reporting, "edited.py", "new.py", "added.py", "relative", value="later")
        shutil.rmtree("src")
        git("checkout", "plain.py")
    status = ended(sig)
    assert (status.state, status.exit_record.message) == ("failed", "ValueError: asked to fail")
    first = json.loads((status.attempt.folder / "report0.json").read_text())
    assert first == {
        "worker": {"edited": "old", "new": "old", "gone": "old", "added": None},
        "cwd": os.getcwd(),
    }
    code = describe_code(find_project().store, status.attempt)
    assert (code["commit"], code["dirty"]) == (commit, True)
    assert "+++ b/new.py" in Path(code["diff"]).read_text()
    assert package_versions(find_project().store, status.attempt)["torch"] == version("torch")

    orch("launch", *overrides, "--retry", "--no-monitoring")
    assert report(ended(sig))["worker"] == {
        "edited": "later",
        "new": "later",
        "gone": None,
        "added": "later",
    }


def test_a_requeued_job_keeps_its_snapshot(any_slurm, reporting):
    put(reporting, "edited.py")
    [status] = orchestrator.launch(["modules=[edited]", "gate=go"])
    wait_for((status.attempt.folder / "report0.json").exists, 90)
    put(reporting, "edited.py", value="later")
    shell("scontrol", "requeue", status.job_id)
    wait_for(status.attempt.exit_record, 90)
    Path("go").touch()
    status = ended(status.sig)
    assert (status.attempt.number, report(status)["worker"]) == (2, {"edited": "old"})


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
    install = [python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    shell(*install, *(f"--editable=libs/{name}" for name in kinds))
    shell(*install, "--editable=.", "--config-settings=editable_mode=strict")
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
        subprocess.run([sys.executable, "-m", "orchestrator", "run", "x=3", "modules=[edited]"], check=True)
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


# What a snapshot holds


@pytest.mark.parametrize(
    "repository", ["none", "no commit", "committed", "ignores the project", "no git program"]
)
def test_which_files_are_taken(repository, plain, monkeypatch, tmp_path):
    odd = ["a b.py", "-x", "é\n\\*.txt", ":(top)x", os.fsdecode(b"\xff.py")]
    taken = {
        *odd,
        "keep.log",
        "sub/a.py",
        "sub/deep/local.txt",
        "logs/kept.txt",
        "pack/fast.so",
        "data/index.json",
    }
    left = [
        "a.log",
        "sub/local.txt",
        "data/big.bin",
        "data/keep.log",
        "logs/a.txt",
        "build/slow.so",
        "notes/a.md",
    ]
    left += [
        ".env",
        "sub/.env.local",
        "env/pyvenv.cfg",
        "env/a.py",
        "conda/conda-meta/a",
        "sub/.mypy_cache/a",
    ]
    left += ["outputs/xps/0123abcd/xp.json", "runs/anything"]
    put(plain, *taken, *left)
    plain.write(".gitignore", "*.log\n!keep.log\n/data/\n*.so\nlogs/**\n!logs/kept.txt\n[\n!\n")
    plain.write("sub/.gitignore", "/local.txt\n")
    configure(
        plain, 'snapshot = {include = ["/pack/*.so", "/data/*.json", ".env"], exclude = ["notes/"]}'
    )
    monkeypatch.setenv("ORCH_DIR", "runs")
    if repository == "no commit":
        git("init")
    elif repository == "ignores the project":
        (tmp_path / ".gitignore").write_text("/work/\n")
        commit_all(tmp_path)
    elif repository != "none":
        commit_all()
    if repository == "no git program":
        monkeypatch.setenv("PATH", "")
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        assert held(snapshot()) == PLAIN | taken | {".gitignore", "sub/.gitignore"}
    assert (provenance()["commit"] is not None) == (repository == "committed")


def test_git_decides_for_tracked_files_submodules_and_nested_repositories(plain, tmp_path):
    put(plain, "../library/lib.py", "forced.log", "private.txt", "deleted.py")
    commit_all(tmp_path / "library")
    commit_all()
    git("rm", "--cached", "private.txt")
    git("-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "library", "module")
    plain.write(".git/info/exclude", "*.log\nprivate.txt")
    put(plain, "module/new.py", "nested/a.py", "nested/a.log", "nested/b.tmp", "other.log")
    git("init", "nested")
    plain.write("nested/.git/info/exclude", "*.tmp")
    os.remove("deleted.py")
    inner = {"module/lib.py", "module/new.py", "nested/a.py", "nested/a.log"}
    assert held(snapshot()) == PLAIN | inner | {"forced.log", ".gitmodules"}
    assert provenance()["dirty"] is True


def test_links_modes_and_copies(plain, tmp_path):
    put(
        plain,
        "../data/big.bin",
        "../one.py",
        "../pack/__init__.py",
        "real/a.txt",
        "cache/a.bin",
        "run.sh",
        ".env",
    )
    plain.write(".gitignore", "/cache/")
    links = {
        "data": "../data",
        "one.py": "../one.py",
        "pack": "../pack",
        "pack/again": ".",
        "up": "..",
        "loop": "loop",
    }
    links |= {
        "alias": plain.root / "real",
        "cached": "cache",
        "broken": "nowhere",
        "settings.py": ".env",
    }
    for name, target in links.items():
        os.symlink(target, name)
    os.chmod("run.sh", 0o700)
    folder = snapshot()
    assert {name: os.readlink(folder / name) for name in links if (folder / name).is_symlink()} == {
        "data": f"{tmp_path}/data",
        "pack/again": f"{tmp_path}/pack",
        "up": str(tmp_path),
        "alias": "real",
        "loop": f"{plain.root}/loop",
        "cached": f"{plain.root}/cache",
        "broken": f"{plain.root}/nowhere",
        "settings.py": f"{plain.root}/.env",
    }
    assert {"one.py", "pack/__init__.py"} < held(folder)
    assert (folder / "run.sh").stat().st_mode & 0o777 == 0o500
    assert (
        (folder / "plain.py").stat().st_mode & 0o333,
        (folder / "plain.py").stat().st_nlink,
    ) == (0, 1)


def test_an_unreadable_module_is_an_error_and_other_unreadable_files_are_left(plain, monkeypatch):
    access = os.access  # Root may read anything, whatever its mode.
    monkeypatch.setattr(
        os, "access", lambda path, mode: Path(path).stem != "closed" and access(path, mode)
    )
    put(plain, "closed.txt")
    assert held(snapshot()) == PLAIN
    put(plain, "closed.py")
    with pytest.raises(UsageError, match=r"closed.py can't be read.*exclude = \['/closed.py'\]"):
        check_snapshot(find_project())


def test_the_xp_folder_may_be_the_root(plain, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", ".")
    put(plain, "grids/g.py", "grids/g.json", "xps/0123abcd/xp.json")
    assert snapshot() == snapshot()
    assert held(snapshot()) == PLAIN | {"grids/g.py"}


def test_too_much_is_refused_with_the_lines_that_make_it_fit(plain):
    for name, megabytes in {"data/raw/a.bin": 200, "data/b.bin": 90, "model [1].pt": 60}.items():
        os.truncate(plain.write(name, ""), megabytes * 1_000_000)
    before = files_under(Path("config")), sorted(os.listdir())
    for flags in (["--dry-run"], []):
        message = orch("launch", *flags, status=2).stderr
        assert "350.0 MB, and the limit is 100 MB" in message
        assert message.index("200.0 MB  data/raw/a.bin") < message.index("60.0 MB  model [1].pt")
    assert (files_under(Path("config")), sorted(os.listdir())) == before
    lines = message[message.index("[tool.orch.snapshot]") :].splitlines()[:2]
    configure(plain, "\n".join(lines))
    assert held(snapshot()) == PLAIN
    assert tomllib.loads(lines[1])["exclude"][0] == "/data/"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_files = 10", r'(?s)limit of 10 files.*images/.*exclude = \["/images/"\]'),
        ("max_mb = -1", "snapshot.max_mb is -1"),
        ("includ = []", "Did you mean 'include'"),
        ("include = '*.so'", "must be a list"),
        ("exclude = ['./data']", "'./data', which is not a gitignore pattern"),
    ],
)
def test_settings_that_refuse(setting, message, plain):
    put(plain, *(f"images/{number}.png" for number in range(20)))
    configure(plain, f"[tool.orch.snapshot]\n{setting}")
    with pytest.raises(UsageError, match=message):
        check_snapshot(find_project())


def test_one_folder_for_each_content(plain):
    with ThreadPoolExecutor(8) as pool:
        [folder] = set(pool.map(lambda _: snapshot(), range(8)))
    assert (os.listdir(folder.parent), held(folder)) == ([folder.name], PLAIN)
    os.utime(folder, (0, 0))
    os.utime("plain.py")
    assert snapshot() == folder
    assert folder.stat().st_mtime > 0
    os.chmod("plain.py", 0o755)
    assert snapshot() != folder
    assert json.loads((folder / RECORD).read_text())["format"] == redirect.FORMAT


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


def test_files_that_change_during_the_copy(plain, monkeypatch):
    put(plain, "a.py", "gone/b.py", "z.py")
    copy, edits = (
        snapshots._SnapshotBuilder._copy,
        [lambda: (put(plain, "a.py", "z.py", "new.py", value="later"), shutil.rmtree("gone"))],
    )

    def copy_and_edit(builder, source, target):
        entry = copy(builder, source, target)
        if source.name == "plain.py" and edits:
            edits.pop()()
        if source.name.startswith("restless"):
            source.path.write_text(source.path.read_text() + "#")
        return entry

    monkeypatch.setattr(snapshots._SnapshotBuilder, "_copy", copy_and_edit)
    folder = snapshot()
    assert {(folder / name).read_text() for name in ("a.py", "z.py", "new.py")} == {
        "VALUE = 'later'\n"
    }
    assert not (folder / "gone").exists()
    assert snapshot() == folder
    put(plain, "restless.log")
    assert "restless.log" in held(snapshot())
    put(plain, "restless.py")
    with pytest.raises(UsageError, match=r"restless\.py kept changing"):
        snapshot()


# Provenance


@pytest.mark.parametrize("top", [".", ".."])
def test_the_diff_rebuilds_the_project_from_its_commit(top, plain, tmp_path_factory):
    put(plain, "edited.py", "deleted.py", "staged.py", "to_folder", ".env", "sub/.env.prod")
    commit = commit_all(top)
    clean = provenance()
    assert [clean[key] for key in ("commit", "branch", "dirty", "diff")] == [
        commit,
        "trunk",
        False,
        None,
    ]
    os.remove("deleted.py")
    os.remove("to_folder")
    put(
        plain, "edited.py", "staged.py", "new dir/é [1].py", ":odd", "to_folder/a.py", value="later"
    )
    put(plain, ".env", "sub/.env.prod", ".env.new", "to_folder/.env", value="secret")
    Path("blob.bin").write_bytes(bytes(range(256)))
    Path("windows.txt").write_bytes(b"caf\xe9\r\nno end")
    Path("empty.py").touch(0o755)
    git("add", "staged.py", "to_folder/.env")
    for setting in ("diff.noprefix", "color.ui"):
        git("config", setting, "true" if "diff" in setting else "always")
    before = files_under(Path(top, ".git"))
    record = provenance()
    assert files_under(Path(top, ".git")) == before
    assert record == provenance()
    assert {".env", "sub/.env.prod"} <= set(record["omitted"])
    assert not [
        path
        for path in Path("outputs").rglob("*")
        if path.is_file() and b"secret" in path.read_bytes()
    ]
    clone = tmp_path_factory.mktemp("clone")
    git("clone", top, clone)
    git("apply", "--whitespace=nowarn", record["diff"], at=clone)
    folder = snapshot()
    rebuilt = clone / record["folder"]
    assert all(
        (rebuilt / name).read_bytes() == (folder / name).read_bytes() for name in held(folder)
    )
    assert not (rebuilt / "deleted.py").exists()


def test_a_diff_before_the_first_commit_and_past_its_size(plain, monkeypatch):
    git("init")
    monkeypatch.setattr(git_state, "MAX_BYTES", 10_000)
    plain.write("large.txt", "x" * 20_000)
    record = provenance()
    assert (record["commit"], record["dirty"], record["omitted"]) == (None, True, ["large.txt"])
    assert {
        line.split("\t")[2] for line in git("apply", "--numstat", record["diff"]).splitlines()
    } == PLAIN


def test_provenance_never_fails_and_its_readers_take_damage(plain, capsys, monkeypatch):
    plain.write(".git/HEAD", "not a repository")
    project = find_project()
    attempt = attempt_of(recorded := record_provenance(project))
    assert package_versions(project.store, attempt)["python"] == sys.version.split()[0]
    for name in ("provenance.json", "packages.json"):
        (project.store.provenance(recorded) / name).write_text("{")
    for damaged in map(attempt_of, (recorded, None, "0123", "../x")):
        assert describe_code(project.store, damaged)["commit"] is None
        assert package_versions(project.store, damaged) == {}
    assert record_provenance(project) == recorded
    assert package_versions(project.store, attempt)["hydra-core"] == version("hydra-core")
    monkeypatch.setenv("ORCH_DIR", "plain.py/under-a-file")
    assert record_provenance(find_project()) == recorded
    assert "can't be written" in capsys.readouterr().err
