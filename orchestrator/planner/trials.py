"""Trials: an ordinary grid file, which also says what was planned."""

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
from .hardware import Cluster, Gpu, Link
from .job import Job
from .keys import SHAPE, Keys, Settings
from .models import Model
from .report import Written, figure
from .trainer import Trainer

FORMAT = 1
WARMUP_STEPS = 5
MAX_TRIALS, MAX_BYTES = 100, 1 << 20
_WIDTH = 120

_GRID = '''"""Short trials of the layouts that `orch plan` expects to be fastest. Change or add trials as you like."""

from orchestrator import Explorer, Launcher

# What `orch plan --results` compares the trials with.
PLAN = {plan}


@Explorer
def explorer(launcher: Launcher) -> None:
    launcher.slurm_(gpus={gpus}, time={minutes}, max_num_timeout=0)
{body}
'''


@dataclass(frozen=True)
class Planned:
    job: Job
    keys: Keys
    overrides: list[str]


def _source(value: Any, indent: int, used: int = 0) -> str:
    """A literal that is broken over lines as far as it must be."""
    if not isinstance(value, dict) or indent + used + len(repr(value)) < _WIDTH:
        return repr(value)
    margin, lines = " " * (indent + 4), [""]
    for key, one in value.items():
        item = f"{key!r}: {_source(one, indent + 4, len(repr(key)) + 2)},"
        if "\n" in item + lines[-1] or len(f"{margin}{lines[-1]} {item}") > _WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {item}".lstrip(" ")
    return "{\n" + "".join(f"{margin}{line}\n" for line in lines if line) + " " * indent + "}"


def _call(name: str, argument: Any, comment: str = "") -> str:
    return (
        f"    # {comment}\n" * bool(comment) + f"    {name}({_source(argument, 4, len(name) + 1)})"
    )


def _file_of(project: Project, name: str) -> tuple[str, Path]:
    """Without a project, whose grids have a folder, it is a file in this one."""
    if not re.fullmatch(
        r"[^\W_][\w-]{0,99}([./][^\W_][\w-]{0,99}){0,8}", stem := name.removesuffix(".py")
    ):
        raise UsageError(
            f"--write-grid has {shorten(name)!r}, which can't name a grid. Use letters, digits, - and _."
        )
    path = Path(*re.split(r"[./]", stem)).with_suffix(".py")
    return (
        (str(path), project.root / path)
        if project.builtin
        else (stem.replace("/", "."), project.grids / path)
    )


def _values(one: Estimate) -> dict[str, Any]:
    return one.layout._asdict() | {"accumulation": one.layout.micro_batches(one.job)}


def _require_distinct(trainer: Trainer, shared: Settings, trials: list[Settings]) -> None:
    """Composing them also finds keys that the config doesn't have."""
    composer = trainer.project.composer()
    digests = [
        composer.compose([*trainer.overrides, *trainer.as_overrides(shared | one)]).digest
        for one in trials
    ]
    if len(set(digests)) < len(digests):
        varied = [
            key.lstrip("+")
            for key in trials[0]
            if any(one.get(key) != trials[0][key] for one in trials)
        ]
        raise UsageError(
            f"Some trials would be the same XP, since the signature leaves out some of {', '.join(varied)}. "
            "Take those out of dora.exclude."
        )


def write_trials(
    name: str,
    trainer: Trainer,
    chosen: Sequence[Estimate],
    sets_shape: bool,
    steps: int,
    minutes: int,
) -> Written:
    if len(chosen) > MAX_TRIALS:
        raise UsageError(
            f"--trials asks for {len(chosen):,}, and a plan writes up to {MAX_TRIALS}. Lower it."
        )
    (name, file), job, keys = _file_of(trainer.project, name), chosen[0].job, trainer.keys
    values = {
        key: size
        for key in SHAPE
        if sets_shape and ((size := getattr(job.model, key)) or key == "experts")
    }
    values |= {
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "gpus": job.cluster.gpus,
        "steps": steps,
    }
    shared = keys.write(values) | keys.always
    if trainer.is_solver and "optim.grad_accumulation" in trainer.config:
        shared["optim.grad_accumulation"] = 1  # The micro-batch decides it.
    [shared], trials = (
        trainer.changes([shared]),
        trainer.changes([keys.write(_values(one)) for one in chosen]),
    )
    _require_distinct(trainer, shared, trials)
    body = [_call("launcher.bind_", one) for one in (trainer.overrides, shared) if one]
    for one, settings in zip(chosen, trials, strict=True):
        body.append(
            _call(
                "launcher",
                settings,
                f"Expected: {figure(one.step_seconds)} s, {figure(one.memory_gb)} GB",
            )
        )
    plan = {
        "format": FORMAT,
        "job": asdict(job) | {"fused": False},
        "keys": asdict(keys),
        "overrides": trainer.overrides,
    }
    text = _GRID.format(
        plan=_source(plan, 0, 7), gpus=job.cluster.gpus, minutes=minutes, body="\n".join(body)
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    if not records.create_text(file, text) and records.read_bytes(file) != text.encode():
        raise UsageError(
            f"{os.path.relpath(file)} exists, and isn't overwritten. Delete it, or choose another name."
        )
    return Written(name, file, len(trials))


def _literal(file: Path) -> Any:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Assign) and [getattr(one, "id", None) for one in node.targets] == [
            "PLAN"
        ]:
            return ast.literal_eval(node.value)
    raise ValueError("it has no PLAN")


def read_plan(file: Path) -> Planned:
    """None of the file's code is run."""
    try:
        plan = _literal(file)
        if plan["format"] > FORMAT:
            raise NewerFormat(
                f"{file} has a plan of format {plan['format']}, from a newer orch. Upgrade orch."
            )
        job, cluster = plan["job"], plan["job"]["cluster"]
        parts = {
            "gpu": Gpu(**cluster["gpu"]),
            **{key: Link(**cluster[key]) for key in ("inside", "between")},
        }
        job = Job(**job | {"model": Model(**job["model"]), "cluster": Cluster(**cluster | parts)})
        return Planned(job, Keys(**plan["keys"]), list(plan["overrides"]))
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
            f"{os.path.relpath(file)} is not as `orch plan --write-grid` writes it: {cause}. Write it again, or for "
            "any other grid, see `orch ls`."
        ) from None
