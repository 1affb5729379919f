"""Which environment variables are secrets.

A value is a secret if its form or its name says that it is a credential, or if it looks random
and either its name hints at one or it comes from `.env`.

A mistake either way does harm: a secret that is missed is stored, and an ordinary value that is
taken for one is rewritten wherever it occurs. So no name makes a secret of a path, a switch or a
value of under 6 characters.
"""

import functools
import os
import re

MIN_CREDENTIAL_CHARS = 6
MIN_RANDOM_CHARS = 12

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
"""Tokens that their issuers made recognisable. Each begins with fixed text, for a quick search."""
TOKEN = rf"(?<![A-Za-z0-9])(?:{'|'.join(TOKEN_FORMATS)})"
URL_PASSWORD = r"://[^/\s:@]*:([^/\s]+)@"

_CREDENTIAL_FORMS = (
    r"^(?!/)(?s:.*?)" + TOKEN,
    URL_PASSWORD,
    r"(?i)://[a-z0-9]{20,}@",  # A token in place of a URL's user
    r"(?i)://[^\s?]{0,2000}\?(\S{0,2000}&)?[\w-]{0,30}"  # A signed URL
    r"(token|key|signature|sig|secret|password)=[^&\s]{6}",
    r"(?i)(^|[\s;&])(password|pwd|AccountKey|SharedAccessKey|sig)=[^\s;&$]{6}",  # Connection string
    r"\bBearer( |%20)[\w.~+/-]{16}",  # A header
    r"(?is)^(?=.*=).*\bbearer( |%20)[\w.~+/-]{16}",  # The same in any case, among settings
    r"""(?is)^\{.*?["'][\w-]*(private_key|api_?key|secret|password|access_token)"""  # A key file
    r"""["']\s*:\s*["'][^"']{6}""",
)

# Patterns for a name in upper case.
_SAYS_CREDENTIAL = (
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|API_?KEY)(_|\d|$)"
    r"|(TOKEN|(^|_|ACCESS|PRIVATE|SECRET|AUTH)KEY|CREDENTIALS?|(^|_|SSH)(PASS|PWD|AUTH|JWT)|_PW)"
    r"_?\d*$"
)
_HINTS_AT_CREDENTIAL = (
    r"(TOKEN|KEY|CREDENTIALS?|WEBHOOK|COOKIE|(^|_)(PASS|PWD|AUTH|AUTHORIZATION|JWT|PAT))\d*(_|$)"
)
_HAS_OTHER_MEANING = (
    r"(^|_)(PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|THINK|MAX|MIN|NUM|N|TOTAL"
    r"|PER)_TOKEN$"
    r"|(^|_)(SORT|METRIC|TEXT|LABEL|INPUT|OUTPUT|TARGET|PROMPT|COLUMN|CACHE|DATA|DATASET|SPLIT"
    r"|IMAGE|MODEL|CONFIG|RUN|GROUP|OBJECT|S3|CKPT|CHECKPOINT)_KEY$"
    r"|(^|_)(FIRST|SECOND|LAST|FORWARD|BACKWARD|NUM)_PASS$"
    r"|_(HEADER|LENGTH|TIME|TIMEOUT|BACKEND|METHOD|REGION|ENV|VAR|FIELD|PROMPT)$"
)
_SAYS_ONLY_KEY = (
    r"(?!.*(API|ACCESS|AUTH_?KEY|PRIVATE|SECRET|MASTER|SIGN|CRYPT|PASS))(.*_)?(KEY|AUTH)(_?\d+)?"
)
_SAYS_ORDINARY = (
    r"(^|_)(DIR|FOLDER|PATH|FILE|SOCK|NAME|USER(NAME)?|MODE|TYPE|PUBLIC_KEY)$"
    r"|^(PWD|OLDPWD|GPG_KEY|STARSHIP_.*)$"
)
_SAYS_SETTING = (
    r"^(ORCH|SLURM|SBATCH)_|(^|_)(ROOT|HOME|CACHE|PARTITION|ACCOUNT|QOS|CONSTRAINT|CLUSTER|REGION"
    r"|ENTITY|PROJECT|GROUP|EXPERIMENT|MODEL|TOKENIZER|DATASET|REPO|REVISION|VERSION|LEVEL|DEVICES"
    r"|CONF|CONFIG|BACKEND|TAG|LABEL|RUN|COMMIT|BRANCH|SHA|CHECKPOINT)(_ID)?$"
)

