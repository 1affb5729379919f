"""A credential in the shell is masked in the output of a Slurm job's set-up lines."""

import os
from unittest import mock

import pytest
from leaking import TOKEN, ended, leaks
from support import wait_for

import orchestrator
from orchestrator.secrets import envfile


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
    envfile.load(tmp_path / "nowhere")


def test_set_up_lines_are_masked_without_a_file(plain, slurm):
    os.environ["MY_TOKEN"] = TOKEN
    [status] = orchestrator.launch([], slurm={"setup": ["set -x", "echo set-up $MY_TOKEN"]})
    assert ended(status.sig).state == "completed"
    [log] = plain.root.glob("outputs/submissions/*/0.log")
    wait_for(lambda: "+ echo set-up ${MY_TOKEN}" in log.read_text())
    assert leaks(plain.root / "outputs/submissions") == []
