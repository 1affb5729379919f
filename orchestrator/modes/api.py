"""`orch eval`, `orch predict` and `orch export`, as functions."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TextIO

from ..config.overrides import literal
from ..errors import UsageError, did_you_mean
from ..experiment import evaluations
from ..experiment.attempt import EVAL, EXPORT, PREDICT
from ..experiment.config import overlay
from ..experiment.entries import TaskEntry
from ..project.project import import_modules
from ..text import shorten
from ..worker.context import Run
from ..worker.own_code import importing_from
from . import attempts
from .inputs import existing_path, inline, read_inputs
from .outputs import check_output, output_path
from .request import ModeOptions, ModeRequest, make_request
from .result import ModeResult, result_of

PathLike = str | os.PathLike[str]
FORMATS = ("safetensors", "pt2")
_MODEL_SUFFIXES = (".safetensors", ".pt2", ".pt", ".pth", ".bin", ".onnx")


def evaluate(
    source: object,
    data: PathLike | Sequence[PathLike] | None = (),
    *,
    name: str | None = None,
    distributed: bool | int = False,
    **options: Any,
) -> ModeResult:
    """Run the solver's `evaluate` on stored weights, and record the metrics with the XP.

    Args:
        source: A signature or its start, a checkpoint's path, or a status.
        data: Files or folders to evaluate on. By default, the XP's own data.
        name: What the result is recorded as. By default, it is named after the data.
        distributed: True for a rank on each GPU of this machine, or a number of ranks.

    Keyword Args:
        weights: "best", "ema" or "last". By default, the first of those that exists.
        code: "today" runs the project's code in place of the XP's own, and ends the result's name
            in `_today`.
        overrides: Changes to the stored config, such as "device=cpu".
        submit: Run it as a job. Any of `backend`, `slurm` and `wait=False` does so too.
        backend: The job's back end.
        slurm: The job's `slurm.*` settings, such as {"gpus": 1}.
        wait: With False, return as soon as the job is submitted.
        project: The project or its folder. By default, that of the current folder.

    Returns:
        The result, with the `metrics`.

    Raises:
        UsageError: If the request is wrong.
        OrchError: If the evaluation fails.
    """
    request = make_request(EVAL, source, ModeOptions(**options))
    if distributed and request.is_job:
        raise UsageError(
            "-d starts ranks on this machine, and a job has a rank for each of --gpus. "
            "Use one of the two."
        )
    _set_data(request, [data] if isinstance(data, str | os.PathLike) else data or ())
    _set_name(request, name)
    if request.is_job:
        return result_of(request, attempts.submit(request))
    return result_of(request, attempts.run_in_foreground(request, distributed))


def predict(
    source: object,
    inputs: Any,
    *,
    output: PathLike | TextIO | None = None,
    batch_size: int | None = None,
    text: bool = False,
    force: bool = False,
    **options: Any,
) -> ModeResult:
    """Run the solver's `predict_batch` on inputs, in their order.

    Args:
        source: A signature or its start, a checkpoint's path, or a status.
        inputs: Texts, records, files or folders, or "-" for the lines of the standard input.
        output: A path or an open file, which gets the predictions as JSONL.
        batch_size: How many inputs to take at a time. By default, the config's batch size.
        text: Take every string as text, even one that names a file or a folder.
        force: Replace an existing output.
        **options: `weights`, `code`, `overrides`, `submit`, `backend`, `slurm`, `wait` and
            `project`, as for `evaluate`.

    Returns:
        The result, with the `predictions` unless they went to `output`.
    """
    request = make_request(PREDICT, source, ModeOptions(**options))
    task = request.task
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise UsageError(f"--batch-size is {batch_size!r}, but must be a whole number, 1 or more.")
    task.batch_size = batch_size
    task.force = force
    if isinstance(output, str | os.PathLike):
        task.output = str(output_path(output))
        check_output(Path(task.output), is_folder=False, force=force)
    task.files, values = read_inputs(inputs, text, task.output)
    predictions: list[dict[str, Any]] = []

    def write(lines: Iterable[str]) -> None:
        if output is None or isinstance(output, str | os.PathLike):
            predictions.extend(map(json.loads, lines))
        else:
            output.writelines(lines)
            output.flush()

    if request.is_job:
        task.values = [] if task.files else inline(values)
        result = result_of(request, attempts.submit(request))
        if result.output and not task.output:
            with open(result.output, encoding="utf-8") as file:
                write(file)
    else:
        result = _run_without_attempt(request, values, write)
    result.predictions = predictions
    return result


def export(
    source: object,
    output: PathLike,
    *,
    format: str | None = None,
    adapter: bool = False,
    force: bool = False,
    **options: Any,
) -> ModeResult:
    """Write a trained model and its config, for use without orch.

    Args:
        source: A signature or its start, a checkpoint's path, or a status.
        output: A new folder. A path that ends in .pt2 gets the program's file alone.
        format: "safetensors", or "pt2" for a `torch.export` program.
        adapter: Write only LoRA's adapter, in place of the merged model.
        force: Replace an earlier export.
        **options: `weights`, `code`, `overrides`, `submit`, `backend`, `slurm`, `wait` and
            `project`, as for `evaluate`.

    Returns:
        The result, with the path as `output`.
    """
    request = make_request(EXPORT, source, ModeOptions(**options))
    task, path = request.task, output_path(output)
    task.output = str(path)
    task.format = format or ("pt2" if path.suffix == ".pt2" else "safetensors")
    task.adapter = adapter
    task.force = force
    _check_export(output, path, task.format, adapter)
    check_output(path, task.writes_folder, force)
    if request.is_job:
        return result_of(request, attempts.submit(request))
    return _run_without_attempt(request, (), sys.stdout.writelines)


def _set_data(request: ModeRequest, paths: Sequence[PathLike]) -> None:
    request.task.files = [existing_path(path, "--data") for path in paths]
    if not paths:
        return
    if not isinstance(request.config.get("datasource", {}), dict):
        raise UsageError(
            "--data sets datasource.evaluate, but the config's datasource is not a mapping."
        )
    changes = {"datasource": {"evaluate": literal(request.task.data)}}
    request.config = overlay(request.config, changes)


def _set_name(request: ModeRequest, name: str | None) -> None:
    """Name an evaluation. One that runs today's code is kept apart from the XP's own."""
    task, subject = request.task, request.subject
    suffix = "_today" if task.code == "today" and not subject.stand_in else ""
    if name is None:
        task.name = evaluations.default_name(task.files, task.weights, subject.picked_step) + suffix
        evaluations.require_free_name(subject.xp, task)
    else:
        task.name = evaluations.check_name(name).removesuffix(suffix) + suffix


def _check_export(given: PathLike, path: Path, format: str, adapter: bool) -> None:
    if format not in FORMATS:
        hint = did_you_mean(format, FORMATS)
        raise UsageError(f"--format is {shorten(format)!r}, but must be safetensors or pt2.{hint}")
    is_program = format == "pt2"
    if is_program and adapter:
        raise UsageError(
            "A pt2 program holds the whole model, so it can't be an adapter. Leave out --adapter."
        )
    is_program_file = is_program and path.suffix == ".pt2"
    if path.suffix in _MODEL_SUFFIXES and not is_program_file:
        other_way = ", or end it in .pt2" if is_program else ""
        raise UsageError(
            f"{given} looks like a file, but the export is a folder. "
            f"Give {path.with_suffix('')}{other_way}."
        )
    if path == Path.cwd():
        raise UsageError(
            "The export takes its folder's place, so that can't be the current one. "
            "Give a new folder."
        )


def _run_without_attempt(
    request: ModeRequest, values: Iterable[Any], write: Callable[[list[str]], None]
) -> ModeResult:
    """Predict or export in this process, which then needs no more than to read the checkpoint."""
    project, subject = request.project, request.subject
    run = Run(subject.xp, project.root, project.profile.paths)
    with importing_from(request.snapshot_to_import(), project.root):
        import_modules(project.root, (request.own_code or project).imports)
        runner = resolve_name(TaskEntry.runner)  # This imports torch.
        record = runner.run_here(run, request.task, request.config, values, write)
    return ModeResult.completed(None if subject.stand_in else subject.xp.sig, None, record)
