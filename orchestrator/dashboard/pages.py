"""The answers about one XP, a tab of its page at a time, and the comparison of two."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OrchError, UsageError
from ..experiment.config import leaves
from ..experiment.evaluations import PREFIX
from ..experiment.media import Media, list_media
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.project import Project
from ..reports.comparing.difference import diff
from ..reports.details import details
from ..reports.info import failure_text, in_order
from ..snapshot.provenance import RecordedCode
from ..states.lookup import observe_xps
from ..states.ran_with import telling_attempt
from ..states.status import Status
from ..text import printable, shorten
from ..util.extensions import PROGRAM_KINDS
from . import logs
from .defaults import current_defaults
from .files import check_records, file_inside, read_head
from .memo import Memo
from .parameters import Parameters
from .values import cell, even_sample

STATUS_SECONDS = 3.0
DIFFERENCE_SECONDS = 15.0
DEFAULTS_SECONDS = 120.0
MAX_ATTEMPTS = 100
MAX_NOTES = 50
MAX_KEYS = 2000
MAX_VALUE = 1000
MAX_MESSAGE = 4000
MAX_TEXT_BYTES = 200_000
MAX_MEDIA_KEYS = 60
MAX_MEDIA_EPOCHS = 200
MEDIA_TYPES = {
    ("image", ".png"): "image/png",
    ("audio", ".wav"): "audio/wav",
    ("text", ".txt"): "text/plain",
}
"""By an entry's kind and its file's suffix. A file's type never comes from its content."""

Record = dict[str, Any]


class MediaFile(NamedTuple):
    """An answer that is a file, and not JSON."""

    path: Path
    media_type: str


