"""What can be known to fail before a fine-tuning is queued."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...config.settings import Dataset
from ...errors import UsageError, noting
from ...experiment import schema
from ...project.paths import data_path
from ...project.project import Project
from ...text import count, say
from ...util.datafiles import Problems, find_files, read_records
from . import hub
from .fields import BadRecord
from .messages import Chat
from .options import DpoOptions, ModelOptions, Options, Sources, held_out_count
from .samples import Layouts, Sample

QUICK_RECORDS = 200
NO_DATA = "datasource.train is not set. Give it a JSONL, JSON, CSV or Parquet file: datasource.train=data.jsonl"

Reading = Callable[[Layouts, Any], list[Sample]]

_readings: dict[str, int | str] = {}
_warned: set[str] = set()


class _AnyTemplate:
    """Takes every chat. The model's own would take transformers, and so torch."""

    def prompt(self, chat: Chat) -> str:
        return ""

    def turns(self, chat: Chat, learned: list[int]) -> list[tuple[str, str]]:
        return [("", "")]


def _read(file: Path, options: Options, read: Reading | None, limit: int | None) -> int:
    """The most items that the file can give."""
    layouts = Layouts(options.format, options.fields, _AnyTemplate(), options.ignore)
    problems, number, windows = Problems(), 0, 0
    for number, record in enumerate(read_records(file, problems), 1):
        try:
            samples = read(layouts, record.value) if read else []
            # Text is split into windows, and a token has a byte at least.
            texts = (
                "".join(piece.text for piece in sample.pieces)
                for sample in samples
                if sample.format == "text"
            )
            windows += sum(len(text.encode()) // (options.max_length - 1) for text in texts)
        except BadRecord as error:
            problems.add(record.where, str(error))
        if number == limit:
            break
    problems.check()
    return number + windows


def _count(file: Path, options: Options, read: Reading | None, limit: int | None) -> int:
    """A grid's XPs mostly share their data, which is then read once."""
    status = file.stat()
    settings = (options.format, options.fields, options.ignore, options.max_length)
    key = repr((file, status.st_mtime_ns, status.st_size, settings, read, limit))
    if key not in _readings:
        try:
            _readings[key] = _read(file, options, read, limit)
        except UsageError as error:
            _readings[key] = str(error)
    if isinstance(found := _readings[key], str):
        raise UsageError(found)
    return found


def _check_model(model: Any, locate: Callable[[str], Path]) -> None:
    try:
        hub.locate(schema.load(ModelOptions, model, "model."), locate)
    except hub.Unreachable as error:
        if str(error) not in _warned:
            _warned.add(str(error))
            say(f"warning: {error}")


def _check_size(split: str, records: int, values: dict[str, Any], options: Options) -> None:
    if not records:
        raise UsageError(f"datasource.{split} has no records. Give it some.")
    held = 0 if values["datasource"].get("valid") else held_out_count(records, options.held_out)
    size = schema.load(Dataset, values.get("dataset"), "dataset.").batch_size_of(split)
    if split == "train" and records - held < size and options.format != "text":
        raise UsageError(
            f"datasource.train gives at most {count(records, 'sample')}, {held} held out, and one batch takes "
            f"dataset.batch_size={size}. Give more data, or lower the batch size."
        )


def _check(
    kind: type[Options], read: Reading, values: dict[str, Any], project: Project, thorough: bool
) -> list[str]:
    if missing := [name for name in ("transformers", "peft") if find_spec(name) is None]:
        return [
            f'Fine-tuning needs {missing[0]}, which is not installed. In a clone of orch, run: pip install ".[hf]"'
        ]
    problems: list[str] = []
    locate, options, sources = (
        partial(data_path, root=project.root, mapping=project.profile.paths),
        kind(),
        None,
    )
    with noting(problems):
        options = schema.load(kind, values.get("solver"), "solver.")
    with noting(problems):
        _check_model(values.get("model"), locate)
    with noting(problems):
        sources = schema.load(Sources, values.get("datasource"), "datasource.").given()
    # A copy of the recipe may read records of its own kind, and its data may come from anywhere.
    is_built_in = str(values["solver"].get("_target_")).startswith("orchestrator.recipes.")
    if sources == {} and is_built_in and not values.get("plugins"):
        problems.append(NO_DATA)
    for split, paths in (sources or {}).items():
        before, records = len(problems), 0
        for path in paths:
            files = []
            with noting(problems):
                files = find_files(locate(path), f"datasource.{split}")
            so_far = records, len(problems)
            for file in files:
                with noting(problems):
                    limit = None if thorough else QUICK_RECORDS
                    records += _count(file, options, read if is_built_in else None, limit)
                if not thorough and (records, len(problems)) != so_far:
                    break
        if (thorough or not records) and len(problems) == before:
            with noting(problems):
                _check_size(split, records, values, options)
    return list(dict.fromkeys(problems))


def check_sft(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    """The settings, the model, and the first records of each data source, or if `thorough` all of them."""
    return _check(Options, Layouts.supervised, values, project, thorough)


def check_dpo(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    return _check(DpoOptions, Layouts.preferred, values, project, thorough)