_STAND_IN = (
    r"enabled|disabled|required|optional|default|always|offline"
    r"|ollama|lm-studio|not.needed|testing|your[_-].*"
)
"""A switch, or what manuals tell people to set where a server needs no key."""


@functools.lru_cache(maxsize=4096)
def is_credential(name: str, value: str) -> bool:
    """Whether an environment variable gives access to something, wherever it was set."""
    name = name.upper()
    if len(value) < MIN_CREDENTIAL_CHARS or name.startswith("BASH_FUNC_"):
        return False
    if any(re.search(form, value) for form in _CREDENTIAL_FORMS):
        return True
    is_named = re.search(_SAYS_CREDENTIAL, name)
    if not is_named and not re.search(_HINTS_AT_CREDENTIAL, name):
        return False
    if _is_ordinary(name, value) or _is_stand_in(name, value):
        return False
    if is_named and not has_other_meaning(name):
        return not re.fullmatch(r"<.*>|\[[A-Z]+\]", value)  # A tokenizer's, or a placeholder.
    return looks_random(value)


def is_random_secret(name: str, value: str) -> bool:
    """Whether a value of `.env`, where people keep their secrets, is one just by looking random."""
    name = name.upper()
    is_number = re.fullmatch(r"[\d\s.,:_eE+-]+", value)
    if len(value) < MIN_RANDOM_CHARS or is_number or re.search(_SAYS_SETTING, name):
        return False
    return not _is_ordinary(name, value) and looks_random(value)


def has_other_meaning(name: str) -> bool:
    """Whether a name with TOKEN or KEY usually holds something else, as PAD_TOKEN does."""
    return bool(re.search(_HAS_OTHER_MEANING, name.upper()))


def looks_random(value: str) -> bool:
    """Whether a text was generated, as tokens and passwords are, and is not made of words."""
    is_uuid = re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value)
    if is_uuid or any(map(_is_jumbled, re.findall(r"[A-Za-z0-9]{7,}", value))):
        return True
    strong_password = (r"^\S+$", "[a-z]", "[A-Z]", r"\d", "[!#$%&*^]")
    return all(re.search(trait, value) for trait in strong_password)


def without_url_passwords(text: str) -> str:
    """The text without the user and password of any URL that has a password."""
    return re.sub(URL_PASSWORD, "://", text)


def _is_jumbled(run: str) -> bool:
    """Whether a run of letters and digits switches between their kinds more than a name would."""
    switches = len(re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])", run))
    mixes_digits = bool(re.search(r"[A-Za-z]\d|\d[A-Za-z]", run))
    if len(run) >= 16:
        return mixes_digits or switches >= len(run) / 5
    has_both_cases = run not in (run.lower(), run.upper())
    return mixes_digits and switches >= 3 and (has_both_cases or len(run) >= 12)


def _is_ordinary(name: str, value: str) -> bool:
    """Whether the value is a path, or its name says that it is a path, a user or a mode."""
    if re.search(_SAYS_ORDINARY, name):
        return True
    if re.fullmatch(r"(~|\.\.?)/\S*|[\w./-]+\.(json|pem|key|txt|ya?ml)", value):
        return True
    if not value.startswith("/"):
        return False
    # A key in base64 can start with a slash too.
    return os.path.exists(value) or bool(re.fullmatch(r"(/[a-z0-9_.-]+){2,}/?", value))


def _is_stand_in(name: str, value: str) -> bool:
    """Whether the value is a mere word, as in DB_PASSWORD=password or MONITOR_KEY=val_loss."""
    if value.upper() in name or re.fullmatch(_STAND_IN, value.lower()):
        return True
    is_words = re.fullmatch(r"[a-z]{1,14}([_./][a-z]{1,14}){,3}", value)
    return bool(is_words and re.fullmatch(_SAYS_ONLY_KEY, name))
