import re
from typing import Annotated

from typer import Argument, Option

from ..errors import UsageError
from . import modes as m
from . import options as o


def export(
    sig: m.Sig,
    output: Annotated[
        str | None, Argument(metavar="OUT", help="A new folder, or a file that ends in .pt2.")
    ] = None,
    overrides: m.Overrides = None,
    weights: m.Weights = None,
    code: m.Code = None,
    format: Annotated[
        str | None, Option(metavar="safetensors|pt2", help="pt2 is a torch.export program.")
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Only LoRA's adapter, in place of the merged model.")
    ] = False,
    force: m.Force = False,
    submit: m.Submit = False,
    backend: o.Backend = None,
    gpus: o.Gpus = None,
    partition: o.Partition = None,
    comment: o.Comment = None,
    constraint: o.Constraint = None,
    no_wait: m.NoWait = False,
    as_json: o.AsJson = False,
) -> None:
    """Write a trained XP's model, for use without orch.

    \b
    orch export 3eb9 my_model
    orch export 3eb9 my_program --format pt2 --weights ema
    """
    if output is None or re.fullmatch(r"[0-9a-f]{8,40}|(?=.*[0-9])[0-9a-f]{4,7}", output):
        sigs = " ".join(filter(None, [sig, output, *(overrides or [])]))
        raise UsageError(
            f"What `dora export` does is called `share` here: orch share {sigs}\n"
            f"To export the model, give a path for it: orch export {sig} ./{output or 'my_model'}"
        )
    if re.match(r"--|[+~]*[A-Za-z_][\w.]*=[^/]*$", output):
        raise UsageError(
            f"{output} stands where the output's path belongs. Write orch export SIG OUT [OVERRIDES]."
        )
    from ..modes import api

    slurm = {"gpus": gpus, "partition": partition, "comment": comment, "constraint": constraint}
    shared = m.shared(overrides, weights, code, submit, no_wait, backend, **slurm)
    with m.results_only() as results:
        result = api.export(sig, output, format=format, adapter=adapter, force=force, **shared)
        text = (
            f"Exported the {result.done.weights_text} to {result.output}" if result.done else None
        )
        m.print_result(result, text, as_json, results)