class Pages:
    """Answers the requests about one or two XPs."""

    def __init__(self, project: Project) -> None:
        self._project, self._store = project, project.store
        self._memo = Memo(STATUS_SECONDS, most=32)
        self._differences = Memo(DIFFERENCE_SECONDS, most=8)
        self._defaults = Memo(DEFAULTS_SECONDS, most=1)

    def _xp(self, parameters: Parameters, name: str = "sig") -> XP:
        xp = self._store.find(parameters.text(name))
        check_records(xp)
        return xp

    def _status(self, xp: XP) -> Status:
        return self._memo.get(("status", xp.sig), lambda: observe_xps(self._project, [xp])[0])

    def _recorded_diff(self, path: Path | str) -> Path:
        return file_inside(Path(path), self._store.folder / "provenance")

    def overview(self, parameters: Parameters) -> Record:
        """What `orch info --json` has, cut to a bounded size, with the metrics as rows."""
        xp = self._xp(parameters)
        status = self._status(xp)
        try:
            more = self._memo.get(("details", xp.sig), lambda: details(status, self._project))
        except OrchError as error:
            more = {"problems": [str(error)]}
        record, heartbeat = status.record(), status.heartbeat
        attempts = in_order(record["attempts"])[-MAX_ATTEMPTS:]
        for attempt in attempts:
            for key in ("message", "traceback"):
                attempt[key] = attempt[key] and attempt[key][-MAX_MESSAGE:]
        step_metrics = dict(more.get("step_metrics", {}))
        step = max(status.step, step_metrics.pop("step", 0))
        metrics = status.metrics | ({"step": step_metrics} if step_metrics else {})
        for name, evaluation in more.get("evaluations", {}).items():
            metrics[f"{PREFIX}{name}"] = evaluation["metrics"]
        notes, best = more.get("notes", []), heartbeat and heartbeat.best
        return {
            **record,
            **more,
            "name": cell(status.name, MAX_VALUE),
            "attempts": attempts,
            "stale": [cell(cause, MAX_VALUE) for cause in status.stale[:MAX_NOTES]],
            "notes": notes[-MAX_NOTES:],
            "earlier_notes": max(0, len(notes) - MAX_NOTES),
            "metrics": _pairs(leaves(metrics)),
            "step": step,
            "epochs": heartbeat and heartbeat.epochs,
            "total_steps": heartbeat and heartbeat.total_steps,
            "best": best and {key: cell(value) for key, value in best.items()},
            "failure": _failure(status),
        }

    def config(self, parameters: Parameters) -> Record:
        """The frozen config, and the keys outside the signature as the newest attempt had them."""
        xp = self._xp(parameters)
        frozen = _pairs(leaves(xp.frozen_config() or {}))
        signed, attempt = {key for key, _ in frozen}, xp.latest()
        whole = _pairs(leaves(attempt.config())) if attempt else []
        return {
            "frozen": frozen,
            "own": [(key, value) for key, value in whole if key not in signed],
            "changes": _pairs(xp.identity.delta),
        }

    def changes(self, parameters: Parameters) -> Record:
        """How the XP differs from the defaults, and its code from its commit."""
        status = self._status(self._xp(parameters))
        code = RecordedCode.of(telling_attempt(status))
        gaps = [f"{code.gap.capitalize()}."] if code.gap else []
        if code.omitted:
            omitted = cell(", ".join(map(str, code.omitted)), MAX_VALUE)
            gaps.append(f"The diff leaves out {omitted}.")
        return {
            "changes": _pairs(status.delta),
            "drift": [
                [cell(key), cell(change.get("old")), cell(change.get("new"))]
                for key, change in status.drift.items()
            ],
            "commit": code.commit,
            "patch": code.diff and read_head(self._recorded_diff(code.diff), MAX_TEXT_BYTES),
            "gaps": gaps,
        }

    def defaults(self, parameters: Parameters) -> Record:
        """Today's default of each key that the XP changed."""
        keys = [key.lstrip("+~") for key, _ in self._xp(parameters).identity.delta[:MAX_KEYS]]
        if PROGRAM_KINDS.keys() & keys:  # The project's defaults are not a program's.
            return {"known": False, "values": []}
        defaults = self._defaults.get(None, lambda: current_defaults(self._project))
        if defaults is None:
            return {"known": False, "values": []}
        return {"known": True, "values": [[key, defaults[key]] for key in keys if key in defaults]}

    def compare(self, parameters: Parameters) -> Record:
        """What `orch diff --json` has of the XPs `a` and `b`, as rows."""
        statuses = {side: self._status(self._xp(parameters, side)) for side in "ab"}
        for status in statuses.values():
            for attempt in status["attempts"]:
                if attempt["diff"]:
                    self._recorded_diff(attempt["diff"])  # `diff` would follow a link.
        a, b = statuses["a"].sig, statuses["b"].sig
        record = self._differences.get((a, b), lambda: diff(a, b, project=self._project).record())

        metrics = _side_by_side(record["metrics"])
        for side, status in statuses.items():  # Strict JSON has no NaN, and that is worth seeing.
            values = dict(_pairs(leaves(status.metrics)))
            for row in metrics:
                if side in row and row[side] is None:
                    row[side] = values.get(row["name"])
        whole_patch = record["code"]["patch"] or ""
        patch = printable(whole_patch[:MAX_TEXT_BYTES], keep="\n\t")
        if len(whole_patch) > MAX_TEXT_BYTES:
            patch += f"\n[Cut here. `orch diff {a} {b}` has the rest.]"
        return {
            "xps": [
                {"sig": status.sig, "name": cell(status.name) + status.marks, "state": status.state}
                for status in statuses.values()
            ],
            "config": _side_by_side(record["written"]),
            "packages": _side_by_side(record["packages"]),
            "metrics": metrics,
            "notes": record["notes"],
            "code": record["code"] | {"patch": patch},
        }

    def log(self, parameters: Parameters) -> Record:
        """A chunk of a log. Without a choice, that of the newest attempt's first rank."""
        xp = self._xp(parameters)
        attempts = {attempt.folder.name: attempt for attempt in xp.attempts()}
        if not attempts:
            return {"attempts": [], "ranks": [], **logs.EMPTY_CHUNK}
        names = list(attempts)
        name = parameters.text("attempt") or (xp.latest() or attempts[names[-1]]).folder.name
        if name not in attempts:
            raise UsageError(
                f"XP {xp.sig} has no attempt {shorten(name)!r}. Its newest is {names[-1]}."
            )
        ranks = logs.ranks_with_logs(attempts[name])
        rank = parameters.text("rank") or next(iter(ranks), "0")
        source = f"{name}/{rank}"
        is_same_file = parameters.text("source") in ("", source)
        chunk = logs.read_chunk(
            logs.log_path(attempts[name], rank),
            after=parameters.count("after") if is_same_file else None,
            before=parameters.count("before"),
        )
        return chunk | {
            "attempts": names[-MAX_ATTEMPTS:],
            "ranks": ranks,
            "attempt": name,
            "rank": rank,
            "source": source,
            "more": chunk["size"] - chunk["end"] > 32,  # Not just half a colour code.
        }

    def media(self, parameters: Parameters) -> Record:
        """The text, images and audio that the XP logged, by key."""
        xp, wanted = self._xp(parameters), parameters.text("find").lower()
        by_key = defaultdict(list)
        for media in list_media(xp.folder):
            if wanted in f"{media.stage}.{media.key}".lower():
                by_key[media.stage, media.key, media.kind].append(media)
        groups = [
            {
                "name": cell(f"{stage}.{key}" if stage else key),
                "kind": kind,
                "items": [_media_record(xp, item) for item in even_sample(items, MAX_MEDIA_EPOCHS)],
            }
            for (stage, key, kind), items in islice(by_key.items(), MAX_MEDIA_KEYS)
        ]
        return {"total": len(by_key), "groups": groups}

    def medium(self, parameters: Parameters) -> MediaFile | Record:
        """One of the files that the XP's index of media lists."""
        xp, name = self._xp(parameters), parameters.text("file")
        listed = (media for media in list_media(xp.folder) if _file_name(xp, media) == name)
        media = next(listed, None)
        if media is None or (media.kind, media.path.suffix) not in MEDIA_TYPES:
            raise UsageError(
                f"XP {xp.sig} has logged no text, image or audio as {shorten(name)!r}."
            )
        path = file_inside(media.path, xp.folder)
        if not path.exists():
            raise UsageError(f"{media.path} was logged, but is gone.")
        if media.kind == "text":
            return {"text": read_head(path, MAX_TEXT_BYTES)}
        return MediaFile(path, MEDIA_TYPES[media.kind, media.path.suffix])


