"""A project's `.env` is loaded everywhere, and its secrets are stored nowhere. All are made up."""

import json
import os
import pty
import subprocess
import sys
from unittest import mock

import psutil
import pytest
from in_process import orch
from leaking import PRINTED, TALKER, TOKEN, ended, leaks, log_of
from support import ORCH, Sandbox, shell, wait_for

import orchestrator
from orchestrator.config.stored import stored_config
from orchestrator.errors import UsageError
from orchestrator.experiment.config import resolved
from orchestrator.project.discovery import find_project
from orchestrator.secrets import envfile
from orchestrator.snapshot.provenance import record_provenance
from orchestrator.snapshot.snapshots import take_snapshot


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
        envfile.load(tmp_path / "nowhere")


@pytest.fixture
def talker(plain):
    plain.write(".env", f"MY_TOKEN={TOKEN}\nCOLOUR=red\n")
    plain.write("talker.py", TALKER)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "talker:main"\n')
    plain.write("config/config.yaml", "token: null\ngate: null\nend: null\nslurm: {gpus: 0}\n")
    return plain


@pytest.mark.parametrize(
    ("content", "words"), [("A=1".encode("utf-16"), "UTF-8"), (b"A=" + b"1" * 100_000, "100,000")]
)
def test_a_file_that_cannot_be_loaded_stops_nothing(plain, content, words):
    (plain.root / ".env").write_bytes(content)
    assert words in orch("status").stderr


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            ["A0=xxxxxxxxxx", *(f"A{n + 1}=" + f"${{A{n}}}" * 10 for n in range(30))],
            "A5, at line 6, expands to",
        ),
        (["A=xx", *["A=${A}${A}"] * 99], "a value can have 100,000"),
        (
            ["A=" + "x" * 50_000, *(f"B{n}=${{A}}" for n in range(3000))],
            "past 500,000 bytes in all",
        ),
        (["A=" + "${" * 45_000], "more than 1,000 variables"),
    ],
)
def test_values_that_expand_one_another_are_refused_past_a_size(
    plain, capsys, monkeypatch, lines, words
):
    monkeypatch.setattr(envfile, "_kept", {})
    monkeypatch.delenv("A", raising=False)  # It would win over the file's.
    plain.write(".env", "\n".join(lines))
    before = dict(os.environ)
    assert words in orch("status", status=2).stderr and os.environ == before
    envfile.load_for_job(plain.root)  # One that was submitted earlier goes on.
    assert words in capsys.readouterr().err and os.environ == before


