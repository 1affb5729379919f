"""`orch sync`."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ...text import count, printable, say, some
from .. import options
from ..app import command
from ..streams import print_json

if TYPE_CHECKING:
    from ...trackers.sync import Synced


@command()
def sync(
    targets: options.Targets = None,
    to: Annotated[
        list[str] | None,
        Option(
            metavar="tensorboard|wandb|mlflow",
            help="One or more. By default, each XP's logging.trackers.",
        ),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on until no XP is pending or running.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Check the runs of XPs that haven't changed, too.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Send XPs to TensorBoard, W&B or MLflow. Only what is missing there is sent.

    \b
    orch sync --to tensorboard
    orch sync my_grid --to wandb,mlflow --follow
    """
    from ...trackers import sync as api

    reported: set[tuple[str | None, str | None]] = set()

    def report_new_cause(run: "Synced") -> None:
        if follow and run.message and (run.tracker, run.message) not in reported:
            reported.add((run.tracker, run.message))
            _say_causes([run])

    if follow:
        say("Following until no XP is pending or running. Ctrl-C stops this, and no job.")
    runs = api.sync(
        *(targets or ()), to=to or [], follow=follow, force=force, report=report_new_cause
    )
    _say_causes([run for run in runs if (run.tracker, run.message) not in reported])
    if as_json:
        print_json([run.record() for run in runs])
    elif runs:
        for tracker in dict.fromkeys(run.tracker for run in runs if run.tracker):
            print(_summary(tracker, [run for run in runs if run.tracker == tracker]))
    else:
        say("No XPs.")
    if any(run.result == api.FAILED for run in runs):
        raise Exit(1)


def _say_causes(runs: "list[Synced]") -> None:
    """Say why XPs were not sent. Those with the same cause share a line."""
    sigs_by_cause = defaultdict(list)
    for run in runs:
        if run.message:
            sigs_by_cause[run.result, run.tracker, run.message].append(run.sig)
    for (result, tracker, message), sigs in sigs_by_cause.items():
        prefix = "error: " if result == "failed" else ""
        destination = f" to {tracker}" if tracker else ""
        say(f"{prefix}{some(sigs)} not sent{destination}: {message}")


def _summary(tracker: str, runs: "list[Synced]") -> str:
    """Return a line such as `mlflow: 2 sent (40 points, 0 media files), 1 unchanged in URL`."""
    points = count(sum(run.points for run in runs), "point")
    media = count(sum(run.media for run in runs), "media file")
    parts = [
        f"{number:,} sent ({points}, {media})" if result == "sent" else f"{number:,} {result}"
        for result, number in Counter(run.result for run in runs).items()
    ]
    where = next((f" in {run.destination}" for run in runs if run.destination), "")
    return printable(f"{tracker}: {', '.join(parts)}{where}")
