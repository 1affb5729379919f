import os
import shlex
import sys
from typing import Annotated, Any

from typer import Context, Option

from ..errors import UsageError
from ..text import count, say
from . import options as o

_OF_RESULTS = ("warmup", "as_csv")
_OF_TRIALS = ("trials", "steps", "minutes")


def _number(text: str, default: Any = None) -> Any:
    return Option(metavar="N", help=text + f" By default {default}." * (default is not None))


def _values(text: str, metavar: str = "N,...") -> Any:
    return Option(metavar=metavar, help=text)


def _flag(name: str) -> str:
    return {"overrides": "An override", "everything": "--all"}.get(
        name, f"--{name.removeprefix('as_')}"
    ).replace("_", "-")


def _print_results(name: str, as_json: bool, as_csv: bool = False, **given: Any) -> None:
    from ..planner.results import plan_results

    if others := given.keys() - {"warmup"}:
        raise UsageError(
            f"{_flag(min(others))} makes a plan, and --results reads one's trials. Leave one out."
        )
    if as_json and as_csv:
        raise UsageError("--json and --csv each print the whole answer. Use one of them.")
    results = plan_results(name, **given)
    if as_json:
        o.print_json(results.record())
    else:
        print(results.to_csv() if as_csv else f"{results}\n", end="")
    if not results.ranked:
        sys.exit(1)


def plan(
    context: Context,
    overrides: o.Overrides = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME|FILE.json", help="A built-in name, or a Hugging Face config.json."),
    ] = None,
    gpus: Annotated[int | None, Option("--gpus", "-g", metavar="N", help="GPUs in total.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Their kind. By default h100-80gb.")
    ] = None,
    seq_len: Annotated[int | None, _number("Tokens in a sequence.")] = None,
    global_batch: Annotated[int | None, _number("Sequences in a step, over all GPUs.")] = None,
    tokens: Annotated[
        str | None, Option(metavar="N", help="Tokens to train on, such as 300B.")
    ] = None,
    days: Annotated[
        str | None, Option(metavar="N", help="Without --model, propose one that trains in these.")
    ] = None,
    vocab: Annotated[int | None, _number("The proposed model's vocabulary.", 32_000)] = None,
    tp: Annotated[str | None, _values("Try only these degrees of tensor parallelism.")] = None,
    pp: Annotated[str | None, _values("Of pipeline parallelism.")] = None,
    cp: Annotated[str | None, _values("Of context parallelism.")] = None,
    ep: Annotated[str | None, _values("Of expert parallelism.")] = None,
    interleave: Annotated[str | None, _values("Stages on each rank of a pipeline.")] = None,
    micro_batch: Annotated[str | None, _values("Sequences in a forward pass.")] = None,
    sharding: Annotated[
        str | None, _values("One or several, with commas.", "none|zero1|zero2|zero3")
    ] = None,
    recompute: Annotated[
        str | None, _values("One or several, with commas.", "none|selective|full")
    ] = None,
    min_model_parallel: Annotated[int | None, _number("The least tp x pp x cp x ep.")] = None,
    max_model_parallel: Annotated[int | None, _number("The most.")] = None,
    mode: Annotated[
        str | None,
        _values("lora trains adapters, and the others all weights.", "pretrain|finetune|lora"),
    ] = None,
    lora_rank: Annotated[int | None, _number("The adapters' rank.", 16)] = None,
    precision: Annotated[str | None, _values("By default bf16.", "bf16|fp8|fp32")] = None,
    trainer: Annotated[
        str | None, _values("Count memory as Megatron's kind does, or orch's recipe.", "generic|lm")
    ] = None,
    flash_attention: Annotated[
        bool | None, Option(help="Whether the trainer has it. By default it does.")
    ] = None,
    sequence_parallel: Annotated[bool | None, Option(help="The same, along with tp.")] = None,
    gpus_per_node: Annotated[int | None, _number("GPUs that share the fast links.", 8)] = None,
    interconnect: Annotated[
        str | None, Option(metavar="NAME", help="Between nodes, such as ib-ndr.")
    ] = None,
    hardware: Annotated[
        str | None, Option(metavar="FILE.toml", help="More GPUs and interconnects.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Show every layout, also those that don't fit.")
    ] = False,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=1, metavar="N", help="Show only so many.")
    ] = None,
    as_json: o.AsJson = False,
    write_grid: Annotated[
        str | None, Option(metavar="NAME", help="Write a grid of trials for the best.")
    ] = None,
    keys: Annotated[
        str | None, Option(metavar="FILE.yaml", help="The config keys of your own trainer.")
    ] = None,
    trials: Annotated[int | None, _number("How many layouts get a trial.", 4)] = None,
    steps: Annotated[int | None, _number("Of each trial.", 20)] = None,
    minutes: Annotated[int | None, _number("The time limit of each.", 15)] = None,
    results: Annotated[
        str | None, Option(metavar="NAME", help="Rank that grid's trials as measured.")
    ] = None,
    warmup: Annotated[int | None, _number("Steps that --results leaves out.", 5)] = None,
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
    unset = {"overrides": overrides, "everything": everything, "as_csv": as_csv}
    given = {
        name: value
        for name, value in context.params.items()
        if value is not None and unset.get(name, True)
    }
    del given["as_json"]
    if results is not None:
        return _print_results(given.pop("results"), as_json, **given)
    for names, needed in ((_OF_RESULTS, "results"), (_OF_TRIALS, "write_grid")):
        if needed not in given and (stray := given.keys() & names):
            raise UsageError(
                f"{_flag(min(stray))} is for {_flag(needed)} NAME. Add that, or leave it out."
            )
    from ..planner import api

    found = api.plan(
        **{name: value for name, value in given.items() if name not in ("everything", "limit")}
    )
    if as_json:
        o.print_json(found.record(everything, limit))
    else:
        print(found.to_text(everything, limit), flush=True)
    for note in ([found.why_not()] if found.advice else []) + found.notes if as_json else []:
        say(note)
    if grid := found.grid:
        name = shlex.quote(grid.name)
        say(f"\nWrote {count(grid.trials, 'trial')} to {os.path.relpath(grid.file)}.")
        say(f"Next: orch grid {name}; orch plan --results {name}")
