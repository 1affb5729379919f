from typing import Annotated

from typer import Option

from . import modes as m
from . import options as o


def eval_(
    sig: m.Sig,
    overrides: m.Overrides = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE...", help="Files or folders to evaluate on. By default, the XP's own."
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="What the result is called. By default, after the file.")
    ] = None,
    weights: m.Weights = None,
    code: m.Code = None,
    distributed: Annotated[
        bool, Option("--ddp", "-d", help="A rank per GPU, or 2 CPU ranks without one.")
    ] = False,
    ranks: Annotated[
        int | None, Option("--nproc-per-node", min=1, help="How many ranks. Implies -d.")
    ] = None,
    submit: m.Submit = False,
    backend: o.Backend = None,
    gpus: o.Gpus = None,
    partition: o.Partition = None,
    comment: o.Comment = None,
    constraint: o.Constraint = None,
    no_wait: m.NoWait = False,
    as_json: o.AsJson = False,
) -> None:
    """Evaluate a trained XP, and record the result with it.

    \b
    orch eval 3eb9 --data test.jsonl
    orch eval 3eb9 --weights last --gpus 4
    orch ls --sort eval.test.loss
    """
    from ..modes.api import evaluate
    from ..reports.info import metrics_text

    slurm = {"gpus": gpus, "partition": partition, "comment": comment, "constraint": constraint}
    shared = m.shared(overrides, weights, code, submit, no_wait, backend, **slurm)
    with m.results_only() as results:
        result = evaluate(sig, data or (), name=name, distributed=ranks or distributed, **shared)
        text = None
        if done := result.done:
            text = f"XP {result.sig} eval.{done.name}: {metrics_text(done.metrics)}, {done.source_text}"
        m.print_result(result, text, as_json, results)
