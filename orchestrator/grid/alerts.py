"""What a user is told of a grid: each failure with its cause, and the end with the best result."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ..errors import OrchError, UsageError
from ..experiment.history import flatten, is_finite
from ..experiment.state import State
from ..experiment.store import Outlook
from ..project.notify import END, FAILURE, Recipient, recipients
from ..project.project import Project
from ..reports.goals import goal_of, mode_of
from ..reports.summary import failure_of, summarize
from ..scheduling.launches import Launch
from ..snapshot.fingerprints import digest
from ..states.outlook import with_unsigned
from ..states.status import Status
from ..states.waiting import is_retry_due
from ..text import count, masked, printable, say, shorten
from ..util.extras import need
from .alert_outbox import Event, Outbox
from .best import score_of

SEND_SECONDS = 20
"""For a service that answers slowly. Apprise gives up on a silent one after 4 seconds."""
MAX_CAUSES = 8
MAX_XPS_OF_A_CAUSE = 5


def are_on(project: Project) -> bool:
    """Whether the project or the user has asked for alerts."""
    try:
        return bool(_reachable(project))
    except UsageError:  # A file is being edited. That stops no watch, and sending tells of it.
        return True


def check_settings(project: Project) -> None:
    """Raise UsageError for a recipient that no alert could reach. Nothing is sent."""
    for recipient in recipients(project.root):
        if names := recipient.unset_variables:
            say(f"warning: {recipient.where} gets no alerts, since {names[0]} is not set.")
        else:
            _service(recipient)


def send_due(project: Project, launch: Launch, statuses: Sequence[Status], has_ended: bool) -> None:
    """Send the alerts that these statuses call for, unless they have been sent.

    Args:
        project: The launch's project.
        launch: The run that is reported on.
        statuses: Some of its XPs, after their retries. At its end, all of them, with their metrics.
        has_ended: Whether nothing more of it is going to run.

    Raises:
        OrchError: If a recipient couldn't be reached.
    """
    if not are_on(project):
        return
    outbox = _outbox(launch)
    known = set(outbox.keys())
    for status in statuses:
        has_failed = status.state is State.FAILED and (has_ended or not is_retry_due(status))
        if has_failed and (attempt := status.attempt):
            key = f"{status.sig}-{attempt.number}-{attempt.spec.token}"
            is_news = not status.exit_record or status.exit_record.time >= launch.created
            if is_news and key not in known:
                outbox.add(Event(key, FAILURE, _plain(failure_of(status)), _label(status)))
    if has_ended:
        membership = project.store.membership(launch.grid) if launch.grid else None
        outlook = membership.outlook if membership else Outlook()
        counts = summarize(with_unsigned(statuses, outlook))
        results = _winners(outlook, statuses) or _best_results(statuses)
        outbox.add(Event(END, END, counts, "\n".join(map(_plain, results))))
    send_stored(project, launch)


def send_stored(project: Project, launch: Launch) -> None:
    """Send the launch's alerts that are due, among them those that other hosts couldn't."""

    def deliver(recipient: Recipient) -> str | None:
        name = f"to-{digest(recipient.url)[:8]}"  # Its place in the list may change meanwhile.
        send = partial(_send, recipient, launch.name)
        return None if _outbox(launch).deliver(name, send) else recipient.where

    with ThreadPoolExecutor() as pool:  # One that is dead doesn't hold up the others.
        unreached = list(filter(None, pool.map(deliver, _reachable(project))))
    if unreached:
        raise OrchError(
            f"An alert didn't reach {' or '.join(unreached)}. "
            "Try it where jobs run: apprise --verbose --body test URL"
        )


def _reachable(project: Project) -> list[Recipient]:
    """Return the recipients whose URLs are known here, each URL once."""
    by_url: dict[str, Recipient] = {}
    for recipient in recipients(project.root):
        if not recipient.unset_variables:
            by_url.setdefault(recipient.url, recipient).events += recipient.events
    return list(by_url.values())


def _outbox(launch: Launch) -> Outbox:
    return Outbox(launch.folder / "alerts" / launch.run_id)


def _plain(text: str) -> str:
    return shorten(printable(masked(text)), 300)


def _label(status: Status) -> str:
    return _plain(f"{status.sig} {status.name}".strip())


def _winners(outlook: Outlook, statuses: Sequence[Status]) -> list[str]:
    """Say what the grid's own `best` and `search` have found."""
    labels = {status.sig: _label(status) for status in statuses}
    lines = []
    for decision in outlook.decisions[:MAX_CAUSES]:
        winner = decision["winner"]
        outcome = f", by {labels.get(winner, winner)}" if winner else ""
        lines.append(f"{decision['label']}: {decision['text']}{outcome}")
    return lines


