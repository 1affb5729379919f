from typing import Annotated

from typer import Argument, Exit, Option

from ..text import say
from . import options as o


def run(
    arguments: Annotated[
        list[str] | None, Argument(metavar="[OVERRIDES] [TORCHRUN OPTIONS]", help="Such as optim.lr=0.01.")
    ] = None,
    distributed: Annotated[bool, Option("--ddp", "-d", help="A rank per GPU, or 2 CPU ranks without one.")] = False,
    from_sig: o.FromSig = None,
    clear: o.Clear = False,
    on_drift: o.OnDrift = None,
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,
) -> None:
    """Run one XP in the foreground, where a debugger works.

    Any option of torchrun, such as --nproc-per-node, --nnodes or --rdzv-endpoint, implies -d.

    \b
    orch run optim.lr=0.01
    orch run -d --nproc-per-node 4
    orch run -f 3eb9 seed=2
    """
    from ..grid import foreground
    from ..grid.torchrun_options import split_arguments
    from ..tracking.report import outcome_text

    overrides, options = split_arguments(arguments or [], ["--ddp", "--from-sig", "--clear", "--on-drift"])
    torchrun = [name if value is None else f"{name}={value}" for name, value in options.items()]
    status = foreground.run(
        overrides, from_sig=from_sig, distributed=distributed, torchrun=torchrun, clear=clear, on_drift=on_drift
    )
    if status is None:
        return
    say(outcome_text(status))
    if status.state == "cancelled":
        say("The same command goes on from where it stopped.")
        raise Exit(o.INTERRUPTED)
    if status.state != "completed":
        raise Exit(2 if status.reason == "bad config" else 1)
