from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..text import count, printable, say, some
from . import options as o

if TYPE_CHECKING:
    from ..trackers.sync import Synced


def _summary(tracker: str, results: "list[Synced]") -> str:
    counts = Counter(one.result for one in results)
    points, media = sum(one.points for one in results), sum(one.media for one in results)
    amounts = f" ({count(points, 'point')}, {count(media, 'media file')})"
    parts = [
        f"{number:,} {result}{amounts * (result == 'sent')}" for result, number in counts.items()
    ]
    where = next((f" in {one.destination}" for one in results if one.destination), "")
    return printable(f"{tracker}: {', '.join(parts)}{where}")


def _tell_causes(results: "list[Synced]") -> None:
    """XPs that failed for the same reason share a line."""
    causes = defaultdict(list)
    for one in results:
        if one.message:
            causes[one.result, one.tracker, one.message].append(one.sig)
    for (result, tracker, message), sigs in causes.items():
        say(
            f"{'error: ' * (result == 'failed')}{some(sigs)} not sent{f' to {tracker}' if tracker else ''}: {message}"
        )


def sync(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="SIG|JOB_ID|GRID", help="By default, all XPs.", show_default=False),
    ] = None,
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
    as_json: o.AsJson = False,
) -> None:
    """Send XPs to TensorBoard, W&B or MLflow. Only what is missing there is sent.

    \b
    orch sync --to tensorboard
    orch sync my_grid --to wandb,mlflow --follow
    """
    from ..trackers import sync as api

    told: set[tuple[str | None, str | None]] = set()

    def report(one: "Synced") -> None:
        """While following, each new trouble is told as it comes."""
        if follow and one.message and (one.tracker, one.message) not in told:
            told.add((one.tracker, one.message))
            _tell_causes([one])

    if follow:
        say("Following until no XP is pending or running. Ctrl-C stops this, and no job.")
    results = api.sync(*targets or [], to=to or [], follow=follow, force=force, report=report)
    _tell_causes([one for one in results if (one.tracker, one.message) not in told])
    if as_json:
        o.print_json([one.record() for one in results])
    elif not results:
        say("No XPs.")
    for tracker in () if as_json else dict.fromkeys(one.tracker for one in results if one.tracker):
        print(_summary(tracker, [one for one in results if one.tracker == tracker]))
    if any(one.result == api.FAILED for one in results):
        raise Exit(1)
