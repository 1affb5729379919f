"""A credential in the shell is hidden like one in `.env`, and ordinary values are left alone. All are made up."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from in_process import orch
from leaking import PRINTED, TALKER, TOKEN, ended, leaks, log_of
from support import wait_for

import orchestrator
from orchestrator.backends.shell import prelude
from orchestrator.project.discovery import find_project
from orchestrator.secrets import envfile, is_credential, mask_pattern, masks
from orchestrator.text import masked
from orchestrator.trackers.source import RunSource
from orchestrator.worker.log_filter import LogFilter


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
    envfile.load(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("HF_TOKEN=abc123", True),
        ("WANDB_API_KEY=0123456789abcdef0123456789abcdef01234567", True),
        ("AWS_SECRET_ACCESS_KEY=/madeUp+Key/0123", True),
        ("PGPASSWORD=12345678", True),
        ("HF_TOKEN_WRITE=madeUp0123456789xyz", True),
        ("https_proxy=http://me:madeUp@proxy:3128", True),
        ("ANYTHING=hf_madeUpShellToken0123456789abcdefgh", True),
        ("DATA_URL=https://host/data?X-Amz-Signature=madeUp42", True),
        ("STORAGE_CONNECTION=AccountName=me;AccountKey=bWFkZVVw;EndpointSuffix=host", True),
        ("DSN=host=db user=me password=madeUp42", True),
        ("OTLP_HEADERS=Authorization=Bearer madeUp0123456789xyz", True),
        ("SSHPASS=madeup", True),
        ("MASTER_KEY=made_up_words", True),
        ("MONITOR_KEY=val_loss", False),
        ("GIT_CONFIG_KEY_0=safe.directory", False),
        ("MLFLOW_TRACKING_AUTH=kubernetes", False),
        ("OPENAI_API_KEY=ollama", False),
        ("SECRET_KEY_LENGTH=100000", False),
        ("TOKENIZERS_PARALLELISM=false", False),
        ("TOKEN_BUDGET=1000000", False),
        ("IMAGE_TOKEN=<image>", False),
        ("AUTH_METHOD=kerberos", False),
        ("KEY_METRIC=accuracy", False),
        ("SSH_AUTH_SOCK=/tmp/ssh-Xy12Zq81xw7/agent.42", False),
        ("OLDPWD=/gone/Since/Yesterday", False),
        ("GOOGLE_APPLICATION_CREDENTIALS=keys/service-0a1b2c.json", False),
        ("INVOCATION_ID=0123456789abcdef0123456789abcdef", False),
        ("RUN_TAG=baseline_transformer", False),
    ],
)
def test_which_variables_of_the_shell_are_credentials(plain, line, expected):
    name, _, value = line.partition("=")
    os.environ[name] = value
    find_project()
    assert is_credential(name, value) == expected
    assert masked(value) == (f"${{{name}}}" if expected else value)


def test_a_job_leaves_the_shells_credential_in_no_log_ending_override_or_table(plain):
    os.environ.update(MY_TOKEN=TOKEN, COLOUR="ultramarine-blue-0123456789abcdef")
    plain.write("talker.py", TALKER)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "talker:main"\n')
    plain.write("config/config.yaml", "token: null\ngate: null\nend: null\nslurm: {gpus: 0}\n")
    plain.grid("g", 'import os\nlauncher(token=os.environ["MY_TOKEN"], end="raise")')
    [status] = orchestrator.run_grid("g", silent=True, monitor=False)
    status, log = ended(status.sig), log_of(status.sig)
    assert all(line in log for line in PRINTED) and f"colour {os.environ['COLOUR']}" in log
    assert status.exit_record.message.count(TOKEN[:5]) == 0 and leaks(plain.root / "outputs") == []
    assert "token=${oc.env:MY_TOKEN}" in orch("status").stdout


@pytest.mark.parametrize(
    ("password", "line"),
    [
        (
            "postgres",
            "postgresql://me:@@@host my_postgres @@. mysql -p@@ 'a\\n@@' \x1b[31m@@ me%3A@@ @@",
        ),
        ("123456", "loss 0.123456 1234567 123456.5 pin=@@, @@."),
    ],
)
def test_a_log_masks_a_weak_password_but_no_longer_word_or_number(plain, password, line):
    os.environ["PGPASSWORD"] = password
    printed, expected = line.replace("@@", password), line.replace("@@", "${PGPASSWORD}")
    plain.write("plain.py", f"def main(cfg):\n    print({printed!r})")
    plain.orch("launch")
    assert expected in plain.statuses()[0].attempt.log(0).read_text()
    log_filter = LogFilter(masks(), mask_pattern())
    assert "".join(map(log_filter.feed, printed)) + log_filter.feed("", is_last=True) == expected


def test_a_note_or_tag_is_stored_without_the_credential(shelf):
    xp = shelf.add("seed=1")
    os.environ["MY_TOKEN"] = "madeUp42"
    orchestrator.note(xp.sig, "got the data with madeUp42")
    orchestrator.tag(xp.sig, "madeUp42")
    stored = [path.read_text() for path in xp.folder.glob("annotations/*")]
    assert len(stored) == 2 and all(
        "${MY_TOKEN}" in text and "madeUp42" not in text for text in stored
    )


def test_set_up_lines_are_masked_without_a_file(plain, slurm):
    os.environ["MY_TOKEN"] = TOKEN
    [status] = orchestrator.launch([], slurm={"setup": ["set -x", "echo set-up $MY_TOKEN"]})
    assert ended(status.sig).state == "completed"
    [log] = plain.root.glob("outputs/submissions/*/0.log")
    wait_for(lambda: "+ echo set-up ${MY_TOKEN}" in log.read_text())
    assert leaks(plain.root / "outputs/submissions") == []


def test_the_log_of_set_up_lines_that_cannot_be_masked_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python-of-another-node"))
    script = "\n".join(["set -e", *prelude(tmp_path), "echo set-up"])
    with open(tmp_path / "0.log", "w") as log:
        os.fchmod(log.fileno(), 0o644)
        subprocess.run(["bash", "-c", script], stdout=log, check=True)
    assert ((tmp_path / "0.log").read_text(), (tmp_path / "0.log").stat().st_mode & 0o777) == (
        "set-up\n",
        0o600,
    )


@pytest.mark.parametrize("typed", ["+db.password=madeupword", "+wandb.api_key=madeUp0123456789xyz"])
def test_a_tracker_gets_no_credential_that_only_its_key_gives_away(shelf, typed):
    xp = shelf.add(typed, "+monitor_key=val_loss")
    about = RunSource(xp).info(orchestrator.info(xp.sig), None)
    for sent in (about.name, about.config_text):
        assert "madeup" not in sent.lower() and "hidden" in sent and "val_loss" in sent


def test_tables_mask_a_credential_that_was_stored_before_it_was_known(plain):
    sig = orchestrator.run([f"x={TOKEN}"]).sig
    other = orchestrator.run([]).sig
    os.environ["MY_TOKEN"] = TOKEN
    for command in (
        ["status"],
        ["ls"],
        ["ls", "--csv"],
        ["info", sig],
        ["diff", sig, other],
        ["ls", "--json"],
    ):
        shown = orch(*command).stdout
        assert TOKEN not in shown and "MY_TOKEN" in shown, command
    assert "x=${MY_TOKEN}" in json.loads(orch("info", sig, "--json").stdout)["overrides"]


def test_an_argparse_default_from_the_shell_is_stored_as_a_reference(builtin):
    builtin.write("pkg/__init__.py", "")
    builtin.write(
        "pkg/train.py",
        """
        import argparse, os, dora

        parser = argparse.ArgumentParser()
        parser.add_argument("--token", default=os.environ.get("MY_TOKEN"))

        @dora.argparse_main(parser, dir="outputs")
        def main():
            print("got", parser.parse_args().token[::-1])
        """,
    )
    assert f"got {TOKEN[::-1]}" in builtin.orch("run", env={"MY_TOKEN": TOKEN}).stdout
    [config] = builtin.root.glob("outputs/xps/*/orch.yaml")
    assert "${oc.env:MY_TOKEN}" in config.read_text() and leaks(builtin.root / "outputs") == []


@pytest.mark.parametrize(
    "line", ["RUN_TAG=baseline_transformer", "OTHER=baseline_transformer", "PGPASSWORD=baseline"]
)
def test_an_ordinary_value_is_never_rewritten(plain, line):
    plain.write(".env", line)
    status = orchestrator.run(["x=baseline_transformer_v2"])
    assert (
        status.overrides == ["x=baseline_transformer_v2"]
        and "oc.env" not in status.attempt.spec.config
    )
    assert "x=baseline_transformer_v2" in orch("status").stdout


@pytest.mark.parametrize("written", ["{}_v2", "[{}_v2]", "{}"])
def test_an_xp_in_which_a_value_was_rewritten_is_still_the_same_xp(plain, written):
    """The release took RUN_TAG for a secret, as here. The last value is the default, so the signature lacks it."""
    override = "x=" + written.format("baseline_transformer")
    plain.write(".env", "RUN_TAG=baseline_transformer\n")
    plain.write(
        "config/config.yaml", "x: baseline_transformer\ngate: null\nfail: false\nslurm: {gpus: 0}\n"
    )
    with mock.patch("orchestrator.secrets.rule.is_random_secret", lambda *_: True):
        old = orchestrator.run([override, "fail=true"])
    assert "${oc.env:RUN_TAG" in old.xp.config_path.read_text()
    [again] = outcome = orchestrator.launch([override, "fail=true"], dry_run=True)
    assert again.sig == old.sig and outcome.unresolved is None
    assert (
        orchestrator.run([], from_sig=old.sig).sig
        == orchestrator.run([override, "fail=true"]).sig
        == old.sig
    )
    assert (
        not (old.folder / "drift.json").exists() and len(orchestrator.info(old.sig).attempts) == 3
    )
