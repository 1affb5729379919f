"""Finding credentials that are typed into code or configs. All are made up."""

import pytest
from other_readers import TYPED

from orchestrator.secrets.typed import has_typed_credential


@pytest.mark.parametrize(
    ("text", "is_credential"),
    [
        (f"login({TYPED!r})", True),
        ("WANDB_API_KEY=0123456789abcdef0123456789abcdef01234567 python train.py", True),
        ('os.environ["MY_TOKEN"] = "madeUp0123456789xyz"', True),
        ('{"db": {"password": "hunter2!"}}', True),
        ("api_key: madeUp0123456789xyz", True),
        ("url = 'postgres://me:madeUp42@host/db'", True),
        ("-----BEGIN RSA PRIVATE KEY-----\nmadeUp0123456789", True),
        ('os.environ.setdefault("WANDB_API_KEY", "madeUp0123456789xyz")', True),
        ('parser.add_argument("--api-key", type=str, default="madeUp0123456789xyz")', True),
        ("key: ${oc.env:WANDB_API_KEY,madeUp0123456789xyz}", True),
        (r""""source": ["api_key = \"madeUp0123456789xyz\"\n"]""", True),
        ('API_KEY = (\n    "madeUp0123456789xyz"\n)', True),
        ('headers = {"Authorization": "Bearer madeUp0123456789xyz"}', True),
        ("wandb login madeUp0123456789xyz", True),
        ("hf auth login --token madeUp0123456789xyz", True),
        ("password: madeup42", True),
        ('os.getenv("DB_PASSWORD", "madeup42")', True),
        ('fields = ["password", "username"]', False),
        ('password_field = "user_password"; cache_key = "a1b2c3d4e5f6a7b8"', False),
        ("https://oauth2:TOKEN@host/repo", False),
        ('token = os.environ["HF_TOKEN"]', False),
        ("api_key: ${oc.env:WANDB_API_KEY}", False),
        ('pad_token = "<|endoftext|>"; sort_key = "sequence_length"', False),
        ("key = Conv2dBlock3D", False),
        ("password = args.password", False),
        ("postgres://user:password@host/db", False),
        ("task-specific-fine-tuning-Llama3-8B-instruct-v2", False),
    ],
)
def test_which_texts_have_a_credential_typed_into_them(text, is_credential):
    assert has_typed_credential(text.encode()) == is_credential
