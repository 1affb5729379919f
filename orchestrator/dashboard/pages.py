"""What the page of one XP shows, and the comparison of two."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import Attempt
from ..experiment.config import from_yaml, leaves
from ..experiment.evaluations import PREFIX
from ..experiment.media import list_media
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.project import Project
from ..reports.comparing.difference import diff
from ..reports.details import details
from ..reports.info import failure_text, in_order
from ..states.lookup import observe_xps
from ..states.ran_with import Code, telling_attempt
from ..states.status import Status
from ..text import printable, shorten
from .asking import Asked, cell, spread
from .defaults import current_defaults
from .files import JOB, check_records, head, inside, log_path, ranks_of, read_chunk
from .memo import Memo

STATUS_SECONDS = 3.0
DIFFERENCE_SECONDS = 15.0
DEFAULTS_SECONDS = 120.0
MAX_ATTEMPTS = 100
MAX_NOTES = 50
MAX_KEYS = 2000
MAX_VALUE = 1000
MAX_TEXT_BYTES = 200_000
MAX_MEDIA_KEYS = 60
MAX_MEDIA_EPOCHS = 200
MEDIA_TYPES = {
    ("image", ".png"): "image/png",
    ("audio", ".wav"): "audio/wav",
    ("text", ".txt"): "text/plain",
}


class File(NamedTuple):
    path: Path
    media_type: str


def _cells(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[cell(key), cell(value, MAX_VALUE)] for key, value in list(leaves(mapping))[:MAX_KEYS]]


def _failure(status: Status) -> dict[str, Any] | None:
    if status.state != State.FAILED or status.attempt is None:
        return None
    exit_record = status.exit_record
    about = {
        "why": exit_record
        and exit_record.message
        and exit_record.message.partition("\n")[0][:4000],
        "rank": exit_record and exit_record.rank,
    }
    try:
        for rank in ("0", JOB):  # Their last lines may be part of the text.
            log_path(status.attempt, rank)
    except UsageError as error:
        return about | {"cause": str(error), "next": ""}
    cause, _, step = printable(failure_text(status), keep="\n\t").rpartition("\nNext: ")
    return about | {"cause": cause[-MAX_TEXT_BYTES:], "next": step}


def _config_of(attempt: Attempt | None) -> dict[Any, Any]:
    if attempt is None:
        return {}
    try:
        if isinstance(config := from_yaml(attempt.spec.config), dict):
            return config
        why = "it is not a mapping"
    except (ValueError, yaml.YAMLError) as error:
        why = shorten(" ".join(str(error).split()), MAX_VALUE)
    raise RecordError(f"The config in {attempt.folder} can't be read: {why}")


def _sides(changes: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"name": cell(name), "at": change.get("at"), "unit": change.get("unit")}
        | {side: cell(change[side], MAX_VALUE) for side in "ab" if side in change}
        for name, change in list(changes.items())[:MAX_KEYS]
    ]


class Pages:
    def __init__(self, project: Project) -> None:
        self._project, self._store = project, project.store
        self._memo = Memo(STATUS_SECONDS, most=32)
        self._differences = Memo(DIFFERENCE_SECONDS, most=8)
        self._defaults = Memo(DEFAULTS_SECONDS, most=1)

    def _xp(self, sig: str) -> XP:
        check_records(xp := self._store.find(sig))
        return xp

    def _status(self, xp: XP) -> Status:
        return self._memo.get(("status", xp.sig), lambda: observe_xps(self._project, [xp])[0])

    def overview(self, asked: Asked) -> dict[str, Any]:
        xp = self._xp(asked.text("sig"))
        status = self._status(xp)
        record, heartbeat = status.record(), status.heartbeat
        attempts = in_order(record["attempts"])[-MAX_ATTEMPTS:]
        for attempt in attempts:
            attempt |= {
                key: attempt[key] and attempt[key][-4000:] for key in ("message", "traceback")
            }
        try:
            more = self._memo.get(("details", xp.sig), lambda: details(status, self._project))
        except OrchError as error:
            more = {"problems": [str(error)]}
        stepped = dict(more.get("step_metrics", {}))
        evaluated = {
            f"{PREFIX}{name}": done["metrics"] for name, done in more.get("evaluations", {}).items()
        }
        step = max(status.step, stepped.pop("step", 0))
        return {
            **record,
            **more,
            "name": cell(status.name, MAX_VALUE),
            "attempts": attempts,
            "stale": [cell(cause, MAX_VALUE) for cause in status.stale[:MAX_NOTES]],
            "notes": more.get("notes", [])[-MAX_NOTES:],
            "earlier_notes": max(0, len(more.get("notes", [])) - MAX_NOTES),
            "metrics": _cells(status.metrics | ({"step": stepped} if stepped else {}))
            + _cells(evaluated),
            "step": step,
            "epochs": heartbeat and heartbeat.epochs,
            "total_steps": heartbeat and heartbeat.total_steps,
            "best": heartbeat
            and heartbeat.best
            and {key: cell(value) for key, value in heartbeat.best.items()},
            "failure": _failure(status),
        }

    def config(self, asked: Asked) -> dict[str, Any]:
        """The frozen config, then the keys outside the signature as the newest attempt had them."""
        xp = self._xp(asked.text("sig"))
        frozen = dict(_cells(xp.frozen_config() or {}))
        own = {key: value for key, value in _cells(_config_of(xp.latest())) if key not in frozen}
        changes = [
            [cell(key), cell(value, MAX_VALUE)] for key, value in xp.identity.delta[:MAX_KEYS]
        ]
        return {"frozen": list(frozen.items()), "own": list(own.items()), "changes": changes}

    def changes(self, asked: Asked) -> dict[str, Any]:
        """How the XP differs from the defaults, and its code from its commit."""
        status = self._status(self._xp(asked.text("sig")))
        code = Code.of(telling_attempt(status))
        patch = code.diff and head(
            inside(code.diff, self._store.folder / "provenance"), MAX_TEXT_BYTES
        )
        gaps = [f"{code.gap.capitalize()}."] if code.gap else []
        if code.omitted:
            gaps.append(
                f"The diff leaves out {cell(', '.join(map(str, code.omitted)), MAX_VALUE)}."
            )
        return {
            "changes": [
                [cell(key), cell(value, MAX_VALUE)] for key, value in status.delta[:MAX_KEYS]
            ],
            "drift": [
                [cell(key), cell(one.get("old")), cell(one.get("new"))]
                for key, one in status.drift.items()
            ],
            "commit": code.commit,
            "patch": patch,
            "gaps": gaps,
        }

    def defaults(self, asked: Asked) -> dict[str, Any]:
        """Today's default of each key that the XP changed."""
        keys = [
            key.lstrip("+~") for key, _ in self._xp(asked.text("sig")).identity.delta[:MAX_KEYS]
        ]
        found = self._defaults.get(None, lambda: current_defaults(self._project))
        return {
            "known": found is not None,
            "values": [[key, found[key]] for key in keys if found and key in found],
        }

    def compare(self, asked: Asked) -> dict[str, Any]:
        xps = [self._xp(asked.text(side)) for side in "ab"]
        for xp in xps:
            for path in filter(None, (attempt["diff"] for attempt in self._status(xp)["attempts"])):
                inside(Path(path), self._store.folder / "provenance")
        a, b = (xp.sig for xp in xps)
        record = self._differences.get((a, b), lambda: diff(a, b, project=self._project).record())
        statuses = [self._status(xp) for xp in xps]
        metrics = _sides(record["metrics"])
        for side, status in zip(
            "ab", statuses, strict=True
        ):  # Strict JSON has no NaN, and that is worth seeing.
            values = dict(_cells(status.metrics))
            for row in metrics:
                if side in row and row[side] is None:
                    row[side] = values.get(row["name"])
        patch = record["code"]["patch"] or ""
        cut = (
            f"\n[Cut here. `orch diff {a} {b}` has the rest.]"
            if len(patch) > MAX_TEXT_BYTES
            else ""
        )
        return {
            "xps": [
                {"sig": one.sig, "name": cell(one.name) + one.marks, "state": one.state}
                for one in statuses
            ],
            "config": _sides(record["written"]),
            "packages": _sides(record["packages"]),
            "metrics": metrics,
            "notes": record["notes"],
            "code": record["code"]
            | {"patch": printable(patch[:MAX_TEXT_BYTES], keep="\n\t") + cut},
        }

    def log(self, asked: Asked) -> dict[str, Any]:
        """Without a choice, of the newest attempt and its first rank."""
        xp = self._xp(asked.text("sig"))
        attempts: dict[str, Attempt] = {one.folder.name: one for one in xp.attempts()}
        if not attempts:
            return {"attempts": [], "ranks": [], "start": 0, "end": 0, "size": 0, "text": ""}
        name = asked.text("attempt") or (xp.latest() or list(attempts.values())[-1]).folder.name
        if name not in attempts:
            raise UsageError(
                f"XP {xp.sig} has no attempt {shorten(name)!r}. Its newest is {list(attempts)[-1]}."
            )
        ranks = ranks_of(attempts[name])
        rank = asked.text("rank") or next(iter(ranks), "0")
        source = f"{name}/{rank}"
        after = (
            asked.whole("after") if asked.text("source") in ("", source) else None
        )  # An offset is of one file.
        chunk = read_chunk(log_path(attempts[name], rank), after, asked.whole("before"))
        choices = {
            "attempts": list(attempts)[-MAX_ATTEMPTS:],
            "ranks": ranks,
            "attempt": name,
            "rank": rank,
        }
        return chunk | choices | {"source": source, "more": chunk["size"] - chunk["end"] > 32}

    def media(self, asked: Asked) -> dict[str, Any]:
        xp = self._xp(asked.text("sig"))
        groups = defaultdict(list)
        for one in list_media(xp.folder):
            groups[one.stage, one.key, one.kind].append(one)
        found = [
            group
            for group in groups
            if asked.text("find").lower() in f"{group[0]}.{group[1]}".lower()
        ]
        return {
            "total": len(found),
            "groups": [
                {
                    "name": cell(f"{stage}.{key}" if stage else key),
                    "kind": kind,
                    "items": [
                        {
                            "epoch": one.epoch,
                            "step": one.step,
                            "time": one.time,
                            "file": self._name(xp, one.path),
                        }
                        for one in spread(groups[stage, key, kind], MAX_MEDIA_EPOCHS)
                    ],
                }
                for stage, key, kind in found[:MAX_MEDIA_KEYS]
            ],
        }

    @staticmethod
    def _name(xp: XP, path: Path) -> str:
        return str(path).removeprefix(f"{xp.folder}/")

    def medium(self, asked: Asked) -> File | dict[str, Any]:
        """One of the files that the XP's index lists. Its type comes from a fixed list, never from its content."""
        xp, name = self._xp(asked.text("sig")), asked.text("file")
        one = next((one for one in list_media(xp.folder) if self._name(xp, one.path) == name), None)
        if one is None or (one.kind, one.path.suffix) not in MEDIA_TYPES:
            raise UsageError(
                f"XP {xp.sig} has logged no text, image or audio as {shorten(name)!r}."
            )
        if not (path := inside(one.path, xp.folder)).exists():
            raise UsageError(f"{one.path} was logged, but is gone.")
        if one.kind == "text":
            return {"text": head(path, MAX_TEXT_BYTES)}
        return File(path, MEDIA_TYPES[one.kind, one.path.suffix])
