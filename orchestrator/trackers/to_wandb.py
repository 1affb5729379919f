"""Weights & Biases: a run for each XP, under the XP's own id, and `ID-2` once that was deleted.

W&B's `_step` may never go back, so it only counts rows here, and the charts have `orch/step` or `orch/epoch` for an
axis. Online, a run is resumed after the last of each that its summary has. Offline there is no resuming: each start
makes a folder, and of several folders with one id, `wandb sync` keeps only the history of the last. So an XP has one
folder, which is written afresh from its first step.
"""

import html
import math
import os
import re
import shutil
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import wandb

from ..errors import OrchError
from ..experiment.media import Media
from ..experiment.state import State
from ..util.extras import need
from .base import Place, Run, Tracker, fitted, keep_private, without_passwords
from .source import EPOCH, MEDIA, STEP, About, Point, Track

MAX_TAG, MAX_NAME = 64, 128
FINISH_SECONDS = 150
"""How long closing a run waits for its upload. The ledger's claim lasts a little longer."""
_AXES = {EPOCH: "orch/epoch", STEP: "orch/step", MEDIA: "orch/media_step"}
_EXIT_CODES = {
    State.COMPLETED: 0,
    State.FAILED: 1,
    State.CANCELLED: 255,
}  # W&B takes 255 for a run that was killed.
_WAS_DELETED = re.compile("previously created and deleted|requires an existing run")
_Resume = Literal["must", "allow"] | None


def _key(name: str) -> str:
    """`*` is a pattern there, a leading `_` is W&B's own, and the key of a media file becomes its path."""
    return fitted(name, re.sub(r'^[_/]|[*\\:"<>|?\x00-\x1f]|\.\.', "-", name), 200)


def _config(value: Any) -> Any:
    """W&B would take some values for artifacts, and fetch them."""
    if isinstance(value, dict):
        return {_key(key).replace(".", "_"): _config(item) for key, item in value.items()}
    return (
        f" {value}" if isinstance(value, str) and value.startswith("wandb-artifact://") else value
    )


def _media(media: Media) -> Any:
    if media.kind == "text":
        text = html.escape(media.path.read_text(encoding="utf-8", errors="replace"))
        return wandb.Html(f'<pre style="white-space: pre-wrap">{text}</pre>', data_is_not_path=True)
    if media.kind == "image":
        need("PIL", "wandb", "Sending images to W&B")
    return (wandb.Image if media.kind == "image" else wandb.Audio)(str(media.path))


