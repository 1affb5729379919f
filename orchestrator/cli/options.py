"""Options and output that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..backends.registry import backend_names
from .output import INTERRUPTED as INTERRUPTED
from .output import print_json as print_json
from .output import print_records as print_records
from .output import print_requests as print_requests

if TYPE_CHECKING:
    from ..states.status import Status

Overrides = Annotated[
    list[str] | None, Argument(help="Hydra overrides, such as optim.lr=0.01.", show_default=False)
]
RecipeAndOverrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE] [OVERRIDES]",
        help="Such as sft optim.lr=0.01, or --optim.lr 0.01.",
        show_default=False,
    ),
]
Config = Annotated[
    str | None,
    Option("--config", metavar="NAME|FILE.yaml", help="A named config, or a file of settings."),
]
FromSig = Annotated[
    str | None, Option("--from-sig", "-f", metavar="SIG", help="Start from this XP's overrides.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AllRows = Annotated[
    bool, Option("--all", help="Print every row of a large table, in place of a summary.")
]
Backend = Annotated[
    str | None,
    Option(
        help=f"One of {', '.join(backend_names())}. By default Slurm, if any. Also ORCH_BACKEND."
    ),
]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")]
Script = Annotated[
    bool, Option("--script", help="A dry run that prints the jobs' scripts in place of the table.")
]
Retry = Annotated[bool, Option("--retry", "-r", help="Submit failed and cancelled XPs again.")]
Replace = Annotated[
    bool, Option("--replace", "-R", help="Replace pending and running jobs with new ones.")
]
ReplaceDone = Annotated[bool, Option("--replace-done", "-D", help="Submit completed XPs again.")]
Cancel = Annotated[bool, Option("--cancel", "-C", help="Cancel the jobs, and submit nothing.")]
Clear = Annotated[bool, Option("--clear", help="Delete the XP's folder and start afresh.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Don't ask before cancelling or deleting.")]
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
Gpus = Annotated[int | None, Option("--gpus", "-g", help="GPUs in total; 0 for a CPU job.")]
Partition = Annotated[str | None, Option("--partition", "-p", help="Slurm partition.")]
Comment = Annotated[str | None, Option("--comment", "-c", help="Slurm comment.")]
Constraint = Annotated[str | None, Option(help="Slurm constraint.")]


def slurm_flags(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def print_log(status: "Status", rank: int = 0, follow: bool = False) -> None:
    from ..states.logs import read_logs

    for text in read_logs(status, rank, follow):
        print(text, end="", flush=True)
