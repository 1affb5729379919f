"""`orch doctor`."""

from typing import Annotated

from typer import Exit, Option

from .. import options
from ..app import command
from ..streams import INTERRUPTED, print_json


@command()
def doctor(
    job: Annotated[
        bool, Option("--job", help="Also run a tiny job on two nodes, and report what it sees.")
    ] = False,
    backend: options.Backend = None,
    partition: options.Partition = None,
    gpus: options.Gpus = None,
    wait: Annotated[float, Option(metavar="SECONDS", help="How long to wait for the job.")] = 300,
    as_json: options.AsJson = False,
) -> None:
    """Check the project, the XP folder, the cluster profile and the scheduler.

    Exits with 0 if there is no problem, 2 if the config or the profile is wrong, and otherwise 1.

    \b
    orch doctor
    orch doctor --job
    orch doctor --job --partition dev --gpus 4 --wait 600
    """
    from ...upkeep import diagnosis

    report = diagnosis.doctor(job=job, backend=backend, partition=partition, gpus=gpus, wait=wait)
    if as_json:
        print_json(report.record())
    else:
        print(report.text())
    raise Exit(INTERRUPTED if report.interrupted else report.exit_status)
