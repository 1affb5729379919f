"""A project's `.env` is loaded everywhere, and its secrets are stored nowhere. All values are made up."""

import json
import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import orch
from leaking import PRINTED, TALKER, TOKEN, ended, leaks, log_of
from support import ORCH, Sandbox, shell, wait_for

import orchestrator
from orchestrator.backends.environment import job_environment
from orchestrator.config.stored import stored_config
from orchestrator.errors import UsageError
from orchestrator.experiment.config import resolved
from orchestrator.project.discovery import find_project
from orchestrator.secrets import envfile
from orchestrator.snapshot.provenance import record_provenance
from orchestrator.snapshot.snapshots import take_snapshot
from orchestrator.text import masked
from orchestrator.worker.log_filter import LogFilter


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


def loaded(plain, content):
    (plain.root / ".env").write_bytes(content if isinstance(content, bytes) else content.encode())
    before = set(os.environ)
    find_project()
    return {name: os.environ[name] for name in os.environ.keys() - before - {"ORCH_DOTENV"}}


def test_files_read_as_people_save_them(plain, capsys):
    text = "\ufeffexport A=1\r\n\r\n# é\r\n B = \"two\r\nlines\" # why\r\nC='$HOME'\r\nD=${A}/café\r\nE=\r\nF=pa$word\r\n"
    wanted = {"A": "1", "B": "two\nlines", "C": "$HOME", "D": "1/café", "E": "", "F": "pa$word"}
    assert loaded(plain, text.encode() + b"# caf\xe9\nexport A") == wanted
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f'KEY="{TOKEN}', "line 3 is skipped. Write NAME=value"),
        (f'KEY="{TOKEN}\nNEXT="x"', "lines 3-4 are skipped"),
        (TOKEN, "line 3 is skipped"),
        (f"KEY: {TOKEN}", "line 3 is skipped"),
        ("source venv/bin/activate", "line 3 is skipped"),
        ("DATA=$A_ROOT/data", "Write ${NAME}"),
        ("KEY=$(cat key.txt)", "Only a shell"),
        ("RANK=3", "RANK describes a running job"),
        ("SLURM_JOB_ID=3", "SLURM_JOB_ID describes a running job"),
        ("PYTHONHOME=/x", "is read when Python starts"),
    ],
)
def test_a_bad_line_is_skipped_and_named_once_without_its_value(plain, capsys, line, words):
    assert loaded(plain, f"A_ROOT=/a\n\n{line}\nSLURM_PARTITION=b\n") == {
        "A_ROOT": "/a",
        "SLURM_PARTITION": "b",
    }
    find_project()
    [warning] = capsys.readouterr().err.splitlines()
    assert str(plain.root / ".env") in warning and words in warning and TOKEN not in warning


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
    plain.write(".env", "\n".join(lines))
    before = dict(os.environ)
    assert words in orch("status", status=2).stderr and os.environ == before
    envfile.load_for_job(plain.root)  # One that was submitted earlier goes on.
    assert words in capsys.readouterr().err and os.environ == before


@pytest.mark.parametrize(
    ("value", "is_quiet"), [(".", True), ("./src:${PYTHONPATH}", True), ("src:lib", False)]
)
def test_an_editors_pythonpath_is_only_mentioned_if_it_would_matter(plain, capsys, value, is_quiet):
    os.environ.pop("PYTHONPATH", None)
    assert loaded(plain, f"PYTHONPATH={value}") == {}
    assert (capsys.readouterr().err == "") == is_quiet


def test_a_job_gets_a_whole_environment_while_another_thread_loads(plain):
    loaded(plain, "OLD=1\n")
    plain.write(".env", "NEW=1\n")
    update, copies = os.environ.update, []

    def midway(values):
        copies.append(pool.submit(job_environment))
        wait(copies, timeout=0.1)
        update(values)

    with ThreadPoolExecutor() as pool, mock.patch.object(os.environ, "update", midway):
        find_project()
    assert copies[0].result().keys() & {"OLD", "NEW"} == {"NEW"}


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


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        ("HF_TOKEN=abc123", True),
        ("PGPASSWORD=12345678", True),
        ("AWS_SECRET_ACCESS_KEY=/madeUp+Key", True),
        ("ANYTHING=madeUp0123456789xyz", True),
        ("ANYTHING=Tr0ub4dor&3xyz", True),
        ("ANYTHING=twelve-chars", False),
        ("RUN_TAG=baseline_transformer", False),
        ("VARIANT=Qwen2.5-7B-Instruct_bf16", False),
        ("BASE_COMMIT=3cee369f00d5a6e988aa8c3378f96db690c02fcc", False),
        ("PROMPT='Answer this {question} in a word'", False),
        ("TOKEN_BUDGET=1000000", False),
        ("KEY_METRIC=accuracy", False),
        ("CACHE_KEY=wikitext103", False),
        ("DB_HOME=pg://me:pw@host/db", True),
        ("PASSWORD_ROOT=made-up", True),
        ("""SERVICE_ACCOUNT='{"private_key": "made-up"}'""", True),
        ("DATASET=https://host/data?signature=made-up", True),
        ("USE_AUTH=true", False),
        ("DB_PASSWORD=password", False),
        ("SORT_KEY=length", False),
        ("PAD_TOKEN=<|endoftext|>", False),
        ("MODEL_ID=distilbert/distilgpt2", False),
        ("DEVICE=cuda", False),
        ("MAX_TOKENS=1000000000000", False),
        ("DATA=/scratch/me/data", False),
        ("WHERE=config/config.yaml", False),
        ("KEY_FILE=keys/private.pem", False),
        ("MY_PARTITION=gpu-a100-large", False),
        ("BASE_MODEL=distilbert/distilgpt2", False),
        ("ORCH_TRACKERS=tensorboard,wandb", False),
    ],
)
def test_which_values_are_secrets(plain, line, is_secret):
    [(name, value)] = loaded(plain, line).items()
    assert masked(f"<{value}>") == (f"<${{{name}}}>" if is_secret else f"<{value}>")


