"""The process environment of a rank, set before torch is imported."""

import getpass
import ipaddress
import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..backends.running import Placement
from ..errors import OrchError
from ..experiment.attempt import Attempt
from ..util import records

MEETING_SECONDS = 120


@dataclass
class _Meeting:
    port: int


def _free_port() -> int:
    while True:
        port = random.SystemRandom().randrange(
            20000, 32000
        )  # Below the range that outgoing connections draw from.
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port


def _meeting_port(attempt: Attempt, placement: Placement) -> int:
    """Rank 0 picks a port and tells the others through the XP folder, which proves that they share it."""
    path = attempt.folder / "meeting.json"
    if placement.rank == 0:
        records.write(path, _Meeting(_free_port()))
    deadline = time.monotonic() + MEETING_SECONDS
    while time.monotonic() < deadline:
        if meeting := records.read(path, _Meeting):
            return meeting.port
        time.sleep(0.1)
    raise OrchError(
        f"Rank {placement.rank} on {socket.gethostname()} hasn't seen what rank 0 wrote in {attempt.folder} after "
        f"{MEETING_SECONDS} s. All nodes must see the same XP folder: put ORCH_DIR on a shared file system."
    )


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback


def interface_towards(host: str) -> str | None:
    """The network interface by which this machine reaches another."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks up the route.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(
        (
            name
            for name, addresses in interfaces
            if any(entry.address == own for entry in addresses)
        ),
        None,
    )


def _export_interface(peers: list[str]) -> None:
    """gloo listens where the host's name points. Debian points that at loopback, which no other node can reach."""
    with suppress(OSError):
        if "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(socket.gethostname()):
            return
        remote = next((peer for peer in peers if not _is_loopback(peer)), None)
        if remote and (interface := interface_towards(remote)):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["ORCH_JOB_INTERFACE"] = interface


def export_rank(attempt: Attempt, placement: Placement) -> None:
    """Set the variables that torch.distributed reads, unless the ranks' launcher has.

    A job's set-up lines run once for all ranks. They may choose where those meet, but can't tell each its rank.
    """
    is_launched = placement.job_id is None or bool(
        {"TORCHELASTIC_RUN_ID", "ORCH_JOB_SUPERVISOR"} & os.environ.keys()
    )
    if is_launched and "WORLD_SIZE" in os.environ:
        return
    os.environ.update(
        RANK=str(placement.rank),
        WORLD_SIZE=str(placement.ranks),
        LOCAL_RANK=str(placement.local_rank),
        LOCAL_WORLD_SIZE=str(placement.local_ranks),
    )
    if placement.ranks > 1:
        port = _meeting_port(attempt, placement)
        os.environ.setdefault("MASTER_PORT", str(port))
        _export_interface(
            [os.environ.setdefault("MASTER_ADDR", placement.hosts[0]), *placement.hosts]
        )


def export_threads(threads: int) -> None:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)


def export_allocator() -> None:
    """Expandable segments keep CUDA memory from fragmenting. A setting of the user's own is left alone."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def make_scratch(configured: str | None) -> Path:
    """Make a folder for this rank in the job's scratch space, and set TMPDIR to it."""
    site = [
        os.path.expandvars(configured or ""),
        os.environ.get("SLURM_TMPDIR", ""),
        os.path.expandvars("/scratch/slurm_tmpdir/$SLURM_JOB_ID"),
    ]
    base = next(
        (folder for folder in site if folder and os.access(folder, os.W_OK)), tempfile.gettempdir()
    )
    with suppress(
        KeyError, OSError
    ):  # Compiled kernels are worth keeping from one job to the next.
        os.environ.setdefault(
            "TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
        )
    scratch = tempfile.mkdtemp(prefix="orch-", dir=base)
    os.environ["TMPDIR"] = os.environ["ORCH_JOB_SCRATCH"] = tempfile.tempdir = scratch
    return Path(scratch)


def remove_scratch() -> None:
    if scratch := os.environ.get("ORCH_JOB_SCRATCH"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def restored() -> Iterator[None]:
    """Put the environment back afterwards, for a run inside a process that goes on."""
    variables, tempdir = dict(os.environ), tempfile.tempdir
    os.environ.pop("ORCH_JOB_SCRATCH", None)
    try:
        yield
    finally:
        remove_scratch()
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = tempdir
