"""`orch plan`: from the options to a job, and from the job to ranked layouts."""

import math
import os
from bisect import bisect_left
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
from .hardware import Hardware
from .inputs import Several, as_amount, as_choice, as_integer, as_list
from .job import LORA_RANK, RECOMPUTATIONS, SHARDINGS, Precision, TrainerKind, TrainingJob
from .keys import SHAPE, read_keys
from .models import Model, round_up
from .report import LayoutPlan, in_short
from .search import NUMBERED, Space, fastest_fitting, left_out, rank, why_none
from .trainer import ProjectTrainer, as_lm_builds
from .trials import WARMUP_STEPS, TrialOptions, write_trials

PathLike = str | os.PathLike[str]
DEFAULT_SEQ_LEN = 4096
DEFAULT_ENCODER_SEQ_LEN = 512
DEFAULT_BATCH_TOKENS = 1 << 22
DEFAULT_VOCAB = 32_000
MODES = ("pretrain", "finetune", "lora")


def _hardware(project: Project | PathLike | None, file: PathLike | None) -> Hardware:
    """Return the built-in GPUs and interconnects, with the project's and the file's."""
    folder = project.root if isinstance(project, Project) else Path(project or ".")
    hardware = Hardware.known_in(folder)
    return hardware.add_file(Path(file)) if file else hardware


def _configured(trainer: ProjectTrainer | None, model_flag: str | None) -> dict[str, Any]:
    """Return the values from the project's config that stand in for options that are left out.

    If `model_flag` replaces the model that the config describes, only the overrides count.
    """
    if trainer is None:
        return {}
    if model_flag is None or not trainer.has_shape_keys:
        return {"gpus": trainer.config.get("slurm.gpus"), **trainer.values}
    overridden = trainer.overridden()
    if clash := [key for name in SHAPE if name in overridden for key in trainer.keys.names(name)]:
        raise UsageError(
            f"{model_flag} decides the model's shape, and an override sets {clash[0]}. "
            "Leave one out."
        )
    return overridden


def _job_sizes(model: Model, sizes: dict[str, Any]) -> tuple[int, int, int]:
    """Return `gpus`, `seq_len` and `global_batch`, with defaults for those not in `sizes`."""
    if "gpus" not in sizes:
        raise UsageError("The number of GPUs is missing. Add it, as in --gpus 8.")
    gpus = as_integer("gpus", sizes["gpus"])
    usual_length = DEFAULT_SEQ_LEN if model.kind == "decoder" else DEFAULT_ENCODER_SEQ_LEN
    seq_len = as_integer("seq_len", sizes.get("seq_len", model.positions or usual_length))
    usual_batch = round_up(math.ceil(DEFAULT_BATCH_TOKENS / seq_len), gpus)
    return gpus, seq_len, as_integer("global_batch", sizes.get("global_batch", usual_batch))


def _given(**options: Any) -> dict[str, Any]:
    """Return the options that aren't None."""
    return {name: value for name, value in options.items() if value is not None}


def _lora_rank(mode: str | None, given: int | None, configured: int) -> int:
    """Return the adapters' rank, which is 0 if all weights train."""
    mode = mode and as_choice("mode", mode, MODES)
    if given is not None and mode not in (None, "lora"):
        raise UsageError(
            f"--lora-rank is for --mode lora, and --mode {mode} trains all weights. Leave one out."
        )
    if given is not None:
        return as_integer("lora_rank", given)
    if mode == "lora":
        return configured or LORA_RANK
    return configured if mode is None else 0


def _space(values: dict[str, Any], least: int, most: int | None) -> Space:
    """Return the layouts to try, from each field's values and the bounds on model parallelism."""
    choices = {"sharding": SHARDINGS, "recompute": RECOMPUTATIONS}
    lists: dict[str, Any] = {
        name: as_list(name, values.get(name), choices.get(name, ()))
        for name in (*NUMBERED, *choices)
    }
    return Space(
        **lists,
        min_model_parallel=as_integer("min_model_parallel", least),
        max_model_parallel=None if most is None else as_integer("max_model_parallel", most),
    )


