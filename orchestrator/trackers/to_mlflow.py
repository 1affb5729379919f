"""MLflow: a run for each XP, found again by a tag, since MLflow chooses its ids itself.

MLflow can't drop a point, so each metric goes on after the last step that the run has.
"""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from ..errors import OrchError
from ..experiment.state import State
from ..util.extras import need
from .base import Place, Tracker, TrackerRun, accepted_name, keep_private, without_passwords
from .source import MEDIA, Point, RunInfo, Track

MAX_KEY, MAX_PARAM, MAX_TAG = 250, 6000, 5000
ID_TAG = "orch.id"
_ARTIFACTS = "mlartifacts"
_REMOVABLE_TAGS = ("orch.tag.", "orch.param.", "orch.grid")
"""Those that are deleted there when the XP no longer has them."""
_STATUSES = {
    State.RUNNING: "RUNNING",
    State.COMPLETED: "FINISHED",
    State.PRUNED: "KILLED",
    State.FAILED: "FAILED",
    State.CANCELLED: "KILLED",
}


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    """Return a name that MLflow takes as a key, which is also a relative path there."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    cleaned = "/".join(re.sub(r"^(\.\.|\.?$)", "_", part) for part in parts)
    return accepted_name(name, MAX_KEY, cleaned)


def _value(value: Any, most: int) -> str:
    text = str(value).replace("\0", "\\0")  # PostgreSQL refuses it.
    return text if len(text) <= most else accepted_name(text, most)


def _milliseconds(seconds: float) -> int:
    return max(0, int(seconds * 1000))


class _MlflowRun(TrackerRun):
    overwrites_media = True

    def __init__(self, client: MlflowClient, run: Any, is_empty: bool) -> None:
        self.is_empty, self.place = is_empty, {"run": run.info.run_id}
        self._client, self._id = client, run.info.run_id
        self._params, self._tags = dict(run.data.params), dict(run.data.tags)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def _log(self, **entities: list[Any]) -> None:
        """Send metrics, params or tags. The client splits them into batches that a server takes."""
        self._client.log_batch(self._id, **entities, synchronous=True)

    def reached(self, track: Track, noted: float) -> float:
        return noted if track.kind == MEDIA else self._last_steps.get(_key(track.name), -math.inf)

    def describe(self, info: RunInfo) -> None:
        params = {_key(key): _value(value, MAX_PARAM) for key, value in info.settings.items()}
        # A param can't change there. An attempt's own keys can, such as the device: they get tags.
        changed = [key for key, value in params.items() if self._params.get(key, value) != value]
        wanted = {
            "orch.sig": info.sig,
            "orch.folder": info.folder,
            "orch.grid": info.grid,
            "mlflow.note.content": "\n\n".join(info.notes),
            **{_key(f"orch.tag.{tag}"): "true" for tag in info.tags},
            **{_key(f"orch.param.{key}"): params[key] for key in changed},
        }
        tags = {key: _value(value, MAX_TAG) for key, value in wanted.items() if value}
        self._log(
            params=[Param(key, value) for key, value in params.items() if key not in self._params],
            tags=[RunTag(key, text) for key, text in tags.items() if self._tags.get(key) != text],
        )
        for key in self._tags.keys() - tags.keys():
            if key.startswith(_REMOVABLE_TAGS):
                self._client.delete_tag(self._id, key)
        self._params, self._tags = params | self._params, tags
        self._client.log_text(self._id, info.config_text, "config.yaml")

    def write(self, points: Sequence[Point]) -> None:
        if points[0].track.kind == MEDIA:
            self._write_media(points)
            return
        metrics = [
            Metric(_key(point.track.name), point.value, _milliseconds(point.time), point.position)
            for point in points
        ]
        self._log(metrics=metrics)
        self._last_steps |= {metric.key: metric.step for metric in metrics}

    def _write_media(self, points: Sequence[Point]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for point in points:
                file = point.value.path
                copy = Path(
                    folder, _key(point.track.name), f"step-{point.position:08}{file.suffix}"
                )
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            self._client.log_artifacts(self._id, folder, "media")

    def set_state(self, info: RunInfo) -> None:
        self._log(tags=[RunTag("orch.state", _value(info.state_text, MAX_TAG))])
        status = _STATUSES.get(info.state, "SCHEDULED")
        if info.is_over:
            self._client.set_terminated(self._id, status, info.ended and _milliseconds(info.ended))
        else:
            self._client.update_run(self._id, status)

    def close(self) -> None:
        """Everything was sent as it came."""


def _make_database(path: Path) -> None:
    """Make an empty database beside its place, and link it there.

    MLflow's migrations leave a broken file if they are killed, or if two jobs start them at once.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        MlflowClient(f"sqlite:///{folder}/draft.db").search_experiments(max_results=1)
        draft = Path(folder, "draft.db").rename(f"{folder}.db")  # BeeGFS links within a folder.
        try:
            with suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink()


class MlflowTracker(Tracker):
    """An experiment at MLFLOW_TRACKING_URI, or else in a SQLite file in the XP folder."""

    def __init__(self, default: Path, project: str) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{default}/mlflow.db"
        self._database: Path | None = None
        if uri.startswith("sqlite:///") and "?" not in uri:
            for module in ("sqlalchemy", "alembic"):
                need(module, "mlflow", "MLflow on SQLite")
            self._database = Path(uri.removeprefix("sqlite:///")).resolve()
            uri = f"sqlite:///{self._database}"
            if not self._database.exists():
                _make_database(self._database)
        self._client = MlflowClient(uri)
        experiment = self._find_experiment(project)
        if experiment.lifecycle_stage != "active":
            raise OrchError(
                f"The MLflow experiment {experiment.name!r} was deleted. "
                "Restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        self._experiment_id = experiment.experiment_id
        uri = without_passwords(uri)
        self.destination = f"{uri}, experiment {experiment.name}"
        self.key = f"mlflow {uri} {experiment.experiment_id} {experiment.creation_time}"

    def _find_experiment(self, project: str) -> Any:
        """Return the experiment that the environment names, or the project's. It is made if new."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return self._client.get_experiment(given_id)
        name = name or project or "orch"
        if experiment := self._client.get_experiment_by_name(name):
            return experiment
        artifacts = self._database.with_name(_ARTIFACTS).as_uri() if self._database else None
        try:
            return self._client.get_experiment(self._client.create_experiment(name, artifacts))
        except MlflowException:
            if experiment := self._client.get_experiment_by_name(name):  # Another job made it.
                return experiment
            raise

    def _find_run(self, info: RunInfo, place: Place) -> Any:
        if "run" in place:
            try:
                run = self._client.get_run(place["run"])
                if run.info.lifecycle_stage == "active":
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        condition = f"tags.`{ID_TAG}` = '{info.run_id}'"
        runs = self._client.search_runs([self._experiment_id], condition, max_results=1)
        return runs[0] if runs else None

    def open(self, info: RunInfo, place: Place) -> TrackerRun:
        if self._database:  # One file has all the runs, so it is as private as the most private.
            artifacts = self._database.with_name(_ARTIFACTS)
            artifacts.mkdir(exist_ok=True)
            keep_private(info, self._database)
            keep_private(info, artifacts)
        if run := self._find_run(info, place):
            return _MlflowRun(self._client, run, is_empty=False)
        started, name = _milliseconds(info.started), _value(info.title, MAX_KEY)
        run = self._client.create_run(self._experiment_id, started, {ID_TAG: info.run_id}, name)
        return _MlflowRun(self._client, run, is_empty=True)
