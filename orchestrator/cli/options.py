"""The arguments and options that several commands share, each declared once."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from ..backends.registry import backend_names
from .shells import known

SIGNATURES = known.offer(known.signatures)
GRIDS_AND_SIGNATURES = known.offer(known.grids, known.signatures)

Sig = Annotated[
    str, Argument(help="A signature, the start of one, or a job id.", autocompletion=SIGNATURES)
]
Targets = Annotated[
    list[str] | None,
    Argument(
        metavar="[SIG|JOB_ID|GRID]...",
        help="Without one, all the project's XPs.",
        show_default=False,
        autocompletion=GRIDS_AND_SIGNATURES,
    ),
]
RecipeAndOverrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE] [OVERRIDES]",
        help="Such as sft optim.lr=0.01, or --optim.lr 0.01.",
        show_default=False,
        autocompletion=known.offer(known.recipes),
    ),
]
SubjectAndOverrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE|GRID|FILE.yaml] [OVERRIDES]",
        help="By default, the project's defaults.",
        show_default=False,
        autocompletion=known.offer(known.grid_files, known.recipes),
    ),
]
Config = Annotated[
    str | None,
    Option(
        "--config",
        metavar="NAME|FILE.yaml",
        help="A named config, or a file of settings.",
        autocompletion=known.offer_configs,
    ),
]
FromSig = Annotated[
    str | None,
    Option(
        "--from-sig",
        "-f",
        metavar="SIG",
        help="Start from this XP's overrides.",
        autocompletion=SIGNATURES,
    ),
]

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, Option("--csv", help="Print CSV.")]
AllRows = Annotated[
    bool, Option("--all", help="Print every row of a large table, in place of a summary.")
]
Where = Annotated[
    list[str] | None,
    Option("--where", "-w", metavar="CONDITION", help="Only the XPs for which this holds."),
]

DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Don't ask before cancelling or deleting.")]
Clear = Annotated[bool, Option("--clear", help="Delete the XP's folder and start afresh.")]
OnDrift = Annotated[
    str | None,
    Option(
        metavar="keep|accept",
        help="If the defaults have changed: keep the old config, or accept the new.",
    ),
]
OnStale = Annotated[
    str | None,
    Option(
        metavar="redo|keep",
        help="If a result is stale: train it again, or record that the change doesn't matter.",
    ),
]
Code = Annotated[
    str | None,
    Option(
        metavar="own|today",
        help="What an unfinished XP goes on with. By default its own code, unless that failed.",
    ),
]

Distributed = Annotated[
    bool, Option("--ddp", "-d", help="A rank per GPU, or 2 CPU ranks without one.")
]
Backend = Annotated[
    str | None,
    Option(
        help=f"One of {', '.join(backend_names())}. By default Slurm, if any. Also ORCH_BACKEND.",
        autocompletion=known.offer(known.backends),
    ),
]
Gpus = Annotated[int | None, Option("--gpus", "-g", help="GPUs in total; 0 for a CPU job.")]
Partition = Annotated[str | None, Option("--partition", "-p", help="Slurm partition.")]


@dataclass
class JobFlags:
    """Where a job runs and what it asks for."""

    backend: Backend = None
    gpus: Gpus = None
    partition: Partition = None
    comment: Annotated[str | None, Option("--comment", "-c", help="Slurm comment.")] = None
    constraint: Annotated[str | None, Option(help="Slurm constraint.")] = None

    def slurm(self) -> dict[str, Any]:
        """Return the `slurm.*` settings that the flags give."""
        names = ("gpus", "partition", "comment", "constraint")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
