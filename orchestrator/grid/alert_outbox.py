"""Sending each alert once, from whichever of a grid's processes notices it.

An outbox is a folder with a record for each event, and for each recipient a numbered record for
each message. Whoever claims the next number sends all the events that the recipient lacks.
"""

import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..project.notify import END
from ..util import records

POLL_SECONDS = 0.2
QUIET_SECONDS = 3.0
MAX_GATHER_SECONDS = 10.0
"""A failure waits for others until none has come for `QUIET_SECONDS`, and at most this long."""
REPEAT_SECONDS = 600
"""For so long a known cause of failure is no news, and a dead endpoint is left alone."""
SENDING_SECONDS = 60
"""After this, the sender of an unfinished message is taken to have been killed."""


@dataclass
class Event:
    """Something to tell: a failure, or the end of the grid."""

    key: str
    kind: str
    """One of `notify.EVENTS`."""
    heading: str
    """The cause of a failure, or the grid's counts of states."""
    detail: str
    """The XP that has failed, or the grid's best result."""

    @property
    def cause(self) -> str:
        """Its heading without numbers, in which failures of one cause often differ."""
        return re.sub(r"\d+", "", self.heading)


@dataclass
class _Message:
    state: Literal["sending", "sent", "undelivered"]
    keys: list[str] = field(default_factory=list)
    host: str = field(default_factory=lambda: socket.gethostname())
    time: float = field(default_factory=time.time)

    def is_recent(self, state: str, seconds: float) -> bool:
        return self.state == state and time.time() - self.time < seconds


@dataclass
class Outbox:
    """The alerts of one run of a grid."""

    folder: Path
    _events: dict[str, Event] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        """Store an event, unless one with its key is there."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # The grid may be a private one.
        (self.folder / "events").mkdir(exist_ok=True)
        records.create(self.folder / "events" / event.key, event)

    def keys(self) -> list[str]:
        """Return the keys of the stored events."""
        return sorted(records.names_in(self.folder / "events"))

    def deliver(self, recipient: str, send: Callable[[list[Event]], bool]) -> bool:
        """Send a recipient what is due, unless another process is doing so.

        Args:
            recipient: A name for it, which is stored.
            send: Sends events as one message, and returns whether that arrived.

        Returns:
            False if a message of this call, or the end, could not be delivered.
        """
        log, has_arrived = self.folder / recipient, True
        while True:
            numbers = sorted(map(int, records.names_in(log)))
            read = [records.read(log / str(number), _Message) for number in numbers]
            messages = [message for message in read if message]
            if messages and messages[-1].is_recent("sending", SENDING_SECONDS):
                if END not in self.keys():
                    return has_arrived  # That sender looks again when it is done, as this one does.
                time.sleep(POLL_SECONDS)  # After the end nobody would come, were it killed.
                continue
            if not self._is_due(messages):
                has_lost_end = any(event.kind == END for event in self._unsent(messages))
                return has_arrived and not has_lost_end
            log.mkdir(exist_ok=True)
            path = log / str(len(numbers))
            if records.create(path, _Message("sending")):
                self._gather()
                events = self._unsent(messages)
                has_arrived = send(events)
                keys = [event.key for event in events]
                records.write(path, _Message("sent" if has_arrived else "undelivered", keys))

    def _event(self, key: str) -> Event | None:
        if key not in self._events and (event := records.read(self.folder / "events" / key, Event)):
            self._events[key] = event
        return self._events.get(key)

    def _unsent(self, messages: list[_Message]) -> list[Event]:
        sent = {key for message in messages if message.state == "sent" for key in message.keys}
        events = [self._event(key) for key in self.keys() if key not in sent]
        return [event for event in events if event]

    def _is_due(self, messages: list[_Message]) -> bool:
        """Whether to send a message now."""
        unsent = self._unsent(messages)
        # Another host may still get through, as a login node does where the others can't.
        undelivered = [
            message
            for message in messages
            if message.is_recent("undelivered", REPEAT_SECONDS)
            and message.host == socket.gethostname()
        ]
        if any(event.kind == END for event in unsent):
            return not any(END in message.keys for message in undelivered)
        recent = [message for message in messages if message.is_recent("sent", REPEAT_SECONDS)]
        told = [self._event(key) for message in recent for key in message.keys]
        known_causes = {event.cause for event in told if event}
        return not undelivered and any(event.cause not in known_causes for event in unsent)

    def _gather(self) -> None:
        """Wait for the rest of a burst of failures. Nothing follows the grid's end."""
        started = last_change = time.monotonic()
        keys = self.keys()
        while END not in keys:
            now = time.monotonic()
            if now - last_change >= QUIET_SECONDS or now - started >= MAX_GATHER_SECONDS:
                return
            time.sleep(POLL_SECONDS)
            before, keys = keys, self.keys()
            if keys != before:
                last_change = time.monotonic()
