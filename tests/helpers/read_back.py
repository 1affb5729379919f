"""What each tracker has, read with its own library. Each function gives runs by their orch id."""

import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote


@dataclass
class Seen:
    curves: dict = field(default_factory=lambda: defaultdict(list))
    """Each metric's positions and values. A point that was sent twice is here twice."""
    media: dict = field(default_factory=lambda: defaultdict(list))
    config: dict = field(default_factory=dict)
    about: str = ""
    """The name, group, tags and notes."""
    state: str = ""
    ending: object = None
    """In the tracker's own terms."""


def _once(runs, run_id):
    assert run_id not in runs, f"{run_id} has two runs"
    runs[run_id] = Seen()
    return runs[run_id]


def tensorboard_runs(logdir):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata
    from tensorboard.util.tensor_util import make_ndarray

    runs = {}
    for folder in sorted({path.parent for path in Path(logdir).rglob("*tfevents*")}):
        seen, events = _once(runs, folder.name[:15]), EventAccumulator(str(folder), {"tensors": 0})
        events.Reload()
        for tag in events.Tags()["tensors"]:
            plugin = events.SummaryMetadata(tag).plugin_data
            points = [
                (event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)
            ]
            if plugin.plugin_name == "scalars" and points:
                seen.curves[tag] = [(step, value.item()) for step, value in points]
            elif tag == metadata.SESSION_START_INFO_TAG:
                hparams = metadata.parse_session_start_info_plugin_data(plugin.content).hparams
                seen.config = {
                    key: getattr(value, value.WhichOneof("kind")) for key, value in hparams.items()
                }
            elif tag == metadata.SESSION_END_INFO_TAG:
                seen.ending = metadata.parse_session_end_info_plugin_data(plugin.content).status
            elif tag in ("orch/about", "orch/state"):
                setattr(seen, tag[5:], points[-1][1].item().decode().strip())
            elif tag != "orch/config" and points:
                seen.media[tag] = [
                    (step, value.flat[-1 if plugin.plugin_name == "images" else 0])
                    for step, value in points
                ]
    return runs


def mlflow_runs(uri, experiment):
    from mlflow import MlflowClient

    client, runs = MlflowClient(uri), {}
    found = client.get_experiment_by_name(experiment)
    for run in client.search_runs([found.experiment_id]) if found else ():
        tags = run.data.tags
        seen = _once(runs, tags["orch.id"])
        for key in run.data.metrics:
            history = client.get_metric_history(run.info.run_id, key)
            seen.curves[key] = sorted(
                ((metric.step, metric.value) for metric in history), key=lambda point: point[0]
            )
        artifacts = Path(unquote(run.info.artifact_uri.removeprefix("file://")), "media")
        for path in sorted(artifacts.rglob("step-*")):
            seen.media[str(path.parent.relative_to(artifacts))].append(
                (int(path.stem[5:]), path.read_bytes())
            )
        seen.config, seen.about = (
            run.data.params,
            "\n".join(f"{key}={value}" for key, value in tags.items()),
        )
        seen.state, seen.ending = tags.get("orch.state"), run.info.status
    return runs


def _wandb_records(path):
    """Read a LevelDB log of protocol buffers, in blocks of 32 KiB. W&B has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(parts)
            parts = b""


def _items(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def wandb_runs(root):
    from orchestrator.experiment.config import leaves

    runs = {}
    for path in sorted(Path(root).glob("wandb/offline-run-*/run-*.wandb")):
        seen, axes, preempted, rows = _once(runs, path.stem.removeprefix("run-")), {}, False, []
        for record in _wandb_records(path):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run = record.run
                seen.about = "\n".join(
                    [run.display_name, run.run_group, run.project, *run.tags, run.notes]
                )
            elif kind == "config":
                seen.config |= dict(leaves(_items(record.config.update)))
            elif kind == "metric":
                axes[record.metric.name] = record.metric.step_metric
            elif kind == "summary":
                seen.state = _items(record.summary.update).get("orch/state", seen.state)
            elif kind == "history":
                rows.append(_items(record.history.item))
            elif kind == "preempting":
                preempted = True
            elif kind == "exit":
                seen.ending = "preempted" if preempted else record.exit.exit_code
        for row in rows:
            for key, value in row.items():
                if axes.get(key):
                    seen.curves[key].append((row[axes[key]], float(value)))
                elif key.endswith(".path"):
                    seen.media[key[:-5]].append(
                        (row[axes[key[:-5]]], (path.parent / "files" / value).read_bytes())
                    )
    return runs