def test_other_spellings_of_a_secret_are_masked(plain):
    key = "first-line-of-a-key\nsecond-line-of-it"
    os.environ["OLD_TOKEN"] = "from-the-shell"
    loaded(plain, f'PEM_KEY="{key}"\nDB=pg://me:p@ss-word@host/db\nOLD_TOKEN=from-the-file\n')
    assert masked(f"{key!r} second-line-of-it") == "'${PEM_KEY}' ${PEM_KEY}"
    assert masked("p%40ss-word from-the-shell from-the-file") == "${DB} ${OLD_TOKEN} ${OLD_TOKEN}"


@given(st.lists(st.text("abc", max_size=4), max_size=12))
def test_a_stream_is_masked_however_it_is_cut(pieces):
    masks = {"aba": "1", "abab": "2", "bcc": "3", "cb": "4"}
    pattern = "abab|aba|bcc|cb"
    log_filter = LogFilter(masks, pattern)
    streamed = "".join(map(log_filter.feed, pieces)) + log_filter.feed("", is_last=True)
    assert streamed == LogFilter(masks, pattern).feed("".join(pieces), is_last=True)
    assert not any(secret in streamed for secret in masks)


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


def test_slurm_settings_refer_to_any_variable_of_the_file(plain, slurm):
    partition = shell("sinfo", "--noheader", "--format=%R").split()[0]
    plain.write(".env", f"MY_PARTITION={partition}\nNOTE=zq8\nN=1\n")
    plain.write(
        "config/config.yaml",
        """
        site: ${oc.env:NOTE}
        slurm:
          gpus: 0
          partition: ${oc.env:MY_PARTITION,other}
          comment: for-${site}
          srun_args: ["--job-name=${oc.env:NOTE}"]
          additional_parameters: {hold: true, nice: "${oc.env:N}", mincpus: "1"}
        """,
    )
    [status] = orchestrator.launch([])
    assert (
        shell("squeue", "--noheader", f"--jobs={status.job_id}", "--format=%P %k %y")
        == f"{partition} for-zq8 1"
    )
    [script] = plain.root.glob("outputs/submissions/*/*.s*h")
    assert (
        "--partition=${oc.env:MY_PARTITION}" in script.read_text()
        and "#SBATCH --mincpus=1" in script.read_text()
    )
    assert leaks(plain.root / "outputs", "zq8") == []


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


def test_a_requeued_slurm_job_that_inherits_nothing_has_the_values_and_stores_none(talker, slurm):
    daemon = f"tail --pid={os.getpid()} -f /dev/null & echo $! >> daemons"
    asked = {
        "setup": ["set -x", f"export COPY={TOKEN}", "echo set-up $COPY", daemon],
        "srun_args": [f"--export=PATH,PYTHONPATH,SLURM_CONF,OTHER={TOKEN}"],
        "additional_parameters": {"export": "PATH,PYTHONPATH,SLURM_CONF"},
    }
    overrides = ["+slurm.comment=${oc.env:MY_TOKEN}", "gate=open", "end=crash"]
    [status] = orchestrator.launch(overrides, slurm=asked)
    first = status.attempt.log()
    wait_for(lambda: first.exists() and "colour red" in first.read_text())
    assert shell("squeue", "--noheader", f"--jobs={status.job_id}", "--format=%k") == TOKEN
    pid = orchestrator.info(status.sig).attempt.heartbeat().process["pid"]
    log = os.path.realpath(first)
    [log_filter] = [p for p in psutil.process_iter(["cmdline"]) if writes_to(p, log)]
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP):
        log_filter.send_signal(number)
    os.kill(pid, signal.SIGUSR2)
    wait_for((status.folder / "attempts/2/rank0.log").exists)
    assert "Requeueing" in first.read_text()
    (talker.root / "open").touch()
    assert ended(status.sig).state == "failed"
    wait_for(
        lambda: all(
            line in log_of(status.sig) for line in [*PRINTED, "last words\n", "Segmentation fault"]
        )
    )
    for pid in (talker.root / "daemons").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    [job_log] = talker.root.glob("outputs/submissions/*/0.log")
    assert "+ echo set-up ${MY_TOKEN}" in job_log.read_text()
    assert leaks(talker.root / "outputs") == []


def writes_to(process, log):
    is_filter = any(word.endswith("worker/log_filter.py") for word in process.info["cmdline"] or [])
    return is_filter and os.path.realpath(f"/proc/{process.pid}/fd/1") == log


def test_a_job_keeps_the_values_that_it_was_submitted_with(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(envfile, "_kept", {})
    other = Sandbox.with_plain_main(tmp_path / "other")
    loaded(plain, f"MY_TOKEN={TOKEN}\n")
    plain.write(".env", "MY_TOKEN=a-later-one\nADDED=1\n")
    envfile.load_for_job(plain.root)
    for root in (plain.root, other.root, plain.root):
        find_project(root)
        assert (os.environ["MY_TOKEN"], os.environ["ADDED"], masked(TOKEN)) == (
            TOKEN,
            "1",
            "${MY_TOKEN}",
        )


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
