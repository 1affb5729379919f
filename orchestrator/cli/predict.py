from typing import Annotated

from typer import Option

from ..text import count, say
from . import modes as m
from . import options as o


def predict(
    sig: m.Sig,
    inputs: Annotated[
        list[str],
        Option(
            "--input",
            "-i",
            metavar="TEXT|FILE|FOLDER...",
            help="One or more, or - for the standard input's lines.",
        ),
    ],
    overrides: m.Overrides = None,
    text: Annotated[
        bool, Option("--text", help="Take the inputs as text, even if they look like paths.")
    ] = False,
    batch_size: Annotated[
        int | None, Option(help="Inputs at a time. By default, the config's batch size.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="In place of stdout.")
    ] = None,
    force: m.Force = False,
    weights: m.Weights = None,
    code: m.Code = None,
    submit: m.Submit = False,
    backend: o.Backend = None,
    gpus: o.Gpus = None,
    partition: o.Partition = None,
    comment: o.Comment = None,
    constraint: o.Constraint = None,
    no_wait: m.NoWait = False,
) -> None:
    """Run a trained XP on new inputs, and print a line of JSON for each.

    \b
    orch predict 3eb9 --input "The first" "The second"
    orch predict 3eb9 --input prompts.jsonl --output answers.jsonl --gpus 1
    """
    from ..errors import UsageError
    from ..modes import api

    output = None if output == "-" else output
    if no_wait and output is None:
        raise UsageError(
            "With --no-tail, nobody is there to print the predictions. Add --output FILE."
        )
    slurm = {"gpus": gpus, "partition": partition, "comment": comment, "constraint": constraint}
    shared = m.shared(overrides, weights, code, submit, no_wait, backend, **slurm)
    with m.results_only() as results:
        to = results if output is None else output
        result = api.predict(
            sig, inputs, output=to, batch_size=batch_size, text=text, force=force, **shared
        )
    if output and result.count:
        say(f"Wrote {count(result.count, 'prediction')} to {result.output}.")