def test_a_virtualenv_of_that_name_costs_nothing(plain, monkeypatch):
    plain.write(".env/pyvenv.cfg", "home = /usr\n")
    for module in ("dotenv", "dotenv.parser", "dotenv.variables"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "warning" not in orch("launch", "--dry-run").stderr


def test_the_real_environment_wins_and_projects_stay_apart(plain, tmp_path, monkeypatch):
    other = Sandbox.with_plain_main(tmp_path / "other")
    plain.write(".env", "REAL=file\nBOTH=first\nONLY=first\nORCH_DIR=runs\nJOINED=${REAL}!\n")
    other.write(".env", "BOTH=second\nJOINED=${ONLY}\n")
    os.environ["REAL"] = "real"
    monkeypatch.chdir(plain.root / "config")
    first = find_project()
    assert [os.environ[name] for name in ("REAL", "BOTH", "JOINED")] == ["real", "first", "real!"]
    assert find_project(other.root).store.folder == other.root / "outputs"
    assert [os.environ.get(name) for name in ("REAL", "BOTH", "ONLY", "JOINED")] == [
        "real",
        "second",
        None,
        "",
    ]
    assert first.store.folder == plain.root / "runs"
    os.environ["ONLY"] = "set by hand"
    plain.write(".env", "BOTH=edited\nONLY=edited\n")
    orchestrator.status(project=first)
    assert [os.environ.get(name) for name in ("BOTH", "ONLY", "ORCH_DIR")] == [
        "edited",
        "set by hand",
        None,
    ]


@pytest.mark.parametrize("value", [TOKEN, "a\\\"b'c ${x} é\\", "12345678"])
def test_a_bound_secret_becomes_a_reference_and_keeps_its_signature(plain, value):
    def sweep(launcher):
        launcher(x=int(value) if value.isdigit() else launcher.literal(f"\\{value}/end"))

    [before] = orchestrator.run_grid(sweep, "g", dry_run=True, silent=True)
    os.environ["MY_TOKEN"] = value
    [after] = orchestrator.run_grid(sweep, "g", dry_run=True, silent=True)
    assert after.sig == before.sig and "${oc.env:MY_TOKEN}" in after.name
    assert value[:4] not in json.dumps([after.name, after.overrides]).replace("\\\\", "\\")


@pytest.mark.parametrize("value", ["s3://made-up/bucket", "a\\\"b'c ${x} é and more"])
def test_a_secret_in_a_list_or_mapping_keeps_its_signature_too(plain, value):
    def sweep(launcher):
        launcher(x=launcher.literal([f"\\{value}/end", {"a": value}]))
        launcher({"+new": launcher.literal({"a": value})})
        launcher(x=["${oc.env:WHERE}"])

    os.environ["WHERE"] = value
    before = orchestrator.run_grid(sweep, "g", dry_run=True, silent=True)
    os.environ["MY_SECRET"] = value
    after = orchestrator.run_grid(sweep, "g", dry_run=True, silent=True)
    assert [one.sig for one in after] == [one.sig for one in before]
    assert all(value[-6:] not in f"{one.name} {one.overrides}" for one in after)
    assert resolved(find_project().composer().compose(after[0].overrides).cfg, "x") == [
        f"\\{value}/end",
        {"a": value},
    ]


def test_an_xp_keeps_its_value_when_the_variable_that_stood_for_it_changes(plain, capsys):
    plain.write(".env", "MY_SECRET=s3://made-up/first\n")
    plain.write("short.py", "def main(cfg):\n    raise ValueError(cfg.x[-3:])\n")
    plain.write("pyproject.toml", '[tool.orch]\nmain = "short:main"\n')
    assert "ValueError: rst" in orch("run", "x=s3://made-up/first", status=1).stderr
    [status] = plain.statuses()
    stored_config(status.xp, find_project())
    assert capsys.readouterr().err == ""
    plain.write(".env", "MY_SECRET=s3://made-up/second\n")
    stored_config(status.xp, find_project())
    assert (
        "x=${oc.env:MY_SECRET}, and its overrides now give another signature"
        in capsys.readouterr().err
    )
    assert "ValueError: rst" in orch("run", "x=s3://made-up/first", status=1).stderr


def test_a_secret_that_no_variable_gives_is_refused(plain):
    plain.write(".env", f"DB=pg://me:{TOKEN}@host/db\n")
    with pytest.raises(UsageError, match=r"x holds the secret in DB"):
        orchestrator.launch([f"x=[{TOKEN}]"], dry_run=True)


def test_errors_do_not_quote_a_secret(plain):
    plain.write(".env", f"MY_TOKEN={TOKEN * 9}\n")
    for override in ("slurm.gpus=${oc.env:MY_TOKEN}", f"x={TOKEN * 9},2"):
        said = orch("launch", override, status=2).stderr
        with pytest.raises(UsageError) as raised:
            orchestrator.launch([override])
        assert all(
            "${MY_TOKEN}" in words and TOKEN not in words for words in (said, str(raised.value))
        )


def test_a_value_that_is_also_a_default_is_no_drift(plain):
    plain.write(".env", "MY_SECRET=s3://made-up/bucket\n")
    plain.write("config/config.yaml", "x: 0\ndata: s3://made-up/bucket\nslurm: {gpus: 0}\n")
    plain.grid("g", "launcher()")
    [first] = orchestrator.run_grid("g", init=True, dry_run=True, silent=True)
    [again] = outcome = orchestrator.launch(["data=s3://made-up/bucket"], dry_run=True)
    assert (
        (first.folder / "config.yaml").exists()
        and again.sig == first.sig
        and outcome.unresolved is None
    )


@pytest.mark.parametrize("git", [False, True])
def test_no_snapshot_or_patch_holds_the_file(plain, git, capsys):
    plain.write(
        "pyproject.toml", '[tool.orch]\nmain = "plain:main"\nsnapshot.include = [".env", "*.txt"]\n'
    )
    plain.write("keys/prod.txt", "OLD=1\n")
    plain.write("moved.py", f"TOKEN = '{TOKEN}'\n")
    (plain.root / ".env").symlink_to("keys/prod.txt")
    (plain.root / "alias.py").symlink_to(".env")
    if git:
        shell(
            "sh",
            "-c",
            "git init -q . && git add -A && git -c user.name=a -c user.email=a@b commit -qm first",
        )
    plain.write("keys/prod.txt", f"MY_TOKEN={TOKEN}\n")
    plain.write("moved.py", "TOKEN = None\n")
    plain.write("new.py", "kept = 1\n")
    project = find_project()
    snapshot, provenance = (
        project.store.snapshot(take_snapshot(project)),
        record_provenance(project),
    )
    assert (snapshot / "moved.py").exists() and leaks(plain.root / "outputs") == []
    if git:
        folder = project.store.provenance(provenance)
        assert "kept = 1" in (folder / "diff.patch").read_text()
        assert json.loads((folder / "provenance.json").read_text())["omitted"] == [
            "keys/prod.txt",
            "moved.py",
        ]
    plain.write("new.py", f"pasted = '{TOKEN}'\n")
    take_snapshot(project)
    assert "A credential is typed into new.py" in capsys.readouterr().err


def test_a_failed_job_leaves_the_secret_nowhere(talker):
    talker.grid("g", 'import os\nlauncher(token=os.environ["MY_TOKEN"], end="raise")')
    [status] = orchestrator.run_grid("g", silent=True, monitor=False)
    status = ended(status.sig)
    log = log_of(status.sig)
    assert all(line in log for line in PRINTED) and "colour red" in log and "x${MY_TOKEN}" in log
    assert status.reason == "exception" and leaks(talker.root / "outputs") == []


@pytest.mark.usefixtures("attended")
def test_a_killed_job_loses_no_output_and_ends_though_a_child_lives(talker):
    os.mkfifo(talker.root / "pipe")
    [status] = orchestrator.launch(["end=kill"])
    try:
        assert ended(status.sig).state == "failed"
        wait_for(lambda: log_of(status.sig).endswith("last words\n"))
    finally:
        psutil.Process(int((talker.root / "daemon.pid").read_text())).kill()


def test_orch_run_masks_its_log_and_a_redirected_output(talker):
    done = talker.orch("run", f"token={TOKEN}", "end=raise", status=1)
    assert (
        all(line in done.stdout + done.stderr for line in PRINTED)
        and TOKEN[:10] not in done.stdout + done.stderr
    )
    assert leaks(talker.root / "outputs") == []


def test_a_debugger_works_under_orch_run(talker):
    talker.write(
        "talker.py", "import os, sys\n\ndef main(cfg):\n    breakpoint()\n    print('done')\n"
    )
    ours, theirs = pty.openpty()
    run = subprocess.Popen(
        [*ORCH, "run"], stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    )
    talker.started.append(run)
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        for awaited, answer in (
            (b"(Pdb) ", b"p os.isatty(1), 6 * 7\n"),
            (b"(True, 42)", b"c\n"),
            (b"done", b""),
        ):
            seen = b""
            while awaited not in seen:
                seen += terminal.read(4096)
            terminal.write(answer)
        assert run.wait() == 0


def test_a_run_that_looks_into_another_project_keeps_its_variables(plain, tmp_path):
    other = Sandbox.with_plain_main(tmp_path / "other")
    plain.write(".env", f"MY_TOKEN={TOKEN}\n")
    plain.write("pyproject.toml", '[tool.orch]\nmain = "looker:main"\n')
    plain.write(
        "looker.py",
        f"""
        import os, orchestrator

        def main(cfg):
            orchestrator.status(project={str(other.root)!r})
            raise ValueError(os.environ["MY_TOKEN"])
        """,
    )
    assert (
        "ValueError: ${MY_TOKEN}" in orch("run", status=1).stderr
        and leaks(plain.root / "outputs") == []
    )
    find_project(other.root)
    assert "MY_TOKEN" not in os.environ
