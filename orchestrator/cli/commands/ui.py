"""`orch ui`."""

from contextlib import suppress
from typing import Annotated

from typer import Option

from ...text import say
from ...util.progress import no_bars
from ..app import command


@command()
def ui(
    port: Annotated[
        int | None,
        Option(help="The port on 127.0.0.1; 0 for any. By default the first free one from 8765."),
    ] = None,
) -> None:
    """Serve a read-only dashboard for the browser, until Ctrl-C.

    \b
    orch ui
    orch ui --port 9000
    """
    from ...dashboard.server import serve_dashboard

    with no_bars(), serve_dashboard(port) as dashboard, suppress(KeyboardInterrupt):
        say(
            "If your browser is on another machine, first run this there:\n\n"
            f"    {dashboard.ssh_command}\n\n"
            "Open this URL, and keep it to yourself: its token lets anyone here read your XPs. "
            "Ctrl-C stops.\n"
        )
        print(dashboard.url, flush=True)
        dashboard.wait()