def _propose(
    job: TrainingJob, space: Space, vocab: int, days: float, tokens: float | None
) -> Model:
    """Return the largest model that trains in `days`, or say why not even the smallest does."""

    def days_for(model: Model) -> float:
        best = fastest_fitting(replace(job, model=model), space)
        return sizing.days_of(best, tokens or sizing.optimal_tokens(model)) if best else math.inf

    models = sizing.ladder(vocab)
    first_too_slow = bisect_left(models, True, key=lambda model: days_for(model) > days)
    if first_too_slow:
        return models[first_too_slow - 1]
    needed = days_for(models[0])
    why = (
        f"takes {needed:.3g} days, and --days is {days:g}. Give more days or GPUs, or fewer tokens"
    )
    if needed == math.inf:
        why = (
            "has no layout that fits. "
            "Leave out the options that narrow the layouts, or change the batch"
        )
    raise UsageError(f"Even a model of {in_short(models[0].parameters)} parameters {why}.")


def _rank_layouts(
    job: TrainingJob, asked: Space, trainer: ProjectTrainer | None, hardware: Hardware
) -> LayoutPlan:
    """Rank the layouts that were `asked` for and that the trainer can run."""
    model = job.model
    notes = []
    if job.trainer == "lm":
        job = replace(job, model=as_lm_builds(model))
    elif 0 < model.positions < job.seq_len:
        notes.append(
            f"{model.name} has {model.positions:,} learned positions, "
            f"too few for --seq-len {job.seq_len}."
        )
    if job.model != model:
        notes.append(
            f"The lm recipe can't build {model.name} ({count(model.parameters, 'parameter')}) "
            "exactly, so this is its nearest: gated MLPs, no biases, rotary positions and a head "
            "of its own."
        )
    space = _narrowed(asked, trainer)
    estimates = rank(job, space)
    if not estimates:
        reasons = "".join(f"\n  - {reason}" for reason in why_none(job, space))
        raise UsageError(f"No layout is possible:{reasons}")
    result = LayoutPlan(job, estimates, notes=notes + left_out(job, asked, estimates))
    if not result.fitting:
        result.advice = what_would_fit(job, space, _narrowed(Space(), trainer), hardware)
    return result


def _narrowed(space: Space, trainer: ProjectTrainer | None) -> Space:
    return trainer.narrowed(space) if trainer else space


