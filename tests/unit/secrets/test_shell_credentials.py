"""Which of the shell's variables are credentials. All are made up."""

import os
from unittest import mock

import pytest

from orchestrator.project.discovery import find_project
from orchestrator.secrets import envfile, is_credential
from orchestrator.text import masked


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
        ("HOOK=https://hooks.slack.com/services/T000/B000/madeUpMadeUpMade", True),
        ("PWD_DATABASE=madeUp0123456789xyz", True),
        ("PROMPT=List the bearer responsibilities", False),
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
