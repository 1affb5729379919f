"""A credential in the shell is hidden like one in `.env`, and ordinary values are left alone."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from in_process import orch
from leaking import PRINTED, TALKER, TOKEN, ended, leaks, log_of

import orchestrator
from orchestrator.backends.shell import prelude
from orchestrator.secrets import envfile, mask_pattern, masks
from orchestrator.trackers.source import RunSource
from orchestrator.worker.log_filter import LogFilter


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
    envfile.load(tmp_path / "nowhere")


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
    orch("launch")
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


def test_an_argparse_default_from_the_shell_is_stored_as_a_reference(builtin, monkeypatch):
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
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    running = builtin.fork("run")
    assert running.wait() == 0
    assert f"got {TOKEN[::-1]}" in running.output.read_text()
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
    """The release took RUN_TAG for a secret. The last value is the default, and is not signed."""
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
