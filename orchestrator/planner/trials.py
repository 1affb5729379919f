"""Writing a plan's trials as an ordinary grid file, and reading back what was planned."""

import ast
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import NewerFormat, UsageError
from ..project.project import Project
from ..text import shorten
from ..util import records
from .estimates import Estimate
from .hardware import Gpu, GpuCluster, Link
from .job import TrainingJob
from .keys import SHAPE, Keys, Settings
from .models import Model
from .report import Written, figure
from .trainer import ProjectTrainer

FORMAT = 1
WARMUP_STEPS = 5
MAX_TRIALS = 100
MAX_BYTES = 1 << 20
_WIDTH = 120

_GRID = '''\
"""Short trials of the layouts that `orch plan` expects to be fastest. \
Change or add trials as you like."""

from orchestrator import Explorer, Launcher

# What `orch plan --results` compares the trials with.
PLAN = {plan}


@Explorer
def explorer(launcher: Launcher) -> None:
    launcher.slurm_(gpus={gpus}, time={minutes}, max_num_timeout=0)
{body}
'''


@dataclass(frozen=True)
class TrialOptions:
    """What `orch plan --write-grid` asks for."""

    grid: str
    count: int
    steps: int
    minutes: int
    sets_shape: bool
    """Whether the trials set the model's sizes, since it isn't the one in the config."""


@dataclass(frozen=True)
class Planned:
    """The PLAN in a grid of trials."""

    job: TrainingJob
    keys: Keys
    overrides: list[str]


def _source(value: Any, indent: int, used: int = 0) -> str:
    """Return Python source for a value. A dict is broken over lines if it is too wide.

    `indent` is its line's indentation, and `used` the width of what precedes it there.
    """
    if not isinstance(value, dict) or indent + used + len(repr(value)) < _WIDTH:
        return repr(value)
    margin = " " * (indent + 4)
    lines = [""]
    for key, member in value.items():
        item = f"{key!r}: {_source(member, indent + 4, len(repr(key)) + 2)},"
        if "\n" in item + lines[-1] or len(f"{margin}{lines[-1]} {item}") > _WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {item}".lstrip(" ")
    return "{\n" + "".join(f"{margin}{line}\n" for line in lines if line) + " " * indent + "}"


def _call(name: str, argument: Any) -> str:
    """Return a line of the explorer's body."""
    return f"    {name}({_source(argument, 4, len(name) + 1)})"


def _file_of(project: Project, name: str) -> tuple[str, Path]:
    """Return the name that `orch grid` takes, and the file. Without a project it goes here."""
    stem = name.removesuffix(".py")
    if not re.fullmatch(r"[^\W_][\w-]{0,99}([./][^\W_][\w-]{0,99}){0,8}", stem):
        raise UsageError(
            f"--write-grid has {shorten(name)!r}, which can't name a grid. "
            "Use letters, digits, - and _."
        )
    path = Path(*re.split(r"[./]", stem)).with_suffix(".py")
    if project.builtin:
        return str(path), project.root / path
    return stem.replace("/", "."), project.grids / path


def _layout_settings(keys: Keys, estimate: Estimate) -> Settings:
    accumulation = estimate.layout.micro_batches(estimate.job)
    return keys.write(estimate.layout._asdict() | {"accumulation": accumulation})


def _shared_settings(trainer: ProjectTrainer, job: TrainingJob, options: TrialOptions) -> Settings:
    """Return the settings that all trials have: the model, the batch, and a short run."""
    values = {}
    if options.sets_shape:
        sizes = {name: getattr(job.model, name) for name in SHAPE}
        values = {name: size for name, size in sizes.items() if size or name == "experts"}
    values |= {
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "gpus": job.cluster.gpus,
        "steps": options.steps,
    }
    settings = trainer.keys.write(values) | trainer.keys.always
    if trainer.is_solver and "optim.grad_accumulation" in trainer.config:
        settings["optim.grad_accumulation"] = 1  # The micro-batch decides it.
    return settings


def _require_distinct(trainer: ProjectTrainer, shared: Settings, trials: list[Settings]) -> None:
    """Refuse trials that share a signature, or have keys that the config lacks."""
    composer = trainer.project.composer()
    digests = [
        composer.compose([*trainer.overrides, *trainer.as_overrides(shared | trial)]).digest
        for trial in trials
    ]
    if len(set(digests)) < len(digests):
        varied = [
            key.lstrip("+")
            for key in trials[0]
            if any(trial.get(key) != trials[0][key] for trial in trials)
        ]
        raise UsageError(
            "Some trials would be the same XP, since the signature leaves out some of "
            f"{', '.join(varied)}. Take those out of dora.exclude."
        )


def write_trials(
    trainer: ProjectTrainer, chosen: Sequence[Estimate], options: TrialOptions
) -> Written:
    """Write a grid with a trial for each layout. A file with other content is never replaced."""
    if len(chosen) > MAX_TRIALS:
        raise UsageError(
            f"--trials asks for {len(chosen):,}, and a plan writes up to {MAX_TRIALS}. Lower it."
        )
    name, file = _file_of(trainer.project, options.grid)
    job = chosen[0].job
    [shared] = trainer.changes([_shared_settings(trainer, job, options)])
    trials = trainer.changes([_layout_settings(trainer.keys, estimate) for estimate in chosen])
    _require_distinct(trainer, shared, trials)
    body = [_call("launcher.bind_", bound) for bound in (trainer.overrides, shared) if bound]
    for estimate, settings in zip(chosen, trials, strict=True):
        expected = f"{figure(estimate.step_seconds)} s, {figure(estimate.memory_gb)} GB"
        body += [f"    # Expected: {expected}", _call("launcher", settings)]
    plan = {
        "format": FORMAT,
        "job": asdict(job) | {"fused": False},
        "keys": asdict(trainer.keys),
        "overrides": trainer.overrides,
    }
    text = _GRID.format(
        plan=_source(plan, 0, 7),
        gpus=job.cluster.gpus,
        minutes=options.minutes,
        body="\n".join(body),
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    if not records.create_text(file, text) and records.read_bytes(file) != text.encode():
        raise UsageError(
            f"{os.path.relpath(file)} exists, and isn't overwritten. "
            "Delete it, or choose another name."
        )
    return Written(name, file, len(trials))


def _literal(file: Path) -> Any:
    """Return the value of a file's PLAN."""
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Assign) and list(map(ast.unparse, node.targets)) == ["PLAN"]:
            return ast.literal_eval(node.value)
    raise ValueError("it has no PLAN")


def read_plan(file: Path) -> Planned:
    """Read what a grid of trials says was planned, without running its code."""
    try:
        plan = _literal(file)
        if plan["format"] > FORMAT:
            raise NewerFormat(
                f"{file} has a plan of format {plan['format']}, from a newer orch. Upgrade orch."
            )
        job, cluster = plan["job"], plan["job"]["cluster"]
        cluster["gpu"] = Gpu(**cluster["gpu"])
        cluster["inside"] = Link(**cluster["inside"])
        cluster["between"] = Link(**cluster["between"])
        job["cluster"] = GpuCluster(**cluster)
        job["model"] = Model(**job["model"])
        return Planned(TrainingJob(**job), Keys(**plan["keys"]), list(plan["overrides"]))
    except (
        SyntaxError,
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ) as error:
        cause = f"PLAN lacks {error}" if isinstance(error, KeyError) else shorten(str(error), 200)
        raise UsageError(
            f"{os.path.relpath(file)} is not as `orch plan --write-grid` writes it: {cause}. "
            "Write it again, or for any other grid, see `orch ls`."
        ) from None
