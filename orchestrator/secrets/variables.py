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
_IN_A_TEXT = (
    r"(?i)(^|[\s;&])(password|pwd|AccountKey|SharedAccessKey|sig)=[^\s;&$]{6}"  # A connection string.
    r"|\bBearer( |%20)[\w.~+/-]{16}"
)
_KEY_FILE = (
    r"""(?i)["'][\w-]*(private_key|api_?key|secret|password|access_token)["']\s*:\s*["'][^"']{6}"""
)

_SURELY_CREDENTIAL = (
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|API_?KEY)(_|\d|$)"
    r"|(TOKEN|(^|_|ACCESS|PRIVATE|SECRET|AUTH)KEY|CREDENTIALS?|(^|_|SSH)(PASS|PWD|AUTH|JWT)|_PW)_?\d*$"
)
_MAYBE_CREDENTIAL = (
    r"(TOKEN|KEY|CREDENTIALS?|WEBHOOK|COOKIE|(^|_)(PASS|PWD|AUTH|AUTHORIZATION|JWT|PAT))\d*(_|$)"
)
_OTHER_MEANING = (
    r"(^|_)(PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|THINK|MAX|MIN|NUM|N|TOTAL|PER)_TOKEN$"
    r"|(^|_)(SORT|METRIC|TEXT|LABEL|INPUT|OUTPUT|TARGET|PROMPT|COLUMN|CACHE|DATA|DATASET|SPLIT|IMAGE|MODEL|CONFIG"
    r"|RUN|GROUP|OBJECT|S3|CKPT|CHECKPOINT)_KEY$|(^|_)(FIRST|SECOND|LAST|FORWARD|BACKWARD|NUM)_PASS$"
    r"|_(HEADER|LENGTH|TIME|TIMEOUT|BACKEND|METHOD|REGION|ENV|VAR|FIELD|PROMPT)$"
)
_KEY_OF_A_MAPPING = (
    r"(?!.*(API|ACCESS|AUTH_?KEY|PRIVATE|SECRET|MASTER|SIGN|CRYPT|PASS))(.*_)?(KEY|AUTH)(_?\d+)?"
)
_WORDS = r"[a-z]{1,14}([_./][a-z]{1,14}){,3}"
"""With a name that says no more than KEY, a value such as `val_loss` is no credential."""
_NO_CREDENTIAL = r"(^|_)(DIR|FOLDER|PATH|FILE|SOCK|NAME|USER(NAME)?|MODE|TYPE|PUBLIC_KEY)$|^(PWD|OLDPWD|GPG_KEY|STARSHIP_.*)$"
_SETTING = (
    r"^(ORCH|SLURM|SBATCH)_|(^|_)(ROOT|HOME|CACHE|PARTITION|ACCOUNT|QOS|CONSTRAINT|CLUSTER|REGION|ENTITY|PROJECT|GROUP"
    r"|EXPERIMENT|MODEL|TOKENIZER|DATASET|REPO|REVISION|VERSION|LEVEL|DEVICES|CONF|CONFIG|BACKEND|TAG|LABEL|RUN|COMMIT"
    r"|BRANCH|SHA|CHECKPOINT)(_ID)?$"
)
_NO_VALUE = r"enabled|disabled|required|optional|default|always|offline|ollama|lm-studio|not.needed|testing|your[_-].*"
"""A switch, or what manuals tell people to set where a server needs no key."""
_NUMBER = r"[\d\s.,:_eE+-]+"


def looks_random(value: str) -> bool:
    """Whether a text was generated, as tokens and passwords are, and is not made of words and short numbers."""
    if re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value):
        return True
    for piece in re.findall(r"[A-Za-z0-9]{7,}", value):
        has_digits = re.search(r"[A-Za-z]\d|\d[A-Za-z]", piece)
        switches = len(re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])", piece))
        has_both_cases = piece not in (piece.lower(), piece.upper())
        if has_digits and (
            len(piece) >= 16 or (switches >= 3 and (has_both_cases or len(piece) >= 12))
        ):
            return True
        if len(piece) >= 16 and switches >= len(piece) / 5:
            return True
    return all(re.search(kind, value) for kind in (r"^\S+$", "[a-z]", "[A-Z]", r"\d", "[!#$%&*^]"))


def _is_path(value: str) -> bool:
    """A key in base64 can start with a slash too."""
    if re.fullmatch(r"(~|\.\.?)/\S*|[\w./-]+\.(json|pem|key|txt|ya?ml)", value):
        return True
    return value.startswith("/") and (
        os.path.exists(value) or bool(re.fullmatch(r"(/[a-z0-9_.-]+){2,}/?", value))
    )


def _shows_a_credential(value: str) -> bool:
    if "://" in value and (re.search(URL_PASSWORD, value) or re.search(_SIGNED_URL, value)):
        return True
    if ("=" in value or "Bearer" in value) and re.search(_IN_A_TEXT, value):
        return True
    if value.startswith("{") and re.search(_KEY_FILE, value):
        return True
    # Compiling the formats takes longer than all else here, and most environments have no value that could match.
    could_match = not value.startswith("/") and re.search(r"[\w-]{20}|PRIVATE KEY", value)
    return bool(could_match and re.search(rf"(?<![A-Za-z0-9])(?:{'|'.join(TOKEN_FORMATS)})", value))


def has_other_meaning(name: str) -> bool:
    """Whether a name has a word like TOKEN or KEY, and usually holds something else: PAD_TOKEN, CACHE_KEY."""
    return bool(re.search(_OTHER_MEANING, name.upper()))


@functools.lru_cache(maxsize=4096)
def is_credential(name: str, value: str) -> bool:
    """Whether an environment variable gives access to something, wherever it was set."""
    name = name.upper()
    if len(value) < MIN_CREDENTIAL_CHARS or name.startswith("BASH_FUNC_"):
        return False
    if _shows_a_credential(value):
        return True
    if not re.search(
        r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|WEBHOOK|COOKIE|.PWD|_PW|AUTH|JWT|PAT(_|$)", name
    ):
        return False
    if value.upper() in name or re.fullmatch(_NO_VALUE, value.lower()):  # DB_PASSWORD=password
        return False
    if re.search(_NO_CREDENTIAL, name) or _is_path(value):
        return False
    if re.fullmatch(_KEY_OF_A_MAPPING, name) and re.fullmatch(_WORDS, value):
        return False
    if re.search(_SURELY_CREDENTIAL, name) and not has_other_meaning(name):
        return not re.fullmatch(r"<.*>|\[[A-Z]+\]", value)  # A tokenizer's, or a placeholder.
    return bool(re.search(f"{_MAYBE_CREDENTIAL}|{_SURELY_CREDENTIAL}", name)) and looks_random(
        value
    )


def may_be_secret(name: str, value: str) -> bool:
    """Whether a value of `.env` is hidden though nothing says that it is a credential. People keep theirs there."""
    if len(value) < MIN_OTHER_CHARS or re.fullmatch(_NUMBER, value) or _is_path(value):
        return False
    if re.search(_NO_CREDENTIAL, name.upper()) or re.search(_SETTING, name.upper()):
        return False
    return looks_random(value)
