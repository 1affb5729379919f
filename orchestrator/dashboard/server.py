"""Starting and stopping the dashboard."""

import errno
import getpass
import html
import shlex
import socket
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..errors import OrchError, UsageError
from ..project.discovery import find_project
from ..project.project import Project
from ..util.extras import need

LOOPBACK = "127.0.0.1"
"""Never `localhost`, which may mean ::1, where another user can listen on the same port."""
FIRST_PORT = 8765
PORTS_TRIED = 200


def _listen(port: int | None) -> socket.socket:
    """Listen on the port, or without one, on the first free port from FIRST_PORT."""
    if port is not None and not (isinstance(port, int) and 0 <= port <= 65535):
        raise UsageError(
            f"{port!r} is not a port. Give a number up to 65535, or 0 for any free one."
        )
    candidates = range(FIRST_PORT, FIRST_PORT + PORTS_TRIED) if port is None else [port]
    for candidate in candidates:
        try:
            return socket.create_server((LOOPBACK, candidate))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UsageError(
                    f"Port {candidate} can't be used: {error.strerror}. Try one above 1023."
                ) from None
    taken = f"Port {port} is" if port else f"Ports {candidates[0]} to {candidates[-1]} are"
    raise UsageError(f"{taken} taken. Give another with --port, or --port 0 for any free one.")


def _plotly_script() -> Path:
    """Return the script that comes with plotly, which is slow to import and otherwise not used."""
    spec = find_spec("plotly") or need("plotly", "ui", "`orch ui`").__spec__
    assert spec is not None
    path = Path(spec.origin or "").parent / "package_data" / "plotly.min.js"
    if not path.is_file():
        raise UsageError(
            f"{path} is missing. Install plotly again: pip install --force-reinstall plotly"
        )
    return path


class Dashboard:
    """A dashboard that is being served from a thread of this process. `with` closes it.

    Attributes:
        port: Its port on 127.0.0.1.
        url: Its address, with the token that lets a browser in.
    """

    def __init__(self, project: Project, port: int | None) -> None:
        uvicorn = need("uvicorn", "ui", "`orch ui`")
        for module in ("starlette", "cachetools"):
            need(module, "ui", "`orch ui`")
        from .app import make_app
        from .guard import Credentials

        credentials = Credentials()
        config = uvicorn.Config(
            make_app(project, credentials, _plotly_script()),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # It would hold the token.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=30,
        )
        listener = _listen(port)  # From here on, connections wait until the thread takes them.
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}/?token={credentials.token}"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="orch ui", daemon=True
        )
        self._thread.start()

    @property
    def ssh_command(self) -> str:
        """The command that makes `url` work on another machine."""
        destination = socket.gethostname()
        with suppress(KeyError, OSError):  # A container's user may have no name.
            destination = f"{getpass.getuser()}@{destination}"
        return shlex.join(["ssh", "-N", "-L", f"{self.port}:{LOOPBACK}:{self.port}", destination])

    def wait(self) -> None:
        """Serve until Ctrl-C or `close`.

        Raises:
            OrchError: If the server stops by itself.
        """
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(1)  # An endless wait can miss a signal that comes just before.
            if not self._server.should_exit:
                raise OrchError(
                    "The dashboard's server has stopped, for the reason above. Start it again."
                )
        self.close()

    def close(self) -> None:
        """Stop serving. A request that takes over five seconds more is left to finish by itself."""
        self._server.should_exit = True
        self._thread.join(5)

    def __enter__(self) -> "Dashboard":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Dashboard at {self.url}\nFrom another machine, first run: {self.ssh_command}"

    def _repr_html_(self) -> str:
        return (
            f'<a href="{self.url}" target="_blank" rel="noreferrer">Open the dashboard</a>. '
            f"From another machine, first run <code>{html.escape(self.ssh_command)}</code>"
        )


def serve_dashboard(
    port: int | None = None, *, project: Project | str | Path | None = None
) -> Dashboard:
    """Serve the dashboard in the background, until it is closed or the process ends.

    Args:
        port: The port on 127.0.0.1. By default the first free one from 8765, and with 0 any.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        The dashboard, which a notebook shows as a link.

    Raises:
        UsageError: If the port is taken, or the extra `ui` is not installed.
    """
    return Dashboard(find_project(project), port)
