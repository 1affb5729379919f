"""Weights & Biases: a run for each XP, under the XP's own id, and `ID-2` once that was deleted.

W&B's `_step` may never go back, so it only counts rows here, and the charts have `orch/step` or
`orch/epoch` for an axis. Online, a run is resumed after the last of each that its summary has.
Offline there is no resuming: each start makes a folder, and of several folders with one id, `wandb
sync` keeps only the history of the last. So an XP has one folder, which is written afresh.
"""

import html
import math
import os
import re
import shutil
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import wandb

from ..errors import OrchError
from ..experiment.media import Media
from ..experiment.state import State
from ..util.extras import need
from .base import Place, Tracker, TrackerRun, accepted_name, keep_private, without_passwords
from .source import EPOCH, MEDIA, STEP, Point, RunInfo, Track

MAX_TAG, MAX_NAME, MAX_KEY = 64, 128, 200
FINISH_SECONDS = 150
"""How long closing a run waits for its upload. The ledger's claim lasts a little longer."""
_AXES = {EPOCH: "orch/epoch", STEP: "orch/step", MEDIA: "orch/media_step"}
_EXIT_CODES = {State.COMPLETED: 0, State.PRUNED: 0, State.FAILED: 1, State.CANCELLED: 255}
"""W&B takes 255 for a run that was killed."""
_WAS_DELETED = re.compile("previously created and deleted|requires an existing run")
_Resume = Literal["must", "allow"] | None


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    """Return a key without the wildcard `*`, W&B's own leading `_`, or what breaks a path."""
    return accepted_name(name, MAX_KEY, re.sub(r'^[_/]|[*\\:"<>|?\x00-\x1f]|\.\.', "-", name))


def _config(value: Any) -> Any:
    """Return a config with keys that W&B takes, and no value that it would fetch as an artifact."""
    if isinstance(value, dict):
        return {_key(key).replace(".", "_"): _config(item) for key, item in value.items()}
    is_artifact = isinstance(value, str) and value.startswith("wandb-artifact://")
    return f" {value}" if is_artifact else value


def _media(media: Media) -> Any:
    if media.kind == "text":
        text = html.escape(media.path.read_text(encoding="utf-8", errors="replace"))
        return wandb.Html(f'<pre style="white-space: pre-wrap">{text}</pre>', data_is_not_path=True)
    if media.kind == "image":
        need("PIL", "wandb", "Sending images to W&B")
        return wandb.Image(str(media.path))
    return wandb.Audio(str(media.path))


