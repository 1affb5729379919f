"""`orch eval`, `orch predict` and `orch export`, as functions."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TextIO

from ..config.overrides import key_of, literal
from ..config.settings import load_settings
from ..config.simplification import simplify
from ..config.stored import with_overrides
from ..errors import OrchError, UsageError, did_you_mean
from ..experiment import evaluations
from ..experiment.attempt import EVAL, EXPORT, PREDICT
from ..experiment.config import Config, overlay, to_dictconfig
from ..experiment.entries import TaskEntry
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.task import RESULT, Done, Task, check_code_choice
from ..project.discovery import find_project
from ..project.project import Project, import_modules
from ..reports.info import failure_text
from ..secrets import revealed
from ..states.lookup import ProjectLike
from ..states.staleness import OwnCode, Today
from ..states.status import Status
from ..text import say, shorten, some
from ..util import records
from ..worker.context import Run
from ..worker.own_code import importing_from
from . import attempts, inputs, outputs
from .subject import Subject, find_subject

PathLike = str | os.PathLike[str]
FORMATS = ("safetensors", "pt2")
MAX_INLINE_BYTES = 1 << 20
"""Of inputs that travel in a job's record."""
_OF_TRAINING = ("show", "execute_only", "execute_inplace", "continue_from", "resume_from")


@dataclass
class Result:
    """What a mode gave. Until a submitted one has completed, only `sig`, `state` and `job_id` are set."""

    sig: str | None
    """None for a checkpoint from elsewhere that needed no attempt."""
    state: str
    job_id: str | None = None
    weights: str | None = None
    checkpoint: str | None = None
    step: int | None = None
    best_epoch: int | None = None
    code: str | None = None
    name: str | None = None
    data: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    output: str | None = None
    predictions: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Each with its `input` and `output`, if they went to no file."""
    done: Done | None = field(default=None, repr=False)

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        return records.strict(
            {key: value for key, value in vars(self).items() if key not in ("predictions", "done")}
        )


def _result(sig: str | None, state: str, job_id: str | None, done: Done | None) -> Result:
    known = {
        key: value
        for key, value in (asdict(done) if done else {}).items()
        if key in Result.__annotations__
    }
    return Result(sig, state, job_id, **known, done=done)


@dataclass
class _Call:
    """What the three modes have in common."""

    project: Project
    subject: Subject
    config: Config
    task: Task
    own_code: OwnCode | None
    """None for today's."""
    backend: str | None
    slurm: dict[str, Any]
    is_submitted: bool
    wait: bool

    def here(self, *arguments: Any) -> Result:
        """Without an attempt, so it needs no more than to read the checkpoint."""
        run = Run(self.subject.xp, self.project.root, self.project.profile.paths)
        snapshot = self.own_code.snapshot_to_import() if self.own_code else None
        with importing_from(snapshot, run.root):
            import_modules(
                run.root, self.own_code.imports if self.own_code else self.project.imports
            )
            done = resolve_name(TaskEntry.runner).run_here(run, self.task, self.config, *arguments)
        return _result(
            None if self.subject.stand_in else run.xp.sig, str(State.COMPLETED), None, done
        )

    def submit(self) -> Result:
        arguments = (self.task, self.config, self.own_code, self.backend, self.slurm, self.wait)
        return self.finish(attempts.submit(self.project, self.subject, *arguments))

    def finish(self, status: Status) -> Result:
        what = f"The {self.task.noun} of {self.subject.label}"
        if status.state == State.COMPLETED and status.attempt:
            if (done := records.read(status.attempt.folder / RESULT, Done)) is None:
                raise OrchError(
                    f"{what} ended without a result, as after sys.exit(). See {status.attempt.log()}."
                )
            for cause in (
                Today(self.project).of_evaluation(status.sig, done) if self.own_code else ()
            ):
                say(
                    f"It ran the XP's own code, and is stale: {cause}. --code today runs the project's."
                )
            return _result(status.sig, str(status.state), status.job_id, done)
        if status.state == State.FAILED:
            if (
                status.reason is Reason.BAD_CONFIG
                and status.exit_record
                and status.exit_record.message
            ):
                raise UsageError(status.exit_record.message)
            raise OrchError(f"{what} failed ({status.reason}).\n{failure_text(status)}")
        if (
            status.state == State.CANCELLED
            and status.reason is Reason.INTERRUPTED
            and not self.is_submitted
        ):
            raise KeyboardInterrupt
        if self.wait:
            reason = f" ({status.reason})" if status.reason else ""
            raise OrchError(f"{what} is {status.state}{reason}, and has no result. Run it again.")
        return _result(status.sig, str(status.state), status.job_id, None)


def _slurm_of(overrides: Sequence[str]) -> dict[str, Any]:
    if hidden := [override for override in overrides if "${" in revealed(override)]:
        raise UsageError(
            f"{shorten(hidden[0])} has an interpolation, which a mode's job can't take. Give the value."
        )
    return with_overrides({"slurm": {}}, [f"++{override.lstrip('+')}" for override in overrides])[
        "slurm"
    ]