def _pairs(items: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Return the first keys and values as cells."""
    return [(cell(key), cell(value, MAX_VALUE)) for key, value in islice(items, MAX_KEYS)]


def _side_by_side(changes: dict[str, Record]) -> list[Record]:
    """Return a row for each name, with the values "a" and "b" of the sides that have one."""
    return [
        {"name": cell(name), "at": change.get("at"), "unit": change.get("unit")}
        | {side: cell(change[side], MAX_VALUE) for side in "ab" if side in change}
        for name, change in islice(changes.items(), MAX_KEYS)
    ]


def _failure(status: Status) -> Record | None:
    """Return why the XP failed and what to do next, if it did."""
    if status.state != State.FAILED or status.attempt is None:
        return None
    message = status.exit_record and status.exit_record.message
    failure = {
        "why": message and message.partition("\n")[0][:MAX_MESSAGE],
        "rank": status.exit_record and status.exit_record.rank,
    }
    try:
        for rank in ("0", logs.JOB):  # Their last lines may be part of the text.
            logs.log_path(status.attempt, rank)
    except UsageError as error:
        return failure | {"cause": str(error), "next": ""}
    cause, _, advice = printable(failure_text(status), keep="\n\t").rpartition("\nNext: ")
    return failure | {"cause": cause[-MAX_TEXT_BYTES:], "next": advice}


def _file_name(xp: XP, media: Media) -> str:
    return str(media.path).removeprefix(f"{xp.folder}/")


def _media_record(xp: XP, media: Media) -> Record:
    file = _file_name(xp, media)
    return {"epoch": media.epoch, "step": media.step, "time": media.time, "file": file}
