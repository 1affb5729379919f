"""Where alerts go: [tool.orch.notify], and the user's own notify.toml."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError, did_you_mean
from ..secrets import declare_secrets
from .pyproject import read_toml, user_file

FAILURE, END = EVENTS = ("failure", "end")
MAX_URLS = 20
_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?(\w+)\}|^\$(\w+)$")


@dataclass
class Recipient:
    """One of apprise's URLs, and the events that it is told of."""

    where: str
    """Which entry of which file it is. Messages say this, and never the URL."""
    written: str = field(repr=False)
    events: list[str]

    @property
    def unset_variables(self) -> list[str]:
        names = [braced or bare for braced, bare in _VARIABLE.findall(self.written)]
        return [name for name in names if not os.environ.get(name)]

    @property
    def url(self) -> str:
        """The URL, with the values of the variables that it names."""
        return _VARIABLE.sub(lambda match: os.environ[match[1] or match[2]], self.written).strip()


def _texts(value: Any, where: str) -> list[str]:
    """Return a setting that is one text or a list of them. Its value is never shown."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise UsageError(f'{where} must be a list of texts, as in ["one", "another"].')
    return texts


def _recipients_in(table: Any, where: str) -> list[Recipient]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table, with the keys `urls` and `events`.")
    for key in table.keys() - {"urls", "events"}:
        hint = did_you_mean(key, ["urls", "events"]) or " The settings are urls and events."
        raise UsageError(f"{where} has {key!r}, which is not a setting.{hint}")
    urls = _texts(table.get("urls", []), f"`urls` in {where}")
    events = _texts(table.get("events", list(EVENTS)), f"`events` in {where}")
    for event in set(events) - set(EVENTS):
        raise UsageError(f"{where} has the event {event!r}. The events are 'failure' and 'end'.")
    if len(urls) > MAX_URLS:
        raise UsageError(f"{where} has {len(urls):,} URLs, and the limit is {MAX_URLS}.")
    return [
        Recipient(f"URL {number} of {where}", url, list(events))
        for number, url in enumerate(urls, 1)
    ]


def _of_project(root: Path) -> list[Recipient]:
    file = root / "pyproject.toml"
    match read_toml(file) if os.access(file, os.R_OK) else None:
        case {"tool": {"orch": {"notify": table}}}:
            return _recipients_in(table, f"[tool.orch.notify] in {file}")
    return []


def _of_user() -> list[Recipient]:
    file = user_file("notify.toml")
    return _recipients_in(read_toml(file), str(file)) if os.path.isfile(file) else []


def recipients(root: Path) -> list[Recipient]:
    """Return the recipients of a project's alerts: the project's own, and then the user's.

    Raises:
        UsageError: If a setting is wrong.
    """
    return [recipient for recipient in [*_of_project(root), *_of_user()] if recipient.events]


def hide_urls(root: Path) -> None:
    """Treat the recipients' URLs as secrets from here on. Call it once `.env` is loaded."""
    found = []
    with suppress(UsageError):  # A wrong setting is reported by the commands that send alerts.
        found += _of_project(root)
    with suppress(UsageError):
        found += _of_user()
    urls = [recipient.url for recipient in found if not recipient.unset_variables]
    declare_secrets("NOTIFY_URL", [url for url in urls if "://" in url])