class _Run(Run):
    def __init__(
        self, destination: "Destination", about: About, number: int, resume: _Resume
    ) -> None:
        """`number` counts the XP's runs, of which all but the last were deleted."""
        self._destination, self._about, self._number, self._resume = (
            destination,
            about,
            number,
            resume,
        )
        self.is_empty = self.can_rewind = destination.is_offline
        self._start()

    def _start(self) -> None:
        about, destination = self._about, self._destination
        for folder in destination.offline_folders(about.run_id):
            shutil.rmtree(folder)
        self._run = wandb.init(
            id=about.run_id + f"-{self._number}" * (self._number > 1),
            name=about.title[:MAX_NAME],
            group=os.environ.get("WANDB_RUN_GROUP") or (about.grid and about.grid[:MAX_NAME]),
            project=destination.project,
            dir=destination.root,
            resume=self._resume,
            reinit="create_new",
            # This process is not the one that trains, so nothing of it or its machine belongs in the run.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                finish_timeout=0 if destination.is_offline else FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        self.is_empty = not self._run.resumed
        keep_private(about, Path(self._run.dir).parent)
        self.place = {"folder": str(Path(self._run.dir).parent), "number": self._number}
        summary = self._run.summary if self._run.resumed else {}
        self._resumed_after = {kind: summary.get(axis, -math.inf) for kind, axis in _AXES.items()}
        self._written: set[str] = set()
        self._state = State.UNKNOWN
        for axis in _AXES.values():
            self._run.define_metric(axis, hidden=True)

    def reached(self, track: Track, noted: float) -> float:
        """What was logged before may never have been uploaded, so the server's word counts."""
        return noted if track.key in self._written else self._resumed_after[track.kind]

    def rewind(self, position: int) -> float:
        self.close()
        self._start()
        return -math.inf

    def describe(self, about: About) -> None:
        self._about = about
        tags = [*self._destination.tags, *(fitted(tag, tag, MAX_TAG) for tag in about.tags)]
        self._run.tags = list(dict.fromkeys(tags))
        if about.notes:
            self._run.notes = "\n\n".join(about.notes)
        self._run.config.update(_config(about.config), allow_val_change=True)
        self._run.summary.update({"orch/sig": about.sig, "orch/folder": about.folder})

    def write(self, points: Sequence[Point]) -> None:
        keys = {track: _key(track.name) for track in {point.track for point in points}}
        kind = points[0].track.kind
        for track, key in keys.items():
            if track.key not in self._written:
                self._written.add(track.key)
                self._run.define_metric(key, step_metric=_AXES[kind], step_sync=False)
        for position, same in groupby(points, attrgetter("position")):
            row = {_AXES[kind]: position}
            for point in same:
                row[keys[point.track]] = _media(point.value) if kind == MEDIA else point.value
            self._run.log(
                row
                | {"_timestamp": point.time, "_runtime": max(0, point.time - self._about.started)}
            )

    def set_state(self, about: About) -> None:
        self._state = about.state
        self._run.summary["orch/state"] = about.state_text

    def close(self) -> None:
        if self._state not in _EXIT_CODES:
            self._run.mark_preempting()  # A closed run has ended there, and this is the one ending that isn't final.
        self._run.finish(exit_code=_EXIT_CODES.get(self._state, 1))


class Destination(Tracker):
    def __init__(self, default: Path, project: str) -> None:
        settings = wandb.setup().settings
        if settings.mode == "disabled":
            raise OrchError(
                "WANDB_MODE is disabled, so W&B would keep nothing. Set it to offline or online."
            )
        self.is_offline = settings.mode in ("offline", "dryrun")
        if not (self.is_offline or wandb.run or wandb.login(prompt=False, verify=False)):
            raise OrchError(
                "W&B has no login here. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
            )
        self.root = Path(os.environ.get("WANDB_DIR") or default).expanduser().resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self.project = settings.project or re.sub(r"[/\\#?%:]", "_", project)[:MAX_NAME] or "orch"
        self.tags = settings.run_tags or ()
        self._runs = self.root / (".wandb" if (self.root / ".wandb").is_dir() else "wandb")
        where = self._runs if self.is_offline else without_passwords(settings.base_url)
        self.destination = (
            f"{where}, project {'/'.join(filter(None, [settings.entity, self.project]))}"
        )
        self.key = f"wandb {self.destination}"

    def offline_folders(self, run_id: str) -> list[Path]:
        """W&B adds a number to a name that is taken."""
        return list(self._runs.glob(f"offline-run-*-{run_id}*")) if self.is_offline else []

    def still_has(self, place: Place) -> bool:
        return not self.is_offline or os.path.isdir(place.get("folder", ""))

    def reset(self) -> None:
        wandb.teardown()

    def open(self, about: About, place: Place) -> Run:
        """W&B never takes a deleted run's id again, so the XP then gets the next."""
        if self.is_offline:
            return _Run(self, about, 1, None)
        number = place.get("number", 1)
        # Asked for a run that must exist, W&B says no at once. Otherwise it tries until WANDB_INIT_TIMEOUT.
        resume: _Resume = "must" if place else "allow"
        while True:
            try:
                return _Run(self, about, number, resume)
            except wandb.Error as error:
                if not _WAS_DELETED.search(str(error)):
                    raise
            number, resume = number + 1, "allow"