def _add_trials(result: LayoutPlan, trainer: ProjectTrainer, options: TrialOptions) -> None:
    """Write a grid of trials for the plan's best layouts, and note it in the plan."""
    if not result.fitting:
        raise UsageError(f"There are no trials to write. {result.why_not()}")
    configured = trainer.job_fields()
    for name, flag, key in (
        ("precision", "--precision", "dtype"),
        ("lora_rank", "--mode", "model.lora.*"),
    ):
        if configured and getattr(result.job, name) != configured[name]:
            raise UsageError(
                f"{flag} asks for what the project's config doesn't do, so the trials wouldn't "
                f"either. Leave it out, and if the recipe has it, give {key} as an override."
            )
    if options.sets_shape and not trainer.has_shape_keys:
        result.notes.append(
            "The trials train the project's own model, "
            f"which is taken to be {result.job.model.name}."
        )
    if options.steps <= WARMUP_STEPS:
        result.notes.append(
            f"--results leaves out {WARMUP_STEPS} steps. For trials this short, give it --warmup 1."
        )
    result.grid = write_trials(trainer, result.fitting[: options.count], options)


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
) -> LayoutPlan:
    """Estimate the memory and speed of a training job's parallel layouts, as `orch plan` does.

    `tp` to `recompute` each take one value, a list or text such as "1,2,4", and try only those.

    Args:
        model: A built-in model's name, or a Hugging Face config.json or its folder. Without it,
            the model is the project's own, or with `days`, the largest that those train.
        overrides: Overrides of the project's config.
        gpus: How many GPUs there are in all. By default, the config's `slurm.gpus`.
        gpu: Their kind.
        seq_len: Tokens in a sequence.
        global_batch: Sequences in a step, over all GPUs.
        tokens: How many tokens to train on, such as "300B".
        days: How long the training may take.
        vocab: The vocabulary of the model that `days` proposes.
        tp: Degrees of tensor parallelism.
        pp: Degrees of pipeline parallelism.
        cp: Degrees of context parallelism.
        ep: Degrees of expert parallelism.
        interleave: Stages on each rank of a pipeline.
        micro_batch: Sequences in a forward pass.
        sharding: Any of "none", "zero1", "zero2" and "zero3".
        recompute: Any of "none", "selective" and "full".
        min_model_parallel: The least tp x pp x cp x ep.
        max_model_parallel: The most tp x pp x cp x ep.
        mode: "pretrain" or "finetune", which train all weights, or "lora".
        lora_rank: The rank of LoRA's adapters.
        precision: "bf16", "fp8" or "fp32".
        trainer: Count memory as Megatron's kind uses it ("generic"), or as the recipe "lm" does.
        flash_attention: Whether the trainer has flash attention.
        sequence_parallel: Whether the trainer has sequence parallelism along with `tp`.
        gpus_per_node: How many GPUs share the fast links.
        interconnect: The kind of link between nodes, such as "ib-ndr".
        hardware: A TOML file with more GPUs and interconnects.
        write_grid: The name of a grid to write, with short trials of the best layouts.
        keys: A YAML file that gives the config keys of a trainer that isn't a solver.
        trials: How many layouts get a trial.
        steps: The steps of each trial.
        minutes: The time limit of each trial.
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        The ranked layouts. `print` shows them, and `record()` gives their JSON.

    Raises:
        UsageError: If an argument is wrong, or no layout is valid. If the valid ones merely don't
            fit, the result has advice.
    """
    tokens = None if tokens is None else as_amount("tokens", tokens, 1e18)
    days = None if days is None else as_amount("days", days, 1e4)
    is_proposal = model is None and days is not None
    is_projects_model = model is None and days is None
    project_trainer = None
    if is_projects_model or overrides or keys or write_grid is not None:
        trainer_keys = read_keys(Path(keys)) if keys else None
        project_trainer = ProjectTrainer(find_project(project), overrides, trainer_keys)
    if vocab is not None and not is_proposal:
        raise UsageError(
            "--vocab is for the model that --days proposes, and this one has its own. Leave it out."
        )

    if model is not None:
        shape, model_flag = find_model(os.fspath(model)), "--model"
    elif project_trainer and is_projects_model:
        shape, model_flag = project_trainer.model(), None
    else:
        shape, model_flag = Model(), "--days"  # A placeholder, until the job is known.
    configured = {
        name: value for name, value in _configured(project_trainer, model_flag).items() if value
    }
    sizes = configured | _given(gpus=gpus, seq_len=seq_len, global_batch=global_batch)
    gpus, seq_len, global_batch = _job_sizes(shape, sizes)
    known_hardware = _hardware(project, hardware)
    per_node = None if gpus_per_node is None else as_integer("gpus_per_node", gpus_per_node)
    usual = project_trainer.job_fields() if project_trainer else {}
    precision = precision or usual.get("precision", "bf16")
    job = TrainingJob(
        shape,
        known_hardware.cluster(gpu, gpus, per_node, interconnect),
        seq_len,
        global_batch,
        precision=as_choice("precision", precision, get_args(Precision)),
        lora_rank=_lora_rank(mode, lora_rank, usual.get("lora_rank", 0)),
        trainer=as_choice(
            "trainer", trainer or usual.get("trainer", "generic"), get_args(TrainerKind)
        ),
        ema=usual.get("ema", False),
        flash_attention=flash_attention,
        sequence_parallel=sequence_parallel,
        paired=usual.get("paired", False),
    )
    job.check()

    values = project_trainer.overridden() if project_trainer else {}
    values |= _given(tp=tp, pp=pp, cp=cp, ep=ep, interleave=interleave, micro_batch=micro_batch)
    values |= _given(sharding=sharding, recompute=recompute)
    space = _space(values, min_model_parallel, max_model_parallel)
    if is_proposal and days:
        vocab = as_integer("vocab", DEFAULT_VOCAB if vocab is None else vocab, 256)
        shape = _propose(job, _narrowed(space, project_trainer), vocab, days, tokens)
        tokens = tokens or sizing.optimal_tokens(shape)
    result = _rank_layouts(replace(job, model=shape), space, project_trainer, known_hardware)
    result = replace(result, tokens=tokens, days=days, is_proposal=is_proposal)

    if project_trainer and write_grid is not None:
        options = TrialOptions(
            write_grid,
            count=as_integer("trials", trials),
            steps=as_integer("steps", steps, 2),
            minutes=as_integer("minutes", minutes),
            sets_shape=not is_projects_model,
        )
        _add_trials(result, project_trainer, options)
    return result