def _prepare(
    mode: str,
    source: object,
    overrides: Sequence[str],
    weights: str | None,
    code: str | None,
    backend: str | None,
    slurm: Mapping[str, Any] | None,
    submit: bool,
    wait: bool,
    project: ProjectLike,
) -> _Call:
    project = find_project(project)
    check_code_choice(code)
    overrides = simplify([overrides] if isinstance(overrides, str) else overrides)
    is_asked_for = code == "own"
    code = code or (
        "today" if "solver._target_" in map(key_of, overrides) else "own"
    )  # The class has moved.
    subject = find_subject(source, project, code)
    weights = subject.choose(weights)
    own_code = (
        OwnCode.of(project, subject.xp, is_asked_for)
        if code == "own" and not subject.stand_in
        else None
    )
    if own_code:
        own_code.require("--code today")
        if own_code.differing:
            say(
                f"Using the code that trained XP {subject.xp.sig}, without the changes to {some(own_code.differing)}."
            )
    for override in overrides:
        if key_of(override) in _OF_TRAINING or key_of(override).startswith("dora."):
            raise UsageError(f"{shorten(override)} has no meaning for `orch {mode}`. Leave it out.")
        if mode == EVAL and key_of(override) == "datasource.evaluate":
            raise UsageError(
                f"{shorten(override)}: give the data with --data, so that the result is named after it."
            )
    of_job = [override for override in overrides if key_of(override).partition(".")[0] == "slurm"]
    own = [override for override in overrides if override not in of_job]
    config, slurm = with_overrides(subject.config, own), {**(slurm or {}), **_slurm_of(of_job)}
    load_settings(to_dictconfig(config))
    target = config["solver"].get("_target_") if isinstance(config.get("solver"), dict) else None
    if (
        not isinstance(target, str)
        or "${" in target
        or (subject.has_main and "solver._target_" not in map(key_of, own))
    ):
        target = subject.manifest.solver
    task = Task(
        mode, str(subject.source), target, weights, own, code="own" if own_code else "today"
    )
    is_submitted = bool(submit or backend or slurm or not wait)
    return _Call(project, subject, config, task, own_code, backend, slurm, is_submitted, wait)


def evaluate(
    source: object,
    data: PathLike | Sequence[PathLike] | None = (),
    *,
    name: str | None = None,
    weights: str | None = None,
    code: str | None = None,
    overrides: Sequence[str] = (),
    distributed: bool | int = False,
    submit: bool = False,
    backend: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    wait: bool = True,
    project: ProjectLike = None,
) -> Result:
    """Run the solver's `evaluate` on stored weights, and record the `metrics` with the XP under `name`.

    `source` is a signature, a checkpoint's path or a status. `distributed` is True for a rank per GPU, or a number of
    ranks. `weights` is "best", "ema" or "last", and by default the first of those that exists. `code="today"` runs
    the project's code in place of the XP's own, and ends the name in `_today`. Any of `submit`, `backend`,
    `slurm` and `wait=False` makes it a job. A failure raises OrchError.
    """
    call = _prepare(EVAL, source, overrides, weights, code, backend, slurm, submit, wait, project)
    task, subject = call.task, call.subject
    if distributed and call.is_submitted:
        raise UsageError(
            "-d starts ranks on this machine, and a job has a rank for each of --gpus. Use one of the two."
        )
    given = [data] if isinstance(data, str | os.PathLike) else data or ()
    task.files = [inputs.existing_path(path, "--data") for path in given]
    if task.files:
        if not isinstance(call.config.get("datasource", {}), dict):
            raise UsageError(
                "--data sets datasource.evaluate, but the config's datasource is not a mapping."
            )
        call.config = overlay(call.config, {"datasource": {"evaluate": literal(task.data)}})
    apart = "_today" * (task.code == "today" and not subject.stand_in)
    if name is None:
        task.name = evaluations.default_name(task.files, task.weights, subject.picked_step) + apart
        evaluations.require_free_name(subject.xp, task)
    else:
        task.name = evaluations.check_name(name).removesuffix(apart) + apart
    if call.is_submitted:
        return call.submit()
    return call.finish(
        attempts.run_attempt(call.project, subject, task, call.config, call.own_code, distributed)
    )


def _output_path(given: PathLike) -> Path:
    if not os.fspath(given):
        raise UsageError("The output's path is empty. Give one.")
    return Path(os.path.realpath(os.path.expanduser(given)))


