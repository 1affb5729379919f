"""`orch plan`."""

import os
import shlex
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ...errors import UsageError
from ...text import count, say
from .. import options
from ..app import command
from ..shells import known
from ..streams import print_json

if TYPE_CHECKING:
    from ...planner.report import LayoutPlan


def _number(help: str) -> Any:
    return Option(metavar="N", help=help)


def _text(metavar: str, help: str, *sources: known.Source) -> Any:
    return Option(metavar=metavar, help=help, autocompletion=known.offer(*sources))


def _numbers(help: str) -> Any:
    return Option(metavar="N,...", help=help)


@dataclass
class PlanFlags:
    """The keyword arguments of `orchestrator.plan`. None leaves one at its default there."""

    model: Annotated[
        str | None,
        _text("NAME|FILE.json", "A built-in name, or a Hugging Face config.json.", known.models),
    ] = None
    gpus: Annotated[int | None, Option("--gpus", "-g", metavar="N", help="GPUs in total.")] = None
    gpu: Annotated[str | None, _text("NAME", "Their kind. By default h100-80gb.", known.gpus)] = (
        None
    )
    seq_len: Annotated[int | None, _number("Tokens in a sequence.")] = None
    global_batch: Annotated[int | None, _number("Sequences in a step, over all GPUs.")] = None
    tokens: Annotated[str | None, _number("Tokens to train on, such as 300B.")] = None
    days: Annotated[str | None, _number("Without --model, propose one that trains in these.")] = (
        None
    )
    vocab: Annotated[int | None, _number("The proposed model's vocabulary. By default 32000.")] = (
        None
    )
    tp: Annotated[str | None, _numbers("Try only these degrees of tensor parallelism.")] = None
    pp: Annotated[str | None, _numbers("Of pipeline parallelism.")] = None
    cp: Annotated[str | None, _numbers("Of context parallelism.")] = None
    ep: Annotated[str | None, _numbers("Of expert parallelism.")] = None
    interleave: Annotated[str | None, _numbers("Stages on each rank of a pipeline.")] = None
    micro_batch: Annotated[str | None, _numbers("Sequences in a forward pass.")] = None
    sharding: Annotated[
        str | None, _text("none|zero1|zero2|zero3", "One or several, with commas.")
    ] = None
    recompute: Annotated[
        str | None, _text("none|selective|full", "One or several, with commas.")
    ] = None
    min_model_parallel: Annotated[int | None, _number("The least tp x pp x cp x ep.")] = None
    max_model_parallel: Annotated[int | None, _number("The most.")] = None
    mode: Annotated[
        str | None,
        _text("pretrain|finetune|lora", "lora trains adapters, and the others all weights."),
    ] = None
    lora_rank: Annotated[int | None, _number("The adapters' rank. By default 16.")] = None
    precision: Annotated[str | None, _text("bf16|fp8|fp32", "By default bf16.")] = None
    trainer: Annotated[
        str | None, _text("generic|lm", "Count memory as Megatron's kind does, or orch's recipe.")
    ] = None
    flash_attention: Annotated[
        bool | None, Option(help="Whether the trainer has it. By default it does.")
    ] = None
    sequence_parallel: Annotated[bool | None, Option(help="The same, along with tp.")] = None
    gpus_per_node: Annotated[
        int | None, _number("GPUs that share the fast links. By default 8.")
    ] = None
    interconnect: Annotated[
        str | None, _text("NAME", "Between nodes, such as ib-ndr.", known.interconnects)
    ] = None
    hardware: Annotated[str | None, _text("FILE.toml", "More GPUs and interconnects.")] = None
    write_grid: Annotated[str | None, _text("NAME", "Write a grid of trials for the best.")] = None
    keys: Annotated[str | None, _text("FILE.yaml", "The config keys of your own trainer.")] = None
    trials: Annotated[int | None, _number("How many layouts get a trial. By default 4.")] = None
    steps: Annotated[int | None, _number("Of each trial. By default 20.")] = None
    minutes: Annotated[int | None, _number("The time limit of each. By default 15.")] = None


@command()
def plan(
    overrides: Annotated[
        list[str] | None,
        Argument(help="Hydra overrides, such as optim.lr=0.01.", show_default=False),
    ] = None,
    *,
    flags: PlanFlags,
    everything: Annotated[
        bool, Option("--all", help="Show every layout, also those that don't fit.")
    ] = False,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=1, metavar="N", help="Show only so many.")
    ] = None,
    as_json: options.AsJson = False,
    results: Annotated[
        str | None, _text("NAME", "Rank that grid's trials as measured.", known.grid_files)
    ] = None,
    warmup: Annotated[int | None, _number("Steps that --results leaves out. By default 5.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print the results as CSV.")] = False,
) -> None:
    """Choose a parallel layout or a model size, from estimates of memory and time.

    Without --model or --days, the model is the one in the project's config.

    \b
    orch plan --model llama3-8b --gpus 64 --gpu h100-80gb --seq-len 8192 --global-batch 128
    orch plan --days 7 --gpus 64 --tokens 300B
    orch plan model=base --gpus 8 --write-grid trials
    orch plan --results trials
    """
    from ...planner import api

    keywords = _given(**asdict(flags))
    if results is not None:
        strays = _given(**keywords, all=everything or None, limit=limit)
        if strays or overrides:
            stray = _flag(min(strays)) if strays else "An override"
            raise UsageError(
                f"{stray} makes a plan, and --results reads one's trials. Leave one out."
            )
        _print_results(results, warmup, as_json, as_csv)
        return
    _refuse_without("results", warmup=warmup, csv=as_csv or None)
    if flags.write_grid is None:
        _refuse_without("write_grid", trials=flags.trials, steps=flags.steps, minutes=flags.minutes)
    _print_plan(api.plan(overrides=overrides or [], **keywords), everything, limit, as_json)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _refuse_without(needed: str, **values: Any) -> None:
    """Refuse those of the options that are given, since the option `needed` is not."""
    if strays := _given(**values):
        raise UsageError(
            f"{_flag(min(strays))} is for {_flag(needed)} NAME. Add that, or leave it out."
        )


def _print_plan(result: "LayoutPlan", everything: bool, limit: int | None, as_json: bool) -> None:
    if as_json:
        print_json(result.record(everything, limit))
        if result.advice:
            say(result.why_not())
        for note in result.notes:
            say(note)
    else:
        print(result.to_text(everything, limit), flush=True)
    if grid := result.grid:
        name = shlex.quote(grid.name)
        say(f"\nWrote {count(grid.trials, 'trial')} to {os.path.relpath(grid.file)}.")
        say(f"Next: orch grid {name}; orch plan --results {name}")


def _print_results(grid: str, warmup: int | None, as_json: bool, as_csv: bool) -> None:
    from ...planner.results import plan_results

    if as_json and as_csv:
        raise UsageError("--json and --csv each print the whole answer. Use one of them.")
    results = plan_results(grid, **_given(warmup=warmup))
    if as_json:
        print_json(results.record())
    elif as_csv:
        print(results.to_csv(), end="")
    else:
        print(results)
    if not results.ranked:
        raise Exit(1)