class _WandbRun(TrackerRun):
    def __init__(
        self, tracker: "WandbTracker", info: RunInfo, number: int, resume: _Resume
    ) -> None:
        """`number` counts the XP's runs, of which all but the last were deleted."""
        self._tracker, self._info = tracker, info
        self._number, self._resume = number, resume
        self.can_rewind = tracker.is_offline
        self._start()

    def _start(self) -> None:
        info, tracker = self._info, self._tracker
        for folder in tracker.offline_folders(info.run_id):
            shutil.rmtree(folder)
        self._run = wandb.init(
            id=f"{info.run_id}-{self._number}" if self._number > 1 else info.run_id,
            name=info.title[:MAX_NAME],
            group=os.environ.get("WANDB_RUN_GROUP") or (info.grid and info.grid[:MAX_NAME]),
            project=tracker.project,
            dir=tracker.root,
            resume=self._resume,
            reinit="create_new",
            # This process doesn't train, so nothing of it or its machine belongs in the run.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                finish_timeout=0 if tracker.is_offline else FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        folder = Path(self._run.dir).parent
        keep_private(info, folder)
        self.is_empty = not self._run.resumed
        self.place = {"folder": str(folder), "number": self._number}
        summary = self._run.summary if self._run.resumed else {}
        self._resumed_after = {kind: summary.get(axis, -math.inf) for kind, axis in _AXES.items()}
        self._written_tracks: set[str] = set()
        self._state = State.UNKNOWN
        for axis in _AXES.values():
            self._run.define_metric(axis, hidden=True)

    def reached(self, track: Track, noted: float) -> float:
        # What an earlier process logged may never have been uploaded, so the server's word counts.
        return noted if track.key in self._written_tracks else self._resumed_after[track.kind]

    def rewind(self, position: int) -> float:
        self.close()
        self._start()
        return -math.inf

    def describe(self, info: RunInfo) -> None:
        self._info = info
        tags = [*self._tracker.tags, *(accepted_name(tag, MAX_TAG) for tag in info.tags)]
        self._run.tags = list(dict.fromkeys(tags))
        if info.notes:
            self._run.notes = "\n\n".join(info.notes)
        self._run.config.update(_config(info.config), allow_val_change=True)
        self._run.summary.update({"orch/sig": info.sig, "orch/folder": info.folder})

    def write(self, points: Sequence[Point]) -> None:
        kind = points[0].track.kind
        for track in dict.fromkeys(point.track for point in points):
            if track.key not in self._written_tracks:
                self._written_tracks.add(track.key)
                self._run.define_metric(_key(track.name), step_metric=_AXES[kind], step_sync=False)
        for position, group in groupby(points, attrgetter("position")):
            row: dict[str, Any] = {_AXES[kind]: position}
            for point in group:
                row[_key(point.track.name)] = _media(point.value) if kind == MEDIA else point.value
            runtime = max(0, point.time - self._info.started)
            self._run.log(row | {"_timestamp": point.time, "_runtime": runtime})

    def set_state(self, info: RunInfo) -> None:
        self._state = info.state
        self._run.summary["orch/state"] = info.state_text

    def close(self) -> None:
        if self._state not in _EXIT_CODES:
            self._run.mark_preempting()  # Closing ends a run there, and only this end isn't final.
        self._run.finish(exit_code=_EXIT_CODES.get(self._state, 1))


class WandbTracker(Tracker):
    """The project that W&B's own settings name, or else one named after orch's project."""

    def __init__(self, default: Path, project: str) -> None:
        settings = wandb.setup().settings
        if settings.mode == "disabled":
            raise OrchError(
                "WANDB_MODE is disabled, so W&B would keep nothing. Set it to offline or online."
            )
        self.is_offline = settings.mode in ("offline", "dryrun")
        if not (self.is_offline or wandb.run or wandb.login(prompt=False, verify=False)):
            raise OrchError(
                "W&B has no login here. Run `wandb login`, or set WANDB_API_KEY or "
                "WANDB_MODE=offline."
            )
        self.root = Path(os.environ.get("WANDB_DIR") or default).expanduser().resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self.project = settings.project or re.sub(r"[/\\#?%:]", "_", project)[:MAX_NAME] or "orch"
        self.tags = settings.run_tags or ()
        self._runs = self.root / (".wandb" if (self.root / ".wandb").is_dir() else "wandb")
        where = self._runs if self.is_offline else without_passwords(settings.base_url)
        full_name = f"{settings.entity}/{self.project}" if settings.entity else self.project
        self.destination = f"{where}, project {full_name}"
        self.key = f"wandb {self.destination}"

    def offline_folders(self, run_id: str) -> list[Path]:
        """Return a run's folders if offline. W&B adds a number to a name that is taken."""
        return list(self._runs.glob(f"offline-run-*-{run_id}*")) if self.is_offline else []

    def still_has(self, place: Place) -> bool:
        return not self.is_offline or os.path.isdir(place.get("folder", ""))

    def reset(self) -> None:
        wandb.teardown()

    def open(self, info: RunInfo, place: Place) -> TrackerRun:
        if self.is_offline:
            return _WandbRun(self, info, 1, None)
        number = place.get("number", 1)
        # Of a run that must exist, W&B says at once that it doesn't, not at WANDB_INIT_TIMEOUT.
        resume: _Resume = "must" if place else "allow"
        while True:
            try:
                return _WandbRun(self, info, number, resume)
            except wandb.Error as error:
                if not _WAS_DELETED.search(str(error)):
                    raise
            number, resume = number + 1, "allow"  # W&B never takes a deleted run's id again.