def _inline(values: Iterable[Any]) -> list[Any]:
    kept, size = [], 0
    for value in values:
        try:
            kept.append(outputs.as_json(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"A job's inputs are stored as JSON, and one can't be: {error}. Give a file."
            ) from None
        if (size := size + len(json.dumps(kept[-1]))) > MAX_INLINE_BYTES:
            raise UsageError(
                f"A job takes up to {MAX_INLINE_BYTES:,} bytes of inputs that aren't in a file. Save them."
            )
    return kept


def _values(given: Any, text: bool, task: Task) -> Iterator[Any]:
    """Files are read through now, so that a bad record is found before a model is loaded or a job is queued."""
    values: Iterator[Any]
    listed = (
        [given]
        if isinstance(given, str | os.PathLike | Mapping) or not isinstance(given, Iterable)
        else list(given)
    )
    if any(isinstance(one, str) and one == inputs.STDIN for one in listed):
        if len(listed) > 1:
            raise UsageError("--input has `-`, the standard input, among others. Give it alone.")
        values = inputs.read_stdin(text)
    else:
        task.files, plain = inputs.sort_inputs(listed, text)
        files = inputs.files_of(task.files)
        if task.output and any(os.path.realpath(file) == task.output for file in files):
            raise UsageError(
                f"{task.output} is both an input and the output. Give another --output."
            )
        for _ in inputs.read_files(files, strict=False):
            pass
        values = itertools.chain(plain, inputs.read_files(files))
    if not (first := list(itertools.islice(values, 1))):
        where = f" in {shorten(', '.join(task.files), 300)}" if task.files else ""
        raise UsageError(
            f"There is nothing to predict for{where}. Give --input texts, files, folders or `-`."
        )
    return itertools.chain(first, values)


def predict(
    source: object,
    inputs: Any,
    *,
    output: PathLike | TextIO | None = None,
    batch_size: int | None = None,
    text: bool = False,
    force: bool = False,
    weights: str | None = None,
    code: str | None = None,
    overrides: Sequence[str] = (),
    submit: bool = False,
    backend: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    wait: bool = True,
    project: ProjectLike = None,
) -> Result:
    """The solver's `predict_batch` of texts, records, files or folders, in their order.

    A string that names a file or folder is a path, unless `text`. The result has the `predictions`, unless they go as
    JSONL to `output`, a path or an open file. The other arguments are as for `evaluate`.
    """
    call = _prepare(
        PREDICT, source, overrides, weights, code, backend, slurm, submit, wait, project
    )
    task, predictions = call.task, list[dict[str, Any]]()
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise UsageError(f"--batch-size is {batch_size!r}, but must be a whole number, 1 or more.")
    task.batch_size, task.force, stream = batch_size, force, None
    if isinstance(output, str | os.PathLike):
        outputs.check_output(path := _output_path(output), False, force)
        task.output = str(path)
    else:
        stream = output

    def take(lines: Iterable[str]) -> None:
        if stream is None:
            return predictions.extend(map(json.loads, lines))
        stream.writelines(lines)
        stream.flush()

    values = _values(inputs, text, task)
    if call.is_submitted:
        task.values = [] if task.files else _inline(values)
        result = call.submit()
        if result.output and not task.output:
            with open(result.output, encoding="utf-8") as file:
                take(file)
    else:
        result = call.here(values, take)
    result.predictions = predictions
    return result


def export(
    source: object,
    output: PathLike,
    *,
    format: str | None = None,
    adapter: bool = False,
    force: bool = False,
    weights: str | None = None,
    code: str | None = None,
    overrides: Sequence[str] = (),
    submit: bool = False,
    backend: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    wait: bool = True,
    project: ProjectLike = None,
) -> Result:
    """Write the model as a folder, with its config.

    `format` is "safetensors", or "pt2" for a `torch.export` program. A path that ends in .pt2 gets that program's file
    alone. The other arguments are as for `evaluate`.
    """
    call = _prepare(EXPORT, source, overrides, weights, code, backend, slurm, submit, wait, project)
    path = _output_path(output)
    format = format or ("pt2" if path.suffix == ".pt2" else "safetensors")
    if format not in FORMATS:
        raise UsageError(
            f"--format is {shorten(format)!r}, but must be safetensors or pt2.{did_you_mean(format, FORMATS)}"
        )
    if (is_program := format == "pt2") and adapter:
        raise UsageError(
            "A pt2 program holds the whole model, so it can't be an adapter. Leave out --adapter."
        )
    if (
        path.suffix in (".safetensors", ".pt2", ".pt", ".pth", ".bin", ".onnx")
        and path.suffix != ".pt2" * is_program
    ):
        instead = f"{path.with_suffix('')}{', or end it in .pt2' * is_program}"
        raise UsageError(f"{output} looks like a file, but the export is a folder. Give {instead}.")
    if path == Path.cwd():
        raise UsageError(
            "The export takes its folder's place, so that can't be the current one. Give a new folder."
        )
    call.task.output, call.task.format, call.task.adapter, call.task.force = (
        str(path),
        format,
        adapter,
        force,
    )
    outputs.check_output(path, call.task.writes_folder, force)
    return call.submit() if call.is_submitted else call.here()