def _goals(completed: Sequence[Status]) -> list[tuple[str, str, str]]:
    """Return the metric that XPs are judged by, its mode, and whether the best or last counts.

    If nothing tells whether lower or higher is better, there are both modes.
    """
    goals = Counter(filter(None, (goal_of(status.heartbeat) for status in completed)))
    if goals:
        return [(*goals.most_common(1)[0][0], "best")]
    metrics = {name: None for status in completed for name in flatten(status.metrics)}
    names = [name for name in metrics if name == "result" or mode_of(name)]
    if not names:
        return []
    name = min(names, key=lambda name: (name != "result", not name.startswith("val")))
    mode = mode_of(name)
    return [(name, mode, "last")] if mode else [(name, "min", "last"), (name, "max", "last")]


def _best_results(statuses: Sequence[Status]) -> list[str]:
    """Say which of the completed XPs is the best."""
    completed = [status for status in statuses if status.state is State.COMPLETED]
    lines = []
    for metric, mode, scope in _goals(completed):
        scores: list[Any] = [score_of(status, metric, mode, scope) for status in completed]
        finite = [score for score in scores if is_finite(score)]
        if finite:
            word, best = ("Lowest", min(finite)) if mode == "min" else ("Highest", max(finite))
            which = "" if scope == "best" else "final "
            winner = completed[scores.index(best)]
            lines.append(f"{word} {which}{metric}: {best:.4g}, by {_label(winner)}")
    return lines


def _failure_lines(failures: Sequence[Event]) -> list[str]:
    """List failures by their cause, the most frequent first."""
    by_cause = defaultdict(list)
    for event in failures:
        by_cause[event.cause].append(event)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    lines = []
    for group in groups[:MAX_CAUSES]:
        heading = None
        for event in group[:MAX_XPS_OF_A_CAUSE]:
            lines += [] if event.heading == heading else [event.heading]
            lines.append(f"  {event.detail}")
            heading = event.heading
        if more := len(group[MAX_XPS_OF_A_CAUSE:]):
            lines.append(f"  and {more:,} more like these")
    if more := sum(map(len, groups[MAX_CAUSES:])):
        lines.append(f"And {count(more, 'XP')} with other causes.")
    return lines


def _service(recipient: Recipient) -> Any:
    """Return apprise's sender for a recipient."""
    apprise = need("apprise", "notify", "Sending alerts")
    logging.getLogger("apprise").disabled = True  # It logs parts of URLs.
    service = apprise.Apprise()
    if not service.add([recipient.url]):
        raise UsageError(
            f"{recipient.where} is not one that apprise takes. It is a secret, so it isn't shown. "
            "`apprise --details` lists the forms, such as ntfys://TOPIC or, for any webhook, "
            "jsons://HOST/PATH."
        )
    return service


def _send(recipient: Recipient, grid: str, events: list[Event]) -> bool:
    """Send those events that the recipient wants as one message. Returns whether it arrived."""
    wanted = [event for event in events if event.kind in recipient.events]
    if not wanted:
        return True
    failures = [event for event in wanted if event.kind == FAILURE]
    title, lines = f"{grid}: {count(len(failures), 'XP')} failed", _failure_lines(failures)
    for end in (event for event in wanted if event.kind == END):
        title = f"{grid} has ended: {end.heading}"
        lines = [end.detail or "No XP has a result to compare.", *lines]
    kind = "failure" if failures else "info"
    result = _service(recipient).notify(
        "\n".join(lines), title, kind, body_format="text", timeout=SEND_SECONDS
    )
    return bool(result)
