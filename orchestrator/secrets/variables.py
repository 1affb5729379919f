"""Which environment variables are credentials, by their names and values.

A mistake either way does harm: a credential that is missed is stored, and an ordinary value that is taken for one is
rewritten wherever it occurs. So a name that can mean both, such as TOKEN_BUDGET, leaves the decision to the value.
"""

import functools
import os
import re

MIN_CREDENTIAL_CHARS = 6
MIN_OTHER_CHARS = 12

TOKEN_FORMATS = (
    r"hf_[A-Za-z0-9]{24,}",  # Hugging Face
    r"sk-(?=[a-z-]{0,40}[A-Z0-9][\w-]{18})[\w-]{24,}",  # OpenAI, Anthropic
    r"gh[pousr]_[A-Za-z0-9]{24,}",  # GitHub
    r"github_pat_\w{24,}",
    r"glpat-[\w-]{20,}",  # GitLab
    r"wandb_v1_\w{24,}",
    r"xox[abprs]-\d[\w-]{16,}",  # Slack
    r"hooks\.slack\.com/services/[\w/]{24,}",
    r"A[KS]IA[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35}",  # Google
    r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",  # A JSON web token
    r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n)+[\w+/:-]{8,}",
)
"""Credentials that their issuers have made recognisable. Each begins with fixed text, which is quick to search for."""

URL_PASSWORD = r"://[^/\s:@]*:([^/\s]+)@"
_SIGNED_URL = r"(?i)://([a-z0-9]{20,}@|[^\s?]{0,2000}\?(\S{0,2000}&)?[\w-]{0,30}(token|key|signature|sig|secret|password)=[^&\s]{6})"
_KEY_FILE = r"""(?i)["'][\w-]*(private_key|api_?key|secret|password|access_token)["']\s*:\s*["'][^"']{6}"""

_SURELY_CREDENTIAL = (
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|API_?KEY)(_|\d|$)"
    r"|(TOKEN|(^|_|ACCESS|PRIVATE|SECRET|AUTH)KEY|CREDENTIALS?|(^|_)(PASS|PWD|AUTH|JWT))_?\d*$"
)
_MAYBE_CREDENTIAL = r"(TOKEN|KEY|CREDENTIALS?|WEBHOOK|COOKIE|(^|_)(PASS|PWD|AUTH|AUTHORIZATION|JWT|PAT))\d*(_|$)"
_OTHER_MEANING = (
    r"(^|_)(PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|MAX|MIN|NUM|PER)_TOKEN$"
    r"|(^|_)(SORT|METRIC|TEXT|LABEL|INPUT|OUTPUT|TARGET|PROMPT|COLUMN|CACHE|DATA|DATASET|SPLIT|IMAGE|MODEL|CONFIG"
    r"|RUN|GROUP|OBJECT|S3)_KEY$|(^|_)(FIRST|SECOND|LAST|FORWARD|BACKWARD)_PASS$"
)
_NO_CREDENTIAL = (
    r"(^|_)(DIR|FOLDER|PATH|FILE|SOCK|NAME|USER(NAME)?|MODE|TYPE|PUBLIC_KEY)$|^(PWD|OLDPWD|GPG_KEY|STARSHIP_.*)$"
)
_SETTING = (
    r"^(ORCH|SLURM|SBATCH)_|(^|_)(ROOT|HOME|CACHE|PARTITION|ACCOUNT|QOS|CONSTRAINT|CLUSTER|REGION|ENTITY|PROJECT|GROUP"
    r"|EXPERIMENT|MODEL|TOKENIZER|DATASET|REPO|REVISION|VERSION|LEVEL|DEVICES|CONF|CONFIG|BACKEND|TAG|LABEL|RUN|COMMIT"
    r"|BRANCH|SHA|CHECKPOINT)(_ID)?$"
)
_SWITCHES = ("enabled", "disabled", "required", "optional", "default", "always")
_NUMBER = r"[\d\s.,:_eE+-]+"


def looks_random(value: str) -> bool:
    """Whether a text was generated, as tokens and passwords are, and is not made of words and short numbers."""
    if re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value):
        return True
    for piece in re.findall(r"[A-Za-z0-9]{7,}", value):
        has_digits = re.search(r"[A-Za-z]\d|\d[A-Za-z]", piece)
        switches = len(re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])", piece))
        has_both_cases = piece not in (piece.lower(), piece.upper())
        if has_digits and (len(piece) >= 16 or (switches >= 3 and (has_both_cases or len(piece) >= 12))):
            return True
        if len(piece) >= 16 and switches >= len(piece) / 5:
            return True
    return all(re.search(kind, value) for kind in (r"^\S+$", "[a-z]", "[A-Z]", r"\d", "[!#$%&*^]"))


def _is_path(value: str) -> bool:
    """A key in base64 can start with a slash too."""
    if re.fullmatch(r"(~|\.\.?)/\S*|[\w./-]+\.(json|pem|key|txt|ya?ml)", value):
        return True
    return value.startswith("/") and (os.path.exists(value) or bool(re.fullmatch(r"(/[a-z0-9_.-]+){2,}/?", value)))


def _shows_a_credential(value: str) -> bool:
    if "://" in value and (re.search(URL_PASSWORD, value) or re.search(_SIGNED_URL, value)):
        return True
    if value.startswith("{") and re.search(_KEY_FILE, value):
        return True
    # Compiling the formats takes longer than all else here, and most environments have no value that could match.
    could_match = not value.startswith("/") and re.search(r"[\w-]{20}|PRIVATE KEY", value)
    return bool(could_match and re.search(rf"(?<![A-Za-z0-9])(?:{'|'.join(TOKEN_FORMATS)})", value))


@functools.lru_cache(maxsize=4096)
def is_credential(name: str, value: str) -> bool:
    """Whether an environment variable gives access to something, wherever it was set."""
    name = name.upper()
    if len(value) < MIN_CREDENTIAL_CHARS or name.startswith("BASH_FUNC_"):
        return False
    if _shows_a_credential(value):
        return True
    if not re.search(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|WEBHOOK|COOKIE|.PWD|AUTH|JWT|PAT(_|$)", name):
        return False
    if value.upper() in name or value.lower() in _SWITCHES:  # DB_PASSWORD=password
        return False
    if re.search(_NO_CREDENTIAL, name) or _is_path(value):
        return False
    if re.search(_SURELY_CREDENTIAL, name) and not re.search(_OTHER_MEANING, name):
        return not re.fullmatch(r"<.*>|\[[A-Z]+\]", value)  # A tokenizer's, or a placeholder.
    return bool(re.search(_MAYBE_CREDENTIAL, name)) and looks_random(value)


def may_be_secret(name: str, value: str) -> bool:
    """Whether a value of `.env` is hidden though nothing says that it is a credential. People keep theirs there."""
    if len(value) < MIN_OTHER_CHARS or re.fullmatch(_NUMBER, value) or _is_path(value):
        return False
    if re.search(_NO_CREDENTIAL, name.upper()) or re.search(_SETTING, name.upper()):
        return False
    return looks_random(value)
