"""The launcher's check of an `sft` or `dpo` XP: its settings, its model and its records."""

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
from .options import DataSources, DpoOptions, ModelOptions, TuningOptions, held_out_count
from .samples import Layouts, ToSamples

QUICK_RECORDS = 200
NO_DATA = (
    "datasource.train is not set. "
    "Give it a JSONL, JSON, CSV or Parquet file: datasource.train=data.jsonl"
)

_count_or_error: dict[str, int | str] = {}
_warned: set[str] = set()


class _AnyTemplate:
    """Stands in for the chat template, which would need transformers, and so torch."""

    def prompt(self, chat: Chat) -> str:
        return ""

    def turns(self, chat: Chat, learned: list[int]) -> list[tuple[str, str]]:
        return [("", "")]


def _read(file: Path, options: TuningOptions, read: ToSamples | None, limit: int | None) -> int:
    """Check a file's records, up to `limit`, and return the most samples that they can give."""
    layouts = Layouts(options.format, options.fields, _AnyTemplate(), options.ignore)
    problems = Problems()
    number = windows = 0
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


def _count(file: Path, options: TuningOptions, read: ToSamples | None, limit: int | None) -> int:
    """Call `_read` once for each file and settings, since a grid's XPs mostly share their data."""
    status = file.stat()
    settings = (options.format, options.fields, options.ignore, options.max_length)
    key = repr((file, status.st_mtime_ns, status.st_size, settings, read, limit))
    if key not in _count_or_error:
        try:
            _count_or_error[key] = _read(file, options, read, limit)
        except UsageError as error:
            _count_or_error[key] = str(error)
    result = _count_or_error[key]
    if isinstance(result, str):
        raise UsageError(result)
    return result


def _check_model(model: Any, locate: Callable[[str], Path]) -> None:
    """Refuse a model that can't be had. If the hub doesn't answer, only warn, and once."""
    try:
        hub.locate(schema.load(ModelOptions, model, "model."), locate)
    except hub.Unreachable as error:
        if str(error) not in _warned:
            _warned.add(str(error))
            say(f"warning: {error}")


def _check_size(split: str, records: int, values: dict[str, Any], options: TuningOptions) -> None:
    """Refuse a split that is empty, or a training split that is smaller than a batch."""
    if not records:
        raise UsageError(f"datasource.{split} has no records. Give it some.")
    held = 0 if values["datasource"].get("valid") else held_out_count(records, options.held_out)
    size = schema.load(Dataset, values.get("dataset"), "dataset.").batch_size_of(split)
    if split == "train" and records - held < size and options.format != "text":
        raise UsageError(
            f"datasource.train gives at most {count(records, 'sample')}, {held} held out, and one "
            f"batch takes dataset.batch_size={size}. Give more data, or lower the batch size."
        )


def _count_source(
    files: list[Path],
    options: TuningOptions,
    read: ToSamples | None,
    thorough: bool,
    problems: list[str],
) -> int:
    """Count the samples of one data source. Unless `thorough`, stop at its first file with any."""
    samples = 0
    known_problems = len(problems)
    for file in files:
        with noting(problems):
            samples += _count(file, options, read, None if thorough else QUICK_RECORDS)
        if not thorough and (samples or len(problems) > known_problems):
            break
    return samples


def _check(
    kind: type[TuningOptions],
    read: ToSamples,
    values: dict[str, Any],
    project: Project,
    thorough: bool,
) -> list[str]:
    for library in ("transformers", "peft"):
        if find_spec(library) is None:
            return [
                f"Fine-tuning needs {library}, which is not installed. "
                'In a clone of orch, run: pip install ".[hf]"'
            ]
    locate = partial(data_path, root=project.root, mapping=project.profile.paths)
    problems: list[str] = []
    options, sources = kind(), None
    with noting(problems):
        options = schema.load(kind, values.get("solver"), "solver.")
    with noting(problems):
        _check_model(values.get("model"), locate)
    with noting(problems):
        sources = schema.load(DataSources, values.get("datasource"), "datasource.").given()
    # A copy of the recipe may read records of its own kind, and its data may come from anywhere.
    is_built_in = str(values["solver"].get("_target_")).startswith("orchestrator.recipes.")
    if sources == {} and is_built_in and not values.get("plugins"):
        problems.append(NO_DATA)
    reader = read if is_built_in else None
    for split, paths in (sources or {}).items():
        known_problems = len(problems)
        samples = 0
        for path in paths:
            with noting(problems):
                files = find_files(locate(path), f"datasource.{split}")
                samples += _count_source(files, options, reader, thorough, problems)
        if (thorough or not samples) and len(problems) == known_problems:
            with noting(problems):
                _check_size(split, samples, values, options)
    return list(dict.fromkeys(problems))


def check_sft(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    """Return an `sft` XP's problems. Unless `thorough`, only the first records are read."""
    return _check(TuningOptions, Layouts.supervised, values, project, thorough)


def check_dpo(values: dict[str, Any], project: Project, thorough: bool) -> list[str]:
    """Return a `dpo` XP's problems. Unless `thorough`, only the first records are read."""
    return _check(DpoOptions, Layouts.preferred, values, project, thorough)
