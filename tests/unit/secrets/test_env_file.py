"""How `.env` is read, and which of its values are secrets. All values are made up."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from leaking import TOKEN
from support import Sandbox

from orchestrator.backends.environment import job_environment
from orchestrator.project.discovery import find_project
from orchestrator.secrets import envfile
from orchestrator.text import masked
from orchestrator.worker.log_filter import LogFilter


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
        envfile.load(tmp_path / "nowhere")


def loaded(plain, content):
    (plain.root / ".env").write_bytes(content if isinstance(content, bytes) else content.encode())
    before = set(os.environ)
    find_project()
    return {name: os.environ[name] for name in os.environ.keys() - before - {"ORCH_DOTENV"}}


def test_files_read_as_people_save_them(plain, capsys):
    text = '\ufeffexport A=1\r\n\r\n# é\r\n B = "two\r\nlines" # why\r\n'
    text += "C='$HOME'\r\nD=${A}/café\r\nE=\r\nF=pa$word\r\n"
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
