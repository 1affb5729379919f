"""`orch plan`: from the options to a job, and from the job to ranked layouts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ..errors import UsageError
from ..project.discovery import find_project
from ..project.project import Project
from ..text import count
from . import sizing
from .advice import what_would_fit
from .catalog import find_model
from .estimates import Estimate
from .hardware import Hardware
from .inputs import Several, amount, several, whole, word
from .job import LORA_RANK, RECOMPUTATIONS, SHARDINGS, Counting, Job, Precision
from .keys import SHAPE, read_keys
from .models import Model
from .report import Plan, in_short
from .search import Space, left_out, rank, why_none
from .trainer import Trainer, as_lm_builds
from .trials import WARMUP_STEPS, write_trials

PathLike = str | os.PathLike[str]
SEQ_LEN, ENCODER_SEQ_LEN, BATCH_TOKENS, VOCAB = 4096, 512, 1 << 22, 32_000
MODES = ("pretrain", "finetune", "lora")


def _hardware(project: Project | PathLike | None, file: PathLike | None) -> Hardware:
    hardware = Hardware.known_in(
        project.root if isinstance(project, Project) else Path(project or ".")
    )
    return hardware.add_file(Path(file)) if file else hardware


def _usual_length(model: Model) -> int:
    return model.positions or (SEQ_LEN if model.kind == "decoder" else ENCODER_SEQ_LEN)


def _propose(job: Job, space: Space, vocab: int, days: float, tokens: float | None) -> Model:
    def best_of(model: Model) -> Estimate | None:
        return next((one for one in rank(replace(job, model=model), space) if one.fits), None)

    if model := sizing.largest(vocab, days, tokens, best_of):
        return model
    smallest = sizing.ladder(vocab)[0]
    if best := best_of(smallest):
        needed = sizing.days_of(best, tokens or sizing.TOKENS_PER_PARAMETER * smallest.parameters)
        why = f"takes {needed:.3g} days, and --days is {days:g}. Give more days or GPUs, or fewer tokens"
    else:
        why = "has no layout that fits. Leave out the options that narrow the layouts, or change the batch"
    raise UsageError(f"Even a model of {in_short(smallest.parameters)} parameters {why}.")


def _lora_rank(mode: str | None, given: int | None, of_config: int) -> int:
    mode = mode and word("mode", mode, MODES)
    if given is not None and mode not in (None, "lora"):
        raise UsageError(
            f"--lora-rank is for --mode lora, and --mode {mode} trains all weights. Leave one out."
        )
    if given is not None:
        return whole("lora_rank", given)
    return of_config if mode is None else (of_config or LORA_RANK) * (mode == "lora")


def _require_as_configured(job: Job, own: Trainer) -> None:
    """A trial must train what was planned."""
    habits = own.habits()
    for name, flag, key in (
        ("precision", "--precision", "dtype"),
        ("lora_rank", "--mode", "model.lora.*"),
    ):
        if habits and getattr(job, name) != habits[name]:
            raise UsageError(
                f"{flag} asks for what the project's config doesn't do, so the trials wouldn't either. Leave it out, "
                f"and if the recipe has it, give {key} as an override."
            )


def plan(
    model: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    gpus: int | None = None,
    gpu: str = "h100-80gb",
    seq_len: int | None = None,
    global_batch: int | None = None,
    tokens: float | str | None = None,
    days: float | str | None = None,
    vocab: int | None = None,
    tp: Several = None,
    pp: Several = None,
    cp: Several = None,
    ep: Several = None,
    interleave: Several = None,
    micro_batch: Several = None,
    sharding: Several = None,
    recompute: Several = None,
    min_model_parallel: int = 1,
    max_model_parallel: int | None = None,
    mode: str | None = None,
    lora_rank: int | None = None,
    precision: str | None = None,
    trainer: str | None = None,
    flash_attention: bool = True,
    sequence_parallel: bool = True,
    gpus_per_node: int | None = None,
    interconnect: str | None = None,
    hardware: PathLike | None = None,
    write_grid: str | None = None,
    keys: PathLike | None = None,
    trials: int = 4,
    steps: int = 20,
    minutes: int = 15,
    project: Project | PathLike | None = None,
) -> Plan:
    """Rank the parallel layouts of a training job. The arguments are the options of `orch plan`.

    Without a `model` it is the project's own, or with `days`, the largest that those train.
    """
    tokens = None if tokens is None else amount("tokens", tokens, 1e18)
    days = None if days is None else amount("days", days, 1e4)
    proposes, own = model is None and days is not None, None
    if write_grid is not None or keys or overrides or (model is None and not proposes):
        own = Trainer(find_project(project), overrides, read_keys(Path(keys)) if keys else None)
    if vocab is not None and not proposes:
        raise UsageError(
            "--vocab is for the model that --days proposes, and this one has its own. Leave it out."
        )
    is_own = own is not None and model is None and not proposes
    shape = (
        own.model()
        if own and is_own
        else find_model(os.fspath(model))
        if model is not None
        else Model()
    )
    configured = pinned = own.overridden() if own else {}
    if own and (is_own or not own.keys.fields.keys() & set(SHAPE)):
        configured = {"gpus": own.config.get("slurm.gpus"), **own.values}
    elif own and (
        clash := [key for name in SHAPE if name in pinned for key in own.keys.names(name)]
    ):
        flag = "--days" if proposes else "--model"
        raise UsageError(
            f"{flag} decides the model's shape, and an override sets {clash[0]}. Leave one out."
        )
    if (gpus := configured.get("gpus") or None if gpus is None else gpus) is None:
        raise UsageError("The number of GPUs is missing. Add it, as in --gpus 8.")
    known, gpus = _hardware(project, hardware), whole("gpus", gpus)
    per_node = None if gpus_per_node is None else whole("gpus_per_node", gpus_per_node)
    seq_len = whole(
        "seq_len", configured.get("seq_len", _usual_length(shape)) if seq_len is None else seq_len
    )
    usual_batch = configured.get("global_batch", -(-BATCH_TOKENS // seq_len // gpus) * gpus)
    habits = own.habits() if own else {}
    counting = word(
        "trainer", trainer or ("lm" if own and own.is_lm else "generic"), get_args(Counting)
    )
    job = Job(
        shape,
        known.cluster(gpu, gpus, per_node, interconnect),
        seq_len,
        whole("global_batch", usual_batch if global_batch is None else global_batch),
        word("precision", precision or habits.get("precision", "bf16"), get_args(Precision)),
        _lora_rank(mode, lora_rank, habits.get("lora_rank", 0)),
        counting,
        habits.get("ema", False),
        flash_attention,
        sequence_parallel,
        paired=habits.get("paired", False),
    )
    job.check()
    numbers = {
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "ep": ep,
        "interleave": interleave,
        "micro_batch": micro_batch,
    }
    numbers = {
        name: pinned.get(name) if given is None else given for name, given in numbers.items()
    }
    space = Space(
        **dict[str, Any]({name: several(name, given) for name, given in numbers.items()}),
        sharding=several(
            "sharding", pinned.get("sharding") if sharding is None else sharding, SHARDINGS
        ),
        recompute=several(
            "recompute", pinned.get("recompute") if recompute is None else recompute, RECOMPUTATIONS
        ),
        min_model_parallel=whole("min_model_parallel", min_model_parallel),
        max_model_parallel=None
        if max_model_parallel is None
        else whole("max_model_parallel", max_model_parallel),
    )
    asked, (space, widest) = space, (own.narrowed(one) if own else one for one in (space, Space()))
    notes = []
    if 0 < shape.positions < seq_len and counting != "lm":
        notes.append(
            f"{shape.name} has {shape.positions:,} learned positions, too few for --seq-len {seq_len}."
        )
    if proposes and days:
        shape = _propose(
            job, space, whole("vocab", VOCAB if vocab is None else vocab, 256), days, tokens
        )
        tokens = tokens or sizing.TOKENS_PER_PARAMETER * shape.parameters
    job = replace(job, model=as_lm_builds(shape) if counting == "lm" else shape)
    if job.model != shape:
        notes.append(
            f"The lm recipe can't build {shape.name} ({count(shape.parameters, 'parameter')}) exactly, so this is its "
            "nearest: gated MLPs, no biases, rotary positions and a head of its own."
        )
    if not (estimates := rank(job, space)):
        raise UsageError(
            "No layout is possible:" + "".join(f"\n  - {one}" for one in why_none(job, space))
        )
    found = Plan(job, estimates, tokens, days, proposes, notes + left_out(job, asked, estimates))
    if not found.fitting:
        found.advice = what_would_fit(job, space, widest, known)
    if own and write_grid is not None:
        if not found.fitting:
            raise UsageError(f"There are no trials to write. {found.why_not()}")
        _require_as_configured(job, own)
        if not is_own and not own.keys.fields.keys() & set(SHAPE):
            found.notes.append(
                f"The trials train the project's own model, which is taken to be {shape.name}."
            )
        bounds = whole("steps", steps, 2), whole("minutes", minutes)
        if bounds[0] <= WARMUP_STEPS:
            found.notes.append(
                f"--results leaves out {WARMUP_STEPS} steps. For trials this short, give it --warmup 1."
            )
        found.grid = write_trials(
            write_grid, own, found.fitting[: whole("trials", trials)], not is_own, *bounds
        )
    return found
