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
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from ..errors import OrchError
from ..experiment.state import State
from ..util.extras import need
from .base import Place, Run, Tracker, fitted, keep_private, without_passwords
from .source import MEDIA, About, Point, Track

MAX_KEY, MAX_PARAM, MAX_TAG = 250, 6000, 5000
ID_TAG = "orch.id"
_ARTIFACTS = "mlartifacts"
_PASSING_TAGS = ("orch.tag.", "orch.param.", "orch.grid")
"""Those that are deleted there when the XP no longer has them."""
_STATUSES = {
    State.RUNNING: "RUNNING",
    State.COMPLETED: "FINISHED",
    State.FAILED: "FAILED",
    State.CANCELLED: "KILLED",
}


def _key(name: str) -> str:
    """A key is also a relative path there."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    return fitted(name, "/".join(re.sub(r"^(\.\.|\.?$)", "_", part) for part in parts), MAX_KEY)


def _value(value: Any, most: int) -> str:
    text = str(value).replace("\0", "\\0")  # PostgreSQL refuses it.
    return text if len(text) <= most else fitted(text, text, most)


def _milliseconds(seconds: float) -> int:
    return max(0, int(seconds * 1000))


class _Run(Run):
    overwrites_media = True

    def __init__(self, client: MlflowClient, run: Any, is_empty: bool) -> None:
        self._client, self._id, self.is_empty = client, run.info.run_id, is_empty
        self.place = {"run": self._id}
        self._params, self._tags = dict(run.data.params), dict(run.data.tags)
        self._reached = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def reached(self, track: Track, noted: float) -> float:
        return noted if track.kind == MEDIA else self._reached.get(_key(track.name), -math.inf)

    def _log(self, **entities: list[Any]) -> None:
        """The client splits a batch into the sizes that a server takes."""
        self._client.log_batch(self._id, **entities, synchronous=True)

    def describe(self, about: About) -> None:
        tags = {"orch.sig": about.sig, "orch.folder": about.folder, "orch.grid": about.grid}
        tags["mlflow.note.content"] = "\n\n".join(about.notes)
        tags |= {_key(f"orch.tag.{tag}"): "true" for tag in about.tags}
        params = {_key(key): _value(value, MAX_PARAM) for key, value in about.settings.items()}
        # A param can't change. An attempt's own keys can, such as the device.
        changed = [key for key, value in params.items() if self._params.get(key, value) != value]
        tags |= {_key(f"orch.param.{key}"): params[key] for key in changed}
        wanted = {key: _value(value, MAX_TAG) for key, value in tags.items() if value}
        self._log(
            params=[Param(key, value) for key, value in params.items() if key not in self._params],
            tags=[
                RunTag(key, value) for key, value in wanted.items() if self._tags.get(key) != value
            ],
        )
        for key in self._tags.keys() - wanted.keys():
            if key.startswith(_PASSING_TAGS):
                self._client.delete_tag(self._id, key)
        self._params, self._tags = params | self._params, wanted
        self._client.log_text(self._id, about.config_text, "config.yaml")

    def write(self, points: Sequence[Point]) -> None:
        keys = {track: _key(track.name) for track in {point.track for point in points}}
        if points[0].track.kind != MEDIA:
            metrics = [
                Metric(keys[p.track], p.value, _milliseconds(p.time), p.position) for p in points
            ]
            self._log(metrics=metrics)
            self._reached |= {metric.key: metric.step for metric in metrics}
            return
        with tempfile.TemporaryDirectory() as folder:
            for point in points:
                copy = Path(
                    folder, keys[point.track], f"step-{point.position:08}{point.value.path.suffix}"
                )
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(point.value.path, copy)
            self._client.log_artifacts(self._id, folder, "media")

    def set_state(self, about: About) -> None:
        self._log(tags=[RunTag("orch.state", _value(about.state_text, MAX_TAG))])
        status = _STATUSES.get(about.state, "SCHEDULED")
        if about.is_over:
            self._client.set_terminated(
                self._id, status, about.ended and _milliseconds(about.ended)
            )
        else:
            self._client.update_run(self._id, status)

    def close(self) -> None:
        """Everything was sent as it came."""


def _make_database(path: Path) -> None:
    """MLflow's migrations leave a broken file if they are killed, or if two jobs start them at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        MlflowClient(f"sqlite:///{folder}/draft.db").search_experiments(max_results=1)
        beside = Path(folder, "draft.db").rename(
            f"{folder}.db"
        )  # BeeGFS makes no hard link across folders.
        try:
            with suppress(FileExistsError):
                os.link(beside, path)
        finally:
            beside.unlink()


class Destination(Tracker):
    def __init__(self, default: Path, project: str) -> None:
        uri, artifacts = (
            os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{default}/mlflow.db",
            None,
        )
        self._database: Path | None = None
        if uri.startswith("sqlite:///") and "?" not in uri:
            for module in ("sqlalchemy", "alembic"):
                need(module, "mlflow", "MLflow on SQLite")
            path = self._database = Path(uri.removeprefix("sqlite:///")).resolve()
            uri, artifacts = f"sqlite:///{path}", path.with_name(_ARTIFACTS).as_uri()
            if not path.exists():
                _make_database(path)
        self._client = MlflowClient(uri)
        experiment = self._experiment(project, artifacts)
        if experiment.lifecycle_stage != "active":
            raise OrchError(
                f"The MLflow experiment {experiment.name!r} was deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        self._experiment_id, uri = experiment.experiment_id, without_passwords(uri)
        self.destination = f"{uri}, experiment {experiment.name}"
        self.key = f"mlflow {uri} {experiment.experiment_id} {experiment.creation_time}"

    def _experiment(self, project: str, artifacts: str | None) -> Any:
        name, given_id = (
            os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            os.environ.get("MLFLOW_EXPERIMENT_ID"),
        )
        if given_id and not name:
            return self._client.get_experiment(given_id)
        name = name or project or "orch"
        if found := self._client.get_experiment_by_name(name):
            return found
        try:
            return self._client.get_experiment(self._client.create_experiment(name, artifacts))
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # Another job has just made it.
                return found
            raise

    def _find(self, about: About, place: Place) -> Any:
        if "run" in place:
            try:
                if (run := self._client.get_run(place["run"])).info.lifecycle_stage == "active":
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        found = self._client.search_runs(
            [self._experiment_id], f"tags.`{ID_TAG}` = '{about.run_id}'", max_results=1
        )
        return found[0] if found else None

    def open(self, about: About, place: Place) -> Run:
        if (
            self._database
        ):  # One file has all the runs, so it is as private as the most private of them.
            self._database.with_name(_ARTIFACTS).mkdir(exist_ok=True)
            for path in (self._database, self._database.with_name(_ARTIFACTS)):
                keep_private(about, path)
        if run := self._find(about, place):
            return _Run(self._client, run, is_empty=False)
        started, name = _milliseconds(about.started), _value(about.title, MAX_KEY)
        run = self._client.create_run(self._experiment_id, started, {ID_TAG: about.run_id}, name)
        return _Run(self._client, run, is_empty=True)
